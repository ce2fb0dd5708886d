"""The state behind random ops.

A stream is a counter in a variable. A draw takes the count as its key and adds one, and the rest
of it is a pure function of that key. So draws can be vectorized, looped over and recomputed.
"""

import hashlib
import operator
import os
import weakref
from typing import Protocol, runtime_checkable

import numpy as np

from tapeflow._src._native import Hold, VariableBase, current_trace, store
from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import StreamBase, write_variable
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.random import random_bits
from tapeflow._src.runtime.settings import settings
from tapeflow._src.util.cache import remember

_STREAM_LIMIT = 1 << 16
# How many draws a failed call is taken to have made. This is 2**63 over the golden ratio, whose
# multiples stay far apart however often the counter wraps around.
FAR = 0x4F1BBCDCBFA53E0B


@op("state")
def _draw(state: VariableBase) -> tuple[Tensor, Tensor]:
    key = to_tensor(state)
    return key, add(key, 1)


class Stream(StreamBase):
    """State that hands out keys: uint64 scalars, none of which comes twice."""

    name = "random_state"
    _step = staticmethod(_draw)  # From a state to a key and the next state.

    def __init__(self, state: Tensor) -> None:
        self._value, self.type = state, state.type

    @property
    def trainable(self) -> bool:
        """False, since no gradient flows to random state."""
        return False

    def next_key(self) -> Tensor:
        """Advances the stream by one draw.

        Returns:
            The key for that draw, a uint64 scalar.
        """
        with Hold(self):
            key, state = self._step(self)
            write_variable(self, state)
        return key

    def advance_stream(self) -> None:
        """Skips one draw."""
        self.next_key()

    def far_ahead(self, state: Tensor) -> Tensor:
        return add(state, FAR)

    def split_stream(self, state: Tensor, size: int) -> Tensor:
        """Makes independent states, one for each example of a vectorized function.

        Args:
            state: The state to derive them from.
            size: The number of examples.

        Returns:
            The states, along a new first axis.
        """
        return random_bits(state, (size,))


class _OpStream(Stream):
    seed: int | None


class Seeds:
    """All that `set_seed` controls. The process has one, and so has each tf.Graph."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self._eager: dict[tuple[str, int], Stream] = {}
        self._alive: weakref.WeakValueDictionary[int, _OpStream] = weakref.WeakValueDictionary()
        self._global = self._create(None)

    def stream(self, seed: int | None, sampler: str) -> Stream:
        """The stream of an op whose own seed is `seed`.

        As in TensorFlow, eager calls of one sampler with one seed continue one sequence, while
        each seeded op in a graph has a sequence of its own.
        """
        if seed is None:
            if self.seed is None and settings.deterministic:
                raise RuntimeError("op determinism needs a seed: call tf.random.set_seed first")
            return self._global
        if current_trace():
            return self._create(seed)
        if found := self._eager.get(key := (sampler, seed)):
            return found
        with Hold(self._global):  # Two threads must not each start the sequence.
            found = self._eager.get(key)
            return found or remember(self._eager, key, self._create(seed), _STREAM_LIMIT)

    def restart(self, unseeded_only: bool = False) -> None:
        """Resets the streams in place, since compiled functions have captured them."""
        for stream in list(self._alive.values()):
            if not unseeded_only or (self.seed, stream.seed) == (None, None):
                store(stream, self._start(stream.seed))

    def first_state(self, stream: VariableBase) -> Tensor | None:
        """The state that one of these streams starts from, and None for any other variable."""
        own = self._alive.get(stream.serial)
        return None if own is None else self._start(own.seed)

    def _create(self, seed: int | None) -> Stream:
        stream = _OpStream(self._start(seed))
        stream.seed, self._alive[stream.serial] = seed, stream
        return stream

    def _start(self, seed: int | None) -> Tensor:
        seeds = (self.seed, seed)
        source = os.urandom(8) if seeds == (None, None) else repr(seeds).encode()
        digest = hashlib.blake2b(source, digest_size=8).digest()
        return from_numpy(np.array(int.from_bytes(digest, "little"), np.uint64))


_process_seeds = Seeds()


@runtime_checkable
class _SeededGraph(Protocol):
    """The trace behind a tf.Graph, which has seeds of its own."""

    seeds: Seeds


def _current_seeds() -> Seeds:
    base = trace.base if (trace := current_trace()) else None
    return base.seeds if base and isinstance(base, _SeededGraph) else _process_seeds


def _to_seed(seed: IntLike | None) -> int | None:
    try:
        return None if seed is None else operator.index(seed)
    except TypeError:
        raise TypeError(f"a seed must be an integer or None, not {seed!r}") from None


def next_key(seed: IntLike | None = None, sampler: str = "uniform") -> Tensor:
    """The key for one draw by an op whose own seed is `seed`, which may be None."""
    return _current_seeds().stream(_to_seed(seed), sampler).next_key()


def set_seed(seed: int | None) -> None:
    """Restarts all random ops, compiled or not, from `seed`.

    The same program then makes the same draws on every run, though not those that TensorFlow would
    make. Stateless ops and existing `Generator` objects are not affected.

    Args:
        seed: An integer. With None, ops that have no seed of their own become unpredictable.

    Examples:
        >>> tf.random.set_seed(7)
        >>> first = tf.random.normal([])
        >>> tf.random.set_seed(7)
        >>> bool(tf.random.normal([]) == first)
        True
    """
    seeds = _current_seeds()
    seeds.seed = _to_seed(seed)
    seeds.restart()


def _after_fork() -> None:
    """A child must not repeat the unseeded draws of its parent."""
    _process_seeds.restart(unseeded_only=True)


os.register_at_fork(after_in_child=_after_fork)
