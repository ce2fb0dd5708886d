"""Planning a Matmul step as a batch of blocked multiplications, C = A B."""

import dataclasses
import functools
import math
from typing import NamedTuple

from tapeflow._src._native import thread_count
from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.backends.cpu.jit import Code, Kernel
from tapeflow._src.backends.cpu.launches import Locate
from tapeflow._src.backends.cpu.operations import register_type
from tapeflow._src.backends.cpu.target import Tuning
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
from tapeflow._src.ir.graph import Node


class Axis(NamedTuple):
    """An axis of the domain, with its stride in each of the three matrices."""

    extent: int
    a: int
    b: int
    c: int


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == tuple(axis.extent * stride for stride in axis[1:]):
            axis = axis._replace(extent=axis.extent * merged.pop().extent)
        merged.append(axis)
    return merged or [Axis(1, 0, 0, 0)]


def _size(axes: list[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _ceil(n: int, unit: int) -> int:
    return -(-n // unit)


def _even_block(size: int, limit: int, unit: int) -> int:
    """A multiple of `unit`, at most about `limit`, that cuts `size` into nearly equal blocks."""
    return _ceil(_ceil(size, _ceil(size, max(limit, unit))), unit) * unit


class _Layout:
    """A matmul with one operand as A, whose elements are broadcast, and the other as B."""

    def __init__(self, step: Matmul, a: Place, b: Place, tuning: Tuning) -> None:
        target, dtype = tuning.target, a.buffer.dtype
        self.a, self.b, self.threaded = a, b, tuning.threaded
        self.costs = target.costs
        strides = (place.access.strides(step.extents) for place in (a, b, step.result))
        axes = sorted(
            map(Axis, step.extents, *strides), key=lambda axis: (-abs(axis.c), -abs(axis.a))
        )
        self.k = _merged([x for x in axes if not x.c])
        self.m = _merged([x for x in axes if x.c and not x.b])
        self.n = _merged([x for x in axes if x.c and x.b and not x.a])
        self.batch = _merged([x for x in axes if x.c and x.b and x.a])
        self.rows, self.columns, self.depth = _size(self.m), _size(self.n), _size(self.k)
        self.item, self.lanes = dtype.size, target.lanes(dtype)
        # Rows and vectors of a tile whose sums fit in the registers beside its operands.
        shapes = (
            [(6, 2), (4, 3), (2, 4)] if target.registers < 32 else [(6, 4), (8, 3), (8, 2), (3, 4)]
        )
        self.tile = TileKernel(register_type(dtype), *min(shapes, key=self._tile_cost), self.lanes)
        self.width = self.tile.vectors * self.lanes
        # Whether tiles write straight into C, and not into a scratch block that is copied there.
        self.direct_c = len(self.n) == 1 and self.n[0].c == 1

    def _tile_cost(self, shape: tuple[int, int]) -> float:
        """The cost of one step along the summed axis, for the whole result."""
        (rows, vectors), costs = shape, self.costs

        def panel(count: int) -> float:  # Bound by arithmetic, by loads, or by latency.
            bound = max(rows * count, costs.gemm_load * (rows + count), costs.gemm_latency)
            return bound + costs.gemm_fetch * count if count else 0

        full, rest = divmod(self.columns, vectors * self.lanes)
        return _ceil(self.rows, rows) * (full * panel(vectors) + panel(_ceil(rest, self.lanes)))

    @property
    def _a_step_bytes(self) -> int:
        return abs(self.k[-1].a) * self.item

    @property
    def packs_a(self) -> bool:
        """Long strides would map a tile of A to a few sets of the cache, and defeat prefetching."""
        strided = self._a_step_bytes >= self.costs.long_stride
        return strided and self.columns > self.width and self.depth > 16

    @property
    def packs_b(self) -> bool:
        if len(self.n) > 1 or self.n[0].b != 1 or len(self.k) > 1:
            return True
        step = abs(self.k[0].b) * self.item
        scattered = step > self.costs.long_stride and self.depth * step > self.costs.first_cache
        return scattered and self.rows > self.tile.rows

    @property
    def _block_depth(self) -> int:
        """A tile of A stays in the first cache while a block of B streams by from the second."""
        strided = self._a_step_bytes > self.tile.rows * self.item
        footprint = self.tile.rows * self.item * (5 if strided else 1)
        return _even_block(self.depth, self.costs.first_cache // 2 // footprint, 1)

    def _moving_a(self) -> float:
        costs = self.costs
        each = costs.a_strided if self._a_step_bytes >= costs.long_stride else costs.a_in_place
        return self.rows * self.depth * each

    def _moving_b(self) -> float:
        if self.n[-1].b != 1:
            each = self.costs.b_transposed
        else:
            each = self.costs.b_packed if self.packs_b else self.costs.b_in_place
        return self.columns * self.depth * each

    @functools.cached_property
    def cost(self) -> float:
        passes = 0 if self.direct_c else _ceil(self.depth, self._block_depth)
        each = self.costs.c_copied if self.n[-1].c == 1 else self.costs.c_scattered
        writing = passes * self.rows * self.columns * each
        arithmetic = self._tile_cost((self.tile.rows, self.tile.vectors)) * self.depth
        return _size(self.batch) * (arithmetic + self._moving_a() + self._moving_b() + writing)

    @property
    def transposes_small_b(self) -> bool:
        small = self.columns * self.depth * self.item <= self.costs.core_cache // 2
        return small and _size(self.batch) == 1 and self.n[-1].b != 1 and self.direct_c

    def b_in_order(self, step: Matmul) -> tuple[Place, Access]:
        """B as [summed, columns], and how the matmul would read a dense copy of that."""
        a, b, c = (p.access.strides(step.extents) for p in (self.a, self.b, step.result))
        axes = [i for i, stride in enumerate(b) if stride]
        axes.sort(key=lambda i: (c[i] != 0, -abs(c[i]), -abs(a[i])))
        dense = dict(zip(axes, row_major([step.extents[i] for i in axes]), strict=True))
        source = access(self.b.access.offset, [(step.extents[i], b[i]) for i in axes])
        copy = access(0, [(n, dense.get(i, 0)) for i, n in enumerate(step.extents)])
        return Place(self.b.buffer, source), copy

    @property
    def parallel(self) -> bool:
        return self.threaded and self.cost >= self.costs.parallel_work

    def _task_shape(self) -> tuple[int, int]:
        """Rows and columns for a task. Each moves its own operands, so more tasks cost more."""
        threads, batch = thread_count(), _size(self.batch)
        if not self.parallel or threads == 1 or batch >= 4 * threads:
            return self.rows, self.columns

        def shape(parts: tuple[int, int]) -> tuple[int, int]:
            rows, columns = _ceil(self.rows, parts[0]), _ceil(self.columns, parts[1])
            return _ceil(rows, self.tile.rows) * self.tile.rows, _ceil(
                columns, self.width
            ) * self.width

        def time(parts: tuple[int, int]) -> float:
            rows, columns = shape(parts)
            down, across = min(1, rows / self.rows), min(1, columns / self.columns)
            tasks = batch * _ceil(self.rows, rows) * _ceil(self.columns, columns)
            each = self.cost / batch * down * across + self.costs.gemm_task
            each += self._moving_a() * down * (1 - across) + self._moving_b() * across * (1 - down)
            # A late thread leaves the others waiting for part of a task.
            return each * (_ceil(tasks, threads) + 0.1)

        counts = sorted({1, 2, 4, *(threads * n for n in (1, 2, 4, 8))})
        return shape(min(((m, n) for n in counts for m in counts), key=time))

    def blocking(self) -> list[int]:
        """The numbers of `Blocking` in native/kernels/gemm.cpp."""
        depth = self._block_depth
        task_rows, task_columns = self._task_shape()
        fitting = self.costs.core_cache * 3 // 8 // (depth * self.item)
        columns = _even_block(task_columns, min(fitting, 2048), self.width)
        rows = self.tile.rows * (16 if self.packs_a or not self.direct_c else 40)
        flags = [self.packs_a, self.packs_b, self.direct_c, self.parallel]
        return [self.tile.rows, self.width, rows, columns, depth, task_rows, task_columns, *flags]


@dataclasses.dataclass(eq=False)
class MatmulLaunch:
    """One call of the native gemm, which runs tile kernels over blocks of the matrices."""

    node: Node
    layout: _Layout
    result: Place
    reads: list[Buffer]
    writes: list[Buffer]
    flops: int

    @property
    def kernels(self) -> list[Kernel]:
        """For whole panels, and for the narrower one at the edge."""
        tile, rest = self.layout.tile, self.layout.columns % self.layout.width
        edge = tile._replace(vectors=_ceil(rest, tile.lanes) or tile.vectors)
        return [tile if self.layout.columns >= self.layout.width else edge, edge]

    @property
    def work(self) -> int:
        return int(self.layout.cost)

    def instruction(self, code: dict[Kernel, Code], locate: Locate) -> Instruction:
        layout, (whole, edge) = self.layout, map(code.__getitem__, self.kernels)
        places = [locate(p.buffer, p.access.offset) for p in (layout.a, layout.b, self.result)]
        axes = layout.batch, layout.m, layout.n, layout.k
        kernels = whole.address, edge.address, (whole.owner, edge.owner)
        return f"gemm{8 * layout.item}", *kernels, layout.lanes, places, axes, layout.blocking()


def _best_layout(step: Matmul, tuning: Tuning) -> _Layout:
    options = _Layout(step, step.x, step.y, tuning), _Layout(step, step.y, step.x, tuning)
    return min(options, key=lambda option: option.cost)


def matmul_launch(step: Matmul, tuning: Tuning) -> MatmulLaunch:
    layout, flops = _best_layout(step, tuning), 2 * math.prod(step.extents)
    return MatmulLaunch(step.node, layout, step.result, step.reads, step.writes, flops)


def transpose_once(fused: Schedule, tuning: Tuning) -> Schedule:
    """Gives small, transposed B operands a copy in the right order, which all their readers share.

    Otherwise every matmul, tile and thread that uses such a weight would transpose it again.
    """
    copies: dict[Place, Buffer] = {}
    steps: list[Step] = []
    for step in fused.steps:
        if isinstance(step, Matmul) and (layout := _best_layout(step, tuning)).transposes_small_b:
            source, at = layout.b_in_order(step)
            if source not in copies:
                copies[source] = Buffer(source.buffer.dtype, max(source.access.cuts))
                steps.append(_copy(step.node, source, copies[source]))
            step = dataclasses.replace(step, x=layout.a, y=Place(copies[source], at))
        steps.append(step)
    return dataclasses.replace(fused, steps=steps)


def _copy(node: Node, source: Place, buffer: Buffer) -> LoopNest:
    term, place = Load(source), Place(buffer, in_order(buffer.size))
    return LoopNest([Store(node, buffer.size, source.access.cuts, term, place, [source], 2)])
