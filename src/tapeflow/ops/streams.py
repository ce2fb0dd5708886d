"""The state behind random ops.

A stream is a counter in a variable. A draw takes the count as its key and adds one, and the rest
of it is a pure function of that key. So draws can be vectorized, looped over and recomputed.
"""

import hashlib
import operator
import os
import threading
import weakref
from typing import Any

from tapeflow._native import current_frame
from tapeflow.core import dtypes
from tapeflow.core.cache import remember
from tapeflow.core.frame import eagerly
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.dispatch.state import write_variable
from tapeflow.ops.variables import Variable
from tapeflow.primitives.elementwise import add
from tapeflow.primitives.random import random_bits

_STREAM_LIMIT = 1 << 16
_global_seed: int | None = None
_shared: dict[Any, "SeededStream"] = {}
_alive: weakref.WeakValueDictionary[int, "SeededStream"] = weakref.WeakValueDictionary()
_lock = threading.RLock()  # Keeps two threads from drawing one key.


@op("state")
def _draw(state: Any) -> tuple[Tensor, Tensor]:
    key = to_tensor(state)
    return key, add(key, 1)


class Stream(Variable):
    """A variable that hands out keys: uint64 scalars, none of which comes twice."""

    _step = staticmethod(_draw)  # From a state to a key and the next state.

    def __init__(self, state: Tensor) -> None:
        with eagerly():
            super().__init__(state, trainable=False, name="random_state")

    def next_key(self) -> Tensor:
        with _lock:
            key, state = self._step(self)
            write_variable(self, state)
        return key

    def advance_stream(self) -> None:
        self.next_key()

    def split_stream(self, state: Tensor, size: int) -> Tensor:
        """A batch of independent states, one for each example of a vectorized function."""
        return random_bits(state, (size,))


class SeededStream(Stream):
    """The stream that the global seed and an op's own seed decide together."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        super().__init__(self.start())
        _alive[self.serial] = self

    def start(self) -> Tensor:
        seeds = (_global_seed, self.seed)
        source = os.urandom(8) if seeds == (None, None) else repr(seeds).encode()
        digest = hashlib.blake2b(source, digest_size=8).digest()
        with eagerly():
            return to_tensor(int.from_bytes(digest, "little"), dtypes.uint64)


def _to_seed(seed: Any) -> int | None:
    try:
        return None if seed is None else operator.index(seed)
    except TypeError:
        raise TypeError(f"a seed must be an integer or None, not {seed!r}") from None


def next_key(seed: Any = None, sampler: str = "uniform") -> Tensor:
    """The key for one draw by an op whose own seed is `seed`, which may be None.

    As in TensorFlow, eager calls of one sampler with one seed continue one sequence, while each
    seeded op in a graph has a sequence of its own.
    """
    which = None
    if seed is not None:
        seed = _to_seed(seed)
        if current_frame():
            return SeededStream(seed).next_key()
        which = sampler, seed
    stream = _shared.get(which)
    if stream is None:
        stream = remember(_shared, which, SeededStream(seed), _STREAM_LIMIT)
    return stream.next_key()


def set_seed(seed: int | None) -> None:
    """Restarts all random ops, compiled or not, from `seed`. With None they are unpredictable.

    >>> tf.random.set_seed(7)
    >>> first = tf.random.normal([])
    >>> tf.random.set_seed(7)
    >>> bool(tf.random.normal([]) == first)
    True
    """
    global _global_seed
    _global_seed = _to_seed(seed)
    _restart(list(_alive.values()))


def _restart(streams: list[SeededStream]) -> None:
    for stream in streams:
        stream._value = stream.start()


def _after_fork() -> None:
    """A child must not repeat the unseeded draws of its parent."""
    global _lock
    _lock = threading.RLock()
    if _global_seed is None:
        _restart([stream for stream in _alive.values() if stream.seed is None])


os.register_at_fork(after_in_child=_after_fork)
