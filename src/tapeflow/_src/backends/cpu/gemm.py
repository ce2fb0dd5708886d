"""A Matmul step as a batch of blocked multiplications, C = A B.

native/kernels/gemm_plan.cpp chooses the layout and the blocks when a program is made. This module
asks it too, for the cost of a step and for the kernels that it needs.
"""

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapeflow._src._native import describe_gemm
from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.backends.cpu.jit import Code, Kernel
from tapeflow._src.backends.cpu.operations import register_type
from tapeflow._src.backends.cpu.target import Target, Tuning
from tapeflow._src.backends.cpu.tile_kernel import TileKernel, WideningKernel
from tapeflow._src.compiler.schedule.steps import (
    Matmul,
)
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.templates.buckets import splits, typical

_MOST_VECTORS = 4  # In a tile. This, and the number of shapes, are mirrored in gemm_plan.h.
FEWEST_READS = 8  # Of a B by products, to repay a copy of it in panels.
_MOST_ROWS_FOR_PANELS = 256


def _tile_shapes(target: Target, lanewise: bool) -> list[tuple[int, int]]:
    """Rows and vectors of the tiles whose sums fit in the registers beside their operands."""
    if lanewise:  # Loads set the pace, so a larger tile would gain little.
        return [(3, 3)] * 4 if target.registers < 32 else [(3, 4), (3, 3), (5, 4), (5, 3)]
    if target.registers < 32:
        return [(6, 2), (4, 3), (2, 4), (2, 4)]
    return [(6, 4), (8, 3), (8, 2), (3, 4)]


def panel_width(rows: int, columns: int, depth: int, dtype: DType, target: Target) -> int | None:
    """The width of the panels to copy B into, if products of a typical number of `rows` gain.

    A small B is read from the cache as it is, and packing is little beside many rows.
    """
    width = _tile_shapes(target, False)[0][1] * target.lanes(dtype)
    large = typical(columns) * typical(depth) * dtype.size > target.costs.core_cache // 2
    gains = large and 1 < rows <= _MOST_ROWS_FOR_PANELS and typical(columns) > width
    return width if gains and splits(width, columns) else None


@functools.lru_cache(64)
def _machine(
    target: Target, dtype: DType, threaded: bool, lanewise: bool, narrow_b: bool, paired: bool
) -> bytes:
    """A GemmMachine of gemm_plan.h."""
    c, shapes = target.costs, [n for shape in _tile_shapes(target, lanewise) for n in shape]
    sizes = c.first_cache, c.core_cache, c.long_stride, c.parallel_work
    steps = c.gemm_load, c.gemm_latency, c.gemm_fetch, c.gemm_row, c.gemm_task, c.gemm_part
    moves = c.a_in_place, c.a_strided, c.b_in_place, c.b_packed, c.b_transposed, c.b_widened
    numbers = dtype.size, target.lanes(dtype), threaded, lanewise, narrow_b, paired, *shapes, *sizes
    return struct.pack("18q14d", *numbers, *steps, *moves, c.c_copied, c.c_scattered)


def _is_lanewise(step: Matmul, strides: Sequence[Sequence[int]], target: Target) -> bool:
    """Whether vectors should lie along an axis that is contiguous in all three matrices.

    Other plans would gather and scatter single elements. This one reads A again for each position
    along B's own axes, so if both operands have such axes, they have to stay in the cache.
    """
    axes = list(zip(*strides, strict=True))
    if not target.masks_loads or (1, 1, 1) not in axes:
        return False
    own = {(x != 0, y != 0) for x, y, result in axes if result != 0}
    if not {(True, False), (False, True)} <= own:
        return True
    fills = typical(step.extents[axes.index((1, 1, 1))]) >= 2 * target.lanes(step.x.buffer.dtype)
    largest = max(
        math.prod(
            typical(n) for n, stride in zip(step.extents, operand, strict=True) if stride != 0
        )
        for operand in strides[:2]
    )
    return fills and largest * step.x.buffer.dtype.size <= target.costs.core_cache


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
        strides = [place.access.strides(step.extents) for place in step.places]
        self.axes = [n for axis in zip(step.extents, *strides, strict=True) for n in axis]
        self.paired, stored = step.x.buffer.dtype is not self.dtype, step.y.buffer.dtype
        self.lanewise = not self.paired and _is_lanewise(step, strides, tuning.target)
        widens = stored is not self.dtype and not self.paired
        self.widening = WideningKernel(stored, self.dtype) if widens else None
        kind = self.lanewise, widens, self.paired
        self.machine = _machine(tuning.target, self.dtype, tuning.threaded, *kind)
        self.symbolic = any(isinstance(n, SymbolicSize) for n in self.axes)

    @functools.cached_property
    def layout(self) -> _Layout:
        return _Layout(*describe_gemm(list(map(typical, self.axes)), self.machine))

    @functools.cached_property
    def _kernel_table(self) -> list[Kernel | None]:
        """As gemm.cpp takes them. Symbolic sizes may need any tile kernel."""
        target, table = self.tuning.target, list[Kernel | None]()
        element, lanes = register_type(self.dtype), target.lanes(self.dtype)
        for shape, (rows, most) in enumerate(_tile_shapes(target, self.lanewise)):
            for vectors in range(1, _MOST_VECTORS + 1):
                needed = vectors <= most if self.symbolic else self._uses(shape, vectors)
                kernel = TileKernel(element, rows, vectors, lanes, self.lanewise, self.paired)
                table.append(kernel if needed else None)
        return [*table, self.widening]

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
        kind = "integer gemm" if self.dtype.is_integer else "gemm"
        return (f"{kind}{8 * self.dtype.size}", addresses, owners), (self.axes, self.machine)
