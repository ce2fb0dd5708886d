"""Reverse mode, derived from forward mode: take a node's jvp, then transpose it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tapeflow._src._native as _native
from tapeflow._src._native import Executable, VariableBase
from tapeflow._src.autodiff.dependence import moved_outputs
from tapeflow._src.autodiff.residuals import costly_values
from tapeflow._src.autodiff.sparse_cotangents import rows_of
from tapeflow._src.autodiff.transpose import Cotangents, add_cotangent, transposed_jvp
from tapeflow._src.ir.graph import Call, Graph, Node, Rules, Symbol
from tapeflow._src.ir.interpreter import attributed_to, build, recompute, replay_node
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.elementwise import accumulate
from tapeflow._src.templates.instances import derive

# How the native sweep describes each input and output of a tape entry. An input that has a
# cotangent already gets it back with the new part added, in place where that is possible.
_ABSENT, _WANTED, _HAS_COTANGENT = range(3)


# The input that a result of a backward pass is for. One that comes with its type has two results:
# some rows of its cotangent, and their indices.
_Target = int | tuple[int, TensorType]


class Backward(NamedTuple):
    """The backward pass of an executable for certain states, as the native sweep reads it."""

    executable: Executable
    # Its arguments' positions in (inputs, outputs, cotangents of inputs, cotangents of outputs).
    picks: tuple[int, ...]
    targets: tuple[_Target, ...]


def node_vjp(
    primitive: Rules, call: Call, cotangents: Tangents, wanted: Sequence[bool]
) -> Tangents:
    """The cotangent of each wanted input of one call. Needs a trace that has no recorders."""
    found = primitive.vjp(call, cotangents, wanted)
    if found is NotImplemented:
        return transposed_jvp(primitive, call, cotangents, wanted)
    return found


def _active_nodes(graph: Graph, wanted: Sequence[bool]) -> tuple[list[Node], set[Symbol]]:
    """The nodes and values that depend differentiably on the wanted inputs."""
    active = {x for x, w in zip(graph.inputs, wanted, strict=True) if w and x.dtype.differentiable}
    nodes = []
    for node in graph.nodes:
        if moved := moved_outputs(node, active):
            active.update(moved)
            nodes.append(node)
    return nodes, active


def pull_back(
    graph: Graph,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | None,
    cotangents: Tangents,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The cotangents of a call's inputs, with None for zero. Values not given are recomputed.

    Call it in a trace that has no recorders, which must not see the tangents that stand in.
    """
    values = recompute(graph, inputs, outputs)
    nodes, active = _active_nodes(graph, wanted)
    sums: Cotangents = {}
    for x, cotangent in zip(graph.outputs, cotangents, strict=True):
        if x in active:
            add_cotangent(sums, x, cotangent)
    for node in reversed(nodes):
        incoming = [sums.pop(x, None) for x in node.outputs]
        if all(c is None for c in incoming):
            continue
        call = Call(
            [values[x] for x in node.inputs], [values[x] for x in node.outputs], node.params
        )
        needed = [x in active for x in node.inputs]
        with attributed_to(node):
            if node.primitive.adds_in_place:
                totals = [sums.pop(x, None) for x in node.inputs]
                found = node.primitive.vjp_onto(call, incoming, needed, totals)
            else:
                found = node_vjp(node.primitive, call, incoming, needed)
            for x, cotangent, need in zip(node.inputs, found, needed, strict=True):
                add_cotangent(sums, x, cotangent if need else None)
    return [sums.get(x) for x in graph.inputs]


