"""Random ops that continue a stream, which `set_seed` restarts."""

from __future__ import annotations

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, ShapeLike, TensorLike
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.random import samplers
from tapeflow._src.ops.random.streams import next_key


def uniform(
    shape: ShapeLike,
    minval: TensorLike | None = 0,
    maxval: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws evenly from `minval` up to, but short of, `maxval`.

    For floats the limits broadcast to `shape` and gradients flow to them. For integers they must be
    scalars.

    Args:
        shape: The shape of the result.
        minval: The lower limit.
        maxval: The upper limit, which for floats defaults to 1. Integers need one, unless `minval`
            is None too: they then cover their whole dtype.
        dtype: The float or integer dtype of the result.
        seed: Selects a sequence of draws, together with the seed of `tf.random.set_seed`. Each call
            continues that sequence, so calls differ, but every run of the program repeats them.
        name: A name for the operation.

    Returns:
        A tensor of `shape` and `dtype`.

    Examples:
        >>> dice = tf.random.uniform([100], 1, 7, tf.int32)
        >>> bool(tf.reduce_all((1 <= dice) & (dice <= 6)))
        True
    """
    return samplers.uniform(next_key(seed, "uniform"), shape, minval, maxval, dtype, name=name)


def normal(
    shape: ShapeLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from a normal distribution. Gradients flow to `mean` and `stddev`.

    Args:
        shape: The shape of the result.
        mean: The mean, which broadcasts with `shape`. As in TensorFlow, one that is larger gives a
            larger result, whose added axes repeat the same draws.
        stddev: The standard deviation, which broadcasts in the same way.
        dtype: The float dtype of the result.
        seed: Selects a sequence of draws, together with the seed of `tf.random.set_seed`. Each call
            continues that sequence, so calls differ, but every run of the program repeats them.
        name: A name for the operation.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    return samplers.normal(next_key(seed, "normal"), shape, mean, stddev, dtype, name=name)


def truncated_normal(
    shape: ShapeLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from the part of a normal distribution within two `stddev` of its `mean`.

    Args:
        shape: The shape of the result.
        mean: The mean, which broadcasts to `shape`.
        stddev: The standard deviation before truncation, which broadcasts to `shape`. That of the
            draws is about 0.88 times it.
        dtype: The float dtype of the result.
        seed: Selects a sequence of draws, together with the seed of `tf.random.set_seed`. Each call
            continues that sequence, so calls differ, but every run of the program repeats them.
        name: A name for the operation.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    key = next_key(seed, "truncated_normal")
    return samplers.truncated_normal(key, shape, mean, stddev, dtype, name=name)


def categorical(
    logits: TensorLike,
    num_samples: IntLike,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws `num_samples` classes for each row of unnormalized log-probabilities.

    Draws are independent, so a class may come more than once.

    A logit of -inf or NaN is never drawn, and one of +inf is certain. As in TensorFlow, a row that
    allows no class gives the number of classes, which is out of range.

    Args:
        logits: A matrix of shape [batch, classes].
        num_samples: How many classes to draw for each row.
        dtype: The integer dtype of the result, int64 by default.
        seed: Selects a sequence of draws, together with the seed of `tf.random.set_seed`. Each call
            continues that sequence, so calls differ, but every run of the program repeats them.
        name: A name for the operation.

    Returns:
        Indices of classes, of shape [batch, num_samples].

    Examples:
        >>> tf.random.categorical([[float("-inf"), 0.0]], 3).numpy().tolist()
        [[1, 1, 1]]
    """
    key = next_key(seed, "categorical")
    return samplers.categorical(key, logits, num_samples, dtype or dtypes.int64, name=name)


def gamma(
    shape: ShapeLike,
    alpha: TensorLike,
    beta: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws from gamma distributions, whose mean is `alpha / beta`.

    Gradients flow to both parameters. A draw is never below the smallest normal number of `dtype`,
    so its logarithm is finite.

    Args:
        shape: The shape of the draws from each distribution.
        alpha: The positive concentrations.
        beta: The positive rates, which broadcast with `alpha`. The default is 1.
        dtype: The float dtype of the result.
        seed: Selects a sequence of draws, together with the seed of `tf.random.set_seed`. Each call
            continues that sequence, so calls differ, but every run of the program repeats them.
        name: A name for the operation.

    Returns:
        A tensor whose shape is `shape` followed by that of the parameters.

    Examples:
        >>> tf.random.gamma([5], alpha=[1.0, 2.0]).shape
        TensorShape([5, 2])
    """
    return samplers.gamma(next_key(seed, "gamma"), shape, alpha, beta, dtype, True, name=name)


def poisson(
    shape: ShapeLike,
    lam: TensorLike,
    dtype: DTypeLike = dtypes.float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draws counts from Poisson distributions.

    Args:
        shape: The shape of the draws from each distribution.
        lam: The means. One that is negative gives NaN, or for integers InvalidArgumentError.
        dtype: The float or integer dtype of the result.
        seed: Selects a sequence of draws, together with the seed of `tf.random.set_seed`. Each call
            continues that sequence, so calls differ, but every run of the program repeats them.
        name: A name for the operation.

    Returns:
        A tensor whose shape is `shape` followed by that of `lam`.
    """
    return samplers.poisson(next_key(seed, "poisson"), shape, lam, dtype, True, name=name)


def shuffle(value: TensorLike, seed: int | None = None, name: str | None = None) -> Tensor:
    """Returns the rows of `value` in a random order.

    Args:
        value: A tensor, which is shuffled along its first axis. A scalar is returned as it is.
        seed: Selects a sequence of draws, together with the seed of `tf.random.set_seed`. Each call
            continues that sequence, so calls differ, but every run of the program repeats them.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `value`.

    Examples:
        >>> sorted(tf.random.shuffle([1, 2, 3]).numpy().tolist())
        [1, 2, 3]
    """
    return samplers.shuffle(next_key(seed, "shuffle"), value, name=name)
