"""Forward mode: carrying tangents through a graph."""

from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src._native import Executable
from tapeflow._src.autodiff.dependence import moved_outputs
from tapeflow._src.ir.graph import Call, Graph, Node, Rules
from tapeflow._src.ir.interpreter import attributed_to, build, recompute
from tapeflow._src.ir.primitive import Tangents, as_list, given
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.layout import broadcast
from tapeflow._src.templates.instances import derive


class Forward(NamedTuple):
    """The forward derivative of an executable, when certain inputs have tangents."""

    executable: Executable
    picks: tuple[int, ...]  # Its arguments' positions in (inputs, outputs, tangents of the inputs).
    targets: list[int]  # The outputs whose tangents it returns.


def node_jvp(primitive: Rules, call: Call, tangents: Tangents) -> list[Tensor | None]:
    """The tangent of each output of one call, in that output's shape."""
    results: list[Tensor | None] = as_list(primitive.jvp(call, tangents))
    # Only `tf.gradients` in a Graph gives integers a tangent.
    integers = any(t is not None and t.dtype.is_integer for t in tangents)
    for i, (tangent, output) in enumerate(zip(results, call.outputs, strict=True)):
        if tangent is None or not (output.dtype.differentiable or integers):
            results[i] = None
        elif output.type.concrete and tangent.type.concrete and tangent.type is not output.type:
            results[i] = broadcast(tangent, output.dims)
    return results


def carries_derivatives(node: Node) -> bool:
    return node.primitive.differentiable and any(x.dtype.differentiable for x in node.outputs)


def push_forward(
    graph: Graph,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | None,
    tangents: Tangents,
) -> list[Tensor | None]:
    """The tangents of a call's outputs, with None for zero. Values not given are recomputed."""
    values = recompute(graph, inputs, outputs)
    found = {x: t for x, t in zip(graph.inputs, tangents, strict=True) if t is not None}
    for node in graph.nodes:
        if moved_outputs(node, found):
            call = Call(
                [values[x] for x in node.inputs], [values[x] for x in node.outputs], node.params
            )
            with attributed_to(node):
                results = node_jvp(node.primitive, call, [found.get(x) for x in node.inputs])
            found.update(
                (x, t) for x, t in zip(node.outputs, results, strict=True) if t is not None
            )
    return [found.get(x) for x in graph.outputs]


def forward_executable(executable: Executable, present: tuple[bool, ...]) -> Forward:
    """The executable that gives a call's output tangents, when the inputs in `present` have one."""
    known: Forward | None = executable.derived.get(("forward", present))
    if known is None:
        key = "forward", present
        known = executable.derived[key] = derive(
            executable, key, lambda x: _forward(x.graph, present), "forward derivative"
        )
    return known


def _forward(graph: Graph, present: tuple[bool, ...]) -> Forward:
    targets: list[int] = []
    count = len(graph.inputs)

    def jvp(*values: Tensor) -> list[Tensor]:
        tangents = [t if p else None for t, p in zip(values[-count:], present, strict=True)]
        results = push_forward(graph, values[:count], values[count:-count], tangents)
        targets.extend(i for i, t in enumerate(results) if t is not None)
        return given(results)

    types = graph.input_types + graph.output_types + graph.input_types
    derived, picks = build(jvp, types, graph.options).without_unused_inputs()
    return Forward(Executable(derived), picks, targets)
