"""Products of tiny matrices, each unrolled whole, with a row of the result in one vector.

The blocked gemm takes longer to set up one such product than this takes to compute it. The sides
are built into the kernel, so it only serves programs that are specialized to them. The size of the
batch may be symbolic.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.backends.cpu.ir import Function, Value, literal
from tapeflow._src.backends.cpu.jit import Code, Kernel
from tapeflow._src.backends.cpu.operations import register_type
from tapeflow._src.backends.cpu.target import Target, Tuning
from tapeflow._src.compiler.schedule.steps import Matmul
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.symbolic_sizes import SymbolicSize, ceil_div, larger, smaller
from tapeflow._src.primitives.contraction import ContractParams
from tapeflow._src.templates.buckets import most, typical

_LONGEST_SIDE = 16
_LEAST_WORK = 128  # Multiply-adds. Fewer are better fused with their neighbours, as a loop.
_MOST_TASKS = 64
_LONGEST_SUM = 1024  # Products that one thread adds in a row.
_LONGEST_SHUFFLE = 64  # Elements of B that are loaded as one value, to be transposed in registers.


class _Axis(NamedTuple):
    """Of C = A B, with its stride in each of the three."""

    extent: int
    a: int
    b: int
    c: int


_ABSENT = _Axis(1, 0, 0, 0)


class SmallProductKernel(NamedTuple):
    """Its loops either all step through results, or all add to one result."""

    element: str
    swapped: bool  # Whether B is its first operand.
    rows: _Axis
    columns: _Axis
    depth: _Axis
    loops: tuple[_Axis, ...]  # The caller gives the range of the first.

    def emit(self, name: str, target: Target) -> Function:
        f = Function(name, "i32", ["ptr", "ptr", "i64", "i64"], target)
        order = (1, 0, 2) if self.swapped else (0, 1, 2)
        a, b, c = (f.item(f.arguments[0], "ptr", i) for i in order)
        if self.loops[0].c == 0:
            zeros = [literal(0, self.element, self.columns.extent)] * self.rows.extent
            self._write(f, c, self._add_products(f, 0, a, b, zeros))
        else:
            self._write_products(f, a, b, c)
        f.write("ret i32 0")
        return f

    def _range(self, f: Function, level: int) -> Sequence[Value]:
        if level == 0:
            return f.arguments[2:]
        return literal(0, "i64"), literal(self.loops[level].extent, "i64")

    def _at(self, f: Function, pointer: Value, index: Value, stride: int) -> Value:
        return f.offset(pointer, self.element, f.mul(index, stride)) if stride else pointer

    def _write_products(self, f: Function, a: Value, b: Value, c: Value) -> None:
        """B stays in registers through the loops that do not move it."""
        right: list[Value] = []
        with contextlib.ExitStack() as nest:
            for level, axis in enumerate(self.loops):
                if not right and not any(inner.b for inner in self.loops[level:]):
                    right = self._rows_of_b(f, b)
                begin, end = self._range(f, level)
                index = nest.enter_context(f.loop(begin, end)).index
                a, b, c = (
                    self._at(f, p, index, s) for p, s in zip((a, b, c), axis[1:], strict=True)
                )
            self._write(f, c, self._product(f, a, right or self._rows_of_b(f, b)))

    def _add_products(
        self, f: Function, level: int, a: Value, b: Value, sums: list[Value]
    ) -> list[Value]:
        if level == len(self.loops):
            return list(map(f.add, sums, self._product(f, a, self._rows_of_b(f, b))))
        axis, (begin, end) = self.loops[level], self._range(f, level)
        with f.loop(begin, end, 1, sums) as loop:
            a, b = self._at(f, a, loop.index, axis.a), self._at(f, b, loop.index, axis.b)
            loop.carried = self._add_products(f, level + 1, a, b, loop.carried)
        return loop.carried

    def _rows_of_b(self, f: Function, b: Value) -> list[Value]:
        width, step = self.columns.extent, self.columns.b
        starts = [k * self.depth.b for k in range(self.depth.extent)]
        if step == 1:
            return [f.load(f.offset(b, self.element, at), self.element, width) for at in starts]
        rows = [[at + j * step for j in range(width)] for at in starts]
        if step > 0 and self.depth.b >= 0 and rows[-1][-1] < _LONGEST_SHUFFLE:
            whole = f.load(b, self.element, rows[-1][-1] + 1)
            return [f.shuffle(whole, row) for row in rows]
        return [f.vector([f.item(b, self.element, at) for at in row]) for row in rows]

    def _product(self, f: Function, a: Value, right: list[Value]) -> list[Value]:
        results = []
        for i in range(self.rows.extent):
            total = literal(0, self.element, self.columns.extent)
            for k, row in enumerate(right):
                left = f.item(a, self.element, i * self.rows.a + k * self.depth.a)
                total = f.fma(f.splat(left, row.lanes), row, total)
            results.append(total)
        return results

    def _write(self, f: Function, c: Value, rows: list[Value]) -> None:
        for i, row in enumerate(rows):
            f.store(row, f.offset(c, self.element, i * self.rows.c))


@dataclasses.dataclass(eq=False)
class SmallProductCall:
    kernel: SmallProductKernel
    extent: int  # Of the kernel's first loop.
    flops: int
    work: int
    tuning: Tuning

    @property
    def typical_work(self) -> int:
        return typical(self.work)

    @property
    def kernels(self) -> list[Kernel]:
        return [self.kernel]

    def instruction(self, code: Mapping[Kernel, Code]) -> tuple[Instruction, Instruction]:
        costs = self.tuning.target.costs
        is_sum = self.kernel.loops[0].c == 0
        parallel, tasks = 0, 1
        if self.tuning.threaded and not is_sum:
            parallel = smaller(1, self.work // costs.parallel_work)
            tasks = larger(1, smaller(_MOST_TASKS, self.work // costs.task_work))
        grain = ceil_div(self.extent, tasks)
        return ("kernel", *code[self.kernel]), ([], self.extent, grain, parallel, [])


def _is_short(size: int) -> bool:
    return type(size) is not SymbolicSize and size <= _LONGEST_SIDE


def _take_short(axes: list[_Axis], candidates: list[_Axis]) -> _Axis:
    """Removes the innermost of the candidates that can be unrolled."""
    found = next((axis for axis in reversed(candidates) if _is_short(axis.extent)), None)
    if found is None:
        return _ABSENT
    axes.remove(found)
    return found


def is_small_product(node: Node[ContractParams]) -> bool:
    """Whether a contraction multiplies real matrices that are worth unrolling."""
    (x, y), (left, right, out) = node.inputs, node.params
    if not x.dtype.is_floating:
        return False
    sizes = dict(zip([*left, *right], [*x.dims, *y.dims], strict=True))
    groups = set(left) - set(right), set(right) - set(left), set(left) - set(out)
    sides = [math.prod(sizes[label] for label in group) for group in groups]
    if not all(_is_short(side) and side > 1 for side in sides):
        return False
    last = [label for label in out if sizes[label] != 1][-1:]
    has_rows = not (set(last) & set(left) & set(right))  # A vector cannot run along the batch.
    return has_rows and typical(math.prod(sizes.values())) >= _LEAST_WORK


def plan_small_product(step: Matmul, tuning: Tuning) -> SmallProductCall | None:
    """None for a step that suits the blocked gemm better."""
    if not tuning.specialize or step.y.buffer.dtype is not step.result.buffer.dtype:
        return None
    strides = [place.access.strides(step.extents) for place in step.places]
    axes = [_Axis(*axis) for axis in zip(step.extents, *strides, strict=True)]
    if any(type(n) is SymbolicSize for operand in strides for n in operand):
        return None
    if swapped := any(axis.c == 1 and axis.b == 0 for axis in axes):
        axes = [axis._replace(a=axis.b, b=axis.a) for axis in axes]
    columns = _take_short(axes, [axis for axis in axes if axis.c == 1 and axis.a == 0])
    rows = _take_short(axes, [axis for axis in axes if axis.c != 0 and axis.b == 0])
    depth = _take_short(axes, [axis for axis in axes if axis.c == 0])
    dtype, count = step.result.buffer.dtype, math.prod(axis.extent for axis in axes)
    if columns is _ABSENT or not _suits_loops(axes, rows, columns, dtype, tuning.target):
        return None
    first, *others = axes or [_ABSENT]
    if any(type(axis.extent) is SymbolicSize for axis in others):
        return None
    loops = first._replace(extent=0), *others
    kernel = SmallProductKernel(register_type(dtype), swapped, rows, columns, depth, loops)
    vectors = ceil_div(columns.extent, tuning.target.lanes(dtype))
    work = count * (rows.extent + 1) * (depth.extent + 2) * vectors
    return SmallProductCall(kernel, first.extent, 2 * math.prod(step.extents), work, tuning)


def _suits_loops(
    loops: list[_Axis], rows: _Axis, columns: _Axis, dtype: DType, target: Target
) -> bool:
    """Whether the axes that are not unrolled leave the gemm nothing to do better."""
    lanes = target.lanes(dtype)
    if any(axis.c == 0 for axis in loops):
        spills = rows.extent * ceil_div(columns.extent, lanes) > target.registers // 2
        if rows is _ABSENT or spills or any(axis.c != 0 for axis in loops):
            return False
        return most(math.prod(axis.extent for axis in loops)) <= _LONGEST_SUM
    if rows is not _ABSENT:
        return True
    # Many rows share a B, which the gemm does well if they are whole vectors.
    return bool(loops) and loops[-1].b == 0 and columns.extent % lanes != 0
