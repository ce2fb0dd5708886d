"""A product writes its result in any order of axes, so a transposition after it can be free."""

from tapeflow._src.compiler.passes.matching import Users, made_by, may_fuse, scope_of, users_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.compiler.passes.sums import is_private, parts_of_sum
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.layout import permute
from tapeflow._src.templates.buckets import typical

_SHORTEST_ROW = 16  # Elements. A product stores shorter rows more slowly than a loop moves them.
_MOST_PRODUCTS = 9  # Beside more products than this, one transposition costs little.


def _has_rows(product: Node[ContractParams], order: tuple[int, ...]) -> bool:
    """Whether the product can store whole vectors along the axis that `order` puts last."""
    last, params = order[-1], product.params
    if last == len(order) - 1:
        return True
    is_batch = params.out[last] in params.left and params.out[last] in params.right
    return not is_batch and typical(product.output.dims[last]) >= _SHORTEST_ROW


def _products(reader: Node, users: Users) -> list[Node[ContractParams]] | None:
    """The contractions that add up to the operand of `reader`, if nothing else needs them."""
    (x,), scope = reader.inputs, scope_of(reader)
    terms = parts_of_sum(root, users)[1] if (root := made_by(x, add)) else [x]
    products = [node for y in terms if (node := made_by(y, contract)) and y.dims == x.dims]
    private = all(is_private(y, scope, users) for y in (x, *terms))
    return products if private and len(products) == len(terms) <= _MOST_PRODUCTS else None


def _permuted(x: Symbol, order: tuple[int, ...], values: Values) -> Tensor:
    node = x.node
    assert node, "it is a contraction or a sum of them"
    if node.primitive is add:
        return add(*(_permuted(y, order, values) for y in node.inputs))
    (a, b), (left, right, out) = node.inputs, node.params
    return contract(values[a], values[b], left, right, [out[i] for i in order])


def permute_in_products(graph: Graph) -> Graph:
    """Replaces each permute that is the only reader of a contraction, or of a sum of them."""
    found = [
        node
        for node in graph.nodes
        if node.primitive is permute
        and made_by(node.inputs[0], contract, add)
        and may_fuse(scope_of(node))
    ]
    users = users_of(graph) if found else {}
    chosen = {
        node
        for node in found
        if (products := _products(node, users))
        and all(_has_rows(product, node.params.order) for product in products)
    }

    def visit(node: Node, values: Values) -> Tensor | None:
        return _permuted(node.inputs[0], node.params.order, values) if node in chosen else None

    return rewrite(graph, visit) if chosen else graph
