"""Python's operators on tensors and variables.

Where it can be, each is an op itself and not a method that calls one, so it runs no bytecode.
"""

from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.slicing import getitem
from tapeflow._src.ops.linalg.matmul import matmul
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.ops.math.factories import binary, unary
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    equal,
    invert,
    not_equal,
)
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.util.errors import ShapeError

Operator = Callable[..., Tensor]


def _equality(name: str, primitive: Elementwise, if_unlike: bool) -> Callable[..., Any]:
    """Unlike the op, the operator has an answer for None and for shapes that do not broadcast."""

    def compute(x: Tensor, y: Tensor) -> Tensor:
        try:
            return primitive(x, y)
        except ShapeError:
            return constant(if_unlike, dtypes.bool)

    compare = binary(name, compute, "")
    return lambda x, y: if_unlike if y is None else compare(x, y)


def _round(x: Tensor, ndigits: int | None = None) -> Tensor:
    if not ndigits:
        return arithmetic.round(x)
    return arithmetic.round(x * 10**ndigits) / 10**ndigits


def _both_ways(function: Operator) -> tuple[Operator, Operator]:
    """An operator and its reflected form."""

    def swapped(y: TensorLike, x: TensorLike) -> Tensor:
        return function(x, y)

    swapped.__name__ = function.__name__
    return function, op("y", "x")(swapped)


class Operators:
    """The operators of Tensor and Variable."""

    __slots__ = ()
    __add__, __radd__ = _both_ways(arithmetic.add)
    __sub__, __rsub__ = _both_ways(arithmetic.subtract)
    __mul__, __rmul__ = _both_ways(arithmetic.multiply)
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic.floordiv)
    __mod__, __rmod__ = _both_ways(arithmetic.floormod)
    __pow__, __rpow__ = _both_ways(arithmetic.pow)
    __matmul__, __rmatmul__ = _both_ways(matmul)
    __and__, __rand__ = _both_ways(binary("and", bitwise_and, "Returns x & y."))
    __or__, __ror__ = _both_ways(binary("or", bitwise_or, "Returns x | y."))
    __xor__, __rxor__ = _both_ways(binary("xor", bitwise_xor, "Returns x ^ y."))
    __neg__: Operator = arithmetic.negative
    __abs__: Operator = arithmetic.abs
    __round__: Operator = _round
    __invert__: Operator = unary("invert", invert, "Returns ~x.")
    __lt__: Operator = arithmetic.less
    __le__: Operator = arithmetic.less_equal
    __gt__: Operator = arithmetic.greater
    __ge__: Operator = arithmetic.greater_equal
    __eq__ = _equality("equal", equal, False)  # Which also takes away the hash.
    __ne__ = _equality("not_equal", not_equal, True)
    __getitem__: Operator = getitem
