"""Sizes that have no value yet. Code that asks about one is run again for each answer.

The code is deterministic, so a list of answers names one path through it, and whatever holds on
every path holds for all sizes. A path that no sizes would take does no harm: it can only make the
paths agree on less.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tapeflow._src.ir import polynomials
from tapeflow._src.ir.polynomials import Polynomial
from tapeflow._src.ir.symbolic_sizes import LARGEST, Bounds, Scope, SymbolicSize, bounds
from tapeflow._src.util.errors import ShapeError

_Option = TypeVar("_Option")
ANY_SIZE = 0, LARGEST
# The numbers that can be a rank or an axis, with those first that most ops accept.
SMALL_NUMBERS = (2, 1, 3, 0, *range(4, 65))


def _split(terms: Polynomial) -> tuple[Polynomial, int, int]:
    """Writes terms as factor * core + offset. The core is one for all that compare alike."""
    varying = tuple(term for term in terms if term[0])
    offset = terms[-1][1] if len(varying) < len(terms) else 0
    factor = math.gcd(*(c for _, c in varying)) * (1 if varying[0][1] > 0 else -1)
    return polynomials.collect((m, c // factor) for m, c in varying), factor, offset


class Path(Scope):
    """The unknown sizes of one run, which gives the `answers` and then the first of any options."""

    def __init__(self, answers: Sequence[int] = ()) -> None:
        super().__init__([])
        self.answers = list(answers)
        self.counts: list[int] = []  # How many options each question had.
        self.complete = True  # False once a question had more options than can be tried.
        self._facts: dict[Polynomial, Bounds] = {}  # The bounds that answers gave to cores.
        self._natural: set[int] = set()  # The ids of sizes that are not negative.
        self._zeros: dict[SymbolicSize, bool] = {}

    def variable(self, ends: Bounds = ANY_SIZE) -> int:
        """A new unknown. Its number follows those of the atoms, whose ranges are never read."""
        number = len(self.ranges) + len(self.atoms)
        self.ranges += [ends] * (number + 1 - len(self.ranges))
        variable = self.unknown(number)
        if ends[0] >= 0:
            self._natural.add(id(variable))
        return variable

    def choose(self, options: Sequence[_Option]) -> _Option:
        """One of the options. Other paths get the others."""
        position = len(self.counts)
        self.counts.append(len(options))
        if position == len(self.answers):
            self.answers.append(0)
        return options[self.answers[position]]

    def following(self) -> "Path | None":
        """The next path, depth first, once this one has run."""
        for position in reversed(range(len(self.counts))):
            if self.answers[position] + 1 < self.counts[position]:
                return Path([*self.answers[:position], self.answers[position] + 1])
        return None

    def bounds(self, terms: Polynomial) -> Bounds:
        low, high = super().bounds(terms)
        if self._facts:
            core, factor, offset = _split(terms)
            if fact := self._facts.get(core):
                least, most = sorted(end * factor + offset for end in fact)
                return max(low, least), min(high, most)
        return low, high

    def require(self, size: SymbolicSize, low: int, high: int) -> None:
        """Goes on only with the sizes that are within these bounds."""
        least, most = bounds(size)
        if low <= least and most <= high:
            return
        core, factor, offset = _split(size.terms)
        low, high = max(low, least) - offset, min(high, most) - offset
        if factor < 0:
            low, high, factor = -high, -low, -factor
        ends = -(-low // factor), high // factor
        if ends[0] > ends[1]:
            raise ShapeError("the sizes cannot fit each other")
        (monomial, _), *rest = core
        if not rest and len(monomial) == 1 and monomial[0] not in self.atoms:
            self.narrow(monomial[0], *ends)
        else:
            self._facts[core] = ends

    def is_zero(self, size: SymbolicSize) -> bool:
        low, high = bounds(size)
        if low == high:
            return True
        if size not in self._zeros:
            self._zeros[size] = self.choose((False, True))
        if self._zeros[size]:
            self.require(size, 0, 0)
        else:
            self.require(size, low or 1, high or -1)
        return self._zeros[size]

    def is_negative(self, size: SymbolicSize) -> bool:
        low, high = bounds(size)
        # The wider side comes first, since that is where most sizes are.
        negative = self.choose((True, False) if -low > 2 * high + 1 else (False, True))
        self.require(size, *((low, -1) if negative else (0, high)))
        return negative

    def pin(self, size: SymbolicSize) -> int:
        low, high = bounds(size)
        if high - low < len(SMALL_NUMBERS):
            value = self.choose(sorted(range(low, high + 1), key=lambda n: abs(n - 2)))
        else:
            self.complete = False
            value = self.choose(list(dict.fromkeys(_some_values(low, high))))
        self.require(size, value, value)
        return value

    def needs_value(self, size: SymbolicSize) -> bool:
        if id(size) in self._natural:
            return False
        if (most := bounds(size)[1]) < 0:
            return True
        self.require(size, 0, most)
        self._natural.add(id(size))
        return False

    def show(self, size: SymbolicSize, specification: str) -> str:
        return "None"


def _some_values(low: int, high: int) -> Iterator[int]:
    return (min(max(n, low), high) for n in SMALL_NUMBERS[:4])


def path_of(*sizes: object) -> Path | None:
    """The path, if any, that one of the sizes belongs to."""
    for size in sizes:
        if type(size) is SymbolicSize and type(size.scope) is Path:
            return size.scope
    return None
