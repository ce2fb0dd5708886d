"""Running code on symbolic sizes that have an example, and noting what it asked about them.

The code is deterministic and sees the example only through the answers. So all sizes that give the
same answers, which are the guards, would have led to the same result.
"""

import collections
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src.ir.polynomials import Polynomial
from tapeflow._src.ir.symbolic_sizes import (
    LARGEST,
    Evaluation,
    Operation,
    Scope,
    SymbolicSize,
    equal,
    terms_of,
    variables_in,
)


class Relation(enum.Enum):
    """How a guarded size compares with 0."""

    ZERO = "=="
    NONZERO = "!="
    NEGATIVE = "<"
    NOT_NEGATIVE = ">="

    def holds(self, value: int) -> bool:
        return {"==": value == 0, "!=": value != 0, "<": value < 0, ">=": value >= 0}[self.value]


class Guard(NamedTuple):
    size: SymbolicSize
    relation: Relation


class Bucket(NamedTuple):
    least: int
    typical: int
    most: int


# All that a GuardedScope knows but its example, as plain data: see `findings`.
Findings = tuple[
    list[tuple[int, int]],
    list[tuple[str, Polynomial, Polynomial]],
    list[tuple[Polynomial, str]],
    list[tuple[Polynomial, tuple[int, ...]]],
    list[Polynomial],
    list[tuple[int, list[int]]],
    int,
]


