"""Choosing the blocks of a stage, and whether blocks pay at all."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from tapeflow._src.compiler.blocking.bounds import Bounds
from tapeflow._src.compiler.blocking.marks import Part
from tapeflow._src.compiler.blocking.masks import Rectangle, Span, mask_parts
from tapeflow._src.compiler.blocking.processor import Processor
from tapeflow._src.compiler.blocking.stages import Cutting, Stage
from tapeflow._src.compiler.blocking.sweeps import Band, Sweep
from tapeflow._src.compiler.passes.matching import elements
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.symbolic_sizes import SymbolicSize
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.reductions import Reduction
from tapeflow._src.templates.buckets import least, typical

# Rows in a block. Each is a power of 2, so that a last block of up to twice as many has one bucket.
_FEWEST_ROWS = 16  # A vector.
_PRODUCT_ROWS = 64  # A product reads all of its long operand for each block, and adds to a total.
_THREADED_ROWS = 512  # The same for operands that do not fit a cache, when threads share a block.
_BLOCKS_IN_CACHE = 4
_TASKS_PER_CORE = 4
_MOST_BANDS = 8  # Each is compiled apart. A causal mask leaves (n + 1) / 2n of the work in n bands.

# Work for each element of the matrix, in multiply-adds.
_STORED = 48  # Of writing it to memory and reading it again.
_SHARED = 16  # Of reading an operand that all blocks share, for a block of one row.
_PICKED = 100  # Of a place of a gather or a scatter that a block has to look at.
VAST = 16  # A matrix so many times larger than all around it is worth any block that can be made.
_MOST_REPEATS = 4  # But not so many stages that they take this many times the work.
HUGE_BYTES, _HUGE_SLACK = 256 << 20, 1.1  # Saving this much memory is worth some time.


@dataclasses.dataclass
class Plan:
    """How to run a stage. The `bounds` have to hold for the columns that the sweeps skip."""

    stage: Stage
    sweeps: list[Sweep]
    bounds: list[Bounds] = dataclasses.field(default_factory=list)

    @property
    def share(self) -> float:
        """Of the matrix that is computed."""
        bands = [(sweep.stop(b) - b.start, b.columns) for sweep in self.sweeps for b in sweep.bands]
        area = sum(typical(rows) * typical(last - first) for rows, (first, last) in bands)
        chain = self.stage.cutting.chain
        return area / math.prod(typical(chain.counts[label]) for label in chain.pair)

    def without_skipping(self) -> list[Sweep]:
        cutting = self.stage.cutting
        columns = 0, cutting.chain.counts[cutting.column]
        return [
            s._replace(bands=[Band(s.bands[0].start, sum(b.steps for b in s.bands), columns)])
            for s in self.sweeps
        ]


def _task_bytes(part: Part, cutting: Cutting) -> int:
    counts = cutting.chain.counts
    examples = math.prod(typical(counts[a]) for a in cutting.chain.batch if a in part.labels)
    return typical(part.value.type.bytes) // examples


def _power_of_2(limit: float) -> int:
    """The largest up to `limit`, or 1."""
    return 1 << max(int(limit), 1).bit_length() - 1


def _has_products(stage: Stage) -> bool:
    return any(part.value.node and part.value.node.primitive is contract for part in stage.computed)


def _first_sweep(stage: Stage, processor: Processor) -> Sweep:
    """The size of the blocks and how they are shared out, with no bands yet."""
    cutting, chain = stage.cutting, stage.cutting.chain
    count, matrix = (
        chain.counts[cutting.row],
        _task_bytes(chain.members[chain.seed.output], cutting),
    )
    examples = math.prod(typical(chain.counts[label]) for label in chain.batch)
    # Axes without a label are whole in each block, and give its products more rows.
    width = elements(chain.seed.output) // math.prod(map(typical, chain.counts.values()))
    shared = [p for p in (*stage.inputs, *stage.exits) if cutting.row not in p.labels]
    if max((_task_bytes(p, cutting) for p in shared), default=0) > processor.shared_cache // 2:
        return Sweep(_power_of_2(_THREADED_ROWS / width), 1, [], False)
    fitting = processor.core_cache / _BLOCKS_IN_CACHE * typical(count) / matrix
    rows = max(
        _power_of_2(fitting),
        _power_of_2(_PRODUCT_ROWS / width) if _has_products(stage) else _FEWEST_ROWS,
    )
    rows = min(rows, _power_of_2(least(count) / 4))
    totals = sum(_task_bytes(p, cutting) for p in stage.exits if cutting.row not in p.labels)
    wanted = 2 * _TASKS_PER_CORE * processor.cores // examples - 1
    lanes = _power_of_2(min(wanted, least(count) / rows / 4, matrix / 4 / max(totals, 1)))
    return Sweep(rows, lanes, [], examples * lanes >= processor.cores)


def _sweeps(first: Sweep, count: int, columns: int, bands: int) -> list[Sweep]:
    """Whole rounds of blocks in so many bands, and then the rows that are left as one block."""
    each = first.rows * first.lanes
    # Symbolic sizes hold a round back, since a rest of 0 or 1 would need a template of its own.
    # None of these is a difference, whose bounds would be too loose to plan by.
    held = 1 if type(count) is SymbolicSize else 0
    rounds, rest = count // each - held, count % each + held * each
    bands = min(bands, _power_of_2((least(count) // each - held) / 2))
    steps, extra = divmod(rounds, bands)
    lengths = [*[steps] * (bands - 1), steps + extra]
    found = [Band(i * steps * each, n, (0, columns)) for i, n in enumerate(lengths)]
    main = first._replace(bands=found)
    if rest == 0:
        return [main]
    has_examples = first.parallel and first.lanes == 1
    return [main, Sweep(rest, 1, [Band(main.stop(found[-1]), 1, (0, columns))], has_examples)]


class _Masking:
    """Narrows the bands of a stage to the columns that count."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.parts, cutting = stage, mask_parts(stage), stage.cutting
        self.rows, self.columns = (cutting.chain.counts[a] for a in (cutting.row, cutting.column))
        self.bounds: list[Bounds] = []

    def _if_empty(self, rows: Span, columns: Span) -> Bounds | None:
        cutting = self.stage.cutting
        rectangle = Rectangle(self.stage, {cutting.row: rows, cutting.column: columns})
        if not rectangle.is_empty(self.parts):
            return None
        bounds = Bounds(rectangle)
        return bounds if bounds.exist else None

    def has_empty_corner(self) -> bool:
        cutting = self.stage.cutting
        if cutting.chain.loose is not None or any(
            map(cutting.needs_all_columns, self.stage.computed)
        ):
            return False
        first, last_row, last_column = (
            (0, 1),
            (self.rows - 1, self.rows),
            (self.columns - 1, self.columns),
        )
        return bool(self._if_empty(first, last_column) or self._if_empty(last_row, first))

    def narrowed(self, rows: Span, edges: Sequence[int]) -> Span:
        """Tries the edges of the bands, with the diagonal through the first corner or the last."""
        shifts = dict.fromkeys([0, self.columns - self.rows])
        cuts = [edge + shift for shift in shifts for edge in edges]
        cuts = sorted(cut for cut in cuts if 0 < cut < self.columns)
        last = self._first_empty(rows, [(cut, self.columns) for cut in cuts], (self.columns, 0))[0]
        first = self._first_empty(rows, [(0, cut) for cut in reversed(cuts) if cut < last], (0, 0))[
            1
        ]
        return first, last

    def _first_empty(self, rows: Span, candidates: Sequence[Span], default: Span) -> Span:
        """The candidates shrink, so one that is empty is followed by others that are."""
        low, high, found = 0, len(candidates), None
        while low < high:
            middle = (low + high) // 2
            if bounds := self._if_empty(rows, candidates[middle]):
                high, found = middle, bounds
            else:
                low = middle + 1
        if not found:
            return default
        self.bounds.append(found)
        return candidates[high]


