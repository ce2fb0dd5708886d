"""Subscripts of nested rows. A slice of a ragged axis is taken from each row by itself."""

from __future__ import annotations

from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import merge
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs
from tapeflow._src.ops.array.rearrange import tile as dense_tile
from tapeflow._src.ops.array.runs import INDEX, Extent, as_extent, take, vector_of
from tapeflow._src.ops.array.slicing import Item
from tapeflow._src.ops.ragged.nested import Nested, Partition, expand_dims, row_range, take_rows
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    floor_div,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
    neg,
    not_equal,
    sub,
)
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather

_ALL = slice(None)


def subscript(x: Nested, key: Item | Sequence[Item]) -> Nested:
    items: list[Item] = list(key) if isinstance(key, tuple | list) else [key]  # type: ignore[list-item]
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    missing = x.rank - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for a ragged tensor of rank {x.rank}")
    if gaps:
        items[gaps[0] : gaps[0] + 1] = [_ALL] * missing
    return _from_first_axis(x, items)


def _from_first_axis(x: Nested, items: list[Item]) -> Nested:
    if not items:
        return x
    if not x.partitions:
        return Nested(x.flat[tuple(items)])
    first, rest = items[0], items[1:]
    if first is None:
        return expand_dims(_from_first_axis(x, rest), 0)
    if isinstance(first, slice):
        return _from_second_axis(_rows_in(x, first), rest)
    return _from_first_axis(row(x, _integer(first)), rest)


def _from_second_axis(x: Nested, items: list[Item]) -> Nested:
    if not items:
        return x
    if not x.partitions:
        return Nested(x.flat[(_ALL, *items)])
    first, rest = items[0], items[1:]
    if first is None:
        return expand_dims(_from_second_axis(x, rest), 1)
    if isinstance(first, slice):
        x = _within_rows(x, first)
        return _from_second_axis(x.below(), rest).under(x.partitions[0])
    splits, length = x.partitions[0]
    if length is None:
        raise ValueError(
            "a ragged axis cannot be indexed by an integer, since some rows may lack that item; "
            "use a slice, or tf.gather with batch_dims"
        )
    places = runs.starts_of(splits) + _position(_integer(first), length)
    return _from_second_axis(take_rows(x.below(), places), rest)


def _integer(item: Item) -> Extent:
    if item is None or item is Ellipsis or isinstance(item, slice | bool):
        raise TypeError(f"an index must be an integer, a slice, None or ..., not {item!r}")
    return as_extent(item, "an index")


def _position(index: Extent, size: Extent) -> Extent:
    """An index that counts from the start, and is in range."""
    if isinstance(index, Tensor) or isinstance(size, Tensor):
        return _checked_position(index, size)
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for size {size}")
    return index % size


@op("index", "size")
def _checked_position(index: Extent, size: Extent) -> Tensor:
    i, n = to_tensor(index, INDEX), to_tensor(size, INDEX)
    check(bitwise_and(less_equal(neg(n), i), less(i, n)), "index ", i, " is out of range for ", n)
    return select(less(i, 0), add(i, n), i)


def row(x: Nested, index: Extent) -> Nested:
    """One slice along the first axis."""
    (splits, length), at = x.partitions[0], _position(index, x.items())
    if length is not None:
        return take_rows(x.below(), runs.positions(length) + splits[at])
    return row_range(x.below(), as_extent(splits[at]), as_extent(splits[at + 1]))


def _bounds(item: slice) -> list[Extent | None]:
    bounds = [None if b is None else _integer(b) for b in (item.start, item.stop, item.step)]
    if not isinstance(bounds[2], Tensor) and bounds[2] == 0:
        raise ValueError("the step of a slice must not be zero")
    return bounds


def _is_whole(bounds: Sequence[Extent | None]) -> bool:
    return all(bound is None for bound in bounds)


