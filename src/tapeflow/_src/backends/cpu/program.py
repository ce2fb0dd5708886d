"""Turning a graph into a native program."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tapeflow._src._native import Program
from tapeflow._src.backends.cpu import jit, linalg
from tapeflow._src.backends.cpu import target as targets
from tapeflow._src.backends.cpu.fingerprints import Fingerprint, fingerprint
from tapeflow._src.backends.cpu.instruction_table import INSTRUCTIONS
from tapeflow._src.backends.cpu.instructions import Instruction, Site, on_host
from tapeflow._src.backends.cpu.launches import Call, Launch
from tapeflow._src.backends.cpu.legalize import cost_in_block, kernel_cost, legalize
from tapeflow._src.backends.cpu.operands import pack_once, transpose_once, widen_in_packing
from tapeflow._src.backends.cpu.panels import pack_for_loops
from tapeflow._src.backends.cpu.plans import Plans
from tapeflow._src.backends.cpu.profile import Profile, marked
from tapeflow._src.backends.cpu.recipes import Notebook
from tapeflow._src.backends.cpu.size_table import with_size_table
from tapeflow._src.backends.cpu.target import Tuning
from tapeflow._src.compiler.blocking.processor import Processor
from tapeflow._src.compiler.blocking.seeds import seeds
from tapeflow._src.compiler.passes.verify import verify
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.compiler.schedule.fusion import schedule
from tapeflow._src.compiler.schedule.memory import plan_memory
from tapeflow._src.compiler.schedule.steps import (
    Buffer,
    KernelStep,
    Opaque,
    Schedule,
    Take,
    Tiled,
)
from tapeflow._src.compiler.schedule.tiling import Machine, tile
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.graph import Graph, Options
from tapeflow._src.ir.symbolic_sizes import LARGEST
from tapeflow._src.ir.types import TensorType
from tapeflow._src.templates.buckets import divides, reaches
from tapeflow._src.templates.patterns import Later
from tapeflow._src.util.switches import VERIFY

_Planned = Launch | Opaque | Tiled
_Calls = dict[Call, tuple[Instruction, Instruction]]  # What `Call.instruction` gives for each.


class _Body:
    """The launches of a program or of a tile, with their memory."""

    def __init__(self, fused: Schedule, plans: Plans, streams: Callable[[Buffer], bool]) -> None:
        self.steps: list[_Planned] = []
        self.tiles: dict[Tiled, list[_Body]] = {}
        for step in fused.steps:
            if isinstance(step, KernelStep):
                self.steps += plans.launches(step, streams)
            else:
                self.steps.append(step)
            if isinstance(step, Tiled):
                self.tiles[step] = [
                    _tile_body(step, part, plans, streams) for part, *_ in step.parts
                ]
        self.memory = plan_memory(fused.inputs, self.steps, fused.outputs)

    def calls(self) -> Iterator[Call]:
        for step in self.steps:
            if isinstance(step, Launch):
                yield step.call
            elif isinstance(step, Tiled):
                for body in self.tiles[step]:
                    yield from body.calls()

    def locate(self, buffer: Buffer, element: int = 0) -> tuple[int, int]:
        slot, offset = self.memory.places[buffer]
        return slot, offset + element * buffer.dtype.size

    def instructions(self, calls: _Calls, whole: "_Compilation") -> list[Instruction]:
        options = whole.options
        result: list[Instruction] = []
        for index, step in enumerate(self.steps):
            dying = self.memory.last_used.get(index, [])
            if index in self.memory.allocate:
                result += self._allocations(index)
            if isinstance(step, Launch):
                before, after = calls[step.call]
                instruction = *before, [self.locate(b, at) for b, at in step.pointers], *after
                result += marked(instruction, step, options, step.call.flops)
            elif isinstance(step, Tiled):
                result.append(self._tiled(step, calls, whole))
            else:
                result += marked(self._opaque(step, dying, whole), step, options)
            if dying and index < len(self.steps) - 1:
                result += [("free", self.locate(buffer)[0]) for buffer in dying]
            if index == self.memory.arena_end and self._allocates_after(index):
                result.append(("free", self.memory.arena_slot))
        return result + self._allocations(len(self.steps))

    def _allocates_after(self, index: int) -> bool:
        """Whether a later step makes its own buffers. None does in a tile, whose arena is lent."""
        return any(isinstance(step, Opaque) for step in self.steps[index + 1 :])

    def _allocations(self, index: int) -> list[Instruction]:
        return [
            ("allocate", self.locate(b)[0], b.bytes) for b in self.memory.allocate.get(index, ())
        ]

    def _opaque(self, step: Opaque, dying: list[Buffer], whole: "_Compilation") -> Instruction:
        inputs = list(map(self.locate, step.reads))
        results = [self.locate(buffer)[0] for buffer in step.writes]
        last_use = [buffer in dying and step.reads.count(buffer) == 1 for buffer in step.reads]
        if isinstance(step, Take):
            return "take", results[0], inputs[0][0], step.writes[0].bytes, last_use[0]
        site = Site(step.node, inputs, last_use, results, whole.compile_inner, whole.compile_alone)
        return INSTRUCTIONS.get(step.node.primitive, on_host)(site)

    def _tiled(self, step: Tiled, calls: _Calls, whole: "_Compilation") -> Instruction:
        untyped = [TensorType(dtypes.uint8, None)] * (len(step.ports) + 1)
        parts = []
        for body, (_, size, count) in zip(self.tiles[step], step.parts, strict=True):
            instructions = body.instructions(calls, whole)
            program = whole.program(
                body.memory.slot_count, untyped, [], instructions, [], [], False
            )
            parts.append((program, body.memory.arena_bytes, size, count))
        places = [self.locate(buffer) for buffer, _ in step.ports]
        return "tiles", places, [stride * b.dtype.size for b, stride in step.ports], parts


def _tile_body(
    step: Tiled, part: Schedule, plans: Plans, streams: Callable[[Buffer], bool]
) -> _Body:
    """The body of one size of tile. It streams to a port only if tiles share no cache line."""
    line = plans.tuning.target.costs.line_bytes
    read = {buffer for inner in part.steps for buffer in inner.reads}
    ports = zip(part.inputs, step.ports, strict=True)
    streamed = {
        port for port, (b, stride) in ports if streams(b) and divides(line, stride * b.dtype.size)
    }
    return _Body(part, plans.alone, (streamed - read).__contains__)


def _cores(plans: Plans) -> int:
    return targets.CORES if plans.tuning.threaded else 1


def _tiled(fused: Schedule, plans: Plans) -> Schedule:
    machine = Machine(_cores(plans), plans.tuning.target.costs, plans.alone.typical_work)
    return dataclasses.replace(fused, steps=tile(fused, machine))


def _work(step: _Planned) -> int:
    if isinstance(step, Opaque):
        if step.node.primitive in linalg.INSTRUCTIONS:
            return linalg.routine_work(step.node)
        return sum(buffer.size for buffer in step.writes)
    return step.call.work if isinstance(step, Launch) else step.work


def _refuse_huge_values(graph: Graph) -> None:
    """Types with numbers do this when they are made, even those of values that are never stored."""
    for value_type in dict.fromkeys(x.type for node in graph.nodes for x in node.outputs):
        if value_type.symbolic and value_type.bytes >= LARGEST:
            raise OverflowError("a value is too large")


class _Compilation:
    """What a graph shares with the graphs of its loops and branches."""

    def __init__(self, options: Options, notebook: Notebook) -> None:
        self.options, self.target, self.notebook = options, targets.current(), notebook
        self.plans = Plans(
            Tuning(self.target, options.specialize, True, options.shares_kernels, options.relaxed)
        )
        self._inner: dict[Hashable, tuple[Fingerprint, Program | Later]] = {}

    def program(self, *description: Any) -> Program | Later:
        """Takes the arguments of a Program."""
        if not self.options.symbolic:
            return self.notebook.call(Program, *description)
        slots, inputs, constants, instructions, *rest = description
        shared, table = with_size_table(instructions)
        return Later(Program, slots, inputs, constants, shared, *rest, table)

    def compile_inner(self, graph: Graph) -> Program | Later:
        """Equal graphs share a program, except in a profile, which tells their origins apart."""
        graph = dataclasses.replace(graph, options=self.options)
        if Profile.active or not (found := fingerprint(graph)):
            return self.compile(graph)
        key = self.plans, found.digest, *map(id, found.bound)
        if key not in self._inner:
            self._inner[key] = found, self.compile(graph)
        return self._inner[key][1]

    def compile_alone(self, graph: Graph) -> Program | Later:
        alone = copy.copy(self)
        alone.plans = self.plans.alone
        return alone.compile_inner(graph)

    def _in_blocks(self, graph: Graph) -> Graph:
        if not any(seeds(graph.nodes)):
            return graph
        from tapeflow._src.compiler.blocking.replacing import in_blocks  # It is slow to import.

        costs = self.target.costs
        processor = Processor(
            _cores(self.plans), costs.core_cache, costs.shared_cache, cost_in_block
        )
        blocked = in_blocks(graph, processor)
        return verify(blocked, graph) if VERIFY else blocked

    def _planned(self, fused: Schedule) -> _Body:
        has_chains, costs = self.options.optimize and len(fused.steps) > 1, self.target.costs
        if self.options.optimize:
            fused = widen_in_packing(fused, self.plans.gemm, costs)
        if has_chains:
            fused = pack_once(transpose_once(fused, self.plans.gemm), self.plans.gemm)
        read = {buffer for step in fused.steps for buffer in step.reads}

        def streams(buffer: Buffer) -> bool:
            """Whether the buffer would be out of the cache before anything reads it."""
            return reaches(buffer.bytes, costs.shared_cache // (1 if buffer in read else 4))

        return _Body(_tiled(fused, self.plans) if has_chains else fused, self.plans, streams)

    def compile(self, graph: Graph) -> Program | Later:
        if self.options.symbolic:
            _refuse_huge_values(graph)
        optimized = pack_for_loops(optimize(graph), self.target)
        fused = schedule(legalize(self._in_blocks(optimized)), kernel_cost)
        body = self._planned(fused)
        memory, distinct = body.memory, dict.fromkeys(body.calls())
        code = jit.load([kernel for call in distinct for kernel in call.kernels], self.target)
        instructions = body.instructions({call: call.instruction(code) for call in distinct}, self)
        if memory.arena_bytes != 0:
            instructions.insert(0, ("allocate", memory.arena_slot, memory.arena_bytes))
        opaque = [step for step in body.steps if isinstance(step, Opaque)]
        holds_graphs = any(not step.node.primitive.cacheable for step in opaque)
        return self.program(
            memory.slot_count,
            graph.input_types,
            [self.notebook.call(from_numpy, array) for array in memory.constants],
            instructions,
            list(map(body.locate, fused.outputs)),
            graph.output_types,
            holds_graphs or sum(map(_work, body.steps)) // self.target.costs.long_work,
        )


def compile_program(graph: Graph, notebook: Notebook | None = None) -> Program | Later:
    """Optimizes, fuses and tiles a graph of known shapes, and loads the kernels that it needs."""
    return _Compilation(graph.options, notebook or Notebook()).compile(graph)
