"""The batching rules of loops and branches, whose examples may each take another path."""

import functools
from collections.abc import Sequence
from typing import Any

from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.control_flow.bodies import (
    Closure,
    can_be_masked,
    flagged,
    propagate_until_stable,
    require,
)
from tapeflow._src.control_flow.branch import Branch, run_branch
from tapeflow._src.control_flow.loop import Loop, Step, run_loop
from tapeflow._src.control_flow.masks import any_lane, by_lane, from_active_lanes
from tapeflow._src.control_flow.signature import cannot_fail
from tapeflow._src.control_flow.stacks import COUNT, is_opaque
from tapeflow._src.deferred.pending import batch_type
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call, Graph
from tapeflow._src.ir.primitive import Invariant
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import equal, less, maximum, sub
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.layout import as_batch, broadcast, move_axis, with_batch, zeros
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.runtime.tensor import extend


@extend(Loop)
class _LoopRule:
    def batch(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        body, signature = call.params.body, call.params.signature
        varying = set(flagged(batched[: signature.carries]))

        def attempt() -> Any:
            if 0 not in varying:
                return _loop_in_step(call, batched, size, varying)
            if not can_be_masked(body) and not any(map(is_opaque, (*call.inputs, *call.outputs))):
                return NotImplemented
            return _loop_by_lane(call, batched, size)

        return propagate_until_stable(attempt)


@extend(Branch)
class _BranchRule:
    def batch(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        if not batched[0]:
            return _branch_in_step(call, batched[1:], size)
        tensors = (*call.inputs, *call.outputs)
        if not all(map(can_be_masked, call.params.arms)) and not any(map(is_opaque, tensors)):
            return NotImplemented
        results: Sequence[Tensor] = ()
        for number, arm in enumerate(call.params.arms):
            active = equal(call.inputs[0], number)
            outputs = _on_lanes(arm, active, call.inputs[1:], batched[1:])
            results = [by_lane(active, *pair) for pair in zip(outputs, results, strict=False)]
            results = results or outputs
        return results


def _swap_axes(stack: Tensor) -> Tensor:
    """Between a batch of stacks and a stack of batches, which opaque ones are already."""
    return stack if is_opaque(stack) else move_axis(stack, 0, 1)


def _loop_in_step(call: Call, batched: Sequence[bool], size: int, varying: set[int]) -> list[Any]:
    """The batched loop in which every example takes the same steps."""
    body, signature = call.params.body, call.params.signature
    carries, stacks, constants = signature.split(call.inputs)
    flags = [i in varying for i in range(signature.carries)]
    stacked: list[bool] = []

    def widened(values: Sequence[Tensor], have: Sequence[bool]) -> list[Tensor]:
        return [as_batch(values[i], have[i] or not flag, size) for i, flag in enumerate(flags)]

    def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        inputs = [*state, *slices, *constants]
        outputs, found = vectorize(body, inputs, [*flags, *batched[signature.carries :]], size)
        require(varying, flagged(found[: signature.carries]))
        stacked[:] = found[signature.carries :]
        return widened(outputs, found) + outputs[signature.carries :]

    stacks = [
        _swap_axes(x) if b else x for x, b in zip(stacks, signature.split(batched)[1], strict=True)
    ]
    results = run_loop(step, widened(carries, batched), stacks, signature.length, signature.reverse)
    return [
        Invariant(y) if not flag else y if i < signature.carries else _swap_axes(y)
        for i, (y, flag) in enumerate(zip(results, flags + stacked, strict=True))
    ]


def _loop_by_lane(call: Call, batched: Sequence[bool], size: int) -> list[Tensor]:
    """The batched loop in which each example takes its own number of steps.

    Its stacks are as long as the longest, and hold nothing of use past an example's own count.
    """
    body, signature = call.params.body, call.params.signature
    carries, stacks, constants = signature.split(call.inputs)
    control, *start = with_batch(carries, batched[: signature.carries], size)
    conditional = control.dtype is dtypes.bool
    begins = control if conditional else less(0, control)
    flags = [True] * signature.carries + list(batched[signature.carries :])
    constants = from_active_lanes(begins, constants, flags[signature.varying :])

    def advance(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        inputs = [control, *state, *slices, *constants]
        return with_batch(*vectorize(body, inputs, flags, size), size)

    state = from_active_lanes(begins, start, flags[1 : signature.carries])
    if conditional:
        counts, *results = _while_any(advance, any_lane(begins), state, size)
        counts = by_lane(begins, counts, zeros(counts.type))
    else:
        counts, results = control, _up_to_counts(advance, control, state, stacks, signature.reverse)
    ends = [by_lane(begins, y, x) for y, x in zip(results, start, strict=False)]
    return [counts, *ends, *results[len(start) :]]


def _while_any(advance: Step, begins: Tensor, start: list[Tensor], size: int) -> list[Tensor]:
    """A lane that has finished repeats its last step, and so ends with the right results."""
    count = len(start)

    def step(state: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        inputs = state[2 + count :]
        active, *outputs = advance(inputs, [])
        inputs = [by_lane(active, y, x) for y, x in zip(outputs, inputs, strict=False)]
        steps = add(state[1], cast(active, dtypes.int64))
        return [any_lane(active), steps, *outputs[:count], *inputs, *outputs[count:]]

    ones = broadcast(constant(1, dtypes.int64), (size,))
    results = run_loop(step, [begins, ones, *start, *start])
    return results[1 : 2 + count] + results[2 + 2 * count :]


def _up_to_counts(
    advance: Step, counts: Tensor, start: list[Tensor], stacks: list[Tensor], reverse: bool
) -> list[Tensor]:
    """A lane keeps its carries at the positions that lie past its count."""

    def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        control, position, *inputs = state
        outputs, active = advance(inputs, slices)[1:], less(position, counts)
        kept = [by_lane(active, y, x) for y, x in zip(outputs, inputs, strict=False)]
        return [control, add(position, -1 if reverse else 1), *kept, *outputs[len(kept) :]]

    most = maximum(reduce_max(counts, [0]), 0)
    first = sub(most, 1) if reverse else zeros(COUNT)
    return run_loop(step, [most, first, *start], stacks, reverse=reverse)[2:]


def _branch_in_step(call: Call, batched: Sequence[bool], size: int) -> list[Any]:
    """The batched branch in which every example takes the same arm."""
    found: list[list[bool]] = []

    def vectorized(arm: Graph) -> list[Tensor]:
        outputs, flags = vectorize(arm, call.inputs[1:], batched, size)
        found.append(flags)
        return outputs

    closures = [Closure.of(functools.partial(vectorized, arm)) for arm in call.params.arms]
    varying = list(map(any, zip(*found, strict=True)))

    def widened(number: int) -> list[Tensor]:
        columns = zip(closures[number](), found[number], varying, strict=True)
        return [
            as_batch(y, has_axis or not needs_axis, size) for y, has_axis, needs_axis in columns
        ]

    arms = [functools.partial(widened, number) for number in range(len(closures))]
    results = run_branch(call.inputs[0], arms)
    return [y if flag else Invariant(y) for y, flag in zip(results, varying, strict=True)]


def _on_lanes(arm: Graph, active: Tensor, operands: Sequence[Tensor], batched: Any) -> list[Tensor]:
    """An arm's results for a whole batch, of which only the `active` lanes are right."""
    size = active.dims[0]

    def compute(inputs: Sequence[Tensor]) -> list[Tensor]:
        return with_batch(*vectorize(arm, inputs, batched, size), size)

    # Such an arm fuses with the selection, and a zero cotangent wins over any NaN in it.
    if all(node.primitive.cheap and cannot_fail(node) for node in arm.nodes):
        return compute(operands)
    return run_branch(
        cast(any_lane(active), dtypes.int32),
        [
            lambda: [zeros(batch_type(t, size)) for t in arm.output_types],
            lambda: compute(from_active_lanes(active, operands, batched)),
        ],
    )
