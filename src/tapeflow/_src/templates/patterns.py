"""Turning guards and a result into a native Template. See native/dispatch/templates.cpp.

A template has two programs. One computes on integers: it tests the guards, and evaluates sizes.
The other builds the result from those sizes, and shares each part of it that has none.
"""

import array
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from tapeflow._src._native import Executable, Template
from tapeflow._src.ir.polynomials import Monomial
from tapeflow._src.ir.substitution import HoldsSizes, Substitution
from tapeflow._src.ir.symbolic_sizes import LARGEST, Operation, SymbolicSize
from tapeflow._src.ir.types import ListType, TensorType
from tapeflow._src.templates.guards import Guard, GuardedScope, Relation
from tapeflow._src.util.cache import remember

SCOPE = "scope"  # The key under which a generic executable keeps the scope of its sizes.
_RESIZED_LIMIT = 64
_INT64_MAX = (1 << 63) - 1


class Later:
    """The result of a call, which is made once any sizes among its arguments have values."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments


class OnDemand(NamedTuple):
    """A part of a result that may never be used, such as the program for an arm of a branch.

    If it differs with the sizes, an instance gets the list `[[template], sizes]` in its place.
    """

    part: object


def packed(*numbers: int) -> bytes:
    """Integers in a form that native code reads quickly, and that a template makes in one step."""
    return array.array("q", numbers).tobytes()


class _Opcode(enum.IntEnum):
    """Each instruction has three operands, and fills the next register."""

    CONSTANT = 0
    MULTIPLY_ADD = 1
    FLOOR_DIV = 2
    MOD = 3
    MIN = 4
    MAX = 5
    WITHIN = 6  # A guard: a register, and its least and greatest values.
    NONZERO = 7  # A guard.


class _Step(enum.IntEnum):
    """Each makes the next object. An operand below 0 is the complement of a constant's index."""

    NUMBER = 0  # From a register.
    TUPLE = 1
    CALL = 2  # The function, and then its arguments.
    PACKED = 3  # The bytes of some registers.
    TYPE = 4  # A dtype, and then a register for each size.


_OPCODES = {operation: _Opcode[operation.name] for operation in Operation}
_RANGES = {
    Relation.ZERO: (0, 0),
    Relation.NEGATIVE: (-_INT64_MAX, -1),
    Relation.NOT_NEGATIVE: (0, _INT64_MAX),
}


class _Arithmetic:
    """The integer program. Its first registers hold the variables."""

    def __init__(self, scope: GuardedScope) -> None:
        self.scope = scope
        self.registers: dict[tuple[int, int, int, int], int] = {}
        self._sizes: dict[SymbolicSize, int] = {}

    def _emit(self, opcode: _Opcode, a: int, b: int = 0, c: int = 0) -> int:
        following = len(self.scope.variables) + len(self.registers)
        return self.registers.setdefault((opcode, a, b, c), following)

    def size(self, size: int) -> int:
        if not isinstance(size, SymbolicSize):
            if abs(size) > _INT64_MAX:  # Arithmetic with it would overflow, which fails too.
                return self._emit(_Opcode.NONZERO, self.size(0))
            return self._emit(_Opcode.CONSTANT, size)
        if size.scope is not self.scope:
            raise RuntimeError("a template holds a size of another compilation")
        if size not in self._sizes:
            total = self.size(0)
            for monomial, factor in reversed(size.terms):
                operands = self._product(monomial), self.size(factor), total
                total = self._emit(_Opcode.MULTIPLY_ADD, *operands)
            self._sizes[size] = total
        return self._sizes[size]

    def _product(self, monomial: Monomial) -> int:
        if len(monomial) > 1:
            operands = self._product(monomial[:-1]), self._product(monomial[-1:]), self.size(0)
            return self._emit(_Opcode.MULTIPLY_ADD, *operands)
        if not monomial:
            return self.size(1)
        if atom := self.scope.atoms.get(monomial[0]):
            return self._emit(_OPCODES[atom.operation], *map(self.size, (atom.left, atom.right)))
        return monomial[0]

    def guards(self) -> None:
        for variable, ends in enumerate(self.scope.ranges):
            if ends != (2, LARGEST):
                self._emit(_Opcode.WITHIN, variable, *ends)
        for guard in self.scope.guards:
            self._guard(guard)

    def _guard(self, guard: Guard) -> None:
        if guard.relation is Relation.NONZERO:
            self._emit(_Opcode.NONZERO, self.size(guard.size))
        else:
            self._emit(_Opcode.WITHIN, self.size(guard.size), *_RANGES[guard.relation])


