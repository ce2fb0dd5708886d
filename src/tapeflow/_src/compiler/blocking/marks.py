"""Following the axes of a pairwise matrix through the nodes that make it and read it."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import NamedTuple

from tapeflow._src.compiler.blocking.seeds import FEW
from tapeflow._src.compiler.passes.matching import elements, uniform_value
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.symbolic_sizes import quotient
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.cumulative import Cumulative
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import Reduction, reduce_max, reduce_min, reduce_sum
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.templates.buckets import by_nesting, typical

Label = int  # An axis of the matrix where it is first made.
Counts = Mapping[Label, int]  # The number of positions along each.
OUTPUT = -1  # The place of a node's result, after those of its operands.
VIEWS = (layout.reshape, layout.permute, layout.broadcast)
_HISTOGRAM_ROOM = 64  # Enough for a bias at each relative position, in 16 heads.


class Mark(NamedTuple):
    """Where a label lies in a value. After a reshape, it may be only a factor of an axis."""

    label: Label
    axis: int
    unit: int  # How far one position moves along the axis.
    # A loose mark only stems from its label, and has this many positions. It is never cut.
    length: int | None = None

    @property
    def loose(self) -> bool:
        return self.length is not None


@dataclasses.dataclass(frozen=True, slots=True)
class Part:
    """A value with its labels, which says how it is cut into blocks."""

    value: Symbol
    marks: tuple[Mark, ...]  # In the order of the labels.

    def __eq__(self, other: object) -> bool:
        """The `==` of a tensor is an op."""
        return isinstance(other, Part) and self.value is other.value and self.marks == other.marks

    def __hash__(self) -> int:
        return hash((self.value, self.marks))

    @property
    def labels(self) -> set[Label]:
        return {mark.label for mark in self.marks}

    def turned(self, pair: tuple[Label, Label]) -> "Part":
        """The same value, with each of a pair of labels in the place of the other."""
        other = dict(zip(pair, pair[::-1], strict=True))
        marks = (mark._replace(label=other.get(mark.label, mark.label)) for mark in self.marks)
        return Part(self.value, tuple(sorted(marks, key=lambda mark: mark.label)))

    def dims(self, counts: Counts, extents: Counts) -> Dims:
        """The shape of a block that has these `extents` along the labels."""
        dims = list(self.value.dims)
        for mark in self.marks:
            if not mark.loose:
                dims[mark.axis] = dims[mark.axis] // counts[mark.label] * extents[mark.label]
        return tuple(dims)

    def factors(self, counts: Counts) -> list[tuple[Label | None, int]]:
        """The shape with an axis for each label, as pairs of a label, if any, and a size."""
        found: list[tuple[Label | None, int]] = []
        for axis, size in enumerate(self.value.dims):
            labels = {m.unit: m.label for m in self.marks if m.axis == axis and not m.loose}
            for unit in reversed(by_nesting(labels)):
                count = counts[labels[unit]]
                found += [(None, size // (unit * count)), (labels[unit], count)]
                size = unit
            found.append((None, size))
        return [(label, size) for label, size in found if size != 1]


class Followed(NamedTuple):
    """The labels of one node."""

    parts: list[Part]  # Its operands, and then its result.
    whole: set[Label]  # Those along which it reads or writes at any place.
    # Those of them where it has so few places that every block can go through them all.
    sparse: Set[Label] = frozenset()

    @property
    def rigid(self) -> set[Label]:
        """Those along which it cannot work on blocks."""
        return self.whole - self.sparse


class _Axes(NamedTuple):
    """A name for each axis of each operand and of the result, as in an einsum."""

    names: Sequence[Sequence[Hashable]]
    whole: Sequence[Hashable] = ()
    resized: Sequence[Hashable] = ()  # These are whole too, and only loose marks pass along them.
    sparse: Sequence[Hashable] = ()


def _broadcast_axes(node: Node) -> _Axes:
    rank = len(node.output.dims)
    return _Axes([*(_from_end(x.dims, rank) for x in node.inputs), range(rank)])


def _from_end(dims: Dims, rank: int) -> list[int | None]:
    return [None if n == 1 else axis for axis, n in enumerate(dims, rank - len(dims))]


def _resized_axes(node: Node, changed: Sequence[int]) -> _Axes:
    """For a node whose values have the same axes, but for the `changed` ones."""
    return _Axes([range(len(node.output.dims))] * (len(node.inputs) + 1), changed, changed)


def _indexed_axes(node: Node, loose: Sequence[int], place: int) -> _Axes:
    """Takes the axes of the value at `place` that have loose marks."""
    (table, indices), axis, batch = node.inputs[:2], node.params.axis, node.params.batch
    own = list[Hashable](range(len(table.dims)))
    extra = [("index", i) for i in range(batch, len(indices.dims))]
    index, picked = [*own[:batch], *extra], [*own[:axis], *extra, *own[axis + 1 :]]
    results = [] if node.primitive is gather else [own]
    if len(extra) == 1 and (batch if place == 1 else axis) in loose:  # It reorders a loose axis.
        return _Axes([own, [*own[:batch], axis], own, *results], [axis], [axis])
    count = elements(node.output if node.primitive is gather else node.inputs[2])
    few = FEW * count <= elements(table) and not table.dtype.is_bool
    whole = [axis] if node.primitive is gather or _is_histogram(node) else [axis, *extra]
    sparse = [axis] if few else extra if results and _sums_into_few(node) else []
    return _Axes([own, index, picked, *results], whole, sparse=sparse)


def _sums_into_few(node: Node) -> bool:
    """Whether a scatter sums into a small table of zeros, so that each block may have its own."""
    table, _, updates = node.inputs
    small = FEW * elements(table) <= elements(updates)
    return node.params.how == "add" and small and uniform_value(table) == 0


def _is_histogram(node: Node) -> bool:
    """Whether that table is too small to cost anything."""
    table, _, updates = node.inputs
    return elements(table) ** 2 <= _HISTOGRAM_ROOM * elements(updates) and _sums_into_few(node)


def _axes_of(node: Node, place: int, part: Part) -> _Axes | None:
    primitive, params = node.primitive, node.params
    if isinstance(primitive, Elementwise) or primitive in (layout.broadcast, iota):
        return _broadcast_axes(node)
    if primitive is contract:
        return _Axes([params.left, params.right, params.out])
    if primitive in (gather, scatter):
        return _indexed_axes(node, [mark.axis for mark in part.marks if mark.loose], place)
    own = range(len(node.inputs[0].dims)) if node.inputs else range(0)
    if isinstance(primitive, Reduction):
        combines = primitive in (reduce_sum, reduce_max, reduce_min)
        kept = [axis for axis in own if axis not in params.axes]
        return _Axes([own, kept], () if combines else params.axes)
    if isinstance(primitive, Cumulative):
        return _Axes([own, own], [params.axis])
    if primitive is argsort:
        return _Axes([own, own], own[-1:])
    if primitive is layout.permute:
        return _Axes([own, params.order])
    if primitive is layout.concat:
        return _resized_axes(node, [params.axis])
    if primitive in (layout.slice, layout.pad):
        old, new = node.inputs[0].dims, node.output.dims
        return _resized_axes(node, [a for a in own if old[a] != new[a] or params.steps[a] != 1])
    return None


def _reshaped(mark: Mark, old: Dims, new: Dims, count: int) -> Mark | None:
    """None if the label would lie across two axes."""
    count = count if mark.length is None else mark.length
    stride, inside = mark.unit * math.prod(old[mark.axis + 1 :]), 1
    for axis in reversed(range(len(new))):
        unit = quotient(stride, inside)
        if unit is not None and quotient(new[axis], unit * count) is not None:
            return mark._replace(axis=axis, unit=unit)
        inside *= new[axis]
    return None


def _follow_reshape(node: Node, place: int, part: Part, counts: Counts) -> Followed:
    other = node.inputs[0] if place == OUTPUT else node.output
    moved = [_reshaped(m, part.value.dims, other.dims, counts[m.label]) for m in part.marks]
    found = Part(other, tuple(mark for mark in moved if mark))
    return Followed([found, part] if place == OUTPUT else [part, found], part.labels - found.labels)


def follow(node: Node, place: int, part: Part, counts: Counts) -> Followed | None:
    """Carries the labels of one of a node's values to the others. None if that is not known."""
    if node.primitive is layout.reshape:
        return _follow_reshape(node, place, part, counts)
    if (axes := _axes_of(node, place, part)) is None:
        return None
    named = [(mark, axes.names[place][mark.axis]) for mark in part.marks]

    def marked(x: Symbol, names: Sequence[Hashable]) -> Part:
        marks = []
        for mark, name in named:
            if name in names and name not in axes.resized:
                marks.append(mark._replace(axis=names.index(name)))
            elif name in names and mark.loose:
                length = x.dims[axis := names.index(name)]
                if length != 1 and FEW * typical(length) >= typical(counts[mark.label]):
                    marks.append(Mark(mark.label, axis, 1, length))
        return Part(x, tuple(marks))

    parts = [marked(*pair) for pair in zip((*node.inputs, node.output), axes.names, strict=True)]
    if axes.resized:
        parts[place] = part
    whole, sparse = (
        {mark.label for mark, name in named if name in names} for names in (axes.whole, axes.sparse)
    )
    return Followed(parts, whole, sparse)
