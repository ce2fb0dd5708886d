"""From a graph to StableHLO modules, and to the parts between them that only the host can run."""

import copy
import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapeflow._src.backends.xla import tables, text
from tapeflow._src.backends.xla.builder import FLAG, Builder, Rule, Value
from tapeflow._src.backends.xla.layout import unless_failed
from tapeflow._src.backends.xla.rule_table import RULES
from tapeflow._src.compiler.passes.guards import AS_WRITTEN
from tapeflow._src.compiler.passes.matching import scope_of
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.control_flow.loop import loop
from tapeflow._src.control_flow.signature import LoopSignature
from tapeflow._src.ir.graph import Graph, Node, Rules, Symbol, all_nodes
from tapeflow._src.ir.types import TensorType, is_list
from tapeflow._src.primitives.numerics import alarm
from tapeflow._src.runtime.settings import settings


class Module(NamedTuple):
    text: str
    can_fail: bool  # If so, it has one more result, which is true if a check failed.


class Part(NamedTuple):
    graph: Graph
    on_host: bool


def is_storable(tensor_type: TensorType) -> bool:
    """Whether XLA has such tensors. It has no strings, and no lists."""
    return not is_list(tensor_type) and tensor_type.dtype.kind in "biufc"


def loops_in(graph: Graph) -> list[LoopSignature]:
    return [node.params.signature for node in all_nodes(graph) if node.primitive is loop]


def prepared(graph: Graph) -> Graph:
    """The optimized graph, with the graphs inside its loops and branches optimized too."""

    def prepare(node: Node) -> Node:
        if node.graphs and node.primitive in RULES:
            node = copy.copy(node)
            node.params = node.primitive.with_graphs(node.params, list(map(prepared, node.graphs)))
        return node

    graph = optimize(graph)
    return dataclasses.replace(graph, nodes=list(map(prepare, graph.nodes)))


class Target:
    """What a device can do with one prepared graph."""

    def __init__(self, graph: Graph, rules: Mapping[Rules, Rule]) -> None:
        self.rules = rules
        # Moving a list costs as much as all its items, which only a loop makes up for.
        self.takes_lists = bool(loops_in(graph))
        # A guard allows for the rounding of its dtype, and would pass a coarser result.
        is_guarded = any(scope_of(node) is AS_WRITTEN for node in all_nodes(graph))
        self.tensor_float_32 = settings.tensor_float_32 and not is_guarded

    def _holds(self, value_type: TensorType) -> bool:
        if is_list(value_type):
            return self.takes_lists and tables.is_tabular(value_type)
        # The host also takes empty tensors, which spares every rule their special cases.
        return is_storable(value_type) and value_type.size > 0

    def can_run(self, node: Node) -> bool:
        # An alarm that fires in a module makes the host repeat it, so only inner ones go there.
        return node.primitive is not alarm and self._can_write(node)

    def _can_write(self, node: Node) -> bool:
        types = [x.type for x in (*node.inputs, *node.outputs)]
        if not all(map(self._holds, types)):
            return False
        if any(map(is_list, types)):
            has_rule = tables.has_rule(node)
        else:
            has_rule = node.primitive in self.rules and self.rules[node.primitive].applies(node)
        return has_rule and all(self._can_write(n) for graph in node.graphs for n in graph.nodes)


def lower(
    graph: Graph, target: Target, updated: Sequence[int] = (), follows: bool = False
) -> Module:
    """The module of a graph that has no lists, and whose nodes the target can run.

    The last outputs take the buffers of the `updated` inputs, and their values too if a check
    fails. A module that `follows` others takes one more argument: whether one of those has failed.
    """
    builder, count = Builder(target.rules, target.tensor_float_32), len(graph.inputs)
    first = len(graph.outputs) - len(updated)

    def main(*inputs: Value) -> list[Value]:
        builder.failed = inputs[count] if follows else None
        outputs = builder.call(graph, inputs[:count])
        if failed := builder.failed:
            for j, i in enumerate(updated, first):
                outputs[j] = unless_failed(builder, failed, outputs[j], inputs[i])
        return [*outputs, failed] if failed and builder.has_checks else outputs

    types = [*graph.input_types, FLAG] if follows else graph.input_types
    declared, ops, results = builder.block(types, main, "func.return")
    for j, i in enumerate(updated, first):
        declared[i] += f" {{tf.aliasing_output = {j} : i32}}"
    signature = f"({', '.join(declared)}) -> ({text.tensors(x.type for x in results)})"
    function = textwrap.indent(f"func.func @main{signature} {{\n{ops}\n}}", "  ")
    return Module(f"module {{\n{function}\n}}\n", builder.has_checks)


def _stages(nodes: list[Node], outputs: set[Symbol], target: Target) -> list[list[Node]]:
    """Nodes for XLA in the even stages and for the host in the odd ones, each as early as it can.

    Nothing passes an effect. A constant is not sent across, but made again where it is read.
    """
    stages: list[list[Node]] = []
    made_in: dict[Symbol, int] = {}
    constants: dict[Symbol, Node] = {}
    floor = 0
    for node in nodes:
        lowerable = target.can_run(node)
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


def split(graph: Graph, target: Target) -> list[Part]:
    """Parts of a prepared graph that, run in order over its own symbols, compute its outputs."""
    parts, needed = [], set(graph.outputs)
    for number, nodes in reversed(list(enumerate(_stages(graph.nodes, needed, target)))):
        made = dict.fromkeys(x for node in nodes for x in node.outputs)
        inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
        if nodes:
            outputs = [x for x in made if x in needed]
            parts.append(Part(Graph(inputs, nodes, outputs, graph.options), number % 2 == 1))
        needed.update(inputs)
    return parts[::-1]