def _rows_in(x: Nested, item: slice) -> Nested:
    bounds, count = _bounds(item), x.items()
    if _is_whole(bounds):
        return x
    if not any(isinstance(n, Tensor) for n in (count, *bounds)):
        start, stop, step = slice(*bounds).indices(count)
        if step == 1:
            return row_range(x, start, max(start, stop))
    first, lengths = _slice_of_rows(vector_of([count]), *bounds)
    steps = runs.positions(as_extent(lengths[0])) * (1 if bounds[2] is None else bounds[2])
    return take_rows(x, first + steps)


def _within_rows(x: Nested, item: slice) -> Nested:
    bounds, old = _bounds(item), x.partitions[0]
    if _is_whole(bounds):
        return x
    uniform = None
    if old.uniform is not None and not any(isinstance(bound, Tensor) for bound in bounds):
        uniform = len(range(old.uniform)[slice(*bounds)])
    first, lengths = _slice_of_rows(old.lengths, *bounds)
    new, step = Partition.of_lengths(lengths, uniform), 1 if bounds[2] is None else bounds[2]
    reverses = _is_whole(bounds[:2]) and not isinstance(step, Tensor) and abs(step) == 1
    total = x.items(1) if reverses else new.total
    sources = _stepped(new.splits, runs.starts_of(old.splits) + first, step, total)
    return take_rows(x.below(), sources, permutes=reverses).under(new)


@op("lengths", "start", "stop", "step")
def _slice_of_rows(
    lengths: Tensor, start: TensorLike | None, stop: TensorLike | None, step: TensorLike | None
) -> tuple[Tensor, Tensor]:
    """Where a slice starts in rows of these lengths, and how many items it takes, as in Python."""
    stride = to_tensor(1 if step is None else step, INDEX)
    check(not_equal(stride, 0), "the step of a slice must not be zero")
    backward = less(stride, 0)
    low = neg(cast(backward, INDEX))
    high = add(lengths, low)

    def clipped(bound: TensorLike) -> Tensor:
        index = to_tensor(bound, INDEX)
        return minimum(maximum(select(less(index, 0), add(index, lengths), index), low), high)

    first = select(backward, high, low) if start is None else clipped(start)
    last = select(backward, low, high) if stop is None else clipped(stop)
    counts = neg(floor_div(sub(first, last), select(not_equal(stride, 0), stride, 1)))
    return layout.broadcast(first, lengths.dims), maximum(counts, 0)


@op("splits", "starts", "step", sizes=["total"])
def _stepped(splits: Tensor, starts: Tensor, step: TensorLike, total: Extent) -> Tensor:
    merge(splits.dims[0] - 1, starts.dims[0])
    ids = runs.run_ids(splits, total)
    return add(gather(starts, ids), mul(runs.offsets_in(splits, ids), to_tensor(step, INDEX)))


def reverse(x: Nested, axes: Sequence[int]) -> Nested:
    if 0 in axes:
        x = take_rows(x, runs.positions(x.items())[::-1], permutes=True)
    flipped = [slice(None, None, -1) if axis in axes else _ALL for axis in range(1, x.rank)]
    return _from_second_axis(x, list(flipped))


def tile(x: Nested, multiples: Sequence[int]) -> Nested:
    if multiples[0] != 1:
        count = x.items()
        x = take_rows(x, runs.positions(count * multiples[0]) % count)
    return _tiled_rows(x, multiples[1:])


def _tiled_rows(x: Nested, multiples: Sequence[int]) -> Nested:
    if not x.partitions:
        return Nested(dense_tile(x.flat, [1, *multiples]))
    old, times = x.partitions[0], multiples[0]
    new = Partition(old.splits * times, None if old.uniform is None else old.uniform * times)
    ids = runs.run_ids(new.splits, x.items(1) * times)
    sources = take(old.splits, ids) + runs.offsets_in(new.splits, ids) % take(old.lengths, ids)
    inner = x.below() if times == 1 else take_rows(x.below(), sources)
    return _tiled_rows(inner, multiples[1:]).under(new)
