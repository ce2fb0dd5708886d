"""Computing a traced value outside its trace, to give a new variable its first value."""

from collections.abc import Mapping

from tapeflow._src._native import Executable, Hold, VariableBase, current_trace
from tapeflow._src.dispatch.state import StreamBase, read_variable, write_variable
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.interpreter import replay_node
from tapeflow._src.ir.trace import Trace, reject
from tapeflow._src.ir.types import Tensor


def lift(tensor: Tensor) -> Tensor:
    """Repeats, outside all functions, the ops that made `tensor`. Call it in `init_scope`."""
    if not isinstance(tensor, Symbol) or tensor.trace is current_trace():
        return tensor
    trace = tensor.trace
    if not isinstance(trace, Trace) or not trace.open:
        reject(tensor)
    sources = {symbol: outside for outside, symbol in trace.captures.values()} | trace.arguments
    with Hold(*(x for x in sources.values() if isinstance(x, StreamBase))):
        # Other code may have drawn since the last lift, so later draws go on from where it stopped.
        if current_trace() is None:
            for key, state in trace.reserved.items():
                trace.lifted[state] = read_variable(trace.writes[key][0])
        # The draws are really made, so whatever runs next must not make them again.
        for stream in _evaluate(trace, tensor, sources):
            if id(stream) in trace.writes:
                state = trace.reserved[id(stream)] = trace.writes[id(stream)][1]
                _evaluate(trace, state, sources)
                write_variable(stream, trace.lifted[state])
    return trace.lifted[tensor]


def _evaluate(
    trace: Trace, target: Symbol, sources: Mapping[Symbol, Tensor | VariableBase]
) -> list[VariableBase]:
    """Adds `target` to `trace.lifted`, and returns the random streams that it depends on."""
    roots, nodes, values = {target}, [], trace.lifted
    for node in reversed(trace.nodes):
        if not roots.isdisjoint(node.outputs):
            roots = roots.difference(node.outputs).union(node.inputs)
            nodes.append(node)
    for root in roots - values.keys():
        if root not in sources:
            raise ValueError(
                f"the initial value of a variable depends on {root!r}, which has no value yet; "
                "pass a callable or a value that does not depend on the traced arguments"
            )
        source = sources[root]
        values[root] = read_variable(source) if isinstance(source, VariableBase) else lift(source)
    for node in reversed(nodes):
        if all(x in values for x in node.outputs):
            continue
        if node.dynamic and current_trace() is None:  # Only a trace can stage its function.
            alone = Executable(Graph(list(dict.fromkeys(node.inputs)), [node], list(node.outputs)))
            results = alone(*(values[x] for x in alone.graph.inputs))
            values.update(zip(node.outputs, results, strict=True))
        else:
            replay_node(node, values)
    variables = [x for root in roots if isinstance(x := sources[root], VariableBase)]
    return [x for x in variables if isinstance(x, StreamBase)]
