"""Reading and changing shapes; joining and splitting."""

import itertools
import math
from typing import Any

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.convert import converters, to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.shapes import TensorShape, dims_of
from tapeflow._src.ir.sizes import (
    UNKNOWN,
    broadcast_dims,
    compatible,
    merge,
    replace,
    to_axis,
    to_count,
    to_dims,
    to_shape,
)
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.ops.array.static import is_tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_or, conj, equal
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.util.errors import ShapeError


def _sizes(value: Any, out_type: Any = None) -> Tensor:
    return constant(value, dtypes.as_dtype(dtypes.int32 if out_type is None else out_type))


@op("input")
def shape(input: Any, out_type: Any = None, name: Any = None) -> Tensor:
    """Returns the shape as a vector, of int32 by default."""
    return _sizes(to_tensor(input).dims, out_type)


@op("input")
def size(input: Any, out_type: Any = None, name: Any = None) -> Tensor:
    """Returns the number of elements, as an int32 by default."""
    return _sizes(math.prod(to_tensor(input).dims), out_type)


@op("input")
def rank(input: Any, name: Any = None) -> Tensor:
    """Returns the number of axes."""
    return _sizes(len(to_tensor(input).dims))


def ensure_shape(x: Any, shape: Any, name: Any = None) -> Tensor:
    """Returns `x` after checking that it fits `shape`, in which any size may be None.

    While tracing, the static shape of the result has all that is known of both.
    """
    result = identity(x)
    result.set_shape(shape)  # type: ignore[attr-defined]
    return result


