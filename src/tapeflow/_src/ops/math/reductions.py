"""Reductions over axes, and their running forms."""

import math
from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import to_axes, to_axis
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.math.arithmetic import Compute, in_float32, named, of_kind
from tapeflow._src.primitives import cumulative, layout, reductions
from tapeflow._src.primitives.arithmetic import (
    conj,
    div,
    equal,
    is_finite,
    mul,
    not_equal,
    quotient,
    sub,
)
from tapeflow._src.primitives.elementwise import (
    FLOATS,
    INEXACT,
    REALS,
    add,
    cast,
    select,
    stop_gradient,
)
from tapeflow._src.primitives.layout import insert_axes
from tapeflow._src.primitives.transcendental import exp, log, sqrt
from tapeflow._src.util.errors import DTypeError, ShapeError

Axes = tuple[int, ...]


def reduction(op_name: str, compute: Callable[[Tensor, Axes], Tensor], doc: str) -> Compute:
    """Makes the op `op_name(input_tensor, axis=None, keepdims=False, name=None)`."""

    def function(
        input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
    ) -> Tensor:
        x = to_tensor(input_tensor)
        axes = to_axes(axis, len(x.dims))
        return insert_axes(compute(x, axes), axes if keepdims else ())

    return op("input_tensor")(named(function, op_name, doc))


@in_float32
def mean(x: Tensor, axes: Axes) -> Tensor:
    count = math.prod(x.dims[axis] for axis in axes)
    if not x.dtype.is_integer:
        return div(reductions.reduce_sum(x, axes), count)
    total = reductions.reduce_sum(cast(x, dtypes.int64) if x.dtype.size < 8 else x, axes)
    return cast(quotient(total, max(count, 1)), x.dtype)


def squared_magnitude(x: Tensor) -> Tensor:
    """|x|**2 as a real number, which is smooth at 0."""
    return cast(mul(x, conj(x)), x.dtype.real_dtype)


def safe_peak(x: Tensor, axes: Axes) -> Tensor:
    """What to subtract before exp so that nothing overflows: the maximum, where it is finite."""
    peak = reductions.reduce_max(stop_gradient(x), axes)
    return select(is_finite(peak), peak, 0)


def _logsumexp(x: Tensor, axes: Axes) -> Tensor:
    peak = safe_peak(of_kind(x, FLOATS), axes)
    return add(log(reductions.reduce_sum(exp(sub(x, insert_axes(peak, axes))), axes)), peak)


def _variance(x: Tensor, axes: Axes) -> Tensor:
    centre = insert_axes(mean(of_kind(x, INEXACT), axes), axes)
    return mean(squared_magnitude(sub(x, centre)), axes)


def _euclidean_norm(x: Tensor, axes: Axes) -> Tensor:
    squares = squared_magnitude(cast(x, dtypes.float64) if x.dtype.is_integer else x)
    return cast(sqrt(reductions.reduce_sum(squares, axes)), x.dtype)


def _extremum(primitive: reductions.Extremum, kinds: str) -> Compute:
    return lambda x, axes: primitive(of_kind(x, kinds), axes)


reduce_sum = reduction("reduce_sum", reductions.reduce_sum, "Returns the sum over `axis`.")
reduce_prod = reduction("reduce_prod", reductions.reduce_prod, "Returns the product over `axis`.")
reduce_max = reduction(
    "reduce_max",
    _extremum(reductions.reduce_max, REALS),
    "Returns the maximum over `axis`. Tied elements share the gradient evenly.",
)
reduce_min = reduction(
    "reduce_min",
    _extremum(reductions.reduce_min, REALS),
    "Returns the minimum over `axis`. Tied elements share the gradient evenly.",
)
reduce_any = reduction(
    "reduce_any", _extremum(reductions.reduce_max, "b"), "Returns whether any is true over `axis`."
)
reduce_all = reduction(
    "reduce_all", _extremum(reductions.reduce_min, "b"), "Returns whether all are true over `axis`."
)
reduce_mean = reduction(
    "reduce_mean", mean, "Returns the mean over `axis`, which for integers rounds toward zero."
)
reduce_logsumexp = reduction(
    "reduce_logsumexp",
    in_float32(_logsumexp),
    "Returns log(sum(exp(x))) over `axis`, without overflow.",
)
reduce_variance = reduction(
    "reduce_variance",
    in_float32(_variance),
    "Returns the mean squared distance from the mean over `axis`.",
)
reduce_std = reduction(
    "reduce_std",
    in_float32(lambda x, axes: sqrt(_variance(x, axes))),
    "Returns the square root of the variance over `axis`. Its gradient is 0 where it is 0.",
)
reduce_euclidean_norm = reduction(
    "reduce_euclidean_norm",
    in_float32(_euclidean_norm),
    "Returns sqrt(sum(|x|**2)) over `axis`. Its gradient at the origin is 0.",
)


