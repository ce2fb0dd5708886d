"""Holders of variables, which can tell a checkpoint when they are given a new member."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from tapeflow._src.runtime.tensor import Reference
from tapeflow._src.state.variables import Variable

# Takes the name and value of a member that is about to be set, and returns the value to set.
Watcher = Callable[[str, Any], Any]
Slots: TypeAlias = dict[str, Variable]  # An optimizer's state for one variable, by name.
Value = TypeVar("Value")

# By the holder's id, and not in an attribute, so that copies and pickles of it have no watcher.
_watchers: dict[int, Watcher] = {}


def watch(holder: "Trackable", watcher: Watcher | None) -> None:
    """Sets or removes the one watcher of a holder."""
    if watcher is None:
        _watchers.pop(id(holder), None)
        return
    if id(holder) not in _watchers:
        weakref.finalize(holder, _watchers.pop, id(holder), None)
    _watchers[id(holder)] = watcher


def _announce(holder: "Trackable", name: str, value: Value) -> Value:
    """Tells the holder's watcher of a new member, and returns the value to store."""
    watcher = _watchers.get(id(holder))
    return watcher(name, value) if watcher else value


class Trackable:
    """An object whose attributes a checkpoint searches for variables."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, _announce(self, name, value))


class SlotOwner(Trackable):
    """Keeps slots: state for each of some variables that belong to others, as an optimizer does.

    The order of `slots` is an accident of the run, so a checkpoint matches them by their variables.
    """

    slots: list[Slots]
    _positions: dict[Reference, int]  # Where each variable's slots are.

    def _new_slots(self, variable: Variable) -> Slots:
        """Makes the slots for a variable, which start at zero."""
        raise NotImplementedError

    def _slots_of(self, variable: Variable) -> Slots:
        """The slots of a variable, which are made if it has none."""
        if variable.ref() not in self._positions:
            self.slots.append(self._new_slots(variable))
            self._positions[variable.ref()] = len(self.slots) - 1
        return self.slots[self._positions[variable.ref()]]

    def _slots_by_variable(self) -> list[tuple[Variable, Slots]]:
        return [(key.deref(), self.slots[at]) for key, at in self._positions.items()]

    def _add_slots(self, variables: Iterable[Variable]) -> None:
        """Makes slots for all the variables or for none, and lets a checkpoint restore them."""
        count = len(self.slots)
        try:
            for variable in variables:
                self._slots_of(variable)
            _announce(self, "slots", self.slots)
        except BaseException:
            self._drop_slots_from(count)
            raise

    def _drop_slots_from(self, count: int) -> None:
        while len(self._positions) > count:
            self._positions.popitem()
        del self.slots[count:]
