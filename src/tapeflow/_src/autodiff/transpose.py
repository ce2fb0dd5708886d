"""A primitive's vjp from its jvp, which is linear in the tangents and so has a transpose."""

from collections.abc import Sequence

from tapeflow._src.autodiff.jvp import node_jvp
from tapeflow._src.ir.graph import Call, Node, Rules, Symbol
from tapeflow._src.ir.primitive import Tangents, given
from tapeflow._src.ir.trace import Trace, active_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import accumulate
from tapeflow._src.primitives.reductions import sum_to

Cotangents = dict[Tensor, Tensor]  # What has been gathered so far for each symbol.


def add_cotangent(sums: Cotangents, x: Tensor, cotangent: Tensor | None) -> None:
    if cotangent is not None:
        sums[x] = accumulate(sums[x], cotangent) if x in sums else cotangent


def _take_linear_nodes(trace: Trace, start: int, linear: set[Tensor]) -> list[Node]:
    """Takes the nodes that depend on `linear` out of the trace, and adds their outputs to it."""
    taken, staged = [], trace.nodes[start:]
    del trace.nodes[start:]
    for node in staged:
        if linear.isdisjoint(node.inputs):
            trace.nodes.append(node)
        else:
            linear.update(node.outputs)
            taken.append(node)
    return taken


def transposed_jvp(
    primitive: Rules, call: Call, cotangents: Tangents, wanted: Sequence[bool]
) -> Tangents:
    """Stages the jvp on tangents that have no value, then walks its linear nodes backwards."""
    trace = active_trace()
    tangents = [
        Symbol(x.type, trace) if w else None for x, w in zip(call.inputs, wanted, strict=True)
    ]
    start = len(trace.nodes)
    results = node_jvp(primitive, call, tangents)
    linear = set(given(tangents))
    nodes = _take_linear_nodes(trace, start, linear)

    sums: Cotangents = {}
    for result, cotangent in zip(results, cotangents, strict=True):
        if result is not None:
            add_cotangent(sums, result, cotangent)
    for node in reversed(nodes):
        if (cotangent := sums.pop(node.output, None)) is None:
            continue
        for index, x in enumerate(node.inputs):
            if x in linear:
                adjoint = node.primitive.transpose(node, cotangent, index)
                add_cotangent(sums, x, sum_to(adjoint, x.dims))
    return [None if t is None else sums.get(t) for t in tangents]
