"""Choosing the form in which matmuls read their operands: copied once, or left narrow."""

import collections
import dataclasses
import math
from collections.abc import Callable

from tapeflow._src.backends.cpu.gemm import FEWEST_READS, GemmCall, panel_width
from tapeflow._src.compiler.schedule.access import Access, access, in_order, row_major
from tapeflow._src.compiler.schedule.cost_model import CostModel
from tapeflow._src.compiler.schedule.steps import (
    Apply,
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
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.templates.buckets import typical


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
    chosen: dict[Step, tuple[Place, Access]] = {}
    orders: dict[tuple[GemmCall, int], tuple[Access, Access]] = {}
    for step in fused.steps:
        if isinstance(step, Matmul) and (call := plan(step)).layout.transposes_small_b:
            a, b = (step.y, step.x) if call.layout.swapped else (step.x, step.y)
            key = call, b.access.offset
            if key not in orders:
                orders[key] = _b_in_order(step, a.access, b.access)
            chosen[step] = Place(b.buffer, orders[key][0]), orders[key][1]
    return _with_copies(fused, chosen, plan)


def _in_panels(step: Matmul, call: GemmCall) -> tuple[Place, Access] | None:
    """A plain matrix B as [panels, summed, columns], and how the matmul would read such a copy."""
    a, b = (step.y, step.x) if call.layout.swapped else (step.x, step.y)
    if call.lanewise or call.paired or call.widening:
        return None
    in_a, in_b, in_c = (place.access.strides(step.extents) for place in (a, b, step.result))
    axes = [i for i, stride in enumerate(in_b) if stride != 0]
    if len(axes) != 2:
        return None
    k, n = sorted(axes, key=lambda i: in_c[i] != 0)
    if in_c[k] != 0 or in_c[n] != 1 or in_a[n] != 0:
        return None
    depth, columns = step.extents[k], step.extents[n]
    rows = math.prod(typical(size) for i, size in enumerate(step.extents) if i not in axes)
    if not (width := panel_width(rows, columns, depth, call.dtype, call.tuning.target)):
        return None
    panels = columns // width
    source = [(panels, width * in_b[n]), (depth, in_b[k]), (width, in_b[n])]
    copy = [(size, width if i == k else 0) for i, size in enumerate(step.extents)]
    copy[n : n + 1] = [(panels, depth * width), (width, 1)]
    return Place(b.buffer, access(b.access.offset, source)), access(0, copy)


def pack_once(fused: Schedule, plan: Callable[[Matmul], GemmCall]) -> Schedule:
    """Gives a large B that many matmuls read a copy in panels, which they need not pack."""
    matmuls = [step for step in fused.steps if isinstance(step, Matmul)]
    readers = collections.Counter(buffer for step in matmuls for buffer in step.reads)
    found: dict[Step, tuple[Place, Access]] = {
        step: panels
        for step in matmuls
        if max(map(readers.__getitem__, step.reads)) >= FEWEST_READS
        and (panels := _in_panels(step, plan(step)))
    }
    reads = collections.Counter(source for source, _ in found.values())
    chosen = {step: pair for step, pair in found.items() if reads[pair[0]] >= FEWEST_READS}
    return _with_copies(fused, chosen, plan) if chosen else fused


def _with_copies(
    fused: Schedule, chosen: dict[Step, tuple[Place, Access]], plan: Callable[[Matmul], GemmCall]
) -> Schedule:
    """`chosen` has, for some matmuls, what to copy of B, and how to read the copy."""
    copies: dict[Place, Buffer] = {}
    steps: list[Step] = []
    for step in fused.steps:
        if step in chosen and isinstance(step, Matmul):
            source, at = chosen[step]
            if source not in copies:
                copies[source] = Buffer(source.buffer.dtype, source.access.size)
                steps.append(_copy(step.node, source, copies[source]))
            a = step.y if plan(step).layout.swapped else step.x
            step = Matmul(step.node, step.cuts | at.cuts, a, Place(copies[source], at), step.result)
        steps.append(step)
    return dataclasses.replace(fused, steps=steps)


def _copy(node: Node, source: Place, buffer: Buffer) -> LoopNest:
    term, place = Load(source), Place(buffer, in_order(buffer.size))
    return LoopNest([Store(node, buffer.size, source.access.cuts, term, place, [source], 2)])


def _narrow_source(step: Step) -> Place | None:
    """Where a step reads, if all that it does is to cast 16-bit elements to fill a buffer."""
    if not isinstance(step, LoopNest) or len(step.stores) != 1:
        return None
    (store,) = step.stores
    term, whole = store.term, in_order(store.place.buffer.size)
    if not isinstance(term, Apply) or term.primitive is not cast or not store.plain:
        return None
    (source,) = term.operands
    if not isinstance(source, Load) or source.dtype.size != 2 or source.place.shift:
        return None
    in_step = store.place.access == whole and source.place.access.runs == whole.runs
    return source.place if in_step else None


def _reading(source: Place, wide: Buffer, step: Step) -> Matmul | None:
    """A matmul of the copy `wide` as one of its source, if its other operand can stay as it is."""
    if not isinstance(step, Matmul) or step.x.buffer is step.y.buffer:
        return None
    x, y = (step.x, step.y) if step.y.buffer is wide else (step.y, step.x)
    if x.buffer.dtype is not wide.dtype or y.buffer is not wide:
        return None
    at = Access(source.access.offset + y.access.offset, y.access.runs)
    return Matmul(step.node, step.cuts, x, Place(source.buffer, at), step.result)


def widen_in_packing(
    fused: Schedule, plan: Callable[[Matmul], GemmCall], costs: CostModel
) -> Schedule:
    """Drops the wide copies of large 16-bit operands, where matmuls can convert them for less."""
    casts = [(step, source) for step in fused.steps if (source := _narrow_source(step))]
    if not casts:
        return fused
    users: dict[Buffer, list[Step]] = collections.defaultdict(list)
    for step in fused.steps:
        for buffer in dict.fromkeys([*step.reads, *step.writes]):
            users[buffer].append(step)
    replaced: dict[Step, Step | None] = {}
    for step, source in sorted(casts, key=lambda pair: -typical(pair[0].writes[0].size)):
        (wide,) = step.writes
        readers = [user for user in users[wide] if user is not step]
        direct = {
            old: new
            for old in readers
            if isinstance(old, Matmul) and (new := _reading(source, wide, old))
        }
        free = wide not in fused.outputs and replaced.keys().isdisjoint(readers)
        if not free or len(direct) != len(readers) or typical(wide.bytes) <= costs.core_cache:
            continue
        extra = sum(plan(new).typical_work - plan(old).typical_work for old, new in direct.items())
        # The copy is fetched to be written, written back, and fetched again by each reader.
        if extra < (2 + len(readers)) * typical(wide.bytes) / costs.spilled_bytes:
            replaced.update(direct.items())
            replaced[step] = None
    steps = [kept for step in fused.steps if (kept := replaced.get(step, step))]
    return dataclasses.replace(fused, steps=steps)
