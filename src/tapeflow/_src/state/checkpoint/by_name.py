"""Restoring a checkpoint that lists no objects, as TensorFlow 1's `Saver` writes them."""

import warnings
from collections.abc import MutableMapping, MutableSequence
from typing import TypeVar

import numpy as np

from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state import foreign, tracking
from tapeflow._src.state.checkpoint import stand_ins
from tapeflow._src.state.checkpoint.object_graph import Holder, is_holder, members, saved_form
from tapeflow._src.state.checkpoint.restoration import check_fit
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.state.variables import Variable

_Value = TypeVar("_Value")


class NameRestoration:
    """Hands each saved array to the variable of that name, now or when it joins the model."""

    unreadable: frozenset[str] = frozenset()

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.unused = arrays
        self.restored: dict[int, str] = {}  # From the serial number of a variable to its name.

    def apply(self, root: Holder) -> None:
        """Restores all that `root` leads to, or nothing."""
        holders, seen = [saved_form(root)], {id(root)}
        for holder in holders:
            for _, member in members(holder):
                if id(member) not in seen:
                    seen.add(id(member))
                    holders.append(member)
        self._assign([x for x in holders if isinstance(x, Variable)])
        for holder in holders:
            if isinstance(holder, Trackable):
                tracking.watch(holder, self._attribute_arrives if self.unused else None)
                stand_ins.substitute_members(vars(holder), self._watched)
            elif isinstance(holder, foreign.ForeignModule):
                foreign.search_later(holder, self.apply if self.unused else None)

    def _assign(self, variables: list[Variable]) -> None:
        found: dict[str, Variable] = {}
        taken = set(self.restored.values())
        for variable in variables:
            name = variable.name.removesuffix(":0")
            if variable.serial in self.restored:
                continue
            if name in found:
                raise ValueError(
                    f"the checkpoint matches variables by name, but several are called {name!r}"
                )
            if name in self.unused:
                check_fit(variable, self.unused[name], name)
                found[name] = variable
            elif name in taken:
                message = f"another variable called {name!r} has already taken its saved value"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        with eagerly():
            for name, variable in found.items():
                variable.assign(from_numpy(self.unused.pop(name)))
                self.restored[variable.serial] = name

    def _watched(self, value: object) -> object:
        """A stand-in for a container to which variables may yet be added. Others stay."""
        if isinstance(value, Trackable) or not isinstance(value, MutableMapping | MutableSequence):
            return value
        if not self.unused:
            return stand_ins.released(value)
        if not isinstance(value, stand_ins.StandIn):
            value = stand_ins.stand_in_for(value)
            stand_ins.substitute_members(stand_ins.original_of(value), self._watched)
        stand_ins.watch(value, self._members_arrive)
        return value

    def _attribute_arrives(self, name: str, value: object) -> object:
        if not self.unused or not is_holder(value):
            return value
        self.apply([value])
        return stand_ins.substituted(value, self._watched)

    def _members_arrive(self, added: stand_ins.Members, late: bool) -> stand_ins.Members:
        return {key: self._attribute_arrives("", value) for key, value in added.items()}
