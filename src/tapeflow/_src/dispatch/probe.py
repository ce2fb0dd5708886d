"""Finding the static shapes of an op whose inputs are only partly known.

Ops have no shape functions of their own. The op is traced for several guesses at what is unknown,
the graphs are thrown away, and only what they all agree on is kept. The best guess is UNKNOWN
itself, which arithmetic passes on, but some ops need real numbers.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir import sizes
from tapeflow._src.ir.interpreter import (
    as_partial_value,
    holds_sizes,
    is_partial,
    partial_value,
    static_value,
)
from tapeflow._src.ir.sizes import UNKNOWN, Size
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import constant
from tapeflow._src.util.errors import OpError, UnknownSizeError

_RANKS, _HIGH_RANKS = range(6), range(6, 13)
# Sizes with many divisors, the sizes that are special, and one past any likely slice or window.
_SIZES = (24, 60, 1, 2, 3, 0, 720720)


@dataclasses.dataclass
class Guess:
    """What stands in for everything unknown during one probe."""

    size: Size
    number: Size  # For the value of a static argument.
    ranks: tuple[int, ...]  # One for each input of unknown rank.
    step: int = 0  # Added after each use, since two unknowns need not be equal.
    counting: bool = False  # Guess 0, 1, 2... for a static vector, as a permutation would need.
    _uses: int = 0

    @property
    def is_last_resort(self) -> bool:
        """Whether it comes from a round too thin to say anything about sizes."""
        return self.counting or any(rank in _HIGH_RANKS for rank in self.ranks)

    def _next(self, start: Size) -> Size:
        self._uses += 1
        return start + self.step * (self._uses - 1)

    def dim(self) -> Size:
        return self._next(self.size)

    def value(self, tensor: Tensor) -> Any:
        """A stand-in for the value of a static argument, with the parts that are known."""
        known = partial_value(tensor)
        items = np.full(tensor.dims, UNKNOWN) if known is None else known.copy()
        flat = items.reshape(-1)  # A view. NumPy's `flat` stops at 32 axes.
        for i, item in enumerate(flat):
            if item is UNKNOWN:
                flat[i] = i if self.counting and tensor.dims else self._next(self.number)
        return items.tolist()


@dataclasses.dataclass
class _Outcome:
    guess: Guess
    traced: Traced
    values: list[
        np.ndarray | None
    ]  # The static value of each output that could be a shape, or None.


@dataclasses.dataclass
class Probed:
    """The traces that succeeded, and what they agree on: the outputs' types and partial values."""

    traces: list[Traced]
    types: list[TensorType]
    values: list[np.ndarray | None]


def _attempt(
    function: Callable[..., Any], inputs: Sequence[Tensor], static: frozenset[int], guess: Guess
) -> _Outcome:
    ranks, arguments = iter(guess.ranks), []
    fixed = {i: partial_value(inputs[i]) for i in static}
    with Trace() as trace:
        trace.probe = guess
        for i, x in enumerate(inputs):
            dims = (UNKNOWN,) * next(ranks) if x.dims is None else x.dims
            # The length of a static vector is a rank, so it is guessed like one.
            fill = functools.partial(max, guess.ranks, default=2) if i in static else guess.dim
            symbol = trace.placeholder(
                TensorType(x.dtype, tuple(fill() if n is UNKNOWN else n for n in dims))
            )
            known = trace.known[symbol] = fixed.get(i)
            arguments.append(symbol if known is None or is_partial(known, x) else constant(known))
        traced = Traced.of(trace, function(*arguments))
        outputs = traced.graph.outputs
        return _Outcome(
            guess, traced, [static_value(y) if holds_sizes(y) else None for y in outputs]
        )


