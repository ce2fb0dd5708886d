"""Turning a loop nest into calls of kernels."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.backends.cpu.jit import Code, Kernel
from tapeflow._src.backends.cpu.loop_kernel import (
    DIVISION_STATUS,
    Address,
    ApplyOp,
    Argument,
    CheckedOp,
    ConstOp,
    IndexOp,
    LoadOp,
    LoopKernel,
    Number,
    Operation,
    Output,
)
from tapeflow._src.backends.cpu.loop_plan import LoopPlan, plan_loop
from tapeflow._src.backends.cpu.target import Tuning
from tapeflow._src.compiler.schedule.access import Access, access, in_order, row_major
from tapeflow._src.compiler.schedule.steps import (
    Apply,
    Buffer,
    Checked,
    Const,
    Index,
    Load,
    LoopNest,
    Message,
    Place,
    Store,
    Term,
)
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.symbolic_sizes import SymbolicSize, quotient
from tapeflow._src.primitives.arithmetic import DIVISION_BY_ZERO
from tapeflow._src.primitives.transcendental import NEGATIVE_POWER
from tapeflow._src.templates.buckets import divides
from tapeflow._src.templates.patterns import Later

Pointer = tuple[Buffer, int]  # A buffer, and an element of it.


class Call(Protocol):
    """What the launches of one plan have in common: everything but their buffers."""

    @property
    def kernels(self) -> Sequence[Kernel]: ...

    @property
    def work(self) -> int: ...

    @property
    def flops(self) -> int: ...

    def instruction(self, code: Mapping[Kernel, Code]) -> tuple[Instruction, Instruction]:
        """The parts of a launch's instruction that come before and after its pointers."""


@dataclasses.dataclass(eq=False, slots=True)
class Launch:
    """One call of a kernel."""

    node: Node
    call: Call
    pointers: list[Pointer]
    reads: list[Buffer]
    writes: list[Buffer]


@dataclasses.dataclass(eq=False)
class _LoopCall:
    kernel: LoopKernel
    parameters: list[int]
    plan: LoopPlan
    messages: list[Message]
    flops: int

    @property
    def kernels(self) -> list[Kernel]:
        return [self.kernel]

    @property
    def work(self) -> int:
        return self.plan.work

    def instruction(self, code: Mapping[Kernel, Code]) -> tuple[Instruction, Instruction]:
        plan, messages = self.plan, list(map(_formatted, self.messages))
        split = plan.extents[plan.split], plan.grain, plan.parallel
        return ("kernel", *code[self.kernel]), (self.parameters, *split, messages)


def _formatted(message: Message) -> str | Later:
    if SymbolicSize in map(type, message.sizes):
        return Later(str.format, message.text, *message.sizes)
    return message.text.format(*message.sizes)


