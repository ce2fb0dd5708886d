"""The Kronecker factors of each block, as statistics of one pass over the data."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tapeflow as tf
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.indexing import scatter
from tapeflow.curvature.gradients import Gradients, Outer
from tapeflow.curvature.network import Parts
from tapeflow.curvature.sweeps import Statistic

_PANEL = 192  # The least width of a panel, below which a matrix product loses speed.
_MOST_PANELS = 8
Pair = tuple[Tensor, Tensor]  # The factors of a block's two sides.


class Factors(NamedTuple):
    """The two matrices whose Kronecker product stands for one block of a curvature matrix.

    Each has a first axis of groups, which is longer than 1 for a grouped convolution or a batch of
    weight matrices. After it comes a square matrix, or a vector for a factor that is diagonal.

    Args:
        parameter: The position of the parameter in `tf.nest.flatten(params)`, in which a module
            counts as its trainable variables.
        inputs: The mean outer product of what the parameter multiplies.
        outputs: The curvature in the product, summed over an example's tokens, pixels or steps.
    """

    parameter: int
    inputs: Tensor
    outputs: Tensor


def _upper_gram(left: Tensor, right: Tensor) -> Tensor:
    """The upper triangle, at least, of the sum over n of outer products, for operands ngi.

    The sum is symmetric, so leaving out the panels below the diagonal nearly halves the work.
    """
    size = left.dims[2]
    panels = max(1, min(_MOST_PANELS, size // _PANEL))
    width = size if panels == 1 else -(-size // (panels * 64)) * 64
    strips = []
    for start in range(0, size, width):
        rows = layout.narrow(left, 2, start, min(width, size - start))
        strip = contract(rows, layout.narrow(right, 2, start, size - start), "ngi", "ngj", "gij")
        strips.append(layout.pad(strip, (*strip.dims[:2], size), (0, 0, start)))
    return layout.concat(strips, 1)


def _moment(x: Tensor, weighted: Tensor, is_full: bool) -> Tensor:
    """The sum of outer products, or its diagonal, over all axes but the last two."""
    x, weighted = (layout.flatten_axes(y, 0, len(y.dims) - 2) for y in (x, weighted))
    return _upper_gram(weighted, x) if is_full else tf.reduce_sum(weighted * x, 0)


def _input_moment(outer: Outer, is_full: bool) -> Tensor:
    if not outer.is_lookup:
        return _moment(outer.inputs, outer.inputs, is_full)
    empty = tf.zeros([outer.size], outer.dtype)
    return scatter(empty, outer.inputs, tf.ones(outer.inputs.dims, outer.dtype), "add")[None]


def _mirrored(upper: Tensor) -> Tensor:
    if len(upper.dims) == 2:
        return upper
    positions = tf.range(upper.dims[1])
    return tf.where(positions[:, None] <= positions, upper, tf.linalg.matrix_transpose(upper))


def _traces(factor: Tensor) -> Tensor:
    return tf.reduce_sum(factor, 1) if len(factor.dims) == 2 else tf.linalg.trace(factor)


def _scaled(factor: Tensor, by_group: Tensor) -> Tensor:
    return factor * layout.reshape(by_group, (by_group.dims[0], *[1] * (len(factor.dims) - 1)))


def _merged(products: Sequence[Pair]) -> Pair:
    """The one Kronecker product that has the same partial traces as a sum of them."""
    if len(products) == 1:
        return products[0]
    left = tf.add_n([_scaled(a, _traces(b)) for a, b in products])
    right = tf.add_n([_scaled(b, _traces(a)) for a, b in products])
    return _scaled(left, tf.math.divide_no_nan(tf.ones_like(_traces(left)), _traces(left))), right


class _Slot(NamedTuple):
    """The uses of one block in one orientation, which share their two sums."""

    block: int
    flipped: bool
    # For their inputs and their outputs: whether the factor is a whole matrix, and its type.
    is_full: tuple[bool, ...]
    types: tuple[TensorType, ...]


class FactorSums:
    """What a pass adds up, and how that becomes factors.

    A side of a block has a diagonal factor if it is too long, or if lookups pick its rows. A block
    with two such sides takes its exact diagonal, as the loose parameters do.
    """

    def __init__(self, parts: Parts, dtype: tf.DType, max_factor: int) -> None:
        self._slots: list[_Slot] = []
        self.factored: dict[int, list[bool]] = {}  # By block: which sides have a whole matrix.
        for i, flipped in sorted(parts.used):
            groups, *sizes = parts.blocks[i].dims
            picked = [(i, flag) in parts.looked_up for flag in (False, True)]
            full = [n <= max_factor and not p for n, p in zip(sizes, picked, strict=True)]
            shapes = [
                (groups, n, n) if f else (groups, n) for n, f in zip(sizes, full, strict=True)
            ]
            order = slice(None, None, -1 if flipped else 1)
            types = tuple(TensorType(dtype, dims) for dims in shapes)
            if any(full):
                self.factored[i] = full
                self._slots.append(_Slot(i, flipped, tuple(full[order]), types[order]))
        self._diagonal = [i for i in range(len(parts.dims)) if i not in self.factored]
        like = [
            *(slot.types[1] for slot in self._slots),
            *(TensorType(dtype, parts.dims[i]) for i in self._diagonal),
            *(slot.types[0] for slot in self._slots),
            *(TensorType(tf.float64, ()) for _ in self._slots),
        ]
        forms_gradients = len(self.factored) < len(parts.blocks)
        self.statistic = Statistic(like, self._of_gradients, forms_gradients, self._of_inputs)

    def _outers(self, gradients: Gradients) -> Iterator[tuple[_Slot, list[Outer]]]:
        for slot in self._slots:
            yield slot, [x for x in gradients.blocks[slot.block] if x.flipped == slot.flipped]

    def _of_gradients(
        self, gradients: Gradients, weights: Tensor, _: Sequence[Tensor]
    ) -> list[Tensor]:
        sums, aligned = [], weights[:, :, None, None, None]
        for slot, outers in self._outers(gradients):
            terms = (_moment(x.cotangents, aligned * x.cotangents, slot.is_full[1]) for x in outers)
            sums.append(functools.reduce(tf.add, terms, layout.zeros(slot.types[1])))
        blocks = [x for i, x in enumerate(gradients.blocks) if i in self._diagonal]
        rest = Gradients(blocks, gradients.loose)
        return sums + rest.products(rest, weights)

    def _of_inputs(self, gradients: Gradients) -> list[Tensor]:
        sums, counts = [], []
        for slot, outers in self._outers(gradients):
            terms = (_input_moment(x, slot.is_full[0]) for x in outers)
            sums.append(functools.reduce(tf.add, terms, layout.zeros(slot.types[0])))
            counts.append(size_constant(sum(x.inputs.dims[0] * x.rows for x in outers), tf.float64))
        return sums + counts

    def finish(
        self, sums: Sequence[Tensor], examples: Tensor
    ) -> tuple[dict[int, Pair], dict[int, Tensor]]:
        """The factors of some parts, and the diagonals of the others, by their numbers."""
        rest = iter(sums)
        outputs = [_mirrored(next(rest)) / examples for _ in self._slots]
        diagonals = {i: next(rest) / examples for i in self._diagonal}
        inputs = [_mirrored(next(rest)) for _ in self._slots]
        products: dict[int, list[Pair]] = {}
        for slot, a, b, rows in zip(self._slots, inputs, outputs, rest, strict=True):
            a /= tf.cast(tf.maximum(rows, 1), a.dtype)
            products.setdefault(slot.block, []).append((b, a) if slot.flipped else (a, b))
        return {i: _merged(x) for i, x in products.items()}, diagonals