class GuardedScope(Scope):
    """Variables with example values, all above 1: sizes of 0 and 1 are never symbolic.

    The guards are the `ranges` of the variables, and `guards`.
    """

    # Whether a shortcut is worth a guard of its own, and so a second template. It is in a short
    # program, and is not in a long one, whose templates would multiply.
    takes_chances = False
    # What cost models take every size for, where one plan has to serve all buckets.
    assumed_size: int | None = None

    def __init__(self, examples: Sequence[int], names: Sequence[str] = ()) -> None:
        super().__init__([(2, LARGEST)] * len(examples))
        self.names = names  # Of the first variables, for users.
        self.examples, self.example = examples, Evaluation(examples)
        self.guards: dict[Guard, None] = {}
        self.buckets: dict[SymbolicSize, Bucket] = {}  # The memo of buckets.py.
        # Each variable in terms of the others, as far as the sizes found equal allow.
        self.solved = list(self.variables)
        self._unchanged = dict(enumerate(self.variables))
        self.eliminated = 0  # How often that has changed.
        # For each variable, those in whose solutions it stands.
        self._users: dict[int, set[int]] = collections.defaultdict(set)

    def name(self, variable: int) -> str:
        return self.names[variable] if variable < len(self.names) else f"size {variable}"

    def is_zero(self, size: SymbolicSize) -> bool:
        zero = self.example(size) == 0
        guard = Guard(size, Relation.ZERO if zero else Relation.NONZERO)
        if guard not in self.guards:
            self.guards[guard] = None
            if zero:
                self._solve(Evaluation(self.solved)(size))
        return zero

    def is_negative(self, size: SymbolicSize) -> bool:
        negative = self.example(size) < 0
        positive = -size - 1 if negative else size
        assert isinstance(positive, SymbolicSize)
        if not self._narrows(positive):
            self.guards[Guard(size, Relation.NEGATIVE if negative else Relation.NOT_NEGATIVE)] = (
                None
            )
        return negative

    def pin(self, size: SymbolicSize) -> int:
        """Fixes a difference such as n - m alone if it can, and otherwise each of its variables."""
        value = self.example(size)
        linear = all(len(monomial) < 2 for monomial, _ in size.terms)
        solves = linear and len(variables_in(size)) > 1 and equal(size, value)
        if solves and not isinstance(Evaluation(self.solved)(size), SymbolicSize):
            return value
        for variable in sorted(variables_in(size)):
            self.narrow(variable, self.examples[variable], self.examples[variable])
        return value

    def narrow(self, variable: int, low: int, high: int) -> None:
        before = self.ranges[variable]
        super().narrow(variable, low, high)
        low, high = self.ranges[variable]
        if low == high and before != (low, high):
            self._solve(self.solved[variable] - low)

    def findings(self) -> Findings:
        """All of its state that work can change, which the disk cache keeps beside a program."""
        return (
            list(self.ranges),
            [(a.operation.name, terms_of(a.left), terms_of(a.right)) for a in self.atoms.values()],
            [(guard.size.terms, guard.relation.name) for guard in self.guards],
            [(size.terms, tuple(bucket)) for size, bucket in self.buckets.items()],
            list(map(terms_of, self.solved)),
            sorted((variable, sorted(users)) for variable, users in self._users.items()),
            self.eliminated,
        )

    def adopt(self, findings: Findings) -> bool:
        """Takes on what a scope in this state went on to find, if the example passes its guards."""
        trial = GuardedScope(self.examples)
        trial._restore(findings)
        ranges = zip(self.examples, trial.ranges, strict=True)
        try:
            fits = all(low <= size <= high for size, (low, high) in ranges) and all(
                guard.relation.holds(trial.example(guard.size)) for guard in trial.guards
            )
        except ZeroDivisionError:
            return False
        if fits:
            self._restore(findings)
        return fits

    def _restore(self, findings: Findings) -> None:
        self.ranges, atoms, guards, buckets, solved, users, self.eliminated = findings
        self._bounds.clear()
        for operation, left, right in atoms:
            self.atom(Operation[operation], self.size(left), self.size(right))
        self.guards = {Guard(self.size(terms), Relation[name]): None for terms, name in guards}
        self.buckets = {self.size(terms): Bucket(*ends) for terms, ends in buckets}
        self.solved = list(map(self.size, solved))
        self._users = collections.defaultdict(set, {i: set(others) for i, others in users})

    def _narrows(self, positive: SymbolicSize) -> bool:
        """Notes that a size is not negative as a range, if it is linear in one variable."""
        (monomial, factor), *rest = positive.terms
        if len(monomial) != 1 or monomial[0] in self.atoms or any(m for m, _ in rest):
            return False
        offset = sum(c for _, c in rest)
        if factor > 0:
            self.narrow(monomial[0], -(offset // factor), LARGEST)
        else:
            self.narrow(monomial[0], 0, offset // -factor)
        return True

    def _solve(self, zero: int) -> None:
        """Eliminates a variable, if a size that is zero tells what it is."""
        if not isinstance(zero, SymbolicSize):
            return
        if found := self._solution(zero):
            self._eliminate(*found)
        elif (
            len(zero.terms) == 2
            and not zero.terms[1][0]
            and self.atoms.keys().isdisjoint(zero.terms[0][0])
        ):
            self.pin(zero)  # Few products give one number, and those that do have little in common.

    def _eliminate(self, variable: int, value: int) -> None:
        affected = {variable, *self._users.pop(variable, ())}
        evaluate = Evaluation(collections.ChainMap({variable: value}, self._unchanged))
        for i in affected:
            self.solved[i] = evaluate(self.solved[i])
        for i in variables_in(value):
            self._users[i] |= affected
        self.eliminated += 1

    def _solution(self, zero: SymbolicSize) -> tuple[int, int] | None:
        occurrences = [v for m, _ in zero.terms for i in m for v in self.inside.get(i, (i,))]
        common = math.gcd(*(c for _, c in zero.terms))
        for monomial, factor in reversed(zero.terms):
            alone = len(monomial) == 1 and occurrences.count(monomial[0]) == 1
            if alone and abs(factor) == common:
                return monomial[0], self.variables[monomial[0]] - zero // factor
        # A variable that leaves no remainder is a multiple, which shows in the sizes made of it.
        (monomial, _), *rest = zero.terms
        atom = self.atoms.get(monomial[0]) if len(monomial) == 1 and not rest else None
        if atom and atom.operation is Operation.MOD and not isinstance(atom.right, SymbolicSize):
            numbers = [i for i in occurrences if self.variables[i] is atom.left]
            return (numbers[0], atom.left // atom.right * atom.right) if numbers else None
        return None
