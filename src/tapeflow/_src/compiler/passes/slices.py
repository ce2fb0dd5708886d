"""Computing only the part of a contraction that is read."""

from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import aligned, labelled, underlying
from tapeflow._src.compiler.passes.matching import (
    Users,
    elements,
    made_by,
    may_fuse,
    scope_of,
    users_of,
)
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.contraction import ContractParams, contract

_MOST_READ = 0.8  # If more of a result is read, one large contraction beats several smaller ones.


class _Source(NamedTuple):
    """The contraction that a slice takes from."""

    node: Node[ContractParams]
    axes: tuple[int | None, ...]  # The axis of the slice that each axis of its result becomes.


def _share_read(x: Symbol, users: Users) -> float:
    """How much of `x` its readers take in all, where 1 is the whole of it once."""
    total = 0.0
    for user in users[x]:
        if user and user.primitive in (layout.reshape, layout.permute):
            total += _share_read(user.output, users)
        elif user and user.primitive is layout.slice:
            total += elements(user.output) / elements(x)
        else:
            total += 1
    return total


def _source(node: Node) -> _Source | None:
    if node.primitive is not layout.slice or not node.output.type.size:
        return None
    x = node.inputs[0]
    factor = underlying(labelled(x, range(len(x.dims))))
    inner = made_by(factor.tensor, contract)
    if not inner or scope_of(inner) != scope_of(node) or not may_fuse(scope_of(node)):
        return None
    return _Source(inner, factor.axes) if inner.output.type.size == x.type.size else None


def slice_operands(graph: Graph) -> Graph:
    """A slice of a contraction is a contraction of slices, which pays if some is left unread."""
    sources = {node: source for node in graph.nodes if (source := _source(node))}
    users = users_of(graph) if sources else {}
    sources = {n: s for n, s in sources.items() if _share_read(s.node.output, users) <= _MOST_READ}

    def visit(node: Node[layout.SliceParams], values: Values) -> Tensor | None:
        if node not in sources:
            return None
        source = sources[node]
        inner, cut = source.node, node.params
        region = list(zip(cut.dims, cut.starts, cut.steps, strict=True))
        pairs = zip(inner.params.out, source.axes, strict=True)
        taken = {label: region[axis] for label, axis in pairs if axis is not None}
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