def _backward_graph(
    graph: Graph, states: bytes, rows_apart: bool
) -> tuple[Graph, tuple[int, ...], tuple[_Target, ...]]:
    """The graph of a `Backward`, with its picks and targets.

    With `rows_apart`, a cotangent that lookups alone gave comes as rows and their indices.
    """
    count, total = len(graph.inputs), len(states)
    targets: list[_Target] = []

    def backward(*values: Tensor) -> list[Tensor]:
        pairs = zip(values[total:], states, strict=True)
        sums = [c if state == _HAS_COTANGENT else None for c, state in pairs]
        wanted = [state != _ABSENT for state in states[:count]]
        found = pull_back(graph, values[:count], values[count:total], sums[count:], wanted)
        results: list[Tensor] = []
        for i, cotangent in enumerate(found):
            sparse = rows_apart and sums[i] is None
            if sparse and cotangent is not None and (rows := rows_of(cotangent)):
                targets.extend([(i, cotangent.type)] * len(rows))
                results.extend(part for pair in rows for part in pair)
            elif cotangent is not None:
                targets.append(i)
                so_far = sums[i]
                results.append(cotangent if so_far is None else accumulate(so_far, cotangent))
        return results

    types = 2 * (graph.input_types + graph.output_types)
    return *build(backward, types, graph.options).without_unused_inputs(), tuple(targets)


def derive_backward(executable: Executable, key: bytes) -> Backward:
    """Derives and caches a backward pass. The key is the states, and then whether it is eager.

    In a trace cotangents stay dense, since their rows can still be found in the graph afterwards.
    """

    def backward(forward: Executable) -> Backward:
        graph, picks, targets = _backward_graph(forward.graph, key[:-1], bool(key[-1]))
        return Backward(Executable(graph), picks, targets)

    entry = executable.derived[key] = derive(executable, key, backward, "backward pass")
    return entry


def call_backward(
    executable: Executable,
    inputs: Sequence[Tensor | VariableBase],
    outputs: Sequence[Tensor],
    cotangents: Tangents,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Stages the cached backward pass of one node, where recorders see it. None stands for zero."""
    key = bytes(
        [_WANTED if w else _ABSENT for w in wanted]
        + [_ABSENT if c is None else _HAS_COTANGENT for c in cotangents]
        + [False]
    )
    backward, picks, targets = executable.derived.get(key) or derive_backward(executable, key)
    values = (*inputs, *outputs, *[None] * len(inputs), *cotangents)
    arguments = [x for i in picks if (x := values[i]) is not None]
    found = dict(zip(targets, backward(*arguments), strict=True))
    return [found.get(i) for i in range(len(inputs))]


def _values_read(graph: Graph, seeded: int) -> set[int] | None:
    """The inputs and outputs that any backward pass from the first `seeded` outputs may read."""
    count = len(graph.inputs)
    states = (
        [_WANTED] * count + [_HAS_COTANGENT] * seeded + [_ABSENT] * (len(graph.outputs) - seeded)
    )
    try:
        return set(_backward_graph(graph, bytes(states), rows_apart=False)[1])
    except Exception:  # A derivative is missing or faulty, which only matters if it is asked for.
        return None


def _exposing_residuals(graph: Graph) -> Graph:
    """The graph in which loops and other such nodes return what their vjp needs."""
    if all(node.primitive.cacheable for node in graph.nodes):
        return graph

    def forward(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        tape = _native.Tape(False)
        for x in inputs:
            if x.dtype.differentiable:
                tape.watch(x)
        with recording((tape,)):
            for node in graph.nodes:
                replay_node(node, values)
        return [values[x] for x in graph.outputs]

    return build(forward, graph.input_types, graph.options)


def with_residuals(graph: Graph) -> Graph:
    """The graph with more outputs: each costly value that a backward pass would recompute."""
    exposed = _exposing_residuals(graph)
    costly = costly_values(exposed)
    if not costly:
        return graph
    read = _values_read(exposed.pruned(exposed.outputs + costly), len(exposed.outputs))
    first = len(exposed.inputs) + len(exposed.outputs)
    kept = [x for i, x in enumerate(costly, first) if read is None or i in read]
    return dataclasses.replace(exposed, outputs=exposed.outputs + kept) if kept else graph


def prepare_recording(executable: Executable) -> tuple[Executable | None, bytes, int]:
    """What to run in place of `executable` under a recorder, and which values a tape must keep."""
    graph = with_residuals(executable.graph)
    total, results = len(graph.inputs) + len(graph.outputs), len(executable.graph.outputs)
    if graph is not executable.graph:
        return Executable(graph), b"\1" * total, results
    read = _values_read(graph, results)
    return None, bytes(read is None or i in read for i in range(total)), results
