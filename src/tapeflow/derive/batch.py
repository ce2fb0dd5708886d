"""Vectorization: running a graph on a whole batch at once."""

from collections.abc import Sequence

from tapeflow.core.errors import UnimplementedError
from tapeflow.core.graph import Call, Graph
from tapeflow.core.primitive import Invariant, as_list
from tapeflow.core.replay import credited_to, replay_node
from tapeflow.core.tensor import Tensor


def vectorize(
    graph: Graph, inputs: Sequence[Tensor], batched: Sequence[bool], size: int
) -> tuple[list[Tensor], list[bool]]:
    """Calls `graph` on inputs that have a leading axis of `size` where `batched` says so.

    Returns the outputs and which of them have that axis. What does not depend on a batched input
    is computed once.
    """
    values = dict(zip(graph.inputs, inputs, strict=True))
    mapped = {x for x, has_axis in zip(graph.inputs, batched, strict=True) if has_axis}
    for node in graph.nodes:
        if mapped.isdisjoint(node.inputs):
            replay_node(node, values)
            continue
        call = Call([values[x] for x in node.inputs], node.outputs, node.params)
        with credited_to(node, pure=not node.effectful):
            results = node.primitive.batch(call, [x in mapped for x in node.inputs], size)
        if results is NotImplemented:
            raise UnimplementedError(f"cannot vectorize {node.origin or node.primitive}")
        for x, result in zip(node.outputs, as_list(results), strict=False):
            if isinstance(result, Invariant):
                values[x] = result.value
            else:
                values[x] = result
                mapped.add(x)
    return [values[x] for x in graph.outputs], [x in mapped for x in graph.outputs]
