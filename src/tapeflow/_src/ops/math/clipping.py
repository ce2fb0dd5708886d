"""Limiting values and lengths.

As in TensorFlow, an IndexedSlices stays one, and counts as the rows that it holds: rows with one
index are not added up first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import Axis, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import keeping_slices, of_kind, widen
from tapeflow._src.ops.math.reductions import squared_magnitude
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, is_finite, less_equal, maximum, minimum, mul
from tapeflow._src.primitives.elementwise import INEXACT, add, cast, select
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import rsqrt, sqrt
from tapeflow._src.util.errors import DTypeError, ShapeError


def _sum_of_squares(x: Tensor, axis: Axis = None, keepdims: bool = False) -> Tensor:
    squares = squared_magnitude(widen(of_kind(x, INEXACT)))
    return reduce_sum(squares, sizes.to_axes(axis, len(x.dims)), keepdims)


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    wide = widen(x)
    return cast(mul(wide, cast(factor, wide.dtype)), x.dtype)


def _shrinkage(norm: Tensor, limit: Tensor) -> Tensor:
    """The factor that brings a length down to `limit`. Below the limit it is a constant 1."""
    return select(less_equal(norm, limit), 1, div(limit, norm))


def _same_shape(result: Tensor, x: Tensor) -> Tensor:
    if not all(map(sizes.compatible, result.dims, x.dims)) or len(result.dims) != len(x.dims):
        raise ShapeError(f"the limits must broadcast to the shape {list(x.dims)}")
    return result


@keeping_slices(0)
@op("t", "clip_value_min", "clip_value_max")
def clip_by_value(
    t: TensorLike, clip_value_min: TensorLike, clip_value_max: TensorLike, name: str | None = None
) -> Tensor:
    """Moves each element that lies outside a range to the nearest limit.

    An element within the range, or exactly on a limit, keeps its gradient. That of any other goes
    to the limit that replaced it. NaN stays NaN.

    Args:
        t: A tensor of integers or floats, or an IndexedSlices, whose rows are clipped one by one.
        clip_value_min: The lower limit, which broadcasts to the shape of `t`. It wins where it is
            above the upper one.
        clip_value_max: The upper limit, which broadcasts to the shape of `t`.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `t`, or an IndexedSlices if `t` is one.

    Examples:
        >>> tf.clip_by_value([-2, 1, 5], 0, 3).numpy().tolist()
        [0, 1, 3]
    """
    x, low, high = to_tensors(t, clip_value_min, clip_value_max)
    return _same_shape(maximum(minimum(x, high), low), x)


@keeping_slices(0)
@op("t", "clip_norm")
def clip_by_norm(
    t: TensorLike, clip_norm: TensorLike, axes: Axis = None, name: str | None = None
) -> Tensor:
    """Scales `t` down until its Euclidean norm over `axes` is at most `clip_norm`.

    What is within the limit already, zeros included, keeps its value and its gradient.

    Args:
        t: A tensor of floats or complex numbers, or an IndexedSlices, which counts as the rows that
            it holds: those with the same index are not added up first.
        clip_norm: The largest norm allowed, which broadcasts to the shape of `t`.
        axes: The axis or axes that each norm is taken over. By default, all.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `t`, or an IndexedSlices if `t` is one.

    Examples:
        >>> tf.clip_by_norm([[6.0, 8.0], [0.0, 1.0]], 5.0, axes=1).numpy().tolist()
        [[3.0, 4.0], [0.0, 1.0]]
    """
    x = to_tensor(t)
    limit = widen(to_tensor(clip_norm, x.dtype.real_dtype))
    return _same_shape(_scaled(x, _shrinkage(sqrt(_sum_of_squares(x, axes, True)), limit)), x)


@op("x", "epsilon")
def l2_normalize(
    x: TensorLike,
    axis: Axis = None,
    epsilon: TensorLike = 1e-12,
    name: str | None = None,
    dim: Axis = None,
) -> Tensor:
    """Scales `x` to a Euclidean norm of 1 over `axis`.

    It computes `x / sqrt(max(sum(|x|**2), epsilon))`, so zeros stay zeros.

    Args:
        x: A tensor of floats or complex numbers.
        axis: The axis or axes that each norm is taken over. By default, all.
        epsilon: A lower bound on the squared norm that `x` is divided by.
        name: A name for the op.
        dim: The old name of `axis`. Give at most one of the two.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    if axis is not None and dim is not None:
        raise ShapeError("give either axis or dim, not both")
    x = to_tensor(x)
    squares = _sum_of_squares(x, dim if axis is None else axis, True)
    floor = cast(to_tensor(epsilon, hint=squares.dtype), squares.dtype)
    return _scaled(x, rsqrt(maximum(squares, floor)))


