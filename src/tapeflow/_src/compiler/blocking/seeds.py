"""Finding the nodes that make a pairwise matrix."""

from collections.abc import Iterator

from tapeflow._src.compiler.passes.matching import elements, may_fuse, scope_of, uniform_value
from tapeflow._src.ir.graph import Node
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.templates.buckets import typical

FEWEST_ELEMENTS = 1 << 21  # A smaller matrix stays in the cache, and is left to the tiler.
FEW = 16  # So many times fewer elements than a matrix, or than its axis, are no longer one.


def _is_join(node: Node) -> bool:
    joins = node.primitive is contract or isinstance(node.primitive, Elementwise)
    if not joins or len(node.inputs) != 2:
        return False
    return node.inputs[0].type is not node.output.type is not node.inputs[1].type


def is_sparse(node: Node | None) -> bool:
    """Whether it puts single elements among equal ones, as the cotangent of a few picks does."""
    if node and node.primitive is reshape:
        node = node.inputs[0].node
    while node and node.primitive is scatter and node.params.axis == len(node.output.dims) - 1:
        table, _, updates = node.inputs
        if uniform_value(table) is not None:
            return FEW * elements(updates) <= elements(table)
        node = table.node
    return False


def operand_size(seed: Node) -> int:
    if is_sparse(seed):
        return max(map(typical, seed.output.dims), default=1)
    return max(map(elements, seed.inputs))


def seeds(nodes: list[Node], fewest: int = 0) -> Iterator[Node]:
    """The nodes that make a large matrix from much smaller operands, largest first."""
    found = [
        node
        for node in nodes
        if (_is_join(node) or is_sparse(node))
        and elements(node.output) >= max(FEWEST_ELEMENTS, fewest, 2 * operand_size(node))
    ]
    found.sort(key=lambda n: (-elements(n.output), n.primitive is not contract, is_sparse(n)))
    return (node for node in found if may_fuse(scope_of(node)))
