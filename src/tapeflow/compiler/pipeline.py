"""The order of the passes."""

from tapeflow.core.graph import Graph
from tapeflow.core.primitive import as_list
from tapeflow.core.replay import build, credited_to, replay_node
from tapeflow.core.tensor import Tensor


def optimize(graph: Graph) -> Graph:
    """An equivalent graph for back ends, in which no primitive has an expansion."""
    used = graph.used()

    def expanded(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [values[x] for x in node.inputs]
            with credited_to(node, not node.effectful):
                results = node.primitive.expand(*operands, **node.params)
                if results is NotImplemented:
                    needed = [x in used for x in node.outputs]
                    results = node.primitive.trimmed(operands, node.params, needed)
            if results is NotImplemented:
                replay_node(node, values)
            else:
                values.update(zip(node.outputs, as_list(results), strict=True))
        return [values[x] for x in graph.outputs]

    return build(expanded, graph.input_types, graph.options)
