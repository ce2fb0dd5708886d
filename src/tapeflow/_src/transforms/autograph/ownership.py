"""Whose an object is, which decides whether a change to it is more than an effect of tracing."""

import functools
import types
from collections.abc import Collection, Iterable, Mapping

from tapeflow._src._native import VariableBase
from tapeflow._src.transforms.autograph import calls
from tapeflow._src.transforms.autograph.heap import Change, Snapshot
from tapeflow._src.transforms.autograph.libraries import is_foreign
from tapeflow._src.transforms.autograph.places import Address, Attribute
from tapeflow._src.util import nest


class Ownership:
    """Sorts the objects in a snapshot that was just taken.

    `assigned` holds the values of the places that the traced code assigns.
    """

    def __init__(self, snapshot: Snapshot, assigned: Mapping[str, object]) -> None:
        self._snapshot, self._assigned = snapshot, assigned
        self._assigned_before = dict(calls.current.assigned)

    def _outside(self, skipped: Collection[Address]) -> Snapshot:
        function, *arguments = calls.current.roots or [None]
        # The lists and dicts among the arguments are the call's own copies.
        roots = [("", x) for x in (function, *nest.flatten(arguments))]
        return Snapshot([*roots, *self._snapshot.globals], skipped)

    def outside_objects(self) -> Iterable[object]:
        """What can be reached from outside the call at this moment."""
        return self._outside(()).objects.values()

    @functools.cached_property
    def _outliving(self) -> set[int]:
        return {*self._outside(()).objects, *self._snapshot.namespaces}

    @functools.cached_property
    def _inherited(self) -> set[int]:
        """The objects that outlive the call, and that it did not itself put where they are."""
        return {*self._outside(self._assigned_before).objects, *self._snapshot.namespaces}

    def is_own(self, owner: object) -> bool:
        """Whether an object ends with the call."""
        return id(owner) not in self._outliving

    def matters(self, owner: object) -> bool:
        """Whether a change to an object is more than an effect of tracing."""
        if id(owner) not in self._inherited or calls.was_emptied(owner):
            return True
        return any(x is owner for x in self._assigned.values())

    def is_effect(self, change: Change) -> bool:
        """Whether a change of Python values is to happen while tracing only."""
        place = change.place
        if not (self.matters(change.owner) or (place and place.address in self._assigned_before)):
            return True
        if type(place) is Attribute and _is_internal(change.owner, place.key):
            return True
        # An object that makes its variables at its first call does that once.
        return self.has_new_variables(change.owner if type(place) is Attribute else change.new)

    def has_new_variables(self, owner: object) -> bool:
        """Whether an object has variables that are newer than the snapshot."""
        reached = Snapshot([("", owner)]).objects
        new = reached.keys() - self._snapshot.objects.keys()
        return any(isinstance(reached[key], VariableBase) for key in new)


def _is_internal(owner: object, name: str) -> bool:
    """Whether an attribute is the cache of a property, or a base class of a library sets it up."""
    for cls in type(owner).__mro__:
        if isinstance(vars(cls).get(name), functools.cached_property):
            return True
        start = vars(cls).get("__init__")
        names = start.__code__.co_names if isinstance(start, types.FunctionType) else ()
        if name in names and is_foreign(cls.__module__):
            return True
    return False
