"""The gamma function and its relatives."""

import functools
import math
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_or,
    div,
    equal,
    mul,
    mul_no_nan,
    neg,
    past_pole,
    sub,
)
from tapeflow._src.primitives.elementwise import FLOATS, Elementwise, Rule, Singularity, add, select
from tapeflow._src.primitives.shape_derivatives import tail_derivative, zeta_derivative
from tapeflow._src.primitives.transcendental import exp, from_scipy, log, log1p, power, smooth

_lower, _upper = from_scipy("gammainc"), from_scipy("gammaincc")


def _polygamma(n: np.ndarray, x: np.ndarray) -> np.ndarray:
    exact = from_scipy("polygamma")(n.astype(np.float64), x.astype(np.float64))
    return np.where((n >= 0) & (n == np.floor(n)), exact, np.nan)


lgamma = smooth("lgamma", from_scipy("gammaln"), lambda x, y: digamma(x), FLOATS, libm="lgamma")
digamma: Elementwise = smooth("digamma", from_scipy("psi"), lambda x, y: polygamma(1, x), FLOATS)
# Its order is a whole number, and so has no derivative.
polygamma: Elementwise = Elementwise(
    "polygamma", _polygamma, FLOATS, None, lambda t, n, x, _: mul_no_nan(t, polygamma(add(n, 1), x))
)
# For a back end to use where the order is a constant. It chooses them after derivatives are taken.
POLYGAMMAS: dict[int, Elementwise] = {
    n: Elementwise(f"polygamma_{n}", functools.partial(_polygamma, np.array(n)), FLOATS)
    for n in (1, 2, 3)
}


@functools.cache
def _zeta(order: int) -> Elementwise:
    """The Hurwitz zeta function, differentiated `order` times in x."""

    def by_q(tangent: Tensor, x: Tensor, q: Tensor, _: Tensor) -> Tensor:
        slope = mul(x, _zeta(order)(add(x, 1), q))
        if order:
            slope = add(slope, mul(_zeta(order - 1)(add(x, 1), q), order))
        return mul_no_nan(tangent, neg(slope))

    return Elementwise(
        f"zeta_by_x_{order}" if order else "zeta",
        functools.partial(zeta_derivative, order) if order else from_scipy("zeta"),
        FLOATS,
        lambda t, x, q, _: mul_no_nan(t, _zeta(order + 1)(x, q)),
        by_q,
    )


zeta = _zeta(0)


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


def _no_derivative(*_: Tensor) -> NoReturn:
    raise LookupError("igamma and betainc have only two derivatives in their shape parameters")


def _times_density(tangent: Tensor, density: Tensor) -> Tensor:
    return mul_no_nan(past_pole(tangent, equal(absolute(density), math.inf)), density)


_igamma_by_a_twice = Elementwise(
    "igamma_by_a_twice",
    functools.partial(tail_derivative, _lower, _upper, (0, 0)),
    FLOATS,
    _no_derivative,
    _no_derivative,
)
_igamma_by_a = Elementwise(
    "igamma_by_a",
    functools.partial(tail_derivative, _lower, _upper, (0,)),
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
        lambda t, a, x, _: _times_density(t, mul(_gamma_density(a, x), sign)),
        singularity=Singularity(lambda a, x, _: equal(x, 0)),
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


@functools.cache
def _betainc_by(*by: int) -> Elementwise:
    """The derivative of betainc in the shape parameters listed, where 0 is `a` and 1 is `b`."""
    name = "betainc_by_" + "_".join("ab"[i] for i in by)
    function = functools.partial(tail_derivative, from_scipy("betainc"), from_scipy("betaincc"), by)
    if len(by) == 2:
        return Elementwise(name, function, FLOATS, _no_derivative, _no_derivative, _no_derivative)

    def by_x(tangent: Tensor, a: Tensor, b: Tensor, x: Tensor, _: Tensor) -> Tensor:
        own = sub(log1p(neg(x)), digamma(b)) if by == (1,) else sub(log(x), digamma(a))
        return mul_no_nan(tangent, mul_no_nan(_beta_density(a, b, x), add(own, digamma(add(a, b)))))

    return Elementwise(name, function, FLOATS, _shape_partial(0, *by), _shape_partial(*by, 1), by_x)


def _shape_partial(*by: int) -> Rule:
    return lambda t, a, b, x, _: mul_no_nan(t, _betainc_by(*by)(a, b, x))


betainc = Elementwise(
    "betainc",
    from_scipy("betainc"),
    FLOATS,
    _shape_partial(0),
    _shape_partial(1),
    lambda t, a, b, x, _: _times_density(t, _beta_density(a, b, x)),
    singularity=Singularity(lambda a, b, x, _: bitwise_or(equal(x, 0), equal(x, 1))),
)
