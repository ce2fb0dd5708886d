"""Turning a graph into a native program."""

import dataclasses
from typing import Any

from tapeflow._native import Program
from tapeflow.backends.cpu import jit
from tapeflow.backends.cpu import target as targets
from tapeflow.backends.cpu.instructions import INSTRUCTIONS, Instruction, Site, on_host
from tapeflow.backends.cpu.launches import loop_launches
from tapeflow.backends.cpu.legalize import kernel_cost, legalize
from tapeflow.backends.cpu.products import product_launch
from tapeflow.backends.cpu.profile import marked
from tapeflow.compiler.fusion import schedule
from tapeflow.compiler.memory import MemoryPlan, plan_memory
from tapeflow.compiler.pipeline import optimize
from tapeflow.compiler.steps import Buffer, Loop, Opaque, Product, Schedule, Take
from tapeflow.core.arrays import from_numpy
from tapeflow.core.graph import Graph, Options

_LONG = 20_000  # Vector instructions, a few microseconds. Shorter programs keep the GIL.


def _launches(fused: Schedule, target: targets.Target, options: Options) -> list[Any]:
    read = {buffer for step in fused.steps for buffer in step.reads}

    def streams(buffer: Buffer) -> bool:
        """Whether the buffer would be out of the cache before anything reads it."""
        return buffer.bytes >= target.shared_cache // (1 if buffer in read else 4)

    launches: list[Any] = []
    for step in fused.steps:
        if isinstance(step, Product):
            launches.append(product_launch(step, target))
        elif not isinstance(step, Loop):
            launches.append(step)
        elif len(step.unused) < len(step.stores):
            launches += loop_launches(step, target, options.specialize, streams)
    return launches


def _opaque(step: Opaque, memory: MemoryPlan, dying: list[Buffer], options: Options) -> Instruction:
    inputs = [memory.places[buffer] for buffer in step.reads]
    results = [memory.places[buffer][0] for buffer in step.writes]
    last_use = [buffer in dying and step.reads.count(buffer) == 1 for buffer in step.reads]
    if isinstance(step, Take):
        return "take", results[0], inputs[0][0], step.writes[0].bytes, last_use[0]

    def compile_inner(graph: Graph) -> Program:
        return compile_program(dataclasses.replace(graph, options=options))

    site = Site(step.node, inputs, last_use, results, compile_inner)
    return INSTRUCTIONS.get(step.node.primitive, on_host)(site)


def _instructions(steps: list[Any], memory: MemoryPlan, options: Options) -> list[Instruction]:
    kernels = [kernel for step in steps if not isinstance(step, Opaque) for kernel in step.kernels]
    code = jit.load(kernels, targets.current())

    def locate(buffer: Buffer, element: int) -> tuple[int, int]:
        slot, offset = memory.places[buffer]
        return slot, offset + element * buffer.dtype.size

    def allocations(index: int) -> list[Instruction]:
        return [("allocate", memory.places[b][0], b.bytes) for b in memory.allocate.get(index, ())]

    result: list[Instruction] = []
    if memory.arena_bytes:
        result.append(("allocate", memory.arena_slot, memory.arena_bytes))
    for index, step in enumerate(steps):
        dying = memory.last_used.get(index, [])
        result += allocations(index)
        if isinstance(step, Opaque):
            result += marked(_opaque(step, memory, dying, options), step)
        else:
            result += marked(step.instruction(code, locate), step)
        if index < len(steps) - 1:
            result += [("free", memory.places[buffer][0]) for buffer in dying]
    return result + allocations(len(steps))


def compile_program(graph: Graph) -> Program:
    fused = schedule(legalize(optimize(graph)), kernel_cost)
    steps = _launches(fused, targets.current(), graph.options)
    memory = plan_memory(dataclasses.replace(fused, steps=steps))
    holds_graphs = any(isinstance(s, Opaque) and s.node.primitive in INSTRUCTIONS for s in steps)
    return Program(
        memory.slot_count,
        graph.input_types,
        [from_numpy(buffer.constant) for buffer in memory.constants],
        _instructions(steps, memory, graph.options),
        [memory.places[buffer] for buffer in fused.outputs],
        graph.output_types,
        holds_graphs or sum(getattr(step, "work", 0) for step in steps) >= _LONG,
    )
