"""Choosing how a kernel walks its domain: the order of loops, the vector, and the split."""

import dataclasses
import math
from collections.abc import Sequence

from tapeflow._src.backends.cpu.target import Tuning
from tapeflow._src.compiler.schedule.access import Access, cuts_of, extents_of, row_major
from tapeflow._src.compiler.schedule.steps import Index, Load, LoopNest, Place, Store, terms_under
from tapeflow._src.ir.symbolic_sizes import SymbolicSize, ceil_div, larger, quotient, smaller
from tapeflow._src.templates.buckets import coarsely, divides, exactly, reaches, splits, typical
from tapeflow._src.templates.guards import Bucket

_MAX_TASKS = 64
_MAX_CHAIN = 512  # Values added in a row to one accumulator. Longer chains lose digits.
_FRACTIONS = 256  # Of a vector instruction, in which a cost is rounded, so that work is an integer.
_ITEM_BYTES = 4  # Footprints in the cache are estimated as if every element were a float32.


@dataclasses.dataclass
class LoopPlan:
    """Axes are numbered as in `extents`, and `order` lists them from the outermost loop in."""

    extents: tuple[int, ...]
    order: list[int]
    vector: int  # The axis that steps a vector at a time.
    lanes: int
    copies: int = 1  # Vectors in a round, each with its own accumulators.
    reduced: frozenset[int] = frozenset()
    in_registers: bool = True  # False if reductions update memory, so that loads stay in order.
    split: int = 0  # The axis that is cut into tasks.
    grain: int = 1  # How much of that axis a task takes.
    blocks: int = 1  # How many partial results each element of a reduction has.
    parallel: int = 0  # A flag, which may be symbolic.
    cost: float = 0  # For each point of the domain, in simple vector instructions.

    @property
    def width(self) -> int:
        return self.lanes * self.copies

    @property
    def typical_work(self) -> int:
        return int(self.cost * math.prod(map(typical, self.extents)))

    @property
    def work(self) -> int:
        return math.prod(self.extents) * round(self.cost * _FRACTIONS) // _FRACTIONS

    def strides(self, access: Access) -> tuple[int, ...]:
        return access.strides(self.extents) if access.runs else (0,)


