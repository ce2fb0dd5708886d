"""Grouping stores into kernels.

Steps stand in the order in which they run, and a store may only join a kernel that is no earlier
than everything it reads, so no cycle can form.
"""

import collections

from tapeflow._src.compiler.passes.matching import may_fuse, scope_of
from tapeflow._src.compiler.schedule.access import Access, access, in_order, nest
from tapeflow._src.compiler.schedule.lowering import Item, Lowering
from tapeflow._src.compiler.schedule.steps import (
    Buffer,
    LoopNest,
    Matmul,
    Opaque,
    Schedule,
    Step,
    Store,
)
from tapeflow._src.compiler.schedule.storage import Cost
from tapeflow._src.ir.graph import Graph
from tapeflow._src.templates.buckets import typical

# A kernel with more instructions, or more places to load from, would run out of registers.
_MAX_COST, _MAX_STREAMS = 400, 28
_LOOK_BACK = 16  # Steps. Joining an earlier kernel than that would keep the result alive too long.
_SMALL = 1 << 10  # Points. Below this, a launch costs more than an unrelated neighbour does.


def _reduced_runs(store: Store) -> Access:
    """Which parts of the domain a reduction sums over, however its result is laid out."""
    runs, stride = [], 1
    for extent, step in reversed(store.place.access.runs):
        runs.append((extent, stride if step != 0 else 0))
        stride *= extent
    return access(0, reversed(runs))


def _in_registers(store: Store) -> bool:
    """Whether a later store of the same kernel can have the value without loading it."""
    whole = store.place.buffer.size == store.size
    return store.plain and whole and store.place.access == in_order(store.size)


def _can_share(stores: list[Store]) -> bool:
    """Whether stores, in this order, can be made by one kernel."""
    first, scope = stores[0], scope_of(stores[0].node)
    if not may_fuse(scope) or sum([s.cost for s in stores]) > _MAX_COST:
        return False
    for s in stores:
        if s.size != first.size or scope_of(s.node) != scope or not (s.plain or s.reduces):
            return False
    if len({_reduced_runs(s) for s in stores if s.reduces}) > 1:
        return False
    writers = {s.place.buffer: s for s in stores}
    streams = set()
    for store in stores:
        if store.ordered and sum(s.place.buffer is store.place.buffer for s in stores) > 1:
            return False
        for load in store.loads:
            writer = writers.get(load.buffer)
            if writer is None:
                streams.add(load)
            elif load != writer.place or not _in_registers(writer):
                return False
    return len(streams) <= _MAX_STREAMS and nest(first.cuts.union(*[s.cuts for s in stores]))


class _Kernel:
    """The stores of a loop nest, which more may join."""

    __slots__ = ("size", "stores")

    def __init__(self, store: Store) -> None:
        self.stores, self.size = [store], store.size


_Group = _Kernel | Matmul | Opaque


class _Grouping:
    """Takes items in order, and puts each store in a recent loop nest or in a new one."""

    def __init__(self, fuse: bool) -> None:
        self.fuse = fuse
        self.steps: list[_Group | None] = []  # None where a kernel was merged into a later one.
        self.position: dict[_Group, int] = {}
        self.writers: dict[Buffer, list[_Group]] = collections.defaultdict(list)
        self.readers: dict[_Group, set[_Group]] = collections.defaultdict(set)

    def add(self, item: Item) -> None:
        reads = item.reads if not isinstance(item, Store) else [load.buffer for load in item.loads]
        if isinstance(item, Store) and item.ordered:
            reads = [*reads, item.place.buffer]
        sources = list({step: None for buffer in reads for step in self.writers[buffer]})
        step = self._place(item, sources) if isinstance(item, Store) else self._append(item)
        for buffer in [item.place.buffer] if isinstance(item, Store) else item.writes:
            self.writers[buffer].append(step)
        for source in sources:
            if source is not step:
                self.readers[source].add(step)
                if self.fuse and isinstance(source, _Kernel) and isinstance(step, _Kernel):
                    self._absorb(source, step)

    def _append(self, step: _Group) -> _Group:
        self.position[step] = len(self.steps)
        self.steps.append(step)
        return step

    def _place(self, store: Store, sources: list[_Group]) -> _Group:
        earliest = max([len(self.steps) - _LOOK_BACK, 0, *map(self.position.__getitem__, sources)])
        for step in reversed(self.steps[earliest:] if self.fuse else []):
            if not isinstance(step, _Kernel) or step.size != store.size:
                continue
            if (step in sources or self._related(step, store)) and _can_share(
                [*step.stores, store]
            ):
                step.stores.append(store)
                return step
        return self._append(_Kernel(store))

    @staticmethod
    def _related(loop: _Kernel, store: Store) -> bool:
        """Whether sharing a kernel saves a launch that matters, or a pass over a large buffer."""
        if typical(store.size) < _SMALL:
            return {s.reduces for s in loop.stores} == {store.reduces}
        large = {
            load for load in store.loads if 4 * typical(load.buffer.size) >= typical(store.size)
        }
        return any(not large.isdisjoint(other.loads) for other in loop.stores)

    def _absorb(self, source: _Kernel, loop: _Kernel) -> None:
        """Moves a kernel that nothing else reads yet into the one that does."""
        if self.readers[source] != {loop} or not _can_share(source.stores + loop.stores):
            return
        loop.stores[:0] = source.stores
        self.steps[self.position[source]] = None
        for store in source.stores:
            writers = self.writers[store.place.buffer]
            writers[:] = [loop if writer is source else writer for writer in writers]
            for buffer in [store.place.buffer, *(load.buffer for load in store.loads)]:
                for writer in self.writers[buffer]:
                    if source in self.readers[writer]:
                        self.readers[writer] = self.readers[writer] - {source} | {loop} - {writer}


def schedule(graph: Graph, cost: Cost) -> Schedule:
    """The steps that compute a graph, in the order in which they run."""
    inputs, items, outputs = Lowering(graph, cost).run()
    grouping = _Grouping(graph.options.optimize)
    for item in items:
        grouping.add(item)
    groups = [group for group in grouping.steps if group]
    read = {buffer for group in groups for buffer in _reads(group)} | set(outputs)
    steps: list[Step] = []
    for group in groups:
        if not isinstance(group, _Kernel):
            steps.append(group)
            continue
        unused = {store for store in group.stores if store.place.buffer not in read}
        if len(unused) < len(group.stores):
            steps.append(LoopNest(group.stores, unused))
    return Schedule(inputs, steps, outputs)


def _reads(group: _Group) -> list[Buffer]:
    if not isinstance(group, _Kernel):
        return group.reads
    local = {store.place.buffer for store in group.stores}
    return [p.buffer for store in group.stores for p in store.loads if p.buffer not in local]
