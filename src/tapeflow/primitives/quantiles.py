"""The quantiles of discrete distributions, which turn uniform draws into counts."""

import importlib
from typing import Any

from tapeflow.primitives.elementwise import FLOATS, Elementwise


def _quantile(distribution: str) -> Elementwise:
    """Takes a probability, and then the parameters of a distribution in scipy.stats."""

    def function(*arrays: Any) -> Any:
        return getattr(importlib.import_module("scipy.stats"), distribution).ppf(*arrays)

    return Elementwise(f"{distribution}_quantile", function, FLOATS)


poisson_quantile, binomial_quantile = _quantile("poisson"), _quantile("binom")