class _Planner:
    def __init__(self, loop: LoopNest, tuning: Tuning) -> None:
        self.target, self.specialize, self.threaded = (
            tuning.target,
            tuning.specialize,
            tuning.threaded,
        )
        self.costs = self.target.costs
        self.stores = [store for store in loop.stores if store not in loop.unused]
        extents = extents_of(loop.cuts) or (1,)
        self.plan = LoopPlan(extents, list(range(len(extents))), 0, 1)
        outside = set(loop.reads)
        self.loads = list(
            {p: None for store in loop.stores for p in store.loads if p.buffer in outside}
        )
        self.cost = sum(store.cost for store in loop.stores)
        self.size = loop.stores[0].size
        self.reductions = [store for store in self.stores if store.reduces]
        self.updates = [store for store in self.stores if not store.plain and not store.reduces]
        self.buckets = coarsely if tuning.relaxed and self.reductions else exactly
        if self.reductions:
            strides = self.plan.strides(self.reductions[0].place.access)
            self.plan.reduced = frozenset(axis for axis, s in enumerate(strides) if s == 0)

    def _bucket(self, axis: int) -> Bucket:
        return self.buckets(self.plan.extents[axis])

    def _index_varies(self, place: Place, axis: int) -> bool:
        """Whether the index of a gather or scatter changes along an axis."""
        for term in terms_under(place.shift) if place.shift else ():
            if isinstance(term, Load) and self.plan.strides(term.place.access)[axis]:
                return True
            if isinstance(term, Index) and self.plan.strides(term.access)[axis]:
                return True
        return False

    def _lanes(self, axis: int) -> int:
        """The widest vector that an axis can have."""
        extent = self._bucket(axis).least
        for store in self.updates:  # Two lanes must not update one element.
            if not self.plan.strides(store.place.access)[axis] or self._index_varies(
                store.place, axis
            ):
                return 1
        places = [*self.loads, *(store.place for store in self.stores)]
        large = [p for p in places if p.buffer.size not in (0, 1)] or places
        widest = min(self.target.lanes(place.buffer.dtype) for place in large)
        if extent >= widest:
            return widest
        # Without specializing, few widths means few kernels.
        return 1 << extent.bit_length() - 1 if self.specialize or extent >= 4 else 1

    def _cost_along(self, axis: int) -> float:
        """The cost for each point of the domain, with vectors along `axis`."""
        lanes, extent = self._lanes(axis), self._bucket(axis).typical
        body, once = float(self.cost), self.costs.loop_entry
        for place in [*self.loads, *(store.place for store in self.stores if not store.reduces)]:
            if self.plan.strides(place.access)[axis] not in (0, 1) or self._index_varies(
                place, axis
            ):
                body += self.costs.scalar_access * lanes
        total = (body * -(-extent // lanes) + once) / extent
        count = math.prod(self._bucket(a).typical for a in self.plan.reduced)
        for store in self.reductions:
            stride = self.plan.strides(store.place.access)[axis]
            total += (2 * lanes.bit_length() if stride == 0 else 0 if stride == 1 else 1) / count
        return total

    def choose_vector(self) -> None:
        plan = self.plan
        plan.vector = min(reversed(plan.order), key=self._cost_along)
        plan.lanes = self._lanes(plan.vector)
        plan.cost = self._cost_along(plan.vector)
        if self.updates and plan.lanes == 1:
            plan.vector = plan.order[-1]  # Updates stay in order: the last one wins.

    def block_transposes(self) -> None:
        """Walks a large transposition in squares, which use up the cache lines that they load."""
        plan = self.plan
        if self.updates or self.reductions or len(plan.extents) < 2:
            return
        places = [*self.loads, *(store.place for store in self.stores)]
        found = [[abs(typical(s)) for s in plan.strides(place.access)] for place in places]
        line = self.costs.line_bytes // _ITEM_BYTES
        across = [s.index(1) for s in found if s[plan.vector] >= line and 1 in s]
        if not across or not reaches(self.size * _ITEM_BYTES, self.costs.core_cache // 4):
            return
        # Axes go by the number of points inside them, which cutting others does not change.
        units = row_major(plan.extents)
        cuts, square = set(cuts_of(plan.extents)), [units[across[0]], units[plan.vector]]
        for axis in (across[0], plan.vector):
            sides = (n for n in (2 * line, line, 24, 28, 20, 8) if splits(n, plan.extents[axis]))
            cuts.add(units[axis] * next(sides, 1))
        plan.extents = extents_of(frozenset(cuts))
        inner = [row_major(plan.extents).index(unit) for unit in square]
        plan.order = [axis for axis in range(len(plan.extents)) if axis not in inner] + inner
        plan.vector = inner[1]
        plan.lanes = self._lanes(plan.vector)

    def choose_order(self) -> None:
        """Puts the vector loop innermost, but for loops that are reduced in registers."""
        plan, vector = self.plan, self.plan.vector
        if not self.updates and not self.reductions:  # Write in order.
            strides = plan.strides(self.stores[0].place.access)
            plan.order.sort(key=lambda axis: -abs(typical(strides[axis])))
        plan.order.sort(key=lambda axis: axis == vector)
        if not self.reductions:
            return
        room = self.target.registers // 4 // len(self.reductions) if self.cost < 32 else 1
        rounds, extent = self._bucket(vector).least // plan.lanes, self._bucket(vector).typical
        options = (4, 3, 2, 1) if self.specialize else (4, 1)
        fitting = [n for n in options if n <= max(1, min(room, rounds))]
        plan.copies = min(fitting, key=lambda n: ceil_div(extent, n * plan.lanes) * (n + 2))
        count = math.prod(plan.extents[axis] for axis in plan.reduced)
        # Walking down columns of a block that is too large for the cache would defeat prefetching.
        column = count * plan.extents[vector] * _ITEM_BYTES * len(self.loads)
        wide = vector not in plan.reduced and extent > plan.width
        if wide and typical(count) > 32 and reaches(column, 2 * self.costs.core_cache + 1):
            plan.in_registers, plan.copies = False, 1
        else:
            plan.order.sort(key=lambda axis: axis in plan.reduced)

    def _separable(self, store: Store, axis: int) -> bool:
        """Whether an updating store touches different elements at each position along `axis`."""
        runs = list(
            zip(self.plan.extents, map(abs, self.plan.strides(store.place.access)), strict=True)
        )
        extent, stride = runs.pop(axis)
        if store.place.shift:
            runs.append((store.place.shift.bound, store.place.step))
        if axis == self.plan.vector and not divides(self.plan.lanes, extent):
            return False
        inner = sum((n - 1) * s for n, s in runs if s <= stride)
        return inner < stride and _step_over([s for _, s in runs if s > stride], extent * stride)

    def _rounds(self, axis: int, extent: int | None = None) -> int:
        """How often the loop along an axis runs, or would at another `extent`."""
        step = self.plan.width if axis == self.plan.vector else 1
        return ceil_div(self.plan.extents[axis] if extent is None else extent, step)

    def _typical_rounds(self, axis: int) -> int:
        return self._rounds(axis, self._bucket(axis).typical)

    def _split(self, axis: int, tasks: int) -> None:
        plan, tasks = self.plan, larger(1, tasks)
        rounds = larger(1, ceil_div(self._rounds(axis), tasks))
        plan.split, plan.grain = axis, rounds * (plan.width if axis == plan.vector else 1)
        if axis in plan.reduced:  # Symbolic sizes need the limits spelled out.
            plan.blocks = larger(1, smaller(tasks, ceil_div(plan.extents[axis], plan.grain)))

    def choose_split(self) -> None:
        """Cuts one axis into tasks, for threads or to keep the chains of a sum short.

        This never depends on the number of threads, so that sums repeat exactly. Symbolic sizes get
        the kernels of the largest in their buckets, and the number of tasks that suits each.
        """
        plan, costs, tasks = self.plan, self.costs, 1
        largest = math.prod(self._bucket(axis).most for axis in plan.order)
        parallel = self.threaded and int(plan.cost * largest) >= costs.parallel_work
        if parallel:
            plan.parallel = smaller(1, plan.work // costs.parallel_work)
            tasks = smaller(_MAX_TASKS, plan.work // costs.task_work) // 2 * 2
        free = [axis for axis in plan.order if parallel and axis not in plan.reduced]
        free = [a for a in free if all(self._separable(store, a) for store in self.updates)]
        if not plan.in_registers and plan.vector in free:
            free.remove(plan.vector)
        enough = [axis for axis in free if (n := self._typical_rounds(axis)) >= 8 or n % 2 == 0]
        longest = math.prod(self._rounds(axis, self._bucket(axis).most) for axis in plan.reduced)
        inexact = any(store.term.dtype.is_floating for store in self.reductions)
        if plan.reduced and ((longest > 2 * _MAX_CHAIN and inexact) or (parallel and not enough)):
            chain = math.prod(map(self._rounds, plan.reduced))
            blocks = larger(chain // _MAX_CHAIN, smaller(smaller(tasks, 8), chain // 8))
            self._split(max(sorted(plan.reduced), key=self._typical_rounds), blocks)
        elif free:
            self._split(enough[0] if enough else max(free, key=self._typical_rounds), tasks)
        else:
            self._split(plan.order[0], 1)


def _step_over(strides: Sequence[int], span: int) -> bool:
    """Whether any sum of multiples of `strides` is 0, or at least `span` away from it."""
    if any(type(n) is SymbolicSize for n in (span, *strides)):
        return all(quotient(stride, span) is not None for stride in strides)
    return not strides or math.gcd(*strides) >= span


def plan_loop(loop: LoopNest, tuning: Tuning) -> LoopPlan:
    planner = _Planner(loop, tuning)
    planner.choose_vector()
    planner.choose_order()
    planner.block_transposes()
    planner.choose_split()
    return planner.plan
