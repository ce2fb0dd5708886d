"""Random ops that are pure functions of a seed, which is a pair of integers."""

from __future__ import annotations

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import of_kind
from tapeflow._src.ops.random import samplers
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import INTEGERS, cast
from tapeflow._src.primitives.random import threefry
from tapeflow._src.util.errors import ShapeError

# TensorFlow's names and numbers for its algorithms. All of them are served by Threefry.
_ALGORITHMS = {"philox": 1, "threefry": 2, "auto_select": 3}


def algorithm_number(alg: str | int) -> int:
    number = _ALGORITHMS.get(alg.lower()) if isinstance(alg, str) else alg
    if number is None or number not in _ALGORITHMS.values():
        raise ValueError(f"alg must be one of {', '.join(_ALGORITHMS)}, not {alg!r}")
    return int(number)


def hashed(words: Tensor) -> Tensor:
    """The key that a vector of integers stands for."""
    words = cast(words, dtypes.uint64)
    key, *rest = (layout.reshape(layout.narrow(words, 0, i, 1), ()) for i in range(words.dims[0]))
    for word in rest:
        key = threefry(key, word)
    return key


@op("seed")
def seed_key(seed: TensorLike, alg: str | int = "auto_select") -> Tensor:
    algorithm_number(alg)
    pair = of_kind(to_tensor(seed), INTEGERS)
    if len(pair.dims) != 1 or not sizes.compatible(pair.dims[0], 2):
        raise ShapeError("a seed must be a pair of integers")
    return hashed(layout.reshape(pair, (2,)))


@op("seed")
def split(seed: TensorLike, num: IntLike = 2, alg: str | int = "auto_select") -> Tensor:
    """Returns `num` new seeds, as the rows of a matrix, whose draws are independent.

    Args:
        seed: A pair of integers.
        num: How many seeds to make.
        alg: "auto_select", "philox" or "threefry". All give the same draws, made by Threefry.

    Returns:
        A tensor of shape [num, 2] and the dtype of `seed`.

    Examples:
        >>> first, second = tf.random.split([1, 2])
        >>> bool(tf.random.stateless_normal([], first) == tf.random.stateless_normal([], second))
        False
    """
    return samplers.uniform(seed_key(seed, alg), (num, 2), None, None, to_tensor(seed).dtype)


@op("seed", "data")
def fold_in(seed: TensorLike, data: TensorLike, alg: str | int = "auto_select") -> Tensor:
    """Returns a new seed that depends on `seed` and on an integer, such as a step number.

    Args:
        seed: A pair of integers.
        data: An integer scalar.
        alg: "auto_select", "philox" or "threefry". All give the same draws, made by Threefry.

    Returns:
        A tensor of shape [2] and the dtype of `data`.

    Examples:
        >>> tf.random.fold_in([1, 2], 100).shape
        TensorShape([2])
    """
    number = of_kind(to_tensor(data), INTEGERS)
    key = threefry(seed_key(seed, alg), layout.reshape(cast(number, dtypes.uint64), ()))
    return samplers.uniform(key, (2,), None, None, number.dtype)