def _present(t_list: Sequence[TensorLike | None]) -> list[TensorLike]:
    """The entries that are not None, with the rows of an IndexedSlices in its place."""
    if not isinstance(t_list, Sequence) or isinstance(t_list, str | bytes):
        raise TypeError(f"t_list must be a list of tensors, not a {type(t_list).__name__}")
    return [t.values if isinstance(t, IndexedSlices) else t for t in t_list if t is not None]


def _in_form_of(old: TensorLike, new: Tensor) -> Tensor | IndexedSlices:
    if isinstance(old, IndexedSlices):
        return IndexedSlices(new, old.indices, old.dense_shape)
    return new


@op("*values", shape=shape_rules.of_rank(0))
def _global_norm(values: Sequence[TensorLike], name: str | None = None) -> Tensor:
    if not values:
        return layout.full((), 0, dtypes.float32)
    tensors = to_tensors(*values)
    total = functools.reduce(add, map(_sum_of_squares, tensors))
    return cast(sqrt(total), tensors[0].dtype.real_dtype)


def global_norm(t_list: Sequence[TensorLike | None], name: str | None = None) -> Tensor:
    """Returns the Euclidean norm of the elements of several tensors taken together.

    Args:
        t_list: A list of float or complex tensors of one dtype. An IndexedSlices counts as the rows
            that it holds, and None is skipped.
        name: A name for the op.

    Returns:
        A float scalar of the precision of the tensors, or a float32 zero if there are none.

    Examples:
        >>> float(tf.linalg.global_norm([[3.0], None, [[4.0]]]))
        5.0
    """
    return _global_norm(_present(t_list), name=name)


@op("*values", "clip_norm", "use_norm")
def _clip_by_global_norm(
    values: Sequence[TensorLike],
    clip_norm: TensorLike,
    use_norm: TensorLike | None,
    name: str | None = None,
) -> tuple[list[Tensor], Tensor]:
    tensors = to_tensors(*values) if values else []
    hint = tensors[0].dtype.real_dtype if tensors else None
    norm = _global_norm(tensors) if use_norm is None else to_tensor(use_norm, hint=hint)
    if not norm.dtype.is_floating:
        raise DTypeError(f"a norm must be a float, not {norm.dtype.name}")
    factor = _shrinkage(widen(norm), widen(to_tensor(clip_norm, norm.dtype)))
    factor = select(is_finite(norm), factor, math.nan)
    return [_scaled(x, factor) for x in tensors], norm


def clip_by_global_norm(
    t_list: Sequence[TensorLike | None],
    clip_norm: TensorLike,
    use_norm: TensorLike | None = None,
    name: str | None = None,
) -> tuple[list[Tensor | IndexedSlices | None], Tensor]:
    """Scales several tensors by one factor, until their `global_norm` is at most `clip_norm`.

    If that norm is infinite or NaN, every element of the results is NaN.

    Args:
        t_list: A list of float or complex tensors of one dtype, such as gradients. It may also hold
            IndexedSlices and None.
        clip_norm: The largest norm allowed, a scalar.
        use_norm: The global norm, if it is known already.
        name: A name for the op.

    Returns:
        The list of scaled tensors, and the norm before clipping. An IndexedSlices stays one, and
        None stays None.

    Examples:
        >>> clipped, norm = tf.clip_by_global_norm([[6.0], [8.0]], 5.0)
        >>> [x.numpy().tolist() for x in clipped], float(norm)
        ([[3.0], [4.0]], 10.0)
    """
    clipped, norm = _clip_by_global_norm(_present(t_list), clip_norm, use_norm, name=name)
    if use_norm is None:
        norm = with_shape(norm, ())
    rest = iter(clipped)
    return [None if t is None else _in_form_of(t, next(rest)) for t in t_list], norm