def plan_stage(stage: Stage, processor: Processor) -> Plan:
    first, masking = _first_sweep(stage, processor), _Masking(stage)
    if not masking.has_empty_corner():
        return Plan(stage, _sweeps(first, masking.rows, masking.columns, 1))
    sweeps = _sweeps(first, masking.rows, masking.columns, _MOST_BANDS)
    edges = [band.start for sweep in sweeps for band in sweep.bands] + [masking.rows]

    def narrowed(sweep: Sweep, band: Band) -> Band:
        return band._replace(columns=masking.narrowed((band.start, sweep.stop(band)), edges))

    sweeps = [s._replace(bands=[narrowed(s, band) for band in s.bands]) for s in sweeps]
    return Plan(stage, sweeps, masking.bounds)


def _products(node: Node) -> int:
    """The multiply-adds of a contraction."""
    sizes = zip(node.params.left, node.inputs[0].dims, strict=True)
    return elements(node.output) * math.prod(
        typical(n) for a, n in sizes if a not in node.params.out
    )


def work(nodes: Sequence[Node], processor: Processor, product: float = 1) -> float:
    return sum(
        product * _products(node)
        if node.primitive is contract
        else (processor.cost(node) or 0) * elements(node.output)
        for node in nodes
    )


def _nodes(stage: Stage) -> list[Node]:
    return [part.value.node for part in stage.computed if part.value.node]


