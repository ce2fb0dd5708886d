"""The secret draws of a private sum, from a generator or from the operating system."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.deferred.barriers import hidden
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import write_variable
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.protocols import RandomStream
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.transcendental import cos, log, sqrt
from tapeflow._src.util.errors import DTypeError

Result = TypeVar("Result")


def secret_words(count: int) -> np.ndarray:
    """Uniform 64-bit integers from the operating system's cryptographic generator."""
    return np.frombuffer(os.urandom(8 * int(count)), np.int64)


@op("x", "stddev", "words")
def _perturbed(x: Tensor, stddev: Tensor, words: Tensor) -> Tensor:
    """The Box-Muller transform in float64, which takes two words for each element."""
    size = x.type.size
    first, second = (cast(layout.narrow(words, 0, at, size), tf.float64) for at in (0, size))
    # Small fractions keep all their bits, so the tails reach beyond 9 deviations.
    fraction = mul(add(tf.abs(first), 0.5), 2.0**-63)
    unit = mul(sqrt(mul(log(fraction), -2)), cos(mul(second, math.pi * 2.0**-63)))
    noise = mul(layout.reshape(unit, x.dims), cast(stddev, tf.float64))
    return cast(add(cast(x, tf.float64), noise), x.dtype)


class SecureNoise:
    """Gaussian noise from the operating system's cryptographic generator.

    Pass one as the `generator` of `tf.func.clipped_gradient`. It has no seed and no state, so
    nothing repeats it: not a checkpoint, a fork or another rank. It works in compiled functions on
    the CPU, where each use is a Python callback.

    Examples:
        >>> noisy = tf.privacy.SecureNoise().add_to(tf.zeros([10_000]), stddev=2.0)
        >>> 1.8 < float(tf.math.reduce_std(noisy)) < 2.2
        True
    """

    def add_to(self, x: TensorLike, stddev: TensorLike) -> Tensor:
        """Adds independent normal noise to each element.

        The noise is drawn and added in float64, and only the sum is rounded. So the low bits of a
        float32 result do not show which values the noise can take.

        Args:
            x: A real floating-point tensor.
            stddev: The standard deviation of the noise, a scalar.

        Returns:
            A tensor like `x`.
        """
        x = to_tensor(x)
        if not x.dtype.is_floating:
            raise DTypeError(f"noise is added to floats, not to {x.dtype.name}")
        words = tf.numpy_function(secret_words, [2 * tf.size(x, tf.int64)], tf.int64)
        count = None if (size := x.shape.num_elements()) is None else 2 * size
        return _perturbed(x, to_tensor(stddev, hint=tf.float64), tf.ensure_shape(words, [count]))


def with_noise(x: Tensor, stddev: Tensor, source: tf.random.Generator | SecureNoise) -> Tensor:
    """`x` plus normal noise. Each part of a complex number gets the whole deviation."""
    if x.dtype.is_complex:
        real, imag = (with_noise(part(x), stddev, source) for part in (tf.math.real, tf.math.imag))
        return tf.complex(real, imag)
    if isinstance(source, SecureNoise):
        return source.add_to(x, stddev)
    return x + tf.cast(stddev, x.dtype) * source.normal(tf.shape(x), dtype=x.dtype)


def _new_state(like: TensorType, source: tf.random.Generator | SecureNoise, rank: int) -> Tensor:
    """A state for a random stream. Ranks get unrelated ones, even from equal generators."""
    count = (rank + 1) * like.size
    if isinstance(source, SecureNoise):
        words = tf.numpy_function(secret_words, [count], tf.TensorSpec([count], tf.int64))
    else:
        words = source.uniform_full_int([count], tf.int64)
    return tf.reshape(tf.cast(words[-like.size :], like.dtype), like.dims)


def with_draws_from(
    source: tf.random.Generator | SecureNoise, function: Callable[[], Result], rank: int
) -> Result:
    """Stages a function whose random streams start from states that `source` draws.

    An example's draws, such as dropout's, follow its place in the batch. So one more example
    changes the gradients of all those after it, which is harmless only if the draws are secret.
    The streams themselves just advance by one, and so show neither the draws nor their number.
    """
    traced = trace_function(function, [])
    streams = [x for x in traced.captures if isinstance(x, RandomStream)]
    states = {id(x): _new_state(x.type, source, rank) for x in streams}
    pairs = zip(traced.captures, traced.captured_values(), strict=True)
    inputs = [states.get(id(x), value) for x, value in pairs]
    with hidden(traced.graph, [x for x in streams if isinstance(x, VariableBase)]):
        outputs = replay(traced.graph, inputs)
    for variable, value in zip(traced.writes, outputs[sum(traced.present) :], strict=True):
        if id(variable) not in states:
            write_variable(variable, value)
    for stream in streams:
        stream.advance_stream()
    result: Result = traced.pack(outputs)
    return result
