"""Repeating, rolling, reversing and padding."""

import math
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import (
    UNKNOWN,
    Dims,
    merge,
    merge_dims,
    replace,
    to_axes,
    to_axis,
    to_dims,
    to_shape,
)
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import positions, to_indices, to_scalar
from tapeflow._src.ops.array.static import entries
from tapeflow._src.ops.math.reductions import cumsum
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import floor_mod, less, less_equal, sub
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.util.errors import ShapeError


@op("input")
def tile(input: Any, multiples: Any, name: Any = None) -> Tensor:
    """Repeats the whole tensor multiples[i] times along each axis i.

    >>> tf.tile([1, 2], [2]).numpy().tolist()
    [1, 2, 1, 2]
    """
    x, counts = to_tensor(input), to_shape(multiples)
    merge(len(counts), len(x.dims), "the number of multiples and the rank")
    pairs = list(zip(counts, x.dims, strict=True))
    spaced = layout.insert_axes(x, range(0, 2 * len(pairs), 2))
    copies = layout.broadcast(spaced, [n for pair in pairs for n in pair])
    return layout.reshape(copies, [count * n for count, n in pairs])


def repeat(input: Any, repeats: Any, axis: Any = None, name: Any = None) -> Tensor:
    """Repeats each slice along `axis` in place, all equally or each its own number of times.

    Without `axis`, the tensor is flattened first.

    >>> tf.repeat([1, 2, 3], [2, 0, 1]).numpy().tolist()
    [1, 1, 3]
    """
    if type(repeats) is int:
        return _repeat_evenly(input, repeats, axis)
    return _repeat(input, repeats, axis)


def _repeated_axis(input: Any, axis: Any) -> tuple[Tensor, int]:
    x = to_tensor(input)
    if axis is None or not x.dims:
        x = layout.reshape(x, [math.prod(x.dims)])
    return x, to_axis(0 if axis is None else axis, len(x.dims))


@op("input")
def _repeat_evenly(input: Any, count: Any, axis: Any) -> Tensor:
    x, axis = _repeated_axis(input, axis)
    dims = replace(x.dims, axis, x.dims[axis], *to_shape(count))
    copies = layout.broadcast(layout.insert_axes(x, [axis + 1]), dims)
    return layout.flatten_axes(copies, axis, axis + 2)


@op("input", "repeats")
def _repeat(input: Any, repeats: Any, axis: Any) -> Tensor:
    counts = cast(to_indices(repeats, "repeats"), dtypes.int64)
    if counts.dims in ((), (1,)):
        return _repeat_evenly(input, counts, axis)
    x, axis = _repeated_axis(input, axis)
    merge_dims(counts.dims, (x.dims[axis],))
    check(less_equal(0, counts), "repeat: repeats must not be negative, but are ", counts)
    return _repeat_until(x, cumsum(counts), reduce_sum(counts, [0]), axis)


@op("x", "ends")
def _repeat_until(x: Any, ends: Any, total: Any, axis: int) -> Tensor:
    """Each position takes the slice whose number is that of the runs that ended before it."""
    nothing = layout.full(to_shape(total + 1), 0, ends.dtype)
    marks = scatter(nothing, ends, layout.full(ends.dims, 1, ends.dtype), "add")
    return gather(x, cumsum(layout.narrow(marks, 0, 0, total)), axis)


@op("input", "shift")
def roll(input: Any, shift: Any, axis: Any, name: Any = None) -> Tensor:
    """Moves elements `shift` places forward along `axis`, around the end. Both may be lists.

    >>> tf.roll([1, 2, 3, 4], 1, 0).numpy().tolist()
    [4, 1, 2, 3]
    """
    x, shifts, axes = to_tensor(input), entries(shift, "shifts"), to_dims(axis)
    merge(len(shifts), len(axes), "the numbers of shifts and axes")
    for amount, one in zip(shifts, axes, strict=True):
        x = _roll_axis(x, amount, to_axis(one, len(x.dims)))
    return x


def _roll_axis(x: Tensor, amount: int | Tensor, axis: int) -> Tensor:
    n = x.dims[axis]
    if n is UNKNOWN or n == 0:
        return x
    if isinstance(amount, Tensor):
        return gather(
            x, floor_mod(sub(iota(n, dtypes.int64), amount), constant(n, amount.dtype)), axis
        )
    cut = -amount % n
    parts = [layout.narrow(x, axis, cut, n - cut), layout.narrow(x, axis, 0, cut)]
    return layout.concat(parts, axis) if cut else x


