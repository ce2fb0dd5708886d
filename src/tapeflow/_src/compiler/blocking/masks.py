"""Finding the columns that a mask empties for some rows, such as the future in causal attention.

A mask that is made from indices or constants has a known value on a rectangle of the matrix. From
there, zeros spread through products. So do scores that were pushed far below the others, once `exp`
meets them. Whether they are far enough is only known at run time, which bounds.py checks.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.compiler.blocking.marks import VIEWS, Label, Part
from tapeflow._src.compiler.blocking.stages import Stage
from tapeflow._src.control_flow.signature import cannot_fail
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, Rules
from tapeflow._src.ir.interpreter import run_reference
from tapeflow._src.ir.symbolic_sizes import Bounds
from tapeflow._src.ir.types import TensorType
from tapeflow._src.primitives import arithmetic
from tapeflow._src.primitives.arithmetic import div, mul, mul_no_nan, sub
from tapeflow._src.primitives.constants import constant, iota, size_constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import Elementwise, add, cast, select
from tapeflow._src.primitives.ranges import corners, fits_dtype
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.transcendental import exp

Span = tuple[int, int]  # A start and a stop.
_FAR_BELOW = -1000  # A fill that is meant to vanish in a softmax.


class Between(NamedTuple):
    """The least and the greatest of some integers."""

    least: int
    most: int


class Loosely(enum.Enum):
    LOW = enum.auto()  # Probably far below zero.
    UNKNOWN = enum.auto()


Known = np.generic | Between | Loosely  # What holds for all the elements in a rectangle.
LOW, UNKNOWN = Loosely.LOW, Loosely.UNKNOWN
_MONOTONIC: dict[Rules, Callable[[int, int], int]] = {
    add: operator.add,
    sub: operator.sub,
    mul: operator.mul,
}
_COMPARISONS: dict[Rules, Callable[[int, int], bool]] = {
    arithmetic.less: operator.lt,
    arithmetic.less_equal: operator.le,
}


def _is(known: Known, value: float) -> bool:
    return isinstance(known, np.generic) and bool(known == value)


def _is_low(known: Known) -> bool:
    return known is LOW or (isinstance(known, np.generic) and float(known.item()) <= _FAR_BELOW)


def _is_positive(known: Known) -> bool:
    return isinstance(known, np.generic) and float(known.item()) > 0


def _range(known: Known) -> Bounds | None:
    if isinstance(known, np.integer):
        return int(known), int(known)
    return known if isinstance(known, Between) else None


def _of_integers(node: Node, ranges: Sequence[Bounds]) -> Known:
    primitive, result = node.primitive, node.output
    if compare := _COMPARISONS.get(primitive):
        (a, b), (c, d) = ranges
        return np.True_ if compare(b, c) else UNKNOWN if compare(a, d) else np.False_
    if primitive in _MONOTONIC:
        ends = corners(_MONOTONIC[primitive], *ranges)
    elif primitive is cast and result.dtype.is_integer:
        ends = ranges[0]
    else:
        return UNKNOWN
    return Between(*ends) if fits_dtype(ends, result) else UNKNOWN


def _folded(node: Node, operands: Sequence[Known]) -> Known:
    arrays, result = [np.asarray(x) for x in operands], TensorType(node.output.dtype, ())
    if not cannot_fail(node):
        return UNKNOWN
    return run_reference(node.primitive, arrays, node.params, [result])[0].ravel()[0]


def _absorbed(node: Node, operands: Sequence[Known]) -> Known:
    """What one operand decides, whatever the other holds."""
    primitive, first, last = node.primitive, operands[0], operands[-1]
    zero = np.zeros((), node.output.dtype.numpy).flat[0]
    if primitive in (mul, mul_no_nan, arithmetic.bitwise_and) and (_is(first, 0) or _is(last, 0)):
        return zero
    if (primitive is div and _is(first, 0)) or (primitive is exp and _is_low(first)):
        return zero
    if primitive is arithmetic.bitwise_or and node.output.dtype is dtypes.bool:
        return np.True_ if _is(first, 1) or _is(last, 1) else UNKNOWN
    if not node.output.dtype.is_floating:
        return UNKNOWN
    for x, other in ((first, last), (last, first))[: 2 if primitive in (add, mul) else 1]:
        scaled = primitive in (mul, div) and _is_positive(other)
        if _is_low(x) and (primitive in (add, sub, cast, arithmetic.minimum) or scaled):
            return LOW
    return UNKNOWN


def _selected(condition: Known, a: Known, b: Known) -> Known:
    if isinstance(condition, np.generic):
        return a if condition else b
    if isinstance(a, np.generic) and isinstance(b, np.generic) and a == b:
        return a
    return LOW if _is_low(a) and _is_low(b) else UNKNOWN


@dataclasses.dataclass
class Rectangle:
    """What is known of a stage's values on some rows and columns."""

    stage: Stage
    spans: dict[Label, Span]
    known: dict[Part, Known] = dataclasses.field(default_factory=dict)
    # The arguments of `exp` that were taken to give 0, and the maxima that were taken to be higher.
    vanishing: list[Part] = dataclasses.field(default_factory=list)
    maxima: list[Part] = dataclasses.field(default_factory=list)

    def is_empty(self, parts: Sequence[Part]) -> bool:
        """Whether it adds nothing to any exit. Takes what `mask_parts` gives."""
        exits = set(self.stage.exits)
        for part in parts:
            self.known[part] = self._value(part)
            if part in exits and not self._adds_nothing(part):
                return False
        return True

    def _adds_nothing(self, result: Part) -> bool:
        node, operands = result.value.node, self.stage.computed[result]
        assert node
        found = [self.known[x] for x in operands if self.stage.cutting.chain.is_pairwise(x)]
        if node.primitive is reduce_max and _is_low(found[0]):
            self.maxima.append(result)
            return True
        return node.primitive in (reduce_sum, contract) and any(_is(x, 0) for x in found)

    def _value(self, part: Part) -> Known:
        node = part.value.node
        if node is None:
            return UNKNOWN
        if node.primitive is constant:
            return self._of_constant(part, node.params.value.array)
        if node.primitive is iota:
            return self._of_iota(part)
        if node.primitive is size_constant and part.value.dtype.is_integer:
            return Between(node.params.size, node.params.size)
        parts = self.stage.cutting.operands(part)
        if not parts or not all(x in self.known for x in parts):
            return UNKNOWN
        if node.primitive in VIEWS:
            return self.known[parts[0]]
        return (
            self._of_elementwise(node, parts)
            if isinstance(node.primitive, Elementwise)
            else UNKNOWN
        )

    def _of_elementwise(self, node: Node, parts: Sequence[Part]) -> Known:
        operands = [self.known[x] for x in parts]
        if node.primitive is select:
            return _selected(*operands)
        if all(isinstance(x, np.generic) for x in operands):
            return _folded(node, operands)
        if len(ranges := [r for x in operands if (r := _range(x))]) == len(operands):
            return _of_integers(node, ranges)
        if node.primitive is exp and operands[0] is LOW:
            self.vanishing.append(parts[0])
        return _absorbed(node, operands)

    def _factors(self, part: Part) -> list[tuple[int, Span]]:
        """The size of each factor of the shape, and how much of it the rectangle has."""
        factors = part.factors(self.stage.cutting.chain.counts)
        return [
            (n, (0, n) if label is None else self.spans.get(label, (0, n))) for label, n in factors
        ]

    def _of_constant(self, part: Part, array: np.ndarray) -> Known:
        if part.value.dtype.kind not in "biuf" or not array.size:
            return UNKNOWN
        factors = self._factors(part)
        box = tuple(slice(*span) for _, span in factors)
        region = np.asarray(array.reshape([n for n, _ in factors])[box])
        least, most = region.min(), region.max()
        if least == most:
            return region.flat[0]
        return Between(int(least), int(most)) if part.value.dtype.is_integer else UNKNOWN

    def _of_iota(self, part: Part) -> Known:
        least = most = 0
        for size, (start, stop) in self._factors(part):
            least, most = least * size + start, most * size + stop - 1
        fits = part.value.dtype.is_integer and fits_dtype((least, most), part.value)
        return Between(least, most) if fits else UNKNOWN


def mask_parts(stage: Stage) -> list[Part]:
    """The parts of a stage, and the integers and flags outside it that its masks are made of."""

    def operands(part: Part) -> list[Part]:
        node = part.value.node
        exact = part.value.dtype.kind in "biu" and node and isinstance(node.primitive, Elementwise)
        wanted = part in stage.computed or exact or (node and node.primitive in VIEWS)
        return (stage.cutting.operands(part) or []) if wanted else []

    return stage.cutting.parts_under(stage.exits, operands)
