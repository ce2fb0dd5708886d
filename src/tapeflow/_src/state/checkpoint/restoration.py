"""Matches a model to a saved one, and hands over the values."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state import foreign, tracking
from tapeflow._src.state.checkpoint import stand_ins
from tapeflow._src.state.checkpoint.object_graph import (
    Edges,
    Holder,
    Owner,
    Tie,
    Ties,
    is_holder,
    leading_to,
    members,
    parents_of,
    saved_form,
)
from tapeflow._src.state.checkpoint.slots import SlotGuesser, type_of, was_narrower
from tapeflow._src.state.tracking import SlotOwner, Slots, Trackable
from tapeflow._src.state.variables import Variable

Places = list[tuple[Holder, str]]  # Objects, each with its path in the file.
_CONTAINERS = (MutableMapping, MutableSequence)


class Restoration:
    """Hands saved arrays to the variables at their places, now and as those places are filled.

    The model's watchers keep this alive, so it refers to the model only weakly. In a file of
    TensorFlow's, the numbers at the paths in `castable` may have another width than their
    variables, and the objects at those in `unreadable` have state that is no variable.
    """

    unreadable: Collection[str] = ()  # For the pickles of the first release.

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        edges: Edges,
        ties: Ties,
        castable: Collection[str] = (),
        unreadable: Collection[str] = (),
    ) -> None:
        self.unused, self.unreadable, self._castable = arrays, unreadable, castable
        self.restored: dict[int, str] = {}  # From the serial number of a variable to its path.
        self._edges, self._ties, self._parents = edges, ties, parents_of(edges)
        self._types = {at: type_of(array) for at, array in arrays.items()}
        self._waiting = leading_to(self._parents, arrays)  # The paths that lead to unused arrays.
        self._reached: set[str] = set()  # The paths that an object has been matched to.
        self._variables: dict[str, weakref.ref[Variable]] = {}
        self._watched: dict[str, list[weakref.ref[Trackable]]] = {}
        self._optimizers: dict[str, tuple[weakref.ref[SlotOwner], SlotGuesser]] = {}
        # By optimizer and variable: the path of the slots that it got, or None if it got none.
        self._served: dict[tuple[str, int], str | None] = {}
        self._guessed: dict[str, np.ndarray] = {}  # Slots whose own variable may yet turn up.
        # Of the present call of `apply`: how to undo it, and the paths that it used or freed.
        self._undo: list[Callable[[], object]] = []
        self._touched: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        """A copy watches no model, so it needs only what its status reports."""
        return {"unused": self.unused, "restored": self.restored, "unreadable": self.unreadable}

    def apply(self, roots: Places, scope: str | None = None) -> list[Holder]:
        """Restores all that is below the `roots`, or nothing. Returns what takes their places.

        `scope` is the path of the container that they are new members of, or new contents for.
        """
        places = self._places(roots)
        variables = [(x, at) for x, at in places if isinstance(x, Variable)]
        with eagerly(), self._all_or_nothing():
            self._reached.update(at for _, at in places)
            owners = {at: x for x, at in places if isinstance(x, SlotOwner) and at in self._edges}
            for at, owner in owners.items():
                self._add_optimizer(owner, at)
            if scope is not None:
                self._take_back_moved(variables, scope)
            self._assign([(x, at) for x, at in variables if at in self.unused])
            for at in self._optimizers:
                is_news = at in owners or not roots
                self._restore_slots(at, None if is_news else [x for x, _ in variables])
            affected = leading_to(self._parents, self._touched)
            finished = affected - self._still_waiting(affected)
            waiting = (self._waiting | affected) - finished
            self._warn_of_unwatched(places, waiting)
            self._warn_of_unreadable(places)
        self._waiting = waiting
        holders = self._outside_foreign([(x, at) for x, at in places if at in self._edges])
        substitutes = self._wait_for_the_rest(holders)
        self._release(finished)
        return [stand_ins.substituted(x, lambda y: substitutes.get(id(y), y)) for x, _ in roots]

    def _places(self, roots: Places) -> Places:
        """Each object that was saved, but for slots. Parents come first."""
        places: Places = [(saved_form(root), at) for root, at in roots]
        seen = {id(root) for root, _ in places}
        for holder, at in places:
            for key, value in members(holder):
                child = self._edges.get(at, {}).get(str(key))
                if child and id(value) not in seen and not _are_slots(holder, key):
                    seen.add(id(value))
                    places.append((value, child))
        return places

    def _still_waiting(self, affected: set[str]) -> set[str]:
        """Those of some paths that lead to an unused array. Of all others, that is known."""

        def waits_by_itself(at: str) -> bool:
            children = reversed(self._edges.get(at, {}).values())  # Lists fill from the front.
            return at in self.unused or any(
                x in self._waiting and x not in affected for x in children
            )

        return leading_to(self._parents, list(filter(waits_by_itself, affected)))

    # Values

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        records = ("unused", "restored", "_reached", "_variables", "_optimizers", "_served")
        before = {name: vars(self)[name].copy() for name in records}
        try:
            yield
        except BaseException:
            for undo in reversed(self._undo):
                undo()
            vars(self).update(before)
            raise
        finally:
            self._undo.clear()
            self._touched.clear()

    def _set(self, variable: Variable, array: np.ndarray) -> None:
        self._undo.append(functools.partial(variable.assign, variable.read_value()))
        variable.assign(from_numpy(array))

    def _assign(self, variables: list[tuple[Variable, str]]) -> None:
        arrays = [self.unused.get(at, self._guessed.get(at)) for _, at in variables]
        found = [(x, at, a) for (x, at), a in zip(variables, arrays, strict=True) if a is not None]
        found = [(x, at, _widened_slot(a, x, at)) for x, at, a in found]
        found = [(x, at, _cast_if_exact(a, x) if at in self._castable else a) for x, at, a in found]
        for variable, at, array in found:
            check_fit(variable, array, at)
        for variable, at, array in found:
            self._set(variable, array)
            self.unused.pop(at, None)
            self._touched.add(at)
            self.restored[variable.serial] = at
            self._variables[at] = weakref.ref(variable)

    def _take_back_moved(self, variables: list[tuple[Variable, str]], scope: str) -> None:
        """Frees the values of variables that an insertion has pushed on to other places."""
        moved = [
            (variable, at)
            for variable, at in variables
            if (old := self.restored.get(variable.serial, at)) != at and old.startswith(f"{scope}/")
        ]
        if not any(at in self.unused for _, at in moved):
            return
        for variable, _ in moved:
            self._take_back(variable)
            for at, (reference, _) in self._optimizers.items():
                owner = reference()
                if self._served.pop((at, variable.serial), None) and owner is not None:
                    for slot in owner._slots_of(variable).values():
                        self._take_back(slot)

    def _take_back(self, variable: Variable) -> None:
        if at := self.restored.pop(variable.serial, None):
            self.unused[at] = variable.read_value().__array__()
            self._touched.add(at)
            self._variables.pop(at, None)

    # Slots

    def _add_optimizer(self, owner: SlotOwner, at: str) -> None:
        if at not in self._optimizers or self._optimizers[at][0]() is not owner:
            guesser = SlotGuesser(at, self._ties.get(at), self._edges, self._types)
            self._optimizers[at] = weakref.ref(owner), guesser
            self._served = {key: slots for key, slots in self._served.items() if key[0] != at}

    def _restore_slots(self, at: str, variables: list[Variable] | None) -> None:
        """Restores the slots that an optimizer has for some variables, or else for any."""
        reference, guesser = self._optimizers[at]
        if (owner := reference()) is None:
            return
        self._undo.append(functools.partial(owner._drop_slots_from, len(owner.slots)))
        if variables is None:
            placed = (self._variables[path]() for path in guesser.tied if path in self._variables)
            variables = [x for x, _ in owner._slots_by_variable()]
            variables += [x for x in placed if x is not None]
        for variable in variables:
            # Tied slots are made at once, so that the next checkpoint has them even if unused.
            tie = guesser.tied.get(self.restored.get(variable.serial, "/"))
            if tie and self._served.get((at, variable.serial)) != tie.slots:
                self._serve(at, variable, owner._slots_of(variable), tie)
        for variable in variables:
            slots = owner._slots_of(variable) if variable.ref() in owner._positions else {}
            if not slots or (at, variable.serial) in self._served:
                continue
            if at in self._ties and variable.serial in self.restored:
                for slot in slots.values():  # The variable was saved before its first step.
                    self._set(slot, np.zeros_like(slot.numpy()))
                self._served[at, variable.serial] = None
            else:
                self._guess_slots(at, variable, slots)

    def _guess_slots(self, at: str, variable: Variable, slots: Slots) -> None:
        guesser = self._optimizers[at][1]
        open_ties = [tie for tie in guesser.ties if self._is_open(tie)]
        if (tie := guesser.guess(variable, slots, open_ties, self.unused)) is None:
            return
        if tie.variable is not None:
            self._guessed |= {path: self.unused[path] for path in self._edges[tie.slots].values()}
        self._serve(at, variable, slots, tie)

    def _is_open(self, tie: Tie) -> bool:
        """Whether the variable was not saved, or is in a part that this restoration leaves out."""
        if tie.variable is None:
            return True
        return tie.variable in self.unused and tie.variable.partition("/")[0] not in self._reached

    def _serve(self, at: str, variable: Variable, slots: Slots, tie: Tie) -> None:
        saved = self._edges.get(tie.slots, {})
        self._assign([(slot, saved[name]) for name, slot in slots.items() if name in saved])
        self._served[at, variable.serial] = tie.slots

    # Waiting for what is made later

    def _outside_foreign(self, places: Places) -> Places:
        """The places that can be watched. A foreign module is searched again instead."""
        inside: set[int] = set()
        outside = []
        for holder, at in places:
            is_foreign = isinstance(holder, foreign.ForeignModule)
            if isinstance(holder, Trackable) or not (is_foreign or id(holder) in inside):
                outside.append((holder, at))
                continue
            if isinstance(holder, foreign.ForeignModule):
                waits = at in self._waiting and id(holder) not in inside
                search = functools.partial(self._search_again, at)
                foreign.search_later(holder, search if waits else None)
            inside.update(id(x) for key, x in members(holder) if str(key) in self._edges[at])
        return outside

    def _search_again(self, at: str, module: foreign.ForeignModule) -> None:
        self.apply([(module, at)])

    def _wait_for_the_rest(self, places: Places) -> dict[int, Any]:
        """Watches the holders that lack a variable. Returns the substitutes of containers."""
        substitutes: dict[int, Any] = {}
        for holder, at in places:
            if isinstance(holder, _CONTAINERS) and not isinstance(holder, Trackable):
                choose = stand_ins.stand_in_for if at in self._waiting else stand_ins.original_of
                substitutes[id(holder)] = choose(holder)

        def substitute(value: object) -> object:
            return substitutes.get(id(value), value)

        for holder, at in places:
            if isinstance(holder, Trackable):
                stand_ins.substitute_members(vars(holder), substitute)
                self._watch(holder, at)
            elif id(holder) in substitutes:
                stand_ins.substitute_members(stand_ins.original_of(holder), substitute)
                if at in self._waiting:
                    watcher = functools.partial(self._members_arrive, at)
                    stand_ins.watch(substitutes[id(holder)], watcher)
                elif isinstance(holder, stand_ins.StandIn):
                    stand_ins.watch(holder, None)
        return substitutes

    def _warn_of_unwatched(self, places: Places, waiting: set[str]) -> None:
        """A read-only mapping or an attrs object can neither be watched nor take a stand-in."""
        for holder, at in places:
            if at not in waiting or isinstance(holder, (Owner, Variable, tuple, *_CONTAINERS)):
                continue
            watched = {str(key) for key, x in members(holder) if isinstance(x, Owner)}
            children = self._edges.get(at, {})
            if any(child in waiting and name not in watched for name, child in children.items()):
                warnings.warn(
                    f"variables that are added to {at!r} later will not be restored, since a "
                    f"{type(holder).__name__} cannot be watched. Make them before restoring.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def _warn_of_unreadable(self, places: Places) -> None:
        for _, at in places:
            if at in self.unreadable:
                message = f"{at!r} is not restored: only TensorFlow can read what it saved for that"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _watch(self, holder: Trackable, at: str) -> None:
        if at in self._waiting:
            tracking.watch(holder, functools.partial(self._attribute_arrives, at))
            self._watched.setdefault(at, []).append(weakref.ref(holder))
        else:
            tracking.watch(holder, None)

    def _release(self, finished: set[str]) -> None:
        """Puts the original containers back into the attributes that lack nothing any more."""
        for path in finished:
            for parent, name in self._parents.get(path, ()):
                for reference in self._watched.get(parent, ()):
                    if (holder := reference()) is not None and name in vars(holder):
                        value = vars(holder)[name]
                        vars(holder)[name] = stand_ins.substituted(value, stand_ins.released)

    def _attribute_arrives(self, at: str, name: str, value: Any) -> Any:
        """Restores an attribute that is being set on the holder at `at`. Returns what to store."""
        child = self._edges[at].get(name)
        if not child or child not in self._waiting or not is_holder(value):
            return value
        if name == "slots" and at in self._optimizers:
            self.apply([])
            return value
        return self.apply([(value, child)], child)[0]

    def _members_arrive(self, at: str, added: stand_ins.Members, late: bool) -> stand_ins.Members:
        """Restores the new members of the container at `at`. Returns what to store."""
        places = {
            key: (value, child)
            for key, value in added.items()
            if (child := self._edges[at].get(str(key))) and is_holder(value)
        }
        if not places:
            return {}
        count = len(self.unused)
        stored = self.apply(list(places.values()), at)
        if late and len(self.unused) < count:
            warnings.warn(
                f"variables were added to {at!r} through another reference to that container, so "
                "they are restored only now, and any use of them so far saw their initial values. "
                "Add them through the attribute that holds the container.",
                RuntimeWarning,
                stacklevel=2,
            )
        return dict(zip(places, stored, strict=True))


def _are_slots(holder: Holder, key: object) -> bool:
    return key == "slots" and isinstance(holder, SlotOwner)


def _widened_slot(array: np.ndarray, variable: Variable, path: str) -> np.ndarray:
    is_widened = "slots" in path.split("/") and was_narrower(type_of(array), variable.type)
    return array.astype(np.float32) if is_widened else array


def _cast_if_exact(array: np.ndarray, variable: Variable) -> np.ndarray:
    saved, wanted = type_of(array).dtype, variable.dtype
    if not (saved.is_floating and wanted.is_floating or saved.is_integer and wanted.is_integer):
        return array
    cast = array.astype(wanted.numpy)
    return cast if np.array_equal(cast.astype(array.dtype), array, equal_nan=True) else array


def check_fit(variable: Variable, array: np.ndarray, path: str) -> None:
    dtype = type_of(array).dtype
    if dtype is not variable.dtype or not variable.shape.is_compatible_with(array.shape):
        raise ValueError(
            f"the checkpoint has {dtype.name}{list(array.shape)} for {path!r}, "
            f"but the variable is {variable.type}"
        )
