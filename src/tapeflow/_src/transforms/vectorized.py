"""Mapping a function over the first axis of its arguments."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src.batching.vectorize import Fallback, dependents
from tapeflow._src.control_flow.bodies import Closure, pick, without_effects
from tapeflow._src.control_flow.chunks import rows_within, vectorize_in_chunks
from tapeflow._src.control_flow.stacks import item_type, stack_type
from tapeflow._src.control_flow.staging import common_length
from tapeflow._src.deferred.pending import Pending, defer, dependencies
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import write_variable
from tapeflow._src.dispatch.tracing import Traced, compiled, trace_function
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.protocols import RandomStream
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.loops import sweep
from tapeflow._src.ops.control_flow.scans import as_elements
from tapeflow._src.primitives.layout import broadcast, reshape
from tapeflow._src.util import nest


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a map is to run."""

    chunk: int | None = None  # The most examples to compute at once.
    budget: int | None = None  # Without a chunk, the bytes that intermediate values may take.
    fallback: Fallback = dataclasses.field(default_factory=Fallback)

    def __post_init__(self) -> None:
        if self.chunk is not None and self.chunk < 1:
            raise ValueError(f"parallel_iterations must be None or positive, not {self.chunk}")


def _batch_size(batches: Sequence[Tensor]) -> Any:
    """The first size of the arguments. One whose first size is 1 serves every example."""
    if not batches:
        raise ValueError("elems must hold at least one tensor")
    return common_length([x for x in batches if not x.dims or x.dims[0] != 1] or batches)


def _is_stream(variable: Any) -> bool:
    return isinstance(variable, RandomStream)


def _stage_batched(
    graph: Graph, inputs: Sequence[Tensor], count: int, streams: dict[int, Any], plan: Plan
) -> Sequence[Tensor]:
    """Stages `graph` for a batch of its first `count` inputs, each example with its own streams."""

    def batched(*given: Tensor) -> list[Tensor]:
        values, size = list(given), _batch_size(given[:count])
        mapped = [i in streams or (i < count and x.dims[0] == size) for i, x in enumerate(given)]
        for i, x in enumerate(given):
            if i in streams:
                values[i] = streams[i].split_stream(x, size)
            elif i < count and not mapped[i]:
                values[i] = reshape(x, x.dims[1:])
        exact, values, mapped = _specialized(graph, values, mapped)
        chunk = plan.chunk or (plan.budget and rows_within(plan.budget, exact, mapped)) or size
        with plan.fallback.applied():
            return vectorize_in_chunks(exact, values, mapped, size, chunk)

    types = [stack_type(t, _batch_size(inputs[:count])) for t in graph.output_types]
    depends, effectful = dependencies(graph), graph.effectful
    return defer(Pending(batched, types, depends, effectful=effectful, name="a map"), inputs)


def _specialized(graph: Graph, values: list[Tensor], mapped: list[bool]) -> Any:
    """The graph for the shapes that are known now, with its inputs and which of them are mapped."""
    if not graph.dynamic:
        return graph, values, mapped
    batches = [x for x, flag in zip(values, mapped, strict=True) if flag]

    def one_example(*items: Tensor) -> list[Tensor]:
        rest = iter(items)
        return replay(graph, [next(rest) if m else x for x, m in zip(values, mapped, strict=True)])

    exact = Closure.of(one_example, [item_type(x.type) for x in batches])
    flags = [True] * len(batches) + [False] * len(exact.captures)
    return exact.graph, batches + exact.captures, flags


def map_at_once(function: Callable[..., Any], batches: Sequence[Tensor], plan: Plan) -> Any:
    """Stages function(*examples) for a whole batch as one pass. Call it in a trace."""
    _batch_size(batches)
    traced = trace_function(function, [item_type(x.type) for x in batches])
    graph, count, results = traced.graph, len(batches), sum(traced.present)
    streams = {i: x for i, x in enumerate(traced.captures, count) if _is_stream(x)}
    assigned: dict[int, Any] = {
        i: v for i, v in enumerate(traced.writes, results) if not _is_stream(v)
    }
    varying = dependents(graph, pick(graph.inputs, [*range(count), *streams]))
    for position, variable in assigned.items():
        if graph.outputs[position] in varying:
            plan.fallback.announce(f"an assignment to {variable.name} for each example")
            return _assign_in_turn(traced, batches)
    inputs = [*batches, *traced.captured_values()]
    outputs = _stage_batched(graph.pruned(graph.outputs[:results]), inputs, count, streams, plan)
    if assigned:
        _assign_once(graph, inputs, assigned)
    for stream in streams.values():
        stream.advance_stream()
    return traced.pack(outputs)


def _assign_once(graph: Graph, inputs: Sequence[Tensor], assigned: dict[int, Any]) -> None:
    """Makes the assignments that are the same for every example."""
    part = without_effects(graph.pruned(pick(graph.outputs, assigned)))
    for variable, value in zip(assigned.values(), replay(part, inputs), strict=True):
        write_variable(variable, value)


@op("x", "*batches")
def _stretched(x: Any, batches: Any) -> Tensor:
    x = to_tensor(x)
    return broadcast(x, (_batch_size(list(map(to_tensor, batches))), *x.dims[1:]))


def _assign_in_turn(traced: Traced, batches: Sequence[Tensor]) -> Any:
    return map_in_turn(traced, [_stretched(x, batches) for x in batches])


def map_in_turn(function: Callable[..., Any], batches: Sequence[Tensor]) -> Any:
    """Calls function(*examples) for one example after another, and stacks the results."""
    return sweep(lambda state, examples: (state, function(*examples)), (), list(batches))[1]


def vectorized_map(
    fn: Callable[[Any], Any], elems: Any, fallback_to_while_loop: bool = True, warn: bool = True
) -> Any:
    """Applies `fn` to each slice of `elems` along its first axis, all at once.

    What cannot be vectorized runs in a loop, with a warning if `warn`. Without
    `fallback_to_while_loop`, it is an error instead.
    """
    batches, spec = nest.split(as_elements(elems))
    plan = Plan(fallback=Fallback(fallback_to_while_loop, warn))

    def one_example(*items: Tensor) -> Any:
        return with_autograph(fn)(spec.unflatten(items))

    return compiled(lambda: map_at_once(one_example, batches, plan))
