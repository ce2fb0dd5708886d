"""A product writes its result in any order of axes, so a transposition after it can be free."""

from tapeflow._src.compiler.passes.matching import made_by, may_fuse, scope_of, users_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.layout import permute
from tapeflow._src.templates.buckets import typical

_SHORTEST_ROW = 16  # Elements. A product stores shorter rows more slowly than a loop moves them.


def _has_rows(product: Node[ContractParams], order: tuple[int, ...]) -> bool:
    """Whether the product can store whole vectors along the axis that `order` puts last."""
    last, params = order[-1], product.params
    if last == len(order) - 1:
        return True
    is_batch = params.out[last] in params.left and params.out[last] in params.right
    return not is_batch and typical(product.output.dims[last]) >= _SHORTEST_ROW


def permute_in_products(graph: Graph) -> Graph:
    """Replaces each permute that is the only reader of a contraction."""
    found = {
        node: product
        for node in graph.nodes
        if node.primitive is permute
        and (product := made_by(node.inputs[0], contract))
        and scope_of(product) == scope_of(node)
        and may_fuse(scope_of(node))
    }
    users = users_of(graph) if found else {}
    chosen = {
        node: product
        for node, product in found.items()
        if users[product.output] == [node] and _has_rows(product, node.params.order)
    }

    def visit(node: Node, values: Values) -> Tensor | None:
        if (product := chosen.get(node)) is None:
            return None
        (x, y), (left, right, out) = product.inputs, product.params
        return contract(values[x], values[y], left, right, [out[i] for i in node.params.order])

    return rewrite(graph, visit) if chosen else graph