class _Resizing:
    """A Python function that a program calls. It gets its sizes only if it is called."""

    def __init__(self, function: HoldsSizes) -> None:
        self.function = function
        self.resized: dict[tuple[int, ...], HoldsSizes] = {}

    def __call__(self, sizes: tuple[int, ...], *arguments: object) -> object:
        function: Any = self.resized.get(sizes)
        if function is None:
            function = Substitution(sizes)(self.function)
            remember(self.resized, sizes, function, _RESIZED_LIMIT)
        return function(*arguments)


class _Made:
    """An object that differs with the sizes."""

    def __init__(self, step: int) -> None:
        self.step = step


class _Construction:
    """The program that builds the result."""

    def __init__(self, arithmetic: _Arithmetic) -> None:
        self.arithmetic, self.sizes = arithmetic, tuple(arithmetic.scope.variables)
        self.steps: dict[tuple[int, ...], int] = {}
        self.constants: list[object] = []
        self._places: dict[int, int] = {}  # Of the constants, by id.
        self._folded: dict[int, tuple[object, object]] = {}  # By id, and kept alive for that.
        self._parts: dict[int, object] = {}  # What each part on demand became, by its id.

    def operand(self, folded: object) -> int:
        if isinstance(folded, _Made):
            return folded.step
        if id(folded) not in self._places:
            self._places[id(folded)] = len(self.constants)
            self.constants.append(folded)
        return ~self._places[id(folded)]

    def _emit(self, step: _Step, *operands: int) -> _Made:
        return _Made(self.steps.setdefault((step, *operands), len(self.steps)))

    def _call(self, function: Callable[..., object], *folded: object) -> object:
        if _Made not in map(type, folded):
            return function(*folded)
        return self._emit(_Step.CALL, *map(self.operand, (function, *folded)))

    @staticmethod
    def _traced_elsewhere(executable: Executable) -> Executable:
        """One that still has unknown sizes serves as it is, unless it has symbolic ones too."""
        if any(t.symbolic for t in executable.graph.input_types):
            raise NotImplementedError("a variable has an unknown size")
        return executable

    def _on_demand(self, part: object) -> object:
        if id(part) not in self._parts:
            inner = _Construction(_Arithmetic(self.arithmetic.scope))
            folded = inner.fold(part)
            self._parts[id(part)] = folded if not inner.steps else [inner.template(folded, None)]
        if not isinstance(found := self._parts[id(part)], list):
            return found
        pair = self._emit(_Step.TUPLE, *map(self.operand, (found, self.fold(self.sizes))))
        return self._call(list, pair)

    def template(self, folded: object, notes: object) -> Template:
        last = self.operand(folded)
        code = [number for instruction in self.arithmetic.registers for number in instruction]
        return Template(code, list(self.steps), tuple(self.constants), last, notes)

    def fold(self, value: object) -> object:
        """The value if it is the same at all sizes, and otherwise the step that makes it."""
        if type(value) in (int, str, bool):
            return value
        if id(value) not in self._folded:
            self._folded[id(value)] = value, self._fold(value)
        return self._folded[id(value)][1]

    def _fold(self, value: object) -> object:
        match value:
            case SymbolicSize():
                return self._emit(_Step.NUMBER, self.arithmetic.size(value))
            case OnDemand():
                return self._on_demand(value.part)
            case tuple() | list():
                items = tuple(map(self.fold, value))
                if _Made in map(type, items):
                    return self._emit(_Step.TUPLE, *map(self.operand, items))
                return value if all(map(operator.is_, items, value)) else items
            case Later() if value.function is packed and SymbolicSize in map(type, value.arguments):
                return self._emit(
                    _Step.PACKED, *map(self.arithmetic.size, cast("Sequence[int]", value.arguments))
                )
            case Later():
                return self._call(value.function, *map(self.fold, value.arguments))
            case ListType():
                return self._call(
                    ListType, *map(self.fold, (value.item, value.contents, value.room))
                )
            case TensorType() if value.symbolic and value.concrete:
                registers = map(self.arithmetic.size, value.dims)
                return self._emit(_Step.TYPE, self.operand(value.dtype), *registers)
            case TensorType() if value.symbolic:
                return self._call(TensorType, value.dtype, self.fold(value.dims))
            case Executable() if not all(t.concrete for t in value.graph.input_types):
                return self._traced_elsewhere(value)
            case Executable():
                if value.graph.dynamic:
                    raise NotImplementedError("a size depends on data, or Python is called back")
                value.derived[SCOPE] = self.arithmetic.scope
                return self._call(Executable, value, self.fold(self.sizes))
            case HoldsSizes():
                return self._call(functools.partial, _Resizing(value), self.fold(self.sizes))
        return value


def make_template(scope: GuardedScope, result: object, notes: object) -> Template:
    """The template that gives `result` for all sizes that pass the guards of `scope`.

    In the result, tuples and lists become plain tuples, and each executable an instance of itself.
    """
    arithmetic = _Arithmetic(scope)
    arithmetic.guards()
    construction = _Construction(arithmetic)
    return construction.template(construction.fold(result), notes)
