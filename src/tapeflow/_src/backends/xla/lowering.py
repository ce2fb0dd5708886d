"""From a graph to StableHLO modules, and to the parts between them that only the host can run."""

import copy
import dataclasses
import textwrap
from typing import NamedTuple

from tapeflow._src.backends.xla import text
from tapeflow._src.backends.xla.builder import Builder, Value
from tapeflow._src.backends.xla.rule_table import RULES
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import TensorType, is_list


class Module(NamedTuple):
    text: str
    can_fail: bool  # If so, it has one more result, which is true if a check failed.


class Part(NamedTuple):
    graph: Graph
    on_host: bool


def is_storable(tensor_type: TensorType) -> bool:
    """Whether XLA has such tensors. It has no strings, and no lists."""
    return not is_list(tensor_type) and tensor_type.dtype.kind in "biufc"


def prepared(graph: Graph) -> Graph:
    """The optimized graph, with the graphs inside its loops and branches optimized too."""

    def prepare(node: Node) -> Node:
        if node.graphs and node.primitive in RULES:
            node = copy.copy(node)
            node.params = node.primitive.with_graphs(node.params, list(map(prepared, node.graphs)))
        return node

    graph = optimize(graph)
    return dataclasses.replace(graph, nodes=list(map(prepare, graph.nodes)))


def is_lowerable(node: Node) -> bool:
    rule = RULES.get(node.primitive)
    # The host also takes empty tensors, which spares every rule their special cases.
    if not rule or not all(
        is_storable(x.type) and x.type.size for x in (*node.inputs, *node.outputs)
    ):
        return False
    return rule.applies(node) and all(is_lowerable(n) for graph in node.graphs for n in graph.nodes)


def lower(graph: Graph) -> Module:
    """The module of a prepared graph whose nodes are all lowerable."""
    builder = Builder(RULES)

    def main(*inputs: Value) -> list[Value]:
        outputs = builder.call(graph, inputs)
        return [*outputs, builder.failed] if builder.failed else outputs

    declared, ops, results = builder.block(graph.input_types, main, "func.return")
    signature = f"({declared}) -> ({text.tensors(x.type for x in results)})"
    function = textwrap.indent(f"func.func @main{signature} {{\n{ops}\n}}", "  ")
    return Module(f"module {{\n{function}\n}}\n", builder.failed is not None)


def _stages(nodes: list[Node], outputs: set[Symbol]) -> list[list[Node]]:
    """Nodes for XLA in the even stages and for the host in the odd ones, each as early as it can.

    Nothing passes an effect. A constant is not sent across, but made again where it is read.
    """
    stages: list[list[Node]] = []
    made_in: dict[Symbol, int] = {}
    constants: dict[Symbol, Node] = {}
    floor = 0
    for node in nodes:
        lowerable = is_lowerable(node)
        if lowerable and not node.inputs and not node.effectful and node.output not in outputs:
            constants[node.output] = node
            continue
        after = len(stages) - 1 if node.effectful else floor
        stage = max(0, after, *(made_in.get(x, 0) for x in node.inputs))
        stage += stage % 2 == lowerable
        floor = stage if node.effectful else floor
        stages += [[] for _ in range(stage + 1 - len(stages))]
        stages[stage] += [*(constants[x] for x in node.inputs if x in constants), node]
        made_in.update(dict.fromkeys(node.outputs, stage))
    return [list(dict.fromkeys(stage)) for stage in stages]


def split(graph: Graph) -> list[Part]:
    """Parts of a prepared graph that, run in order over its own symbols, compute its outputs."""
    parts, needed = [], set(graph.outputs)
    for number, nodes in reversed(list(enumerate(_stages(graph.nodes, needed)))):
        made = dict.fromkeys(x for node in nodes for x in node.outputs)
        inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
        if nodes:
            outputs = [x for x in made if x in needed]
            parts.append(Part(Graph(inputs, nodes, outputs, graph.options), number % 2 == 1))
        needed.update(inputs)
    return parts[::-1]
