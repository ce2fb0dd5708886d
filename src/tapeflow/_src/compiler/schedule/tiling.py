"""Running a chain of steps one tile of a batch at a time.

A thread takes a tile through the whole chain. What the steps hand each other then stays in its
cache, is only the size of a tile, and needs no waiting for other threads.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from tapeflow._src.compiler.schedule.access import Access, access, extents_of
from tapeflow._src.compiler.schedule.regions import Region, cut, places_of, regions_from
from tapeflow._src.compiler.schedule.steps import (
    Buffer,
    Loop,
    Matmul,
    Place,
    Schedule,
    Step,
    Store,
    Term,
)
from tapeflow._src.ir.graph import Node


@dataclasses.dataclass(frozen=True)
class Machine:
    cores: int
    cache: int  # Bytes that a core has to itself.
    work: Callable[[Any], int]  # Of a step on one core, in vector instructions.


_LAUNCH = 200  # The work of calling a kernel.
_WAIT = 3000  # The work lost when threads meet.
_LEAST_WORK = 40_000


@dataclasses.dataclass(eq=False)
class Tiled:
    node: Node
    # A buffer outside, and how many elements apart its positions are. Each is an input of a tile.
    ports: list[tuple[Buffer, int]]
    parts: list[tuple[Schedule, int, int]]  # A tile's steps, its positions, and how many such.
    reads: list[Buffer]
    writes: list[Buffer]
    work: int = 0


class _Tile:
    """Restates the steps of a region for `size` positions."""

    def __init__(self, region: Region, private: set[Buffer], size: int) -> None:
        self.region, self.size, self.unit = region, size, 1
        self.private = {b: Buffer(b.dtype, b.size // region.count * size) for b in private}
        self.ports: dict[tuple[Buffer, int], Buffer] = {}
        self.terms: dict[Term, Term] = {}

    def _access(self, at: Access, period: int = 0) -> Access:
        """With a `period`, the buffer shrinks too, and so do the strides that step over it."""
        parts: Any = cut(at, self.unit, self.region.count)
        runs, offset = [*parts.outer, (self.size, parts.stride), *parts.inner], at.offset
        if period:
            smaller = parts.stride * self.size
            runs = [(n, step if step % period else step // period * smaller) for n, step in runs]
            offset = offset // period * smaller + offset % period
        return access(offset, runs)

    def _place(self, place: Place) -> Place:
        buffer, shift = place.buffer, place.shift and self._term(place.shift)
        if buffer in self.private:
            period = self.region.strides[buffer] * self.region.count
            return Place(self.private[buffer], self._access(place.access, period))
        parts: Any = cut(place.access, self.unit, self.region.count)
        share = -(-buffer.size * self.size // self.region.count) if parts.stride else buffer.size
        port = self.ports.setdefault((buffer, parts.stride), Buffer(buffer.dtype, share))
        return Place(port, self._access(place.access), shift, place.step)

    def _term(self, term: Term) -> Term:
        if term not in self.terms:
            restate: Any = {"load": self._place, "position": self._access}.get(term.op)
            detail = restate(term.detail) if restate else term.detail
            self.terms[term] = Term(
                term.op, term.dtype, tuple(map(self._term, term.operands)), detail
            )
        return self.terms[term]

    def _store(self, store: Store) -> Store:
        term, place, loads = (
            self._term(store.term),
            self._place(store.place),
            [*map(self._place, store.loads)],
        )
        ramps = [t.detail for t in self.terms.values() if t.op == "position"]
        cuts = set().union(*(at.cuts for at in [place.access, *(p.access for p in loads), *ramps]))
        size = store.size // self.region.count * self.size
        return dataclasses.replace(store, size=size, cuts=cuts, term=term, place=place, loads=loads)

    def step(self, step: Loop | Matmul) -> Step:
        self.unit, self.terms = self.region.units[step], {}
        if isinstance(step, Loop):
            stores = {store: self._store(store) for store in step.stores}
            return Loop(list(stores.values()), {stores[store] for store in step.unused})
        x, y, result = map(self._place, places_of(step))
        return Matmul(
            step.node, extents_of(x.access.cuts | y.access.cuts | result.access.cuts), x, y, result
        )


def _bytes_per_position(region: Region) -> int:
    """The most that any one step touches."""

    def touched(step: Any) -> int:
        used, unit = {*step.reads, *step.writes}, region.units[step]
        cuts: Any = ((p.buffer, cut(p.access, unit, region.count)) for p in places_of(step))
        return sum(b.bytes for b in {b for b, parts in cuts if parts.stride and b in used})

    return max(map(touched, region.steps)) // region.count + 1


def _tiled(region: Region, private: set[Buffer], tiles: int, machine: Machine) -> Tiled:
    size, larger = divmod(region.count, tiles)
    result = Tiled(region.steps[-1].node, [], [], [], [])
    for positions, count in ((size + 1, larger), (size, tiles - larger)):
        if count:
            tile = _Tile(region, private, positions)
            steps = list(map(tile.step, region.steps))
            result.ports = list(tile.ports)
            result.parts.append((Schedule(list(tile.ports.values()), steps, []), positions, count))
            result.work += count * sum(machine.work(step) + _LAUNCH for step in steps)
    outside = dict.fromkeys(buffer for buffer, _ in result.ports)
    result.reads = [buffer for buffer in outside if buffer not in region.strides]
    result.writes = [buffer for buffer in outside if buffer in region.strides]
    return result


def _if_worthwhile(region: Region, users: dict[Buffer, set[Any]], machine: Machine) -> Tiled | None:
    if len(region.steps) < 3 or region.count < machine.cores:
        return None
    each = _bytes_per_position(region)
    if each > 2 * machine.cache:
        return None
    works = list(map(machine.work, region.steps))
    if sum(works) < _LEAST_WORK:
        return None
    rounds = -(-region.count * each // (machine.cores * machine.cache // 2))
    tiles = min(region.count, rounds * machine.cores)
    private = {b for b in region.strides if users[b] <= region.units.keys()}
    tiled = _tiled(region, private, tiles, machine)

    # Apart, a step runs on one core or makes them meet, and its results leave the cache.
    apart = sum(min(work, work / machine.cores + _WAIT) for work in works)
    spilled = sum(b.bytes for b in private if users[b] and b.bytes > machine.cache)
    busiest = min(1, -(-tiles // machine.cores) * -(-region.count // tiles) / region.count)
    uneven = busiest if tiles <= 2 * machine.cores else -(-tiles // machine.cores) / tiles
    return tiled if tiled.work * uneven + _WAIT < apart + spilled / 8 / machine.cores else None


def tile(schedule: Schedule, machine: Machine) -> list[Any]:
    """The steps of a schedule, with a Tiled step in place of each region that gains by it."""
    users: dict[Buffer, set[Any]] = collections.defaultdict(set)
    for step in schedule.steps:
        for buffer in (*step.reads, *step.writes):
            users[buffer].add(step)
    for buffer in schedule.outputs:
        users[buffer].add(None)

    steps, first, tried = list(schedule.steps), 0, set()
    while first < len(steps):
        found = (
            [] if steps[first] in tried else list(regions_from(steps, first, machine.cache // 2))
        )
        if found:
            region = max(found, key=lambda candidate: len(candidate.steps))
            end = first + len(region.before) + len(region.steps) + len(region.after)
            tried.update(region.steps)
            region.take_in_feeders()
            if tiled := _if_worthwhile(region, users, machine):
                steps[first:end] = [*region.before, tiled, *region.after]  # type: ignore[list-item]
                first += len(region.before)
        first += 1
    return steps
