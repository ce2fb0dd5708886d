"""Reductions over axes, and their cumulative forms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import Axis, DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import is_unknown, to_axes, to_axis
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.math.factories import (
    OPERANDS,
    Compute,
    docstring,
    in_float32,
    named,
    of_kind,
)
from tapeflow._src.primitives import cumulative, layout, reductions
from tapeflow._src.primitives.arithmetic import (
    conj,
    div,
    equal,
    is_finite,
    less_equal,
    maximum,
    mul,
    not_equal,
    quotient,
    sub,
)
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import (
    FLOATS,
    INEXACT,
    NUMBERS,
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

_REAL_RESULT = "A float tensor of the input's precision, and its shape without the reduced axes."


class ReductionOp(Protocol):
    """The signature of `reduce_sum` and its relatives."""

    def __call__(
        self,
        input_tensor: TensorLike,
        axis: Axis = None,
        keepdims: bool = False,
        name: str | None = None,
    ) -> Tensor: ...


class ArgExtremumOp(Protocol):
    """The signature of `argmax` and `argmin`."""

    def __call__(
        self,
        input: TensorLike,
        axis: IntLike | None = None,
        output_type: DTypeLike = dtypes.int64,
        name: str | None = None,
    ) -> Tensor: ...


class CumulativeOp(Protocol):
    """The signature of `cumsum` and its relatives."""

    def __call__(
        self,
        x: TensorLike,
        axis: IntLike = 0,
        exclusive: bool = False,
        reverse: bool = False,
        name: str | None = None,
    ) -> Tensor: ...


def reduction(
    op_name: str,
    compute: Callable[[Tensor, Axes], Tensor],
    description: str,
    kinds: str,
    returns: str = "A tensor with the input's dtype, and its shape without the reduced axes.",
    example: str = "",
) -> ReductionOp:
    """Makes a reduction op. The arguments after `compute` make its docstring, as in `unary`."""

    def function(
        input_tensor: TensorLike, axis: Axis = None, keepdims: bool = False, name: str | None = None
    ) -> Tensor:
        x = to_tensor(input_tensor)
        axes = to_axes(axis, len(x.dims))
        return insert_axes(compute(x, axes), axes if keepdims else ())

    args = {
        "input_tensor": f"{OPERANDS[kinds]}.",
        "axis": "The axis or distinct axes to reduce, where negative ones count from the end. By\n"
        "default, all. An empty list reduces none.",
        "keepdims": "Whether the reduced axes stay, with size 1.",
    }
    doc = docstring(description, args, returns, example)
    return op("input_tensor", shape=shape_rules.reduced)(named(function, op_name, doc))


@in_float32
def mean(x: Tensor, axes: Axes) -> Tensor:
    """The mean over `axes`. Integers are summed in 64 bits, and the quotient is truncated."""
    count = math.prod(x.dims[axis] for axis in axes)
    if not x.dtype.is_integer:
        return div(reductions.reduce_sum(x, axes), size_constant(count, x.dtype))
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
    total = reductions.reduce_sum(exp(sub(x, insert_axes(peak, axes))), axes)
    # The total is at least 1, or else 0. Masking that case keeps the logarithm from its pole.
    # As the second operand of `maximum`, a total of NaN passes that on to the gradient.
    return select(equal(total, 0), -math.inf, add(log(maximum(0.5, total)), peak))


def _variance(x: Tensor, axes: Axes) -> Tensor:
    centre = insert_axes(mean(of_kind(x, INEXACT), axes), axes)
    return mean(squared_magnitude(sub(x, centre)), axes)


def _euclidean_norm(x: Tensor, axes: Axes) -> Tensor:
    squares = squared_magnitude(cast(x, dtypes.float64) if x.dtype.is_integer else x)
    return cast(sqrt(reductions.reduce_sum(squares, axes)), x.dtype)


def _extremum(primitive: reductions.Extremum, kinds: str) -> Compute:
    return lambda x, axes: primitive(of_kind(x, kinds), axes)


reduce_sum = reduction(
    "reduce_sum",
    reductions.reduce_sum,
    "Returns the sum over `axis`. That of no elements is 0.",
    NUMBERS,
    example="""
    >>> x = tf.constant([[1, 2, 3], [4, 5, 6]])
    >>> int(tf.reduce_sum(x)), tf.reduce_sum(x, axis=0).numpy().tolist()
    (21, [5, 7, 9])
    >>> tf.reduce_sum(x, axis=-1, keepdims=True).numpy().tolist()
    [[6], [15]]
    """,
)
reduce_prod = reduction(
    "reduce_prod",
    reductions.reduce_prod,
    """Returns the product over `axis`.

    That of no elements is 1. The derivatives are right at zeros too.
    """,
    NUMBERS,
)
reduce_max = reduction(
    "reduce_max",
    _extremum(reductions.reduce_max, REALS),
    """Returns the maximum over `axis`.

    It is NaN if any element is. That of no elements is -inf, or the least integer of the dtype.
    Tied elements share the gradient evenly.
    """,
    REALS,
)
reduce_min = reduction(
    "reduce_min",
    _extremum(reductions.reduce_min, REALS),
    """Returns the minimum over `axis`.

    It is NaN if any element is. That of no elements is inf, or the greatest integer of the dtype.
    Tied elements share the gradient evenly.
    """,
    REALS,
)
reduce_any = reduction(
    "reduce_any",
    _extremum(reductions.reduce_max, "b"),
    "Returns whether any element over `axis` is true. For no elements, that is false.",
    "b",
)
reduce_all = reduction(
    "reduce_all",
    _extremum(reductions.reduce_min, "b"),
    "Returns whether every element over `axis` is true. For no elements, that is true.",
    "b",
)
reduce_mean = reduction(
    "reduce_mean",
    mean,
    """Returns the mean over `axis`.

    For integers it is rounded toward zero. That of no elements is NaN, or 0 for integers.
    """,
    NUMBERS,
    example="""
    >>> float(tf.reduce_mean([1.0, 2.0])), int(tf.reduce_mean([1, 2]))
    (1.5, 1)
    """,
)
reduce_logsumexp = reduction(
    "reduce_logsumexp",
    in_float32(_logsumexp),
    "Returns log(sum(exp(x))) over `axis`, without overflow. That of no elements is -inf.",
    FLOATS,
)
reduce_variance = reduction(
    "reduce_variance",
    in_float32(_variance),
    """Returns the variance over `axis`: the mean squared distance from the mean.

    It divides by the number of elements n, not by n - 1.
    """,
    INEXACT,
    returns=_REAL_RESULT,
)
reduce_std = reduction(
    "reduce_std",
    in_float32(lambda x, axes: sqrt(_variance(x, axes))),
    """Returns the standard deviation over `axis`: the square root of `reduce_variance`.

    Where the result is 0, so is its gradient.
    """,
    INEXACT,
    returns=_REAL_RESULT,
)
reduce_euclidean_norm = reduction(
    "reduce_euclidean_norm",
    in_float32(_euclidean_norm),
    """Returns sqrt(sum(|x|**2)) over `axis`.

    For integers it is rounded down. The gradient at the origin is 0.
    """,
    NUMBERS,
)


def _zero_like(x: Tensor) -> Tensor:
    return layout.zeros(TensorType(x.dtype, ()))


@op("input", shape=shape_rules.reduced)
def count_nonzero(
    input: TensorLike,
    axis: Axis = None,
    keepdims: bool | None = None,
    dtype: DTypeLike = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """Counts the elements over `axis` that are not zero, false or the empty string.

    Args:
        input: A tensor of any dtype. NaN counts as nonzero.
        axis: The axis or axes to count over. By default, all.
        keepdims: Whether those axes stay, with size 1.
        dtype: The dtype of the result. A count too large for an integer dtype is an error.
        name: A name for the op.

    Returns:
        A tensor of `dtype`, with the shape of `input` without the reduced axes.

    Examples:
        >>> tf.math.count_nonzero([[0, 1, 2], [0, 0, 3]], axis=1).numpy().tolist()
        [2, 1]
    """
    x = to_tensor(input)
    ones = cast(not_equal(x, _zero_like(x)), dtypes.int64)
    return counts_as(reduce_sum(ones, axis, bool(keepdims)), dtype, x)


@op("value", shape=shape_rules.of_rank(0))
def zero_fraction(value: TensorLike, name: str | None = None) -> Tensor:
    """Returns the fraction of the elements that are zero.

    Args:
        value: A tensor of any shape.
        name: A name for the op.

    Returns:
        A float32 scalar, which is NaN if there are no elements.
    """
    x = to_tensor(value)
    return reduce_mean(cast(equal(x, _zero_like(x)), dtypes.float32))


def counts_as(counts: Tensor, dtype: DTypeLike, counted: Tensor) -> Tensor:
    """Casts int64 counts of elements of `counted`, and checks at run time that none wraps."""
    found, most = dtypes.as_dtype(dtype), math.prod(counted.dims)
    if found.is_integer and found.size < 8 and (is_unknown(most) or most > found.max):
        check(less_equal(counts, found.max), f"{found.name} cannot hold the counts ", counts)
    return cast(counts, found)


def position_dtype(dtype: DTypeLike, largest: int) -> DType:
    """The dtype for positions or counts up to `largest`, all of which it must hold exactly."""
    found = dtypes.as_dtype(dtype)
    if found.is_integer:
        limit = found.max
    elif found.differentiable:
        limit = round(2 / float(found.real_dtype.info.eps))  # Above it, floats skip integers.
    else:
        limit = 1
    if not is_unknown(largest) and largest > limit:
        raise DTypeError(f"{found.name} cannot hold every position or count up to {largest}")
    return found


def _arg_extremum(
    op_name: str, extremum: reductions.Extremum, which: str, example: str = ""
) -> ArgExtremumOp:
    def function(
        input: TensorLike,
        axis: IntLike | None = None,
        output_type: DTypeLike = dtypes.int64,
        name: str | None = None,
    ) -> Tensor:
        x, dtype = to_tensor(input), dtypes.as_dtype(output_type)
        axes = (to_axis(0 if axis is None else axis, len(x.dims)),)
        if x.dims[axes[0]] == 0:
            raise ShapeError(f"axis {axes[0]} is empty, so it has no extreme element")
        if not dtype.is_integer:
            raise DTypeError(f"positions must be integers, not {dtype.name}")
        dtype = position_dtype(dtype, x.dims[axes[0]] - 1)
        return cast(reductions.first_position(x, extremum(x, axes), axes), dtype)

    doc = docstring(
        f"""Returns the index of the {which} element along an axis.

        Among ties the first one wins, and a NaN wins over every number.
        """,
        {
            "input": "A tensor of integers, floats or bools.",
            "axis": "The axis to search, which must not be empty. By default 0: unlike in NumPy,\n"
            "the tensor is not flattened.",
            "output_type": "The integer dtype of the result. It must hold every index of the axis.",
        },
        "A tensor of `output_type`, with the shape of `input` without `axis`.",
        example,
    )
    return op("input")(named(function, op_name, doc))


argmax = _arg_extremum(
    "argmax",
    reductions.reduce_max,
    "largest",
    example="""
    >>> tf.argmax([[1, 9, 9], [7, 2, 3]], axis=1).numpy().tolist()
    [1, 0]
    """,
)
argmin = _arg_extremum("argmin", reductions.reduce_min, "smallest")


def _cumulative(
    primitive: cumulative.Cumulative, description: str, kinds: str, example: str = ""
) -> CumulativeOp:
    def function(
        x: TensorLike,
        axis: IntLike = 0,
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

    args = {
        "x": f"{OPERANDS[kinds]}.",
        "axis": "The axis to accumulate along.",
        "exclusive": "Whether each result leaves out its own element, so that the first\n"
        f"one is {primitive.neutral}.",
        "reverse": "Whether to accumulate from the last element toward the first.",
    }
    doc = docstring(description, args, "A tensor with the shape and dtype of `x`.", example)
    return op("x")(named(function, primitive.name, doc))


cumsum = _cumulative(
    cumulative.cumsum,
    "Returns the cumulative sum along `axis`.",
    NUMBERS,
    example="""
    >>> tf.cumsum([1, 2, 3]).numpy().tolist()
    [1, 3, 6]
    >>> tf.cumsum([1, 2, 3], exclusive=True, reverse=True).numpy().tolist()
    [5, 3, 0]
    """,
)
cumprod = _cumulative(
    cumulative.cumprod,
    "Returns the cumulative product along `axis`. Its derivatives are right at zeros too.",
    NUMBERS,
)
cumulative_logsumexp = _cumulative(
    cumulative.cumulative_logsumexp,
    "Returns log(cumsum(exp(x))) along `axis`, without overflow.",
    FLOATS,
)
