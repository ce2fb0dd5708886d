"""Sums over a batch of sparse tables, such as the per-example gradients of an embedding.

Each table is zero but for a few rows, so the sums can be taken over those rows alone.
"""

import math
from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import ELEMENT_COST
from tapeflow._src.compiler.passes.matching import made_by, uniform_value
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import equal, mul
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.primitives.indexing import ScatterParams, scatter
from tapeflow._src.primitives.layout import full, insert_axes, reshape
from tapeflow._src.primitives.reductions import ReduceParams, reduce_sum


class _Tables(NamedTuple):
    dims: tuple[int, ...]  # Of one table.
    indices: Tensor  # [batch, lookups]
    rows: Tensor  # [batch, lookups, elements of a row]

    def weighted_sum(self, weights: Tensor) -> Tensor:
        rows = mul(self.rows, reshape(weights, (weights.type.size, 1, 1)))
        empty = full((self.dims[0], rows.dims[2]), 0, rows.dtype)
        return reshape(scatter(empty, self.indices, rows, "add"), self.dims)

    def squared_norms(self) -> Tensor:
        """Two rows of an example meet in its table if their indices are equal."""
        products = contract(self.rows, self.rows, tuple("bik"), tuple("bjk"), tuple("bij"))
        meet = equal(insert_axes(self.indices, [1]), insert_axes(self.indices, [2]))
        return reduce_sum(select(meet, products, 0), [1, 2])


def _sparse_tables(x: Tensor) -> _Tables | None:
    node = made_by(x, scatter)
    if not node or node.params != ScatterParams("add", axis=1, batch=1) or not x.dtype.is_floating:
        return None
    start, indices, rows = node.inputs
    count, lookups = x.dims[0], math.prod(indices.dims[1:])
    if uniform_value(start) != 0 or lookups >= x.dims[1]:
        return None
    flat = reshape(rows, (count, lookups, math.prod(x.dims[2:])))
    return _Tables(x.dims[1:], reshape(indices, (count, lookups)), flat)


def weighted_sum_of_sparse_tables(
    _: Primitive, params: ContractParams, x: Symbol, y: Symbol
) -> Tensor | None:
    left, right, out = params.left, params.right, params.out
    for weights, tables, own, labels in ((x, y, left, right), (y, x, right, left)):
        fits = own == labels[:1] and out == labels[1:] and len(labels) == len(tables.dims)
        if fits and (found := _sparse_tables(tables)):
            return found.weighted_sum(weights)
    return None


def sum_of_sparse_tables(_: Primitive, params: ReduceParams, x: Symbol) -> Tensor | None:
    product, axes = made_by(x, mul), params.axes
    if axes == (0,) and (found := _sparse_tables(x)):
        return found.weighted_sum(full(x.dims[:1], 1, x.dtype))
    if not product:
        return None
    for tables, other in (product.inputs, product.inputs[::-1]):
        if tables.dims != x.dims or not (found := _sparse_tables(tables)):
            continue
        if axes == (0,) and other.dims == (x.dims[0], *[1] * len(found.dims)):
            return found.weighted_sum(other)
        cheaper = found.indices.dims[1] ** 2 < ELEMENT_COST * found.dims[0]
        if other is tables and axes == tuple(range(1, len(x.dims))) and cheaper:
            return found.squared_norms()
    return None