@op("tensor")
def reshape(tensor: Any, shape: Any, name: Any = None) -> Tensor:
    """Returns the same elements in another shape, of which one size may be -1 for "the rest"."""
    x, dims = to_tensor(tensor), to_dims(shape)
    if dims.count(-1) > 1:
        raise ShapeError(f"only one size may be -1, but the shape is {list(dims)}")
    if -1 in dims:
        # Beside a size of 0 any size would fit, so empty axes are left out on both sides.
        total = math.prod(n for n in x.dims if n != 0 or 0 not in dims)
        others = -math.prod(n for n in dims if n != 0)
        if UNKNOWN not in (total, others) and total % others:
            raise ShapeError(f"cannot reshape {total} elements to {list(dims)}")
        dims = replace(dims, dims.index(-1), total // others)
    return layout.reshape(x, to_shape(dims))


@op("input")
def expand_dims(input: Any, axis: Any, name: Any = None) -> Tensor:
    """Inserts an axis of size 1, which has the position `axis` in the result."""
    x, axes = to_tensor(input), to_dims(axis)
    if len(axes) != 1:
        raise ShapeError(f"expected one axis, got {list(axes)}")
    return layout.insert_axes(x, [to_axis(axes[0], len(x.dims) + 1)])


@op("input")
def squeeze(input: Any, axis: Any = None, name: Any = None) -> Tensor:
    """Removes the given axes, which must have size 1, or by default all that have."""
    x = to_tensor(input)
    axes = [to_axis(one, len(x.dims)) for one in to_dims(() if axis is None else axis)]
    if not all(compatible(x.dims[one], 1) for one in axes):
        raise ShapeError(f"axes {axes} do not all have size 1")
    # int() refuses an unknown size, which might be 1.
    axes = axes or [one for one, n in enumerate(x.dims) if int(n) == 1]
    return layout.reshape(x, [n for one, n in enumerate(x.dims) if one not in axes])


@op("a")
def transpose(a: Any, perm: Any = None, conjugate: bool = False, name: str = "transpose") -> Tensor:
    """Reorders the axes: axis i of the result is axis perm[i] of `a`. The default reverses them."""
    x = to_tensor(a)
    count = len(x.dims)
    order = range(count)[::-1] if perm is None else [to_axis(i, count) for i in to_dims(perm)]
    return layout.permute(conj(x) if conjugate else x, order)


@op("input")
def broadcast_to(input: Any, shape: Any, name: Any = None) -> Tensor:
    """Repeats `input` along its axes of size 1, and new leading ones, until it has `shape`."""
    return layout.broadcast(to_tensor(input), to_shape(shape))


def broadcast_static_shape(shape_x: Any, shape_y: Any) -> TensorShape:
    """Returns what is known of the shape to which two partly known shapes broadcast."""
    a, b = dims_of(shape_x), dims_of(shape_y)
    return TensorShape(None if a is None or b is None else broadcast_dims(a, b))


@op("shape_x", "shape_y")
def broadcast_dynamic_shape(shape_x: Any, shape_y: Any) -> Tensor:
    """Returns the shape to which two shapes broadcast. All three are integer vectors."""
    vectors = to_tensors(shape_x, shape_y)
    if any(len(x.dims) != 1 for x in vectors):
        raise ShapeError("both shapes must be vectors")
    length = max(x.dims[0] for x in vectors)
    a, b = (layout.pad(x, [length], [length - x.dims[0]], fill=1) for x in vectors)
    joint = select(equal(a, 1), b, a)
    check(bitwise_or(equal(b, 1), equal(b, joint)), "cannot broadcast shapes ", a, " and ", b)
    return joint


@op("*values")
def concat(values: Any, axis: Any, name: str = "concat") -> Tensor:
    """Joins tensors along an existing axis."""
    if not isinstance(values, list | tuple):
        return identity(values)
    if not values:
        raise ShapeError("there is nothing to join")
    # An empty list, such as the shape of a scalar, has no say in the dtype.
    voters = [v for v in values if is_tensor(v) or 0 not in to_tensor(v).dims]
    dtype = to_tensors(*voters)[0].dtype if 0 < len(voters) < len(values) else None
    parts = to_tensors(*values, dtype=dtype)
    return layout.concat(parts, to_axis(axis, len(parts[0].dims)))


@op("*values")
def stack(values: Any, axis: int = 0, name: str = "stack") -> Tensor:
    """Joins tensors of one shape along a new axis."""
    if not isinstance(values, list | tuple) or not values:
        x = to_tensor(values)
        return layout.move_axis(x, 0, to_axis(axis, len(x.dims))) if axis else x
    parts = to_tensors(*values)
    axis = to_axis(axis, len(parts[0].dims) + 1)
    return layout.concat([layout.insert_axes(part, [axis]) for part in parts], axis)


converters[list] = lambda values, dtype: stack(to_tensors(*values, dtype=dtype))


@op("value")
def split(
    value: Any, num_or_size_splits: Any, axis: Any = 0, num: Any = None, name: str = "split"
) -> list[Tensor]:
    """Splits along `axis` into a number of equal parts, or into parts of given sizes.

    One of the sizes may be -1 for "the rest".

    >>> [x.numpy().tolist() for x in tf.split([1, 2, 3, 4], [1, -1])]
    [[1], [2, 3, 4]]
    """
    x = to_tensor(value)
    axis = to_axis(axis, len(x.dims))
    total, lengths = x.dims[axis], to_dims(num_or_size_splits)
    if not getattr(num_or_size_splits, "ndim", hasattr(num_or_size_splits, "__len__")):
        lengths = (total // max(lengths[0], 1),) * to_count(lengths[0])
    elif -1 in lengths:
        lengths = replace(lengths, lengths.index(-1), total - sum(lengths) - 1)
    if not compatible(sum(to_shape(lengths)), total) or num not in (None, len(lengths)):
        raise ShapeError(f"cannot split {total} elements into {num_or_size_splits}")
    starts = itertools.accumulate(lengths, initial=0)
    return [layout.narrow(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


def unstack(value: Any, num: Any = None, axis: int = 0, name: str = "unstack") -> list[Tensor]:
    """Returns the slices along `axis`, without that axis.

    `num` is their number, which is only needed where it is not known while tracing.
    """
    dims = value.type.dims if isinstance(value, Tensor | VariableBase) else to_tensor(value).dims
    if num is None and (dims is None or dims[to_axis(axis, len(dims))] is UNKNOWN):
        raise ValueError(f"unstack: give `num`, since the size of axis {axis} is not known yet")
    return _unstack(value, num, axis, name=name)


@op("value")
def _unstack(value: Any, num: Any, axis: int, name: str) -> list[Tensor]:
    x = to_tensor(value)
    axis = to_axis(axis, len(x.dims))
    count = merge(x.dims[axis], UNKNOWN if num is None else num, "num and the size of the axis")
    rest = replace(x.dims, axis)
    return [layout.reshape(layout.narrow(x, axis, i, 1), rest) for i in range(to_count(count))]
