"""A matrix whose elements change places along both axes, so that neither could be cut."""

from tapeflow._src.compiler.blocking.planning import is_worth_repeating, trips_of, work
from tapeflow._src.compiler.blocking.untangling.matrices import Matrices
from tapeflow._src.compiler.blocking.untangling.moves import joined, moved, resized
from tapeflow._src.compiler.blocking.untangling.rewrapping import rewrapped
from tapeflow._src.compiler.blocking.untangling.spreads import without_gaps
from tapeflow._src.compiler.passes.matching import checked_indices, elements
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.indexing import gather

_GATHERED = 48  # The work of an element that is loaded alone, in multiply-adds.


def _realigned(matrices: Matrices, node: Node, values: Values) -> Tensor | None:
    primitive, operands = node.primitive, [values[x] for x in node.inputs]
    if not all(x.type.size for x in (*node.inputs, node.output)):
        return None
    if primitive is not layout.slice and not matrices.is_large(node.output):
        return without_gaps(matrices, node, values)
    if primitive is layout.reshape:
        return rewrapped(matrices, node.output, values)
    if primitive in (layout.slice, layout.pad):
        return resized(matrices, node, operands[0])
    if primitive is layout.concat:
        return joined(matrices, node, operands)
    if primitive is gather and len(operands[1].dims) == 1 and not node.params.batch:
        (x, indices), axis = operands, node.params.axis
        if x.dims[axis] != 1:
            return moved(matrices, x, axis, checked_indices(indices, x.dims[axis]))
    return None


def _pays(old: Matrices, new: Matrices, matrix: Symbol) -> bool:
    def share(node: Node) -> float:
        return min(max(map(elements, (*node.inputs, *node.outputs))) / elements(matrix), 1)

    def cost(one: Matrices) -> float:
        gathered = sum(elements(node.output) for node in one.nodes if node.primitive is gather)
        return work(one.nodes, one.processor) + _GATHERED * gathered

    trips = sum(share(node) * trips_of([node]) for node in old.nodes)
    return is_worth_repeating(matrix, cost(old), cost(new), trips, old.processor)


def realign(matrices: Matrices) -> Graph | None:
    """The graph without those moves. None if making the matrices again costs too much."""
    chosen = set(filter(matrices.can_repeat, matrices.nodes))
    changed: list[Symbol] = []

    def visit(node: Node, values: Values) -> Tensor | None:
        found = _realigned(matrices, node, values) if node in chosen else None
        changed.extend(() if found is None else (*node.inputs, node.output))
        return found

    graph = rewrite(matrices.graph, visit)
    if not changed:
        return matrices.graph
    return graph if _pays(matrices, matrices.among(graph), max(changed, key=elements)) else None
