"""Sums over a batch of sparse tables, such as the per-example gradients of an embedding.

Each table is zero but for a few rows, so the sums can be taken over those rows alone. The rows that
one example adds at one index are summed first, as they are in its table: they may cancel.
"""

import math
from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import ELEMENT_COST, widened
from tapeflow._src.compiler.passes.matching import checked_indices, made_by, uniform_value
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import equal, mul
from tapeflow._src.primitives.constants import iota, size_constant
from tapeflow._src.primitives.contraction import ContractParams
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import ScatterParams, scatter
from tapeflow._src.primitives.layout import (
    PadParams,
    broadcast,
    full,
    insert_axes,
    pad,
    reshape,
    zeros,
)
from tapeflow._src.primitives.reductions import ReduceParams, reduce_min, reduce_sum
from tapeflow._src.primitives.statistics import norm
from tapeflow._src.templates.buckets import typical

_MAX_DEPTH = 4  # Elementwise steps between the tables and their sum.


class _Tables(NamedTuple):
    dims: tuple[int, ...]  # Of one table.
    indices: Tensor  # [batch, lookups]
    rows: Tensor  # [batch, lookups, elements of a row]. Zeros where an index comes again.

    def total(self, weights: Tensor | None = None) -> Tensor:
        rows = widened(self.rows)
        if weights is not None:
            rows = mul(rows, widened(_by_example(weights)))
        empty = full((self.dims[0], rows.dims[2]), 0, rows.dtype)
        return reshape(cast(scatter(empty, self.indices, rows, "add"), self.rows.dtype), self.dims)


def _by_example(x: Tensor) -> Tensor:
    return reshape(x, (x.type.size, 1, 1))


def _scattered(node: Node[ScatterParams]) -> _Tables | None:
    start, given_indices, given_rows = node.inputs
    dims = node.output.dims
    how, axis, batch = node.params.how, node.params.axis, node.params.batch
    if how != "add" or axis != 1 or uniform_value(start) != 0:
        return None
    count, lookups, width = dims[0], math.prod(given_indices.dims[batch:]), math.prod(dims[2:])
    usual, length = typical(lookups), typical(dims[1])
    if not 0 < usual < length or usual**2 >= ELEMENT_COST * length * typical(width):
        return None
    places = checked_indices(given_indices, dims[1])
    indices = broadcast(reshape(places, (count if batch else 1, lookups)), (count, lookups))
    rows = reshape(given_rows, (count, lookups, width))
    meet = equal(insert_axes(indices, [1]), insert_axes(indices, [2]))
    first = reduce_min(select(meet, iota(lookups), lookups), [2])
    return _Tables(dims[1:], indices, scatter(zeros(rows.type), first, rows, "add", 1, 1))


def _padded(node: Node[PadParams]) -> _Tables | None:
    """The gradients of a slice of rows, such as the first few of a table of positions."""
    (rows,), dims, at = node.inputs, node.output.dims, node.params
    others = [axis for axis in range(len(dims)) if axis != 1]
    whole = all(rows.dims[axis] == dims[axis] for axis in others) and set(at.steps) == {1}
    count, lookups = rows.dims[:2]
    if not whole or at.fill != 0 or not 0 < 2 * typical(lookups) <= typical(dims[1]):
        return None
    places = add(iota(lookups, dtypes.int64), size_constant(at.starts[1], dtypes.int64))
    indices = broadcast(reshape(places, (1, lookups)), (count, lookups))
    return _Tables(dims[1:], indices, reshape(rows, (count, lookups, math.prod(dims[2:]))))


def _sparse_tables(x: Tensor, depth: int = 0, any_shape: bool = False) -> _Tables | None:
    """The tables that `x` holds, which may have been cast, squared, scaled or masked.

    With `any_shape`, each may also have been reshaped, as for a norm.
    """
    if any_shape and (view := made_by(x, reshape)) and view.inputs[0].dims[:1] == x.dims[:1]:
        return _sparse_tables(view.inputs[0], depth, any_shape)
    node = made_by(x, scatter, pad, cast, mul, select)
    if not node or not x.dtype.is_floating or len(x.dims) < 2 or depth > _MAX_DEPTH:
        return None
    if node.primitive is scatter:
        return _scattered(node)
    if node.primitive is pad:
        return _padded(node)
    if node.primitive is select and uniform_value(node.inputs[2]) != 0:
        return None
    one_each = (x.dims[0], *[1] * (len(x.dims) - 1))
    whole = {y for y in node.inputs if y.dims and y.dims != one_each}
    if len(whole) != 1 or (source := whole.pop()).dims != x.dims:
        return None
    if not (tables := _sparse_tables(source, depth + 1, any_shape)):
        return None
    operands = [tables.rows if y is source else _by_example(y) for y in node.inputs]
    return tables._replace(rows=node.primitive.bind(*operands, params=node.params))


def weighted_sum_of_sparse_tables(
    _: Primitive, params: ContractParams, x: Symbol, y: Symbol
) -> Tensor | None:
    left, right, out = params.left, params.right, params.out
    for weights, tables, own, labels in ((x, y, left, right), (y, x, right, left)):
        fits = own == labels[:1] and out == labels[1:] and len(labels) == len(tables.dims)
        if fits and (found := _sparse_tables(tables)):
            return found.total(weights)
    return None


def _tables_reduced_whole(x: Symbol, params: ReduceParams) -> _Tables | None:
    return (
        _sparse_tables(x, any_shape=True) if params.axes == tuple(range(1, len(x.dims))) else None
    )


def sum_of_sparse_tables(_: Primitive, params: ReduceParams, x: Symbol) -> Tensor | None:
    if params.axes == (0,) and (found := _sparse_tables(x)):
        return found.total()
    found = _tables_reduced_whole(x, params)
    return reduce_sum(found.rows, [1, 2]) if found else None


def norms_of_sparse_tables(_: Primitive, params: ReduceParams, x: Symbol) -> Tensor | None:
    found = _tables_reduced_whole(x, params)
    return norm(found.rows, [1, 2]) if found else None