class _Describer:
    """Numbers a loop's terms and buffers, so that loops of one structure give equal kernels."""

    def __init__(self, loop: LoopNest, plan: LoopPlan, specialize: bool) -> None:
        self.loop, self.plan, self.specialize = loop, plan, specialize
        self.pointers: dict[Pointer, int] = {}
        self.parameters: list[int] = []
        self.messages = [Message(DIVISION_BY_ZERO), Message(NEGATIVE_POWER)]
        self.operations: dict[Operation, int] = {}
        self.numbers: dict[Term | Place, int] = {}  # Of terms, and of places held in a register.
        self.addresses: dict[Place, Address] = {}

    def number(self, value: int) -> Number:
        return (
            value if self.specialize and type(value) is not SymbolicSize else self.argument(value)
        )

    def argument(self, value: int) -> Argument:
        self.parameters.append(value)
        return Argument(len(self.parameters) - 1)

    def strides(self, at: Access) -> tuple[Number, ...]:
        """In the order of the loops. Those that decide how to load a vector are built in."""
        plan = self.plan
        if not at.runs and not plan.reduced and not self.specialize:
            return (1,)  # Any stride serves a single point. This one shares short vectors' kernel.
        strides = plan.strides(at)
        built_in = [s == 0 or (s == 1 and axis == plan.vector) for axis, s in enumerate(strides)]
        return tuple(strides[a] if built_in[a] else self.number(strides[a]) for a in plan.order)

    def address(self, place: Place) -> Address:
        if place not in self.addresses:
            shift = (self.term(place.shift), self.number(place.step)) if place.shift else (None, 0)
            pointer = self.pointers.setdefault(
                (place.buffer, place.access.offset), len(self.pointers)
            )
            self.addresses[place] = Address(pointer, self.strides(place.access), *shift)
        return self.addresses[place]

    def term(self, term: Term) -> int:
        """The position of a term's operation in the kernel."""
        if isinstance(term, Load) and term.place in self.numbers:
            return self.numbers[term.place]
        if term not in self.numbers:
            operation = self._operation(term, tuple(map(self.term, term.operands)))
            self.numbers[term] = self.operations.setdefault(operation, len(self.operations))
        return self.numbers[term]

    def _operation(self, term: Term, operands: tuple[int, ...]) -> Operation:
        match term:
            case Apply():
                return ApplyOp(term.dtype, operands, term.primitive)
            case Load():
                return LoadOp(term.dtype, operands, self.address(term.place))
            case Const():
                return ConstOp(term.dtype, self._bits(term))
            case Index():
                at = term.access
                return IndexOp(term.dtype, self.strides(at), self.number(at.offset))
            case Checked():
                status = DIVISION_STATUS + len(self.messages)
                self.messages.append(term.message)
                return CheckedOp(term.dtype, operands, self.number(term.bound), status)

    def _bits(self, term: Const) -> bytes | Argument:
        """A constant may come from a size. Unsigned ones are masks and shifts, best built in."""
        data = np.asarray(term.value).tobytes()
        if self.specialize or term.dtype.kind in "bu" or term.value == 0:
            return data
        words = [data[i : i + 8] for i in range(0, len(data), 8)]
        arguments = [self.argument(int.from_bytes(w, sys.byteorder, signed=True)) for w in words]
        return arguments[0]

    def output(self, store: Store, place: Place, streams: Callable[[Buffer], bool]) -> Output:
        plan, neutral = self.plan, np.asarray(store.neutral).tobytes() if store.reduces else b""
        block_stride = (
            self.number(place.buffer.size // plan.blocks) if place is not store.place else 0
        )
        strides = plan.strides(place.access)
        others = [
            place.access.offset,
            *(s for axis, s in enumerate(strides) if axis != plan.vector),
        ]
        streaming = (
            store.plain
            and strides[plan.vector] == 1
            and plan.lanes * store.term.dtype.size >= 16
            and streams(place.buffer)
            and all(divides(plan.lanes, n) for n in others)
            and divides(plan.width, plan.extents[plan.vector])
        )
        in_registers = store.reduces and plan.in_registers
        value, address = self.term(store.term), self.address(place)
        return Output(value, address, store.combine, neutral, in_registers, block_stride, streaming)

    def launch(self, places: dict[Store, Place], streams: Callable[[Buffer], bool]) -> Launch:
        loop, plan, outputs = self.loop, self.plan, []
        for store in loop.stores:
            if store in places:
                outputs.append(self.output(store, places[store], streams))
            self.numbers[store.place] = self.term(store.term)
        # The caller gives the range of the split loop, so kernels that differ only there are one.
        extents = tuple(0 if a == plan.split else self.number(plan.extents[a]) for a in plan.order)
        inner = [i for i, axis in enumerate(plan.order) if axis in plan.reduced]
        kernel = LoopKernel(
            extents,
            plan.order.index(plan.split),
            self.number(plan.grain) if plan.blocks != 1 else 1,
            plan.order.index(plan.vector),
            plan.lanes,
            plan.copies,
            any(output.streaming for output in outputs)
            or (self.specialize and quotient(plan.extents[plan.vector], plan.width) is not None),
            inner[0] if inner and plan.in_registers else len(extents),
            tuple(self.operations),
            tuple(outputs),
        )
        combined = sum(not store.plain for store in places)
        arithmetic = combined + sum(isinstance(o, ApplyOp) for o in self.operations)
        flops = arithmetic * loop.stores[0].size
        call = _LoopCall(kernel, self.parameters, plan, self.messages, flops)
        writes = [place.buffer for place in places.values()]
        return Launch(loop.node, call, list(self.pointers), loop.reads, writes)


def _results(store: Store) -> Access:
    """Where a reduction's results go, one after another."""
    at = store.place.access
    return access(at.offset, [run for run in at.runs if run[1] != 0])


def _in_blocks(store: Store, blocks: int) -> Place:
    """A new place for the first block of a reduction's partial results. The others follow it."""
    runs = store.place.access.runs
    strides = row_major([extent if stride else 1 for extent, stride in runs])
    dense = [
        (extent, stride and step) for (extent, stride), step in zip(runs, strides, strict=True)
    ]
    return Place(Buffer(store.term.dtype, blocks * _results(store).size), access(0, dense))


def _start(store: Store, place: Place) -> LoopNest:
    """Fills the results of a reduction with its neutral value."""
    assert store.neutral is not None
    term, at = Const(store.neutral, store.term.dtype), place.access
    return LoopNest([Store(store.node, at.size, at.cuts, term, place, [], 1)])


def _combine_blocks(store: Store, partial: Buffer) -> LoopNest:
    """Reduces the blocks of partial results to the final ones."""
    results, source = _results(store), Place(partial, in_order(partial.size))
    at = access(results.offset, [(partial.size // results.size, 0), *results.runs])
    term, place = Load(source), Place(store.place.buffer, at)
    final = dataclasses.replace(
        store, size=partial.size, cuts=at.cuts, term=term, place=place, loads=[source], cost=2
    )
    return LoopNest([final])


def loop_launches(
    loop: LoopNest, tuning: Tuning, streams: Callable[[Buffer], bool]
) -> list[Launch]:
    """The calls that make a loop's stores. `streams` picks buffers that avoid the caches."""
    general = tuning._replace(specialize=False)
    if all(isinstance(store.term, Const) for store in loop.stores):
        tuning = general  # Fills come in many shapes and gain nothing from knowing them.
    plan = plan_loop(loop, tuning)
    places = {store: store.place for store in loop.stores if store not in loop.unused}
    before: list[Launch] = []
    after: list[Launch] = []
    for store in [store for store in places if store.reduces]:
        start = Place(store.place.buffer, _results(store))
        if plan.blocks != 1:
            places[store] = _in_blocks(store, plan.blocks)
            partial = places[store].buffer
            start = Place(partial, in_order(partial.size))
            after += loop_launches(_combine_blocks(store, partial), general, lambda _: False)
        if not plan.in_registers:
            before += loop_launches(_start(store, start), general, lambda _: False)
    describer = _Describer(loop, plan, tuning.specialize and not tuning.shares_kernels)
    return [*before, describer.launch(places, streams), *after]