def _zero_like(x: Tensor) -> Tensor:
    return layout.zeros(TensorType(x.dtype, ()))


@op("input")
def count_nonzero(
    input: Any,
    axis: Any = None,
    keepdims: bool | None = None,
    dtype: Any = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """Counts the elements over `axis` that are not zero, false or the empty string."""
    x = to_tensor(input)
    ones = cast(not_equal(x, _zero_like(x)), dtypes.int64)
    return cast(reduce_sum(ones, axis, bool(keepdims)), dtypes.as_dtype(dtype))


@op("value")
def zero_fraction(value: Any, name: str | None = None) -> Tensor:
    """Returns the share of the elements that are zero, as a float32, or NaN for no elements."""
    x = to_tensor(value)
    return reduce_mean(cast(equal(x, _zero_like(x)), dtypes.float32))


def _position(op_name: str, extremum: reductions.Extremum, doc: str) -> Compute:
    def function(
        input: Any, axis: Any = None, output_type: Any = dtypes.int64, name: str | None = None
    ) -> Tensor:
        x, dtype = to_tensor(input), dtypes.as_dtype(output_type)
        axes = (to_axis(0 if axis is None else axis, len(x.dims)),)
        if x.dims[axes[0]] == 0:
            raise ShapeError(f"axis {axes[0]} is empty, so it has no extreme element")
        if not dtype.is_integer:
            raise DTypeError(f"positions must be integers, not {dtype.name}")
        return cast(reductions.first_position(x, extremum(x, axes), axes), dtype)

    return op("input")(named(function, op_name, doc))


argmax = _position(
    "argmax",
    reductions.reduce_max,
    "Returns where the first largest element stands along `axis`, which is 0 by default.",
)
argmin = _position(
    "argmin",
    reductions.reduce_min,
    "Returns where the first smallest element stands along `axis`, which is 0 by default.",
)

_RUNNING = """

    With `exclusive`, each result leaves out its own element. With `reverse`, the run starts at the
    far end.
    """


def _running(primitive: cumulative.Cumulative, summary: str, example: str = "") -> Compute:
    def function(
        x: Any,
        axis: Any = 0,
        exclusive: bool = False,
        reverse: bool = False,
        name: str | None = None,
    ) -> Tensor:
        x = to_tensor(x)
        axis = to_axis(axis, len(x.dims))
        flipped = [axis] if reverse else []
        result = primitive(layout.reverse(x, flipped), axis)
        if exclusive:
            result = cumulative.delay(result, axis, 1, primitive.neutral)
        return layout.reverse(result, flipped)

    return op("x")(named(function, primitive.name, summary + _RUNNING + example))


cumsum = _running(
    cumulative.cumsum,
    "Returns the running sum along `axis`.",
    """
    >>> tf.cumsum([1, 2, 3], exclusive=True, reverse=True).numpy().tolist()
    [5, 3, 0]
    """,
)
cumprod = _running(cumulative.cumprod, "Returns the running product along `axis`.")
cumulative_logsumexp = _running(
    cumulative.cumulative_logsumexp, "Returns log(cumsum(exp(x))) along `axis`, without overflow."
)
