"""The ranges of a loop's counters and items, for the slices in its step."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.symbolic_sizes import Bounds, ceil_div, larger, smaller
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    less,
    less_equal,
)
from tapeflow._src.primitives.ranges import (
    corners,
    fits_dtype,
    is_integer,
    linear_form,
    value_range,
)

_Result = TypeVar("_Result")


def over_items(
    function: Callable[..., _Result], stacks: Sequence[Tensor]
) -> Callable[..., _Result]:
    """A function to trace, whose last placeholders stand for an item of each of the `stacks`."""

    def traced(*placeholders: Symbol) -> _Result:
        for item, stack in zip(reversed(placeholders), reversed(stacks), strict=False):
            if is_integer(stack):
                active_trace().ranges[item] = functools.partial(value_range, stack)
        return function(*placeholders)

    return traced


class Counters:
    """The carries of a `while` loop that move by a fixed stride, as its condition bounds them.

    That is only known once a step has been traced. If a slice in it asked for the range of a
    counter, and `found` now has that, the step is worth tracing again.
    """

    def __init__(self, start: Sequence[Tensor]) -> None:
        self.start = start
        self.found: dict[int, Bounds] = {}  # By position.
        self.limits: list[Symbol] = []  # What the condition compares counters with.
        self.moving: list[int] = []  # The positions of the counters whose ranges were asked for.

    def around(self, step: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
        """The step to trace. Its first carry says whether the loop goes on."""

        def traced(*before: Symbol) -> Sequence[Tensor]:
            ranges = active_trace().ranges
            for i, ends in self.found.items():
                ranges[before[i]] = functools.partial(_given, ends)
            after = step(*before)
            if any(x in ranges for x in before[: len(self.start)]):
                self._analyze(before, after)
            return after

        return traced

    def _analyze(self, before: Sequence[Symbol], after: Sequence[Tensor]) -> None:
        asked, self.limits = set(active_trace().ranges), []
        counters = {}
        for first, old, new in zip(self.start, before, after, strict=False):
            if is_integer(old) and old.dims == ():
                terms, stride = linear_form(new)
                if terms == {id(old): 1}:
                    counters[id(old)] = value_range(first), stride
        wanted = {i: x for i, x in enumerate(before) if id(x) in counters and x in asked}
        last = self._last_step(after[0], counters) if wanted else None
        self.moving = list(wanted) if self.limits else []
        if last is None:
            return
        for i, x in wanted.items():
            first_values, stride = counters[id(x)]
            ends = corners(operator.add, first_values, (0, last * stride))
            if fits_dtype(ends, x):
                self.found[i] = ends

    def _last_step(self, holds: Tensor, counters: Mapping[int, tuple[Bounds, int]]) -> int | None:
        """The greatest number that a step can have, if the next one needs `holds` to be true."""
        node = holds.node if isinstance(holds, Symbol) else None
        if node and node.primitive is bitwise_and:
            parts = [self._last_step(x, counters) for x in node.inputs]
            known = [last for last in parts if last is not None]
            return functools.reduce(smaller, known) if known else None
        if not node or node.primitive not in (less, less_equal) or not is_integer(node.inputs[0]):
            return None
        # Times the sign, the moving side rises toward the limit.
        for sign, (moving, limit) in ((1, node.inputs), (-1, node.inputs[::-1])):
            terms, offset = linear_form(moving)
            if not terms.keys() <= counters.keys():
                continue
            slope = sign * sum(c * counters[x][1] for x, c in terms.items())
            if slope <= 0:
                continue
            self.limits.append(limit)
            first = offset, offset
            for x, c in terms.items():
                first = corners(operator.add, first, (c * counters[x][0][0], c * counters[x][0][1]))
            end = value_range(limit)[sign > 0] + sign * (node.primitive is less_equal)
            if fits_dtype(first, moving) and fits_dtype((end - slope, end + slope), moving):
                return larger(ceil_div(sign * (end - first[sign < 0]), slope), 0)
        return None


def _given(ends: Bounds) -> Bounds:
    return ends
