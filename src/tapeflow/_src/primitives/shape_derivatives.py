"""Derivatives of special functions in their parameters, which have no closed form."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.primitives.transcendental import from_scipy

Tail = Callable[..., np.ndarray]  # From the parameters and then x, to a probability.

# Central differences over seven points, for the derivatives of order 1 and 2.
_STENCILS = {
    1: np.array([-1, 9, -45, 0, 45, -9, 1]) / 60,
    2: np.array([2, -27, 270, -490, 270, -27, 2]) / 180,
}
# Euler-Maclaurin summation is exact to rounding with this many terms of each kind.
_DIRECT_TERMS, _CORRECTIONS = 20, 8


def tail_derivative(
    lower: Tail, upper: Tail, by: Sequence[int], *operands: np.ndarray
) -> np.ndarray:
    """The derivative of a distribution function in the one or two parameters that `by` lists.

    It takes central differences of the logarithm of the smaller tail, which is close to linear.
    That gives about ten digits of a first derivative.
    """
    point = np.broadcast_arrays(*(x.astype(np.float64) for x in operands))
    in_upper = lower(*point) > 0.5
    steps = {i: 0.01 * np.minimum(point[i], np.sqrt(point[i])) for i in by}

    def tail(offsets: dict[int, int]) -> np.ndarray:
        moved = [x + offsets[i] * steps[i] if i in offsets else x for i, x in enumerate(point)]
        return np.where(in_upper, upper(*moved), lower(*moved))

    middle = tail({})

    def of_logarithm(orders: dict[int, int], offsets: dict[int, int]) -> np.ndarray:
        if not orders:
            return np.log(tail(offsets) / middle)
        (i, order), *rest = orders.items()
        weights = enumerate(_STENCILS[order], -3)
        terms = [w * of_logarithm(dict(rest), offsets | {i: k}) for k, w in weights if w]
        return np.sum(terms, 0) / steps[i] ** order

    factor = functools.reduce(np.multiply, [of_logarithm({i: 1}, {}) for i in by])
    if len(by) == 2:
        factor = factor + of_logarithm({i: by.count(i) for i in by}, {})
    # Where the tail underflows at or beside the point, its slope does too.
    underflows = ~np.isfinite(factor) & (middle < 1e-200)
    return np.where(underflows, 0, np.where(in_upper, -1, 1) * middle * factor)


def zeta_derivative(order: int, x: np.ndarray, q: np.ndarray) -> np.ndarray:
    """The derivative of zeta(x, q) in x, by differentiating each term of Euler-Maclaurin's sum."""
    x, q = np.broadcast_arrays(x.astype(np.float64), q.astype(np.float64))
    total = sum((-np.log(q + n)) ** order * (q + n) ** -x for n in range(_DIRECT_TERMS))
    # The rest is end**-x times a factor, of which `factor` holds the derivatives.
    end = q + _DIRECT_TERMS
    factor = [end * (-1) ** k * math.factorial(k) / (x - 1) ** (k + 1) for k in range(order + 1)]
    factor[0] += 0.5
    rising = [np.ones_like(x)] + [np.zeros_like(x)] * order  # x (x + 1) ... over a power of end.
    bernoulli = from_scipy("bernoulli")(2 * _CORRECTIONS)
    for n in range(2 * _CORRECTIONS - 1):
        rising = [((x + n) * d + k * rising[k - 1]) / end for k, d in enumerate(rising)]
        weight = bernoulli[n + 2] / math.factorial(n + 2)
        factor = [f + weight * d for f, d in zip(factor, rising, strict=True)]
    terms = (math.comb(order, k) * f * (-np.log(end)) ** (order - k) for k, f in enumerate(factor))
    return np.where(x > 1, total + end**-x * sum(terms), np.nan)
