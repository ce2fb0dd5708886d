"""Planning a contraction as a batch of blocked matrix products."""

import dataclasses
import math
from typing import Any, NamedTuple

from tapeflow._native import thread_count
from tapeflow.backends.cpu.jit import Code, Kernel
from tapeflow.backends.cpu.launches import Locate
from tapeflow.backends.cpu.operations import register_type
from tapeflow.backends.cpu.target import Target
from tapeflow.backends.cpu.tile_kernel import TileKernel
from tapeflow.compiler.steps import Buffer, Place, Product
from tapeflow.core.graph import Node

_PARALLEL_WORK = 24_000  # Vector multiply-adds.
_COPY_COST = 2  # Of moving one element alone, in the same unit.
_FIRST_LEVEL_CACHE = 32 << 10


class Axis(NamedTuple):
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
    """A product with one operand as A, whose elements are broadcast, and the other as B."""

    def __init__(self, step: Product, a: Place, b: Place, target: Target) -> None:
        self.a, self.b, self.target, dtype = a, b, target, a.buffer.dtype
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
        shapes = (
            [(6, 2), (4, 3), (2, 4)] if target.registers < 32 else [(6, 4), (8, 3), (8, 2), (3, 4)]
        )
        self.tile = TileKernel(register_type(dtype), *min(shapes, key=self._tile_cost), self.lanes)
        self.width = self.tile.vectors * self.lanes
        self.direct_c = len(self.n) == 1 and self.n[0].c == 1

    def _tile_cost(self, shape: tuple[int, int]) -> float:
        """The cost of one step along the summed axis, for the whole result."""
        rows, vectors = shape

        def panel(count: int) -> float:  # Bound by arithmetic, by loads, or by latency.
            return max(rows * count, 1.2 * (rows + count), 8) + 0.3 * count if count else 0

        full, rest = divmod(self.columns, vectors * self.lanes)
        return _ceil(self.rows, rows) * (full * panel(vectors) + panel(_ceil(rest, self.lanes)))

    @property
    def packs_a(self) -> bool:
        """Long strides would map a tile of A to a few sets of the cache."""
        return (
            abs(self.k[-1].a) * self.item >= 512 and self.columns > self.width and self.depth > 16
        )

    @property
    def packs_b(self) -> bool:
        if len(self.n) > 1 or self.n[0].b != 1 or len(self.k) > 1:
            return True
        spread = self.depth * abs(self.k[0].b) * self.item > _FIRST_LEVEL_CACHE // 2
        return spread and abs(self.k[0].b) * self.item > 256 and self.rows > 2 * self.tile.rows

    def _moving_a(self) -> float:
        return self.rows * self.depth * (1 if self.packs_a else 0.25)

    def _moving_b(self) -> float:
        each = _COPY_COST if self.n[-1].b != 1 else 0.5 if self.packs_b else 0.1
        return self.columns * self.depth * each

    @property
    def cost(self) -> float:
        writing = 0 if self.direct_c else self.rows * self.columns * _COPY_COST
        arithmetic = self._tile_cost(self.tile[1:3]) * self.depth
        return _size(self.batch) * (arithmetic + self._moving_a() + self._moving_b() + writing)

    def _task_shape(self) -> tuple[int, int]:
        """Rows and columns for a task. Each moves its own operands, so more tasks cost more."""
        threads, batch = thread_count(), _size(self.batch)
        if self.cost < _PARALLEL_WORK or threads == 1 or batch >= 4 * threads:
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
            each = self.cost / batch * down * across + 500
            each += self._moving_a() * down * (1 - across) + self._moving_b() * across * (1 - down)
            # A late thread leaves the others waiting for part of a task.
            return each * (_ceil(tasks, threads) + 0.1)

        counts = sorted({1, 2, 4, *(threads * n for n in (1, 2, 4, 8))})
        return shape(min(((m, n) for n in counts for m in counts), key=time))

    def blocking(self) -> list[int]:
        """The numbers of `Blocking` in native/product.cpp."""
        # A tile of A stays in the first cache while a block of B streams by from the second.
        limit = _FIRST_LEVEL_CACHE // (8 if self.packs_a else 2) // (self.tile.rows * self.item)
        depth = _even_block(self.depth, limit, 1)
        task_rows, task_columns = self._task_shape()
        fitting = self.target.core_cache * 3 // 8 // (depth * self.item)
        columns = _even_block(task_columns, min(fitting, 2048), self.width)
        rows = self.tile.rows * (16 if self.packs_a or not self.direct_c else 40)
        flags = [self.packs_a, self.packs_b, self.direct_c, self.cost >= _PARALLEL_WORK]
        return [self.tile.rows, self.width, rows, columns, depth, task_rows, task_columns, *flags]


@dataclasses.dataclass(eq=False)
class ProductLaunch:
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

    def instruction(self, code: dict[Kernel, Code], locate: Locate) -> tuple[Any, ...]:
        layout, (whole, edge) = self.layout, map(code.__getitem__, self.kernels)
        places = [locate(p.buffer, p.access.offset) for p in (layout.a, layout.b, self.result)]
        axes = layout.batch, layout.m, layout.n, layout.k
        kernels = whole.address, edge.address, (whole.owner, edge.owner)
        return f"product{8 * layout.item}", *kernels, layout.lanes, places, axes, layout.blocking()


def product_launch(step: Product, target: Target) -> ProductLaunch:
    options = _Layout(step, step.x, step.y, target), _Layout(step, step.y, step.x, target)
    layout = min(options, key=lambda option: option.cost)
    return ProductLaunch(
        step.node, layout, step.result, step.reads, step.writes, 2 * math.prod(step.extents)
    )
