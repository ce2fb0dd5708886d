"""Limiting values and lengths.

As in TensorFlow, an IndexedSlices stays one, and counts as the rows that it holds: rows with one
index are not added up first.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.arithmetic import keeping_slices, of_kind, widen
from tapeflow._src.ops.math.reductions import squared_magnitude
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, is_finite, less_equal, maximum, minimum, mul
from tapeflow._src.primitives.elementwise import INEXACT, add, cast, select
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import rsqrt, sqrt
from tapeflow._src.util.errors import DTypeError, ShapeError


def _sum_of_squares(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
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
    t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None
) -> Tensor:
    """Moves each element into a range. An element that is on a limit keeps its gradient."""
    x, low, high = to_tensors(t, clip_value_min, clip_value_max)
    return _same_shape(maximum(minimum(x, high), low), x)


@keeping_slices(0)
@op("t", "clip_norm")
def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None, name: str | None = None) -> Tensor:
    """Scales `t` down until its Euclidean length over `axes` is at most `clip_norm`.

    >>> tf.clip_by_norm([[6.0, 8.0], [0.0, 1.0]], 5.0, axes=1).numpy().tolist()
    [[3.0, 4.0], [0.0, 1.0]]
    """
    x = to_tensor(t)
    limit = widen(to_tensor(clip_norm, x.dtype.real_dtype))
    return _same_shape(_scaled(x, _shrinkage(sqrt(_sum_of_squares(x, axes, True)), limit)), x)


@op("x", "epsilon")
def l2_normalize(
    x: Any, axis: Any = None, epsilon: Any = 1e-12, name: str | None = None, dim: Any = None
) -> Tensor:
    """Returns x / sqrt(max(sum(|x|**2), epsilon)), summed over `axis`, whose old name is `dim`."""
    if axis is not None and dim is not None:
        raise ShapeError("give either axis or dim, not both")
    x = to_tensor(x)
    squares = _sum_of_squares(x, dim if axis is None else axis, True)
    floor = cast(to_tensor(epsilon, hint=squares.dtype), squares.dtype)
    return _scaled(x, rsqrt(maximum(squares, floor)))


def _present(t_list: Any) -> list[Any]:
    if not isinstance(t_list, Sequence) or isinstance(t_list, str | bytes):
        raise TypeError(f"t_list must be a list of tensors, not a {type(t_list).__name__}")
    return [t.values if isinstance(t, IndexedSlices) else t for t in t_list if t is not None]


def _in_form_of(old: Any, new: Tensor) -> Any:
    return (
        IndexedSlices(new, old.indices, old.dense_shape) if isinstance(old, IndexedSlices) else new
    )


@op("*values")
def _global_norm(values: Sequence[Any], name: str | None = None) -> Tensor:
    if not values:
        return layout.full((), 0, dtypes.float32)
    tensors = to_tensors(*values)
    total = functools.reduce(add, map(_sum_of_squares, tensors))
    return cast(sqrt(total), tensors[0].dtype.real_dtype)


def global_norm(t_list: Sequence[Any], name: str | None = None) -> Tensor:
    """Returns the Euclidean length of all the tensors together. None entries are skipped."""
    return _global_norm(_present(t_list), name=name)


@op("*values", "clip_norm", "use_norm")
def _clip_by_global_norm(
    values: Sequence[Any], clip_norm: Any, use_norm: Any, name: str | None = None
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
    t_list: Sequence[Any], clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Any], Tensor]:
    """Scales all the tensors by one factor, until their global norm is at most `clip_norm`.

    Returns the new list, in which None entries stay, and the norm before clipping. `use_norm` is
    that norm if it is known already. If it is not finite, every result is NaN.
    """
    clipped, norm = _clip_by_global_norm(_present(t_list), clip_norm, use_norm, name=name)
    rest = iter(clipped)
    return [None if t is None else _in_form_of(t, next(rest)) for t in t_list], norm
