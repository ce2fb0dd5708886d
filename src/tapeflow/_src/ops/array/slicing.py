"""Subscripts and slices.

A slice at a known place is built into the program. One whose place is only known at run time, or
keeps changing, is a gather, so that all places share one program.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import (
    IntLike,
    SupportsArray,
    TensorLike,
)
from tapeflow._src.dispatch.convert import default_dtype, to_tensor, unwrapped
from tapeflow._src.dispatch.op import op, shortcut
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import NO_PARAMS, Symbol
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.sizes import (
    Dims,
    is_unknown,
    replace,
    some_size,
    to_axis,
    to_dims,
    to_size,
)
from tapeflow._src.ir.symbolic_sizes import SymbolicSize, ceil_div
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.ops.array.static import entries
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import less, maximum, minimum, sub
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.ranges import block_length, linear_form
from tapeflow._src.util.errors import DTypeError, ShapeError

Slice: TypeAlias = builtins.slice
_ALL = Slice(None)
_NUMBERS = int, SymbolicSize

# What stands between the brackets of a subscript: one item, several, or a boolean mask.
Item: TypeAlias = int | np.integer | Tensor | VariableBase | Slice | EllipsisType | None
Key: TypeAlias = Item | tuple[Item, ...] | list[Item] | SupportsArray
# An integer for each axis or item.
Bounds: TypeAlias = Sequence[int | Tensor] | Tensor | np.ndarray


class Subscriptable(Protocol):
    """A value that takes subscripts, such as a `tf.Variable`."""

    def __getitem__(self, key: Key, /) -> Tensor: ...


def _getitem(tensor: Tensor | VariableBase, key: Key) -> Tensor:
    """Indexes as NumPy does, by integers, slices, None and the ellipsis, or by a boolean mask.

    To pick by a vector of indices, use `tf.gather`.

    Args:
        tensor: The tensor or variable to index.
        key: What stands between the brackets. Integers and the bounds of slices may be scalar
            tensors, and count from the end if negative. A list counts as a tuple, with an item for
            each axis. A mask must be the whole key.

    Returns:
        A tensor of the same dtype. An integer removes its axis, and None adds one of size 1.

    Examples:
        >>> x = tf.constant([[1, 2, 3], [4, 5, 6]])
        >>> x[-1, ::-2].numpy().tolist(), x[x > 4].numpy().tolist()
        ([6, 4], [5, 6])
    """
    if type(key) is Slice and key.step is None:
        taken = _take_moving(tensor, 0, key)
        return _subscript(tensor, key) if taken is None else taken
    items = key if isinstance(key, tuple | list) else (key,)
    for i, item in enumerate(items):
        if type(item) is Slice and item.step is None and item != _ALL:
            taken = _take_moving(tensor, _axis_of(items, i), item)
            if taken is not None:
                rest = replace(items, i, _ALL)
                return getitem(taken, rest) if len(items) > 1 else taken
    return _subscript(tensor, key)


def _axis_of(items: Sequence[Key], position: int) -> int:
    """The axis that an item indexes, counted from the end if it follows an ellipsis."""
    if any(item is Ellipsis for item in items[:position]):
        return -sum(item is not None for item in items[position:])
    return sum(item is not None for item in items[:position])


def _is_traced(bound: IntLike | None) -> bool:
    return type(bound) is Symbol and static_value(bound) is None


def _take_moving(tensor: Tensor | VariableBase, axis: int, item: Slice) -> Tensor | None:
    """A slice of one axis if its place varies, and None if it is better built in."""
    start, stop = item.start, item.stop
    if not (current_trace() and (_is_traced(start) or _is_traced(stop))):
        return None
    return _between(to_tensor(tensor), 0 if start is None else start, stop, axis)


def _distance(start: TensorLike, stop: TensorLike | None) -> int | None:
    """k, if a slice is known to be x[i : i + k] for some i."""
    (terms, offset), (stop_terms, stop_offset) = linear_form(start), linear_form(stop)
    return stop_offset - offset if terms == stop_terms and stop_offset > offset else None


def _from_end(index: TensorLike, size: int) -> Tensor:
    """An index operand as an int64, with negative ones counted from the end."""
    index = cast(to_indices(index, "an index"), dtypes.int64)
    if index.dims:
        raise DTypeError(f"an index must be a slice, None, ... or an integer, not {index.type}")
    return index if is_unknown(size) else select(less(index, 0), add(index, size), index)


def _between(x: Tensor, start: TensorLike, stop: TensorLike | None, axis: int) -> Tensor:
    """A slice between bounds that are only known at run time."""
    first, length, size = _span(x, start, stop, axis)
    block = _distance(start, stop)
    if block and isinstance(start, Tensor) and start.dims == ():
        operands = length, start, size, constant(block, dtypes.int64)
        (length,) = block_length.rebind(operands, NO_PARAMS)
    return _run(x, first, axis, length)


@op("tensor", "start", "stop", shape=shape_rules.of_rank(0))
def _span(tensor: Tensor, start: TensorLike, stop: TensorLike | None, axis: int) -> list[Tensor]:
    """Where a slice starts once it is clipped to its axis, its length, and that of the axis."""
    x = to_tensor(tensor)
    size = x.dims[to_axis(axis, len(x.dims))]
    whole = constant(size, dtypes.int64)
    first, last = (
        minimum(maximum(_from_end(bound, size), 0), whole)
        for bound in (start, whole if stop is None else stop)
    )
    return [first, maximum(sub(last, first), 0), whole]


@op("tensor", "start", sizes=["length"])
def _run(tensor: TensorLike, start: TensorLike, axis: int, length: IntLike) -> Tensor:
    """`length` positions along `axis`, from a start that is known at run time."""
    x = to_tensor(tensor)
    count = to_size(length)
    if not is_unknown(count) and count < 0:
        raise ShapeError(f"a slice starts past the end of axis {axis}")
    places = add(iota(count, dtypes.int64), to_tensor(start, dtypes.int64))
    return gather(x, places, to_axis(axis, len(x.dims)))


def _without_ellipsis(key: Key, rank: int) -> list[Any]:
    """The items of a key, still unchecked, with full slices for the axes that it skips."""
    items = list(key) if isinstance(key, tuple | list) else [key]
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(gaps) > 1:
        raise ShapeError(f"too many indices for rank {rank}")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[_ALL] * missing, *items[gap + 1 :]]


def _slice_of(item: Slice, size: int) -> tuple[int, int, int]:
    """The length, start and step of `range(size)[item]`, in which sizes may be symbolic."""
    step = 1 if item.step is None else operator.index(item.step)
    first, last = (0, size) if step > 0 else (size - 1, -1)
    low, high = (first, last) if step > 0 else (last, first)

    def place(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        index = to_size(bound)
        return max(index + size, low) if index < 0 else min(index, high)

    start, stop = place(item.start, first), place(item.stop, last)
    distance = stop - start if step > 0 else start - stop
    return (ceil_div(distance, abs(step)), start, step) if distance > 0 else (0, 0, step)


def _static_part(item: Key, size: int) -> tuple[int, int, int]:
    """The length, start and step that an item selects while tracing. Tensors are applied later."""
    if isinstance(item, Slice) and item != _ALL:
        if item.step == 0:
            raise ShapeError("the step of a slice must not be zero")
        if is_unknown(size, item.start, item.stop, item.step):
            return some_size(size, item.start, item.stop, item.step), 0, 1
        return _slice_of(item, size)
    if type(item) not in _NUMBERS:
        return size, 0, 1
    assert isinstance(item, int | SymbolicSize)
    if is_unknown(size, item):
        return 1, some_size(size, item), 1
    if not -size <= item < size:
        raise ShapeError(f"index {item} is out of range for size {size}")
    return 1, item + size if item < 0 else item, 1


def _is_mask(key: Key) -> TypeGuard[TensorLike]:
    if key is None or isinstance(key, tuple | list | Slice | EllipsisType):
        return False
    return default_dtype(key).is_bool


@op("tensor", "*key")
def _subscript(tensor: TensorLike, key: Key) -> Tensor:
    x = to_tensor(tensor)
    if _is_mask(key):
        from tapeflow._src.ops.array.masks import boolean_mask  # It would slow `import tapeflow`.

        return boolean_mask(x, key)
    items = _without_ellipsis(key, len(x.dims))
    per_axis = [item for item in items if item is not None]
    parts = list(map(_static_part, per_axis, x.dims))
    x = layout.slice(x, *([part[i] for part in parts] for i in range(3)))
    for axis, item in reversed(list(enumerate(per_axis))):
        if type(item) not in (*_NUMBERS, Slice):
            x = gather(x, _from_end(item, x.dims[axis]), axis)
    lengths = (part[0] for part, at in zip(parts, per_axis, strict=True) if isinstance(at, Slice))
    kept = [item for item in items if item is None or isinstance(item, Slice)]
    return layout.reshape(x, [1 if item is None else next(lengths) for item in kept])


getitem = shortcut(_getitem, _subscript)


def slice(input_: TensorLike, begin: Bounds, size: Bounds, name: str | None = None) -> Tensor:
    """Takes a block out of a tensor: `size[i]` elements from `begin[i]` on, along each axis i.

    Unlike a subscript, it raises an error if the block reaches outside the tensor.

    Args:
        input_: The tensor to take from.
        begin: The first index along each axis, as a list or an integer vector. None may be
            negative.
        size: The number of elements along each axis, where -1 takes all that remain.
        name: Not used.

    Returns:
        A tensor with the rank and dtype of `input_`.

    Examples:
        >>> tf.slice([[1, 2, 3], [4, 5, 6]], [0, 1], [-1, 2]).numpy().tolist()
        [[2, 3], [5, 6]]
    """
    if current_trace():
        return _slice(input_, begin, size)
    x, starts = to_tensor(input_), to_dims(unwrapped(begin))
    lengths = _slice_lengths(x.dims, starts, to_dims(unwrapped(size)))
    return getitem(x, [Slice(a, a + n) for a, n in zip(starts, lengths, strict=True)])


def _slice_lengths(dims: Dims, starts: Sequence[int | Tensor], sizes: Dims) -> list[Any]:
    """The size along each axis. Starts that are tensors are checked by the gather, later."""
    if not len(dims) == len(starts) == len(sizes):
        raise ShapeError(f"a slice of {list(dims)} needs one start and size for each axis")
    lengths = []
    for n, start, size in zip(dims, starts, sizes, strict=True):
        if isinstance(start, Tensor):
            lengths.append(size if size != -1 else n if is_unknown(n) else sub(n, start))
            continue
        lengths.append(n - start if size == -1 else size)
        if not is_unknown(n, size) and not 0 <= start <= start + lengths[-1] <= n:
            raise ShapeError(f"{list(sizes)} elements from {list(starts)} exceed {list(dims)}")
    return lengths


@op("tensor", "begin", shape=lambda tensor: shape_rules.rank_of(tensor))
def _slice(tensor: TensorLike, begin: TensorLike, size: Bounds) -> Tensor:
    x, starts = to_tensor(tensor), entries(begin, "begin")
    lengths = _slice_lengths(x.dims, starts, to_dims(size))
    moving = [axis for axis, start in enumerate(starts) if isinstance(start, Tensor)]
    x = layout.slice(
        x,
        [x.dims[axis] if axis in moving else n for axis, n in enumerate(lengths)],
        [0 if isinstance(start, Tensor) else start for start in starts],
    )
    for axis in moving:
        x = _run(x, starts[axis], axis, lengths[axis])
    return x


def strided_slice(
    input_: TensorLike,
    begin: Bounds,
    end: Bounds,
    strides: Bounds | None = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    var: Subscriptable | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns `input_[begin[0]:end[0]:strides[0], begin[1]:end[1]:strides[1], ...]`.

    It is a subscript spelled as vectors. Bit i of each mask changes item i of that subscript.

    Args:
        input_: The tensor to take from.
        begin: The start of each item, as a list or an integer vector.
        end: The stop of each item.
        strides: The step of each item, which must not be 0. By default, all are 1.
        begin_mask: The items whose start is left out, as in `x[:3]`.
        end_mask: The items whose stop is left out, as in `x[3:]`.
        ellipsis_mask: The one item, if any, that is an ellipsis.
        new_axis_mask: The items that are None, and so add an axis of size 1.
        shrink_axis_mask: The items that are the single index `begin[i]`, and so remove their axis.
        var: The variable that `input_` is the value of. If given, the result is a slice of that
            variable, which has an `assign` method.
        name: Not used.

    Returns:
        A tensor with the dtype of `input_`, and the shape that the subscript gives.

    Examples:
        >>> x = tf.constant([[1, 2, 3], [4, 5, 6]])
        >>> tf.strided_slice(x, [1, 0], [2, 3], [1, 2], shrink_axis_mask=1).numpy().tolist()
        [4, 6]
    """
    if any(isinstance(v, Tensor) and not v.type.concrete for v in (begin, end, strides)):
        masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
        return _strided_slice(input_, begin, end, strides, masks)
    starts, stops = _items(begin), _items(end)
    steps = [1] * len(starts) if strides is None else _items(strides)
    if not len(starts) == len(stops) == len(steps):
        raise ShapeError("strided_slice: begin, end and strides must have one length")

    def item(i: int) -> Item:
        if (ellipsis_mask | new_axis_mask) >> i & 1:
            return Ellipsis if ellipsis_mask >> i & 1 else None
        if shrink_axis_mask >> i & 1:
            return starts[i]
        start, stop = (
            None if m >> i & 1 else v[i] for m, v in ((begin_mask, starts), (end_mask, stops))
        )
        return Slice(start, stop, None if type(steps[i]) is int and steps[i] == 1 else steps[i])

    source = to_tensor(input_) if var is None else var
    return source[tuple(map(item, range(len(starts))))]


@op("tensor")
def _strided_slice(
    tensor: TensorLike,
    begin: Bounds,
    end: Bounds,
    strides: Bounds | None,
    masks: tuple[int, int, int, int, int],
) -> Tensor:
    """Defers a strided slice until the number of its bounds is known."""
    return strided_slice(tensor, begin, end, strides, *masks)


def _items(vector: Bounds) -> list[int | Tensor]:
    if isinstance(vector, list | tuple):
        return list(vector)
    return entries(vector, "bounds") if current_trace() else list(to_dims(unwrapped(vector)))
