"""Staging loops and branches of any shapes.

The primitives only take known shapes that stay the same. A loop or branch whose shapes are not
known yet waits in a deferred node. If they still vary then, it is driven from Python.
"""

import contextlib
import contextvars
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence

from tapeflow._src._native import Executable
from tapeflow._src.autodiff.dependence import links
from tapeflow._src.control_flow.bodies import Closure, without_effects
from tapeflow._src.control_flow.branch import Arm, bind_branch, branch_dependencies, trace_arms
from tapeflow._src.control_flow.counting import known_steps, with_final_counts
from tapeflow._src.control_flow.lists import put_item
from tapeflow._src.control_flow.loop import bind_loop
from tapeflow._src.control_flow.ranges import Counters, over_items
from tapeflow._src.control_flow.signature import LoopSignature, Step, loop_dependencies
from tapeflow._src.control_flow.stacks import COUNT, item_type, least_type, stack_type, widened
from tapeflow._src.deferred.pending import Function, Pending, defer, pending_of
from tapeflow._src.deferred.specializing import call_specialized
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.interpreter import argument_value, holds_sizes, replay
from tapeflow._src.ir.sizes import UNKNOWN, compatible
from tapeflow._src.ir.trace import at_user_line
from tapeflow._src.ir.types import (
    ListType,
    Tensor,
    TensorType,
    common_type,
    is_list,
    is_unwritten,
    joined_type,
    unwritten,
)
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.ties import tie_all
from tapeflow._src.util.errors import InvalidArgumentError, ShapeError

_bodies_must_fit = contextvars.ContextVar("bodies_must_fit", default=False)


@contextlib.contextmanager
def fitting_bodies() -> Iterator[None]:
    """A body or an arm that does not fit its sizes raises as it is staged, not once it runs.

    That is for an export, which has no Python to drive it.
    """
    token = _bodies_must_fit.set(True)
    try:
        yield
    finally:
        _bodies_must_fit.reset(token)


def _deciding_inputs(graph: Graph, limits: Sequence[Symbol] = ()) -> set[int]:
    """The inputs whose values go into sizes."""
    deciding = set(limits)
    for node in reversed(graph.nodes):
        if not deciding.isdisjoint(node.outputs):
            deciding.update(x for x in node.inputs if holds_sizes(x))
        if pending := pending_of(node):
            deciding.update(node.inputs[i] for i in pending.static)
    return {i for i, x in enumerate(graph.inputs) if x in deciding and holds_sizes(x)}


def _is_static(graph: Graph) -> bool:
    compiles = not graph.dynamic and not graph.has_eager_rule
    return compiles and all(t.concrete for t in graph.input_types)


def _driven(pending: Pending, quiet: Function) -> Pending:
    """The same node, run from Python. `quiet` is its function without the effects."""
    return dataclasses.replace(pending, eager=True, quiet=quiet)


def stage_branch(index: Tensor, functions: Sequence[Arm]) -> Sequence[Tensor]:
    """Stages functions[index]()."""
    arms, operands = trace_arms(functions)
    # As in TensorFlow, what reaches one result has a gradient, if only of zeros, from the others.
    reached = {i for arm in arms for link in links(arm) for i in link.depends | link.tied}
    return tie_all(_stage_arms(index, arms, operands), [operands[i] for i in sorted(reached)])


def _stage_arms(index: Tensor, arms: list[Graph], operands: list[Tensor]) -> Sequence[Tensor]:
    if _arms_agree(arms) and index.type.concrete:
        return bind_branch(index, arms, operands)

    def specialized(index: Tensor, *operands: Tensor) -> Sequence[Tensor]:
        if (chosen := argument_value(index)) is not None:  # As when it comes from sizes.
            return replay(arms[int(chosen.item())], operands)
        try:
            exact, used = trace_arms([Closure(arm, list(operands)) for arm in arms])
        except InvalidArgumentError:  # An arm does not fit these sizes, but it may never run.
            if _bodies_must_fit.get():
                raise
            return _driven_branch(index, arms, operands)
        if any(is_list(t) for arm in exact for t in arm.output_types) and not _arms_agree(exact):
            exact, used = _with_widened_results(exact, used)
        return (
            bind_branch(index, exact, used)
            if _arms_agree(exact)
            else _driven_branch(index, exact, used)
        )

    static = frozenset(1 + i for arm in arms for i in _deciding_inputs(arm))
    with at_user_line("a branch"):
        return defer(_pending_branch(specialized, arms, static=static), [index, *operands])


def _driven_branch(
    index: Tensor, arms: Sequence[Graph], operands: Sequence[Tensor]
) -> Sequence[Tensor]:
    run = functools.partial(_drive_branch, list(map(Executable, arms)))
    quiet = functools.partial(_drive_branch, [Executable(without_effects(arm)) for arm in arms])
    return defer(_driven(_pending_branch(run, arms), quiet), [index, *operands])


