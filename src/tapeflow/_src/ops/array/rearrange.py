"""Repeating, rolling, reversing and padding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tapeflow._src.dispatch.aliases import IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import (
    Dims,
    is_unknown,
    merge,
    merge_dims,
    replace,
    to_axes,
    to_axis,
    to_dims,
    to_shape,
    to_size,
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

# A pair (before, after) for each axis: nested lists, an array or a tensor.
Paddings = Iterable[ShapeLike]


@op("input", sizes=["multiples"])
def tile(input: TensorLike, multiples: ShapeLike, name: str | None = None) -> Tensor:
    """Repeats a whole tensor along each of its axes.

    Args:
        input: The tensor to repeat.
        multiples: The number of copies along each axis: a list or vector as long as the rank.
        name: A name for the op.

    Returns:
        A tensor with the dtype of `input`, whose axis i has size `input.shape[i] * multiples[i]`.

    Examples:
        >>> tf.tile([1, 2], [2]).numpy().tolist()
        [1, 2, 1, 2]
    """
    x, counts = to_tensor(input), to_shape(multiples)
    merge(len(counts), len(x.dims), "the number of multiples and the rank")
    pairs = list(zip(counts, x.dims, strict=True))
    spaced = layout.insert_axes(x, range(0, 2 * len(pairs), 2))
    copies = layout.broadcast(spaced, [n for pair in pairs for n in pair])
    return layout.reshape(copies, [count * n for count, n in pairs])


def repeat(
    input: TensorLike, repeats: TensorLike, axis: IntLike | None = None, name: str | None = None
) -> Tensor:
    """Repeats each slice along an axis, with its copies next to each other.

    Args:
        input: The tensor whose slices are repeated.
        repeats: The number of copies: one integer for all slices, or a vector with one for each.
        axis: The axis to repeat along. By default the tensor is flattened first.
        name: Not used.

    Returns:
        A tensor with the dtype of `input`, and its shape except along `axis`. Without `axis`, a
        vector.

    Examples:
        >>> tf.repeat([1, 2, 3], [2, 0, 1]).numpy().tolist()
        [1, 1, 3]
    """
    if type(repeats) is int:
        return _repeat_evenly(input, repeats, axis)
    return _repeat(input, repeats, axis)


def _repeated_axis(input: TensorLike, axis: IntLike | None) -> tuple[Tensor, int]:
    x = to_tensor(input)
    if axis is None or not x.dims:
        x = layout.reshape(x, [math.prod(x.dims)])
    return x, to_axis(0 if axis is None else axis, len(x.dims))


@op("input", sizes=["count"])
def _repeat_evenly(input: TensorLike, count: IntLike, axis: IntLike | None) -> Tensor:
    x, axis = _repeated_axis(input, axis)
    dims = replace(x.dims, axis, x.dims[axis], *to_shape(count))
    copies = layout.broadcast(layout.insert_axes(x, [axis + 1]), dims)
    return layout.flatten_axes(copies, axis, axis + 2)


@op("input", "repeats")
def _repeat(input: TensorLike, repeats: TensorLike, axis: IntLike | None) -> Tensor:
    counts = cast(to_indices(repeats, "repeats"), dtypes.int64)
    if counts.dims in ((), (1,)):
        return _repeat_evenly(input, counts, axis)
    x, axis = _repeated_axis(input, axis)
    merge_dims(counts.dims, (x.dims[axis],))
    check(less_equal(0, counts), "repeat: repeats must not be negative, but are ", counts)
    return _repeat_until(x, cumsum(counts), reduce_sum(counts, [0]), axis)


@op("x", "ends", sizes=["total"])
def _repeat_until(x: Tensor, ends: Tensor, total: IntLike, axis: int) -> Tensor:
    """Repeats the slices of `x` in runs that stop at `ends`, for `total` positions in all.

    A position takes slice i if exactly i runs have ended at or before it.
    """
    length = to_size(total)
    nothing = layout.full(to_shape(length + 1), 0, ends.dtype)
    marks = scatter(nothing, ends, layout.full(ends.dims, 1, ends.dtype), "add")
    return gather(x, cumsum(layout.narrow(marks, 0, 0, length)), axis)


@op("input", "shift")
def roll(
    input: TensorLike, shift: TensorLike, axis: IntLike | Sequence[IntLike], name: str | None = None
) -> Tensor:
    """Moves elements along an axis. Those that pass the end come back in at the start.

    Args:
        input: The tensor to roll.
        shift: How many places to move toward higher indices, or toward lower ones if negative. It
            may be a list or vector, with an amount for each item of `axis`.
        axis: The axis, or a list of axes. The shifts of an axis that is listed twice add up.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `input`.

    Examples:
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
    if is_unknown(n) or n == 0:
        return x
    if isinstance(amount, Tensor):
        return gather(
            x, floor_mod(sub(iota(n, dtypes.int64), amount), constant(n, amount.dtype)), axis
        )
    cut = -amount % n
    parts = [layout.narrow(x, axis, cut, n - cut), layout.narrow(x, axis, 0, cut)]
    return layout.concat(parts, axis) if cut else x


