"""The scales of a system's equations, estimated from products with random vectors.

The length of a residual is blind to an equation whose coefficients are far below those of the
others. So where scales differ that much, the residual is also measured with each divided out.
"""

from __future__ import annotations

from typing import NamedTuple

import tapeflow as tf
from tapeflow._src.ir.types import Tensor
from tapeflow.func.implicit.blocks import Map, everywhere, hypot, iterate, norm, only, ratio

_MOST_PROBES = 32  # These give the length of each row to about an eighth.


def _probe(like: Tensor, number: Tensor | int) -> Tensor:
    """A fixed random vector for all examples. Signs alone would vary less, but could cancel."""
    noise = tf.random.stateless_uniform(like.dims[-1:], [number, 0], -1, 1)
    probe = tf.where(noise < 0, -0.75, 0.75) + noise / 2
    return tf.broadcast_to(tf.cast(probe, like.dtype), like.dims)


class Scales(NamedTuple):
    uneven: Tensor  # Whether an example's equations differ enough to matter.
    rows: Tensor  # The length of each row of the matrix if so, and otherwise 1.

    @classmethod
    def even(cls, b: Tensor) -> Scales:
        return cls(tf.zeros_like(b[..., :1], tf.bool), tf.ones_like(b[..., :1]))

    @classmethod
    def of(cls, lengths: Tensor, spread: float) -> Scales:
        """From the lengths of the rows, which are uneven if their ratio can exceed `spread`."""
        most = tf.reduce_max(lengths, -1, keepdims=True)
        rows = tf.where(lengths > 0, lengths, most)
        uneven = everywhere(tf.math.is_finite(rows)) & ~everywhere(rows >= most / spread)
        return cls(uneven, tf.where(uneven, rows, tf.ones([], rows.dtype)))

    @property
    def factors(self) -> Tensor:
        """Those that bring each equation to the scale of the smallest."""
        info = self.rows.dtype.info
        least = tf.reduce_min(self.rows, -1, keepdims=True)
        return tf.maximum(least / self.rows, float(info.tiny / info.eps))

    def terms(self, product: Map, x: Tensor) -> Tensor:
        """The length that a product would have if its terms did not cancel, where it is needed."""
        return tf.cond(
            tf.reduce_any(self.uneven),
            lambda: norm(product(_probe(x, 0) * x)),
            lambda: tf.zeros_like(x[..., :1]),
        )

    def weights(self, b: Tensor, terms: Tensor, precision: float) -> Tensor:
        """Those with which a residual is small beside `b` only if it is so at both scalings.

        As the equations are written, it is not asked to fall below the rounding of their `terms`.
        """
        length, factors = norm(b), self.factors
        floor = only(self.uneven, 4 * precision**0.25 * terms)
        written = ratio(length, tf.maximum(length, floor))
        return tf.maximum(factors * ratio(length, norm(factors * b)), written)


class _Probing(NamedTuple):
    active: Tensor
    lengths: Tensor  # Of each row's products so far.
    counts: Tensor  # Of those products.
    clock: Tensor


def probed(product: Map, b: Tensor, spread: float) -> Scales:
    """The scales of a matrix that acts on blocks like `b`. Even ones take only a few products."""

    def step(s: _Probing) -> _Probing:
        moved = product(_probe(b, s.clock))
        lengths = tf.where(s.active, hypot(s.lengths, moved), s.lengths)
        clock, counts = s.clock + 1, s.counts + tf.cast(s.active, b.dtype)
        active = s.active & Scales.of(lengths, spread).uneven & (clock < _MOST_PROBES)
        return _Probing(active, lengths, counts, clock)

    zero = tf.zeros_like(b[..., :1])
    start = _Probing(~everywhere(tf.equal(b, 0)), tf.zeros_like(b), zero, tf.zeros([], tf.int32))
    found = iterate(step, start)
    return Scales.of(ratio(found.lengths, tf.sqrt(found.counts)), spread)