@op("tensor")
def reverse(tensor: Any, axis: Any, name: Any = None) -> Tensor:
    """Reverses the order of the elements along each axis in the list `axis`."""
    x = to_tensor(tensor)
    return layout.reverse(x, to_axes(to_dims(axis), len(x.dims)))


@op("input", "seq_lengths")
def reverse_sequence(
    input: Any, seq_lengths: Any, seq_axis: Any = None, batch_axis: Any = None, name: Any = None
) -> Tensor:
    """Reverses the first seq_lengths[i] steps along `seq_axis` of each example i.

    >>> tf.reverse_sequence([[1, 2, 3], [4, 5, 6]], [2, 3], seq_axis=1).numpy().tolist()
    [[2, 1, 3], [6, 5, 4]]
    """
    x, lengths = to_tensor(input), cast(to_indices(seq_lengths, "lengths"), dtypes.int64)
    batch, time = to_axis(batch_axis or 0, len(x.dims)), to_axis(seq_axis, len(x.dims))
    if batch == time or len(lengths.dims) != 1:
        raise ShapeError("expected two different axes, and a vector of lengths")
    x, time = layout.move_axis(x, batch, 0), time + (time < batch)
    ends, steps = layout.insert_axes(lengths, [1]), positions(x.dims[time], 1, 2)
    sources = select(less(steps, ends), sub(sub(ends, 1), steps), steps)
    # A negative length becomes a position that the gather refuses.
    sources = select(less(ends, 0), -1, sources)
    return layout.move_axis(gather(x, sources, time, 1), 0, batch)


def to_margins(paddings: Any, count: int) -> list[Dims]:
    """An argument that gives (before, after) for each of `count` axes."""
    margins = [to_shape(pair) for pair in paddings]
    if len(margins) != count or any(len(pair) != 2 for pair in margins):
        raise ShapeError(f"expected a pair of numbers for each of {count} axes, not {paddings}")
    return margins


def add_margins(x: Tensor, margins: Any, fill: Any = 0) -> Tensor:
    """Surrounds `x` with a Python number."""
    dims = [n + before + after for n, (before, after) in zip(x.dims, margins, strict=True)]
    return layout.pad(x, dims, [before for before, _ in margins], fill=fill)


def cut_margins(x: Tensor, margins: Any) -> Tensor:
    """Undoes `add_margins`."""
    dims = [n - before - after for n, (before, after) in zip(x.dims, margins, strict=True)]
    return layout.slice(x, to_shape(dims), [before for before, _ in margins])


@op("tensor", "constant_values")
def pad(
    tensor: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0, name: Any = None
) -> Tensor:
    """Adds paddings[i] = (before, after) elements along each axis i.

    They are `constant_values`, or mirror the tensor: without its edge in mode "REFLECT", and with
    it in mode "SYMMETRIC".

    >>> tf.pad([1, 2, 3], [[2, 1]], "REFLECT").numpy().tolist()
    [3, 2, 1, 2, 3, 2]
    """
    x, mode = to_tensor(tensor), str(mode).upper()
    margins = to_margins(paddings, len(x.dims))
    if mode in ("REFLECT", "SYMMETRIC"):
        for axis, (before, after) in enumerate(margins):
            x = _mirror(x, axis, before, after, skip=int(mode == "REFLECT"))
        return x
    if mode != "CONSTANT":
        raise ShapeError(f'mode must be "CONSTANT", "REFLECT" or "SYMMETRIC", not {mode!r}')
    if type(constant_values) is int and constant_values == 0:
        return add_margins(x, margins)
    value = to_scalar(constant_values, "constant_values", x.dtype)
    if type(constant_values) in (int, float):
        return add_margins(x, margins, constant_values)
    inside = add_margins(layout.full(x.dims, True, dtypes.bool), margins)
    return select(inside, add_margins(x, margins), value)


def _mirror(x: Tensor, axis: int, before: Any, after: Any, skip: int) -> Tensor:
    n = x.dims[axis]
    if (before, after) == (0, 0):
        return x
    if UNKNOWN not in (n, before, after) and max(before, after) > n - skip:
        raise ShapeError(f"axis {axis} is too short to mirror {before} and {after} elements")
    head, tail = (
        layout.narrow(x, axis, skip, before),
        layout.narrow(x, axis, n - skip - after, after),
    )
    return layout.concat([layout.reverse(head, [axis]), x, layout.reverse(tail, [axis])], axis)
