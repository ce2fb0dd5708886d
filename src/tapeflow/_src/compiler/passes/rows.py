"""Adding the gradient of a lookup to a table in place, at the cost of the rows that it touches.

This follows the algebra, which could not tell the result for a sum.
"""

from tapeflow._src.compiler.passes.matching import (
    elements,
    made_by,
    may_fuse,
    scope_of,
    uniform_value,
)
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.indexing import ScatterParams, gather, scatter
from tapeflow._src.primitives.layout import zeros

_PASSES_OVER_ROWS = 4  # What `_add_sums_of_rows` takes beyond a plain scatter.


def _table_and_rows(node: Node) -> tuple[Symbol, Node[ScatterParams]] | None:
    """The operands of an addition, if one of them is a few rows that were scattered into zeros."""
    if node.primitive is not add or not may_fuse(scope_of(node)):
        return None
    for total, sparse in (node.inputs, node.inputs[::-1]):
        made = made_by(sparse, scatter)
        if not made or made.params.how != "add" or scope_of(made) != scope_of(node):
            continue
        start, _, rows = made.inputs
        few = _PASSES_OVER_ROWS * elements(rows) <= elements(total)
        if few and uniform_value(start) == 0 and total.dims == sparse.dims:
            return total, made
    return None


def _add_sums_of_rows(total: Tensor, indices: Tensor, rows: Tensor, at: ScatterParams) -> Tensor:
    """Sums the rows of each index before they meet the total, which would round each one away."""
    before = gather(total, indices, at.axis, at.batch)
    cleared = scatter(total, indices, zeros(rows.type), "set", at.axis, at.batch)
    sums = scatter(cleared, indices, rows, "add", at.axis, at.batch)
    after = add(before, gather(sums, indices, at.axis, at.batch))
    return scatter(sums, indices, after, "set", at.axis, at.batch)


def add_rows_in_place(graph: Graph) -> Graph:
    """Replaces each addition of such rows to a table."""
    plans = {node: found for node in graph.nodes if (found := _table_and_rows(node))}

    def visit(node: Node, values: Values) -> Tensor | None:
        if node not in plans:
            return None
        total, made = plans[node]
        _, indices, rows = made.inputs
        return _add_sums_of_rows(values[total], values[indices], values[rows], made.params)

    return rewrite(graph, visit) if plans else graph
