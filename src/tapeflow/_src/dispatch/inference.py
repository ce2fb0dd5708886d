"""Proving the static shapes of an op whose inputs are only partly known.

The op is traced with a variable for each unknown size and each unknown static integer, once for
each path that its questions about them can take (see ir/paths.py). Paths that raise are dropped,
as those calls will raise too, and what the others agree on is proved. One unknown rank is tried at
every value that it can have.

Where that would be too many runs, the shapes are unknown, or what the op's shape rule declares.
A run that succeeds is still needed then, for the number of results and their dtypes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tapeflow._src.deferred.pending import dependencies
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir import sizes
from tapeflow._src.ir.interpreter import as_partial_value, holds_sizes, is_partial, partial_value
from tapeflow._src.ir.paths import ANY_SIZE, SMALL_NUMBERS, Path
from tapeflow._src.ir.sizes import UNKNOWN, Dims
from tapeflow._src.ir.symbolic_sizes import (
    LARGEST,
    Bounds,
    Evaluation,
    SymbolicSize,
    bounds,
    same,
    variables_in,
)
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.errors import OpError, UnknownSizeError

_REFUSALS = OpError, ValueError, IndexError, ZeroDivisionError
_PROOF_LIMIT = 256  # The most runs that may succeed in one proof.
_RUN_LIMIT = 1024  # The most runs that may fail.
_EXAMPLES = (2, 1, 3, 24, 0)  # Sizes for an op that cannot run on variables at all.
# The shapes that a static argument can have: it is a number, a vector, or pairs.
_STATIC_SHAPES: list[Dims] = list(
    dict.fromkeys([(), *(dims for n in SMALL_NUMBERS for dims in ((n,), (n, 2), (2, n)))])
)


class Unknowns:
    """What stands in for the unknowns of a call during one run: variables, or one `example`."""

    def __init__(self, path: Path, example: int | None = None) -> None:
        self.path, self.example = path, example
        # The variable for each symbolic size of the caller, whose own scope must not be asked.
        self._borrowed: dict[SymbolicSize, int] = {}

    def size(self, size: int, ends: Bounds = ANY_SIZE) -> int:
        if size is not UNKNOWN and not isinstance(size, SymbolicSize):
            return size
        if self.example is not None:
            return self.example
        if size is UNKNOWN:
            return self.path.variable(ends)
        if size not in self._borrowed:
            self._borrowed[size] = self.path.variable(bounds(size))
        return self._borrowed[size]

    def integer(self, value: int) -> int:
        """Like `size`, for an argument that may be negative."""
        return self.size(value, (-LARGEST, LARGEST))

    def value(self, x: Tensor, dims: Dims) -> object:
        """The Python value of a static argument, with the parts of it that are known."""
        known = partial_value(x)
        if known is not None and not is_partial(known, x):
            return known.tolist()
        items = [UNKNOWN] * math.prod(dims) if known is None else known.ravel().tolist()
        if x.dtype.is_bool:
            items = [self.path.choose((False, True)) for _ in items]
        elif x.dtype.is_integer:
            items = [self.size(item, (int(x.dtype.min), int(x.dtype.max))) for item in items]
        elif self.example is not None:
            items = [self.example] * len(items)
        return np.array(items, object).reshape(dims).tolist()

    def in_callers_terms(self, size: int) -> int:
        """A size that a run gave, as a number, a symbolic size of the caller, or UNKNOWN."""
        if not isinstance(size, SymbolicSize):
            return size
        low, high = bounds(size)
        if low == high:
            return low
        values = [UNKNOWN] * len(self.path.ranges)
        for outer, inner in self._borrowed.items():
            (number,) = variables_in(inner)
            values[number] = outer
        if not self._borrowed or any(values[i] is UNKNOWN for i in variables_in(size)):
            return UNKNOWN
        return Evaluation(values)(size)


# Calls the op with a tensor for each operand and a Python value for each static input.
Call = Callable[[Sequence[object], Unknowns], object]


@dataclasses.dataclass(eq=False, repr=False)
class Inferred:
    """What holds for the results of some runs of an op."""

    traced: Traced  # One of the runs, for the structure of its result.
    types: list[TensorType]
    values: list[np.ndarray | None]  # For each result that could be a shape, as objects.
    depends: list[frozenset[int]]
    effectful: bool

    def joined(self, other: "Inferred") -> "Inferred":
        if self.traced.structure != other.traced.structure:
            raise ValueError("the number of results depends on a size that is not known yet")
        return Inferred(
            self.traced,
            list(map(_common_type, self.types, other.types)),
            list(map(_common_value, self.values, other.values)),
            list(map(frozenset.union, self.depends, other.depends)),
            self.effectful or other.effectful,
        )

    def with_dims(self, dims: Dims | None) -> "Inferred":
        types = [TensorType(t.dtype, dims) for t in self.types]
        return dataclasses.replace(self, types=types, values=[None] * len(types))


def _common_size(a: int, b: int) -> int:
    return a if same(a, b) else UNKNOWN


def _common_type(a: TensorType, b: TensorType) -> TensorType:
    if a.dims is None or b.dims is None or len(a.dims) != len(b.dims):
        return TensorType(a.dtype, None)
    return TensorType(a.dtype, tuple(map(_common_size, a.dims, b.dims)))


def _common_value(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    if a is None or b is None or a.shape != b.shape:
        return None
    return np.array(list(map(_common_size, a.flat, b.flat)), object).reshape(a.shape)


def _possible_shapes(x: Tensor, static: bool) -> Sequence[Dims]:
    """Every shape that an input can have. Only those of operands keep unknown sizes."""
    if static and not x.type.concrete:
        fitting = [dims for dims in _STATIC_SHAPES if _fits(dims, x.dims)]
        return fitting or [tuple(n if d is UNKNOWN else d for d in x.dims) for n in SMALL_NUMBERS]
    return [(UNKNOWN,) * rank for rank in SMALL_NUMBERS] if x.dims is None else [x.dims]


def _fits(dims: Dims, known: Dims | None) -> bool:
    return known is None or (len(dims) == len(known) and all(map(sizes.compatible, dims, known)))


def _combinations(options: Sequence[Sequence[Dims]]) -> Iterator[tuple[Dims, ...]]:
    """Each way to give every input one of its shapes, with the likelier ways first."""
    longest = max(map(len, options), default=1)
    for count in range(1, longest + 1):
        for picks in itertools.product(*(range(min(count, len(o))) for o in options)):
            if max(picks, default=0) == count - 1:
                yield tuple(o[i] for o, i in zip(options, picks, strict=True))


def _equal_ranks(options: Sequence[Sequence[Dims]]) -> Iterator[tuple[Dims, ...]]:
    """The ways in which all operands of unknown rank have one rank, as most ops want."""
    for i in range(len(SMALL_NUMBERS)):
        yield tuple(o[i if len(o) == len(SMALL_NUMBERS) else 0] for o in options)


class _Search:
    """Runs an op for its possible inputs, and keeps what the runs agree on."""

    def __init__(self, call: Call, inputs: Sequence[Tensor], static: frozenset[int]) -> None:
        self.call, self.inputs, self.static = call, inputs, static
        self.found: Inferred | None = None
        self.errors: list[Exception] = []
        self.successes = 0
        self.complete = True  # Whether the runs so far cover all the sizes that they stand for.

    def run(self, shapes: Sequence[Dims], unknowns: Unknowns) -> None:
        try:
            traced, values = self._trace(shapes, unknowns)
        except Exception as error:
            self.errors.append(error)
            # Any other error says that the op cannot follow this path, not that the call is wrong.
            if isinstance(error, UnknownSizeError) or not isinstance(error, _REFUSALS):
                self.complete = False
        else:
            outcome = _outcome(traced, values, unknowns)
            self.found = self.found.joined(outcome) if self.found else outcome
            self.successes += 1
        finally:
            unknowns.path.open = False
        self.complete = self.complete and unknowns.path.complete

    def _trace(
        self, shapes: Sequence[Dims], unknowns: Unknowns
    ) -> tuple[Traced, list[np.ndarray | None]]:
        arguments: list[object] = []
        with Trace() as trace:
            for i, (x, dims) in enumerate(zip(self.inputs, shapes, strict=True)):
                exact = tuple(map(unknowns.size, dims))
                symbol = trace.placeholder(TensorType(x.dtype, exact))
                arguments.append(unknowns.value(x, dims) if i in self.static else symbol)
            traced = Traced.of(trace, self.call(arguments, unknowns))
            values = [partial_value(y) if holds_sizes(y) else None for y in traced.graph.outputs]
        return traced, values

    def explore(self, choices: Iterator[tuple[Dims, ...]], proving: bool) -> None:
        """Follows every path for each choice of shapes, until more runs would tell no more."""
        for shapes in choices:
            path: Path | None = Path()
            while path:
                if self._has_enough(proving):
                    self.complete = False
                    return
                self.run(shapes, Unknowns(path))
                path = path.following()

    def _has_enough(self, proving: bool) -> bool:
        if self.successes >= _PROOF_LIMIT or len(self.errors) >= _RUN_LIMIT:
            return True
        if self.found is None:
            return False
        if not proving:
            return True
        # A second run shows whether the number of results varies.
        hopeless = not self.complete or all(t.dims is None for t in self.found.types)
        return hopeless and self.successes > 1

    def try_examples(self, choices: Iterator[tuple[Dims, ...]]) -> None:
        known = [n for x in self.inputs for n in x.dims or () if type(n) is int]
        for shapes in itertools.islice(choices, len(SMALL_NUMBERS)):
            for example in dict.fromkeys([*_EXAMPLES, *known]):
                self.run(shapes, Unknowns(Path(), example))
                if self.found:
                    return


def _outcome(traced: Traced, values: Sequence[np.ndarray | None], unknowns: Unknowns) -> Inferred:
    if traced.captures:
        raise TypeError("an op must take every tensor and variable that it uses as an argument")
    graph, outside = traced.graph, unknowns.in_callers_terms
    return Inferred(
        traced,
        [TensorType(y.dtype, y.dims and tuple(map(outside, y.dims))) for y in graph.outputs],
        [None if v is None else _mapped(outside, v) for v in values],
        dependencies(graph),
        graph.effectful,
    )


def _mapped(function: Callable[[int], int], array: np.ndarray) -> np.ndarray:
    return np.array(list(map(function, array.ravel().tolist())), object).reshape(array.shape)


def infer(
    call: Call,
    inputs: Sequence[Tensor],
    static: frozenset[int],
    declared: Callable[[], Dims | None],
) -> Inferred:
    """What is sure of the results of `call`, whose `static` inputs decide shapes.

    `declared` gives the shape of the results by the op's own rule, or None.
    """
    options = [_possible_shapes(x, i in static) for i, x in enumerate(inputs)]
    free = sum(len(shapes) > 1 for shapes in options)
    proving = not free or (free == 1 and declared() is None)
    choices = functools.partial(_combinations, options)
    search = _Search(call, inputs, static)
    if free > 1:
        search.explore(itertools.islice(_equal_ranks(options), 8), proving)
    search.explore(choices(), proving)
    if search.found is None and not search.complete:
        search.try_examples(choices())
    if (found := search.found) is None:
        errors = search.errors
        raise next((e for e in errors if isinstance(e, OpError)), errors[-1])
    if not (proving and search.complete):
        return found.with_dims(declared())
    pairs = zip(found.values, found.traced.graph.outputs, strict=True)
    values = [None if value is None else as_partial_value(value, y) for value, y in pairs]
    return dataclasses.replace(found, values=values)
