"""Computing only the part of a contraction that is read."""

from typing import Any

from tapeflow._src.compiler.passes.factors import Factor, aligned, labelled, underlying
from tapeflow._src.compiler.passes.rewriting import made_by, may_fuse, rewrite, scope_of, users_of
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.contraction import contract


def _share_read(x: Symbol, users: dict[Symbol, list[Any]]) -> float:
    """How much of `x` its readers take in all, where 1 is the whole of it once."""
    total = 0.0
    for user in users[x]:
        if user and user.primitive in (layout.reshape, layout.permute):
            total += _share_read(user.output, users)
        else:
            sliced = user and user.primitive is layout.slice
            total += user.output.type.size / x.type.size if sliced else 1
    return total


def _source(node: Node) -> Factor | None:
    """The contraction that a slice takes from, labelled by the axes of the slice."""
    if node.primitive is not layout.slice or not node.output.type.size:
        return None
    x = node.inputs[0]
    factor = underlying(labelled(x, range(len(x.dims))))
    inner = made_by(factor.tensor, contract)
    together = inner and scope_of(inner) == scope_of(node) and may_fuse(scope_of(node))
    return factor if together and factor.tensor.type.size == x.type.size else None


def slice_operands(graph: Graph) -> Graph:
    """A slice of a contraction is a contraction of slices, which pays if some is left unread."""
    sources = {node: factor for node in graph.nodes if (factor := _source(node))}
    users = users_of(graph) if sources else {}
    sources = {node: f for node, f in sources.items() if _share_read(f.tensor, users) <= 0.8}

    def visit(node: Node, values: dict[Symbol, Any]) -> Any:
        if node not in sources:
            return None
        source = sources[node]
        inner, cut = source.tensor.node, node.params
        region = list(zip(cut.dims, cut.starts, cut.steps, strict=True))
        taken = {a: region[axis] for a, axis in zip(inner.params.out, source.axes, strict=True)}
        operands = []
        for x, side in zip(inner.inputs, (inner.params.left, inner.params.right), strict=True):
            labels = zip(side, x.dims, strict=True)
            parts = [taken.get(label, (size, 0, 1)) for label, size in labels]
            operands.append(
                layout.slice(values[x], *zip(*parts, strict=True)) if parts else values[x]
            )
        result = contract.bind(*operands, params=inner.params)
        return aligned(labelled(result, source.axes), range(len(region)))

    return rewrite(graph, visit) if sources else graph
