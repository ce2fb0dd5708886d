"""Random ops that continue a stream, which `set_seed` restarts."""

from typing import Any

from tapeflow.core import dtypes
from tapeflow.core.tensor import Tensor
from tapeflow.ops import samplers
from tapeflow.ops.streams import next_key, set_seed

__all__ = ["next_key", "normal", "set_seed", "truncated_normal", "uniform"]


def uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws evenly from `minval` up to, but short of, `maxval`, which for floats defaults to 1."""
    return samplers.uniform(next_key(seed, "uniform"), shape, minval, maxval, dtype, name)


def normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from a normal distribution. Gradients flow to `mean` and `stddev`."""
    return samplers.normal(next_key(seed, "normal"), shape, mean, stddev, dtype, name=name)


def truncated_normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from the part of a normal distribution within two `stddev` of its `mean`."""
    key = next_key(seed, "truncated_normal")
    return samplers.truncated_normal(key, shape, mean, stddev, dtype, name=name)
