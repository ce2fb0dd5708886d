"""Finding the lists that a traced statement appends to, and carrying them through it.

The statement is traced as if no list grew. If one does, that trace is dropped, and the statement
is traced again with the list's items in TensorArrays.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.convert import default_dtype
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.types import Tensor, TensorType, common_type
from tapeflow._src.ops.control_flow.tensor_array import TensorArray
from tapeflow._src.transforms.autograph import lists
from tapeflow._src.transforms.autograph.lists import Appended, Item
from tapeflow._src.transforms.autograph.places import Attribute
from tapeflow._src.util import nest

# Up to this many items, a list whose length is known gets real ones. Each costs a node.
_UNROLL_LIMIT = 128


class Retrace(Exception):
    """The statement has to be traced again, with what was just learned of its lists."""


def lists_in(label: str, value: object, seen: set[int]) -> Iterator[tuple[str, list[Item]]]:
    """The lists in nested containers, with labels for messages."""
    if not isinstance(value, list | tuple | dict) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, list):
        yield label, value
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(inner, list | tuple | dict):
            yield from lists_in(f"{label}[{key!r}]", inner, seen)


def holds_traced(items: Sequence[Item]) -> bool:
    return any(isinstance(leaf, Symbol | Appended) for leaf in nest.flatten(list(items)))


def _leaf_type(leaf: object) -> TensorType | None:
    if isinstance(leaf, Tensor | VariableBase):
        return leaf.type
    if isinstance(leaf, int | float | complex | np.ndarray | np.generic):
        return TensorType(default_dtype(leaf), np.asarray(leaf).shape)
    return None


def is_stale(items: Sequence[Item]) -> bool:
    """Whether a list holds what an earlier trace left in it."""
    leaves = (x.count if isinstance(x, Appended) else x for x in nest.flatten(list(items)))
    return any(isinstance(x, Symbol) and not x.trace.open for x in leaves)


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
        for item in sorted(items, key=lambda item: not holds_traced([item])):
            leaves, structure = nest.split(item)
            types = list(map(_leaf_type, leaves))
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

    def __post_init__(self) -> None:
        # The earlier items stay in the list as they are, since it may outlive the trace.
        self._earlier = tuple(itertools.takewhile(lambda x: type(x) is not Appended, self.before))

    def get(self) -> tuple[TensorArray, ...]:
        current = self.holder.get() if self.holder else self.items
        if not isinstance(current, list):
            lists.refuse("assign another kind of value in place of")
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
        self.items[:] = [*self._earlier, Appended(self.item_type.structure, arrays, self._earlier)]
        if self.holder:
            self.holder.set(self.items)

    def _as_one_run(self, items: Sequence[Item]) -> Appended:
        found = lists.pieces(items)
        if Appended in map(type, found[1:]):
            lists.refuse("put other items before those of")
        if found and isinstance(found[0], Appended):
            return found[0].extended(found[1:])
        return Appended.empty(self.item_type.structure, self.item_type.elements).extended(found)

    def finish(self) -> None:
        """Makes it an ordinary list again, if it can be."""
        count = lists.length(self.items)
        if isinstance(count, int) and count <= _UNROLL_LIMIT:
            self.items[:] = lists.unrolled(self.items)


class ListWatcher:
    """Watches the lists that a statement can reach, and keeps a place for each one that grows.

    `roots` are the values that it reads, by label. Those in `own` are the function's own variables.
    To any other list only tensors count as appended: a number there is an effect of tracing.
    """

    def __init__(self, roots: Mapping[str, object], own: Collection[str]) -> None:
        self._roots, self._own = roots, own
        self._before = {id(items): (items, tuple(items)) for _, _, items in self._reachable()}
        self._is_first_trace = True
        self.growing: dict[str, GrowingList] = {}
        self.places: list[GrowingList] = []  # Those of the trace that is under way.
        for _, label, items in self._reachable():
            if lists.is_open(items):
                self._watch(label, items, items)

    def _reachable(self) -> Iterator[tuple[str, str, list[Item]]]:
        seen: set[int] = set()
        for root, value in self._roots.items():
            yield from ((root, *found) for found in lists_in(root, value, seen))

    def _watch(self, label: str, items: list[Item], grown: Sequence[Item]) -> bool:
        before = self._before.setdefault(id(items), (items, ()))[1]
        item_type = None if is_stale(before) else ItemType.of([*before, *grown])
        if item_type:
            self.growing[label] = GrowingList(items, before, item_type)
        return item_type is not None

    def take_over(
        self, assigned: Mapping[str, Attribute], in_place: Collection[str]
    ) -> dict[str, GrowingList]:
        """The places of the growing lists. One that the statement also assigns stands for that.

        `xs = xs + [x]` must leave the list that `xs` named as it was, but `xs += [x]` must not.
        """
        places = {}
        for label, place in self.growing.items():
            holder = assigned.get(label)
            items = place.items if holder is None or label in in_place else list(place.items)
            places[label] = dataclasses.replace(place, items=items, holder=holder)
            if holder:
                holder.set(items)
        self.places = list(places.values())
        return places

    def check(self) -> None:
        """Raises Retrace if a list has grown that has no place yet."""
        watched, found = {id(x.items) for x in (*self.growing.values(), *self.places)}, False
        for root, label, items in list(self._reachable()):
            if id(items) in watched or not (self._is_first_trace or id(items) in self._before):
                continue
            before = self._before.get(id(items), (items, ()))[1]
            new = items[len(before) :]
            if new and (root in self._own or holds_traced(new)):
                found |= self._watch(label, items, new)
        if found:
            raise Retrace

    def check_rebound(self, name: str, start: object, values: Sequence[object]) -> None:
        """Raises Retrace if a variable that starts as a list was given lists of other lengths."""
        ends = [x for x in values if isinstance(x, list)]
        if isinstance(start, list) and len(ends) == len(values) and name not in self.growing:
            self._before.setdefault(id(start), (start, tuple(start)))
            if self._watch(name, start, [x for end in ends for x in end]):
                raise Retrace

    def rewind(self) -> None:
        """Puts the lists back as they were before the statement."""
        self._is_first_trace = False
        for items, before in self._before.values():
            items[:] = before
