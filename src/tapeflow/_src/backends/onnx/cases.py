"""Finding graphs that together serve all values of a function's unknown sizes.

Ops ask questions about sizes: whether one is 1 and so broadcasts, or whether two are equal. So one
trace is only right for the sizes that give the same answers, which make up a *case*. The search
traces one example, and then those near it that no case covers yet. A file tests the guards of each
case as it runs, so sizes that the search has missed give an error, never a wrong result.
"""

import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence

from tapeflow._src._native import current_trace
from tapeflow._src.backends.onnx.lowering import (
    NormalForms,
    has_right_types,
    loses_windows,
    prepared,
)
from tapeflow._src.backends.onnx.refusals import NotExportableError, first_in_function, refusal
from tapeflow._src.ir.graph import Graph, Origin
from tapeflow._src.ir.substitution import Substitution
from tapeflow._src.ir.symbolic_sizes import (
    Atom,
    Evaluation,
    Operation,
    SymbolicSize,
    equal,
    variables_in,
)
from tapeflow._src.templates.guards import GuardedScope, Relation
from tapeflow._src.util.errors import OpError

Sizes = tuple[int, ...]  # One for each None in the signature.
Tracer = Callable[[Sequence[int]], Graph]
# Every size below this is tried. An op that needs the value of a larger one would need them all.
ORDINARY = 64
_MODEST = 16  # From here up, a size is as common as a batch of 1.
_LARGEST_EXAMPLE = 1 << 20
_MOST_GRAPHS = 32
_MOST_HOSTS = 6  # The graphs that a new case is compared with.
_FEWEST_TRACES, _MOST_TRACES, _NODE_BUDGET = 24, 400, 40_000
_REFUSALS = OpError, ValueError, IndexError, ZeroDivisionError


def _open_origins() -> Iterator[Origin | None]:
    trace = current_trace()
    while trace:
        yield trace.origin
        trace = trace.parent


class Case(GuardedScope):
    """The sizes that answer every question as the example does."""

    assumed_size = 1024  # A size is left open because it may grow.

    def __init__(self, examples: Sizes) -> None:
        super().__init__(examples)
        self.pinned_by: list[Origin | None] = []  # The ops that needed a large size itself.
        self._comparing = False
        self._known_atoms: dict[Atom, int] = {}
        for i, size in enumerate(examples):
            if size < 2:
                self.ranges[i], self.solved[i] = (size, size), size

    def show(self, size: SymbolicSize, specification: str) -> str:
        return "None"

    def is_zero(self, size: SymbolicSize) -> bool:
        before, self._comparing = self._comparing, True  # It pins the factors of a known product.
        try:
            return super().is_zero(size)
        finally:
            self._comparing = before

    def _solve(self, zero: int) -> None:
        """Also notes the value of an atom, such as the quotient that a stride has brought to 1.

        All sizes then have the number in its place, so the graph can equal that of another case.
        """
        before = self.eliminated
        super()._solve(zero)
        if self.eliminated != before or not isinstance(zero, SymbolicSize):
            return
        (monomial, _), *rest = zero.terms
        if len(monomial) == 1 and monomial[0] in self.atoms and not any(m for m, _ in rest):
            (number,) = monomial
            self._known_atoms[self.atoms[number]] = self.example(self.unknown(number))
            self.eliminated += 1

    def atom(self, operation: Operation, left: int, right: int) -> int:
        known = self._known_atoms.get(Atom(operation, left, right))
        return super().atom(operation, left, right) if known is None else known

    def pin(self, size: SymbolicSize) -> int:
        if 0 <= (value := self.example(size)) < 2 and not self._comparing:
            equal(size, value)  # A type needs only these two values, so a guard will do.
            return value
        ranges = [self.ranges[i] for i in variables_in(size)]
        if not self._comparing and any(high - low > ORDINARY for low, high in ranges):
            self.pinned_by.append(first_in_function(_open_origins()))
        return super().pin(size)

    def refuse_pins(self) -> None:
        if self.pinned_by:
            reason = "it needs the value of a size that is None; give that size in the signature"
            raise refusal(self.pinned_by[0], reason)

    def covers(self, sizes: Sizes) -> bool:
        if not all(low <= n <= high for n, (low, high) in zip(sizes, self.ranges, strict=True)):
            return False
        value = Evaluation(sizes)  # A guard may divide by what an earlier one has found nonzero.
        return all(relation.holds(value(size)) for size, relation in self.guards)

    def trace(self, tracer: Tracer) -> Graph:
        """Starts again whenever sizes turn out equal, until equal sizes are one expression."""
        while True:
            before, self.structural = self.eliminated, False
            try:
                graph = tracer(list(self.solved))
                if self.eliminated == before:
                    self.structural = True
                    graph = prepared(graph)
            except Exception:
                if self.eliminated == before:
                    raise
            if self.eliminated == before:
                return graph

    def neighbors(self) -> Iterator[Sizes]:
        """The example with one size changed, or all that are equal, to where an answer may turn."""
        example = tuple(self.examples)
        for i, size in enumerate(example):
            low, high = self.ranges[i]
            values = {*range(ORDINARY), *example, *self._roots(i), low - 1, high + 1, 2 * size}
            values.update(range(size - 8, size + 9), [ORDINARY + 1 + i])
            equal = {j for j, other in enumerate(example) if other == size}
            for value, changed in itertools.product(values, ({i}, equal)):
                if 0 <= value <= _LARGEST_EXAMPLE:
                    yield tuple(value if j in changed else n for j, n in enumerate(example))

    def _roots(self, variable: int) -> Iterator[int]:
        """The values of a variable around those at which a guard, if it is linear, is zero."""
        start = self.examples[variable]
        moved = Evaluation([n + 1 if i == variable else n for i, n in enumerate(self.examples)])
        for size, relation in self.guards:
            if relation is not Relation.ZERO and variable in variables_in(size):
                try:
                    root = start - self.example(size) // (moved(size) - self.example(size))
                except ZeroDivisionError:
                    continue
                yield from (root - 1, root, root + 1)


