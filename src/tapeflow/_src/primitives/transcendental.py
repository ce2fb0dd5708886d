"""Roots, powers, exponentials and the trigonometric functions that models use most."""

import importlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import NoParams
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    div,
    equal,
    floor,
    less,
    maximum,
    mul,
    mul_no_nan,
    neg,
    not_equal,
    past_pole,
    sub,
)
from tapeflow._src.primitives.elementwise import (
    FLOATS,
    INEXACT,
    NUMBERS,
    Elementwise,
    Singularity,
    add,
    cast,
    select,
)
from tapeflow._src.primitives.markers import exact
from tapeflow._src.util.errors import InvalidArgumentError

NEGATIVE_POWER = "integers cannot be raised to negative powers"


def smooth(
    name: str,
    function: Callable[..., np.ndarray],
    slope: Callable[[Tensor, Tensor], Tensor],
    kinds: str = INEXACT,
    libm: str | None = None,
    poles: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Elementwise:
    """A function y of one operand x. Its derivative is slope(x, y), infinite at poles(x, y)."""

    def partial(tangent: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return mul_no_nan(past_pole(tangent, poles(x, y)) if poles else tangent, slope(x, y))

    singularity = Singularity(poles) if poles else None
    return Elementwise(name, function, kinds, partial, libm=libm, singularity=singularity)


def _at_zero(x: Tensor, y: Tensor) -> Tensor:
    return equal(x, 0)


def from_scipy(name: str) -> Callable[..., np.ndarray]:
    """A function of scipy.special, which is slow to import."""
    return lambda *arrays: getattr(importlib.import_module("scipy.special"), name)(*arrays)


def gaussian(x: Tensor) -> Tensor:
    """The slope of erf."""
    return mul(exp(neg(mul(x, x))), 2 / math.sqrt(math.pi))


class Formula(Elementwise[NoParams]):
    """A function that back ends compute by a formula, whose own derivative would be a poor one."""

    def __init__(
        self,
        name: str,
        function: Callable[..., np.ndarray],
        formula: Callable[[Tensor], Tensor],
        slope: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__(name, function, FLOATS, lambda t, x, y: mul_no_nan(t, slope(x, y)))
        self.formula = formula

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        (x,) = inputs
        return self.formula(x)


def _sech_squared(x: Tensor) -> Tensor:
    small = exp(mul(absolute(x), -2))
    return div(mul(small, 4), mul(add(small, 1), add(small, 1)))


def _softsign_slope(x: Tensor, y: Tensor) -> Tensor:
    root = div(1, add(absolute(x), 1))
    return mul(root, root)


def _tanh_slope(x: Tensor, y: Tensor) -> Tensor:
    # 1 - y**2 loses its digits in the tails, but needs no second exponential. Only float64,
    # which is chosen for accuracy rather than speed, pays for one.
    return sech_squared(x) if x.dtype is dtypes.float64 else sub(1, mul(y, y))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    negative = x.real < 0
    small = np.exp(np.where(negative, x, -x))
    return np.where(negative, small, 1) / (1 + small)


sqrt = smooth("sqrt", np.sqrt, lambda x, y: div(0.5, y), poles=lambda x, y: equal(y, 0))
rsqrt = smooth(
    "rsqrt", lambda x: 1 / np.sqrt(x), lambda x, y: mul(mul(y, -0.5), mul(y, y)), poles=_at_zero
)
exp = smooth("exp", np.exp, lambda x, y: y)
expm1 = smooth("expm1", np.expm1, lambda x, y: exp(x), libm="expm1")
log = smooth("log", np.log, lambda x, y: div(1, x), poles=_at_zero)
log1p = smooth(
    "log1p", np.log1p, lambda x, y: div(1, add(x, 1)), libm="log1p", poles=lambda x, y: equal(x, -1)
)
tanh = smooth("tanh", np.tanh, _tanh_slope)
# The slope of tanh, with digits left in the tails, where 1 - tanh(x)**2 has none.
sech_squared = Formula(
    "sech_squared", lambda x: np.cosh(x) ** -2, _sech_squared, lambda x, y: mul(y, mul(tanh(x), -2))
)
erf = smooth("erf", from_scipy("erf"), lambda x, y: gaussian(x), FLOATS, libm="erf")
sin: Elementwise = smooth("sin", np.sin, lambda x, y: cos(x), libm="sin")
cos: Elementwise = smooth("cos", np.cos, lambda x, y: neg(sin(x)), libm="cos")
# y * (1 - y) would lose every digit in the upper tail.
sigmoid: Elementwise = smooth("sigmoid", _sigmoid, lambda x, y: mul(y, sigmoid(neg(x))))
softplus = Formula(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    lambda x: add(maximum(x, 0), log1p(exp(neg(absolute(x))))),
    lambda x, y: sigmoid(x),
)
softsign = Formula(
    "softsign",
    lambda x: x / (np.abs(x) + 1),
    lambda x: div(x, add(absolute(x), 1)),
    _softsign_slope,
)


def _power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "i" and (y < 0).any():
        raise InvalidArgumentError(NEGATIVE_POWER)
    return np.power(x, y)


def _power_by_base(tangent: Tensor, x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    steep = bitwise_and(not_equal(y, 0), less(cast(y, y.dtype.real_dtype), 1))
    # `mul_no_nan` makes the slope of x**0 zero at x = 0.
    slope = mul_no_nan(exact(y), power(x, sub(y, 1)))
    return mul_no_nan(past_pole(tangent, bitwise_and(equal(x, 0), steep)), slope)


def _power_is_singular(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    """Only a whole power is smooth at 0."""
    exponent = cast(y, y.dtype.real_dtype)
    return bitwise_and(equal(x, 0), not_equal(exponent, absolute(floor(exponent))))


def _power_by_exponent(tangent: Tensor, x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    defined = equal(equal(x, 0), False) if x.dtype.is_complex else less(0, x)
    return mul_no_nan(tangent, mul_no_nan(out, log(select(defined, x, 1))))


power: Elementwise = Elementwise(
    "power",
    _power,
    NUMBERS,
    _power_by_base,
    _power_by_exponent,
    libm="pow",
    singularity=Singularity(_power_is_singular),
)
