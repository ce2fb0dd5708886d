"""Putting off nodes that are to be replaced by something with other operands."""

import dataclasses
from collections.abc import Mapping, Sequence

from tapeflow._src.ir.graph import Graph, Node, Symbol


def reordered(graph: Graph, needs: Mapping[Node, Sequence[Symbol]]) -> Graph:
    """The graph with each of these nodes, and what follows it, after the values that it needs."""
    last_input = {x for inputs in needs.values() for x in inputs}
    missing = {x for node in graph.nodes for x in node.outputs}
    ordered: list[Node] = []
    waiting: list[Node] = []

    def place(candidates: Sequence[Node], effects_wait: bool) -> list[Node]:
        left = []
        for node in candidates:
            ready = missing.isdisjoint(node.inputs) and missing.isdisjoint(needs.get(node, ()))
            if ready and not (node.effectful and effects_wait):
                ordered.append(node)
                missing.difference_update(node.outputs)
            else:
                left.append(node)
                effects_wait |= node.effectful
        return left

    for node in graph.nodes:
        if place([node], any(other.effectful for other in waiting)):
            waiting.append(node)
        elif not last_input.isdisjoint(node.outputs):
            while len(left := place(waiting, False)) < len(waiting):
                waiting = left
    assert not waiting, "no node needs what follows from it"
    return dataclasses.replace(graph, nodes=ordered)
