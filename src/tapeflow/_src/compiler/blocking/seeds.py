"""Finding the nodes that make a pairwise matrix."""

from collections.abc import Iterator

from tapeflow._src.compiler.passes.matching import elements, may_fuse, scope_of
from tapeflow._src.ir.graph import Node
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import Elementwise

FEWEST_ELEMENTS = 1 << 21  # A smaller matrix stays in the cache, and is left to the tiler.


def seeds(nodes: list[Node], fewest: int = 0) -> Iterator[Node]:
    """The nodes that make a large matrix from much smaller operands, largest first."""
    joins = [
        node
        for node in nodes
        if len(node.inputs) == 2
        and (node.primitive is contract or isinstance(node.primitive, Elementwise))
        and node.inputs[0].type is not node.output.type is not node.inputs[1].type
        and elements(node.output)
        >= max(FEWEST_ELEMENTS, fewest, *(2 * elements(x) for x in node.inputs))
    ]
    joins.sort(key=lambda node: (-elements(node.output), node.primitive is not contract))
    return (node for node in joins if may_fuse(scope_of(node)))
