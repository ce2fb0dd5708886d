"""Reading and changing shapes; joining and splitting."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import Axis, DTypeLike, IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.shapes import TensorShape, dims_of
from tapeflow._src.ir.sizes import (
    UNKNOWN,
    Dims,
    broadcast_dims,
    compatible,
    is_unknown,
    merge,
    replace,
    some_size,
    to_axis,
    to_count,
    to_dims,
    to_shape,
)
from tapeflow._src.ir.symbolic_sizes import bounds, larger
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.ops.array.static import is_tensor
from tapeflow._src.ops.math.reductions import position_dtype
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_or, conj, equal
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.util.errors import ShapeError


def _sizes(value: int | Dims, out_type: DTypeLike | None = None) -> Tensor:
    sizes = value if isinstance(value, tuple) else (value,)
    largest = functools.reduce(larger, [size for size in sizes if not is_unknown(size)], 0)
    dtype = dtypes.as_dtype(dtypes.int32 if out_type is None else out_type)
    dtype = dtype if dtype.differentiable else position_dtype(dtype, largest)
    if not isinstance(value, tuple):
        return size_constant(value, dtype)
    return cast(layout.size_vector.bind(params=layout.ShapeParams(value)), dtype)


@op("input", shape=shape_rules.of_rank(1))
def shape(input: TensorLike, out_type: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Returns the shape of a tensor, as a tensor.

    Unlike `input.shape`, it also has the sizes that are not known while tracing.

    Args:
        input: A tensor.
        out_type: The integer dtype of the result, which must hold every size. By default, int32.
        name: A name for the op.

    Returns:
        A vector with the size of each axis.

    Examples:
        >>> tf.shape(tf.zeros([2, 3])).numpy().tolist()
        [2, 3]
    """
    return _sizes(to_tensor(input).dims, out_type)


def shape_n(
    input: Iterable[TensorLike], out_type: DTypeLike = dtypes.int32, name: str | None = None
) -> list[Tensor]:
    """Returns the shapes of several tensors, as `tf.shape` does for one.

    Args:
        input: A list of tensors.
        out_type: The integer dtype of the results.
        name: A name for the op.

    Returns:
        A list with a vector for each tensor.
    """
    return [shape(x, out_type, name) for x in input]


