"""Tracing a user's loss or model, which must be one fixed function and leave no trace of a call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.deferred.barriers import hidden
from tapeflow._src.dispatch.tracing import Traced, compiled, trace_function
from tapeflow._src.ir.graph import Graph, Node, Options
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.protocols import RandomStream
from tapeflow._src.ir.trace import eagerly, with_autograph
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.transforms.function.function import Function
from tapeflow._src.transforms.function.tracer import Settings
from tapeflow._src.util import nest
from tapeflow.func.parameters import mapped

Model = Callable[[Any, Any], Any]  # From parameters and a batch to outputs. All three are nests.
Result = TypeVar("Result")


def trace_read_only(
    call: Callable[..., TensorNest], types: Sequence[TensorType], if_random: str
) -> Traced:
    """Traces a call without its assignments. `if_random` is the error for one that draws."""
    traced = trace_function(call, types)
    graph = traced.graph.pruned(traced.graph.outputs[: sum(traced.present)])
    if graph.has_barrier:
        graph = _with_hidden(graph, [x for x in traced.captures if isinstance(x, VariableBase)])
    used = graph.used()
    pairs = zip(traced.captures, graph.inputs[len(types) :], strict=True)
    captures = {x: outside for outside, x in pairs if x in used}
    if any(isinstance(outside, RandomStream) for outside in captures.values()):
        raise ValueError(if_random)
    graph = dataclasses.replace(graph, inputs=[*graph.inputs[: len(types)], *captures])
    return dataclasses.replace(traced, graph=graph, captures=list(captures.values()), writes=[])


def _with_hidden(graph: Graph, variables: Sequence[VariableBase]) -> Graph:
    """The graph, in which callbacks neither see nor change its values of the variables."""

    def call(*inputs: Tensor) -> list[Tensor]:
        with hidden(graph, variables):
            return replay(graph, inputs)

    return build(call, graph.input_types, graph.options)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph, with those in its loops and branches."""
    for node in graph.nodes:
        yield node
        for inner in node.primitive.graphs(node.params):
            yield from all_nodes(inner)


def refuse_randomness(call: Callable[[], TensorNest], if_random: str) -> Traced:
    """Traces a call twice and compares. One trace would freeze a draw by Python or NumPy."""
    traces = [trace_read_only(call, [], if_random) for _ in range(2)]
    first, second = (
        [(n.primitive, n.primitive.key(n.params)) for n in all_nodes(t.graph) if _is_plain(n)]
        for t in traces
    )
    if current_trace():  # There are no values to compare.
        same = first == second
    elif first == second and _is_settled(*traces):
        same = True
    else:
        with eagerly():
            values = zip(*(nest.flatten(compiled(traced)) for traced in traces), strict=True)
            same = all(np.array_equal(a, b, equal_nan=True) for a, b in values)
    if not same:
        raise ValueError(if_random)
    return traces[0]


def _is_plain(node: Node) -> bool:
    """Whether the node's parameters say all that it does, as those of a callback do not."""
    return bool(node.primitive.cacheable) and not node.dynamic


def _is_settled(first: Traced, second: Traced) -> bool:
    """Whether two traces with the same plain nodes must give the same values."""
    same_inputs = list(map(id, first.captures)) == list(map(id, second.captures))
    return same_inputs and all(map(_is_plain, all_nodes(first.graph)))


def with_control_flow(f: Model) -> Model:
    """`f`, with its Python control flow converted whenever it is called in a trace."""
    return lambda first, batch: with_autograph(f)(first, batch)


def on_one_example(f: Model) -> Model:
    """The function of one example, which it passes on as a batch of one."""
    return lambda params, example: f(params, mapped(lambda x: x[None], example))


def for_each_shape(f: Callable[..., Result], *varying: str) -> Callable[..., Result]:
    """Like tf.function, where a trace for each shape is meant and so deserves no warning.

    Traces that differ only in the sizes of the arguments named in `varying` share their program.
    """
    settings = Settings(None, True, False, Options(), varying)
    functions: dict[Hashable, Callable[..., Result]] = {}

    def call(*args: TensorNest) -> Result:
        shapes = tuple(x.dims if isinstance(x, Tensor) else () for x in nest.flatten(args))
        return (functions.get(shapes) or functions.setdefault(shapes, Function(f, settings)))(*args)

    return call
