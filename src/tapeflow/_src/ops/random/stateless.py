"""Random ops that are pure functions of a seed, which is a pair of integers."""

from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.arithmetic import of_kind
from tapeflow._src.ops.random import samplers
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import INTEGERS, cast
from tapeflow._src.primitives.random import threefry
from tapeflow._src.util.errors import ShapeError

# TensorFlow's names and numbers for its algorithms. All of them are served by Threefry.
_ALGORITHMS = {"philox": 1, "threefry": 2, "auto_select": 3}


def algorithm_number(alg: Any) -> int:
    number: Any = _ALGORITHMS.get(alg.lower()) if isinstance(alg, str) else alg
    if number not in _ALGORITHMS.values():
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
def _seed(seed: Any, alg: Any = "auto_select") -> Tensor:
    algorithm_number(alg)
    pair = of_kind(to_tensor(seed), INTEGERS)
    if len(pair.dims) != 1 or not sizes.compatible(pair.dims[0], 2):
        raise ShapeError("a seed must be a pair of integers")
    return hashed(layout.reshape(pair, (2,)))


@op("seed")
def split(seed: Any, num: Any = 2, alg: Any = "auto_select") -> Tensor:
    """Returns `num` new seeds, as the rows of a matrix, whose draws are independent."""
    return samplers.uniform(_seed(seed, alg), (num, 2), None, None, to_tensor(seed).dtype)


@op("seed", "data")
def fold_in(seed: Any, data: Any, alg: Any = "auto_select") -> Tensor:
    """Returns a new seed that depends on `seed` and on an integer, such as a step number."""
    number = of_kind(to_tensor(data), INTEGERS)
    key = threefry(_seed(seed, alg), layout.reshape(cast(number, dtypes.uint64), ()))
    return samplers.uniform(key, (2,), None, None, number.dtype)


def stateless_uniform(
    shape: Any,
    seed: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = dtypes.float32,
    name: str | None = None,
    alg: Any = "auto_select",
) -> Tensor:
    """Like `uniform`. Integers with None for both limits cover their whole dtype."""
    return samplers.uniform(_seed(seed, alg), shape, minval, maxval, dtype, name=name)


def stateless_normal(
    shape: Any,
    seed: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    name: str | None = None,
    alg: Any = "auto_select",
) -> Tensor:
    """Like `normal`, but the same for the same seed.

    >>> first, again = (tf.random.stateless_normal([], seed=[1, 2]) for _ in range(2))
    >>> bool(first == again)
    True
    """
    return samplers.normal(_seed(seed, alg), shape, mean, stddev, dtype, name=name)


def stateless_truncated_normal(
    shape: Any,
    seed: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = dtypes.float32,
    name: str | None = None,
    alg: Any = "auto_select",
) -> Tensor:
    """Like `truncated_normal`, but the same for the same seed."""
    return samplers.truncated_normal(_seed(seed, alg), shape, mean, stddev, dtype, name=name)


def stateless_categorical(
    logits: Any, num_samples: Any, seed: Any, dtype: Any = dtypes.int64, name: str | None = None
) -> Tensor:
    """Like `categorical`, but the same for the same seed."""
    return samplers.categorical(_seed(seed), logits, num_samples, dtype or dtypes.int64, name=name)


def stateless_gamma(
    shape: Any,
    seed: Any,
    alpha: Any,
    beta: Any = None,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Like `gamma`, but `shape` is the whole shape, to which the parameters must broadcast."""
    return samplers.gamma(_seed(seed), shape, alpha, beta, dtype, False, name=name)


def stateless_poisson(
    shape: Any, seed: Any, lam: Any, dtype: Any = dtypes.int32, name: str | None = None
) -> Tensor:
    """Like `poisson`, but `shape` is the whole shape, to which `lam` must broadcast."""
    return samplers.poisson(_seed(seed), shape, lam, dtype, False, name=name)
