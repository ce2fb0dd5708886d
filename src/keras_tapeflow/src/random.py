"""Random draws. Each is a stateless draw, from the pair of integers that Keras's seed gives."""

from collections.abc import Sequence
from typing import TypeAlias

from keras.src.random.seed_generator import SeedGenerator as SeedGenerator
from keras.src.random.seed_generator import draw_seed
from keras.src.random.seed_generator import make_default_seed as make_default_seed

import tapeflow as tf
from keras_tapeflow.src import tensors
from keras_tapeflow.src.aliases import DTypeLike, ShapeLike, TensorLike
from keras_tapeflow.src.tensors import convert_to_tensor, to_dtype

Seed: TypeAlias = SeedGenerator | int | None


def seed_dtype() -> str:
    return "int64"  # As on TensorFlow. A generator's unordered step would overflow 32 bits.


def _parameters(dtype: DTypeLike | None, *values: TensorLike) -> list[tf.Tensor]:
    return [tensors.cast(value, dtype) for value in values]


def normal(
    shape: ShapeLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    seed: Seed = None,
) -> tf.Tensor:
    mean, stddev = _parameters(dtype, mean, stddev)
    return tf.random.stateless_normal(shape, draw_seed(seed), mean, stddev, mean.dtype)


def truncated_normal(
    shape: ShapeLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    seed: Seed = None,
) -> tf.Tensor:
    mean, stddev = _parameters(dtype, mean, stddev)
    return tf.random.stateless_truncated_normal(shape, draw_seed(seed), mean, stddev, mean.dtype)


def uniform(
    shape: ShapeLike,
    minval: TensorLike = 0.0,
    maxval: TensorLike = 1.0,
    dtype: DTypeLike | None = None,
    seed: Seed = None,
) -> tf.Tensor:
    low, high = _parameters(dtype, minval, maxval)
    return tf.random.stateless_uniform(shape, draw_seed(seed), low, high, low.dtype)


def randint(
    shape: ShapeLike,
    minval: TensorLike,
    maxval: TensorLike,
    dtype: DTypeLike = "int32",
    seed: Seed = None,
) -> tf.Tensor:
    # The end of the range may be one more than the dtype holds.
    return tensors.cast(uniform(shape, minval, maxval, "int64", seed), dtype)


def categorical(
    logits: TensorLike, num_samples: int, dtype: DTypeLike = "int64", seed: Seed = None
) -> tf.Tensor:
    draws = tf.random.stateless_categorical(convert_to_tensor(logits), num_samples, draw_seed(seed))
    return tensors.cast(draws, dtype)


def dropout(
    inputs: TensorLike,
    rate: float | tf.Tensor,
    noise_shape: Sequence[int | None] | None = None,
    seed: Seed = None,
) -> tf.Tensor:
    x = convert_to_tensor(inputs)
    if not tensors.is_tensor(rate) and rate in (0, 1):
        return tf.zeros_like(x) if rate else x
    sizes = tensors.shape(x)
    if noise_shape is not None:
        # Shapes broadcast, so they line up at their ends.
        lined_up = enumerate(noise_shape, -len(noise_shape))
        sizes = tuple(sizes[axis] if size is None else size for axis, size in lined_up)
    share = 1 - convert_to_tensor(rate, "float64" if x.dtype is tf.float64 else "float32")
    kept = tf.random.stateless_uniform(sizes, draw_seed(seed), dtype=share.dtype) < share
    return tf.where(kept, x * tf.cast(tf.math.reciprocal_no_nan(share), x.dtype), tf.zeros_like(x))


def shuffle(x: TensorLike, axis: int = 0, seed: Seed = None) -> tf.Tensor:
    x = convert_to_tensor(x)
    keys = uniform([tensors.shape(x)[axis]], dtype="float64", seed=seed)
    return tf.gather(x, tf.argsort(keys), axis=axis)


def _gamma(shape: ShapeLike, alpha: TensorLike, seed: tf.Tensor) -> tf.Tensor:
    """Draws in float64, in which a small `alpha` seldom gives zero."""
    alphas = tf.broadcast_to(convert_to_tensor(alpha, "float64"), shape)
    return tf.random.stateless_gamma(shape, seed, alphas, dtype=tf.float64)


def _beta(shape: ShapeLike, alpha: TensorLike, beta: TensorLike, seed: tf.Tensor) -> tf.Tensor:
    seeds = tf.random.split(seed)
    x, y = _gamma(shape, alpha, seeds[0]), _gamma(shape, beta, seeds[1])
    return x / (x + y)


def gamma(
    shape: ShapeLike, alpha: TensorLike, dtype: DTypeLike | None = None, seed: Seed = None
) -> tf.Tensor:
    return tensors.cast(_gamma(shape, alpha, draw_seed(seed)), dtype)


def beta(
    shape: ShapeLike,
    alpha: TensorLike,
    beta: TensorLike,
    dtype: DTypeLike | None = None,
    seed: Seed = None,
) -> tf.Tensor:
    return tensors.cast(_beta(shape, alpha, beta, draw_seed(seed)), dtype)


def binomial(
    shape: ShapeLike,
    counts: TensorLike,
    probabilities: TensorLike,
    dtype: DTypeLike | None = None,
    seed: Seed = None,
) -> tf.Tensor:
    """Counts how many of n uniform numbers lie below p, by halving (Knuth, TAOCP 3.4.1).

    Their median has a beta distribution. The numbers on its far side from p are settled at once,
    and the rest are uniform between the median and one end.
    """
    trials, chance = (
        tf.broadcast_to(x, shape) for x in _parameters("float64", counts, probabilities)
    )

    def halve(
        n: tf.Tensor, p: tf.Tensor, successes: tf.Tensor, key: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        keys = tf.random.split(key)
        rank = tf.floor(n / 2) + 1
        median = _beta(shape, rank, tf.maximum(n + 1 - rank, 1), keys[0])
        below = (median < p) & (n > 0)
        return (
            tf.where(below, n - rank, rank - 1),
            tf.where(below, (p - median) / (1 - median), p / median),
            tf.where(below, successes + rank, successes),
            keys[1],
        )

    start = tf.floor(trials), chance, tf.zeros_like(trials), draw_seed(seed)
    successes = tf.while_loop(lambda n, *_: tf.reduce_any(n > 0), halve, start)[2]
    return tf.cast(successes, to_dtype(dtype))