@dataclasses.dataclass
class Variant:
    """A graph, in the sizes of its first case, and all the cases that it is right for."""

    graph: Graph
    cases: list[Case]


def _rarity(sizes: Sizes) -> int:
    """The sizes that users are likely to have are tried first, in case the search is cut short."""
    return sum(
        0 if n >= ORDINARY else 1 if n == 1 or n >= _MODEST else 3 if n else 4 for n in set(sizes)
    )


class Search:
    """Finds the `variants` of a function.

    If it had to stop early, `missed` are sizes that it left out. `unexportable` are less usual
    sizes at which only Python can run the function, as when a loop's variable broadcasts from 1.
    """

    def __init__(self, tracer: Tracer, start: Sizes, node_count: int) -> None:
        self.variants: list[Variant] = []
        self.missed: Sizes | None = None
        self.unexportable: Sizes | None = None
        self._tracer, self._tried = tracer, list[Case]()
        self._limit = min(max(_NODE_BUDGET // (node_count + 1), _FEWEST_TRACES), _MOST_TRACES)
        self._explore(start)
        if not self.variants:
            for case in self._tried:
                case.refuse_pins()
            prepared(tracer(start))  # On plain ints, its error tells of real sizes.
            raise refusal(None, "no sizes were found that it takes")

    def _explore(self, start: Sizes) -> None:
        # Among equally likely sizes, those that the latest failure led to come first.
        queue, seen = [(0, 0, start)], {start}
        while queue:
            *_, sizes = heapq.heappop(queue)
            if any(case.covers(sizes) for case in reversed(self._tried)):
                continue
            if len(self._tried) >= self._limit or len(self.variants) >= _MOST_GRAPHS:
                self.missed = sizes
                return
            case = self._try(sizes)
            self._tried.append(case)
            order = len(self._tried) if self.variants else -len(self._tried)
            for near in set(case.neighbors()) - seen:
                seen.add(near)
                heapq.heappush(queue, (_rarity(near), order, near))

    def _try(self, sizes: Sizes) -> Case:
        case = Case(sizes)
        try:
            graph = case.trace(self._tracer)
        except NotExportableError:
            if not self.variants:
                raise
            self.unexportable = self.unexportable or sizes
            return case
        except _REFUSALS:
            return case  # The function itself refuses these sizes.
        case.refuse_pins()
        if host := _host(self.variants, case, graph):
            host.cases.append(case)
        else:
            self.variants.append(Variant(graph, [case]))
        return case


def _host(variants: Sequence[Variant], case: Case, graph: Graph) -> Variant | None:
    """A variant whose graph, given the sizes of a case, simplifies to that case's own `graph`."""
    form_of = NormalForms()
    form = form_of(graph) if variants else None
    for variant, other in itertools.islice(_resized(variants, case, graph), _MOST_HOSTS):
        with contextlib.suppress(*_REFUSALS):
            if has_right_types(other) and form_of(other) == form:
                return variant
    return None


def _resized(
    variants: Sequence[Variant], case: Case, graph: Graph
) -> Iterator[tuple[Variant, Graph]]:
    """The variants that take the inputs of a case's `graph`, and their graphs at its sizes."""
    for variant in variants:
        with contextlib.suppress(*_REFUSALS):
            if Substitution(case.solved)(variant.graph.input_types) == graph.input_types:
                other = Substitution(case.solved)(variant.graph)
                if not loses_windows(variant.graph, other):
                    yield variant, other