@op("tensor")
def reverse(
    tensor: TensorLike, axis: IntLike | Sequence[IntLike], name: str | None = None
) -> Tensor:
    """Reverses the order of the elements along some axes.

    Args:
        tensor: The tensor to reverse.
        axis: A list of distinct axes.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `tensor`.

    Examples:
        >>> tf.reverse([[1, 2], [3, 4]], [1]).numpy().tolist()
        [[2, 1], [4, 3]]
    """
    x = to_tensor(tensor)
    return layout.reverse(x, to_axes(to_dims(axis), len(x.dims)))


@op("input", "seq_lengths")
def reverse_sequence(
    input: TensorLike,
    seq_lengths: TensorLike,
    seq_axis: IntLike | None = None,
    batch_axis: IntLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Reverses the first `seq_lengths[i]` steps of each example i, and leaves the rest in place.

    Args:
        input: A batch of padded sequences.
        seq_lengths: An integer vector with a length for each example, from 0 to the size of
            `seq_axis`.
        seq_axis: The axis of the steps. It must be given.
        batch_axis: The axis of the examples. By default, 0.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `input`.

    Examples:
        >>> tf.reverse_sequence([[1, 2, 3], [4, 5, 6]], [2, 3], seq_axis=1).numpy().tolist()
        [[2, 1, 3], [6, 5, 4]]
    """
    if seq_axis is None:
        raise TypeError("reverse_sequence: seq_axis must be given")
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


def to_margins(paddings: Paddings, count: int) -> list[Dims]:
    """An argument that gives (before, after) for each of `count` axes."""
    margins = [to_shape(pair) for pair in paddings]
    if len(margins) != count or any(len(pair) != 2 for pair in margins):
        raise ShapeError(f"expected a pair of numbers for each of {count} axes, not {paddings}")
    return margins


def add_margins(x: Tensor, margins: Sequence[Dims], fill: float = 0) -> Tensor:
    """Surrounds `x` with the number `fill`, by a pair (before, after) for each axis."""
    dims = [n + before + after for n, (before, after) in zip(x.dims, margins, strict=True)]
    return layout.pad(x, dims, [before for before, _ in margins], fill=fill)


def cut_margins(x: Tensor, margins: Sequence[Dims]) -> Tensor:
    """Undoes `add_margins`."""
    dims = [n - before - after for n, (before, after) in zip(x.dims, margins, strict=True)]
    return layout.slice(x, to_shape(dims), [before for before, _ in margins])


@op("tensor", "constant_values", sizes=["paddings"])
def pad(
    tensor: TensorLike,
    paddings: Paddings,
    mode: str = "CONSTANT",
    constant_values: TensorLike = 0,
    name: str | None = None,
) -> Tensor:
    """Adds elements before and after a tensor, along each of its axes.

    Args:
        tensor: The tensor to pad.
        paddings: A pair `(before, after)` for each axis, of numbers that are not negative.
        mode: "CONSTANT" pads with `constant_values`. "REFLECT" mirrors the tensor without repeating
            its edge, and so can add at most `size - 1` elements on a side. "SYMMETRIC" repeats the
            edge, and can add `size`. Upper and lower case are both accepted.
        constant_values: The scalar that mode "CONSTANT" pads with.
        name: A name for the op.

    Returns:
        A tensor with the dtype of `tensor`, in which each axis has grown by `before + after`.

    Examples:
        >>> tf.pad([[1, 2]], [[1, 0], [0, 1]]).numpy().tolist()
        [[0, 0, 0], [1, 2, 0]]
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
    if type(constant_values) is int or type(constant_values) is float:
        return add_margins(x, margins, constant_values)
    inside = add_margins(layout.full(x.dims, True, dtypes.bool), margins)
    return select(inside, add_margins(x, margins), value)


def _mirror(x: Tensor, axis: int, before: int, after: int, skip: int) -> Tensor:
    """Pads one axis with its mirror images, which leave out `skip` elements at the edge."""
    n = x.dims[axis]
    if not is_unknown(before, after) and (before, after) == (0, 0):
        return x
    if not is_unknown(n, before, after) and max(before, after) > n - skip:
        raise ShapeError(f"axis {axis} is too short to mirror {before} and {after} elements")
    head, tail = (
        layout.narrow(x, axis, skip, before),
        layout.narrow(x, axis, n - skip - after, after),
    )
    return layout.concat([layout.reverse(head, [axis]), x, layout.reverse(tail, [axis])], axis)
