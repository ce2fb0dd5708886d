"""Noticing what a traced statement changes, beyond what its source shows that it assigns.

The statement is traced as if it changed nothing else. If a snapshot shows that it did, the changes
are undone, and it is traced again with those places among the ones that it carries.
"""

import types
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tapeflow._src.transforms.autograph import attempts, calls, lists
from tapeflow._src.transforms.autograph.appended import Appended
from tapeflow._src.transforms.autograph.growth import Growth, Retrace, holds_traced, lists_in
from tapeflow._src.transforms.autograph.heap import Change, Snapshot
from tapeflow._src.transforms.autograph.libraries import is_foreign
from tapeflow._src.transforms.autograph.ownership import Ownership
from tapeflow._src.transforms.autograph.places import MISSING, Address, Attribute, Place
from tapeflow._src.transforms.autograph.sharing import Copying, ways_to_reach
from tapeflow._src.transforms.autograph.uncarried import ADVICE, Uncarried, is_spent, refuse
from tapeflow._src.transforms.autograph.unread import live_values, reachable
from tapeflow._src.transforms.autograph.values import is_absent, is_stale
from tapeflow._src.util import nest

_SMALL_ARRAY = 1 << 16  # Bytes. Copying one is cheaper than finding out whether it matters.
_TRACE_LIMIT = 32  # A cache whose keys differ in every trace would never stop showing new places.


