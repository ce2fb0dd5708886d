"""Elementwise functions that models seldom use."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.ir.graph import NoParams
from tapeflow._src.ir.primitive import Arrays
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    div,
    divide_no_nan,
    equal,
    kink,
    mul,
    mul_no_nan,
    neg,
    past_pole,
    sign,
    sub,
)
from tapeflow._src.primitives.elementwise import FLOATS, Elementwise, Singularity, add
from tapeflow._src.primitives.transcendental import exp, from_scipy, gaussian, rsqrt, smooth


def _libm(
    name: str,
    function: Callable[..., np.ndarray],
    slope: Callable[..., Tensor],
    poles: Callable[..., Tensor] | None = None,
) -> Elementwise:
    return smooth(name, function, slope, libm=name, poles=poles)


def _at_either_one(x: Tensor, y: Tensor) -> Tensor:
    return equal(_one_minus_square(x), 0)


def _at_infinity(x: Tensor, y: Tensor) -> Tensor:
    return equal(absolute(y), math.inf)


def _at_origin(x: Tensor, y: Tensor, *_: Tensor) -> Tensor:
    return bitwise_and(equal(x, 0), equal(y, 0))


def _one_minus_square(x: Tensor) -> Tensor:
    return mul(sub(1, x), add(1, x))


def _asinh_slope(x: Tensor, y: Tensor) -> Tensor:
    return rsqrt(add(mul(x, x), 1)) if x.dtype.is_complex else div(1, hypot(x, 1))


def _over_squared_radius(side: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """side / (x**2 + y**2) without overflow, and 0 at the origin."""
    radius = hypot(x, y)
    return divide_no_nan(divide_no_nan(side, radius), radius)


tan = _libm("tan", np.tan, lambda x, y: add(mul(y, y), 1))
sinh: Elementwise = _libm("sinh", np.sinh, lambda x, y: cosh(x))
cosh: Elementwise = _libm("cosh", np.cosh, lambda x, y: sinh(x))
asin = _libm("asin", np.arcsin, lambda x, y: rsqrt(_one_minus_square(x)), _at_either_one)
acos = _libm("acos", np.arccos, lambda x, y: neg(rsqrt(_one_minus_square(x))), _at_either_one)
atan = _libm("atan", np.arctan, lambda x, y: div(1, add(mul(x, x), 1)))
asinh = _libm("asinh", np.arcsinh, _asinh_slope)
acosh = _libm(
    "acosh", np.arccosh, lambda x, y: mul(rsqrt(sub(x, 1)), rsqrt(add(x, 1))), _at_either_one
)
atanh = _libm("atanh", np.arctanh, lambda x, y: div(1, _one_minus_square(x)), _at_either_one)
hypot: Elementwise = Elementwise(
    "hypot",
    np.hypot,
    FLOATS,
    lambda t, x, y, out: mul_no_nan(t, kink(divide_no_nan(x, out), out)),
    lambda t, x, y, out: mul_no_nan(t, kink(divide_no_nan(y, out), out)),
    libm="hypot",
    singularity=Singularity(_at_origin, order=2),
)
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    FLOATS,
    lambda t, y, x, _: mul_no_nan(past_pole(t, _at_origin(x, y)), _over_squared_radius(x, y, x)),
    lambda t, y, x, _: mul_no_nan(
        past_pole(t, _at_origin(x, y)), _over_squared_radius(neg(y), y, x)
    ),
    libm="atan2",
    singularity=Singularity(_at_origin),
)


class NextAfter(Elementwise[NoParams]):
    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        x, y = arrays
        return np.nextafter(x, y)  # A step of the dtype itself, not of float32.


nextafter = NextAfter("nextafter", np.nextafter, FLOATS, lambda t, *_: t, None)


def _quantile(name: str, slope: Callable[..., Tensor]) -> Elementwise:
    """The inverse of a distribution function, which is infinite at the ends of its domain."""
    return smooth(name, from_scipy(name), slope, FLOATS, poles=_at_infinity)


erfc = smooth("erfc", from_scipy("erfc"), lambda x, y: neg(gaussian(x)), FLOATS, "erfc")
erfinv = _quantile("erfinv", lambda x, y: div(1, gaussian(y)))
erfcinv = _quantile("erfcinv", lambda x, y: div(-1, gaussian(y)))
ndtri = _quantile("ndtri", lambda x, y: mul(exp(mul(mul(y, y), 0.5)), math.sqrt(2 * math.pi)))


@functools.cache
def bessel(order: int, scaled: bool) -> Elementwise:
    """The modified Bessel function of the first kind, times exp(-|x|) if `scaled`."""
    suffix = "e" if scaled else ""

    def slope(x: Tensor, y: Tensor) -> Tensor:
        # The mean of the neighbouring orders, which unlike the usual formula is right at 0.
        below, above = (bessel(abs(order + step), scaled)(x) for step in (-1, 1))
        mean = mul(add(below, above), 0.5)
        return sub(mean, mul(sign(x), y)) if scaled else mean

    general = functools.partial(from_scipy(f"iv{suffix}"), order)
    function = from_scipy(f"i{order}{suffix}") if order < 2 else general
    return smooth(f"bessel_i{order}{suffix}", function, slope, FLOATS)
