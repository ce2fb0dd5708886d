"""Turning the part of a tf.Graph that a run needs into an executable."""

import dataclasses
from collections.abc import Sequence

from tapeflow._src._native import Executable, VariableBase
from tapeflow._src.graph_mode.operation import Element, Operation, describe
from tapeflow._src.graph_mode.trace import GraphTrace
from tapeflow._src.ir.graph import Node, Options, Symbol
from tapeflow._src.ir.interpreter import Values, build, replay_node
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.util.errors import InvalidArgumentError


@dataclasses.dataclass
class Plan:
    """What a session runs for one combination of fetches and feeds.

    The executable returns the fetched tensors, and then a new value for each of `writes`.
    """

    executable: Executable
    sources: list[Source]  # Its arguments: fed symbols, variables and eager tensors.
    writes: list[VariableBase]


def _needed_nodes(
    trace: GraphTrace, fetches: Sequence[Symbol | Operation], fed: set[Symbol]
) -> list[Node]:
    """What the fetches depend on, with the effects and control inputs of those operations."""
    nodes, reached, started = set(), set(), set()
    pending = list(fetches)
    while pending:
        item = pending.pop()
        if item in reached or item in fed:
            continue
        reached.add(item)
        if isinstance(item, Operation):
            operation = item
            pending += [x for node in item._nodes for x in node.outputs] + item._outputs
        elif item not in trace.producers:
            continue  # An eager tensor or a variable, which the session supplies.
        elif item.node is None:
            raise InvalidArgumentError(
                f"you must feed a value for placeholder tensor {describe(item)}"
            )
        else:
            operation = trace.producers[item]
            nodes.add(item.node)
            pending += item.node.inputs
        if operation not in started:
            started.add(operation)
            pending += operation.control_inputs + [node.output for node in operation._effects]
    return [node for node in trace.nodes if node in nodes]


def make_plan(
    trace: GraphTrace, fetches: Sequence[Element], feeds: dict[Symbol, TensorType]
) -> Plan:
    """Nodes run in the order of their making, so a read sees the assignments made before it."""
    for x in feeds:
        if trace.known.get(x) is not None:
            raise ValueError(f"{describe(x)} may not be fed: its value is built into the graph")
    wanted = [trace.capture(x) if isinstance(x, VariableBase) else x for x in fetches]
    nodes = _needed_nodes(trace, wanted, set(feeds))
    results = [x for x in wanted if not isinstance(x, Operation)]
    targets = {n: trace.capture(trace.assignments[n]) for n in nodes if n in trace.assignments}
    outside = {symbol: value for value, symbol in trace.captures.values()}
    written = list(dict.fromkeys(targets.values()))
    inputs = [*feeds, *outside]

    def run(*tensors: Tensor) -> list[Tensor]:
        values: Values = dict(zip(inputs, tensors, strict=True))
        fed = {x: values[x] for x in feeds}
        for node in nodes:
            replay_node(node, values)
            values.update((x, fed[x]) for x in node.outputs if x in fed)
            if node in targets:
                values[targets[node]] = values[node.output]
        return [values[x] for x in (*results, *written)]

    ir_graph = build(run, [*feeds.values(), *(x.type for x in outside)], Options(specialize=True))
    # A variable that is not read, or is assigned first, needs no value.
    ir_graph, used = ir_graph.without_unused_inputs()
    sources = [*feeds, *outside.values()]
    return Plan(Executable(ir_graph), [sources[i] for i in used], [outside[x] for x in written])
