"""Finding runs of steps that treat the positions along one axis, such as a batch, independently."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.passes.matching import may_fuse, scope_of
from tapeflow._src.compiler.schedule.access import Access, Runs, extents_of, nest
from tapeflow._src.compiler.schedule.steps import (
    Buffer,
    Index,
    KernelStep,
    LoopNest,
    Place,
    Step,
    terms_under,
)
from tapeflow._src.ir.symbolic_sizes import quotient
from tapeflow._src.templates.buckets import typical

_PATIENCE = 24  # Steps in a row that may stay outside before a region ends.
_Uses = dict[Buffer, list[tuple[KernelStep, Place]]]


class Cut(NamedTuple):
    """An access as the runs outside an axis of its domain, the axis's stride, and those inside."""

    outer: tuple[tuple[int, int], ...]
    stride: int
    inner: tuple[tuple[int, int], ...]


@functools.lru_cache(4096)
def cut(runs: Runs, unit: int, count: int) -> Cut | None:
    """Cuts an access at the axis of `count` positions that are `unit` points apart."""
    at = Access(0, runs)
    cuts = at.cuts | {unit, unit * count}
    if not nest(cuts) or any(unit < size < unit * count for size in cuts):
        return None
    extents = extents_of(cuts)
    runs = tuple(zip(extents, at.strides(extents), strict=True))
    axis = sum(size > unit * count for size in cuts)
    return Cut(runs[:axis], runs[axis][1], runs[axis + 1 :])


@functools.lru_cache(4096)
def _unit_for(runs: Runs, stride: int, count: int) -> int | None:
    """The axis of the domain along which an access moves by `stride`, `count` times."""
    unit = 1
    for extent, step in reversed(runs):
        steps = quotient(stride, step) if step > 0 else None
        if steps is not None and steps > 0 and quotient(extent, steps * count) is not None:
            return unit * steps
        unit *= extent
    return None


def _keeps_to_its_position(place: Place, parts: Cut, count: int) -> bool:
    """Whether no other axis of the domain moves the access to another position's elements."""
    if place.shift or parts.stride <= 0:
        return False
    return _stays_within(parts, count, place.buffer.size, place.access.offset)


@functools.lru_cache(4096)
def _stays_within(parts: Cut, count: int, size: int, offset: int) -> bool:
    period = parts.stride * count
    if quotient(size, period) is None:
        return False
    runs = parts.outer + parts.inner
    moves = [(n - 1) * step for n, step in runs if quotient(step, period) is None]
    start = offset % period
    low, high = (start + sum(m for m in moves if (m > 0) == up) for up in (False, True))
    return low >= 0 and high < parts.stride


def _written(step: KernelStep) -> list[Buffer]:
    return [s.place.buffer for s in step.stores] if isinstance(step, LoopNest) else step.writes


def _counts_positions(step: KernelStep, unit: int, count: int) -> bool:
    """Whether an Index varies along the axis. In a tile, it would start again from 0."""
    stores = step.stores if isinstance(step, LoopNest) else []
    ramps = (t.access for store in stores for t in terms_under(store.term) if isinstance(t, Index))
    return any((parts := cut(at.runs, unit, count)) is None or parts.stride for at in ramps)


