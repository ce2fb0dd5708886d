"""The quantiles of discrete distributions, which turn uniform draws into counts."""

import importlib

import numpy as np

from tapeflow._src.primitives.elementwise import FLOATS, Elementwise
from tapeflow._src.primitives.transcendental import from_scipy

# Far more than the estimate is ever off by. A count above 2**53 cannot be stepped at all.
_MOST_STEPS = 64


def _poisson(p: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Steps from the Cornish-Fisher estimate, which is much quicker than SciPy's search."""
    shape, cdf = np.shape(p + rate), from_scipy("pdtr")
    p, rate = (np.broadcast_to(x, shape).ravel() for x in (p, rate))
    z = from_scipy("ndtri")(p)
    counts = np.maximum(np.rint(rate + np.sqrt(rate) * z + (z * z - 1) / 6), 0)
    for step in (1, -1):
        moving = np.arange(counts.size)
        for _ in range(_MOST_STEPS):
            below = cdf(counts[moving] + min(step, 0), rate[moving])
            moving = moving[below < p[moving] if step > 0 else below >= p[moving]]
            if not moving.size:
                break
            counts[moving] += step
    return counts.reshape(shape)


def _binomial(p: np.ndarray, trials: np.ndarray, chance: np.ndarray) -> np.ndarray:
    return importlib.import_module("scipy.stats").binom.ppf(p, trials, chance)


poisson_quantile = Elementwise("poisson_quantile", _poisson, FLOATS)
binomial_quantile = Elementwise("binomial_quantile", _binomial, FLOATS)
