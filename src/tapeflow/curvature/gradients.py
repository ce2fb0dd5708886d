"""Gradients of single examples as sums of outer products, and what can be had of them in that form.

The letters in subscripts are: k, a cotangent of the model's outputs; b, an example; t, a row; g, a
group; i and o, the two sides of a block; q, a vector in parameter space. A *part* is a block, or a
parameter that has none. Lists over the parts have the blocks first.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tapeflow as tf
from tapeflow._src.compiler.passes.guards import as_written
from tapeflow._src.control_flow.loop import run_loop
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.indexing import scatter

_FEW_ELEMENTS = 1 << 15  # In one example's gradients of a block: too little work for a loop's step.


class Basis(NamedTuple):
    """Orthonormal columns for each side of a block, by group. None is the identity."""

    inputs: Tensor | None = None
    outputs: Tensor | None = None

    def rotate(self, blocks: Tensor) -> Tensor:
        """The coordinates in this basis of a stack of values of the block."""
        if self.inputs is not None:
            blocks = contract(self.inputs, blocks, "gij", "qgio", "qgjo")
        if self.outputs is not None:
            blocks = contract(blocks, self.outputs, "qgio", "gop", "qgip")
        return blocks

    def transposed(self) -> Basis:
        return Basis(*(None if x is None else layout.permute(x, (0, 2, 1)) for x in self))


class Outer(NamedTuple):
    """The gradients that some uses give to a block: for each k and b, a sum over t."""

    inputs: Tensor  # btgi, or for lookups the indices bt.
    cotangents: Tensor  # kbtgo
    size: int  # Along i.
    flipped: bool  # Whether i and o are the block's o and i, as in a tied embedding.

    @property
    def is_lookup(self) -> bool:
        return bool(self.inputs.dtype.is_integer)

    @property
    def rows(self) -> int:
        return self.inputs.dims[1]

    def orient(self, x: Tensor) -> Tensor:
        """From the block's order of the last two axes to this one's, or back."""
        return tf.linalg.matrix_transpose(x) if self.flipped else x

    def rotated(self, basis: Basis) -> Outer:
        left, right = basis[::-1] if self.flipped else basis
        inputs, cotangents = self.inputs, self.cotangents
        if left is not None:
            inputs = contract(inputs, left, "btgi", "gij", "btgj")
        if right is not None:
            cotangents = contract(cotangents, right, "kbtgo", "gop", "kbtgp")
        return self._replace(inputs=inputs, cotangents=cotangents)

    def formed(self) -> Tensor:
        """The gradients themselves, as kbgio."""
        if not self.is_lookup:
            return self.orient(contract(self.inputs, self.cotangents, "btgi", "kbtgo", "kbgio"))
        k, b, t, _, o = self.cotangents.dims
        indices, rows = layout.broadcast(self.inputs, (k, b, t)), self.cotangents[:, :, :, 0]
        empty = layout.full((k, b, self.size, o), 0, rows.dtype)
        return self.orient(scatter(empty, indices, rows, "add", 2, 2)[:, :, None])

    def paired(self, other: Outer) -> Tensor:
        """Rows whose sum by input is the product of two gradients, for a lookup or a single row."""
        if self.rows == 1:
            return self.cotangents * other.cotangents
        same = tf.cast(tf.equal(self.inputs[:, :, None], self.inputs[:, None]), other.dtype)
        return self.cotangents * contract(same, other.cotangents, "bts", "kbsgo", "kbtgo")

    @property
    def dtype(self) -> tf.DType:
        return self.cotangents.dtype

    def spread(self, rows: Tensor) -> Tensor:
        """The sum over b and t of the squared inputs times `rows`, which are btgo."""
        if not self.is_lookup:
            return self.orient(contract(tf.square(self.inputs), rows, "btgi", "btgo", "gio"))
        empty = layout.full((self.size, rows.dims[3]), 0, rows.dtype)
        return self.orient(scatter(empty, self.inputs, rows[:, :, 0], "add")[None])

    def through(self, blocks: Tensor, inputs: Tensor) -> Tensor:
        """`inputs`, which are like this one's, times each of a stack of blocks: qbtgo."""
        blocks = self.orient(blocks)
        if self.is_lookup:
            return tf.gather(blocks[:, 0], inputs, axis=1)[:, :, :, None]
        return contract(inputs, blocks, "btgi", "qgio", "qbtgo")


def _stays_factored(outers: Sequence[Outer]) -> bool:
    """Whether the squares of the gradients can be had without forming them."""
    return len(outers) == 1 and (outers[0].is_lookup or outers[0].rows == 1)


def _rotated_if_few(outers: Sequence[Outer], basis: Basis) -> tuple[Sequence[Outer], Basis]:
    """Rotates the rows if that costs less than rotating the gradients. Returns what is left."""
    i, o = outers[0].size, outers[0].cotangents.dims[4]
    if sum(x.rows for x in outers) * (i * i + o * o) < i * o * (i + o):
        return [x.rotated(basis) for x in outers], Basis()
    return outers, basis


def _formed(outers: Sequence[Outer], basis: Basis) -> Tensor:
    """A block's gradients in a basis."""
    outers, basis = _rotated_if_few(outers, basis)
    whole = functools.reduce(tf.add, (x.formed() for x in outers))
    return layout.reshape(basis.rotate(layout.flatten_axes(whole, 0, 2)), whole.dims)


