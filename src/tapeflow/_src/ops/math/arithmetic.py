"""Arithmetic, comparisons and the commonest elementwise functions."""

import builtins
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.shapes import dims_of
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import arithmetic, elementwise, layout, transcendental
from tapeflow._src.primitives.arithmetic import div, mul
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.util.errors import DTypeError, ShapeError

Compute = Callable[..., Tensor]

# Powers that a few products or a root give sooner than the general executable does.
_EASY_EXPONENTS = frozenset([-4, -3, -2, -1, -0.5, 0.5, 2, 3, 4, 5, 6, 7, 8])


def named(function: Compute, name: str, doc: str) -> Compute:
    """Gives a function that a factory made its public name and docstring."""
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


def unary(op_name: str, compute: Compute, doc: str) -> Compute:
    """Makes the op `op_name(x, name=None)`."""

    def function(x: Any, name: str | None = None) -> Tensor:
        return compute(to_tensor(x))

    return op("x")(named(function, op_name, doc))


def binary(op_name: str, compute: Compute, doc: str) -> Compute:
    """Makes the op `op_name(x, y, name=None)`, whose operands share a dtype and broadcast."""

    def function(x: Any, y: Any, name: str | None = None) -> Tensor:
        return compute(*to_tensors(x, y))

    return op("x", "y")(named(function, op_name, doc))


def of_kind(x: Tensor, kinds: str) -> Tensor:
    """Returns `x` if its dtype is of one of the `kinds`, which are DType.kind letters."""
    if x.dtype.kind not in kinds:
        raise DTypeError(f"{x.dtype.name} is not a dtype that this op takes")
    return x


def widen(x: Tensor) -> Tensor:
    """A 16-bit float as float32, and anything else as it is."""
    return elementwise.cast(x, dtypes.float32) if x.dtype.is_floating and x.dtype.size == 2 else x


def in_float32(compute: Compute) -> Compute:
    """Makes a formula of several steps round, or overflow, only once for 16-bit floats."""

    def function(x: Tensor, *rest: Any) -> Tensor:
        result = compute(*[widen(v) if isinstance(v, Tensor) else v for v in (x, *rest)])
        return elementwise.cast(result, x.dtype) if x.dtype.is_floating else result

    return function


def keeping_slices(position: int) -> Callable[[Compute], Compute]:
    """Makes an op work on the rows of an IndexedSlices argument, and return IndexedSlices."""

    def decorate(dense: Compute) -> Compute:
        keyword = list(inspect.signature(dense).parameters)[position]

        @functools.wraps(dense)
        def function(*args: Any, **kwargs: Any) -> Any:
            x = args[position] if position < len(args) else kwargs.get(keyword)
            if not isinstance(x, IndexedSlices):
                return dense(*args, **kwargs)
            call = inspect.signature(dense).bind(*args, **kwargs)
            return IndexedSlices(
                dense(**call.arguments | {keyword: x.values}), x.indices, x.dense_shape
            )

        return function

    return decorate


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
    """Replaces only the NaNs, so that the slope in `factor` is still there where it is zero."""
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


add = binary("add", elementwise.add, "Returns x + y. Strings are joined.")
subtract = binary("subtract", arithmetic.sub, "Returns x - y.")
multiply = binary("multiply", mul, "Returns x * y.")
divide = binary("divide", _true_divide, "Returns x / y. Integers are divided as floats.")
truediv = binary("truediv", _true_divide, "Returns x / y. Integers are divided as floats.")
realdiv = binary("realdiv", div, "Returns x / y for floats and complex numbers.")
floordiv = binary("floordiv", arithmetic.floor_div, "Returns x / y, rounded down.")
floormod = binary("floormod", arithmetic.floor_mod, "Returns the remainder with the sign of y.")
truncatediv = binary("truncatediv", _truncate_divide, "Returns x / y, rounded toward zero.")
truncatemod = binary(
    "truncatemod", arithmetic.remainder, "Returns the remainder with the sign of x."
)
maximum = binary("maximum", arithmetic.maximum, "Returns the larger of x and y, or x at a tie.")
minimum = binary("minimum", arithmetic.minimum, "Returns the smaller of x and y, or x at a tie.")
squared_difference = binary("squared_difference", _squared_difference, "Returns |x - y|**2.")
negative = unary("negative", arithmetic.neg, "Returns -x.")
abs = unary("abs", arithmetic.absolute, "Returns the magnitude of x. The slope at 0 is 0.")
sign = unary("sign", _sign, "Returns x / |x|, or 0 where x is 0.")
reciprocal = unary("reciprocal", _reciprocal, "Returns 1 / x.")
square = unary("square", lambda x: mul(x, x), "Returns x * x.")
floor = unary("floor", arithmetic.floor, "Rounds down.")
ceil = unary("ceil", arithmetic.ceil, "Rounds up.")
rint = unary("rint", arithmetic.round_even, "Rounds floats to the nearest integer, halves to even.")
round = unary("round", _round, "Rounds to the nearest integer, halves to even.")
sqrt = unary("sqrt", transcendental.sqrt, "Returns the square root of x.")
rsqrt = unary("rsqrt", transcendental.rsqrt, "Returns 1 / sqrt(x).")
exp = unary("exp", transcendental.exp, "Returns e to the power x.")
expm1 = unary("expm1", transcendental.expm1, "Returns exp(x) - 1, accurately near 0.")
log = unary("log", transcendental.log, "Returns the natural logarithm of x.")
log1p = unary("log1p", transcendental.log1p, "Returns log(1 + x), accurately near 0.")
sin = unary("sin", transcendental.sin, "Returns the sine of x.")
cos = unary("cos", transcendental.cos, "Returns the cosine of x.")
tanh = unary("tanh", transcendental.tanh, "Returns the hyperbolic tangent of x.")
sigmoid = unary("sigmoid", transcendental.sigmoid, "Returns 1 / (1 + exp(-x)).")

