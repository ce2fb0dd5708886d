"""Random number generators whose state is in plain sight."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Self

import numpy as np

from tapeflow._src._native import Hold
from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.scopes import init_scope
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.random import samplers
from tapeflow._src.ops.random.stateless import algorithm_number, hashed
from tapeflow._src.ops.random.streams import FAR, Stream
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.random import random_bits
from tapeflow._src.runtime.settings import settings
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import ShapeError

_PHILOX, _THREEFRY = algorithm_number("philox"), algorithm_number("threefry")
# Large and odd, so that generators whose seeds are neighbours do not run through the same states.
_STRIDE = 0x2545F4914F6CDD1D

Algorithm = str | int | None


@op("state", "delta")
def _skipped(state: TensorLike, delta: TensorLike) -> Tensor:
    state, step = to_tensor(state), layout.reshape(cast(to_tensor(delta), dtypes.int64), (1,))
    return add(state, layout.pad(mul(step, _STRIDE), state.dims, (0,)))


@op("state")
def _draw(state: TensorLike) -> tuple[Tensor, Tensor]:
    return hashed(to_tensor(state)), _skipped(state, 1)


class _State(Variable, Stream):
    """A vector of int64 words: a counter, and last of all a key."""

    _step = staticmethod(_draw)

    def far_ahead(self, state: Tensor) -> Tensor:
        return _skipped(state, FAR)

    def split_stream(self, state: Tensor, size: int) -> Tensor:
        return cast(random_bits(hashed(state), (size, *state.dims)), dtypes.int64)


def _algorithm(alg: Algorithm) -> int:
    return _THREEFRY if alg is not None and algorithm_number(alg) == _THREEFRY else _PHILOX


def _state_size(alg: Algorithm) -> int:
    return 2 if _algorithm(alg) == _THREEFRY else 3


@op("*parts")
def _joined(parts: Sequence[TensorLike], size: int) -> Tensor:
    """The integers in `parts` as a state, with zeros before them if there are too few."""
    vectors = [cast(x, dtypes.int64) for x in map(to_tensor, parts)]
    words = layout.concat([layout.flatten_axes(x, 0, len(x.dims)) for x in vectors], 0)
    if words.dims[0] > size:
        raise ShapeError(f"a state has {size} words, not {words.dims[0]}")
    return layout.pad(words, (size,), (size - words.dims[0],))


def _seed_state(seed: TensorLike, size: int) -> Tensor:
    if isinstance(seed, int):
        seed = np.frombuffer((seed % (1 << 64 * size)).to_bytes(8 * size, "little"), "<i8")
    return _joined([seed], size)


class Generator(Trackable):
    """A source of random numbers that is independent of `set_seed` and of other generators.

    Make one with `from_seed`. All its state is in the variable `state`, so it can be saved, copied
    and used in compiled functions. `alg` only decides the length of that state: the bits always
    come from Threefry, and the numbers are not those that TensorFlow draws.

    Args:
        copy_from: A generator whose state and algorithm to copy.
        state: The state to start from, as for `from_state`. Give either this or `copy_from`.
        alg: "philox" or "threefry", or TensorFlow's number for one. None stands for "philox".

    Examples:
        >>> first, second = (tf.random.Generator.from_seed(1) for _ in range(2))
        >>> bool(first.normal([]) == second.normal([]))
        True
        >>> first.uniform([2, 3]).shape.as_list()
        [2, 3]
    """

    def __init__(
        self,
        copy_from: Generator | None = None,
        state: TensorLike | None = None,
        alg: Algorithm = None,
    ) -> None:
        if copy_from is not None and state is None:
            state, alg = copy_from.state, copy_from.algorithm
        elif copy_from is not None or state is None:
            raise ValueError("a generator needs either a state or another generator to copy")
        self._algorithm = _algorithm(alg)
        self._state = _State(self._checked(state), trainable=False, name="StateVar")

    def _checked(self, state: TensorLike) -> Tensor:
        words, size = to_tensor(state, hint=dtypes.int64), _state_size(self._algorithm)
        words.shape.assert_is_compatible_with([size])
        return _joined([words], size)

    @classmethod
    def from_state(cls, state: TensorLike, alg: Algorithm) -> Self:
        """Makes a generator that starts from a copy of `state`.

        Args:
            state: A vector of int64 words: three for "philox", and two for "threefry".
            alg: "philox" or "threefry", or TensorFlow's number for one. None stands for "philox".

        Returns:
            The new generator.
        """
        return cls(state=state, alg=alg)

    @classmethod
    def from_seed(cls, seed: TensorLike, alg: Algorithm = None) -> Self:
        """Makes a generator from a seed. Equal seeds give equal draws.

        Args:
            seed: An integer of any size, or a vector of integers that is no longer than the state.
            alg: "philox" or "threefry", or TensorFlow's number for one. None stands for "philox".

        Returns:
            The new generator.
        """
        return cls(state=_seed_state(seed, _state_size(alg)), alg=alg)

    @classmethod
    def from_non_deterministic_state(cls, alg: Algorithm = None) -> Self:
        """Makes a generator that the operating system seeds.

        Args:
            alg: "philox" or "threefry", or TensorFlow's number for one. None stands for "philox".

        Returns:
            The new generator.
        """
        return cls.from_seed(int.from_bytes(os.urandom(8 * _state_size(alg))), alg)

    @classmethod
    def from_key_counter(cls, key: TensorLike, counter: TensorLike, alg: Algorithm) -> Self:
        """Makes a generator whose state is a counter followed by a key.

        Args:
            key: An integer scalar, which becomes the last word of the state.
            counter: A vector of integers, which become the words before the key.
            alg: "philox" or "threefry", or TensorFlow's number for one. None stands for "philox".

        Returns:
            The new generator.
        """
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

    def reset(self, state: TensorLike) -> None:
        """Replaces the state.

        Args:
            state: A vector of int64 words: three for "philox", and two for "threefry".
        """
        self._state.assign(self._checked(state))

    def reset_from_seed(self, seed: TensorLike) -> None:
        """Goes to the state that `from_seed` starts from.

        Args:
            seed: An integer of any size, or a vector of integers that is no longer than the state.
        """
        self.reset(_seed_state(seed, _state_size(self._algorithm)))

    def reset_from_key_counter(self, key: TensorLike, counter: TensorLike) -> None:
        """Goes to the state that `from_key_counter` starts from.

        Args:
            key: An integer scalar, which becomes the last word of the state.
            counter: A vector of integers, which become the words before the key.
        """
        self.reset(_joined([counter, key], _state_size(self._algorithm)))

    def skip(self, delta: TensorLike) -> Tensor:
        """Advances the state without drawing.

        Each call that draws advances it by one step, however many numbers it draws.

        Args:
            delta: The number of calls to skip.

        Returns:
            The state before.
        """
        with Hold(self._state):
            before = self._state.read_value()
            self._state.assign(_skipped(before, delta))
        return before

    def normal(
        self,
        shape: ShapeLike,
        mean: TensorLike = 0.0,
        stddev: TensorLike = 1.0,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Draws from a normal distribution.

        Args:
            shape: The shape of the result.
            mean: The mean of the normal distribution.
            stddev: Its standard deviation.
            dtype: The dtype of the result.
            name: A name for the op.

        Returns:
            A tensor of independent draws.
        """
        return samplers.normal(self._state.next_key(), shape, mean, stddev, dtype, name=name)

    def truncated_normal(
        self,
        shape: ShapeLike,
        mean: TensorLike = 0.0,
        stddev: TensorLike = 1.0,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Draws from a normal distribution that is cut off two deviations from its mean.

        Args:
            shape: The shape of the result.
            mean: The mean of the normal distribution.
            stddev: Its standard deviation before the cut.
            dtype: The dtype of the result.
            name: A name for the op.

        Returns:
            A tensor of independent draws.
        """
        key = self._state.next_key()
        return samplers.truncated_normal(key, shape, mean, stddev, dtype, name=name)

    def uniform(
        self,
        shape: ShapeLike,
        minval: TensorLike | None = 0,
        maxval: TensorLike | None = None,
        dtype: DTypeLike = dtypes.float32,
        name: str | None = None,
    ) -> Tensor:
        """Draws evenly from `minval` up to, but not including, `maxval`.

        Args:
            shape: The shape of the result.
            minval: The lower limit.
            maxval: The upper limit, by default 1 for floats. Integers need one, unless both limits
                are None, which covers the whole dtype.
            dtype: The dtype of the result.
            name: A name for the op.

        Returns:
            A tensor of independent draws.
        """
        return samplers.uniform(self._state.next_key(), shape, minval, maxval, dtype, name=name)

    def uniform_full_int(
        self, shape: ShapeLike, dtype: DTypeLike = dtypes.uint64, name: str | None = None
    ) -> Tensor:
        """Draws evenly from all the values of an integer dtype.

        Args:
            shape: The shape of the result.
            dtype: The dtype of the result.
            name: A name for the op.

        Returns:
            A tensor of independent draws.
        """
        if not dtypes.as_dtype(dtype).is_integer:
            raise ValueError(f"uniform_full_int needs an integer dtype, not {dtype!r}")
        return self.uniform(shape, None, None, dtype, name)

    def binomial(
        self,
        shape: ShapeLike,
        counts: TensorLike,
        probs: TensorLike,
        dtype: DTypeLike = dtypes.int32,
        name: str | None = None,
    ) -> Tensor:
        """Draws how many of `counts` independent trials succeed.

        Args:
            shape: The shape of the result.
            counts: The numbers of trials, which must broadcast to `shape`.
            probs: The chance that one trial succeeds, which must broadcast to `shape`.
            dtype: The dtype of the result.
            name: A name for the op.

        Returns:
            A tensor of independent draws.
        """
        return samplers.binomial(self._state.next_key(), shape, counts, probs, dtype, name=name)

    def make_seeds(self, count: int = 1) -> Tensor:
        """Draws seeds for the stateless random ops.

        Args:
            count: The number of seeds.

        Returns:
            An int64 matrix of shape `[2, count]`, with a seed in each column.
        """
        return self.uniform_full_int([2, count], dtypes.int64)

    def split(self, count: int = 1) -> list[Self]:
        """Makes generators that are independent of this one and of each other.

        Args:
            count: The number of generators.

        Returns:
            A list of the new generators. Their states are drawn from this one, which advances.
        """
        states = self.uniform_full_int([count, _state_size(self._algorithm)], dtypes.int64)
        return [type(self)(state=state, alg=self._algorithm) for state in states]


_global_generator: Generator | None = None


def get_global_generator() -> Generator:
    """Returns the generator that the process shares, which starts from an unpredictable state.

    `tf.random.set_seed` does not affect it. Call its `reset_from_seed` for repeatable draws.

    Raises:
        RuntimeError: If op determinism is on and no generator has been set.

    Examples:
        >>> tf.random.get_global_generator().normal([2]).shape
        TensorShape([2])
    """
    global _global_generator
    if _global_generator is None:
        if settings.deterministic:
            raise RuntimeError("op determinism needs a seed: call tf.random.set_global_generator")
        with init_scope():
            _global_generator = Generator.from_non_deterministic_state()
    return _global_generator


def set_global_generator(generator: Generator) -> None:
    """Replaces the generator that `get_global_generator` returns.

    A function that has been traced goes on drawing from the generator that it found then.

    Args:
        generator: A `tf.random.Generator`.
    """
    global _global_generator
    if not isinstance(generator, Generator):
        raise TypeError(f"expected a tf.random.Generator, not a {type(generator).__name__}")
    _global_generator = generator
