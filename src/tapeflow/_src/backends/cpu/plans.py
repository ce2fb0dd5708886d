"""Planning each distinct problem once.

The layers of a model, or the steps of an unrolled loop, differ only in their buffers. So a step is
described without those, and takes over the plan of an earlier one that has the same description.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tapeflow._src.backends.cpu.gemm import GemmCall
from tapeflow._src.backends.cpu.launches import Launch, Pointer, loop_launches
from tapeflow._src.backends.cpu.loop_plan import plan_loop
from tapeflow._src.backends.cpu.small_products import plan_small_product
from tapeflow._src.backends.cpu.target import Tuning
from tapeflow._src.backends.cpu.transposes import transposing_launch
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
    Store,
    Term,
)

_MOST_LANES = 64  # A plan only asks of an offset whether it is a whole number of vectors.


class _Description:
    """All that the plan and the kernels of a loop nest depend on, as `key`."""

    def __init__(self, loop: LoopNest) -> None:
        self.buffers: dict[Buffer, int] = {}
        self.pointers: dict[Pointer, int] = {}
        self._numbers: dict[Term | Place, int] = {}
        self._parts: list[Hashable] = []
        stores = [self._store(store, store in loop.unused) for store in loop.stores]
        self.key = *self._parts, *stores

    def _store(self, store: Store, unused: bool) -> Hashable:
        neutral = None if store.neutral is None else store.neutral.tobytes()
        parts = self._term(store.term), self._place(store.place), *map(self._place, store.loads)
        return store.size, store.cuts, store.cost, store.combine, neutral, unused, parts

    def _place(self, place: Place) -> int:
        if (number := self._numbers.get(place)) is not None:
            return number
        buffer, (offset, runs), shift, step = place
        part = (
            self.buffers.setdefault(buffer, len(self.buffers)),
            self.pointers.setdefault((buffer, offset), len(self.pointers)),
            buffer.dtype,
            buffer.size,
            offset % _MOST_LANES if type(offset) is int else offset,
            runs,
            shift and self._term(shift),
            step,
        )
        number = self._numbers[place] = len(self._parts)
        self._parts.append(part)
        return number

    def _term(self, term: Term) -> int:
        if (number := self._numbers.get(term)) is not None:
            return number
        part: Hashable
        match term:
            case Apply():
                part = term.primitive, term.dtype, *map(self._term, term.operands)
            case Load():
                part = self._place(term.place)
            case Const():
                part = term.dtype, term.value.tobytes()
            case Index():
                part = term.dtype, term.access
            case Checked():
                part = term.message, term.bound, self._term(term.operands[0])
        number = self._numbers[term] = len(self._parts)
        self._parts.append(part)
        return number


class _Planned(NamedTuple):
    """The launches of the first loop nest that had some description."""

    loop: LoopNest
    description: _Description
    launches: list[Launch]
    streamed: dict[int, bool]  # By the number of a buffer, for those that were asked about.

    def moved_to(self, loop: LoopNest, description: _Description) -> list[Launch]:
        buffers = dict(zip(self.description.buffers, description.buffers, strict=True))
        pointers = dict(zip(self.description.pointers, description.pointers, strict=True))
        nodes = {a.node: b.node for a, b in zip(self.loop.stores, loop.stores, strict=True)}
        moved = []
        for old in self.launches:
            for buffer in old.writes:
                if buffer not in buffers:  # It holds partial sums.
                    buffers[buffer] = Buffer(buffer.dtype, buffer.size)
            own = [pointers.get(p) or (buffers[p[0]], p[1]) for p in old.pointers]
            reads, writes = [buffers[b] for b in old.reads], [buffers[b] for b in old.writes]
            moved.append(Launch(nodes[old.node], old.call, own, reads, writes))
        return moved


class Plans:
    """The plans of one compilation. With symbolic sizes they rest on its guards."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        # Those for the steps of a tile, which has one thread.
        self.alone: Plans = Plans(tuning._replace(threaded=False)) if tuning.threaded else self
        self._gemms: dict[Hashable, GemmCall] = {}
        self._loops: dict[Hashable, _Planned] = {}
        self._works: dict[Hashable, int] = {}

    def gemm(self, step: Matmul) -> GemmCall:
        x, y, result = step.places
        dtypes = x.buffer.dtype, y.buffer.dtype, result.buffer.dtype
        key = step.extents, x.access.runs, y.access.runs, result.access.runs, dtypes
        if (call := self._gemms.get(key)) is None:
            call = self._gemms[key] = GemmCall(step, self.tuning)
        return call

    def typical_work(self, step: KernelStep) -> int:
        if isinstance(step, Matmul):
            return (plan_small_product(step, self.tuning) or self.gemm(step)).typical_work
        key = _Description(step).key
        if (work := self._works.get(key)) is None:
            work = self._works[key] = plan_loop(step, self.tuning).typical_work
        return work

    def launches(self, step: KernelStep, streams: Callable[[Buffer], bool]) -> Sequence[Launch]:
        """The calls that make a step. `streams` picks buffers that avoid the caches."""
        if isinstance(step, Matmul):
            pointers = [(place.buffer, place.access.offset) for place in step.places]
            call = plan_small_product(step, self.tuning) or self.gemm(step)
            return [Launch(step.node, call, pointers, step.reads, step.writes)]
        if transposing := transposing_launch(step, self.tuning):
            return [transposing]
        description = _Description(step)
        known, buffers = self._loops.get(description.key), list(description.buffers)
        if known and all(streams(buffers[i]) == answer for i, answer in known.streamed.items()):
            return known.moved_to(step, description)
        streamed: dict[int, bool] = {}

        def noting(buffer: Buffer) -> bool:
            return streamed.setdefault(description.buffers[buffer], streams(buffer))

        launches = loop_launches(step, self.tuning, noting)
        self._loops[description.key] = _Planned(step, description, launches, streamed)
        return launches
