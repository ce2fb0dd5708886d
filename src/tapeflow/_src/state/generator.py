"""Random number generators whose state is in plain sight."""

import os
from typing import Any, Self

import numpy as np

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.random import samplers
from tapeflow._src.ops.random.stateless import algorithm_number, hashed
from tapeflow._src.ops.random.streams import Stream
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.random import random_bits
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import ShapeError

_PHILOX, _THREEFRY = algorithm_number("philox"), algorithm_number("threefry")
# Large and odd, so that generators whose seeds are neighbours do not run through the same states.
_STRIDE = 0x2545F4914F6CDD1D


@op("state", "delta")
def _skipped(state: Any, delta: Any) -> Tensor:
    state, step = to_tensor(state), layout.reshape(cast(to_tensor(delta), dtypes.int64), (1,))
    return add(state, layout.pad(mul(step, _STRIDE), state.dims, (0,)))


@op("state")
def _draw(state: Any) -> tuple[Tensor, Tensor]:
    return hashed(to_tensor(state)), _skipped(state, 1)


class _State(Variable, Stream):
    """A vector of int64 words: a counter, and last of all a key."""

    _step = staticmethod(_draw)

    def split_stream(self, state: Tensor, size: int) -> Tensor:
        return cast(random_bits(hashed(state), (size, *state.dims)), dtypes.int64)


def _algorithm(alg: Any) -> int:
    return _THREEFRY if alg is not None and algorithm_number(alg) == _THREEFRY else _PHILOX


def _state_size(alg: Any) -> int:
    return 2 if _algorithm(alg) == _THREEFRY else 3


@op("*parts")
def _joined(parts: Any, size: int) -> Tensor:
    """The integers in `parts` as a state, with zeros before them if there are too few."""
    vectors = [cast(x, dtypes.int64) for x in map(to_tensor, parts)]
    words = layout.concat([layout.flatten_axes(x, 0, len(x.dims)) for x in vectors], 0)
    if words.dims[0] > size:
        raise ShapeError(f"a state has {size} words, not {words.dims[0]}")
    return layout.pad(words, (size,), (size - words.dims[0],))


def _seed_state(seed: Any, size: int) -> Tensor:
    if isinstance(seed, int):
        seed = np.frombuffer((seed % (1 << 64 * size)).to_bytes(8 * size, "little"), "<i8")
    return _joined([seed], size)


class Generator(Trackable):
    """A source of random numbers that is independent of `set_seed` and of other generators.

    All its state is in the variable `state`, so it can be saved, copied and used in compiled
    functions. `alg` decides the length of that state; the bits always come from Threefry.

    >>> first, second = (tf.random.Generator.from_seed(1) for _ in range(2))
    >>> bool(first.normal([]) == second.normal([]))
    True
    """

    def __init__(self, copy_from: "Generator | None" = None, state: Any = None, alg: Any = None):
        if (copy_from is None) == (state is None):
            raise ValueError("a generator needs either a state or another generator to copy")
        if copy_from is not None:
            state, alg = copy_from.state, copy_from.algorithm
        self._algorithm = _algorithm(alg)
        self._state = _State(self._checked(state), trainable=False, name="StateVar")

    def _checked(self, state: Any) -> Tensor:
        words, size = to_tensor(state, hint=dtypes.int64), _state_size(self._algorithm)
        words.shape.assert_is_compatible_with([size])
        return _joined([words], size)

    @classmethod
    def from_state(cls, state: Any, alg: Any) -> Self:
        """Makes a generator that starts from a copy of `state`."""
        return cls(state=state, alg=alg)

    @classmethod
    def from_seed(cls, seed: Any, alg: Any = None) -> Self:
        """Makes a generator from an integer, or from a vector of them."""
        return cls(state=_seed_state(seed, _state_size(alg)), alg=alg)

    @classmethod
    def from_non_deterministic_state(cls, alg: Any = None) -> Self:
        """Makes a generator that the operating system seeds."""
        return cls.from_seed(int.from_bytes(os.urandom(8 * _state_size(alg))), alg)

    @classmethod
    def from_key_counter(cls, key: Any, counter: Any, alg: Any) -> Self:
        """Makes a generator whose state is the vector `counter` followed by the scalar `key`."""
        return cls(state=_joined([counter, key], _state_size(alg)), alg=alg)

    @property
    def state(self) -> Variable:
        """The variable that every draw advances."""
        return self._state

    @property
    def algorithm(self) -> int:
        """TensorFlow's number for the algorithm that was asked for."""
        return self._algorithm

    @property
    def key(self) -> Tensor:
        """The last word of the state, which draws do not change."""
        return self._state[-1]

    def reset(self, state: Any) -> None:
        """Replaces the state."""
        self._state.assign(self._checked(state))

    def reset_from_seed(self, seed: Any) -> None:
        """Returns to the state that `from_seed` gives."""
        self.reset(_seed_state(seed, _state_size(self._algorithm)))

    def reset_from_key_counter(self, key: Any, counter: Any) -> None:
        """Returns to the state that `from_key_counter` gives."""
        self.reset(_joined([counter, key], _state_size(self._algorithm)))

    def skip(self, delta: Any) -> Tensor:
        """Advances as `delta` calls that draw would, and returns the state before."""
        before = self._state.read_value()
        self._state.assign(_skipped(before, delta))
        return before

    def normal(
        self,
        shape: Any,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: Any = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Like `tf.random.normal`."""
        return samplers.normal(self._state.next_key(), shape, mean, stddev, dtype, name=name)

    def truncated_normal(
        self,
        shape: Any,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: Any = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Like `tf.random.truncated_normal`."""
        key = self._state.next_key()
        return samplers.truncated_normal(key, shape, mean, stddev, dtype, name=name)

    def uniform(
        self,
        shape: Any,
        minval: Any = 0,
        maxval: Any = None,
        dtype: Any = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Like `tf.random.stateless_uniform`."""
        return samplers.uniform(self._state.next_key(), shape, minval, maxval, dtype, name=name)

    def uniform_full_int(self, shape: Any, dtype: Any = dtypes.uint64, name: Any = None) -> Tensor:
        """Draws evenly from all the values of an integer dtype."""
        if not dtypes.as_dtype(dtype).is_integer:
            raise ValueError(f"uniform_full_int needs an integer dtype, not {dtype!r}")
        return self.uniform(shape, None, None, dtype, name)

    def binomial(
        self, shape: Any, counts: Any, probs: Any, dtype: Any = dtypes.int32, name: Any = None
    ) -> Tensor:
        """Draws how many of `counts` trials succeed. The parameters must broadcast to `shape`."""
        return samplers.binomial(self._state.next_key(), shape, counts, probs, dtype, name=name)

    def make_seeds(self, count: int = 1) -> Tensor:
        """Returns a matrix, each of whose `count` columns is a seed for the stateless ops."""
        return self.uniform_full_int([2, count], dtypes.int64)

    def split(self, count: int = 1) -> list[Self]:
        """Returns `count` new generators, which are independent of this one and of each other."""
        states = self.uniform_full_int([count, _state_size(self._algorithm)], dtypes.int64)
        return [type(self)(state=state, alg=self._algorithm) for state in states]
