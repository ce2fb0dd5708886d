"""Python's operators on tensors and variables.

Where it can be, each is an op itself and not a method that calls one, so it runs no bytecode.
"""

import functools
from collections.abc import Callable
from typing import Any

from tapeflow._src._native import Dispatcher
from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import convert_to_tensor, default_dtype, is_wrapper, to_tensor
from tapeflow._src.dispatch.dispatcher import Role
from tapeflow._src.dispatch.op import op, shortcut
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


def _is_foreign(value: TensorLike) -> bool:
    """Whether an operand is of a class that no op can read."""
    if isinstance(value, list | tuple):  # A ragged one must not be repeated by its `__rmul__`.
        return False
    try:
        default_dtype(value)
    except (TypeError, ValueError):
        return True
    return False


class _Binary:
    """An operator, where its op has no program for the operands: at a miss, and in a trace.

    An operand that is no tensor and cannot become one gets its turn, through its method
    `reflected`. If it declines, the op's error stands, since that says more than Python's.
    """

    def __init__(self, function: Operator, reflected: str | None, if_none: bool | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.reflected, self.if_none = function, reflected, if_none
        self.name = function.__name__  # That of its operation in a tf.Graph.

    def __call__(self, x: TensorLike, y: TensorLike | None, *args: Any, **kwargs: Any) -> Any:
        if y is None and self.if_none is not None:
            return self.if_none
        try:
            other = to_tensor(y, hint=default_dtype(x)) if is_wrapper(y) else y
            return self.function(x, other, *args, **kwargs)
        except (TypeError, ValueError):
            method = getattr(type(y), self.reflected, None) if self.reflected else None
            if method is None or y is None or not _is_foreign(y):
                raise
            if (answer := method(y, x)) is NotImplemented:
                raise
            return answer


def _operator(function: Operator, reflected: str | None, if_none: bool | None = None) -> Operator:
    general = _Binary(function, reflected, if_none)
    if isinstance(function, Dispatcher):
        return shortcut(general, function)
    method = Dispatcher(general, bytes([Role.STATIC]), {})  # Which binds, as a function does.
    method.bypass = True
    return functools.update_wrapper(method, function)


def _equality(
    name: str, primitive: Elementwise, method: str, if_unlike: bool
) -> Callable[..., Any]:
    """Unlike the op, the operator has an answer for None and for shapes that do not broadcast."""

    def compute(x: Tensor, y: Tensor) -> Tensor:
        try:
            return primitive(x, y)
        except ShapeError:
            return constant(if_unlike, dtypes.bool)

    return _operator(binary(name, compute, ""), method, if_none=if_unlike)


def _round(x: Tensor, ndigits: int | None = None) -> Tensor:
    if not ndigits:
        return arithmetic.round(x)
    return arithmetic.round(x * 10**ndigits) / 10**ndigits


def _both_ways(function: Operator, reflected: str) -> tuple[Operator, Operator]:
    """An operator and its reflected form."""

    def swapped(y: TensorLike, x: TensorLike) -> Tensor:
        return function(x, y)

    swapped.__name__ = function.__name__
    return _operator(function, reflected), _operator(op("y", "x")(swapped), None)


class Operators:
    """The operators of Tensor and Variable."""

    __slots__ = ()
    __add__, __radd__ = _both_ways(arithmetic.add, "__radd__")
    __sub__, __rsub__ = _both_ways(arithmetic.subtract, "__rsub__")
    __mul__, __rmul__ = _both_ways(arithmetic.multiply, "__rmul__")
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide, "__rtruediv__")
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic.floordiv, "__rfloordiv__")
    __mod__, __rmod__ = _both_ways(arithmetic.floormod, "__rmod__")
    __pow__, __rpow__ = _both_ways(arithmetic.pow, "__rpow__")
    __matmul__, __rmatmul__ = _both_ways(matmul, "__rmatmul__")
    __and__, __rand__ = _both_ways(binary("and", bitwise_and, "Returns x & y."), "__rand__")
    __or__, __ror__ = _both_ways(binary("or", bitwise_or, "Returns x | y."), "__ror__")
    __xor__, __rxor__ = _both_ways(binary("xor", bitwise_xor, "Returns x ^ y."), "__rxor__")
    __neg__: Operator = arithmetic.negative
    __abs__: Operator = arithmetic.abs
    __round__: Operator = _round
    __invert__: Operator = unary("invert", invert, "Returns ~x.")
    __lt__: Operator = _operator(arithmetic.less, "__gt__")
    __le__: Operator = _operator(arithmetic.less_equal, "__ge__")
    __gt__: Operator = _operator(arithmetic.greater, "__lt__")
    __ge__: Operator = _operator(arithmetic.greater_equal, "__le__")
    __eq__ = _equality("equal", equal, "__eq__", False)  # Which also takes away the hash.
    __ne__ = _equality("not_equal", not_equal, "__ne__", True)
    __getitem__: Operator = getitem

    def __tf_tensor__(self: Any, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        return convert_to_tensor(self, dtype)
