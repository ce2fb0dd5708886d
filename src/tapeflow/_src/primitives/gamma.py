"""The gamma function and its relatives."""

import functools
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from tapeflow._src.ir.sizes import broadcast_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import bitwise_or, div, equal, mul, mul_no_nan, neg, sub
from tapeflow._src.primitives.elementwise import FLOATS, Elementwise, add, select
from tapeflow._src.primitives.transcendental import exp, from_scipy, log, log1p, power, smooth

_lower, _upper = from_scipy("gammainc"), from_scipy("gammaincc")


def _polygamma(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    exact = from_scipy("polygamma")(n.astype(np.float64), x.astype(np.float64))
    return np.where((n >= 0) & (n == np.floor(n)), exact, np.nan)


lgamma = smooth("lgamma", from_scipy("gammaln"), lambda x, y: digamma(x), FLOATS, libm="lgamma")
digamma: Elementwise = smooth("digamma", from_scipy("psi"), lambda x, y: polygamma(1, x), FLOATS)
polygamma: Elementwise = Elementwise(
    "polygamma", _polygamma, FLOATS, None, lambda t, n, x, _: mul_no_nan(t, polygamma(add(n, 1), x))
)
zeta: Elementwise = Elementwise(
    "zeta",
    from_scipy("zeta"),
    FLOATS,
    None,
    lambda t, x, q, _: mul_no_nan(t, mul(neg(x), zeta(add(x, 1), q))),
)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    """Logarithms keep it from overflowing, but at 0 only the power has the right derivatives."""
    rest = neg(add(x, lgamma(a)))
    inside = exp(add(mul(sub(a, 1), log(x)), rest))
    return select(equal(x, 0), mul(power(x, sub(a, 1)), exp(rest)), inside)


def _beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    scale = sub(lgamma(add(a, b)), add(lgamma(a), lgamma(b)))
    inside = exp(add(add(mul(sub(a, 1), log(x)), mul(sub(b, 1), log1p(neg(x)))), scale))
    edge = mul_no_nan(mul(power(x, sub(a, 1)), power(sub(1, x), sub(b, 1))), exp(scale))
    return select(bitwise_or(equal(x, 0), equal(x, 1)), edge, inside)


def _igamma_differences(order: int, a: np.ndarray, x: np.ndarray) -> np.ndarray:
    """A derivative of igamma in `a`, which has no closed form, to about ten digits.

    It takes central differences of the logarithm of the smaller tail, which is close to linear.
    """
    dims = broadcast_dims(a.shape, x.shape)
    a, x = (np.broadcast_to(y.astype(np.float64), dims) for y in (a, x))
    step = 0.01 * np.minimum(a, np.sqrt(a))
    points = a + np.multiply.outer(np.arange(-3, 4), step)
    upper = _lower(a, x) > 0.5
    tails = np.where(upper, _upper(points, x), _lower(points, x))
    logs = np.log(tails / tails[3])
    factor = np.tensordot([-1, 9, -45, 0, 45, -9, 1], logs, 1) / (60 * step)
    if order == 2:
        curve = np.tensordot([2, -27, 270, -490, 270, -27, 2], logs, 1) / (180 * step**2)
        factor = factor**2 + curve
    return np.where((tails == 0).any(0), 0, np.where(upper, -1, 1) * tails[3] * factor)


def _no_derivative(*_: Tensor) -> NoReturn:
    raise LookupError("igamma has only two derivatives in its first argument")


_igamma_by_a_twice = Elementwise(
    "igamma_by_a_twice",
    functools.partial(_igamma_differences, 2),
    FLOATS,
    _no_derivative,
    _no_derivative,
)
_igamma_by_a = Elementwise(
    "igamma_by_a",
    functools.partial(_igamma_differences, 1),
    FLOATS,
    lambda t, a, x, _: mul_no_nan(t, _igamma_by_a_twice(a, x)),
    lambda t, a, x, _: mul_no_nan(t, mul_no_nan(_gamma_density(a, x), sub(log(x), digamma(a)))),
)


def _incomplete(name: str, function: Callable[..., np.ndarray], sign: int) -> Elementwise:
    return Elementwise(
        name,
        lambda a, x: np.where(a > 0, function(a, x), np.nan),
        FLOATS,
        lambda t, a, x, _: mul_no_nan(t, mul(_igamma_by_a(a, x), sign)),
        lambda t, a, x, _: mul_no_nan(t, mul(_gamma_density(a, x), sign)),
    )


igamma, igammac = _incomplete("igamma", _lower, 1), _incomplete("igammac", _upper, -1)
# The x for which igamma(a, x) = p. Its derivatives follow from that equation.
igamma_inverse = Elementwise(
    "igamma_inverse",
    from_scipy("gammaincinv"),
    FLOATS,
    lambda t, a, p, x: mul_no_nan(t, mul_no_nan(_igamma_by_a(a, x), div(-1, _gamma_density(a, x)))),
    lambda t, a, p, x: mul_no_nan(t, div(1, _gamma_density(a, x))),
)
betainc = Elementwise(
    "betainc",
    from_scipy("betainc"),
    FLOATS,
    None,
    None,
    lambda t, a, b, x, _: mul_no_nan(t, _beta_density(a, b, x)),
)
