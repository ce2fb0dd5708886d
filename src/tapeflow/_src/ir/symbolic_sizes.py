"""Sizes as expressions in the sizes of a call's inputs.

A SymbolicSize stands wherever an int would, so ops, rules and the compiler are written once, for
ints. Arithmetic on it is exact, and gives an int wherever the variables cancel. A comparison that
cannot be proved goes to its Scope, which may answer from an example and note the answer as a guard.
Whatever needs the number itself, such as `range(n)` or a message, pins it: that code stays right,
but serves one value only.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tapeflow._src.ir import polynomials
from tapeflow._src.ir.polynomials import Polynomial

if TYPE_CHECKING:  # Code that is annotated for ints takes symbolic sizes too.
    _Integer = int
else:  # A real int would show its value to C code, which would then not pin it.
    _Integer = object

LARGEST = 1 << 60  # No tensor has an axis this long.
Bounds = tuple[int, int]  # Both ends are included.


class Operation(enum.Enum):
    """What a polynomial cannot say. The divisor of the first two is positive."""

    FLOOR_DIV = "//"
    MOD = "%"
    MIN = "min"
    MAX = "max"


class Atom(NamedTuple):
    """An unknown of polynomials that is no variable."""

    operation: Operation
    left: int
    right: int


class Scope:
    """The variables of some sizes, and what is known of them.

    The unknowns of a polynomial are numbered: first the variables, and then the `atoms`.
    """

    # Whether == holds only between equal expressions. The compiler sets this, since it uses equal
    # sizes for shortcuts that it can do without, and a program must serve sizes that merely happen
    # to be equal too. Sizes that have to be equal go through `equal`.
    structural = False

    def __init__(self, ranges: Sequence[Bounds]) -> None:
        self.ranges = list(ranges)
        self.atoms: dict[int, Atom] = {}
        self.inside: dict[int, set[int]] = {}  # The variables in each atom.
        self.open = True
        self._sizes: dict[Polynomial, SymbolicSize] = {}
        self._numbers: dict[Atom, int] = {}
        self._bounds: dict[Polynomial, Bounds] = {}
        self.variables = [self.unknown(i) for i in range(len(ranges))]

    def is_zero(self, size: SymbolicSize) -> bool:
        """Answers where the bounds of `size` do not."""
        raise NotImplementedError

    def is_negative(self, size: SymbolicSize) -> bool:
        """Answers where the bounds of `size` do not."""
        raise NotImplementedError

    def pin(self, size: SymbolicSize) -> int:
        """The value of a size."""
        raise NotImplementedError

    def needs_value(self, size: SymbolicSize) -> bool:
        """Whether a tensor's type is to pin this size. Then no code has to ask for 0 and 1."""
        return size < 2

    def show(self, size: SymbolicSize, specification: str) -> str:
        """Text may end up in a message, which is then for one value."""
        return format(self.pin(size), specification)

    def size(self, terms: Polynomial) -> Any:
        """The one object for a polynomial. It is typed so that it can stand among ints."""
        if not terms or not terms[0][0]:
            return terms[0][1] if terms else 0
        if (known := self._sizes.get(terms)) is None:
            known = self._sizes[terms] = SymbolicSize(self, terms)
        return known

    def close(self) -> None:
        """Ends the work. Its sizes can still be evaluated and spelled, which needs no memo."""
        self.open = False
        for memo in (self._sizes, self._numbers, self._bounds):
            memo.clear()

    def unknown(self, number: int) -> int:
        return self.size((((number,), 1),))

    def atom(self, operation: Operation, left: int, right: int) -> int:
        atom = Atom(operation, left, right)
        if atom not in self._numbers:
            number = self._numbers[atom] = len(self.ranges) + len(self.atoms)
            self.atoms[number] = atom
            self.inside[number] = variables_in(left) | variables_in(right)
        return self.unknown(self._numbers[atom])

    def narrow(self, variable: int, low: int, high: int) -> None:
        """Adds to what is known of the variable with this number."""
        before = self.ranges[variable]
        self.ranges[variable] = max(low, before[0]), min(high, before[1])
        if self.ranges[variable] != before:
            self._bounds.clear()

    def bounds(self, terms: Polynomial) -> Bounds:
        """Counts each unknown from its least value, which makes n * m - m rise with n and m."""
        if (known := self._bounds.get(terms)) is None:
            ends = {i: self._bounds_of_unknown(i) for monomial, _ in terms for i in monomial}
            known = self._bounds[terms] = _if_rising(terms, ends) or _from_least(terms, ends)
        return known

    def _bounds_of_unknown(self, number: int) -> Bounds:
        if number not in self.atoms:
            return self.ranges[number]
        operation, left, right = self.atoms[number]
        a, b = bounds(left), bounds(right)
        if operation is Operation.FLOOR_DIV:
            corners = [n // max(d, 1) for n in a for d in b]
            return min(corners), max(corners)
        if operation is Operation.MOD:
            return 0, b[1] - 1
        pick = min if operation is Operation.MIN else max
        return pick(a[0], b[0]), pick(a[1], b[1])


def _if_rising(terms: Polynomial, ends: Mapping[int, Bounds]) -> Bounds | None:
    """The values at both ends, if the polynomial plainly rises with each unknown."""
    low = high = 0
    for monomial, factor in terms:
        least = most = factor
        for i in monomial:
            if factor < 0 or ends[i][0] < 0:
                return None
            least, most = least * ends[i][0], most * ends[i][1]
        low, high = low + least, high + most
    return low, high


def _from_least(terms: Polynomial, ends: Mapping[int, Bounds]) -> Bounds:
    low = high = 0
    for monomial, factor in polynomials.shift(terms, {i: a for i, (a, _) in ends.items()}):
        reach = factor * math.prod([ends[i][1] - ends[i][0] for i in monomial])
        low += min(reach, 0) if monomial else reach
        high += max(reach, 0) if monomial else reach
    return low, high


def _pinned(function: Callable[[Any, Any], Any], a: object, b: object) -> Any:
    """An operation with a float or an array, which needs the value of the size."""
    if not all(isinstance(x, SymbolicSize | int | float | complex | np.number) for x in (a, b)):
        return NotImplemented
    return function(*(int(x) if isinstance(x, SymbolicSize) else x for x in (a, b)))


def _operator(
    exact: Callable[[Any, Any], Any] | None, plain: Callable[[Any, Any], Any], swap: bool = False
) -> Callable[[SymbolicSize, object], Any]:
    """A method that is `exact` beside an integer, and otherwise pins."""

    def method(self: SymbolicSize, other: object) -> Any:
        if exact and type(other) in _PLAIN:
            return exact(other, self) if swap else exact(self, other)
        if isinstance(other, np.integer):
            other = int(other)
        a, b = (other, self) if swap else (self, other)
        if exact is None or not isinstance(other, int | SymbolicSize):
            return _pinned(plain, a, b)
        return exact(a, b)

    return method


def terms_of(size: int) -> Polynomial:
    return size.terms if isinstance(size, SymbolicSize) else polynomials.constant(size)


def _scope(a: int, b: int) -> Scope:
    size, other = (a, b) if isinstance(a, SymbolicSize) else (b, a)
    assert isinstance(size, SymbolicSize)
    if not size.scope.open or (type(other) is SymbolicSize and other.scope is not size.scope):
        raise RuntimeError("a symbolic size was used outside the compilation that made it")
    return size.scope


def _add(a: int, b: int) -> int:
    if type(b) is int:
        return _scope(a, b).size(polynomials.plus_constant(terms_of(a), b))
    return _scope(a, b).size(polynomials.collect(terms_of(a) + terms_of(b)))


def _subtract(a: int, b: int) -> int:
    if type(b) is int:
        return _add(a, -b)
    return _scope(a, b).size(polynomials.collect(terms_of(a) + polynomials.scale(terms_of(b), -1)))


def _multiply(a: int, b: int) -> int:
    if isinstance(b, int):
        return a if b == 1 else _scope(a, b).size(polynomials.scale(terms_of(a), b))
    return _scope(a, b).size(polynomials.multiply(terms_of(a), terms_of(b)))


def _power(a: int, b: int) -> Any:
    return math.prod([a] * b) if isinstance(b, int) and b >= 0 else int(a) ** int(b)


def _divided(a: int, b: int) -> tuple[int, int]:
    """Splits `a` into a multiple of `b`, whose quotient comes first, and a rest."""
    scope = _scope(a, b)
    whole, rest = map(scope.size, polynomials.divide(terms_of(a), terms_of(b)))
    return (whole, rest) if isinstance(b, int) or is_below(rest, b) else (0, a)


def _bounds_of_difference(a: int, b: int) -> Bounds:
    """Those of a - b. Most sizes are compared with a number, which needs no new polynomial."""
    if type(a) is SymbolicSize and type(b) is SymbolicSize:
        return bounds(a - b)
    (low, high), (least, most) = bounds(a), bounds(b)
    return low - most, high - least


def is_below(a: int, b: int) -> bool:
    """Whether 0 <= a < b is proved."""
    return same(a, 0) or (bounds(a)[0] >= 0 and _bounds_of_difference(a, b)[1] < 0)


def _negated_divisor(b: int) -> int:
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    return -b


def _floor_divide(a: int, b: int) -> int:
    if b <= 0:
        return -a // _negated_divisor(b)
    whole, rest = _divided(a, b)
    if is_below(rest, b):
        return whole
    if isinstance(b, int):
        if isinstance(rest, int):
            return whole + rest // b
        factors = [c for monomial, c in rest.terms if monomial]
        if max(factors) < 0:  # Rounding up. With positive terms, its bounds are those of a size.
            return whole - (b - 1 - rest) // b
        if (common := math.gcd(b, *factors)) > 1:
            reduced = rest.scope.size(polynomials.collect((m, c // common) for m, c in rest.terms))
            return whole + reduced // (b // common)
    return whole + _scope(rest, b).atom(Operation.FLOOR_DIV, rest, b)


def _modulo(a: int, b: int) -> int:
    if b <= 0:
        return -(-a % _negated_divisor(b))
    _, rest = _divided(a, b)
    if isinstance(rest, int) and isinstance(b, int):
        return rest % b
    if isinstance(rest, int) and -b <= rest < b:  # A shift along an axis is mostly shorter.
        return rest + b if rest < 0 else rest
    return rest if is_below(rest, b) else _scope(rest, b).atom(Operation.MOD, rest, b)


def _less(a: int, b: int) -> bool:
    scope, (low, high) = _scope(a, b), _bounds_of_difference(a, b)
    return scope.is_negative(cast(SymbolicSize, a - b)) if low < 0 <= high else high < 0


def equal(a: int, b: int) -> bool:
    """Whether two sizes are equal, even in a scope where == takes the same expression."""
    difference = a - b
    if not isinstance(difference, SymbolicSize):
        return bool(difference == 0)
    low, high = bounds(difference)
    return low <= 0 <= high and difference.scope.is_zero(difference)


class SymbolicSize(_Integer):
    """A polynomial that is no constant. Equal polynomials of one scope are one object."""

    __slots__ = ("_hash", "scope", "terms")
    scope: Scope
    terms: Polynomial
    _hash: int

    def __new__(cls, scope: Scope, terms: Polynomial) -> SymbolicSize:
        self = super().__new__(cls)
        self.scope, self.terms, self._hash = scope, terms, hash((id(scope), terms))
        return self

    __add__ = __radd__ = _operator(_add, operator.add)
    __mul__ = __rmul__ = _operator(_multiply, operator.mul)
    __sub__ = _operator(_subtract, operator.sub)
    __rsub__ = _operator(_subtract, operator.sub, swap=True)
    __floordiv__ = _operator(_floor_divide, operator.floordiv)
    __rfloordiv__ = _operator(_floor_divide, operator.floordiv, swap=True)
    __mod__ = _operator(_modulo, operator.mod)
    __rmod__ = _operator(_modulo, operator.mod, swap=True)
    __divmod__ = _operator(lambda a, b: (a // b, a % b), divmod)
    __rdivmod__ = _operator(lambda a, b: (a // b, a % b), divmod, swap=True)
    __pow__ = _operator(_power, operator.pow)  # type: ignore[assignment]
    __rpow__ = _operator(None, operator.pow, swap=True)  # type: ignore[assignment]
    __truediv__ = _operator(None, operator.truediv)
    __rtruediv__ = _operator(None, operator.truediv, swap=True)
    __lt__ = _operator(_less, operator.lt)
    __gt__ = _operator(_less, operator.lt, swap=True)
    __le__ = _operator(lambda a, b: not _less(b, a), operator.le)
    __ge__ = _operator(lambda a, b: not _less(a, b), operator.ge)
    _equals = _operator(equal, operator.eq)

    def __eq__(self, other: object) -> bool:
        # Caches compare the keys of different compilations, whose sizes have nothing in common.
        unrelated = isinstance(other, SymbolicSize) and other.scope is not self.scope
        if self is other or unrelated or self.scope.structural or not self.scope.open:
            return self is other
        return self._equals(other)

    def __hash__(self) -> int:
        return self._hash

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __index__(self) -> int:
        return _scope(self, 0).pin(self)

    __int__ = __index__

    def __float__(self) -> float:
        return float(self.__index__())

    def __repr__(self) -> str:
        return format(self, "")

    def __format__(self, specification: str) -> str:
        return self.scope.show(self, specification) if self.scope.open else spell(self)

    def needs_value(self) -> bool:
        """What TensorType asks of each of its sizes."""
        return self.scope.needs_value(self)


_PLAIN = int, SymbolicSize


def bounds(size: int) -> Bounds:
    """The least and the greatest value that a size may have, as far as can be proved."""
    return size.scope.bounds(size.terms) if isinstance(size, SymbolicSize) else (size, size)


def same(a: object, b: object) -> bool:
    """Whether two sizes, or tuples of them, are one expression. This never needs a guard."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (SymbolicSize not in (type(a), type(b)) and a == b)


def quotient(a: int, b: int) -> int | None:
    """a / b, if that is proved to be whole. This never needs a guard."""
    if isinstance(a, SymbolicSize) or isinstance(b, SymbolicSize):
        whole, rest = polynomials.divide(terms_of(a), terms_of(b))
        return None if rest else _scope(a, b).size(whole)
    return None if a % b else a // b


def _extreme(operation: Operation, a: int, b: int) -> int:
    if type(a) is int and type(b) is int:
        return min(a, b) if operation is Operation.MIN else max(a, b)
    low, high = _bounds_of_difference(a, b)
    if low < 0 < high:
        return _scope(a, b).atom(operation, a, b)
    return a if (high <= 0) == (operation is Operation.MIN) else b


def smaller(a: int, b: int) -> int:
    """Like `min`, as an expression. The builtin compares, and so may need a guard."""
    return _extreme(Operation.MIN, a, b)


def larger(a: int, b: int) -> int:
    """Like `max`, as an expression."""
    return _extreme(Operation.MAX, a, b)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def variables_in(size: int) -> set[int]:
    """The numbers of the variables that a size depends on."""
    if not isinstance(size, SymbolicSize):
        return set()
    inside = size.scope.inside
    return {v for monomial, _ in size.terms for i in monomial for v in inside.get(i, (i,))}


_FUNCTIONS: dict[Operation, Callable[[int, int], int]] = {
    Operation.FLOOR_DIV: operator.floordiv,
    Operation.MOD: operator.mod,
    Operation.MIN: smaller,
    Operation.MAX: larger,
}


class Evaluation:
    """Gives the variables of one scope values, which are ints or the sizes of another scope."""

    def __init__(self, values: Sequence[int] | Mapping[int, int]) -> None:
        self._values = values
        self._unknowns: dict[int, int] = {}
        self._sizes: dict[SymbolicSize, int] = {}

    def __call__(self, size: int) -> int:
        if not isinstance(size, SymbolicSize):
            return size
        if (found := self._sizes.get(size)) is None:
            terms = (
                c * math.prod([self._unknown(size.scope, i) for i in m]) for m, c in size.terms
            )
            found = self._sizes[size] = sum(terms)
        return found

    def _unknown(self, scope: Scope, number: int) -> int:
        if number not in scope.atoms:
            return self._values[number]
        if number not in self._unknowns:
            operation, left, right = scope.atoms[number]
            self._unknowns[number] = _FUNCTIONS[operation](self(left), self(right))
        return self._unknowns[number]


def spell(size: int, name: Callable[[int], str] = "s{}".format) -> str:
    """A size as a formula, in which `name` names each variable by its number. This never pins."""
    if not isinstance(size, SymbolicSize):
        return str(size)
    atoms = size.scope.atoms

    def unknown(number: int) -> str:
        if number not in atoms:
            return name(number)
        operation, *operands = atoms[number]
        left, right = (spell(x, name) for x in operands)
        if operation in (Operation.MIN, Operation.MAX):
            return f"{operation.value}({left}, {right})"
        left, right = (f"({text})" if " " in text else text for text in (left, right))
        return f"({left} {operation.value} {right})"

    terms = [
        " * ".join([*([] if m and c == 1 else [str(c)]), *map(unknown, m)]) for m, c in size.terms
    ]
    return " + ".join(terms).replace("+ -1 * ", "- ").replace("+ -", "- ")
