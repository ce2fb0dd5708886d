"""Mapping a function over the first axis of its arguments."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from tapeflow._src._native import VariableBase
from tapeflow._src.autodiff.dependence import links
from tapeflow._src.batching.vectorize import Fallback, dependents
from tapeflow._src.control_flow.bodies import Closure, pick, without_effects
from tapeflow._src.control_flow.chunks import rows_within, vectorize_in_chunks
from tapeflow._src.control_flow.ranges import over_items
from tapeflow._src.control_flow.stacks import item_type, stack_type
from tapeflow._src.control_flow.staging import common_length
from tapeflow._src.deferred.barriers import hidden
from tapeflow._src.deferred.pending import Pending, defer
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import StreamBase, write_variable
from tapeflow._src.dispatch.tracing import compiled, trace_function
from tapeflow._src.ir.composites import CompositeTensor, holds_composite
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.protocols import RandomStream
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.loops import sweep
from tapeflow._src.ops.control_flow.rows import from_pieces, in_pieces, map_composites
from tapeflow._src.ops.control_flow.scans import as_elements
from tapeflow._src.primitives.layout import broadcast, reshape
from tapeflow._src.util import nest

_Result = TypeVar("_Result")  # A nest, whose leaves a map gives a leading axis.


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a map is to run."""

    chunk: int | None = None  # The most examples to compute at once.
    budget: int | None = None  # Without a chunk, the bytes that intermediate values may take.
    fallback: Fallback = dataclasses.field(default_factory=Fallback)

    def __post_init__(self) -> None:
        if self.chunk is not None and self.chunk < 1:
            raise ValueError(f"parallel_iterations must be None or positive, not {self.chunk}")


def _batch_size(batches: Sequence[Tensor]) -> int:
    """The first size of the arguments, or UNKNOWN. A first size of 1 serves every example."""
    if not batches:
        raise ValueError("elems must hold at least one tensor")
    return common_length([x for x in batches if not x.dims or x.dims[0] != 1] or batches)


