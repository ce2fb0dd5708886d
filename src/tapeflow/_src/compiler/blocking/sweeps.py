"""Staging the loops that take a stage through all its blocks.

There is a task for each position in the batch, and for each lane if the batch is too small for the
cores. The lanes take turns at the blocks of rows. A task adds up its own blocks in order, so no
result depends on the threads.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.blocking.blocks import Block, total_dtype
from tapeflow._src.compiler.blocking.excerpts import index
from tapeflow._src.compiler.blocking.marks import Label, Part
from tapeflow._src.compiler.blocking.masks import Span
from tapeflow._src.compiler.blocking.stages import Stage
from tapeflow._src.compiler.blocking.tasks import run_tasks
from tapeflow._src.control_flow.loop import run_loop
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import replace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    bitwise_or,
    maximum,
    minimum,
    mul,
    quotient,
    remainder,
)
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import Elementwise, add, cast
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.reductions import Reduction, reduce_max, reduce_min, reduce_sum

_Combiners = Mapping[Reduction, Elementwise]
_COMBINERS: _Combiners = {reduce_sum: add, reduce_max: maximum, reduce_min: minimum}
_BOOLEAN_COMBINERS: _Combiners = {reduce_max: bitwise_or, reduce_min: bitwise_and}


class Band(NamedTuple):
    """Rows whose blocks have the same columns."""

    start: int
    steps: int  # The blocks for each lane.
    columns: Span


class Sweep(NamedTuple):
    """Adjacent bands, whose blocks have the same number of rows."""

    rows: int
    lanes: int
    bands: Sequence[Band]
    parallel: bool  # Otherwise the tasks take turns, and their kernels use the threads.

    def stop(self, band: Band) -> int:
        return band.start + band.steps * self.lanes * self.rows


def _reduction_of(result: Part) -> Reduction:
    """What joins the blocks of an exit."""
    node = result.value.node
    assert node
    return node.primitive if isinstance(node.primitive, Reduction) else reduce_sum


def _in_turn(task: Callable[[Tensor], Sequence[Tensor]], count: int) -> list[Tensor]:
    if count == 1:
        return [layout.insert_axes(x, [0]) for x in task(index(0))]

    def step(carries: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        return [*carries, *task(*slices)]

    return run_loop(step, [index(count)], [iota(count, dtypes.int64)], count)[1:]


def by_example(stage: Stage, part: Part, x: Tensor) -> Tensor:
    """An input of a stage with its positions in the batch along a new first axis."""
    chain = stage.cutting.chain
    factors = part.factors(chain.counts)
    labels, dims = [label for label, _ in factors], [n for _, n in factors]
    first = [labels.index(label) for label in chain.batch if label in part.labels]
    others = [axis for axis in range(len(dims)) if axis not in first]
    x = layout.permute(layout.reshape(x, dims), [*first, *others])
    count = math.prod(dims[axis] for axis in first)
    return layout.reshape(x, (count, *(1 if axis in first else n for axis, n in enumerate(dims))))


class _Sweeping:
    """In here each value has an axis for each of its labels, as `Part.factors` lists them."""

    def __init__(self, stage: Stage, sweep: Sweep, tables: Mapping[Part, Tensor]) -> None:
        self.stage, self.sweep, cutting = stage, sweep, stage.cutting
        self.row, self.column = cutting.row, cutting.column
        self.counts, self.batch = cutting.chain.counts, cutting.chain.batch
        self.factors = {part: part.factors(self.counts) for part in (*stage.inputs, *stage.exits)}
        self.tables = tables
        self.summed = [part for part in stage.exits if self.row not in part.labels]
        self.stacked = [part for part in stage.exits if self.row in part.labels]

    def _axis(self, part: Part, label: Label) -> int:
        return [own for own, _ in self.factors[part]].index(label)

    def _has_columns(self, part: Part) -> bool:
        return any(label == self.column for label, _ in self.factors[part])

    def _dims(self, part: Part, extents: Mapping[Label, int]) -> list[int]:
        """With one position in the batch, and the other labels whole unless they are given."""
        extents = dict.fromkeys(self.batch, 1) | {**extents}
        return [n if label is None else extents.get(label, n) for label, n in self.factors[part]]

    def _own(self, part: Part, starts: Mapping[Label, Tensor]) -> Tensor:
        """A task's share of an input."""
        table, position = self.tables[part], index(0)
        if part.labels.isdisjoint(self.batch):
            return layout.reshape(table, table.dims[1:])
        for label in (label for label in self.batch if label in part.labels):
            position = add(mul(position, index(self.counts[label])), starts[label])
        return gather(table, position)

    def task(self, number: Tensor) -> list[Tensor]:
        starts: dict[Label, Tensor] = {}
        lane, number = (f(number, index(self.sweep.lanes)) for f in (remainder, quotient))
        for label in reversed(self.batch):
            starts[label], number = (
                f(number, index(self.counts[label])) for f in (remainder, quotient)
            )
        own = {part: self._own(part, starts) for part in self.stage.inputs}
        totals = _Totals(self, self.sweep.bands[0].columns)
        stacks: list[Sequence[Tensor]] = []
        for band in self.sweep.bands:
            results = self._band(band, lane, starts, own, totals.move_to(band.columns))
            totals.running = results[: len(self.summed)]
            stacks.append(results[len(self.summed) :])
        return [*totals.finish(), *(layout.concat(parts, 0) for parts in zip(*stacks, strict=True))]

    def _band(
        self,
        band: Band,
        lane: Tensor,
        starts: Mapping[Label, Tensor],
        own: Mapping[Part, Tensor],
        totals: Sequence[Tensor],
    ) -> list[Tensor]:
        (first, last), rows = band.columns, self.sweep.rows
        extents = dict.fromkeys(self.batch, 1) | {self.row: rows, self.column: last - first}

        def block_of(part: Part, positions: Tensor) -> Tensor:
            x = own[part]
            if self.row in part.labels:
                x = gather(x, positions, self._axis(part, self.row))
            if self._has_columns(part):
                x = layout.narrow(x, self._axis(part, self.column), first, last - first)
            return x

        def step(carries: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            corner = {**starts, self.row: slices[0], self.column: index(first)}
            rows_last = self.sweep.parallel and not self.stage.cutting.chain.whole
            positions = add(iota(rows, dtypes.int64), slices[0])
            blocks = Block(self.stage, corner, extents, rows_last).compute(
                {part: block_of(part, positions) for part in own}
            )
            pairs = zip(self.stage.exits, blocks, strict=True)
            found = {part: layout.reshape(x, self._dims(part, extents)) for part, x in pairs}
            sums = [
                _joined(p, [t, found[p]]) for p, t in zip(self.summed, carries[1:], strict=True)
            ]
            return [carries[0], *sums, *(found[part] for part in self.stacked)]

        turns = add(mul(iota(band.steps, dtypes.int64), index(self.sweep.lanes)), lane)
        corners = add(mul(turns, index(rows)), index(band.start))
        return run_loop(step, [index(band.steps), *totals], [corners], band.steps)[1:]

    def neutral(self, part: Part, columns: Span) -> Tensor:
        dtype = total_dtype(part, self.stage)
        dims = self._dims(part, {self.column: columns[1] - columns[0]})
        return layout.full(dims, _reduction_of(part).neutral(dtype), dtype)

    def widened(self, part: Part, x: Tensor, old: Span, new: Span) -> Tensor:
        """A total over some columns as one over more."""
        if not self._has_columns(part):
            return x
        axis, fill = self._axis(part, self.column), _reduction_of(part).neutral(x.dtype)
        starts = replace((0,) * len(x.dims), axis, old[0] - new[0])
        return layout.pad(x, replace(x.dims, axis, new[1] - new[0]), starts, fill=fill)

    def results(self) -> dict[Part, Tensor]:
        count = self.sweep.lanes * math.prod(self.counts[label] for label in self.batch)
        stacks = (run_tasks if self.sweep.parallel else _in_turn)(self.task, count)
        pairs = zip(self.summed + self.stacked, stacks, strict=True)
        return {part: self._assembled(part, stack) for part, stack in pairs}

    def _assembled(self, part: Part, stack: Tensor) -> Tensor:
        """An exit from what the tasks gave: its totals joined, and its blocks in their places."""
        by_rows, lanes = self.row in part.labels, len(self.batch)
        outer = [*(self.counts[label] for label in self.batch), self.sweep.lanes]
        x = layout.reshape(stack, (*outer, *([] if by_rows else [1]), *stack.dims[1:]))
        sources = {label: [axis] for axis, label in enumerate(self.batch)}
        sources[self.row] = [lanes + 1, lanes]  # The step, and then the lane.
        joined = sorted(
            a for label, axes in sources.items() if label not in part.labels for a in axes
        )
        x = _reduction_of(part)(x, joined, keepdims=True)
        groups = [
            [*(sources.get(label, []) if label is not None else []), axis]
            for axis, (label, _) in enumerate(self.factors[part], lanes + 2)
        ]
        dims = [math.prod(x.dims[axis] for axis in group) for group in groups]
        return layout.reshape(layout.permute(x, [*joined, *(a for g in groups for a in g)]), dims)

    def finished(self, part: Part, pieces: Sequence[Tensor]) -> Tensor:
        """An exit from its pieces, one for each sweep."""
        if self.row in part.labels:
            # The slice takes all, and gives a symbolic size its old spelling back.
            axis = self._axis(part, self.row)
            x = layout.narrow(layout.concat(pieces, axis), axis, 0, self.counts[self.row])
        else:
            x = _joined(part, pieces)
        return layout.reshape(cast(x, part.value.dtype), part.value.dims)


def _joined(part: Part, pieces: Sequence[Tensor]) -> Tensor:
    combiners = _BOOLEAN_COMBINERS if part.value.dtype.is_bool else _COMBINERS
    return functools.reduce(combiners[_reduction_of(part)], pieces)


class _Totals:
    """The sums of one task. Each has only the columns of the band at hand."""

    def __init__(self, sweeping: _Sweeping, columns: Span) -> None:
        self.sweeping, self.columns = sweeping, columns
        self.running = [sweeping.neutral(part, columns) for part in sweeping.summed]
        self.ended: list[list[Tensor]] = []

    def _widened(self, columns: Span) -> list[Tensor]:
        pairs = zip(self.sweeping.summed, self.running, strict=True)
        return [self.sweeping.widened(part, x, self.columns, columns) for part, x in pairs]

    def _end(self) -> None:
        self.ended.append(self._widened((0, self.sweeping.counts[self.sweeping.column])))

    def move_to(self, columns: Span) -> list[Tensor]:
        if columns[0] <= self.columns[0] and self.columns[1] <= columns[1]:
            self.running = self._widened(columns)
        else:
            self._end()
            self.running = [self.sweeping.neutral(part, columns) for part in self.sweeping.summed]
        self.columns = columns
        return self.running

    def finish(self) -> list[Tensor]:
        self._end()
        by_exit = zip(self.sweeping.summed, zip(*self.ended, strict=True), strict=True)
        return [_joined(part, pieces) for part, pieces in by_exit]


def run_stage(stage: Stage, sweeps: Sequence[Sweep], tables: Mapping[Part, Tensor]) -> list[Tensor]:
    """The exits of a stage, from its inputs `by_example`. The sweeps cover all rows, in order."""
    staged = [_Sweeping(stage, sweep, tables) for sweep in sweeps]
    pieces = [one.results() for one in staged]
    return [staged[0].finished(part, [one[part] for one in pieces]) for part in stage.exits]
