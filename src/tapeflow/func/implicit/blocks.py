"""Arithmetic and loops on blocks of real vectors, which hold at any scale.

A block has a vector along its last axis for each example. A number for each example keeps that
axis, with a size of 1.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import tapeflow as tf
from tapeflow._src.ir.types import Tensor

Map = Callable[[Tensor], Tensor]  # From a block to a block, example by example.


class State(Protocol):
    @property
    def active(self) -> Tensor:
        """Whether each example needs another step."""


_State = TypeVar("_State", bound=State)


def iterate(step: Callable[[_State], _State], state: _State) -> _State:
    """Takes steps while any example is active. A step must leave the others' results alone."""
    (last,) = tf.while_loop(lambda s: tf.reduce_any(s.active), lambda s: [step(s)], [state])
    result: _State = last
    return result


def dot(a: Tensor, b: Tensor) -> Tensor:
    return tf.reduce_sum(a * b, -1, keepdims=True)


def everywhere(condition: Tensor) -> Tensor:
    return tf.reduce_all(condition, -1, keepdims=True)


def only(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where the condition holds, and zero elsewhere."""
    return tf.where(condition, x, tf.zeros([], x.dtype))


def ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b, or `a` where b is 0, for a numerator that is 0 or unused there."""
    return a / tf.where(tf.equal(b, 0), tf.ones([], b.dtype), b)


def binary_scale(x: Tensor) -> Tensor:
    """A power of two near the largest element, by which a vector divides without rounding."""
    info = x.dtype.info
    peak = tf.reduce_max(tf.abs(x), -1, keepdims=True)
    peak = tf.clip_by_value(peak, float(info.tiny), 1 / float(info.tiny))
    bits = tf.bitcast(peak, tf.int64 if x.dtype is tf.float64 else tf.int32)
    return tf.bitcast(tf.bitwise.bitwise_and(bits, -1 << int(info.nmant)), x.dtype)


def norm(x: Tensor) -> Tensor:
    """The Euclidean length, whose squares neither overflow nor underflow."""
    scale = binary_scale(x)
    scaled = x * (1 / scale)
    return scale * tf.sqrt(dot(scaled, scaled))


def hypot(a: Tensor, b: Tensor) -> Tensor:
    larger = tf.maximum(tf.abs(a), tf.abs(b))
    return larger * tf.sqrt(tf.square(ratio(a, larger)) + tf.square(ratio(b, larger)))