def _arms_agree(arms: Sequence[Graph]) -> bool:
    return all(_is_static(arm) and arm.output_types == arms[0].output_types for arm in arms)


def _result_types(arms: Sequence[Graph]) -> list[tuple[TensorType, ...]]:
    """For each result, its type in each arm."""
    return list(zip(*(arm.output_types for arm in arms), strict=True))


def _with_widened_results(
    arms: Sequence[Graph], operands: Sequence[Tensor]
) -> tuple[list[Graph], list[Tensor]]:
    """The arms, with each stack that they return in a type that holds those of the others."""
    wide = [
        functools.reduce(lambda a, b: joined_type(a, b) or a, column)
        for column in _result_types(arms)
    ]

    def converted(arm: Graph) -> list[Tensor]:
        return list(map(widened, replay(arm, operands), wide))

    return trace_arms([functools.partial(converted, arm) for arm in arms])


def _pending_branch(
    function: Function, arms: Sequence[Graph], static: frozenset[int] = frozenset()
) -> Pending:
    types = [functools.reduce(common_type, column) for column in _result_types(arms)]
    depends = branch_dependencies(arms)
    effectful = any(arm.effectful for arm in arms)
    barrier = any(arm.has_barrier for arm in arms)
    eager_rule = any(arm.has_eager_rule for arm in arms)
    return Pending(
        function,
        types,
        depends,
        static,
        effectful,
        barrier=barrier,
        eager_rule=eager_rule,
        name="a branch",
    )


def _drive_branch(arms: Sequence[Executable], index: Tensor, *operands: Tensor) -> Sequence[Tensor]:
    return call_specialized(arms[int(index)], operands)


def common_length(stacks: Sequence[Tensor]) -> int:
    """The first size that tensors share, which may be UNKNOWN."""
    if any(x.dims == () for x in stacks):
        raise ShapeError("cannot loop over a scalar: every tensor needs a first axis")
    known = [x.dims[0] for x in stacks if x.dims is not None and x.dims[0] is not UNKNOWN]
    if not all(compatible(known[0], size) for size in known):
        raise ShapeError(f"mapped tensors differ in their first size: {[x.type for x in stacks]}")
    return known[0] if known else UNKNOWN


@dataclasses.dataclass
class _Loop:
    """A loop whose body was traced for shapes that may be partly unknown."""

    body: Graph
    signature: LoopSignature

    def pending(
        self, function: Function, length: int | None, static: frozenset[int] = frozenset()
    ) -> Pending:
        body, count = self.body, self.signature.carries
        types = [COUNT, *body.input_types[1:count]]
        types = [_pending_result(a, b) for a, b in zip(types, body.output_types, strict=False)]
        types += [stack_type(t, length) for t in body.output_types[count:]]
        depends = loop_dependencies(body, self.signature)
        return Pending(
            function,
            types,
            depends,
            static,
            body.effectful,
            barrier=body.has_barrier,
            eager_rule=body.has_eager_rule,
            name="a loop",
        )

    def specialized(self, *inputs: Tensor) -> Sequence[Tensor]:
        carries, stacks, constants = self.signature.split(inputs)
        step = Closure(self.body, constants)
        length = common_length(stacks) if stacks else None
        try:
            exact, length = _trace_step(step, carries, stacks)
        except InvalidArgumentError:  # The body does not fit these sizes, but it may never run.
            if _bodies_must_fit.get():
                raise
            return self._driven(inputs, length)
        # What a step writes to a stack may widen its type, and so that of the next step.
        while True:
            wide = list(map(widened, carries, exact.graph.output_types))
            if all(map(operator.is_, wide, carries)):
                break
            carries = wide
            exact, length = _trace_step(step, carries, stacks)
        if _keeps_shapes(exact.graph, self.signature):
            return _bind(exact, dataclasses.replace(self.signature, length=length), carries, stacks)
        return self._driven([*carries, *stacks, *constants], length)

    def _driven(self, inputs: Sequence[Tensor], length: int | None) -> Sequence[Tensor]:
        run, quiet = (functools.partial(self.drive, body) for body in self._executables)
        return defer(_driven(self.pending(run, length), quiet), inputs)

    @functools.cached_property
    def _executables(self) -> tuple[Executable, Executable]:
        """The body with its effects and without. Calls at all sizes share their templates."""
        return Executable(self.body), Executable(without_effects(self.body))

    def drive(self, body: Executable, *inputs: Tensor) -> list[Tensor]:
        signature = self.signature
        carries, stacks, constants = signature.split(inputs)
        count = common_length(stacks) if stacks else None
        rows: list[Sequence[Tensor]] = []
        while bool(carries[0]) if count is None else len(rows) < count:
            position = count - 1 - len(rows) if count and signature.reverse else len(rows)
            slices = [gather(x, constant(position, dtypes.int64)) for x in stacks]
            outputs = call_specialized(body, [*carries, *slices, *constants])
            carries = list(outputs[: signature.carries])
            rows.append(outputs[signature.carries :])
        rows = rows[::-1] if signature.reverse else rows
        types = self.body.output_types[signature.carries :]
        joined = [stack_items([row[i] for row in rows], t) for i, t in enumerate(types)]
        return [constant(len(rows), dtypes.int64), *carries[1:], *joined]


