"""Turning a graph into a native program."""

from tapeflow._native import Program
from tapeflow.backends.cpu.instructions import INSTRUCTIONS, Site, on_host
from tapeflow.compiler.pipeline import optimize
from tapeflow.core.graph import Graph


def compile_program(graph: Graph) -> Program:
    graph = optimize(graph)
    values = [*graph.inputs, *(x for node in graph.nodes for x in node.outputs)]
    slot, steps = {x: i for i, x in enumerate(values)}, []
    for node in graph.nodes:
        inputs, results = [(slot[x], 0) for x in node.inputs], [slot[x] for x in node.outputs]
        site = Site(node, inputs, [False] * len(inputs), results, compile_program)
        steps.append(INSTRUCTIONS.get(node.primitive, on_host)(site))
    outputs = [(slot[x], 0) for x in graph.outputs]
    return Program(len(slot), graph.input_types, [], steps, outputs, graph.output_types, False)
