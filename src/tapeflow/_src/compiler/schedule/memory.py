"""Planning memory: where each buffer lives, and when it is made and freed.

Buffers that stay inside kernels share one arena. Those that leave them, as results or into other
instructions, each have a slot of their own.
"""

import bisect
import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

import numpy as np

from tapeflow._src.compiler.schedule.steps import Buffer, Opaque
from tapeflow._src.ir.symbolic_sizes import SymbolicSize, ceil_div, larger
from tapeflow._src.templates.buckets import typical
from tapeflow._src.util.switches import USES_ARENA

_ALIGNMENT = 64  # Bytes in the widest vector, to which streaming stores must be aligned.
_LARGE = 1 << 20  # Bytes. Where smaller buffers lie matters little to the peak.


class UsesBuffers(Protocol):
    """A step, or whatever a back end has made of one."""

    @property
    def reads(self) -> Iterable[Buffer]: ...

    @property
    def writes(self) -> Iterable[Buffer]: ...


class Arena:
    """Hands out ranges of bytes, by best fit among those that were given back."""

    def __init__(self) -> None:
        self.size = 0
        self._free: list[tuple[int, int]] = []  # (start, end), sorted and never adjacent.

    @property
    def typical_size(self) -> int:
        return self.size

    def take(self, size: int) -> int:
        fits = [
            (end - start, i) for i, (start, end) in enumerate(self._free) if end - start >= size
        ]
        if fits:
            index = min(fits)[1]
            start, end = self._free.pop(index)
            if start + size < end:
                self._free.insert(index, (start + size, end))
            return start
        at_end = self._free and self._free[-1][1] == self.size
        start = self._free.pop()[0] if at_end else self.size
        self.size = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        end, index = start + size, bisect.bisect(self._free, (start, start))
        if index < len(self._free) and self._free[index][0] == end:
            end = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, end))

    def offsets(self) -> Callable[[int], int]:
        """From what `take` gave to an offset in bytes."""
        return lambda start: start


class Bins:
    """An arena for symbolic sizes, whose ranges cannot be compared. It reuses whole bins."""

    def __init__(self) -> None:
        self._sizes: list[int] = []  # Of each bin: the largest that it has held.
        self._typical: list[int] = []
        self._free: list[int] = []

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @property
    def typical_size(self) -> int:
        return sum(self._typical)

    def take(self, size: int) -> int:
        """The smallest free bin that is large enough, or else the largest, which grows."""
        usual = typical(size)
        if not self._free:
            self._free.append(len(self._sizes))
            self._sizes.append(size)
            self._typical.append(usual)
        best = min(
            self._free, key=lambda i: (self._typical[i] < usual, abs(self._typical[i] - usual))
        )
        self._free.remove(best)
        self._sizes[best] = larger(self._sizes[best], size)
        self._typical[best] = max(self._typical[best], usual)
        return best

    def give_back(self, taken: int, size: int) -> None:
        self._free.append(taken)

    def offsets(self) -> Callable[[int], int]:
        return list(itertools.accumulate(self._sizes, initial=0)).__getitem__


@dataclasses.dataclass
class MemoryPlan:
    """Slots are numbered: inputs, constants, the arena, and then the other buffers."""

    constants: list[np.ndarray]
    arena_slot: int
    arena_bytes: int = 0
    arena_end: int = -1  # The index of the last step that uses the arena.
    slot_count: int = 0
    footprint: int = 0  # Typical bytes, if a freed block is only used again at its own size.
    # A slot, and an offset in bytes.
    places: dict[Buffer, tuple[int, int]] = dataclasses.field(default_factory=dict)
    # By the index of a step: buffers to allocate before it, and those that it is the last to use.
    allocate: dict[int, list[Buffer]] = dataclasses.field(default_factory=dict)
    last_used: dict[int, list[Buffer]] = dataclasses.field(default_factory=dict)


def _padded(buffer: Buffer) -> int:
    return larger(1, ceil_div(buffer.bytes, _ALIGNMENT)) * _ALIGNMENT


