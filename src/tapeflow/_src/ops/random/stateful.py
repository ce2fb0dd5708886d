"""Random ops that continue a stream, which `set_seed` restarts."""

from typing import Any

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.random import samplers
from tapeflow._src.ops.random.streams import next_key


def uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws evenly from `minval` up to, but short of, `maxval`, which for floats defaults to 1."""
    return samplers.uniform(next_key(seed, "uniform"), shape, minval, maxval, dtype, name=name)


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


def categorical(
    logits: Any, num_samples: Any, dtype: Any = None, seed: int | None = None, name: Any = None
) -> Tensor:
    """Draws `num_samples` classes for each row of unnormalized log-probabilities.

    A class whose logit is not finite is never drawn. The result is int64 by default.

    >>> tf.random.categorical([[float("-inf"), 0.0]], 3).numpy().tolist()
    [[1, 1, 1]]
    """
    key = next_key(seed, "categorical")
    return samplers.categorical(key, logits, num_samples, dtype or dtypes.int64, name=name)


def gamma(
    shape: Any,
    alpha: Any,
    beta: Any = None,
    dtype: Any = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from gamma distributions of concentration `alpha` and rate `beta`, 1 by default.

    The shape of the result is `shape` followed by that of the parameters, to which gradients flow.
    """
    return samplers.gamma(next_key(seed, "gamma"), shape, alpha, beta, dtype, True, name=name)


def poisson(
    shape: Any, lam: Any, dtype: Any = dtypes.float32, seed: int | None = None, name: Any = None
) -> Tensor:
    """Draws counts of mean `lam`. The shape of the result is `shape` followed by that of `lam`."""
    return samplers.poisson(next_key(seed, "poisson"), shape, lam, dtype, True, name=name)


def shuffle(value: Any, seed: int | None = None, name: str | None = None) -> Tensor:
    """Returns the rows of `value` in a random order."""
    return samplers.shuffle(next_key(seed, "shuffle"), value, name=name)
