"""Python's operators on tensors and variables.

Where it can be, each is an op itself and not a method that calls one, so it runs no bytecode.
"""

from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import convert_to_tensor, default_dtype, is_wrapper, to_tensor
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
# The elementwise ops that serve operators, and have no name of their own.
bitwise_and_op = binary("and", bitwise_and, "Returns x & y.")
bitwise_or_op = binary("or", bitwise_or, "Returns x | y.")
bitwise_xor_op = binary("xor", bitwise_xor, "Returns x ^ y.")
invert_op = unary("invert", invert, "Returns ~x.")


def _is_foreign(value: TensorLike) -> bool:
    """Whether an operand is of a class that no op can read."""
    if isinstance(value, list | tuple):  # A ragged one must not be repeated by its `__rmul__`.
        return False
    try:
        default_dtype(value)
    except (TypeError, ValueError):
        return True
    return False


def _second_try(
    function: Operator, reflected: str | None, x: TensorLike, y: TensorLike, error: Exception
) -> Any:
    """Serves an operator whose op has refused the operands with `error`.

    A wrapper is asked for the dtype of `x`. An operand that cannot become a tensor gets its turn,
    through its method `reflected`. If it declines, the op's own error stands.
    """
    if _is_foreign(y):
        method = getattr(type(y), reflected, None) if reflected else None
        if method is not None and (answer := method(y, x)) is not NotImplemented:
            return answer
    elif is_wrapper(y):
        return function(x, to_tensor(y, hint=default_dtype(x)))
    raise error


class _Binary:
    """An operator, where its op has no program for the operands: at a miss, and in a trace."""

    def __init__(self, function: Operator, reflected: str | None, if_none: bool | None) -> None:
        self.function, self.reflected, self.if_none = function, reflected, if_none
        self.name = self.__name__ = function.__name__  # That of its operation in a tf.Graph.
        self.__doc__ = function.__doc__

    def __call__(self, x: TensorLike, y: TensorLike, *args: object, **kwargs: object) -> Any:
        if self.if_none is not None and y is None:
            return self.if_none
        try:
            return self.function(x, y, *args, **kwargs)
        except (TypeError, ValueError) as error:
            return _second_try(self.function, self.reflected, x, y, error)


def _operator(function: Operator, reflected: str | None, if_none: bool | None = None) -> Operator:
    operator = shortcut(_Binary(function, reflected, if_none), function)
    operator.__dict__["__wrapped__"] = function  # For its signature.
    return operator


def _pow(x: TensorLike, y: TensorLike, name: str | None = None) -> Tensor:
    """Returns x ** y. It is no op, since `tf.pow` chooses one by the exponent."""
    try:
        return arithmetic.pow(x, y, name)
    except (TypeError, ValueError) as error:
        return _second_try(arithmetic.pow, "__rpow__", x, y, error)


def _equality(name: str, primitive: Elementwise, if_unlike: bool) -> Operator:
    """Unlike `tf.equal`, the operator has an answer for shapes that do not broadcast."""

    def compute(x: Tensor, y: Tensor) -> Tensor:
        try:
            return primitive(x, y)
        except ShapeError:
            return constant(if_unlike, dtypes.bool)

    return binary(name, compute, "")


equal_op, not_equal_op = _equality("equal", equal, False), _equality("not_equal", not_equal, True)


def _round(x: Tensor, ndigits: int | None = None) -> Tensor:
    if not ndigits:
        return arithmetic.round(x)
    return arithmetic.round(x * 10**ndigits) / 10**ndigits


def _reflected(function: Operator) -> Operator:
    def swapped(y: TensorLike, x: TensorLike) -> Tensor:
        return function(x, y)

    swapped.__name__ = function.__name__
    return _operator(op("y", "x")(swapped), None)


def _both_ways(function: Operator, reflected: str) -> tuple[Operator, Operator]:
    """An operator, and its reflected form, whose name is `reflected`."""
    return _operator(function, reflected), _reflected(function)


class Operators:
    """The operators of Tensor and Variable."""

    __slots__ = ()
    __add__, __radd__ = _both_ways(arithmetic.add, "__radd__")
    __sub__, __rsub__ = _both_ways(arithmetic.subtract, "__rsub__")
    __mul__, __rmul__ = _both_ways(arithmetic.multiply, "__rmul__")
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide, "__rtruediv__")
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic.floordiv, "__rfloordiv__")
    __mod__, __rmod__ = _both_ways(arithmetic.floormod, "__rmod__")
    __pow__, __rpow__ = _pow, _reflected(arithmetic.pow)
    __matmul__, __rmatmul__ = _both_ways(matmul, "__rmatmul__")
    __and__, __rand__ = _both_ways(bitwise_and_op, "__rand__")
    __or__, __ror__ = _both_ways(bitwise_or_op, "__ror__")
    __xor__, __rxor__ = _both_ways(bitwise_xor_op, "__rxor__")
    __neg__: Operator = arithmetic.negative
    __abs__: Operator = arithmetic.abs
    __round__: Operator = _round
    __invert__: Operator = invert_op
    __lt__: Operator = _operator(arithmetic.less, "__gt__")
    __le__: Operator = _operator(arithmetic.less_equal, "__ge__")
    __gt__: Operator = _operator(arithmetic.greater, "__lt__")
    __ge__: Operator = _operator(arithmetic.greater_equal, "__le__")
    __eq__: Callable[..., Any] = _operator(
        equal_op, "__eq__", if_none=False
    )  # It takes away the hash.
    __ne__: Callable[..., Any] = _operator(not_equal_op, "__ne__", if_none=True)
    __getitem__: Operator = getitem

    def __tf_tensor__(self: Any, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        return convert_to_tensor(self, dtype)


def _give_public_paths() -> None:
    """Pickles find a function by its module and name, which these have only as members."""
    for name, member in vars(Operators).items():
        if member is _pow or isinstance(getattr(member, "staged", None), _Binary):
            member.__module__, member.__qualname__ = "tapeflow", f"Tensor.{name}"


_give_public_paths()
