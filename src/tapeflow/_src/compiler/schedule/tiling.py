"""Running a chain of steps one tile of a batch at a time.

A thread takes a tile through the whole chain. What the steps hand each other then stays in its
cache, is only the size of a tile, and needs no waiting for other threads.
"""

import collections
import dataclasses
from collections.abc import Callable

from tapeflow._src.compiler.schedule.access import Access, access
from tapeflow._src.compiler.schedule.cost_model import CostModel
from tapeflow._src.compiler.schedule.regions import Region, regions_from
from tapeflow._src.compiler.schedule.steps import (
    Apply,
    Buffer,
    Checked,
    Const,
    Index,
    KernelStep,
    Load,
    LoopNest,
    Matmul,
    Place,
    Schedule,
    Step,
    Store,
    Term,
    Tiled,
)
from tapeflow._src.ir.symbolic_sizes import ceil_div, quotient
from tapeflow._src.templates.buckets import least, typical

# Steps, over all the regions that did not pay. Beyond this, no step gets a second chance: each
# branch into a long chain would otherwise have the rest of the chain looked at again.
_MOST_WASTED = 8000
# The steps that read or write each buffer, with None for being an output of the program.
_Users = dict[Buffer, set[Step | None]]


@dataclasses.dataclass(frozen=True)
class Machine:
    cores: int
    costs: CostModel
    work: Callable[
        [KernelStep], int
    ]  # Of a step at typical sizes on one core, in vector instructions.


