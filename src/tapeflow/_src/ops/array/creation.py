"""Making tensors."""

import builtins
import math
from typing import Any

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.convert import default_dtype, to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import arrays, dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import UNKNOWN, broadcast_dims, replace, to_axis, to_dims, to_shape
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import constants, elementwise
from tapeflow._src.primitives.arithmetic import ceil, div, equal, floor_div, less, mul, neg, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.layout import broadcast, full, insert_axes, reshape
from tapeflow._src.primitives.layout import zeros as zeros_of
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.util.errors import DTypeError, ShapeError, UnimplementedError


def positions(length: Any, axis: int, rank: int, dtype: DType = dtypes.int64) -> Tensor:
    """0, 1, ... along one axis of a tensor whose other axes have size 1."""
    return reshape(iota(length, dtype), replace((1,) * rank, axis, length))


def to_scalar(value: Any, what: str, dtype: DType | None = None) -> Tensor:
    """Converts an operand that must have no axes."""
    x = to_tensor(value, dtype)
    if x.dims:
        raise ShapeError(f"{what} must be a scalar, not {x.type}")
    return x


def to_indices(value: Any, what: str = "indices") -> Tensor:
    """Converts an operand that must hold integers."""
    x = to_tensor(value)
    if not x.dtype.is_integer:
        raise DTypeError(f"{what} must be integers, not {x.dtype.name}")
    return x


def _refuse_layout(layout: Any) -> None:
    if layout is not None:
        raise UnimplementedError("tensors with a DTensor layout are not supported")


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str = "Const") -> Tensor:
    """Returns a tensor with a copy of `value`. A single element is repeated to fill `shape`.

    >>> tf.constant(7, shape=[2, 2]).numpy().tolist()
    [[7, 7], [7, 7]]
    """
    if shape is None and (tensor := arrays.from_common(value, dtype)) is not None:
        return tensor
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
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


@op()
def zeros(shape: Any, dtype: Any = dtypes.float32, name: Any = None, layout: Any = None) -> Tensor:
    """Returns zeros, which are False for bool and empty for strings."""
    _refuse_layout(layout)
    return zeros_of(TensorType(dtypes.as_dtype(dtype), to_shape(shape)))


@op()
def ones(shape: Any, dtype: Any = dtypes.float32, name: Any = None, layout: Any = None) -> Tensor:
    """Returns ones, which are True for bool."""
    _refuse_layout(layout)
    if dtypes.as_dtype(dtype) is dtypes.string:
        raise DTypeError("no string stands for one")
    return full(to_shape(shape), 1, dtypes.as_dtype(dtype))


@op("input")
def zeros_like(input: Any, dtype: Any = None, name: Any = None, layout: Any = None) -> Tensor:
    """Returns zeros of the shape of `input`, and by default of its dtype."""
    x = to_tensor(input)
    return zeros(x.dims, x.dtype if dtype is None else dtype, layout=layout)


@op("input")
def ones_like(input: Any, dtype: Any = None, name: Any = None, layout: Any = None) -> Tensor:
    """Returns ones of the shape of `input`, and by default of its dtype."""
    x = to_tensor(input)
    return ones(x.dims, x.dtype if dtype is None else dtype, layout=layout)


@op("value")
def fill(dims: Any, value: Any, name: Any = None, layout: Any = None) -> Tensor:
    """Returns a tensor of shape `dims` in which every element is the scalar `value`."""
    _refuse_layout(layout)
    return broadcast(to_scalar(value, "the value"), to_shape(dims))


@op()
def eye(
    num_rows: Any,
    num_columns: Any = None,
    batch_shape: Any = None,
    dtype: Any = dtypes.float32,
    name: Any = None,
) -> Tensor:
    """Returns an identity matrix, or one for each position in `batch_shape`."""
    batch = () if batch_shape is None else to_dims(batch_shape)
    dims = to_shape([*batch, num_rows, num_rows if num_columns is None else num_columns])
    rows, columns = (positions(n, axis, 2, dtypes.int32) for axis, n in enumerate(dims[-2:]))
    return broadcast(cast(equal(rows, columns), dtypes.as_dtype(dtype)), dims)