def _pending_result(before: TensorType, after: TensorType) -> TensorType:
    """What is known of a carry after a loop. The steps may tell more of a list than its start."""
    return (
        common_type(after, unwritten(after.dtype))
        if is_list(before) and not before.concrete
        else before
    )


def with_item(items: Tensor, position: Tensor, item: Tensor) -> Tensor:
    """A list with an item at a position, in a type that is wide enough. All are concrete."""
    items = widened(items, ListType(item.type))
    if is_unwritten(item.type):
        return put_item(items, position)
    return put_item(items, position, widened(item, item_type(items.type)))


def stack_items(items: Sequence[Tensor], item: TensorType) -> Tensor:
    """Joins tensors along a new first axis. If there are none, unknown sizes count as 0."""
    if is_list(item):
        joined = layout.zeros(ListType(unwritten(item.dtype) if not items else items[0].type))
        for position, x in enumerate(items):
            joined = with_item(joined, constant(position, dtypes.int64), x)
        return joined
    if not items:
        return layout.zeros(stack_type(least_type(item), 0))
    if other := next((x.type for x in items if x.type is not items[0].type), None):
        raise ShapeError(
            f"cannot stack the results of a loop: they are {items[0].type} and {other}"
        )
    return layout.concat([layout.insert_axes(x, [0]) for x in items], 0)


def _keeps_shapes(body: Graph, signature: LoopSignature) -> bool:
    count = signature.carries
    return _is_static(body) and body.input_types[:count] == body.output_types[:count]


def _trace_step(
    step: Function,
    carries: Sequence[Tensor],
    stacks: Sequence[Tensor],
    types: Sequence[TensorType] | None = None,
    counters: Counters | None = None,
) -> tuple[Closure, int | None]:
    """The body, and its number of steps: UNKNOWN if sizes decide it, and None if a run does."""
    lengths: list[int | None] = [common_length(stacks)] if stacks else []

    def counted(*before: Tensor) -> Sequence[Tensor]:
        after = list(step(*before))
        after[: len(carries)] = map(widened, after, [x.type for x in before[: len(carries)]])
        lengths.append(None if stacks else known_steps(carries, before, after))
        return after

    types = [*(types or (x.type for x in carries)), *(item_type(x.type) for x in stacks)]
    counters = counters or Counters(carries)
    traced = over_items(counted, stacks) if stacks else counters.around(counted)
    body = Closure.of(traced, types)
    return Closure.of(traced, types) if counters.found else body, lengths[0]


def _bind(
    body: Closure, signature: LoopSignature, carries: Sequence[Tensor], stacks: Sequence[Tensor]
) -> Sequence[Tensor]:
    graph, inputs = body.graph, [*carries, *stacks, *body.captures]
    if signature.length is not None:
        count, inputs[0] = Symbol(COUNT, None), constant(signature.length, dtypes.int64)
        graph = Graph([count, *graph.inputs[1:]], graph.nodes, [count, *graph.outputs[1:]])
    return with_final_counts(graph, signature.length, carries, bind_loop(graph, signature, inputs))


def stage_loop(
    step: Step,
    carries: Sequence[Tensor],
    stacks: Sequence[Tensor] = (),
    reverse: bool = False,
    types: Sequence[TensorType] | None = None,
) -> Sequence[Tensor]:
    """Stages a loop over the first axis of `stacks`, or without any while its first carry is true.

    `types` cover the carries at every step. The results are laid out as `LoopSignature` says.
    """
    signature = LoopSignature(len(carries), len(stacks), reverse=reverse)
    counters = Counters(carries)
    body, length = _trace_step(
        lambda *values: step(*signature.split(values)[:2]), carries, stacks, types, counters
    )
    inputs = [*carries, *stacks, *body.captures]
    if _keeps_shapes(body.graph, signature) and all(x.type.concrete for x in inputs):
        results = _bind(body, dataclasses.replace(signature, length=length), carries, stacks)
        # As in TensorFlow, all that enters a loop has a gradient, if only of zeros.
        return tie_all(results, inputs)
    waiting = _Loop(body.graph, signature)
    # With its start and its limit known, a counter may prove the sizes of the slices at it.
    deciding = _deciding_inputs(body.graph, counters.limits)
    static = frozenset(i for i in deciding if i >= signature.varying or i in counters.moving)
    with at_user_line("a loop"):
        results = defer(waiting.pending(waiting.specialized, length, static=static), inputs)
    return tie_all(with_final_counts(body.graph, length, carries, results), inputs)


def stage_map(function: Function, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
    """Stages function(*items) for one position of the stacks after another."""
    start = [layout.zeros(COUNT)]
    return stage_loop(lambda state, items: [*state, *function(*items)], start, stacks)[1:]
