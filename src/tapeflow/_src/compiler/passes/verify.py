"""A check that a graph is well formed, for use between passes."""

from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.primitive import as_list


class MalformedGraphError(AssertionError):
    """A pass has a bug."""


def verify(graph: Graph, like: Graph | None = None) -> Graph:
    """Checks definitions and types, and that the signature is still that of `like`."""
    defined = set(graph.inputs)
    for node in graph.nodes:
        if not defined.issuperset(node.inputs):
            raise MalformedGraphError(f"{node.primitive} reads a value before it is made:\n{graph}")
        if not defined.isdisjoint(node.outputs):
            raise MalformedGraphError(f"{node.primitive} makes a value again:\n{graph}")
        inferred = as_list(node.primitive.infer([x.type for x in node.inputs], node.params))
        if inferred != [x.type for x in node.outputs]:
            raise MalformedGraphError(f"{node.primitive} should give {inferred}:\n{graph}")
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise MalformedGraphError(f"an output is never made:\n{graph}")
    if like and (graph.input_types, graph.output_types) != (like.input_types, like.output_types):
        raise MalformedGraphError(f"the signature changed from:\n{like}\nto:\n{graph}")
    return graph