def _rounds(inputs: Sequence[Tensor], free_ranks: int, free_values: bool) -> Iterator[list[Guess]]:
    """Sets of guesses, from the most exact to the most desperate."""
    likely = [(rank,) * free_ranks for rank in _RANKS] if free_ranks else [()]
    # Unequal ranks too, such as those of a table and of the vectors beside it.
    splits = itertools.product(range(1, min(free_ranks, 4)), [(3, 1), (1, 3), (4, 1)])
    likely += [(a,) * i + (b,) * (free_ranks - i) for i, (a, b) in splits]
    seen = [n for x in inputs for n in x.dims or () if n is not UNKNOWN]
    numbers = list(dict.fromkeys([*_SIZES, *seen]))
    # UNKNOWN quietly differs from 1 and equals itself, so numbers check what it gives.
    checks = [(1, 1, 0), (24, 2, 12)]
    varied = [(n, n, 0) for n in numbers] + checks[1:]
    if free_values:
        varied += [(n, k, step) for n, k in ((60, 1), (24, 0), (2, 24)) for step in (0, 1)]
    for choices in ([(UNKNOWN, UNKNOWN, 0), *checks], varied):
        yield [Guess(size, k, ranks, step) for size, k, step in choices for ranks in likely]
    mixed = list(itertools.islice(itertools.product(_RANKS, repeat=free_ranks), 216))
    yield [Guess(size, size, ranks, counting=True) for size in (UNKNOWN, 2, 3) for ranks in mixed]
    high = [(rank,) * free_ranks for rank in _HIGH_RANKS if free_ranks]
    yield [Guess(size, size, ranks) for size in (1, 2, 3) for ranks in high]


def _agreed_types(found: list[_Outcome], free_ranks: int) -> list[TensorType]:
    guesses = [outcome.guess for outcome in found]
    # One guess that happened to work proves nothing of the others, unless they were all tried.
    ranks, tried = {guess.ranks for guess in guesses}, {guess.size for guess in guesses}
    highest = {(_RANKS[-1],), (_HIGH_RANKS[-1],)}
    rank_is_sure = len(ranks) > 1 or (free_ranks <= 1 and ranks.isdisjoint(highest))
    sizes_are_sure = (UNKNOWN in tried or len(tried) > 1) and not guesses[0].is_last_resort
    types = []
    for options in zip(*(outcome.traced.graph.output_types for outcome in found), strict=True):
        dims = functools.reduce(sizes.common_dims, [t.dims for t in options])
        if dims is not None and not sizes_are_sure:
            dims = (UNKNOWN,) * len(dims)
        types.append(TensorType(options[0].dtype, dims if rank_is_sure else None))
    return types


def _agreed_value(options: Sequence[np.ndarray | None], like: Tensor) -> np.ndarray | None:
    first = options[0]
    if (
        first is None
        or len(options) < 2
        or any(x is None or x.shape != first.shape for x in options)
    ):
        return None
    agree = np.all([x == first for x in options], axis=0)
    return as_partial_value(np.where(agree, first.astype(object), np.array(UNKNOWN)), like)


def _needs_more_numbers(guesses: list[Guess], found: list[_Outcome]) -> bool:
    """Whether UNKNOWN failed at a rank where the few numbers that check it worked."""
    exact = {x.guess.ranks for x in found if x.guess.size is UNKNOWN}
    is_first_round = guesses[0].size is UNKNOWN and not guesses[0].is_last_resort
    return is_first_round and exact != {x.guess.ranks for x in found}


def probe(function: Callable[..., Any], inputs: Sequence[Tensor], static: frozenset[int]) -> Probed:
    """What can be known of the results of `function`, whose `static` inputs decide shapes."""
    free_ranks = sum(x.dims is None for x in inputs)
    free_ranks += any(not inputs[i].type.concrete for i in static)
    free_values = any(static_value(inputs[i]) is None for i in static)
    errors: list[Exception] = []
    for guesses in _rounds(inputs, free_ranks, free_values):
        found = []
        for guess in guesses:
            try:
                found.append(_attempt(function, inputs, static, guess))
            except (OpError, ValueError, TypeError, IndexError, ArithmeticError) as error:
                errors.append(error)
        if not found or _needs_more_numbers(guesses, found):
            continue
        if len({outcome.traced.structure for outcome in found}) > 1:
            raise ValueError("the number of results depends on a size that is not known yet")
        options = zip(*(outcome.values for outcome in found), strict=True)
        values = list(map(_agreed_value, options, found[0].traced.graph.outputs))
        values = [None] * len(values) if free_values else values
        return Probed([x.traced for x in found], _agreed_types(found, free_ranks), values)
    raise next((error for error in errors if not isinstance(error, UnknownSizeError)), errors[0])