class Watcher:
    """Keeps the places that a statement changes, by name. `blocks` are its inner functions."""

    def __init__(
        self,
        blocks: Sequence[object],
        assigned: Mapping[str, Attribute],
        unread: Collection[str],
        is_loop: bool,
    ) -> None:
        self._blocks, self._unread, self._is_loop = blocks, unread, is_loop
        assigned = {name: place for name, place in assigned.items() if not _is_computed(place)}
        self.assigned = dict(assigned)
        self.places: dict[str, Place] = dict(assigned)
        self.start = {name: place.get() for name, place in assigned.items()}
        # Places that need not be carried: nothing says that their values will be read.
        self.optional: set[str] = set()
        self.lasting: set[str] = set()  # Of those, the ones whose owners outlive the call.
        # Attributes that a called function adds. One arm may leave them unset.
        self.new_attributes: set[str] = set()
        self.lazy: dict[str, Change] = {}  # Places that it gives their first, Python value.
        self.uncarried = Uncarried(is_loop)
        self._live: Collection[int] | None = None
        self.growth = Growth()
        self._snapshot = Snapshot(("a called function", block) for block in blocks)
        self._ownership = Ownership(self._snapshot, self.start)
        self._known = {place.address for place in assigned.values()}
        self._adopted: dict[Address, object] = {}  # Containers made for lists that grow.
        self._side_effects: dict[Address, Change] = {}
        self._traces = 1
        self._arrays = {
            id(array): (array, array.copy())
            for _, _, array in self._snapshot.paths
            if isinstance(array, np.ndarray)
            and array.flags.writeable
            and (array.nbytes <= _SMALL_ARRAY or self._ownership.matters(array))
        }

    def _is_unread(self, owner: object) -> bool:
        """Whether no code after the statement can reach an object."""
        if not self._unread:
            return False
        if self._live is None:
            roots = [*live_values(self._unread), *self.start.values()]
            self._live = reachable([*roots, *self._ownership.outside_objects()])
        # The variables of the running functions are reached by name, and not through their cells.
        return id(owner) not in self._live and type(owner) is not types.CellType

    # Noticing.

    def check(self) -> None:
        """Raises Retrace if something has changed that has no place yet."""
        calls.spread_changes()
        self._live = None
        self.growth.check_originals()
        changes = [x for x in self._snapshot.changes() if self._is_news(x)]
        changes.sort(key=is_spent, reverse=True)  # Those may rule out another trace.
        noticed = [change for change in changes if self._notice(change)]
        # A flag may say that an attribute beside it is set, so they are put back together.
        owners = (change.owner for change in noticed if type(change.place) is Attribute)
        holding = {id(x) for x in owners if not self._ownership.has_new_variables(x)}
        for change in changes:
            if change.place and id(change.owner) in holding and self._is_news(change):
                self._side_effects[change.place.address] = change
        if self._notice_arrays() or noticed:
            raise Retrace

    def _is_news(self, change: Change) -> bool:
        if self.growth.has(change.owner):
            return False
        if change.place is None:
            return True
        address = change.place.address
        return address not in self._known and self._adopted.get(address, self) is not change.new

    def _notice(self, change: Change) -> bool:
        """Gives a change a place and undoes it, unless it is an effect of tracing."""
        if not self._is_news(change):  # Another change of the same list came first.
            return False
        traced = change.is_traced
        if not traced and self._ownership.is_effect(change):
            return False
        is_own = self._ownership.is_own(change.owner)
        if self._traces > _TRACE_LIMIT:
            return refuse(change.label, "keep its keys the same") if is_own else False
        if not self.uncarried.can_trace_again or (attempts.current.failure and not traced):
            # A tensor that is left in an outside object raises an error if it is used.
            return (is_own or not traced) and self._leave_uncarried(change)
        # An inner statement may have closed the list, and put a real item in place of its run.
        if change.place is None or lists.is_open(change.owner) or type(change.old) is Appended:
            return self._notice_whole(change, is_own)
        attempts.current.has_carried |= not traced
        if self._adopt(change, change.place):
            return True
        change.place.set(change.old)
        name = self._add(change.label, change.place)
        # Whether a value is there at all can be asked without using it, so it has to be right.
        if (
            not is_own
            or is_stale(change.new)
            or not any(map(is_absent, (self.start[name], change.new)))
            or self._is_unread(change.owner)
        ):
            self.optional.add(name)
        elif type(change.place) is Attribute and change.old is MISSING:
            self.new_attributes.add(name)
        if is_absent(change.old) and not traced:
            self.lazy[name] = change
        if not is_own:
            self.lasting.add(name)
        return True

    def _notice_whole(self, change: Change, is_own: bool) -> bool:
        items = change.owner
        if isinstance(items, list):
            before = self._snapshot.items_before(items)
            name = self._list_name(change.label, items)
            has_run = lists.is_open(items) or type(change.old) is Appended
            has_grown = has_run or len(items) > len(before)
            is_log = not is_own and any(isinstance(x, str | bytes) for x in nest.flatten(items))
            if has_grown and not is_log and self.growth.watch(name, items, before, items):
                attempts.current.has_carried |= not change.is_traced
                return True
        return is_own and self._leave_uncarried(change)

    def _leave_uncarried(self, change: Change) -> bool:
        """Lets a change happen only while tracing. Returns whether to trace again."""
        if lists.is_open(change.owner):
            refuse(change.label)
        is_seen = not self._is_unread(change.owner)
        if is_spent(change) and not is_seen:
            is_seen = all(id(change.owner) in _seen_from(block) for block in self._blocks)
        return self.uncarried.add(change, is_seen)

    def _list_name(self, label: str, items: list[object]) -> str:
        names = (name for name, value in self.start.items() if value is items)
        return next((x for x in names if x not in self.growth.growing), None) or self._unique(label)

    def _adopt(self, change: Change, place: Attribute) -> bool:
        """Takes new lists to be made once and then appended to, as `setdefault` makes them."""
        found = list(lists_in(change.label, change.new))
        if not is_absent(change.old) or place.address in self._adopted or not found:
            return False
        # A list that is made whole, as one in a cache is, would be empty in the next trace.
        if calls.current.roots and not any(map(_may_grow, (items for _, items in found))):
            return False
        if not all(
            holds_traced(items) or not self._ownership.is_effect(change) for _, items in found
        ):
            return False
        if sum(len(nest.flatten(items)) for _, items in found) < len(nest.flatten(change.new)):
            return False
        if not all(self.growth.can_hold(items) for _, items in found):
            return False
        for label, items in found:
            self.growth.watch(self._unique(label), items, (), items)
        self._adopted[place.address] = change.new
        return True

    def _notice_arrays(self) -> bool:
        changed = [x for x in self._arrays.values() if x[0].tobytes() != x[1].tobytes()]
        found = False
        for array, before in changed:
            del self._arrays[id(array)]
            if not self._ownership.matters(array):
                continue
            array[...] = before
            label, place = next(x[:2] for x in self._snapshot.paths if x[2] is array)
            if place is None or array.base is not None or len(ways_to_reach(array)) > 1:
                refuse(label, "it shares its memory, so give it a copy or make it a tensor")
            for name, other in list(self.assigned.items()):
                if other.owner is array:  # Its elements go with it.
                    self.release(name)
            names = (name for name, x in self.assigned.items() if x.address == place.address)
            name = next(names, None) or self._add(label, place)
            self.places[name], self.start[name], found = Copying(place), array, True
        return found

    def _add(self, label: str, place: Attribute) -> str:
        name = self._unique(label)
        self.places[name], self.start[name] = place, place.get()
        self.assigned[name] = place
        self._known.add(place.address)
        return name

    def _unique(self, label: str) -> str:
        """A name that is not that of another place, nor of an item in one."""
        taken = [*self.places, *self.growth.growing]
        clashes = (
            x == label or x.startswith(f"{label}[") or label.startswith(f"{x}[") for x in taken
        )
        return f"({label} #{len(taken)})" if any(clashes) else label

    def release(self, name: str) -> None:
        """Stops carrying a place that keeps its object, so that changes inside that are noticed."""
        self.places.pop(name).set(self.start.pop(name))
        self._known.discard(self.assigned.pop(name).address)

    def finish(self) -> None:
        self.growth.finish()
        failure = attempts.current.failure
        self.uncarried.finish(f"as a tensor, it led to this: {failure}" if failure else ADVICE)

    # Undoing.

    def undo_side_effects(self) -> None:
        for change in self._side_effects.values():
            if change.place:
                change.place.set(change.old)

    def rewind(self) -> None:
        """Puts every place back as it was before the statement."""
        self.uncarried.check_can_trace_again()
        self._traces += 1
        self.growth.rewind()
        for name, value in self.start.items():
            self.places[name].set(value)


def _may_grow(items: list[object]) -> bool:
    return lists.is_open(items) or id(items) in calls.current.appended


def _seen_from(block: object) -> set[int]:
    return {*reachable([block]), *Snapshot([("", block)]).objects}


def _is_computed(place: Attribute) -> bool:
    """Whether a place is a property of the user's. What its setter changes is noticed instead."""
    homes = (cls for cls in type(place.owner).__mro__ if not is_foreign(cls.__module__))
    return type(place) is Attribute and any(
        isinstance(vars(cls).get(place.key), property) for cls in homes
    )