divide_no_nan = binary("divide_no_nan", _divide_no_nan, "Returns x / y, or 0 where y is 0.")
reciprocal_no_nan = unary(
    "reciprocal_no_nan",
    lambda x: _divide_no_nan(layout.full((), 1, x.dtype), x),
    "Returns 1 / x, or 0 where x is 0.",
)
multiply_no_nan = binary(
    "multiply_no_nan",
    lambda x, y: _zero_wins(y, mul(x, of_kind(y, elementwise.INEXACT))),
    "Returns x * y, or 0 where y is 0, even if x is infinite or NaN.",
)
xdivy = binary("xdivy", lambda x, y: _zero_wins(x, div(x, y)), "Returns x / y, or 0 where x is 0.")
xlogy = binary("xlogy", _x_times(transcendental.log), "Returns x * log(y), or 0 where x is 0.")
xlog1py = binary(
    "xlog1py", _x_times(transcendental.log1p), "Returns x * log(1 + y), or 0 where x is 0."
)

equal = binary("equal", arithmetic.equal, "Returns x == y.")
not_equal = binary("not_equal", arithmetic.not_equal, "Returns x != y.")
less = binary("less", arithmetic.less, "Returns x < y.")
less_equal = binary("less_equal", arithmetic.less_equal, "Returns x <= y.")
greater = binary("greater", lambda x, y: arithmetic.less(y, x), "Returns x > y.")
greater_equal = binary("greater_equal", lambda x, y: arithmetic.less_equal(y, x), "Returns x >= y.")


def _easy_power(x: Tensor, exponent: Any) -> Tensor:
    if builtins.abs(exponent) == 0.5:
        return transcendental.sqrt(x) if exponent > 0 else transcendental.rsqrt(x)
    if exponent < 0:
        return _easy_power(div(1, x), -exponent)
    if exponent == 1:
        return x
    half = _easy_power(x, exponent // 2)
    return mul(mul(half, half), x) if exponent % 2 else mul(half, half)


def _fixed_power(x: Any, y: float, name: str | None = None) -> Tensor:
    base, exponent = to_tensors(x, y)
    if base.dtype.is_integer and y < 0:
        return transcendental.power(base, exponent)
    return in_float32(_easy_power)(base, y)


_easy_pow = op("x")(named(_fixed_power, "pow", ""))
_general_pow = binary("pow", transcendental.power, "")


def pow(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Returns x to the power y. The slope in y is 0 where x is not positive."""
    function = _easy_pow if type(y) in (int, float) and y in _EASY_EXPONENTS else _general_pow
    return function(x, y) if name is None else function(x, y, name=name)


@op("x")
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Converts the elements to `dtype`.

    Floats are truncated toward zero to become integers, and complex numbers lose their imaginary
    part to become real.
    """
    return elementwise.cast(to_tensor(x), dtypes.as_dtype(dtype))


@keeping_slices(1)
@op("scalar", "x")
def scalar_mul(scalar: Any, x: Any, name: str | None = None) -> Tensor:
    """Returns scalar * x, where `scalar` must have rank 0."""
    x, scalar = to_tensors(x, scalar)
    if scalar.dims:
        raise ShapeError(f"the factor must be a scalar, but has shape {list(scalar.dims)}")
    return mul(scalar, x)


@op("*inputs")
def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """Returns the sum of a list of tensors that have one shape and dtype."""
    if not isinstance(inputs, list | tuple):
        inputs = list(to_tensor(inputs))
    if not inputs:
        raise ShapeError("there must be at least one tensor to add")
    terms = to_tensors(*inputs)
    functools.reduce(sizes.merge_dims, [x.dims for x in terms])
    total = functools.reduce(elementwise.add, map(widen, terms))
    return elementwise.cast(total, terms[0].dtype)


@op("*inputs")
def accumulate_n(
    inputs: Sequence[Any], shape: Any = None, tensor_dtype: Any = None, name: str | None = None
) -> Tensor:
    """Returns `add_n(inputs)`, and checks its shape and dtype against those that are given."""
    total = add_n(inputs)
    sizes.merge_dims(total.dims, dims_of(shape))
    return to_tensor(total, None if tensor_dtype is None else dtypes.as_dtype(tensor_dtype))


@op("*coeffs", "x")
def polyval(coeffs: Sequence[Any], x: Any, name: str | None = None) -> Tensor:
    """Evaluates a polynomial, whose list of coefficients starts at the highest power.

    >>> float(tf.math.polyval([2.0, 0.0, 1.0], 3.0))
    19.0
    """
    if not isinstance(coeffs, list | tuple):
        raise ShapeError("the coefficients must be a list")
    x, *terms = to_tensors(x, *coeffs)
    if len(terms) < 2:
        return functools.reduce(elementwise.add, terms, layout.zeros(x.type))
    return functools.reduce(lambda total, term: elementwise.add(mul(total, x), term), terms)