def _summed(x: Tensor, weights: Tensor, axes: int) -> Tensor:
    """The sum over the first one or two axes, k and b, with weights along both."""
    aligned = layout.reshape(weights, (*weights.dims, *[1] * (len(x.dims) - 2)))
    return tf.reduce_sum(aligned * x, list(range(axes)))


def _formed_products(
    ours: Sequence[Outer], theirs: Sequence[Outer], weights: Tensor, basis: Basis
) -> Tensor:
    """The weighted sum of products of gradients. Large ones are formed an example at a time."""
    first = ours[0]
    k, examples, _, groups, width = first.cotangents.dims
    if k * groups * first.size * width < _FEW_ELEMENTS or examples == 1:
        return _summed(_formed(ours, basis) * _formed(theirs, basis), weights, 2)
    is_square = ours is theirs
    sides, rest = zip(*(_rotated_if_few(x, basis) for x in (ours, theirs)), strict=True)
    outers = [*sides[0], *([] if is_square else sides[1])]

    def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        own = [
            x._replace(inputs=inputs[None], cotangents=cotangents[:, None])
            for x, inputs, cotangents in zip(outers, slices[1::2], slices[2::2], strict=True)
        ]
        left = _formed(own[: len(ours)], rest[0])
        right = left if is_square else _formed(own[len(ours) :], rest[1])
        return [state[0], state[1] + _summed(left * right, slices[0][:, None], 2)]

    stacks = [y for x in outers for y in (x.inputs, layout.move_axis(x.cotangents, 1, 0))]
    total = first.orient(layout.full((groups, first.size, width), 0, first.dtype))
    start = [size_constant(examples, tf.int64), total]
    return run_loop(step, start, [tf.transpose(weights), *stacks], examples)[1]


def _each(x: Tensor) -> Tensor:
    """The sum over all axes but the first two."""
    return tf.reduce_sum(x, list(range(2, len(x.dims))))


class Gradients(NamedTuple):
    """A gradient for each k and b."""

    blocks: list[list[Outer]]
    loose: list[Tensor]  # Of the parameters without blocks, each with the axes k and b first.

    def _bases(self, bases: Sequence[Basis] | None) -> Sequence[Basis]:
        return [Basis()] * len(self.blocks) if bases is None else bases

    def formed(self) -> list[Tensor]:
        return [*(_formed(outers, Basis()) for outers in self.blocks), *self.loose]

    def products(
        self, other: Gradients, weights: Tensor, bases: Sequence[Basis] | None = None
    ) -> list[Tensor]:
        """For each part, the weighted sum over k and b of elementwise products, in a basis."""
        parts = []
        for ours, theirs, basis in zip(self.blocks, other.blocks, self._bases(bases), strict=True):
            if _stays_factored(ours):
                left, right = ours[0].rotated(basis), theirs[0].rotated(basis)
                parts.append(left.spread(_summed(left.paired(right), weights, 1)))
            else:
                parts.append(_formed_products(ours, theirs, weights, basis))
        pairs = zip(self.loose, other.loose, strict=True)
        return parts + [_summed(x * y, weights, 2) for x, y in pairs]

    def squared_norms(
        self, scales: Sequence[Tensor] | None = None, bases: Sequence[Basis] | None = None
    ) -> Tensor:
        """For each k and b, the sum of squares in a basis, each times its element of `scales`."""
        terms = []
        for j, (outers, basis) in enumerate(zip(self.blocks, self._bases(bases), strict=True)):
            if not _stays_factored(outers):
                squares = tf.square(_formed(outers, basis))
                terms.append(_each(squares if scales is None else squares * scales[j]))
                continue
            outer = outers[0].rotated(basis)
            inputs = outer.inputs if outer.is_lookup else tf.square(outer.inputs)
            rows = outer.paired(outer)
            if scales is not None:
                rows *= outer.through(scales[j][None], inputs)
            elif not outer.is_lookup:
                rows *= tf.reduce_sum(inputs, -1, keepdims=True)
            terms.append(_each(rows))
        for j, x in enumerate(self.loose, len(self.blocks)):
            terms.append(_each(x * x if scales is None else x * x * scales[j]))
        return tf.add_n(terms)

    def inner_products(self, vectors: Sequence[Tensor]) -> Tensor:
        """qb: those of the first k with vectors, which are given as a stack for each part."""
        terms = []
        for outers, stack in zip(self.blocks, vectors, strict=False):
            for x in outers:
                if x.is_lookup or x.rows == 1 or stack.dims[0] == 1:
                    terms.append(_each(x.through(stack, x.inputs) * x.cotangents[0]))
                else:
                    formed = x.formed()[0]
                    # These sums cancel, so a reordering would fail its guard and be done twice.
                    with as_written():
                        terms.append(contract(stack, formed, "qgio", "bgio", "qb"))
        for gradient, stack in zip(self.loose, vectors[len(self.blocks) :], strict=True):
            left, right = (layout.flatten_axes(x, 1, len(x.dims)) for x in (stack, gradient[0]))
            terms.append(contract(left, right, "qi", "bi", "qb"))
        return tf.add_n(terms)
