"""Making tensors."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import default_dtype, is_wrapper, to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import arrays, dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import (
    UNKNOWN,
    Dims,
    broadcast_dims,
    is_unknown,
    replace,
    to_axis,
    to_dims,
    to_shape,
    to_size,
)
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import constants, elementwise
from tapeflow._src.primitives.arithmetic import ceil, div, equal, floor_div, less, mul, neg, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.layout import broadcast, full, insert_axes, reshape
from tapeflow._src.primitives.layout import zeros as zeros_of
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.util.errors import DTypeError, ShapeError, UnimplementedError


def positions(length: int, axis: int, rank: int, dtype: DType = dtypes.int64) -> Tensor:
    """0, 1, ... along one axis of a tensor whose other axes have size 1."""
    return reshape(iota(length, dtype), replace((1,) * rank, axis, length))


def to_scalar(value: TensorLike, what: str, dtype: DType | None = None) -> Tensor:
    """Converts an operand that must have no axes."""
    x = to_tensor(value, dtype)
    if x.dims:
        raise ShapeError(f"{what} must be a scalar, not {x.type}")
    return x


def to_indices(value: TensorLike, what: str = "indices") -> Tensor:
    """Converts an operand that must hold integers."""
    x = to_tensor(value)
    if not x.dtype.is_integer:
        raise DTypeError(f"{what} must be integers, not {x.dtype.name}")
    return x


def whole_numbers(value: TensorLike, what: str) -> Tensor:
    """Converts indices that may be floats to int64, and checks at run time that none is cut."""
    given = to_tensor(value)
    whole = cast(given, dtypes.int64)
    if given.dtype.differentiable:
        check(equal(cast(whole, given.dtype), given), f"{what} must be whole, but are ", given)
    return whole


def _refuse_layout(layout: None) -> None:
    if layout is not None:
        raise UnimplementedError("tensors with a DTensor layout are not supported")


def constant(
    value: TensorLike,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    name: str = "Const",
) -> Tensor:
    """Makes a tensor with a copy of `value`.

    Args:
        value: A number, bool or string, nested lists of them, a NumPy array or a tensor.
        dtype: The dtype of the result. By default an array or tensor keeps its own, Python floats
            give float32, and Python integers give int32, or int64 if they need it.
        shape: The shape of the result, which the elements fill in row-major order. A single element
            is repeated to fill it. By default, the shape of `value`.
        name: Not used.

    Returns:
        A tensor of that dtype and shape.

    Raises:
        TypeError: If the values do not fit `dtype`, or their number does not fit `shape`.

    Examples:
        >>> tf.constant([1, 2, 3, 4], tf.float32, shape=[2, 2]).numpy().tolist()
        [[1.0, 2.0], [3.0, 4.0]]
        >>> tf.constant(7, shape=[2, 2]).numpy().tolist()
        [[7, 7], [7, 7]]
    """
    if shape is None and (tensor := arrays.from_common(value, dtype)) is not None:
        return tensor
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if is_wrapper(value):
        value = to_tensor(value, dtype)
    if isinstance(value, Tensor | VariableBase) and shape is None:
        return identity(to_tensor(value, dtype))
    array = arrays.to_array(to_tensor(value, dtype) if isinstance(value, Tensor) else value, dtype)
    if shape is not None:
        dims = to_shape(shape)
        if array.size == 1:
            return broadcast(constants.constant(array.reshape(())), dims)
        if array.size != math.prod(dims):
            raise TypeError(f"constant: {array.size} values do not fill shape {list(dims)}")
        array = array.reshape(dims)
    return constants.constant(array)


@op(sizes=["shape"])
def zeros(
    shape: ShapeLike,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    layout: None = None,
) -> Tensor:
    """Makes a tensor of zeros, which are False for bool and empty for strings.

    Args:
        shape: The sizes, as a list or an integer vector. A single number gives a vector.
        dtype: The dtype of the result.
        name: A name for the op.
        layout: Must be None. DTensor layouts are not supported.

    Returns:
        A tensor of that shape and dtype.

    Examples:
        >>> tf.zeros([2, 3], tf.int32).numpy().tolist()
        [[0, 0, 0], [0, 0, 0]]
    """
    _refuse_layout(layout)
    return zeros_of(TensorType(dtypes.as_dtype(dtype), to_shape(shape)))


@op(sizes=["shape"])
def ones(
    shape: ShapeLike,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    layout: None = None,
) -> Tensor:
    """Makes a tensor of ones, which are True for bool.

    Args:
        shape: The sizes, as a list or an integer vector. A single number gives a vector.
        dtype: The dtype of the result, which cannot be string.
        name: A name for the op.
        layout: Must be None. DTensor layouts are not supported.

    Returns:
        A tensor of that shape and dtype.
    """
    _refuse_layout(layout)
    if dtypes.as_dtype(dtype) is dtypes.string:
        raise DTypeError("no string stands for one")
    return full(to_shape(shape), 1, dtypes.as_dtype(dtype))


@op("input")
def zeros_like(
    input: TensorLike, dtype: DTypeLike | None = None, name: str | None = None, layout: None = None
) -> Tensor:
    """Makes a tensor of zeros with the shape of another.

    Args:
        input: The tensor whose shape is taken.
        dtype: The dtype of the result. By default, that of `input`.
        name: A name for the op.
        layout: Must be None. DTensor layouts are not supported.

    Returns:
        A tensor of zeros, which has no gradient in `input`.
    """
    x = to_tensor(input)
    return zeros(x.dims, x.dtype if dtype is None else dtype, layout=layout)


@op("input")
def ones_like(
    input: TensorLike, dtype: DTypeLike | None = None, name: str | None = None, layout: None = None
) -> Tensor:
    """Makes a tensor of ones with the shape of another.

    Args:
        input: The tensor whose shape is taken.
        dtype: The dtype of the result. By default, that of `input`.
        name: A name for the op.
        layout: Must be None. DTensor layouts are not supported.

    Returns:
        A tensor of ones, which has no gradient in `input`.
    """
    x = to_tensor(input)
    return ones(x.dims, x.dtype if dtype is None else dtype, layout=layout)


@op("value", sizes=["dims"])
def fill(
    dims: ShapeLike, value: TensorLike, name: str | None = None, layout: None = None
) -> Tensor:
    """Makes a tensor in which every element is `value`.

    Args:
        dims: The sizes, as a list or an integer vector.
        value: A scalar. It may be a tensor, and then gets the sum of the gradient.
        name: A name for the op.
        layout: Must be None. DTensor layouts are not supported.

    Returns:
        A tensor of shape `dims`, with the dtype of `value`.

    Examples:
        >>> tf.fill([2, 2], 9).numpy().tolist()
        [[9, 9], [9, 9]]
    """
    _refuse_layout(layout)
    return broadcast(to_scalar(value, "the value"), to_shape(dims))


@op(sizes=["num_rows", "num_columns", "batch_shape"])
def eye(
    num_rows: IntLike,
    num_columns: IntLike | None = None,
    batch_shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Makes an identity matrix, or a batch of them.

    Args:
        num_rows: The number of rows.
        num_columns: The number of columns. By default, `num_rows`.
        batch_shape: The sizes of leading axes, along which the matrix is repeated.
        dtype: The dtype of the result.
        name: A name for the op.

    Returns:
        A tensor of shape `[*batch_shape, num_rows, num_columns]`, with ones on the main diagonals
        and zeros elsewhere.

    Examples:
        >>> tf.eye(2, 3).numpy().tolist()
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    batch = () if batch_shape is None else to_dims(batch_shape)
    dims = to_shape([*batch, num_rows, num_rows if num_columns is None else num_columns])
    rows, columns = (positions(n, axis, 2, dtypes.int32) for axis, n in enumerate(dims[-2:]))
    return broadcast(cast(equal(rows, columns), dtypes.as_dtype(dtype)), dims)


@op("start", "limit", "delta", shape=shape_rules.of_rank(1))
def range(
    start: TensorLike,
    limit: TensorLike | None = None,
    delta: TensorLike = 1,
    dtype: DTypeLike | None = None,
    name: str = "range",
) -> Tensor:
    """Returns the numbers from `start` up to but not including `limit`, in steps of `delta`.

    Args:
        start: The first number, a scalar. Without `limit`, it is the limit of a range from 0.
        limit: The scalar that the numbers stop short of.
        delta: The step, a scalar that may be negative.
        dtype: The dtype of the result. By default the widest among the three arguments, where any
            float counts as wider than an integer.
        name: A name for the op.

    Returns:
        A vector of `ceil((limit - start) / delta)` numbers.

    Raises:
        InvalidArgumentError: If `delta` is 0 or leads away from `limit`. Python's `range` would be
            empty in the second case.

    Examples:
        >>> tf.range(3).numpy().tolist()
        [0, 1, 2]
        >>> tf.range(7, 0, -3).numpy().tolist()
        [7, 4, 1]
    """
    bounds = (0, start, delta) if limit is None else (start, limit, delta)
    widest = max(map(default_dtype, bounds), key=lambda d: (d.is_floating, d.size))
    dtype = widest if dtype is None else dtypes.as_dtype(dtype)
    first, end, step = (
        cast(
            to_scalar(x, "a bound", None if isinstance(x, Tensor | VariableBase) else dtype), dtype
        )
        for x in bounds
    )
    return _range(first, step, _range_length(first, end, step))


def _range_length(first: Tensor, end: Tensor, step: Tensor) -> Tensor:
    """How many steps lead from `first` to `end`, or -1 if they never do."""
    wide = dtypes.int64 if first.dtype.is_integer else first.dtype
    distance, step = sub(cast(end, wide), cast(first, wide)), cast(step, wide)
    still = equal(step, 0)
    step = select(still, 1, step)
    if wide.is_integer:
        count = neg(floor_div(neg(distance), step))
    else:
        count = cast(ceil(div(distance, step)), dtypes.int64)
    backward = less(select(less(step, 0), neg(distance), distance), 0)
    return select(still, -1, select(backward, -1, count))


@op("first", "step", sizes=["length"])
def _range(first: Tensor, step: Tensor, length: IntLike) -> Tensor:
    """An op of its own, so that a length which is only known at run time becomes static."""
    count = to_size(length)
    if not is_unknown(count) and count < 0:
        raise ShapeError("delta must be nonzero, and lead from start toward limit")
    return add(first, mul(cast(iota(count, dtypes.int64), first.dtype), step))


@op("start", "stop", sizes=["num"])
def linspace(
    start: TensorLike, stop: TensorLike, num: IntLike, name: str | None = None, axis: IntLike = 0
) -> Tensor:
    """Returns `num` evenly spaced values from `start` to `stop`, both included.

    Args:
        start: The first value. It may be a tensor of any shape.
        stop: The last value, with the dtype of `start` and a shape that broadcasts with it.
        num: The number of values. If it is 1, the one value is `start`.
        name: A name for the op.
        axis: Where the new axis stands in the result.

    Returns:
        A tensor of the shape that the ends broadcast to, with a new axis of size `num`. It has
        their dtype, or float64 if they are integers.

    Examples:
        >>> tf.linspace(0.0, [1.0, 2.0], 3).numpy().tolist()
        [[0.0, 0.0], [0.5, 1.0], [1.0, 2.0]]
    """
    ends, (count,) = to_tensors(start, stop), to_shape([num])
    dims = broadcast_dims(ends[0].dims, ends[1].dims)
    axis = to_axis(axis, len(dims) + 1)
    dtype = dtypes.float64 if ends[0].dtype.is_integer else ends[0].dtype
    first, last = (insert_axes(broadcast(cast(x, dtype), dims), [axis]) for x in ends)
    if is_unknown(count) or count < 2:
        return broadcast(first, replace(first.dims, axis, count))
    index = positions(count, axis, len(dims) + 1)
    values = add(first, mul(cast(index, dtype), div(sub(last, first), count - 1)))
    return select(equal(index, count - 1), last, values)


def meshgrid(*args: TensorLike, indexing: str = "xy", name: str | None = None) -> list[Tensor]:
    """Returns the coordinates of every point of a grid, given those along each of its axes.

    Args:
        *args: A vector of coordinates for each axis, all of one dtype. Other shapes are flattened.
        indexing: "ij" for a grid whose axes follow the arguments, or "xy" to swap the first two, so
            that the first argument runs along each row.
        name: Not used.

    Returns:
        A list with a tensor for each argument, all in the shape of the grid.

    Examples:
        >>> [x.numpy().tolist() for x in tf.meshgrid([1, 2, 3], [4, 5])]
        [[[1, 2, 3], [1, 2, 3]], [[4, 4, 4], [5, 5, 5]]]
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r}')
    return _meshgrid(args, indexing == "xy" and len(args) > 1) if args else []


