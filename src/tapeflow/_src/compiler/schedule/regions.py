"""Finding runs of steps that treat the positions along one axis, such as a batch, independently."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tapeflow._src.compiler.passes.rewriting import may_fuse, scope_of
from tapeflow._src.compiler.schedule.access import Access, extents_of, nest
from tapeflow._src.compiler.schedule.steps import (
    Buffer,
    Loop,
    Matmul,
    Opaque,
    Place,
    Step,
    terms_under,
)

_PATIENCE = 24  # Steps in a row that may stay outside before a region ends.


class Cut(NamedTuple):
    """An access as the runs outside an axis of its domain, the axis's stride, and those inside."""

    outer: tuple[tuple[int, int], ...]
    stride: int
    inner: tuple[tuple[int, int], ...]


@functools.lru_cache(4096)
def cut(at: Access, unit: int, count: int) -> Cut | None:
    """Cuts at the axis of `count` positions that are `unit` points apart."""
    cuts = at.cuts | {unit, unit * count}
    if not nest(cuts) or any(unit < size < unit * count for size in cuts):
        return None
    extents = extents_of(cuts)
    runs = tuple(zip(extents, at.strides(extents), strict=True))
    axis = sum(size > unit * count for size in cuts)
    return Cut(runs[:axis], runs[axis][1], runs[axis + 1 :])


def _unit_for(at: Access, stride: int, count: int) -> int | None:
    """The axis of the domain along which an access moves by `stride`, `count` times."""
    unit = 1
    for extent, step in reversed(at.runs):
        if 0 < step <= stride and stride % step == 0 and (step * extent) % (stride * count) == 0:
            return unit * stride // step
        unit *= extent
    return None


def _keeps_to_its_position(place: Place, parts: Cut, count: int) -> bool:
    """Whether no other axis of the domain moves the access to another position's elements."""
    period = parts.stride * count
    if parts.stride <= 0 or place.buffer.size % period or place.shift:
        return False
    moves = [(n - 1) * step for n, step in parts.outer + parts.inner if step % period]
    start = place.access.offset % period
    low, high = (start + sum(m for m in moves if (m > 0) == up) for up in (False, True))
    return low >= 0 and high < parts.stride


def places_of(step: Loop | Matmul) -> list[Place]:
    if isinstance(step, Matmul):
        return [step.x, step.y, step.result]
    return [place for store in step.stores for place in (*store.loads, store.place)]


def _written(step: Loop | Matmul) -> set[Buffer]:
    return {s.place.buffer for s in step.stores} if isinstance(step, Loop) else set(step.writes)


def _counts_positions(step: Loop | Matmul, unit: int, count: int) -> bool:
    stores = step.stores if isinstance(step, Loop) else []
    ramps = (t.detail for store in stores for t in terms_under(store.term) if t.op == "position")
    return any((parts := cut(at, unit, count)) is None or parts.stride for at in ramps)


@dataclasses.dataclass
class Region:
    count: int  # Positions along the axis.
    shared_limit: int  # Bytes that a step may read whole at every position.
    units: dict[Any, int] = dataclasses.field(default_factory=dict)  # The axis, in each step.
    strides: dict[Buffer, int] = dataclasses.field(default_factory=dict)  # Of what is written.
    before: list[Step] = dataclasses.field(default_factory=list)  # Must run earlier.
    after: list[Step] = dataclasses.field(default_factory=list)  # Must run later.
    steps: list[Any] = dataclasses.field(default_factory=list)

    def join(self, step: Loop | Matmul, unit: int | None) -> bool:
        """Adds a step, if it keeps to the region's positions along the axis `unit`."""
        if unit is None or (self.steps and scope_of(step.node) != scope_of(self.steps[0].node)):
            return False
        written = _written(step)
        found: dict[Buffer, int] = {}
        for place in places_of(step):
            parts, buffer = cut(place.access, unit, self.count), place.buffer
            if parts is None or (parts.stride == 0 and buffer.bytes > self.shared_limit):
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

    def follow(self, step: Loop | Matmul) -> bool:
        """Adds a step along the axis of a buffer that it shares with the region."""
        place = next(p for p in places_of(step) if p.buffer in self.strides)
        return self.join(step, _unit_for(place.access, self.strides[place.buffer], self.count))

    def grow(self, later: Iterator[Step]) -> None:
        """Sorts the steps that follow the first into the region, or before or after it."""
        waiting: set[Buffer] = set()
        outside: list[tuple[list[Step], Step]] = []  # Since the last step that joined.
        for step in later:
            if isinstance(step, Opaque) or len(outside) == _PATIENCE:
                break
            touched = {*step.reads, *step.writes}
            independent = waiting.isdisjoint(touched) and self.strides.keys().isdisjoint(touched)
            if independent:
                outside.append((self.before, step))
            elif waiting.isdisjoint(touched) and self.follow(step):
                for side, other in outside:
                    side.append(other)
                outside.clear()
            else:
                waiting.update(step.writes)
                outside.append((self.after, step))

    def take_in_feeders(self) -> None:
        """Moves in the earlier steps that only prepare each position's own data."""
        needed: set[Buffer] = set()  # By the steps that stay before.
        for step in self.before[::-1]:
            assert not isinstance(step, Opaque)
            if needed.isdisjoint(step.writes) and self._feeds(step):
                self.before.remove(step)
            else:
                needed.update(step.reads, step.writes)

    def _feeds(self, step: Loop | Matmul) -> bool:
        written = _written(step)
        strides: dict[Buffer, int] = {}
        for member in self.steps:
            for place in places_of(member):
                if place.buffer in written:
                    parts: Any = cut(place.access, self.units[member], self.count)
                    agrees = strides.setdefault(place.buffer, parts.stride) == parts.stride
                    if not agrees or not _keeps_to_its_position(place, parts, self.count):
                        return False
        known, self.strides = self.strides, self.strides | strides
        if not strides or not self.follow(step):
            self.strides = known
            return False
        self.steps.insert(0, self.steps.pop())
        return True


def regions_from(steps: Sequence[Step], first: int, shared_limit: int) -> Iterator[Region]:
    """The regions that begin at a step, one for each of the first axes of its result."""
    seed = steps[first]
    if isinstance(seed, Opaque) or not may_fuse(scope_of(seed.node)):
        return
    place, dims = places_of(seed)[-1], [n for n in seed.node.output.dims if n > 1]
    stride = seed.node.output.type.size
    for count in dims[: min(2, len(dims) - 1)]:
        stride //= count
        region = Region(count, shared_limit)
        if region.join(seed, _unit_for(place.access, stride, count)):
            region.grow(steps[i] for i in range(first + 1, len(steps)))
            yield region
