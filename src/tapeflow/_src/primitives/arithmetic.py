"""Arithmetic, comparisons and bit operations."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import (
    ANY,
    BITS,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    Elementwise,
    Singularity,
    add,
    cast,
    select,
)
from tapeflow._src.primitives.markers import bypass, pole
from tapeflow._src.primitives.ties import tie
from tapeflow._src.util.errors import InvalidArgumentError

DIVISION_BY_ZERO = "integer division by zero"


def _comparison(name: str, function: Callable[..., np.ndarray], kinds: str) -> Elementwise:
    return Elementwise(name, function, kinds, result=lambda _: dtypes.bool)


equal: Elementwise = _comparison("equal", np.equal, ANY)
not_equal: Elementwise = _comparison("not_equal", np.not_equal, ANY)
less: Elementwise = _comparison("less", np.less, REALS)
less_equal: Elementwise = _comparison("less_equal", np.less_equal, REALS)


def _shift(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda x, y: function(x, np.clip(y, 0, 8 * x.itemsize - 1).astype(x.dtype))


bitwise_and = Elementwise("bitwise_and", np.bitwise_and, BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, BITS)
invert = Elementwise("invert", np.invert, BITS)
# A count outside the width of the type is clamped to it.
shift_left = Elementwise("shift_left", _shift(np.left_shift), INTEGERS)
shift_right = Elementwise("shift_right", _shift(np.right_shift), INTEGERS)

conjugate: Elementwise = Elementwise(
    "conjugate", np.conj, "c", lambda t, *_: conjugate(t), adjoints=[lambda c, _: conjugate(c)]
)


def conj(x: Tensor) -> Tensor:
    return conjugate(x) if x.dtype.is_complex else x


neg: Elementwise = Elementwise(
    "neg", np.negative, NUMBERS, lambda t, *_: neg(t), adjoints=[lambda c, _: neg(c)]
)


class Subtract(Elementwise[NoParams]):
    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor | None:
        dx, dy = tangents
        if dx is not None and dy is not None:
            return self(dx, dy)  # One op, where the sum of the partials would take two.
        return super().jvp(call, tangents)


sub: Elementwise = Subtract(
    "sub",
    np.subtract,
    NUMBERS,
    lambda t, *_: t,
    lambda t, *_: neg(t),
    adjoints=[lambda c, *_: c, lambda c, *_: neg(c)],
)


def _product(name: str, function: Callable[..., np.ndarray]) -> Elementwise:
    primitive: Elementwise = Elementwise(
        name,
        function,
        NUMBERS,
        lambda t, x, y, _: mul_no_nan(t, y),
        lambda t, x, y, _: mul_no_nan(t, x),
        adjoints=[lambda c, x, y: primitive(c, conj(y)), lambda c, x, y: primitive(c, conj(x))],
    )
    return primitive


mul: Elementwise = _product("mul", np.multiply)
# A product that is 0 where either factor is, even if the other is infinite or NaN. Derivative rules
# multiply with it, so a branch that was not taken adds nothing to a gradient, however singular.
mul_no_nan: Elementwise = _product(
    "mul_no_nan", lambda x, y: np.where((x == 0) | (y == 0), 0, x * y)
)


def past_pole(tangent: Tensor, at: Tensor) -> Tensor:
    """The tangent, marked as about to meet a slope that is infinite where `at` is true."""
    return mul_no_nan(tangent, pole.factor(1, at, tangent.dtype))


class Kink(Elementwise[NoParams]):
    """Takes (slope, x) and gives the slope, which jumps where x is 0: its own slope is infinite."""

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        return inputs[0]


kink = Kink(
    "kink",
    lambda slope, x: slope,
    NUMBERS,
    lambda t, *_: t,
    lambda t, slope, x, _: mul_no_nan(t, pole.factor(0, equal(x, 0), x.dtype)),
    singularity=Singularity(lambda slope, x, _: equal(x, 0)),
)

div: Elementwise = Elementwise(
    "div",
    np.divide,
    INEXACT,
    lambda t, x, y, _: mul_no_nan(t, div(1, y)),
    lambda t, x, y, out: mul_no_nan(past_pole(t, equal(y, 0)), neg(div(out, y))),
    singularity=Singularity(lambda x, y, _: equal(y, 0)),
)


def _checked(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Makes a division raise for an integer divisor of 0, where NumPy only warns."""

    def divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if y.dtype.kind in "iu" and x.size and not y.all():
            raise InvalidArgumentError(DIVISION_BY_ZERO)
        return function(x, y)

    return divide