@op("start", "limit", "delta")
def range(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str = "range"
) -> Tensor:
    """Returns the numbers from `start` up to but without `limit`, in steps of `delta`.

    A single argument is the limit of a range from 0.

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


@op("first", "step")
def _range(first: Any, step: Any, length: Any) -> Tensor:
    if length is not UNKNOWN and length < 0:
        raise ShapeError("delta must be nonzero, and lead from start toward limit")
    return add(first, mul(cast(iota(length, dtypes.int64), first.dtype), step))


@op("start", "stop")
def linspace(start: Any, stop: Any, num: Any, name: Any = None, axis: Any = 0) -> Tensor:
    """Returns `num` evenly spaced values from `start` to `stop`, both included.

    The ends may be tensors, which broadcast; the values then lie along the new axis `axis`.

    >>> tf.linspace(0.0, [1.0, 2.0], 3).numpy().tolist()
    [[0.0, 0.0], [0.5, 1.0], [1.0, 2.0]]
    """
    ends, (count,) = to_tensors(start, stop), to_shape([num])
    dims = broadcast_dims(ends[0].dims, ends[1].dims)
    axis = to_axis(axis, len(dims) + 1)
    dtype = dtypes.float64 if ends[0].dtype.is_integer else ends[0].dtype
    first, last = (insert_axes(broadcast(cast(x, dtype), dims), [axis]) for x in ends)
    if count is UNKNOWN or count < 2:
        return broadcast(first, replace(first.dims, axis, count))
    index = positions(count, axis, len(dims) + 1)
    values = add(first, mul(cast(index, dtype), div(sub(last, first), count - 1)))
    return select(equal(index, count - 1), last, values)


def meshgrid(*args: Any, indexing: str = "xy", name: Any = None) -> list[Tensor]:
    """Returns the coordinates of every point of a grid, given those along each of its axes.

    The grid's axes follow the arguments, except that "xy" `indexing` swaps the first two.

    >>> [x.numpy().tolist() for x in tf.meshgrid([1, 2, 3], [4, 5])]
    [[[1, 2, 3], [1, 2, 3]], [[4, 4, 4], [5, 5, 5]]]
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r}')
    return _meshgrid(args, indexing == "xy" and len(args) > 1) if args else []


@op("*vectors")
def _meshgrid(vectors: Any, swap: bool) -> list[Tensor]:
    lines = to_tensors(*vectors)
    axes = [1 - i if swap and i < 2 else i for i in builtins.range(len(lines))]
    dims = [math.prod(lines[axis].dims) for axis in axes]
    return [
        broadcast(reshape(line, replace((1,) * len(dims), axis, dims[axis])), dims)
        for line, axis in zip(lines, axes, strict=True)
    ]


@op("indices", "on_value", "off_value")
def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: Any = None,
    dtype: Any = None,
    name: Any = None,
) -> Tensor:
    """Adds an axis of size `depth` that has `on_value` at each index, and `off_value` elsewhere.

    They default to 1 and 0. An index out of range gives `off_value` throughout.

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


@op("lengths")
def sequence_mask(
    lengths: Any, maxlen: Any = None, dtype: Any = dtypes.bool, name: Any = None
) -> Tensor:
    """Adds a last axis that is true at the first `lengths` positions of `maxlen`.

    `maxlen` defaults to the largest length.

    >>> tf.sequence_mask([1, 3]).numpy().tolist()
    [[True, False, False], [True, True, True]]
    """
    x = to_tensor(lengths)
    rank = len(x.dims)
    if maxlen is None:
        longest = reduce_max(ceil(x) if x.dtype.is_floating else x, builtins.range(rank))
        return sequence_mask(x, cast(select(less(0, longest), longest, 0), dtypes.int64), dtype)
    (width,) = to_shape([maxlen])
    x = cast(x, dtypes.int64) if x.dtype.is_integer else x
    inside = less(cast(iota(width, dtypes.int64), x.dtype), insert_axes(x, [rank]))
    return cast(inside, dtypes.as_dtype(dtype))


@op("input")
def identity(input: Any, name: Any = None) -> Tensor:
    """Returns a new tensor of the same value."""
    return elementwise.identity(to_tensor(input))


def identity_n(input: Any, name: Any = None) -> list[Tensor]:
    """Returns the `identity` of each tensor in a list."""
    if not isinstance(input, list | tuple):
        raise TypeError(f"identity_n: expected a list of tensors, got a {type(input).__name__}")
    return [identity(x) for x in input]


@op("input")
def stop_gradient(input: Any, name: Any = None) -> Tensor:
    """Returns the same value, which derivatives treat as a constant."""
    return elementwise.stop_gradient(to_tensor(input))
