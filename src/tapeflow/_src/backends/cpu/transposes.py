"""Large transposing copies, which native/kernels/transpose.cpp makes a square at a time.

A loop kernel would load their elements one by one, and can only block axes that it can divide.
"""

import dataclasses
from collections.abc import Mapping

from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.backends.cpu.jit import Code, Kernel
from tapeflow._src.backends.cpu.launches import Launch
from tapeflow._src.backends.cpu.target import Tuning
from tapeflow._src.compiler.schedule.access import extents_of
from tapeflow._src.compiler.schedule.steps import Load, LoopNest
from tapeflow._src.templates.buckets import typical

_SHORTEST_SIDE = 16
_SMALLEST = 1 << 15  # Elements.


@dataclasses.dataclass(eq=False)
class _TransposeCall:
    bits: int
    axes: list[int]
    work: int
    parallel: bool
    kernels: tuple[Kernel, ...] = ()
    flops: int = 0

    def instruction(self, code: Mapping[Kernel, Code]) -> tuple[Instruction, Instruction]:
        return (f"transpose{self.bits}",), (self.axes, self.parallel)


def transposing_launch(loop: LoopNest, tuning: Tuning) -> Launch | None:
    """The call that makes a loop nest, if that is such a copy."""
    store = loop.stores[0]
    term, result = store.term, store.place
    if len(loop.stores) != 1 or not store.plain or not isinstance(term, Load):
        return None
    source, extents = term.place, extents_of(loop.cuts)
    if source.shift or len(extents) < 2 or term.dtype.size not in (2, 4, 8):
        return None
    reads, writes = source.access.strides(extents), result.access.strides(extents)
    if 1 not in reads or 1 not in writes or reads.index(1) == writes.index(1):
        return None
    square = [reads.index(1), writes.index(1)]
    size = typical(store.size)
    if size < _SMALLEST or min(typical(extents[i]) for i in square) < _SHORTEST_SIDE:
        return None
    order = square + [i for i in reversed(range(len(extents))) if i not in square]
    axes = [n for i in order for n in (extents[i], reads[i], writes[i])]
    parallel = tuning.threaded and size >= tuning.target.costs.parallel_work
    call = _TransposeCall(8 * term.dtype.size, axes, store.size, parallel)
    pointers = [(place.buffer, place.access.offset) for place in (source, result)]
    return Launch(loop.node, call, pointers, loop.reads, loop.writes)
