"""Emitting a nest of loops that loads, computes, reduces and stores.

One loop steps a vector at a time. When the vector does not divide it, the last round is moved back
to end on the last element, and lanes that were already done count as neutral. So the body exists
once, and needs no masked memory access.
"""

import sys
from typing import Literal, NamedTuple

import numpy as np

from tapeflow._src.backends.cpu import operations
from tapeflow._src.backends.cpu.ir import Function, Value, lane_numbers, literal
from tapeflow._src.backends.cpu.operations import memory_type, register_type
from tapeflow._src.backends.cpu.target import Target
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.elementwise import Elementwise, add
from tapeflow._src.primitives.transcendental import power


class Argument(NamedTuple):
    """A number that the kernel reads from its parameters."""

    position: int


Number = int | Argument


class Address(NamedTuple):
    pointer: int
    strides: tuple[Number, ...]  # One for each loop.
    shift: int | None = None  # An operation whose value, times `step`, is added.
    step: Number = 0


# An operation is a term of compiler/schedule/steps.py that names no buffer: its operands are
# positions in the kernel's list. Tuples hash quickly, but compare equal whatever their class, so
# each kind ends with a tag.


class LoadOp(NamedTuple):
    dtype: DType
    operands: tuple[int, ...]  # The address's shift, if it has one.
    address: Address
    tag: Literal["load"] = "load"


class ConstOp(NamedTuple):
    dtype: DType
    bits: bytes | Argument
    operands: tuple[()] = ()
    tag: Literal["const"] = "const"


class IndexOp(NamedTuple):
    dtype: DType
    strides: tuple[Number, ...]
    start: Number
    operands: tuple[()] = ()
    tag: Literal["index"] = "index"


class CheckedOp(NamedTuple):
    dtype: DType
    operands: tuple[int, ...]
    bound: Number
    status: int  # What the kernel returns if the check fails.
    tag: Literal["checked"] = "checked"


class ApplyOp(NamedTuple):
    dtype: DType
    operands: tuple[int, ...]
    primitive: Elementwise
    tag: Literal["apply"] = "apply"


Operation = LoadOp | ConstOp | IndexOp | CheckedOp | ApplyOp


class Output(NamedTuple):
    """A store, whose value is the result of an operation."""

    value: int
    address: Address
    combine: Elementwise | None = None
    neutral: bytes = b""
    in_registers: bool = False  # Reduced in registers, and not by updating memory.
    block_stride: Number = 0  # How far apart the results of two ranges of the split loop are.
    streaming: bool = False  # Written around the caches.


DIVISION_STATUS, POWER_STATUS = 1, 2  # Index checks come after them, in order.


class LoopKernel(NamedTuple):
    """All that the code of a loop nest depends on. Loops are numbered from the outermost."""

    extents: tuple[Number, ...]
    split: int  # The loop that runs over the caller's range.
    grain: Number  # How much of the split loop goes into one block of partial results.
    vector: int  # The loop that steps a vector at a time.
    lanes: int
    copies: int  # Vectors in a round, each with its own accumulators.
    exact: bool  # Whether rounds divide the vector loop.
    first_reduced: int  # This loop and those inside it accumulate in registers.
    operations: tuple[Operation, ...]
    outputs: tuple[Output, ...]

    def emit(self, name: str, target: Target) -> Function:
        return _Emitter(self, name, target).run()


def _scalar(data: bytes, dtype: DType) -> Value:
    if dtype.is_complex:
        return literal(int.from_bytes(data, sys.byteorder), register_type(dtype))
    value = np.frombuffer(data, dtype.numpy)[0]
    return literal(float(value) if dtype.is_floating else int(value), register_type(dtype))