def _grid_shape(vectors: Sequence[TensorLike], swap: bool) -> Dims:
    shapes = map(shape_rules.shape_of, vectors)
    lengths = [UNKNOWN if dims is None else math.prod(dims) for dims in shapes]
    return (*lengths[1::-1], *lengths[2:]) if swap else tuple(lengths)


@op("*vectors", shape=_grid_shape)
def _meshgrid(vectors: Sequence[TensorLike], swap: bool) -> list[Tensor]:
    lines = to_tensors(*vectors)
    axes = [1 - i if swap and i < 2 else i for i in builtins.range(len(lines))]
    dims = _grid_shape(lines, swap)
    return [
        broadcast(reshape(line, replace((1,) * len(dims), axis, dims[axis])), dims)
        for line, axis in zip(lines, axes, strict=True)
    ]


@op("indices", "on_value", "off_value", sizes=["depth"])
def one_hot(
    indices: TensorLike,
    depth: IntLike,
    on_value: TensorLike | None = None,
    off_value: TensorLike | None = None,
    axis: IntLike | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Turns each index into a vector that has `on_value` there, and `off_value` elsewhere.

    Args:
        indices: A tensor of integers. One that is negative or not below `depth` gives `off_value`
            throughout.
        depth: The length of the vectors.
        on_value: A scalar. By default 1, or True.
        off_value: A scalar. By default 0, or False.
        axis: Where the new axis stands in the result. By default, last.
        dtype: The dtype of the result. By default that of the two values, or float32 without them.
        name: A name for the op.

    Returns:
        A tensor with the shape of `indices` and a new axis of size `depth`.

    Examples:
        >>> tf.one_hot([2, -1], 3).numpy().tolist()
        [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    index, (depth,) = to_indices(indices), to_shape([depth])
    given = [value for value in (on_value, off_value) if value is not None]
    if dtype is None:
        dtype = to_tensors(*given)[0].dtype if given else dtypes.float32
    dtype = dtypes.as_dtype(dtype)
    on = ones([], dtype) if on_value is None else to_scalar(on_value, "on_value", dtype)
    off = zeros([], dtype) if off_value is None else to_scalar(off_value, "off_value", dtype)
    rank = len(index.dims) + 1
    axis = to_axis(-1 if axis is None else axis, rank)
    index = index if index.dtype.size >= 4 else cast(index, dtypes.int32)
    hot = equal(insert_axes(index, [axis]), positions(depth, axis, rank, index.dtype))
    return select(hot, on, off)


@op("lengths", sizes=["maxlen"])
def sequence_mask(
    lengths: TensorLike,
    maxlen: IntLike | None = None,
    dtype: DTypeLike = dtypes.bool,
    name: str | None = None,
) -> Tensor:
    """Turns each length n into a vector whose first n elements are true.

    Args:
        lengths: A tensor of lengths, of any shape.
        maxlen: The length of the vectors. By default the largest of `lengths`, which makes the
            shape depend on the data.
        dtype: The dtype of the result.
        name: A name for the op.

    Returns:
        A tensor with the shape of `lengths` and a new last axis of size `maxlen`.

    Examples:
        >>> tf.sequence_mask([1, 3]).numpy().tolist()
        [[True, False, False], [True, True, True]]
    """
    x = to_tensor(lengths)
    rank = len(x.dims)
    if maxlen is None:
        longest = reduce_max(ceil(x) if x.dtype.is_floating else x, builtins.range(rank))
        return sequence_mask(x, cast(select(less(0, longest), longest, 0), dtypes.int64), dtype)
    if isinstance(maxlen, list | tuple) or (isinstance(maxlen, np.ndarray) and maxlen.ndim):
        raise ShapeError(f"maxlen must be a scalar, not {maxlen}")
    (width,) = to_shape([maxlen])
    x = cast(x, dtypes.int64) if x.dtype.is_integer else x
    inside = less(cast(iota(width, dtypes.int64), x.dtype), insert_axes(x, [rank]))
    return cast(inside, dtypes.as_dtype(dtype))


@op("input")
def identity(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns a new tensor of the same value, through which gradients pass.

    Args:
        input: A tensor, or a variable, whose present value is read.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `input`.
    """
    return elementwise.identity(to_tensor(input))


def identity_n(input: Sequence[TensorLike], name: str | None = None) -> list[Tensor]:
    """Returns the `identity` of each of several tensors.

    Args:
        input: A list or tuple of tensors, of any shapes and dtypes.
        name: Not used.

    Returns:
        A list with a new tensor for each.
    """
    if not isinstance(input, list | tuple):
        raise TypeError(f"identity_n: expected a list of tensors, got a {type(input).__name__}")
    return [identity(x) for x in input]


@op("input")
def stop_gradient(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the same value, which derivatives of every order and mode treat as a constant.

    Args:
        input: A tensor.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `input`.

    Examples:
        >>> x = tf.Variable(3.0)
        >>> with tf.GradientTape() as tape:
        ...     y = x * tf.stop_gradient(x)
        >>> float(tape.gradient(y, x))
        3.0
    """
    return elementwise.stop_gradient(to_tensor(input))
