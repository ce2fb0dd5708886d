"""Checking at run time that the scores which were skipped would have vanished.

They have not if the other scores are as low, as in a row that is masked whole, or if a mask that is
added is small beside them. The check is interval arithmetic on scalars. Rounding is monotonic, so
the bounds hold for the computed values, and a NaN among them fails every comparison.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tapeflow._src.compiler.blocking.marks import VIEWS, Part
from tapeflow._src.compiler.blocking.masks import Rectangle
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    div,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
    neg,
    sub,
)
from tapeflow._src.primitives.constants import constant, size_constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.reductions import reduce_max, reduce_min
from tapeflow._src.primitives.transcendental import tanh

Interval = tuple[Tensor, Tensor]
_INCREASING = (add, maximum, minimum, cast, tanh)


class Bounds:
    """Scalar bounds on the values of a stage in a rectangle."""

    def __init__(self, rectangle: Rectangle) -> None:
        self.rectangle, self.stage = rectangle, rectangle.stage
        cutting = self.stage.cutting
        below = [self.stage.computed[result][0] for result in rectangle.maxima]
        self.parts = cutting.parts_under([*rectangle.vanishing, *below], self._operands)

    def _is_derived(self, part: Part) -> bool:
        """The bounds of the others are a constant, or come from a value that exists whole."""
        known = isinstance(self.rectangle.known[part], np.generic)
        return not known and part in self.stage.computed and part not in self.stage.exits

    def _operands(self, part: Part) -> Sequence[Part]:
        if not self._is_derived(part):
            return []
        operands, node = self.stage.computed[part], part.value.node
        if not node or node.primitive is not select:
            return operands
        condition = self.rectangle.known[operands[0]]
        return (
            [operands[1 if condition else 2]] if isinstance(condition, np.generic) else operands[1:]
        )

    @property
    def exist(self) -> bool:
        return all(self._has_rule(part) for part in self.parts if self._is_derived(part))

    def _has_rule(self, part: Part) -> bool:
        node = part.value.node
        assert node
        if node.primitive is cast and not node.inputs[0].dtype.is_floating:
            return False
        ruled = node.primitive in (*_INCREASING, *VIEWS, select, sub, neg, mul, div, contract)
        return ruled and part.value.dtype.is_floating

    def checks(self, whole: Mapping[Symbol, Tensor]) -> list[Tensor]:
        """Takes the inputs of the stage, and the results that it gave without the rectangle."""
        found: dict[Part, Interval] = {}
        for part in self.parts:
            known, node = self.rectangle.known[part], part.value.node
            if isinstance(known, np.generic):
                found[part] = (constant(known, part.value.dtype),) * 2
            elif node and self._is_derived(part):
                found[part] = _derived(node, [found[x] for x in self._operands(part)])
            else:
                found[part] = _extremes(whole[part.value])
        flags = [less(found[x][1], _underflow(x.value)) for x in self.rectangle.vanishing]
        for result in self.rectangle.maxima:
            highest = found[self.stage.computed[result][0]][1]
            flags.append(less_equal(highest, _extremes(whole[result.value])[0]))
        return flags


def all_hold(flags: Sequence[Tensor]) -> Tensor:
    """As the index of a branch."""
    return cast(functools.reduce(bitwise_and, flags), dtypes.int32)


def _underflow(x: Symbol) -> float:
    """Below this, `exp` gives 0."""
    return math.log(float(x.dtype.info.smallest_subnormal)) - 1


def _extremes(x: Tensor) -> Interval:
    axes = range(len(x.dims))
    return reduce_min(x, axes), reduce_max(x, axes)


def _hull(values: Sequence[Tensor]) -> Interval:
    return functools.reduce(minimum, values), functools.reduce(maximum, values)


def _of_sums(node: Node, operands: Sequence[Interval]) -> Interval:
    """Twice the largest sum of products, which leaves room for any rounding."""
    sizes = zip(node.params.left, node.inputs[0].dims, strict=True)
    terms = math.prod(n for label, n in sizes if label not in node.params.out)
    a, b = (maximum(absolute(low), absolute(high)) for low, high in operands)
    most = mul(mul(a, b), size_constant(2 * terms, a.dtype))
    return neg(most), most


def _derived(node: Node, operands: Sequence[Interval]) -> Interval:
    primitive = node.primitive
    apply: Callable[..., Tensor] = functools.partial(primitive.bind, params=node.params)
    if primitive in VIEWS or primitive is select:
        return _hull([end for interval in operands for end in interval])
    if primitive is contract:
        return _of_sums(node, operands)
    if primitive in _INCREASING:
        return apply(*(low for low, _ in operands)), apply(*(high for _, high in operands))
    if primitive is neg:
        return neg(operands[0][1]), neg(operands[0][0])
    (a, b), (c, d) = operands
    if primitive is sub:
        return sub(a, d), sub(b, c)
    if primitive is div:  # A divisor that may be 0 leaves no bound.
        c = select(less(0, mul(c, d)), c, math.nan)
    return _hull([apply(x, y) for x in (a, b) for y in (c, d)])