class _Emitter:
    def __init__(self, kernel: LoopKernel, name: str, target: Target) -> None:
        self.kernel = kernel
        self.f = Function(name, "i32", ["ptr", "ptr", "i64", "i64"], target)
        self.indices: list[Value] = []
        self.fresh_from: Value | None = None  # The first lane of this round that is not a repeat.
        self.values: dict[tuple[int, int], Value] = {}  # By operation and copy.
        self.arguments: dict[Argument, Value] = {}
        self.loops: list[set[int]] = []  # The loops that each operation varies in.
        for operation in kernel.operations:
            strides: tuple[Number, ...] = ()
            if isinstance(operation, LoadOp):
                strides = operation.address.strides
            elif isinstance(operation, IndexOp):
                strides = operation.strides
            own = {loop for loop, stride in enumerate(strides) if stride != 0}
            self.loops.append(own.union(*(self.loops[i] for i in operation.operands)))
        self.reductions = [output for output in kernel.outputs if output.in_registers]

    def run(self) -> Function:
        f, kernel = self.f, self.kernel
        addresses = [o.address for o in kernel.operations if isinstance(o, LoadOp)]
        count = 1 + max(a.pointer for a in addresses + [o.address for o in kernel.outputs])
        self.pointers = [f.item(f.arguments[0], "ptr", i) for i in range(count)]
        self._read_arguments(kernel)
        self.block = f.binary("udiv", f.arguments[2], self._number(kernel.grain))
        self._level(0, [])
        if any(output.streaming for output in kernel.outputs):
            f.write("fence seq_cst")
        f.write("ret i32 0")
        return f

    def _read_arguments(self, part: tuple[object, ...]) -> None:
        """Loads each Argument anywhere in a description, once and before the loops."""
        for item in part:
            if isinstance(item, Argument):
                self.arguments[item] = self.f.item(self.f.arguments[1], "i64", item.position)
            elif isinstance(item, tuple):
                self._read_arguments(item)

    def _number(self, number: Number) -> Value:
        return self.arguments[number] if isinstance(number, Argument) else literal(number, "i64")

    def _level(self, depth: int, sums: list[Value]) -> list[Value]:
        """Emits what belongs inside `depth` loops, and returns the updated accumulators."""
        kernel = self.kernel
        for i, loops in enumerate(self.loops):
            if max(loops, default=-1) == depth - 1:
                for copy in range(kernel.copies if kernel.vector in loops else 1):
                    self.values[i, copy] = self._compute(i, copy)
        starts_reduction = depth == kernel.first_reduced and self.reductions
        if starts_reduction:
            sums = [self._neutral(o) for o in self.reductions for _ in range(kernel.copies)]
        sums = self._body(sums) if depth == len(kernel.extents) else self._loop(depth, sums)
        if starts_reduction:
            self._finish(sums)
            return []
        return sums

    def _loop(self, depth: int, sums: list[Value]) -> list[Value]:
        f, kernel = self.f, self.kernel
        whole = literal(0, "i64"), self._number(kernel.extents[depth])
        begin, end = f.arguments[2:] if depth == kernel.split else whole
        step = kernel.lanes * kernel.copies if depth == kernel.vector else 1
        with f.loop(begin, end, step, sums) as loop:
            index = loop.index
            if step > 1 and not kernel.exact:
                index = f.intrinsic("smin", index, f.sub(end, step))
                self.fresh_from = f.convert("trunc", f.sub(loop.index, index), "i32")
            self.indices.append(index)
            loop.carried = self._level(depth + 1, loop.carried)
            self.indices.pop()
        return loop.carried

    def _operand(self, i: int, copy: int, lanes: int) -> Value:
        value = self.values.get((i, copy)) or self.values[i, 0]
        return operations.splat(self.f, value, self.kernel.operations[i].dtype, lanes)

    def _compute(self, i: int, copy: int) -> Value:
        f, operation = self.f, self.kernel.operations[i]
        dtype, lanes = (
            operation.dtype,
            self.kernel.lanes if self.kernel.vector in self.loops[i] else 1,
        )
        if isinstance(operation, ConstOp):
            return self._constant(operation)
        if isinstance(operation, LoadOp):
            pointers = self._pointers(operation.address, dtype, copy, lanes)
            return operations.from_memory(f, self._read(pointers, dtype, lanes), dtype)
        if isinstance(operation, IndexOp):
            return self._index(operation, copy, lanes)
        operands = [self._operand(k, copy, lanes) for k in operation.operands]
        source = self.kernel.operations[operation.operands[-1]].dtype
        if isinstance(operation, CheckedOp):
            index = operations.cast(f, operands[0], source, dtypes.int64)
            bound = f.splat(self._number(operation.bound), lanes)
            f.return_if(f.compare("uge", index, bound), operation.status)
            return index
        if source.is_integer and operation.primitive in operations.INTEGER_DIVISIONS:
            f.return_if(f.compare("eq", operands[1], 0), DIVISION_STATUS)
        if source.kind == "i" and operation.primitive is power:
            f.return_if(f.compare("slt", operands[1], 0), POWER_STATUS)
        return operations.apply(f, operation.primitive, operands, source, dtype)

    def _constant(self, operation: ConstOp) -> Value:
        f, dtype = self.f, operation.dtype
        if isinstance(operation.bits, bytes):
            return _scalar(operation.bits, dtype)
        if dtype is dtypes.complex128:  # It takes two arguments.
            bits = f.load(f.offset(f.arguments[1], "i64", operation.bits.position), "i128")
        else:
            bits = f.convert("trunc", self.arguments[operation.bits], f"i{8 * dtype.size}")
        return operations.from_memory(f, f.convert("bitcast", bits, memory_type(dtype)), dtype)

    def _offset(self, strides: tuple[Number, ...], copy: int) -> Value:
        """The offset in elements of the first lane, at the current indices of the loops."""
        f, total = self.f, literal(0, "i64")
        for loop, (index, stride) in enumerate(zip(self.indices, strides, strict=False)):
            if stride != 0:
                index = (
                    f.add(index, copy * self.kernel.lanes) if loop == self.kernel.vector else index
                )
                total = f.binary("add nsw", total, f.binary("mul nsw", index, self._number(stride)))
        return total

    def _index(self, operation: IndexOp, copy: int, lanes: int) -> Value:
        dtype, strides = operation.dtype, operation.strides
        f, source = self.f, dtype if dtype.is_integer else dtypes.int64
        first = f.add(self._offset(strides, copy), self._number(operation.start))
        value = operations.cast(f, first, dtypes.int64, source)
        if lanes > 1:
            stride = operations.cast(
                f, self._number(strides[self.kernel.vector]), dtypes.int64, source
            )
            value = f.add(
                f.splat(value, lanes),
                f.mul(lane_numbers(value.element, lanes), f.splat(stride, lanes)),
            )
        return operations.cast(f, value, source, dtype)

    def _pointers(
        self, address: Address, dtype: DType, copy: int, lanes: int, extra: Value | int = 0
    ) -> list[Value]:
        """One pointer if the lanes are adjacent in memory, and otherwise one for each."""
        f, element = self.f, memory_type(dtype)
        base = f.offset(self.pointers[address.pointer], element, extra)
        base = f.offset(base, element, self._offset(address.strides, copy))
        shift = (
            None
            if address.shift is None
            else self.values.get((address.shift, copy)) or self.values[address.shift, 0]
        )
        if shift and shift.lanes == 1:
            base, shift = f.offset(base, element, f.mul(shift, self._number(address.step))), None
        stride = address.strides[self.kernel.vector]
        if lanes == 1 or (stride == 1 and not shift):
            return [base]
        pointers = [
            f.offset(base, element, f.mul(self._number(stride), lane)) for lane in range(lanes)
        ]
        if shift:
            moves = [
                f.mul(f.lane(shift, lane), self._number(address.step)) for lane in range(lanes)
            ]
            pointers = [f.offset(p, element, move) for p, move in zip(pointers, moves, strict=True)]
        return pointers

    def _read(self, pointers: list[Value], dtype: DType, lanes: int) -> Value:
        f, element = self.f, memory_type(dtype)
        if len(pointers) == 1:
            return f.load(pointers[0], element, lanes)
        return f.vector([f.load(pointer, element) for pointer in pointers])

    def _dtype(self, output: Output) -> DType:
        return self.kernel.operations[output.value].dtype

    def _neutral(self, output: Output) -> Value:
        return self.f.splat(_scalar(output.neutral, self._dtype(output)), self.kernel.lanes)

    def _combine(self, output: Output, total: Value, copy: int, repeats_matter: bool) -> Value:
        """Joins this round's value to `total`. Lanes that repeat must not be counted twice."""
        assert output.combine
        f, dtype, lanes = self.f, self._dtype(output), self.kernel.lanes
        source = self.kernel.operations[output.value]
        fuses = output.combine is add and dtype in (dtypes.float32, dtypes.float64)
        if fuses and isinstance(source, ApplyOp) and source.primitive is mul:
            x, y = (self._operand(i, copy, lanes) for i in source.operands)
            result = f.fma(x, y, total)
        else:
            operands = [total, self._operand(output.value, copy, lanes)]
            result = operations.apply(f, output.combine, operands, dtype, dtype)
        if not repeats_matter or self.fresh_from is None or output.combine not in (add, mul):
            return result
        numbers = (
            f.add(lane_numbers("i32", lanes), copy * lanes) if lanes > 1 else literal(copy, "i32")
        )
        return f.select(f.compare("sge", numbers, f.splat(self.fresh_from, lanes)), result, total)

    def _body(self, sums: list[Value]) -> list[Value]:
        kernel, totals, updated = self.kernel, iter(sums), []
        across_lanes = kernel.vector >= kernel.first_reduced
        for output in kernel.outputs:
            for copy in range(kernel.copies):
                if output.in_registers:
                    updated.append(self._combine(output, next(totals), copy, across_lanes))
                elif output.combine is None:
                    self._write(output, self._operand(output.value, copy, kernel.lanes), copy)
                else:
                    pointers, dtype = (
                        self._destination(output, copy, kernel.lanes),
                        self._dtype(output),
                    )
                    old = operations.from_memory(
                        self.f, self._read(pointers, dtype, kernel.lanes), dtype
                    )
                    self._write(output, self._combine(output, old, copy, True), copy)
        return updated

    def _finish(self, sums: list[Value]) -> None:
        """Writes the accumulators, once the loops that they sum over have ended."""
        kernel = self.kernel
        for i, output in enumerate(self.reductions):
            own = sums[i * kernel.copies : (i + 1) * kernel.copies]
            if kernel.vector >= kernel.first_reduced:
                own = [self._across_lanes(output, own)]
            for copy, value in enumerate(own):
                self._write(output, value, copy)

    def _across_lanes(self, output: Output, parts: list[Value]) -> Value:
        """Reduces vectors to a scalar, in pairs: first with each other, then half with half."""
        assert output.combine
        f, dtype = self.f, self._dtype(output)
        while len(parts) > 1 or parts[0].lanes > 1:
            if len(parts) == 1:
                half = parts[0].lanes // 2
                parts = [f.shuffle(parts[0], range(start, start + half)) for start in (0, half)]
            parts = [*parts[2:], operations.apply(f, output.combine, parts[:2], dtype, dtype)]
        return parts[0]

    def _destination(self, output: Output, copy: int, lanes: int) -> list[Value]:
        block = (
            self.f.mul(self.block, self._number(output.block_stride))
            if output.block_stride != 0
            else 0
        )
        return self._pointers(output.address, self._dtype(output), copy, lanes, block)

    def _write(self, output: Output, value: Value, copy: int) -> None:
        f, dtype = self.f, self._dtype(output)
        pointers, value = (
            self._destination(output, copy, value.lanes),
            operations.to_memory(f, value, dtype),
        )
        if len(pointers) == 1:
            f.store(value, pointers[0], value.lanes * dtype.size if output.streaming else 0)
        else:
            for lane, pointer in enumerate(pointers):
                f.store(f.lane(value, lane), pointer)
