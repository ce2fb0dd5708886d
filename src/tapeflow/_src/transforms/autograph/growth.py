"""Carrying the lists that a traced statement appends to, with their items in TensorArrays."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NoReturn

from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.types import TensorType, common_type
from tapeflow._src.ops.control_flow.tensor_array import TensorArray
from tapeflow._src.transforms.autograph import lists
from tapeflow._src.transforms.autograph.appended import Appended, Item, pieces, refuse
from tapeflow._src.transforms.autograph.places import Attribute
from tapeflow._src.transforms.autograph.sharing import ways_to_reach
from tapeflow._src.transforms.autograph.values import is_stale, plain_type
from tapeflow._src.util import nest
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError

# Up to this many items, a list whose length is known gets real ones. Each costs a node.
_UNROLL_LIMIT = 128


class Retrace(Exception):
    """The statement has to be traced again, with what was just learned of what it changes."""


def _refuse_shared() -> NoReturn:
    raise OperatorNotAllowedInGraphError(
        "a traced loop or branch cannot both append to a list that has two names and assign "
        "another list to one of them; give each name a list of its own"
    )


def lists_in(label: str, value: object) -> Iterator[tuple[str, list[Item]]]:
    """The outermost lists in nested tuples and dicts, with labels for messages."""
    if isinstance(value, list):
        yield label, value
    elif isinstance(value, tuple | dict):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from lists_in(f"{label}[{key!r}]", inner)


def holds_traced(items: Sequence[Item]) -> bool:
    return any(
        isinstance(leaf, Symbol | Appended) for leaf in nest.flatten(list(lists.held(items)))
    )


@dataclasses.dataclass
class ItemType:
    """What all the items of a list have in common."""

    structure: nest.Structure
    elements: list[TensorType]

    @classmethod
    def of(cls, items: Sequence[Item]) -> "ItemType | None":
        """None if a graph cannot hold these items in one list."""
        found: ItemType | None = None
        # Tensors come first, since Python's numbers take their dtype.
        for item in sorted(lists.held(items), key=lambda item: not holds_traced([item])):
            leaves, structure = nest.split(item)
            types = list(map(plain_type, leaves))
            if isinstance(item, Appended):
                structure, types = item.structure, list(item.elements)
            elements = [t for t in types if t is not None]
            found = found or cls(structure, elements)
            if structure != found.structure or not types or len(elements) < len(types):
                return None
            if holds_traced([item]) and [t.dtype for t in elements] != [
                t.dtype for t in found.elements
            ]:
                return None
            found.elements = list(map(common_type, found.elements, elements))
        return found


@dataclasses.dataclass
class GrowingList:
    """A place whose value is the items of a list, as one TensorArray for each leaf of an item."""

    items: list[Item]
    before: Sequence[Item]  # Its contents when the statement starts.
    item_type: ItemType
    holder: Attribute | None = None  # A variable for the list that the statement assigns too.
    is_copy: bool = False  # Whether that variable has been given a list of its own.

    def __post_init__(self) -> None:
        # The earlier items stay in the list as they are, since it may outlive the trace.
        self._earlier = tuple(itertools.takewhile(lambda x: type(x) is not Appended, self.before))

    def get(self) -> tuple[TensorArray, ...]:
        current = self.holder.get() if self.holder else self.items
        if not isinstance(current, list):
            refuse("assign another kind of value in place of")
        if current is not self.items and not self.is_copy and ways_to_reach(self.items):
            _refuse_shared()
        run, assumed = self._as_one_run(current), self.item_type.elements
        self.item_type.elements = list(map(common_type, assumed, run.elements))
        if self.item_type.elements != assumed:
            raise Retrace
        arrays = run.arrays
        if run.elements != assumed:
            arrays = tuple(map(TensorArray._loosened, arrays, assumed))
        self.set(arrays)
        return arrays

    def set(self, arrays: tuple[TensorArray, ...]) -> None:
        run = Appended(self.item_type.structure, arrays, self._earlier)
        lists.refill(self.items, [*self._earlier, run])
        if self.holder:
            self.holder.set(self.items)

    def _as_one_run(self, items: Sequence[Item]) -> Appended:
        found = pieces(list(lists.held(items)))
        if found and isinstance(found[0], Appended):
            return found[0].extended(found[1:])
        return Appended.empty(self.item_type.structure, self.item_type.elements).extended(found)

    def finish(self) -> None:
        """Makes it an ordinary list again, if it can be."""
        count = lists.length(self.items)
        if isinstance(count, int) and count <= _UNROLL_LIMIT:
            lists.refill(self.items, list(self.items))


class Growth:
    """The lists that a statement appends to, by name."""

    def __init__(self) -> None:
        self.growing: dict[str, GrowingList] = {}
        self._places: list[GrowingList] = []  # Those of the trace that is under way.
        self._rebound: set[str] = set()  # The names that are given longer lists than they had.

    def has(self, items: object) -> bool:
        return any(x.items is items for x in self.growing.values())

    @staticmethod
    def can_hold(items: Sequence[Item]) -> bool:
        return ItemType.of(items) is not None

    def watch(
        self, name: str, items: list[Item], before: Sequence[Item], grown: Sequence[Item]
    ) -> bool:
        """Gives a list a place, unless a graph cannot hold its items."""
        if type(items) is not list and not lists.is_open(items):
            return False  # A subclass cannot become a TracedList.
        item_type = None if is_stale(list(before)) else ItemType.of([*before, *lists.held(grown)])
        if item_type:
            self.growing[name] = GrowingList(items, before, item_type)
        return item_type is not None

    def take_over(
        self, assigned: Mapping[str, Attribute], in_place: Collection[str]
    ) -> dict[str, GrowingList]:
        """The places of the growing lists. One that the statement also assigns stands for that.

        `xs = xs + [x]` must leave the list that `xs` named as it was, but `xs += [x]` must not.
        """
        places = {}
        for name, place in self.growing.items():
            holder = assigned.get(name)
            is_copied = name in self._rebound and name not in in_place
            items = lists.copy_of(place.items) if is_copied else place.items
            places[name] = dataclasses.replace(place, items=items, holder=holder, is_copy=is_copied)
            if holder:
                holder.set(items)
        self._places = list(places.values())
        return places

    def check_originals(self) -> None:
        """A list that a variable has stopped standing for must stay as it was."""
        for place, original in zip(self._places, self.growing.values(), strict=False):
            if place.is_copy and list(map(id, list.copy(original.items))) != list(
                map(id, original.before)
            ):
                _refuse_shared()

    def check_rebound(self, name: str, start: object, values: Sequence[object]) -> None:
        """Raises Retrace if a variable that starts as a list was given lists of other lengths."""
        ends = [x for x in values if isinstance(x, list)]
        if not isinstance(start, list) or len(ends) < len(values) or name in self.growing:
            return
        if self.watch(
            name, start, tuple(lists.held(start)), [x for end in ends for x in lists.held(end)]
        ):
            self._rebound.add(name)
            raise Retrace

    def rewind(self) -> None:
        """Puts the lists back as they were before the statement."""
        for place in self.growing.values():
            lists.refill(place.items, place.before)

    def finish(self) -> None:
        for place in self._places:
            place.finish()