def _lifetimes(
    steps: Sequence[UsesBuffers], outputs: Sequence[Buffer]
) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and last step that uses each buffer. An output has no last."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, step in enumerate(steps):
        for buffer in (*step.reads, *step.writes):
            first.setdefault(buffer, index)
            last[buffer] = index
    for buffer in outputs:
        first.setdefault(buffer, len(steps))
        last.pop(buffer, None)
    return first, last


def _in_blocks(buffers: Iterable[Buffer], first: dict[Buffer, int], last: dict[Buffer, int]) -> int:
    """The bytes that the large ones take, with as many blocks of each size as are alive at once."""
    changes: dict[int, list[tuple[float, int]]] = collections.defaultdict(list)
    for buffer in buffers:
        if (size := typical(buffer.bytes)) >= _LARGE:
            changes[size] += [(first[buffer], 1), (last.get(buffer, math.inf) + 1, -1)]
    return sum(
        size * max(itertools.accumulate(change for _, change in sorted(events)))
        for size, events in changes.items()
    )


def plan_memory(
    inputs: Sequence[Buffer], steps: Sequence[UsesBuffers], outputs: Sequence[Buffer]
) -> MemoryPlan:
    """A large buffer that leaves the arena cannot reuse the room of those that have died there.

    So others of its size may have slots too, and then the allocator hands their blocks on.
    """
    opaque = [step for step in steps if isinstance(step, Opaque)]
    escaping = {buffer for step in opaque for buffer in step.reads}.difference(inputs)
    large = {size for buffer in escaping if (size := typical(buffer.bytes)) >= _LARGE}
    plans = [_plan(inputs, steps, outputs, apart) for apart in ([(), large] if large else [()])]
    return min(plans, key=lambda plan: plan.footprint)


def _plan(
    inputs: Sequence[Buffer],
    steps: Sequence[UsesBuffers],
    outputs: Sequence[Buffer],
    apart: Collection[int],
) -> MemoryPlan:
    """Buffers whose typical bytes are among `apart` stay out of the arena."""
    first, last = _lifetimes(steps, outputs)
    opaque = [step for step in steps if isinstance(step, Opaque)]
    self_made = {buffer for step in opaque for buffer in step.writes}
    escaping = {buffer for step in opaque for buffer in step.reads} | set(outputs)
    if apart:
        escaping |= {buffer for buffer in first if typical(buffer.bytes) in apart}
    constants = {buffer: buffer.constant for buffer in first if buffer.constant is not None}
    given = [*inputs, *constants]
    plan = MemoryPlan(list(constants.values()), arena_slot=len(given), slot_count=len(given) + 1)
    plan.places = {buffer: (slot, 0) for slot, buffer in enumerate(given)}
    born, dying = collections.defaultdict(list), collections.defaultdict(list)
    for buffer, index in first.items():
        if buffer not in plan.places:
            born[index].append(buffer)
        dying[last.get(buffer)].append(buffer)

    arena = Bins() if any(type(buffer.size) is SymbolicSize for buffer in first) else Arena()
    for index in range(len(steps) + 1):
        for buffer in born[index]:
            if USES_ARENA and buffer not in escaping and buffer not in self_made:
                plan.places[buffer] = plan.arena_slot, arena.take(_padded(buffer))
                continue
            plan.places[buffer] = plan.slot_count, 0
            plan.slot_count += 1
            if buffer not in self_made:
                plan.allocate.setdefault(index, []).append(buffer)
        for buffer in dying[index]:
            slot, offset = plan.places[buffer]
            if slot == plan.arena_slot:
                arena.give_back(offset, _padded(buffer))
                plan.arena_end = index
            else:
                plan.last_used.setdefault(index, []).append(buffer)
    apart_from_arena = {b for b, (slot, _) in plan.places.items() if slot > plan.arena_slot}
    plan.footprint = arena.typical_size + _in_blocks(apart_from_arena, first, last)
    offset_of, plan.arena_bytes = arena.offsets(), arena.size
    for buffer, (slot, taken) in plan.places.items():
        if slot == plan.arena_slot:
            plan.places[buffer] = slot, offset_of(taken)
    return plan
