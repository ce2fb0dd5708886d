"""Arithmetic, comparisons and the commonest elementwise functions."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import is_wrapper, to_tensor, to_tensors
from tapeflow._src.dispatch.op import noted, op, shortcut
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.arrays import has_data
from tapeflow._src.ir.composites import first_composite
from tapeflow._src.ir.shapes import dims_of
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import (
    Compute,
    binary,
    in_float32,
    keeping_slices,
    named,
    of_kind,
    unary,
    widen,
)
from tapeflow._src.primitives import arithmetic, elementwise, layout, transcendental
from tapeflow._src.primitives.arithmetic import div, mul
from tapeflow._src.primitives.elementwise import ANY, FLOATS, INEXACT, NUMBERS, REALS, select
from tapeflow._src.util.errors import ShapeError

# Powers that a few products or a root give sooner than the general power function does.
_EASY_EXPONENTS = frozenset([-4, -3, -2, -1, -0.5, 0.5, 2, 3, 4, 5, 6, 7, 8])

_QUOTIENTS = """A tensor of the shape that the operands broadcast to. It has their dtype, except
that integers of up to 16 bits give float32, and wider ones float64."""
_BOOLS = "A bool tensor of the shape that the operands broadcast to."


def _true_divide(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_integer:
        dtype = dtypes.float32 if x.dtype.size <= 2 else dtypes.float64
        x, y = elementwise.cast(x, dtype), elementwise.cast(y, dtype)
    return div(x, y)


def _truncate_divide(x: Tensor, y: Tensor) -> Tensor:
    return arithmetic.quotient(x, y) if x.dtype.is_integer else arithmetic.trunc(div(x, y))


def _reciprocal(x: Tensor) -> Tensor:
    return arithmetic.quotient(1, x) if x.dtype.is_integer else div(1, x)


def _divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_integer:
        return arithmetic.divide_no_nan(x, y)
    return select(arithmetic.equal(y, 0), 0, _true_divide(x, y))


def _zero_wins(factor: Tensor, result: Tensor) -> Tensor:
    """`result`, with 0 in place of the NaNs that stand where `factor` is zero.

    The other zeros are left alone, so that they keep their derivative in `factor`.
    """
    undefined = arithmetic.bitwise_and(arithmetic.equal(factor, 0), arithmetic.is_nan(result))
    return select(undefined, 0, result)


def _x_times(function: Compute) -> Compute:
    return in_float32(lambda x, y: _zero_wins(x, mul(x, function(y))))


def _squared_difference(x: Tensor, y: Tensor) -> Tensor:
    difference = arithmetic.sub(x, y)
    return mul(difference, arithmetic.conj(difference))


def _sign(x: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return arithmetic.sign(x)
    return arithmetic.divide_no_nan(x, elementwise.cast(arithmetic.absolute(x), x.dtype))


def _round(x: Tensor) -> Tensor:
    return elementwise.identity(x) if x.dtype.is_integer else arithmetic.round_even(x)


add = binary(
    "add",
    elementwise.add,
    "Returns x + y, element by element. Strings are joined.",
    NUMBERS + "S",
    example="""
    >>> tf.add([[1], [2]], [10, 20]).numpy().tolist()
    [[11, 21], [12, 22]]
    """,
)
subtract = binary("subtract", arithmetic.sub, "Returns x - y, element by element.", NUMBERS)
multiply = binary("multiply", mul, "Returns x * y, element by element.", NUMBERS)
divide = binary(
    "divide",
    _true_divide,
    "Returns x / y, element by element. Integers are divided as floats.",
    NUMBERS,
    returns=_QUOTIENTS,
    example="""
    >>> tf.divide([1, 3], 2).numpy().tolist()
    [0.5, 1.5]
    """,
)
truediv = binary(
    "truediv", _true_divide, "Returns x / y, exactly as `divide` does.", NUMBERS, returns=_QUOTIENTS
)
realdiv = binary("realdiv", div, "Returns x / y. Unlike `divide`, it refuses integers.", INEXACT)
floordiv = binary(
    "floordiv",
    arithmetic.floor_div,
    """Returns x / y rounded down, which is `x // y`.

    Dividing an integer by zero raises InvalidArgumentError.
    """,
    REALS,
    example="""
    >>> tf.math.floordiv([7, -7], 2).numpy().tolist()
    [3, -4]
    """,
)
floormod = binary(
    "floormod",
    arithmetic.floor_mod,
    """Returns the remainder of `floordiv`, which is `x % y` and has the sign of y.

    Dividing an integer by zero raises InvalidArgumentError.
    """,
    REALS,
    example="""
    >>> tf.math.floormod([7, -7], 3).numpy().tolist()
    [1, 2]
    """,
)
truncatediv = binary(
    "truncatediv",
    _truncate_divide,
    """Returns x / y rounded toward zero, as in C.

    Dividing an integer by zero raises InvalidArgumentError.
    """,
    REALS,
    example="""
    >>> tf.truncatediv([7, -7], 2).numpy().tolist()
    [3, -3]
    """,
)
truncatemod = binary(
    "truncatemod",
    arithmetic.remainder,
    """Returns the remainder of `truncatediv`, which has the sign of x.

    Dividing an integer by zero raises InvalidArgumentError.
    """,
    REALS,
)
maximum = binary(
    "maximum",
    arithmetic.maximum,
    """Returns the larger of x and y, element by element.

    The result is NaN where either is. At a tie, `x` takes the whole gradient.
    """,
    REALS,
)
minimum = binary(
    "minimum",
    arithmetic.minimum,
    """Returns the smaller of x and y, element by element.

    The result is NaN where either is. At a tie, `x` takes the whole gradient.
    """,
    REALS,
)
squared_difference = binary(
    "squared_difference", _squared_difference, "Returns |x - y|**2, element by element.", NUMBERS
)
negative = unary("negative", arithmetic.neg, "Returns -x.", NUMBERS)
abs = unary(
    "abs",
    arithmetic.absolute,
    "Returns the magnitude of each element. The gradient at 0 is 0.",
    NUMBERS,
    returns="A tensor with the shape and dtype of `x`, or of its parts if it is complex.",
    example="""
    >>> tf.abs([-2.0, 3 + 4j]).numpy().tolist()
    [2.0, 5.0]
    """,
)
sign = unary("sign", _sign, "Returns x / |x|, or 0 where x is 0. NaN stays NaN.", NUMBERS)
reciprocal = unary(
    "reciprocal",
    _reciprocal,
    """Returns 1 / x.

    For integers it is rounded toward zero, and a zero raises InvalidArgumentError.
    """,
    NUMBERS,
)
square = unary("square", lambda x: mul(x, x), "Returns x * x.", NUMBERS)
floor = unary("floor", arithmetic.floor, "Rounds each element down to a whole number.", FLOATS)
ceil = unary("ceil", arithmetic.ceil, "Rounds each element up to a whole number.", FLOATS)
rint = unary(
    "rint",
    arithmetic.round_even,
    "Rounds floats to the nearest whole number, and halves to the even one.",
    FLOATS,
)
round = unary(
    "round",
    _round,
    "Rounds to the nearest whole number, and halves to the even one.",
    REALS,
    example="""
    >>> tf.round([0.5, 1.5, 2.5, 2.6]).numpy().tolist()
    [0.0, 2.0, 2.0, 3.0]
    """,
)
sqrt = unary(
    "sqrt",
    transcendental.sqrt,
    """Returns the square root of each element.

    A negative float gives NaN. The gradient at 0 is infinite.
    """,
    INEXACT,
    example="""
    >>> tf.sqrt([4.0, -1.0]).numpy().tolist()
    [2.0, nan]
    """,
)
rsqrt = unary(
    "rsqrt",
    transcendental.rsqrt,
    "Returns 1 / sqrt(x), which is infinite at 0 and NaN for a negative float.",
    INEXACT,
)
exp = unary("exp", transcendental.exp, "Returns e to the power x.", INEXACT)
expm1 = unary("expm1", transcendental.expm1, "Returns exp(x) - 1, accurately near 0.", INEXACT)
log = unary(
    "log",
    transcendental.log,
    "Returns the natural logarithm, which is -inf at 0 and NaN for a negative float.",
    INEXACT,
)
log1p = unary("log1p", transcendental.log1p, "Returns log(1 + x), accurately near 0.", INEXACT)
sin = unary("sin", transcendental.sin, "Returns the sine of x, which is in radians.", INEXACT)
cos = unary("cos", transcendental.cos, "Returns the cosine of x, which is in radians.", INEXACT)
tanh = unary("tanh", transcendental.tanh, "Returns the hyperbolic tangent of x.", INEXACT)
sigmoid = noted(
    unary(
        "sigmoid", transcendental.sigmoid, "Returns 1 / (1 + exp(-x)), without overflow.", INEXACT
    )
)

divide_no_nan = binary(
    "divide_no_nan",
    _divide_no_nan,
    "Returns x / y, or 0 where y is 0. Both gradients are 0 there too.",
    NUMBERS,
    returns=_QUOTIENTS,
    example="""
    >>> tf.math.divide_no_nan([1.0, 1.0], [2.0, 0.0]).numpy().tolist()
    [0.5, 0.0]
    """,
)
reciprocal_no_nan = unary(
    "reciprocal_no_nan",
    lambda x: _divide_no_nan(layout.full((), 1, x.dtype), x),
    "Returns 1 / x, or 0 where x is 0. The gradient is 0 there too.",
    NUMBERS,
    returns="A tensor with the shape and dtype of `x`. Integers give floats, as in `divide`.",
)
multiply_no_nan = binary(
    "multiply_no_nan",
    lambda x, y: _zero_wins(y, mul(x, of_kind(y, INEXACT))),
    "Returns x * y, or 0 where y is 0, even if x is infinite or NaN.",
    INEXACT,
)
xdivy = binary(
    "xdivy",
    lambda x, y: _zero_wins(x, div(x, y)),
    "Returns x / y, or 0 where x is 0, even if y is 0 or NaN.",
    INEXACT,
)
xlogy = binary(
    "xlogy",
    _x_times(transcendental.log),
    "Returns x * log(y), or 0 where x is 0, whatever y is.",
    INEXACT,
    example="""
    >>> tf.math.xlogy([0.0, 1.0], 0.0).numpy().tolist()
    [0.0, -inf]
    """,
)
xlog1py = binary(
    "xlog1py",
    _x_times(transcendental.log1p),
    "Returns x * log(1 + y), or 0 where x is 0, whatever y is.",
    INEXACT,
)

equal = binary(
    "equal",
    arithmetic.equal,
    "Returns x == y, element by element. NaN equals nothing, not even NaN.",
    ANY,
    returns=_BOOLS,
    example="""
    >>> tf.equal([1, 2, 3], 2).numpy().tolist()
    [False, True, False]
    """,
)
not_equal = binary(
    "not_equal",
    arithmetic.not_equal,
    "Returns x != y, element by element. It is true where either is NaN.",
    ANY,
    returns=_BOOLS,
)
less = binary(
    "less", arithmetic.less, "Returns x < y, or false where either is NaN.", REALS, returns=_BOOLS
)
less_equal = binary(
    "less_equal",
    arithmetic.less_equal,
    "Returns x <= y, or false where either is NaN.",
    REALS,
    returns=_BOOLS,
)
greater = binary(
    "greater",
    lambda x, y: arithmetic.less(y, x),
    "Returns x > y, or false where either is NaN.",
    REALS,
    returns=_BOOLS,
)
greater_equal = binary(
    "greater_equal",
    lambda x, y: arithmetic.less_equal(y, x),
    "Returns x >= y, or false where either is NaN.",
    REALS,
    returns=_BOOLS,
)


def _easy_power(x: Tensor, exponent: float) -> Tensor:
    """`x` to one of the easy exponents, by a root or by repeated squaring."""
    if builtins.abs(exponent) == 0.5:
        return transcendental.sqrt(x) if exponent > 0 else transcendental.rsqrt(x)
    if exponent < 0:
        return _easy_power(div(1, x), -exponent)
    if exponent == 1:
        return x
    half = _easy_power(x, exponent // 2)
    return mul(mul(half, half), x) if exponent % 2 else mul(half, half)


def _fixed_power(x: TensorLike, y: float, name: str | None = None) -> Tensor:
    base, exponent = to_tensors(x, y)
    if base.dtype.is_integer and y < 0:
        return transcendental.power(base, exponent)
    return in_float32(_easy_power)(base, y)


_easy_pow = op("x")(named(_fixed_power, "pow", ""))
_general_pow = binary("pow", transcendental.power, "Returns x to any power y.", NUMBERS)


def pow(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Returns x to the power y, element by element.

    A negative float to a fractional power is NaN. The gradient in `y` is 0 where a real `x` is not
    positive.

    Args:
        x: The base: a tensor of integers, floats or complex numbers.
        y: The exponent: a tensor of the same dtype, whose shape broadcasts with that of `x`.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.

    Raises:
        InvalidArgumentError: If an integer is raised to a negative power.

    Examples:
        >>> tf.pow([2, 3], [3, 2]).numpy().tolist()
        [8, 9]
    """
    easy = type(y) in (int, float) and y in _EASY_EXPONENTS
    function: Compute = _easy_pow if easy else _general_pow
    return function(x, y) if name is None else function(x, y, name=name)


