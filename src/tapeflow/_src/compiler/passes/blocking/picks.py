"""Picking one element of each row by a mask, which unlike a gather can be cut along the row.

A loss that picks from the rows of a matrix and from its columns leaves no other way to cut it.
"""

from tapeflow._src.compiler.passes.blocking.chains import Chain
from tapeflow._src.compiler.passes.blocking.marks import Label
from tapeflow._src.compiler.passes.matching import checked_indices
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import add, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.primitives.reductions import reduce_sum


def _picks_along(node: Node, chain: Chain, label: Label) -> bool:
    """Whether it gathers one element from each row of a member, or adds to one."""
    if node.primitive is not gather and (node.primitive is not scatter or node.params.how != "add"):
        return False
    table, indices = node.inputs[:2]
    last = len(table.dims) - 1
    part = chain.members.get(table if node.primitive is gather else node.output)
    if not part or not table.dtype.is_floating:
        return False
    along = any(mark.label == label and mark.axis == last for mark in part.marks)
    one_each = all(size == 1 for size in indices.dims[last:])
    return along and one_each and node.params.axis == node.params.batch == last


def with_picks_as_masks(graph: Graph, chain: Chain, label: Label) -> Graph | None:
    """None if nothing picks along that label."""
    picks = {node for node in graph.nodes if _picks_along(node, chain, label)}

    def visit(node: Node, values: Values) -> Tensor | None:
        if node not in picks:
            return None
        table, indices, *added = (values[x] for x in node.inputs)
        *rows, length = table.dims
        places = reshape(checked_indices(indices, length), (*rows, 1))
        picked = equal(iota(length, dtypes.int64), places)
        if added:
            return add(table, select(picked, reshape(added[0], places.dims), 0))
        return reshape(reduce_sum(select(picked, table, 0), [len(rows)]), indices.dims)

    return rewrite(graph, visit) if picks else None
