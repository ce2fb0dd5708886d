"""Turning the part of a tf.Graph that a run needs into an executable."""

import dataclasses
from collections.abc import Sequence

from tapeflow._src._native import VariableBase
from tapeflow._src.deferred.barriers import latest_value
from tapeflow._src.dispatch.transactions import Transaction, plan_transaction
from tapeflow._src.graph_mode.operation import Element, Operation, describe
from tapeflow._src.graph_mode.trace import GraphTrace
from tapeflow._src.ir.graph import Node, Options, Symbol
from tapeflow._src.ir.interpreter import Values, replay_node
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.util.errors import InvalidArgumentError


@dataclasses.dataclass
class Plan:
    """What a session runs for one combination of fetches and feeds.

    The transaction returns the fetched tensors, and assigns `writes`.
    """

    transaction: Transaction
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
            pending += operation.control_inputs
            for node in operation._effects:
                # A callback may have no result. An effect whose result is fed does not run.
                if node.outputs:
                    pending.append(node.output)
                else:
                    nodes.add(node)
                    pending += node.inputs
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
    outside = {symbol: value for value, symbol in trace.captures.values()}
    with Trace(inherit=False) as run:
        fed = {x: run.placeholder(fed_type) for x, fed_type in feeds.items()}
        values: Values = dict(fed)

        def read(symbols: Sequence[Symbol]) -> list[Tensor]:
            for x in symbols:
                if isinstance(source := outside.get(x), VariableBase):
                    values[x] = latest_value(run, source)
                elif source is not None:
                    values[x] = run.capture(source)
            return [values[x] for x in symbols]

        for node in nodes:
            read(node.inputs)
            replay_node(node, values)
            values.update((x, fed[x]) for x in node.outputs if x in fed)
            if node in trace.assignments:
                run.assign(trace.assignments[node], values[node.output])
        ir_graph = run.graph(read(results))
        sources = [*feeds, *(value for value, _ in run.captures.values())]
        writes = [variable for variable, _ in run.writes.values()]
    ir_graph.options = Options(specialize=True)
    # A variable that is not read, or is assigned first, needs no value.
    ir_graph, used = ir_graph.without_unused_inputs()
    sources = [sources[i] for i in used]
    return Plan(plan_transaction(ir_graph, sources, writes), sources, writes)