@op("x")
def cast(x: TensorLike, dtype: DTypeLike, name: str | None = None) -> Tensor:
    """Converts the elements of a tensor to another dtype.

    A float becomes an integer by rounding toward zero. One that is out of range becomes the nearest
    end of the range, and NaN becomes 0. An integer that is out of range wraps around. A complex
    number loses its imaginary part to become real. Gradients pass only between float and complex
    dtypes.

    Args:
        x: A tensor of numbers or bools.
        dtype: The dtype of the result.
        name: A name for the op.

    Returns:
        A tensor of `dtype` with the shape of `x`. It is `x` itself if that is such a tensor.

    Examples:
        >>> tf.cast([1.9, -1.9], tf.int32).numpy().tolist()
        [1, -1]
    """
    return elementwise.cast(to_tensor(x), dtypes.as_dtype(dtype))


def _uncast(x: TensorLike, dtype: DTypeLike, name: str | None = None) -> Tensor | None:
    """`x` as a tensor, if it has that dtype already. Numbers and composites are left to the op."""
    if type(x) is Tensor and x.dtype is dtype:  # The commonest case is kept as quick as the op.
        return x
    if type(x) in (bool, int, float) or first_composite([x]) is not None:
        return None
    tensor = to_tensor(x)
    return tensor if tensor.dtype is dtypes.as_dtype(dtype) else None