@op("input", shape=shape_rules.of_rank(0))
def size(input: TensorLike, out_type: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Returns the number of elements of a tensor.

    Args:
        input: A tensor.
        out_type: The integer dtype of the result, which must hold the number. By default, int32.
        name: A name for the op.

    Returns:
        A scalar: the product of the sizes.
    """
    return _sizes(math.prod(to_tensor(input).dims), out_type)


@op("input", shape=shape_rules.of_rank(0))
def rank(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the number of axes of a tensor.

    Args:
        input: A tensor.
        name: A name for the op.

    Returns:
        An int32 scalar.
    """
    return _sizes(len(to_tensor(input).dims))


def ensure_shape(x: TensorLike, shape: ShapeLike | None, name: str | None = None) -> Tensor:
    """Returns `x` after checking that it fits `shape`.

    What cannot be checked while tracing is checked when the graph runs.

    Args:
        x: A tensor.
        shape: The shape that it must have. Any size may be None, and None alone fits every shape.
        name: Not used.

    Returns:
        A tensor with the value of `x`, whose static shape has all that is known of both shapes.

    Examples:
        >>> tf.ensure_shape(tf.zeros([2, 3]), [None, 3]).shape
        TensorShape([2, 3])
    """
    result = identity(x)
    result.set_shape(shape)
    return result


@op("tensor", sizes=["shape"], shape=shape_rules.as_given)
def reshape(tensor: TensorLike, shape: ShapeLike, name: str | None = None) -> Tensor:
    """Returns the same elements, in row-major order, in another shape.

    Args:
        tensor: The tensor to reshape.
        shape: The new sizes, whose product must be the number of elements. One may be -1, and is
            then worked out from the others.
        name: A name for the op.

    Returns:
        A tensor of that shape, with the dtype of `tensor`.

    Examples:
        >>> tf.reshape([1, 2, 3, 4, 5, 6], [-1, 3]).numpy().tolist()
        [[1, 2, 3], [4, 5, 6]]
    """
    x, dims = to_tensor(tensor), to_dims(shape)
    if [size for size in dims if not is_unknown(size)].count(-1) > 1:
        raise ShapeError(f"only one size may be -1, but the shape is {list(dims)}")
    if is_unknown(*dims, *x.dims):
        is_open = [n is UNKNOWN or bounds(n)[0] <= -1 <= bounds(n)[1] for n in dims]
        pairs = zip(dims, is_open, strict=True)
        dims = tuple(some_size(*dims, *x.dims) if may_be else n for n, may_be in pairs)
    elif -1 in dims:
        # Beside a size of 0 any size would fit, so empty axes are left out on both sides.
        total = math.prod(n for n in x.dims if n != 0 or 0 not in dims)
        others = -math.prod(n for n in dims if n != 0)
        if total % others:
            raise ShapeError(f"cannot reshape {total} elements to {list(dims)}")
        dims = replace(dims, dims.index(-1), total // others)
    return layout.reshape(x, to_shape(dims))


@op("input")
def expand_dims(input: TensorLike, axis: IntLike, name: str | None = None) -> Tensor:
    """Inserts an axis of size 1.

    Args:
        input: A tensor.
        axis: Where the new axis stands in the result, so -1 puts it last.
        name: A name for the op.

    Returns:
        A tensor with the elements of `input`, and one more axis.

    Examples:
        >>> tf.expand_dims(tf.zeros([2, 3]), -1).shape
        TensorShape([2, 3, 1])
    """
    x, axes = to_tensor(input), to_dims(axis)
    if len(axes) != 1:
        raise ShapeError(f"expected one axis, got {list(axes)}")
    return layout.insert_axes(x, [to_axis(axes[0], len(x.dims) + 1)])


@op("input")
def squeeze(input: TensorLike, axis: Axis = None, name: str | None = None) -> Tensor:
    """Removes axes of size 1.

    Args:
        input: A tensor.
        axis: The axis or axes to remove, which must have size 1. By default, or for an empty list,
            all that have.
        name: A name for the op.

    Returns:
        A tensor with the elements of `input`, without those axes.

    Examples:
        >>> tf.squeeze(tf.zeros([1, 2, 1]), axis=0).shape
        TensorShape([2, 1])
    """
    x = to_tensor(input)
    axes = [to_axis(one, len(x.dims)) for one in to_dims(() if axis is None else axis)]
    if not all(compatible(x.dims[one], 1) for one in axes):
        raise ShapeError(f"axes {axes} do not all have size 1")
    axes = axes or [one for one, n in enumerate(x.dims) if n == 1]
    return layout.reshape(x, [n for one, n in enumerate(x.dims) if one not in axes])


@op("a")
def transpose(
    a: TensorLike,
    perm: Sequence[IntLike] | IntLike | None = None,
    conjugate: bool = False,
    name: str = "transpose",
) -> Tensor:
    """Reorders the axes of a tensor.

    Args:
        a: The tensor to transpose.
        perm: A permutation of the axes: axis i of the result is axis `perm[i]` of `a`. By default
            their order is reversed.
        conjugate: Whether to take the complex conjugate too.
        name: A name for the op.

    Returns:
        A tensor with the dtype of `a`, and its sizes in the new order.

    Examples:
        >>> tf.transpose(tf.zeros([2, 3, 4]), [2, 0, 1]).shape
        TensorShape([4, 2, 3])
    """
    x = to_tensor(a)
    count = len(x.dims)
    if perm is not None and is_unknown(*to_dims(perm)) and len(to_dims(perm)) == count:
        return layout.reshape(
            x, [some_size(i) if is_unknown(i) else x.dims[to_axis(i, count)] for i in to_dims(perm)]
        )
    order = range(count)[::-1] if perm is None else [to_axis(i, count) for i in to_dims(perm)]
    return layout.permute(conj(x) if conjugate else x, order)


@op("input", sizes=["shape"], shape=shape_rules.as_given)
def broadcast_to(input: TensorLike, shape: ShapeLike, name: str | None = None) -> Tensor:
    """Repeats a tensor along its axes of size 1, and along new leading ones, to fill a shape.

    Args:
        input: The tensor to repeat.
        shape: The shape of the result. Counted from the end, each size of `input` must be 1 or
            equal its own.
        name: A name for the op.

    Returns:
        A tensor of `shape`, with the dtype of `input`.

    Examples:
        >>> tf.broadcast_to([1, 2], [2, 2]).numpy().tolist()
        [[1, 2], [1, 2]]
    """
    return layout.broadcast(to_tensor(input), to_shape(shape))


def broadcast_static_shape(shape_x: ShapeLike | None, shape_y: ShapeLike | None) -> TensorShape:
    """Returns what is known of the shape to which two static shapes broadcast.

    Args:
        shape_x: A TensorShape or a list of sizes, which may be partly known.
        shape_y: Another.

    Returns:
        A TensorShape, whose rank is unknown if that of either shape is.

    Raises:
        ValueError: If the shapes are known not to broadcast.

    Examples:
        >>> tf.broadcast_static_shape(tf.TensorShape([None, 1]), tf.TensorShape([3]))
        TensorShape([None, 3])
    """
    a, b = dims_of(shape_x), dims_of(shape_y)
    return TensorShape(None if a is None or b is None else broadcast_dims(a, b))


@op("shape_x", "shape_y")
def broadcast_dynamic_shape(shape_x: TensorLike, shape_y: TensorLike) -> Tensor:
    """Returns the shape to which two shapes broadcast, where all three are tensors.

    Args:
        shape_x: An integer vector, such as `tf.shape` gives.
        shape_y: Another, of the same dtype.

    Returns:
        A vector of that dtype, as long as the longer of the two.

    Raises:
        InvalidArgumentError: If the shapes do not broadcast.
    """
    vectors = to_tensors(shape_x, shape_y)
    if any(len(x.dims) != 1 for x in vectors):
        raise ShapeError("both shapes must be vectors")
    length = max(x.dims[0] for x in vectors)
    a, b = (layout.pad(x, [length], [length - x.dims[0]], fill=1) for x in vectors)
    joint = select(equal(a, 1), b, a)
    check(bitwise_or(equal(b, 1), equal(b, joint)), "cannot broadcast shapes ", a, " and ", b)
    return joint


@op("*values")
def concat(values: TensorLike, axis: IntLike, name: str = "concat") -> Tensor:
    """Joins tensors along an axis that they already have.

    Args:
        values: A list of tensors of one dtype, whose shapes agree except along `axis`. A single
            tensor in place of the list is returned as it is.
        axis: The axis to join along.
        name: A name for the op.

    Returns:
        A tensor whose size along `axis` is the sum of theirs.

    Examples:
        >>> tf.concat([[[1], [2]], [[3, 4], [5, 6]]], axis=1).numpy().tolist()
        [[1, 3, 4], [2, 5, 6]]
    """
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
def stack(values: TensorLike, axis: int = 0, name: str = "stack") -> Tensor:
    """Joins tensors along a new axis.

    Args:
        values: A list of tensors of one shape and dtype.
        axis: Where the new axis stands in the result, so -1 puts it last.
        name: A name for the op.

    Returns:
        A tensor with one more axis, whose size is `len(values)`.

    Examples:
        >>> tf.stack([[1, 2], [3, 4], [5, 6]], axis=1).numpy().tolist()
        [[1, 3, 5], [2, 4, 6]]
    """
    if not isinstance(values, list | tuple) or not values:
        x = to_tensor(values)
        return layout.move_axis(x, 0, to_axis(axis, len(x.dims))) if axis else x
    parts = to_tensors(*values)
    axis = to_axis(axis, len(parts[0].dims) + 1)
    return layout.concat([layout.insert_axes(part, [axis]) for part in parts], axis)


@op("value", sizes=["num_or_size_splits"])
def split(
    value: TensorLike,
    num_or_size_splits: IntLike | Sequence[IntLike],
    axis: IntLike = 0,
    num: IntLike | None = None,
    name: str = "split",
) -> list[Tensor]:
    """Cuts a tensor into consecutive parts along an axis.

    Args:
        value: The tensor to cut.
        num_or_size_splits: The number of equal parts, which must divide the size of `axis`, or a
            list of the parts' sizes, which must add up to it. One size may be -1, for the rest.
        axis: The axis to cut along.
        num: If given, the number of parts is checked against it.
        name: A name for the op.

    Returns:
        A list of tensors with the rank and dtype of `value`.

    Examples:
        >>> [x.numpy().tolist() for x in tf.split([1, 2, 3, 4], 2)]
        [[1, 2], [3, 4]]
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


def unstack(
    value: TensorLike, num: int | None = None, axis: int = 0, name: str = "unstack"
) -> list[Tensor]:
    """Takes a tensor apart into its slices along an axis, which undoes `stack`.

    Args:
        value: The tensor to take apart.
        num: The size of `axis`. It is only needed where that is not known while tracing.
        axis: The axis to take apart.
        name: A name for the op.

    Returns:
        A list of tensors, each with the shape of `value` without `axis`.

    Examples:
        >>> [x.numpy().tolist() for x in tf.unstack([[1, 2], [3, 4]], axis=1)]
        [[1, 3], [2, 4]]
    """
    dims = value.type.dims if isinstance(value, Tensor | VariableBase) else to_tensor(value).dims
    if num is None and (dims is None or dims[to_axis(axis, len(dims))] is UNKNOWN):
        raise ValueError(f"unstack: give `num`, since the size of axis {axis} is not known yet")
    return _unstack(value, num, axis, name=name)


@op("value")
def _unstack(value: TensorLike, num: int | None, axis: int, name: str) -> list[Tensor]:
    x = to_tensor(value)
    axis = to_axis(axis, len(x.dims))
    count = merge(x.dims[axis], UNKNOWN if num is None else num, "num and the size of the axis")
    rest = replace(x.dims, axis)
    return [layout.reshape(layout.narrow(x, axis, i, 1), rest) for i in range(to_count(count))]