@dataclasses.dataclass
class Region:
    """Steps that can run one position at a time, and the steps that stood between them."""

    count: int  # Positions along the axis.
    shared_limit: int  # Bytes that a step may read whole at every position.
    # The axis in each step's domain, as the number of points between two positions.
    units: dict[KernelStep, int] = dataclasses.field(default_factory=dict)
    # How many elements apart the positions are in each buffer that the region writes.
    strides: dict[Buffer, int] = dataclasses.field(default_factory=dict)
    before: list[Step] = dataclasses.field(default_factory=list)  # Must run earlier.
    after: list[Step] = dataclasses.field(default_factory=list)  # Must run later.
    steps: list[KernelStep] = dataclasses.field(default_factory=list)

    def cut(self, member: KernelStep, at: Access) -> Cut:
        """One of a member's accesses, cut at the region's axis."""
        parts = cut(at.runs, self.units[member], self.count)
        assert parts, "a step only joins if all its accesses can be cut"
        return parts

    def join(self, step: KernelStep, unit: int | None) -> bool:
        """Adds a step, if it keeps to the region's positions along the axis `unit`."""
        if unit is None or (self.steps and scope_of(step.node) != scope_of(self.steps[0].node)):
            return False
        written = _written(step)
        found: dict[Buffer, int] = {}
        for place in step.places:
            parts, buffer = cut(place.access.runs, unit, self.count), place.buffer
            if parts is None or (parts.stride == 0 and typical(buffer.bytes) > self.shared_limit):
                return False
            if buffer in written or buffer in self.strides:
                known = self.strides.get(buffer) or found.setdefault(buffer, parts.stride)
                if known != parts.stride or not _keeps_to_its_position(place, parts, self.count):
                    return False
        cuts = step.cuts | {unit, unit * self.count}
        if not nest(cuts) or _counts_positions(step, unit, self.count):
            return False
        self.strides |= found
        self.units[step] = unit
        self.steps.append(step)
        return True

    def follow(self, step: KernelStep) -> bool:
        """Adds a step along the axis of a buffer that it shares with the region."""
        place = next(p for p in step.places if p.buffer in self.strides)
        return self.join(step, _unit_for(place.access.runs, self.strides[place.buffer], self.count))

    def grow(self, later: Iterator[Step]) -> None:
        """Sorts the steps that follow the first into the region, or before or after it."""
        waiting: set[Buffer] = set()
        outside: list[tuple[list[Step], Step]] = []  # Since the last step that joined.
        for step in later:
            if not isinstance(step, KernelStep) or len(outside) == _PATIENCE:
                break
            touched = step.reads + step.writes
            ready = waiting.isdisjoint(touched)
            if ready and self.strides.keys().isdisjoint(touched):
                outside.append((self.before, step))
            elif ready and self.follow(step):
                for side, other in outside:
                    side.append(other)
                outside.clear()
            else:
                waiting.update(step.writes)
                outside.append((self.after, step))

    def take_in_feeders(self) -> None:
        """Moves in the earlier steps that only prepare each position's own data."""
        if not self.before:
            return
        needed: set[Buffer] = set()  # By the steps that stay before.
        uses: _Uses = collections.defaultdict(list)
        for member in self.steps:
            _note_uses(uses, member)
        staying: list[Step] = []
        count = len(self.steps)
        for step in reversed(self.before):
            assert isinstance(step, KernelStep)
            if needed.isdisjoint(step.writes) and self._feeds(step, uses):
                _note_uses(uses, step)
            else:
                needed.update(step.reads, step.writes)
                staying.append(step)
        self.before, self.steps = staying[::-1], self.steps[count:][::-1] + self.steps[:count]

    def _feeds(self, step: KernelStep, uses: _Uses) -> bool:
        """Adds a step, if the members use each position of its results at that position only."""
        strides: dict[Buffer, int] = {}
        for buffer in _written(step):
            for member, place in uses[buffer]:
                parts = self.cut(member, place.access)
                agrees = strides.setdefault(buffer, parts.stride) == parts.stride
                if not agrees or not _keeps_to_its_position(place, parts, self.count):
                    return False
        known = {buffer: self.strides[buffer] for buffer in strides if buffer in self.strides}
        self.strides |= strides
        if strides and self.follow(step):
            return True
        for buffer in strides:
            del self.strides[buffer]
        self.strides |= known
        return False


def _note_uses(uses: _Uses, step: KernelStep) -> None:
    for place in step.places:
        uses[place.buffer].append((step, place))


def regions_from(
    steps: Sequence[Step], first: int, shared_limit: int, ends: Container[Step] = ()
) -> Iterator[Region]:
    """The regions that begin at a step, one for each of the first axes of its result.

    None reaches past a step that is among `ends`.
    """
    seed = steps[first]
    if not isinstance(seed, KernelStep) or not may_fuse(scope_of(seed.node)):
        return
    place, dims = seed.places[-1], [n for n in seed.node.output.dims if n > 1]
    stride = seed.node.output.type.size
    for count in dims[: min(2, len(dims) - 1)]:
        stride //= count
        region = Region(count, shared_limit)
        if region.join(seed, _unit_for(place.access.runs, stride, count)):
            later = (steps[i] for i in range(first + 1, len(steps)))
            region.grow(itertools.takewhile(lambda step: step not in ends, later))
            yield region
