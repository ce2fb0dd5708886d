"""Which inputs of a graph each of its outputs is connected to."""

from collections.abc import Collection, Container
from typing import NamedTuple

from tapeflow._src._native import Executable
from tapeflow._src.ir.graph import Graph, Node, Symbol

_NOTHING: frozenset[int] = frozenset()


class Link(NamedTuple):
    """The positions of the inputs that one output is connected to."""

    depends: frozenset[int]  # It has derivatives in these.
    tied: frozenset[int]  # A path from these passes through a tie: see primitives/ties.py.


_UNLINKED = Link(_NOTHING, _NOTHING)


def anchors_of(node: Node) -> Collection[int]:
    """The inputs that a node's outputs are tied to. A tie in a body counts for all of them."""
    if any(anchors_of(inner) for graph in node.graphs for inner in graph.nodes):
        return range(len(node.inputs))
    own: Collection[int] = node.primitive.anchors(node)
    return own


def moved_outputs(node: Node, moving: Container[Symbol]) -> list[Symbol]:
    """The outputs that have a derivative in an input which is among `moving`."""
    flags = [x in moving for x in node.inputs]
    if not any(flags):
        return []
    pairs = zip(node.outputs, node.primitive.depends(node), strict=True)
    return [y for y, used in pairs if y.dtype.differentiable and any(flags[i] for i in used)]


def links(graph: Graph) -> list[Link]:
    """The link of each output."""
    found = {
        x: Link(frozenset([i]), _NOTHING)
        for i, x in enumerate(graph.inputs)
        if x.dtype.differentiable
    }
    for node in graph.nodes:
        if found.keys().isdisjoint(node.inputs):
            continue
        inputs = [found.get(x, _UNLINKED) for x in node.inputs]
        anchored = _NOTHING.union(*(part for i in anchors_of(node) for part in inputs[i]))
        for y, used in zip(node.outputs, node.primitive.depends(node), strict=True):
            if y.dtype.differentiable:
                found[y] = Link(
                    _NOTHING.union(*(inputs[i].depends for i in used)),
                    anchored.union(*(inputs[i].tied for i in used)),
                )
    return [found.get(y, _UNLINKED) for y in graph.outputs]


def links_of(executable: Executable) -> tuple[bytes, bytes]:
    """An executable's links as the native tape reads them, cached under the key None.

    They are two tables, of `depends` and of `tied`, with a row for each output and a flag in it for
    each input. The second is empty if it would hold no flag that is set.
    """
    executable = executable.generic or executable
    known: tuple[bytes, bytes] | None = executable.derived.get(None)
    if known is None:
        rows, inputs = links(executable.graph), range(len(executable.graph.inputs))
        depends = bytes(i in row.depends for row in rows for i in inputs)
        tied = bytes(i in row.tied for row in rows for i in inputs)
        known = executable.derived[None] = depends, tied if any(tied) else b""
    return known