def _quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if object in (x.dtype, y.dtype):  # Sizes that are no numbers yet.
        return np.where((x < 0) == (y < 0), 1, -1) * (abs(x) // abs(y))
    return (x - np.fmod(x, y)) // y


def _remainder(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if object in (x.dtype, y.dtype):
        return np.where(x < 0, -1, 1) * (abs(x) % abs(y))
    return np.fmod(x, y)


floor = Elementwise("floor", np.floor, FLOATS)
ceil = Elementwise("ceil", np.ceil, FLOATS)
round_even = Elementwise("round_even", np.rint, FLOATS)
trunc = Elementwise("trunc", np.trunc, FLOATS)
# The quotient and remainder of a division that rounds toward zero.
quotient = Elementwise("quotient", _checked(_quotient), INTEGERS)
remainder = Elementwise(
    "remainder",
    _checked(_remainder),
    REALS,
    lambda t, *_: t,
    # x / y may round up to a whole number that the quotient falls short of.
    lambda t, x, y, out: mul_no_nan(t, round_even(div(sub(out, x), y))),
    libm="fmod",
)


def _extremum(
    name: str, function: Callable[..., np.ndarray], wins: Callable[[Tensor, Tensor], Tensor]
) -> Elementwise:
    """At a tie, the first operand takes the whole gradient."""
    return Elementwise(
        name,
        function,
        REALS,
        lambda t, x, y, _: select(wins(x, y), t, 0),
        lambda t, x, y, _: select(wins(x, y), 0, t),
    )


maximum: Elementwise = _extremum("maximum", np.maximum, lambda x, y: less_equal(y, x))
minimum: Elementwise = _extremum("minimum", np.minimum, less_equal)
# Unlike maximum(x, 0), its slope at 0 is 0, and its derivative needs only its result.
relu = Elementwise(
    "relu",
    lambda x: np.maximum(x, 0),
    REALS,
    lambda t, x, out: tie(select(less(0, out), t, 0), out),
)


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1 for real numbers, and NaN for NaN."""
    step = sub(cast(less(0, x), x.dtype), cast(less(x, 0), x.dtype))
    return select(equal(x, x), step, x) if x.dtype.is_floating else step


def _absolute_partial(tangent: Tensor, x: Tensor, out: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return tie(mul_no_nan(tangent, kink(sign(x), x)), x)
    length = cast(bypass(equal(out, 0), 1, out), x.dtype)
    return cast(mul_no_nan(tangent, conj(kink(div(x, length), x))), out.dtype)


absolute: Elementwise = Elementwise(
    "abs",
    np.abs,
    NUMBERS,
    _absolute_partial,
    result=lambda d: d.real_dtype,
    singularity=Singularity(lambda x, out: equal(out, 0), order=2),
)


def is_nan(x: Tensor) -> Tensor:
    return not_equal(x, x)


def is_finite(x: Tensor) -> Tensor:
    return less(absolute(x), math.inf)


def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    """x / y, or 0 where y is 0."""
    zero = equal(y, 0)
    return bypass(zero, 0, div(x, bypass(zero, 1, y)))


def floor_mod(x: Tensor, y: Tensor) -> Tensor:
    rest = remainder(x, y)
    return select(_rounded_up(rest, y), add(rest, y), rest)


def floor_div(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_integer:
        return floor(div(x, y))
    return sub(quotient(x, y), cast(_rounded_up(remainder(x, y), y), x.dtype))


def _rounded_up(rest: Tensor, divisor: Tensor) -> Tensor:
    """Where rounding a quotient toward zero, which left the remainder `rest`, moved it up."""
    return less(select(less(divisor, 0), neg(rest), rest), 0)
