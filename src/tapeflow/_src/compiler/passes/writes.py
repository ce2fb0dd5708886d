"""Ordering the writes to tables in the body of a loop or a branch."""

import dataclasses

from tapeflow._src.control_flow.lists import add_item, put_item
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.primitives.indexing import scatter


def writing_late(graph: Graph) -> Graph:
    """Puts off each write to a table until its result is needed, so that reads of the old table
    come first and the write can be made in place."""
    nodes: list[Node] = []
    waiting: list[Node] = []
    for node in graph.nodes:
        if node.primitive in (scatter, put_item, add_item):
            waiting.append(node)
            continue
        due = Graph([], waiting, list(node.inputs)).pruned().nodes
        waiting = [write for write in waiting if write not in due]
        nodes += [*due, node]
    return dataclasses.replace(graph, nodes=nodes + waiting)
