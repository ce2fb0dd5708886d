"""The batching rule of loops, whose examples may each take their own number of steps."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.control_flow.bodies import (
    can_be_masked,
    flagged,
    propagate_until_stable,
    require,
)
from tapeflow._src.control_flow.masks import any_active, by_example, from_active
from tapeflow._src.control_flow.signature import LoopSignature, Step
from tapeflow._src.control_flow.stacks import COUNT
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.primitive import Batched, Invariant
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives.arithmetic import less, maximum, sub
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.layout import as_batch, broadcast, move_axis, with_batch, zeros
from tapeflow._src.primitives.reductions import reduce_max


class RunLoop(Protocol):
    def __call__(
        self,
        step: Step,
        carries: Sequence[Tensor],
        stacks: Sequence[Tensor] = (),
        length: int | None = None,
        reverse: bool = False,
    ) -> list[Tensor]: ...


def _swap_axes(stack: Tensor) -> Tensor:
    """Between a batch of stacks and a stack of batches, which a list is already."""
    return stack if is_list(stack.type) else move_axis(stack, 0, 1)


@dataclasses.dataclass
class BatchedLoop:
    """A loop over `inputs` that have a batch axis where `batched`, staged again by `run_loop`."""

    run_loop: RunLoop
    body: Graph
    signature: LoopSignature
    inputs: Sequence[Tensor]
    batched: Sequence[bool]
    size: int

    def results(self) -> Batched:
        varying = set(flagged(self.batched[: self.signature.carries]))

        def attempt() -> Batched:
            if 0 not in varying:
                return self._in_step(varying)
            return self._masked() if can_be_masked(self.body) else NotImplemented

        return propagate_until_stable(attempt)

    def _in_step(self, varying: set[int]) -> Batched:
        """Every example takes the same steps. The carries in `varying` differ between them."""
        signature, batched, size = self.signature, self.batched, self.size
        carries, stacks, constants = signature.split(self.inputs)
        flags = [i in varying for i in range(signature.carries)]
        stacked: list[bool] = []

        def widened(values: Sequence[Tensor], have: Sequence[bool]) -> list[Tensor]:
            return [as_batch(values[i], have[i] or not flag, size) for i, flag in enumerate(flags)]

        def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            inputs = [*state, *slices, *constants]
            outputs, found = vectorize(self.body, inputs, [*flags, *batched[len(flags) :]], size)
            require(varying, flagged(found[: signature.carries]))
            stacked[:] = found[signature.carries :]
            return widened(outputs, found) + outputs[signature.carries :]

        pairs = zip(stacks, signature.split(batched)[1], strict=True)
        stacks = [_swap_axes(x) if has_axis else x for x, has_axis in pairs]
        start = widened(carries, batched)
        results = self.run_loop(step, start, stacks, signature.length, signature.reverse)
        return [
            Invariant(y) if not flag else y if i < signature.carries else _swap_axes(y)
            for i, (y, flag) in enumerate(zip(results, flags + stacked, strict=True))
        ]

    def _masked(self) -> list[Tensor]:
        """Each example takes its own number of steps.

        The stacks are as long as the longest, and hold nothing of use past an example's own count.
        """
        signature, batched, size = self.signature, self.batched, self.size
        carries, stacks, constants = signature.split(self.inputs)
        control, *start = with_batch(carries, batched[: signature.carries], size)
        conditional = control.dtype is dtypes.bool
        begins = control if conditional else less(0, control)
        flags = [True] * signature.carries + list(batched[signature.carries :])
        constants = from_active(begins, constants, flags[signature.varying :])

        def advance(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            inputs = [control, *state, *slices, *constants]
            return with_batch(*vectorize(self.body, inputs, flags, size), size)

        state = from_active(begins, start, flags[1 : signature.carries])
        if conditional:
            counts, *results = self._while_any(advance, any_active(begins), state)
            counts = by_example(begins, counts, zeros(counts.type))
        else:
            counts, results = control, self._up_to_counts(advance, control, state, stacks)
        ends = [by_example(begins, y, x) for y, x in zip(results, start, strict=False)]
        return [counts, *ends, *results[len(start) :]]

    def _while_any(self, advance: Step, begins: Tensor, start: list[Tensor]) -> list[Tensor]:
        """An example that has finished repeats its last step, and so keeps the right results."""
        count = len(start)

        def step(state: list[Tensor], _: list[Tensor]) -> list[Tensor]:
            inputs = state[2 + count :]
            active, *outputs = advance(inputs, [])
            inputs = [by_example(active, y, x) for y, x in zip(outputs, inputs, strict=False)]
            steps = add(state[1], cast(active, dtypes.int64))
            return [any_active(active), steps, *outputs[:count], *inputs, *outputs[count:]]

        ones = broadcast(constant(1, dtypes.int64), (self.size,))
        results = self.run_loop(step, [begins, ones, *start, *start])
        return results[1 : 2 + count] + results[2 + 2 * count :]

    def _up_to_counts(
        self, advance: Step, counts: Tensor, start: list[Tensor], stacks: list[Tensor]
    ) -> list[Tensor]:
        """An example keeps its carries at the positions that lie past its count."""
        reverse = self.signature.reverse

        def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            control, position, *inputs = state
            outputs, active = advance(inputs, slices)[1:], less(position, counts)
            kept = [by_example(active, y, x) for y, x in zip(outputs, inputs, strict=False)]
            return [control, add(position, -1 if reverse else 1), *kept, *outputs[len(kept) :]]

        most = maximum(reduce_max(counts, [0]), 0)
        first = sub(most, 1) if reverse else zeros(COUNT)
        return self.run_loop(step, [most, first, *start], stacks, reverse=reverse)[2:]
