"""Finding the static shapes of an op whose inputs are only partly known.

Ops have no shape functions of their own. The op is traced with UNKNOWN sizes, and the graph is
thrown away. If it needs real numbers, or the rank is unknown, it is traced for several guesses,
and only what they all agree on is kept.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tapeflow.core import sizes
from tapeflow.core.errors import OpError, UnknownSizeError
from tapeflow.core.frame import Frame
from tapeflow.core.replay import static_value
from tapeflow.core.sizes import UNKNOWN
from tapeflow.core.tensor import Tensor, TensorType
from tapeflow.dispatch.tracing import Traced
from tapeflow.primitives.constants import constant

_RANKS = range(6)
_SIZES = (24, 60, 1, 2, 3, 0)


@dataclasses.dataclass(frozen=True)
class Guess:
    """What stands in for everything unknown during one probe."""

    size: Any
    ranks: tuple[int, ...]  # One for each input of unknown rank.
    counting: bool = False  # Guess 0, 1, 2... for a static vector, as a permutation would need.

    def value(self, tensor: Tensor) -> Any:
        """A stand-in for the value of a static argument."""
        if not tensor.dims:
            return self.size
        if len(tensor.dims) == 1 and self.counting:
            return list(range(tensor.dims[0]))
        return functools.reduce(lambda inner, n: [inner] * n, tensor.dims[::-1], self.size)


def _attempt(
    function: Callable[..., Any], inputs: Sequence[Tensor], static: frozenset[int], guess: Guess
) -> Traced:
    ranks, arguments = iter(guess.ranks), []
    fixed = {i: static_value(inputs[i]) for i in static}
    with Frame() as frame:
        frame.probe = guess
        for i, x in enumerate(inputs):
            dims = (UNKNOWN,) * next(ranks) if x.dims is None else x.dims
            # The length of a static vector is a rank, so it is guessed like one.
            size = max(guess.ranks, default=2) if i in static else guess.size
            dims = tuple(size if n is UNKNOWN else n for n in dims)
            symbol = frame.placeholder(TensorType(x.dtype, dims))
            arguments.append(symbol if fixed.get(i) is None else constant(fixed[i]))
        return Traced.of(frame, function(*arguments))


def _rounds(inputs: Sequence[Tensor], free_ranks: int) -> Iterator[list[Guess]]:
    """Sets of guesses, from the most exact to the most desperate."""
    same = [(rank,) * free_ranks for rank in _RANKS] if free_ranks else [()]
    mixed = list(itertools.islice(itertools.product(_RANKS, repeat=free_ranks), 216))
    seen = [n for x in inputs for n in x.dims or () if n is not UNKNOWN]
    numbers = list(dict.fromkeys([*_SIZES, *seen]))
    yield [Guess(UNKNOWN, ranks) for ranks in same]
    yield [Guess(size, ranks) for size in numbers for ranks in same]
    yield [Guess(size, ranks, True) for size in (UNKNOWN, 2, 3) for ranks in mixed]


def _agreed_types(found: list[tuple[Guess, Traced]], free_ranks: int) -> list[TensorType]:
    guesses = [guess for guess, _ in found]
    # One guess that happened to work proves nothing of the others.
    rank_is_sure = not free_ranks or len({guess.ranks for guess in guesses}) > 1
    tried = {guess.size for guess in guesses}
    sizes_are_sure = (tried == {UNKNOWN} or len(tried) > 1) and not guesses[0].counting
    types = []
    for options in zip(*(traced.graph.output_types for _, traced in found), strict=True):
        dims = functools.reduce(sizes.common_dims, [t.dims for t in options])
        if dims is not None and not sizes_are_sure:
            dims = (UNKNOWN,) * len(dims)
        types.append(TensorType(options[0].dtype, dims if rank_is_sure else None))
    return types


def probe(
    function: Callable[..., Any], inputs: Sequence[Tensor], static: frozenset[int]
) -> tuple[list[Traced], list[TensorType]]:
    """The traces of `function` that succeeded, and the types that its outputs are sure to have."""
    free_ranks = sum(x.dims is None for x in inputs)
    free_ranks += any(not inputs[i].type.concrete for i in static)
    errors: list[Exception] = []
    for guesses in _rounds(inputs, free_ranks):
        found = []
        for guess in guesses:
            try:
                found.append((guess, _attempt(function, inputs, static, guess)))
            except (OpError, ValueError, TypeError, IndexError, ArithmeticError) as error:
                errors.append(error)
        if len({traced.structure for _, traced in found}) > 1:
            raise ValueError("the number of results depends on a size that is not known yet")
        if found:
            return [traced for _, traced in found], _agreed_types(found, free_ranks)
    raise next((error for error in errors if not isinstance(error, UnknownSizeError)), errors[0])