class _Tile:
    """Restates the steps of a region for `size` positions."""

    step: KernelStep  # The one that is being restated.

    def __init__(self, region: Region, private: set[Buffer], size: int) -> None:
        self.region, self.size = region, size
        self.private = {b: Buffer(b.dtype, b.size // region.count * size) for b in private}
        self.ports: dict[tuple[Buffer, int], Buffer] = {}
        self.terms: dict[Term, Term] = {}
        self.accesses: dict[tuple[Access, int, int], Access] = {}

    def _access(self, at: Access, period: int = 0) -> Access:
        """With a `period`, the buffer shrinks too, and so do the strides that step over it."""
        key = at, period, self.region.units[self.step]
        if key not in self.accesses:
            self.accesses[key] = self._shrunk(at, period)
        return self.accesses[key]

    def _shrunk(self, at: Access, period: int) -> Access:
        parts = self.region.cut(self.step, at)
        runs, offset = [*parts.outer, (self.size, parts.stride), *parts.inner], at.offset
        if period:
            smaller = parts.stride * self.size
            periods = [quotient(step, period) for _, step in runs]
            pairs = zip(runs, periods, strict=True)
            runs = [(n, step if k is None else k * smaller) for (n, step), k in pairs]
            offset = offset // period * smaller + offset % period
        return access(offset, runs)

    def _place(self, place: Place) -> Place:
        buffer, shift = place.buffer, self._term(place.shift) if place.shift else None
        assert shift is None or isinstance(shift, Checked)
        if buffer in self.private:
            period = self.region.strides[buffer] * self.region.count
            return Place(self.private[buffer], self._access(place.access, period))
        stride = self.region.cut(self.step, place.access).stride
        if (port := self.ports.get((buffer, stride))) is None:
            share = ceil_div(buffer.size, self.region.count) * self.size if stride else buffer.size
            port = self.ports[buffer, stride] = Buffer(buffer.dtype, share)
        return Place(port, self._access(place.access), shift, place.step)

    def _term(self, term: Term) -> Term:
        if term in self.terms:
            return self.terms[term]
        restated: Term
        match term:
            case Load():
                restated = Load(self._place(term.place))
            case Const():
                restated = term
            case Index():
                restated = Index(self._access(term.access), term.dtype)
            case Checked():
                restated = Checked(self._term(term.operands[0]), term.bound, term.message)
            case Apply():
                restated = Apply(term.primitive, tuple(map(self._term, term.operands)), term.dtype)
        self.terms[term] = restated
        return restated

    def _store(self, store: Store) -> Store:
        term, place = self._term(store.term), self._place(store.place)
        loads = list(map(self._place, store.loads))
        ramps = [t.access for t in self.terms.values() if isinstance(t, Index)]
        cuts = place.access.cuts.union(*[p.access.cuts for p in loads], *[at.cuts for at in ramps])
        size = store.size // self.region.count * self.size
        how = store.combine, store.neutral, store.ordered
        return Store(store.node, size, cuts, term, place, loads, store.cost, *how)

    def restated(self, step: KernelStep) -> KernelStep:
        self.step, self.terms = step, {}
        if isinstance(step, LoopNest):
            stores = {store: self._store(store) for store in step.stores}
            return LoopNest(list(stores.values()), {stores[store] for store in step.unused})
        x, y, result = map(self._place, step.places)
        return Matmul(step.node, x.access.cuts | y.access.cuts | result.access.cuts, x, y, result)


def _bytes_per_position(region: Region) -> int:
    """The most that any one step touches."""

    def touched(step: KernelStep) -> int:
        moving = {p.buffer for p in step.places if region.cut(step, p.access).stride}
        return sum(typical(buffer.bytes) for buffer in moving & {*step.reads, *step.writes})

    return max(map(touched, region.steps)) // typical(region.count) + 1


def _tiled(region: Region, private: set[Buffer], tiles: int, machine: Machine) -> Tiled:
    size, larger = divmod(region.count, tiles)
    usual = typical(region.count) % tiles
    result = Tiled(region.steps[-1].node, [], [], [], [])
    for positions, count, weight in (
        (size + 1, larger, usual),
        (size, tiles - larger, tiles - usual),
    ):
        if count != 0:
            tile = _Tile(region, private, positions)
            steps = list(map(tile.restated, region.steps))
            result.ports = list(tile.ports)
            result.parts.append(
                (Schedule(list(tile.ports.values()), [*steps], []), positions, count)
            )
            result.work += weight * sum(
                machine.work(step) + machine.costs.launch_work for step in steps
            )
    outside = dict.fromkeys(buffer for buffer, _ in result.ports)
    result.reads = [buffer for buffer in outside if buffer not in region.strides]
    result.writes = [buffer for buffer in outside if buffer in region.strides]
    return result


def _traffic_saved(region: Region, private: set[Buffer], costs: CostModel) -> int:
    """Bytes that tiles need not move to or from beyond the cache.

    Members find what earlier ones wrote still there. A private buffer is also never fetched to be
    written, nor written back.
    """
    read = {buffer for step in region.steps for buffer in step.reads}
    passes = {b: 3 if b in private else 1 for b in region.strides if b in read}
    return sum(k * n for b, k in passes.items() if (n := typical(b.bytes)) > costs.core_cache)


def _if_worthwhile(region: Region, users: _Users, machine: Machine) -> Tiled | None:
    """The region as a Tiled step, if that should be quicker than its steps one after another."""
    costs, count = machine.costs, typical(region.count)
    if len(region.steps) < 2 or least(region.count) < machine.cores:
        return None
    each = _bytes_per_position(region)
    if each > 2 * costs.core_cache:
        return None
    works = list(map(machine.work, region.steps))
    if sum(works) < costs.tiling_work:
        return None
    rounds = -(-count * each // (machine.cores * costs.core_cache // 2))
    tiles = min(least(region.count), rounds * machine.cores)
    private = {b for b in region.strides if users[b] <= region.units.keys()}
    spilled = _traffic_saved(region, private, costs)
    if len(region.steps) == 2 and not spilled:
        return None
    tiled = _tiled(region, private, tiles, machine)

    # Apart, a step runs on one core or makes them meet, and its results leave the cache.
    apart = sum(min(work, work / machine.cores + costs.wait_work) for work in works)
    # The share of the tiles' work that falls to the core with the most.
    busiest = min(1, -(-tiles // machine.cores) * -(-count // tiles) / count)
    uneven = busiest if tiles <= 2 * machine.cores else -(-tiles // machine.cores) / tiles
    return (
        tiled
        if tiled.work * uneven + costs.wait_work
        < apart + spilled / costs.spilled_bytes / machine.cores
        else None
    )


def tile(schedule: Schedule, machine: Machine) -> list[Step]:
    """The steps of a schedule, with a Tiled step in place of each region that gains by it."""
    users: _Users = collections.defaultdict(set)
    for step in schedule.steps:
        for buffer in (*step.reads, *step.writes):
            users[buffer].add(step)
    for buffer in schedule.outputs:
        users[buffer].add(None)

    steps, first, shared_limit = list(schedule.steps), 0, machine.costs.core_cache // 2
    tried: set[Step] = set()
    refused: set[Step] = set()
    wasted = 0
    while first < len(steps):
        ends = refused if wasted > _MOST_WASTED else ()
        found = [] if steps[first] in tried else [*regions_from(steps, first, shared_limit, ends)]
        if found:
            region = max(found, key=lambda candidate: len(candidate.steps))
            end = first + len(region.before) + len(region.steps) + len(region.after)
            tried.update(region.steps)
            region.take_in_feeders()
            if tiled := _if_worthwhile(region, users, machine):
                steps[first:end] = [*region.before, tiled, *region.after]
                first += len(region.before)
            else:
                refused.update(region.steps)
                wasted += len(region.steps)
        first += 1
    return steps
