"""A Matmul step as a batch of blocked multiplications, C = A B.

native/kernels/gemm_plan.cpp chooses the layout and the blocks when a program is made. This module
asks it too, for the cost of a step and for the kernels that it needs.
"""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tapeflow._src._native import describe_gemm
from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.backends.cpu.jit import Code, Kernel
from tapeflow._src.backends.cpu.operations import register_type
from tapeflow._src.backends.cpu.target import Target, Tuning
from tapeflow._src.backends.cpu.tile_kernel import TileKernel
from tapeflow._src.compiler.schedule.access import Access, access, in_order, row_major
from tapeflow._src.compiler.schedule.steps import (
    Buffer,
    Load,
    LoopNest,
    Matmul,
    Place,
    Schedule,
    Step,
    Store,
)
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.templates.buckets import typical

_MOST_VECTORS = 4  # In a tile. This, and the number of shapes, are mirrored in gemm_plan.h.


def _tile_shapes(target: Target) -> list[tuple[int, int]]:
    """Rows and vectors of the tiles whose sums fit in the registers beside their operands."""
    if target.registers < 32:
        return [(6, 2), (4, 3), (2, 4), (2, 4)]
    return [(6, 4), (8, 3), (8, 2), (3, 4)]


@functools.lru_cache(64)
def _machine(target: Target, dtype: DType, threaded: bool) -> bytes:
    """A GemmMachine of gemm_plan.h."""
    c, shapes = target.costs, [n for shape in _tile_shapes(target) for n in shape]
    sizes = c.first_cache, c.core_cache, c.long_stride, c.parallel_work
    steps = c.gemm_load, c.gemm_latency, c.gemm_fetch, c.gemm_row, c.gemm_task
    moves = c.a_in_place, c.a_strided, c.b_in_place, c.b_packed, c.b_transposed
    numbers = dtype.size, target.lanes(dtype), threaded, *shapes, *sizes
    return struct.pack("15q12d", *numbers, *steps, *moves, c.c_copied, c.c_scattered)


class _Layout(NamedTuple):
    """What native code would choose."""

    swapped: bool  # Whether `y` is A, whose elements are broadcast, and `x` is B.
    cost: float
    transposes_small_b: bool
    shape: int  # Which of the tile shapes.
    whole_vectors: int
    edge_vectors: int  # In the narrower panel at the edge.


class GemmCall:
    """A call of the native gemm, which runs tile kernels over blocks of the matrices."""

    def __init__(self, step: Matmul, tuning: Tuning) -> None:
        self.tuning = tuning
        self.flops, self.dtype = 2 * math.prod(step.extents), step.result.buffer.dtype
        strides = (place.access.strides(step.extents) for place in step.places)
        self.axes = [n for axis in zip(step.extents, *strides, strict=True) for n in axis]
        self.machine = _machine(self.tuning.target, self.dtype, self.tuning.threaded)
        self.symbolic = any(isinstance(n, SymbolicSize) for n in self.axes)

    @functools.cached_property
    def layout(self) -> _Layout:
        return _Layout(*describe_gemm(list(map(typical, self.axes)), self.machine))

    @functools.cached_property
    def _kernel_table(self) -> list[TileKernel | None]:
        """By tile shape, and then by vectors. Symbolic sizes may need any kernel."""
        target, table = self.tuning.target, list[TileKernel | None]()
        for shape, (rows, most) in enumerate(_tile_shapes(target)):
            for vectors in range(1, _MOST_VECTORS + 1):
                needed = vectors <= most if self.symbolic else self._uses(shape, vectors)
                kernel = TileKernel(
                    register_type(self.dtype), rows, vectors, target.lanes(self.dtype)
                )
                table.append(kernel if needed else None)
        return table

    def _uses(self, shape: int, vectors: int) -> bool:
        layout = self.layout
        return shape == layout.shape and vectors in (layout.whole_vectors, layout.edge_vectors)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel in self._kernel_table if kernel]

    @property
    def typical_work(self) -> int:
        return int(self.layout.cost)

    @property
    def work(self) -> int:
        if not self.symbolic:
            return self.typical_work
        return self.flops // self.tuning.target.lanes(self.dtype)

    def instruction(self, code: Mapping[Kernel, Code]) -> tuple[Instruction, Instruction]:
        addresses = [code[kernel].address if kernel else 0 for kernel in self._kernel_table]
        owners = [code[kernel].owner for kernel in self.kernels]
        return (f"gemm{8 * self.dtype.size}", addresses, owners), (self.axes, self.machine)


def _b_in_order(step: Matmul, a: Access, b: Access) -> tuple[Access, Access]:
    """B as [summed, columns], and how the matmul would read a dense copy of that."""
    in_a, in_b, in_c = (at.strides(step.extents) for at in (a, b, step.result.access))
    axes = [i for i, stride in enumerate(in_b) if stride != 0]
    axes.sort(key=lambda i: (in_c[i] != 0, -abs(typical(in_c[i])), -abs(typical(in_a[i]))))
    dense = dict(zip(axes, row_major([step.extents[i] for i in axes]), strict=True))
    source = access(b.offset, [(step.extents[i], in_b[i]) for i in axes])
    copy = access(0, [(n, dense.get(i, 0)) for i, n in enumerate(step.extents)])
    return source, copy


def transpose_once(fused: Schedule, plan: Callable[[Matmul], GemmCall]) -> Schedule:
    """Gives small, transposed B operands a copy in the right order, which all their readers share.

    Otherwise every matmul, tile and thread that uses such a weight would transpose it again.
    """
    copies: dict[Place, Buffer] = {}
    orders: dict[tuple[GemmCall, int], tuple[Access, Access]] = {}
    steps: list[Step] = []
    for step in fused.steps:
        if isinstance(step, Matmul):
            layout = plan(step).layout
            if layout.transposes_small_b:
                a, b = (step.y, step.x) if layout.swapped else (step.x, step.y)
                key = plan(step), b.access.offset
                if key not in orders:
                    orders[key] = _b_in_order(step, a.access, b.access)
                source, at = Place(b.buffer, orders[key][0]), orders[key][1]
                if source not in copies:
                    copies[source] = Buffer(source.buffer.dtype, source.access.size)
                    steps.append(_copy(step.node, source, copies[source]))
                step = Matmul(step.node, step.cuts, a, Place(copies[source], at), step.result)
        steps.append(step)
    return dataclasses.replace(fused, steps=steps)


def _copy(node: Node, source: Place, buffer: Buffer) -> LoopNest:
    term, place = Load(source), Place(buffer, in_order(buffer.size))
    return LoopNest([Store(node, buffer.size, source.access.cuts, term, place, [source], 2)])