def _picks(plan: Plan) -> float:
    """The places of gathers and scatters that the blocks look at, in all."""
    stage, cutting = plan.stage, plan.stage.cutting
    places = (stage.computed[part][1] for part in stage.computed if stage.indexed_rows(part))
    blocks = typical(cutting.chain.counts[cutting.row]) / typical(plan.sweeps[0].rows)
    return blocks * sum(elements(part.value) for part in places)


def is_worth_repeating(
    matrix: Tensor, old: float, new: float, trips: float, processor: Processor
) -> bool:
    """Whether to do `new` work for `old`, so that a matrix makes no `trips` to memory and back."""
    size = typical(matrix.type.bytes)
    slack = max(math.sqrt(2 * size / HUGE_BYTES), 1)  # A matrix that does not fit costs all.
    return size > processor.shared_cache and new <= slack * (
        old + _STORED * trips * elements(matrix)
    )


def trips_of(nodes: Iterable[Node]) -> float:
    """Products read and write memory, and so does whatever follows a reduction."""
    return sum(n.primitive is contract or isinstance(n.primitive, Reduction) for n in nodes) / 2


def pays(plans: Sequence[Plan], processor: Processor) -> bool:
    chain = plans[0].stage.cutting.chain
    size, nodes = elements(chain.seed.output), list({n: 0 for p in plans for n in _nodes(p.stage)})
    around = max(
        elements(x.value) for plan in plans for x in (*plan.stage.inputs, *plan.stage.exits)
    )
    width = size // math.prod(map(typical, chain.counts.values()))
    whole = work(nodes, processor) + _STORED * trips_of(nodes) * size
    blocks = sum(
        plan.share
        * work(_nodes(plan.stage), processor, 1 + _SHARED / (plan.sweeps[0].rows * width))
        + _PICKED * _picks(plan)
        for plan in plans
    )
    if size >= VAST * around:
        return blocks <= _MOST_REPEATS * whole
    huge = typical(chain.seed.output.type.bytes) >= HUGE_BYTES
    return size >= 2 * around and blocks < whole * (_HUGE_SLACK if huge else 1)


def has_blocks(cutting: Cutting, processor: Processor) -> bool:
    """Whether there are rows enough for a few blocks."""
    count = least(cutting.chain.counts[cutting.row])
    return all(count >= 4 * _first_sweep(stage, processor).rows for stage in cutting.stages)