def stateless_uniform(
    shape: ShapeLike,
    seed: TensorLike,
    minval: TensorLike | None = 0,
    maxval: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    alg: str | int = "auto_select",
) -> Tensor:
    """Draws evenly from `minval` up to, but short of, `maxval`, the same for the same seed.

    For floats the limits broadcast to `shape` and gradients flow to them. For integers they must be
    scalars.

    Args:
        shape: The shape of the result.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        minval: The lower limit.
        maxval: The upper limit, which for floats defaults to 1. Integers need one, unless `minval`
            is None too: they then cover their whole dtype.
        dtype: The float or integer dtype of the result.
        name: A name for the operation.
        alg: "auto_select", "philox" or "threefry". All give the same draws, made by Threefry.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    return samplers.uniform(seed_key(seed, alg), shape, minval, maxval, dtype, name=name)


def stateless_normal(
    shape: ShapeLike,
    seed: TensorLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    alg: str | int = "auto_select",
) -> Tensor:
    """Draws from a normal distribution, the same for the same seed.

    Gradients flow to `mean` and `stddev`.

    Args:
        shape: The shape of the result.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        mean: The mean, which broadcasts with `shape`. As in TensorFlow, one that is larger gives a
            larger result, whose added axes repeat the same draws.
        stddev: The standard deviation, which broadcasts in the same way.
        dtype: The float dtype of the result.
        name: A name for the operation.
        alg: "auto_select", "philox" or "threefry". All give the same draws, made by Threefry.

    Returns:
        A tensor of `shape` and `dtype`.

    Examples:
        >>> first, again = (tf.random.stateless_normal([], seed=[1, 2]) for _ in range(2))
        >>> bool(first == again)
        True
    """
    return samplers.normal(seed_key(seed, alg), shape, mean, stddev, dtype, name=name)


def stateless_truncated_normal(
    shape: ShapeLike,
    seed: TensorLike,
    mean: TensorLike = 0.0,
    stddev: TensorLike = 1.0,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
    alg: str | int = "auto_select",
) -> Tensor:
    """Draws from a normal distribution cut off at two `stddev`, the same for the same seed.

    Args:
        shape: The shape of the result.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        mean: The mean, which broadcasts to `shape`.
        stddev: The standard deviation before truncation, which broadcasts to `shape`. That of the
            draws is about 0.88 times it.
        dtype: The float dtype of the result.
        name: A name for the operation.
        alg: "auto_select", "philox" or "threefry". All give the same draws, made by Threefry.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    return samplers.truncated_normal(seed_key(seed, alg), shape, mean, stddev, dtype, name=name)


def stateless_categorical(
    logits: TensorLike,
    num_samples: IntLike,
    seed: TensorLike,
    dtype: DTypeLike = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """Draws classes for each row of unnormalized log-probabilities, the same for the same seed.

    A logit of -inf or NaN is never drawn, and one of +inf is certain. As in TensorFlow, a row that
    allows no class gives the number of classes, which is out of range.

    Args:
        logits: A matrix of shape [batch, classes].
        num_samples: How many classes to draw for each row, with replacement.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        dtype: The integer dtype of the result.
        name: A name for the operation.

    Returns:
        Indices of classes, of shape [batch, num_samples].
    """
    return samplers.categorical(
        seed_key(seed), logits, num_samples, dtype or dtypes.int64, name=name
    )


def stateless_gamma(
    shape: ShapeLike,
    seed: TensorLike,
    alpha: TensorLike,
    beta: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Draws from gamma distributions of mean `alpha / beta`, the same for the same seed.

    Gradients flow to both parameters.

    Args:
        shape: The whole shape of the result, unlike in `gamma`. The parameters must broadcast to
            it.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        alpha: The positive concentrations.
        beta: The positive rates. The default is 1.
        dtype: The float dtype of the result.
        name: A name for the operation.

    Returns:
        A tensor of `shape` and `dtype`, with nothing below the dtype's smallest normal number.

    Examples:
        >>> tf.random.stateless_gamma([5, 2], seed=[1, 2], alpha=[1.0, 2.0]).shape
        TensorShape([5, 2])
    """
    return samplers.gamma(seed_key(seed), shape, alpha, beta, dtype, False, name=name)


def stateless_poisson(
    shape: ShapeLike,
    seed: TensorLike,
    lam: TensorLike,
    dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Draws counts from Poisson distributions, the same for the same seed.

    Args:
        shape: The whole shape of the result, unlike in `poisson`. `lam` must broadcast to it.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        lam: The means. One that is negative gives NaN, or for integers InvalidArgumentError.
        dtype: The float or integer dtype of the result.
        name: A name for the operation.

    Returns:
        A tensor of `shape` and `dtype`.
    """
    return samplers.poisson(seed_key(seed), shape, lam, dtype, False, name=name)


def stateless_binomial(
    shape: ShapeLike,
    seed: TensorLike,
    counts: TensorLike,
    probs: TensorLike,
    output_dtype: DTypeLike = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Draws how many of `counts` independent trials succeed, the same for the same seed.

    Args:
        shape: The whole shape of the result. The parameters must broadcast to it.
        seed: A pair of integers, which decides the draws. They are not TensorFlow's for that seed.
        counts: The numbers of trials, which must be whole.
        probs: The chance that one trial succeeds.
        output_dtype: The float or integer dtype of the result.
        name: A name for the operation.

    Returns:
        A tensor of `shape` and `output_dtype`.
    """
    return samplers.binomial(seed_key(seed), shape, counts, probs, output_dtype, name=name)
