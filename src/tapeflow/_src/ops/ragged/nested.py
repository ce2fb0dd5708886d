"""Nested rows: the plain data behind a ragged tensor, and the ways to regroup and pick rows.

The *items* of level 0 are the slices along the first axis. Partition k cuts the items of level
k + 1 into a row for each item of level k. The items of the last level are the slices of `flat`.
A dense tensor is the case of no partitions, so each algorithm serves mixed operands too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.sizes import merge
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs
from tapeflow._src.ops.array.runs import Extent, known, refolded, size_of, take
from tapeflow._src.ops.array.shapes import expand_dims as dense_expand_dims
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.effects import check
from tapeflow._src.util.errors import ShapeError


class Partition(NamedTuple):
    splits: Tensor  # int64
    uniform: int | None = None  # The length of every row, if that is static.

    @classmethod
    def of_lengths(cls, lengths: Tensor, uniform: int | None = None) -> Partition:
        return cls(runs.splits_of(lengths), uniform)

    @classmethod
    def even(cls, count: Extent, length: Extent) -> Partition:
        """`count` rows of one length."""
        return cls(runs.positions(count + 1) * length, known(length))

    @property
    def nrows(self) -> Extent:
        return size_of(self.splits) - 1

    @property
    def lengths(self) -> Tensor:
        return runs.lengths_of(self.splits)

    @property
    def total(self) -> Extent:
        """The number of items in all rows, where no shape tells it."""
        return runs.total_of(self.splits) if self.uniform is None else self.nrows * self.uniform


class Nested(NamedTuple):
    flat: Tensor
    partitions: tuple[Partition, ...] = ()

    @property
    def depth(self) -> int:
        return len(self.partitions)

    @property
    def rank(self) -> int:
        return self.depth + runs.rank_of(self.flat)

    @property
    def shape(self) -> TensorShape:
        if not self.partitions:
            return self.flat.shape
        splits = self.partitions[0].splits.shape[0]
        outer = [None if splits is None else splits - 1, *(p.uniform for p in self.partitions)]
        return outer + self.flat.shape[1:]

    def items(self, level: int = 0) -> Extent:
        """The number of items of a level."""
        return self.partitions[level].nrows if level < self.depth else size_of(self.flat)

    def row_ids(self, level: int = 0) -> Tensor:
        """For each item of the next level, the item of this one that it lies in."""
        return runs.run_ids(self.partitions[level].splits, self.items(level + 1))

    def below(self, level: int = 1) -> Nested:
        """The items of a level, as one list."""
        return Nested(self.flat, self.partitions[level:])

    def under(self, *outer: Partition) -> Nested:
        """Undoes `below`."""
        return Nested(self.flat, (*outer, *self.partitions))

    def with_flat(self, flat: Tensor) -> Nested:
        return Nested(flat, self.partitions)

    def deepened(self, depth: int) -> Nested:
        """The same tensor with at least `depth` partitions, made of the leading axes of `flat`."""
        x = self
        while x.depth < depth:
            if x.flat.dims is not None and len(x.flat.dims) < 2:
                raise ShapeError(f"shape {self.shape} has fewer than {depth + 1} axes")
            rows = Partition.even(size_of(x.flat), size_of(x.flat, 1))
            x = Nested(refolded(x.flat, 0, 2), (*x.partitions, rows))
        return x

    def shallowed(self, depth: int = 0) -> Nested:
        """Undoes `deepened`, as far as the last partitions are uniform."""
        x = self
        while x.depth > depth and (last := x.partitions[-1]).uniform is not None:
            x = Nested(refolded(x.flat, 0, 1, [last.nrows, last.uniform]), x.partitions[:-1])
        return x


@op("a", "b")
def check_same_rows(a: Tensor, b: Tensor) -> Tensor:
    """Checks that two vectors of splits are equal."""
    merge(a.dims[0] - 1, b.dims[0] - 1, "the numbers of rows")
    lengths = runs.lengths_of(a), runs.lengths_of(b)
    return check(equal(*lengths), "the rows differ in length: ", lengths[0], " and ", lengths[1])


def shared_partitions(operands: Sequence[Nested], depth: int) -> tuple[Partition, ...]:
    """The first `depth` partitions of operands that must agree in them."""
    first = operands[0].partitions[:depth]
    for other in operands[1:]:
        for ours, theirs in zip(first, other.partitions, strict=False):
            if ours.splits is not theirs.splits:
                check_same_rows(ours.splits, theirs.splits)
    return first


def take_rows(x: Nested, rows: Tensor, permutes: bool = False) -> Nested:
    """The items of level 0 that a vector names. If it `permutes` them, no size depends on data."""
    if not x.partitions:
        return Nested(take(x.flat, rows))
    old = x.partitions[0]
    new = Partition.of_lengths(take(old.lengths, rows), old.uniform)
    total = x.items(1) if permutes else new.total
    sources = runs.laid_from(new.splits, take(old.splits, rows), total)
    return take_rows(x.below(), sources, permutes).under(new)


def row_range(x: Nested, start: Extent, stop: Extent) -> Nested:
    """The items of level 0 from `start` to `stop`, which must be in range and in order."""
    if not x.partitions:
        return Nested(runs.window(x.flat, start, stop - start))
    old = x.partitions[0]
    splits = runs.window(old.splits, start, stop - start + 1)
    first, last = runs.as_extent(splits[0]), runs.as_extent(splits[-1])
    return row_range(x.below(), first, last).under(Partition(splits - first, old.uniform))


def expand_dims(x: Nested, axis: int) -> Nested:
    """Inserts an axis of size 1."""
    if axis > x.depth or not x.partitions:
        return x.with_flat(dense_expand_dims(x.flat, axis - x.depth))
    if axis == 0:
        return x.under(Partition.even(1, x.items()))
    ones = Partition.even(x.items(axis - 1), 1)
    return Nested(x.flat, (*x.partitions[: axis - 1], ones, *x.partitions[axis - 1 :]))


def merge_dims(x: Nested, outer: int, inner: int) -> Nested:
    """Makes one axis of those from `outer` to `inner`, inclusive."""
    if outer == inner:
        return x
    if outer > x.depth:
        return x.with_flat(refolded(x.flat, outer - x.depth, inner - x.depth + 1))
    x = x.deepened(inner)
    if outer == 0:
        return x.below(inner)
    merged = x.partitions[outer - 1 : inner]
    splits = merged[0].splits
    for partition in merged[1:]:
        splits = take(partition.splits, splits)
    lengths = [p.uniform for p in merged if p.uniform is not None]
    uniform = math.prod(lengths) if len(lengths) == len(merged) else None
    return x.below(inner).under(*x.partitions[: outer - 1], Partition(splits, uniform))


def coordinates(x: Nested) -> list[Tensor]:
    """For each slice of `flat`, its index along the first axis and along each partitioned one."""
    found = [runs.positions(x.items())]
    for level, partition in enumerate(x.partitions):
        ids = x.row_ids(level)
        outer = [take(column, ids) for column in found] if level else [ids]
        found = [*outer, runs.offsets_in(partition.splits, ids)]
    return found


def bounding_sizes(x: Nested) -> list[Extent]:
    """The shape of the smallest dense tensor that holds all rows."""
    widths = [
        runs.as_extent(runs.largest(p.lengths)) if p.uniform is None else p.uniform
        for p in x.partitions
    ]
    inner = [size_of(x.flat, axis) for axis in range(1, runs.rank_of(x.flat))]
    return [x.items(), *widths, *inner]