_cast = cast


@functools.wraps(_cast)
def _cast_if_needed(*args: Any, **kwargs: Any) -> Tensor:
    # A tensor that needs no cast is returned itself, with what hangs on it, such as a Keras mask.
    # So the op must never get a program for equal dtypes, which the shortcut would run.
    tensor = _uncast(*args, **kwargs)
    return _cast(*args, **kwargs) if tensor is None else tensor


cast = shortcut(_cast_if_needed, _cast)


@keeping_slices(1)
@op("scalar", "x")
def scalar_mul(scalar: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """Multiplies a tensor, or the rows of an IndexedSlices, by a scalar.

    Args:
        scalar: The factor, which has rank 0 and the dtype of `x`.
        x: A tensor or an IndexedSlices.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `x`, or an IndexedSlices if `x` is one.
    """
    x, scalar = to_tensors(x, scalar)
    if scalar.dims:
        raise ShapeError(f"the factor must be a scalar, but has shape {list(scalar.dims)}")
    return mul(scalar, x)


def add_n(inputs: Iterable[TensorLike], name: str | None = None) -> Tensor:
    """Returns the elementwise sum of a list of tensors.

    16-bit floats are added in float32, and rounded once.

    Args:
        inputs: One or more tensors of one shape and dtype, in any iterable. They do not broadcast.
        name: A name for the op.

    Returns:
        A tensor of that shape and dtype.

    Examples:
        >>> tf.add_n([[1, 2], [10, 20], [100, 200]]).numpy().tolist()
        [111, 222]
    """
    terms: Any = inputs
    if isinstance(inputs, Iterable) and not (has_data(inputs) or is_wrapper(inputs)):
        terms = inputs if isinstance(inputs, str | Mapping | tuple) else list(inputs)
    return _add_n(terms) if name is None else _add_n(terms, name=name)


@op("*inputs")
def _add_n(inputs: TensorLike, name: str | None = None) -> Tensor:
    if not isinstance(inputs, list | tuple):
        inputs = list(to_tensor(inputs))
    if not inputs:
        raise ShapeError("there must be at least one tensor to add")
    terms = to_tensors(*inputs)
    functools.reduce(sizes.merge_dims, [x.dims for x in terms])
    total = functools.reduce(elementwise.add, map(widen, terms))
    return elementwise.cast(total, terms[0].dtype)


add_n = shortcut(add_n, _add_n)


@op("*inputs")
def accumulate_n(
    inputs: Sequence[TensorLike],
    shape: ShapeLike | None = None,
    tensor_dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns `add_n(inputs)`, after checking its shape and dtype.

    Args:
        inputs: One or more tensors of one shape and dtype.
        shape: The shape that they must have, in which any size may be None. By default, any.
        tensor_dtype: The dtype that they must have. By default, any.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of the inputs.
    """
    total = add_n(inputs)
    sizes.merge_dims(total.dims, dims_of(shape))
    return to_tensor(total, None if tensor_dtype is None else dtypes.as_dtype(tensor_dtype))


@op("*coeffs", "x")
def polyval(coeffs: Sequence[TensorLike], x: TensorLike, name: str | None = None) -> Tensor:
    """Evaluates a polynomial at each element of `x`, by Horner's rule.

    Args:
        coeffs: A list of coefficients, from the highest power down to the constant. Each is a
            tensor that broadcasts with `x`. An empty list gives zeros.
        x: A tensor of numbers, with the dtype of the coefficients.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.

    Examples:
        >>> float(tf.math.polyval([2.0, 0.0, 1.0], 3.0))
        19.0
    """
    if not isinstance(coeffs, list | tuple):
        raise ShapeError("the coefficients must be a list")
    x, *terms = to_tensors(x, *coeffs)
    if len(terms) < 2:
        return functools.reduce(elementwise.add, terms, layout.zeros(x.type))
    return functools.reduce(lambda total, term: elementwise.add(mul(total, x), term), terms)