def _stage_batched(
    graph: Graph, inputs: Sequence[Tensor], count: int, streams: dict[int, RandomStream], plan: Plan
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
    # A deferred node has no ties, but gives zeros for all that it is said to depend on.
    depends, effectful = [link.depends | link.tied for link in links(graph)], graph.effectful
    pending = Pending(
        batched,
        types,
        depends,
        effectful=effectful,
        barrier=graph.has_barrier,
        eager_rule=graph.has_eager_rule,
        name="a map",
    )
    return defer(pending, inputs)


def _specialized(
    graph: Graph, values: list[Tensor], mapped: list[bool]
) -> tuple[Graph, list[Tensor], list[bool]]:
    """The graph for the shapes that are known now, with its inputs and which of them are mapped."""
    if not graph.dynamic:
        return graph, values, mapped
    batches = [x for x, flag in zip(values, mapped, strict=True) if flag]

    def one_example(*items: Tensor) -> list[Tensor]:
        rest = iter(items)
        return replay(graph, [next(rest) if m else x for x, m in zip(values, mapped, strict=True)])

    exact = Closure.of(over_items(one_example, batches), [item_type(x.type) for x in batches])
    flags = [True] * len(batches) + [False] * len(exact.captures)
    return exact.graph, batches + exact.captures, flags


def map_at_once(function: Callable[..., _Result], batches: Sequence[Tensor], plan: Plan) -> _Result:
    """Stages function(*examples) for a whole batch as one pass. Call it in a trace."""
    _batch_size(batches)
    traced = trace_function(over_items(function, batches), [item_type(x.type) for x in batches])
    graph, count, results = traced.graph, len(batches), sum(traced.present)
    streams: dict[int, RandomStream] = {
        i: x for i, x in enumerate(traced.captures, count) if isinstance(x, RandomStream)
    }
    assigned = {
        i: v for i, v in enumerate(traced.writes, results) if not isinstance(v, RandomStream)
    }
    varying = dependents(graph, pick(graph.inputs, [*range(count), *streams]))
    for position, variable in assigned.items():
        if graph.outputs[position] in varying:
            plan.fallback.announce(f"an assignment to {variable.name} for each example")
            return map_in_turn(traced, [_stretched(x, batches) for x in batches])
    inputs = [*batches, *traced.captured_values()]
    for stream in streams.values():
        stream.advance_stream()
    # Callbacks cannot run again for the assignments, so then those are among the results.
    kept = [*range(results), *assigned] if graph.has_barrier else range(results)
    part = graph.pruned(pick(graph.outputs, kept))
    with hidden(graph, [x for x in traced.captures if isinstance(x, StreamBase)]):
        outputs = _stage_batched(part, inputs, count, streams, plan)
    if graph.has_barrier:
        for variable, values in zip(assigned.values(), outputs[results:], strict=True):
            write_variable(variable, values[-1])
    elif assigned:
        _assign_once(graph, inputs, assigned)
    return traced.pack(outputs)


def _assign_once(graph: Graph, inputs: Sequence[Tensor], assigned: dict[int, VariableBase]) -> None:
    """Makes the assignments that are the same for every example."""
    part = without_effects(graph.pruned(pick(graph.outputs, assigned)))
    for variable, value in zip(assigned.values(), replay(part, inputs), strict=True):
        write_variable(variable, value)


@op("x", "*batches")
def _stretched(x: TensorLike, batches: Sequence[TensorLike]) -> Tensor:
    x = to_tensor(x)
    return broadcast(x, (_batch_size(list(map(to_tensor, batches))), *x.dims[1:]))


def map_in_turn(function: Callable[..., _Result], batches: Sequence[Tensor]) -> _Result:
    """Calls function(*examples) for one example after another, and stacks the results."""
    return sweep(lambda state, examples: (state, function(*examples)), (), list(batches))[1]


def vectorized_map(
    fn: Callable[..., _Result],
    elems: Nest[TensorLike | CompositeTensor],
    fallback_to_while_loop: bool = True,
    warn: bool = True,
) -> _Result:
    """Applies `fn` to each slice of `elems` along its first axis, all at once.

    `fn` is traced for one example at every call, and its ops are rewritten to work on the whole
    batch. So its Python runs once, on tensors that have no values. It may hold tapes, loops and
    branches. Each example has random draws of its own. What does not depend on the example is done
    once, and that includes an assignment to a variable. But every example makes each callback.

    Args:
        fn: A function of one example, which is nested like `elems`. It returns a nest of tensors.
        elems: A tensor, or a nest of tensors with the same first size. One whose first size is 1
            serves every example. The rows of a sparse or ragged one run in a loop.
        fallback_to_while_loop: Whether what cannot be vectorized, such as a callback or an
            assignment that differs by example, runs in a loop. If not, it is an error.
        warn: Whether such a loop gives a RuntimeWarning that names its cause.

    Returns:
        A nest like the result of `fn`, in which each tensor has the examples as its first axis.

    Raises:
        ValueError: If the first sizes differ, or a loop is needed and is not allowed.

    Examples:
        >>> rows = tf.constant([[1.0, 2.0], [3.0, 4.0]])
        >>> tf.vectorized_map(lambda row: tf.tensordot(row, row, 1), rows).numpy().tolist()
        [5.0, 25.0]
    """
    plan = Plan(fallback=Fallback(fallback_to_while_loop, warn))
    if holds_composite(elems):
        plan.fallback.announce("a map over sparse or ragged rows")
        return map_composites(lambda row: with_autograph(fn)(row), elems)
    batches, spec = nest.split(as_elements(elems))

    def one_example(*items: Tensor) -> _Result:
        return in_pieces(with_autograph(fn)(spec.unflatten(items)))

    return from_pieces(compiled(lambda: map_at_once(one_example, batches, plan), batches))
