"""Grouping stores into kernels.

Steps stand in the order in which they run, and a store may only join a kernel that is no earlier
than everything it reads, so no cycle can form.
"""

import collections

from tapeflow._src.compiler.passes.matching import may_fuse, scope_of
from tapeflow._src.compiler.schedule.access import Access, access, in_order, nest
from tapeflow._src.compiler.schedule.lowering import Item, Lowering
from tapeflow._src.compiler.schedule.steps import Buffer, LoopNest, Schedule, Step, Store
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
    if not may_fuse(scope) or any(
        s.size != first.size or scope_of(s.node) != scope for s in stores
    ):
        return False
    if any(not s.plain and not s.reduces for s in stores):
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
    small = sum(s.cost for s in stores) <= _MAX_COST and len(streams) <= _MAX_STREAMS
    return small and nest(set().union(*(s.cuts for s in stores)))


class _Grouping:
    """Takes items in order, and puts each store in a recent loop nest or in a new one."""

    def __init__(self, fuse: bool) -> None:
        self.fuse = fuse
        self.steps: list[Step | None] = []  # None where a kernel was merged into a later one.
        self.position: dict[Step, int] = {}
        self.writers: dict[Buffer, list[Step]] = collections.defaultdict(list)
        self.readers: dict[Step, set[Step]] = collections.defaultdict(set)

    def add(self, item: Item) -> None:
        reads = item.reads if not isinstance(item, Store) else [load.buffer for load in item.loads]
        if isinstance(item, Store) and item.ordered:
            reads = [*reads, item.place.buffer]
        sources = list(dict.fromkeys(step for buffer in reads for step in self.writers[buffer]))
        step = self._place(item, sources) if isinstance(item, Store) else self._append(item)
        for buffer in [item.place.buffer] if isinstance(item, Store) else item.writes:
            self.writers[buffer].append(step)
        for source in sources:
            if source is not step:
                self.readers[source].add(step)
                if self.fuse and isinstance(source, LoopNest) and isinstance(step, LoopNest):
                    self._absorb(source, step)

    def _append(self, step: Step) -> Step:
        self.position[step] = len(self.steps)
        self.steps.append(step)
        return step

    def _place(self, store: Store, sources: list[Step]) -> Step:
        earliest = max([len(self.steps) - _LOOK_BACK, 0, *map(self.position.__getitem__, sources)])
        for step in reversed(self.steps[earliest:] if self.fuse else []):
            if not isinstance(step, LoopNest) or step.stores[0].size != store.size:
                continue
            if (step in sources or self._related(step, store)) and _can_share(
                [*step.stores, store]
            ):
                step.stores.append(store)
                return step
        return self._append(LoopNest([store]))

    @staticmethod
    def _related(loop: LoopNest, store: Store) -> bool:
        """Whether sharing a kernel saves a launch that matters, or a pass over a large buffer."""
        if typical(store.size) < _SMALL:
            return all(s.reduces == store.reduces for s in loop.stores)
        large = {
            load for load in store.loads if 4 * typical(load.buffer.size) >= typical(store.size)
        }
        return any(not large.isdisjoint(other.loads) for other in loop.stores)

    def _absorb(self, source: LoopNest, loop: LoopNest) -> None:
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
    steps = [step for step in grouping.steps if step]
    read = {buffer for step in steps for buffer in step.reads} | set(outputs)
    for step in steps:
        if isinstance(step, LoopNest):
            step.unused = {store for store in step.stores if store.place.buffer not in read}
    idle = [s for s in steps if isinstance(s, LoopNest) and len(s.unused) == len(s.stores)]
    return Schedule(inputs, [step for step in steps if step not in idle], outputs)
