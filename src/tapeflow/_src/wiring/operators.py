"""Python's operators on tensors and variables.

Where it can be, each is an op itself and not a method that calls one, so it runs no bytecode.
"""

from collections.abc import Callable
from typing import Any

from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.slicing import getitem
from tapeflow._src.ops.linalg.matmul import matmul
from tapeflow._src.ops.math import arithmetic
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
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import ShapeError


def _reflected(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def swapped(y: Any, x: Any) -> Tensor:
        return function(x, y)

    swapped.__name__ = function.__name__
    return op("y", "x")(swapped)


def _equality(name: str, primitive: Elementwise, if_unlike: bool) -> Callable[..., Any]:
    """Unlike the op, the operator has an answer for None and for shapes that do not broadcast."""

    def compute(x: Tensor, y: Tensor) -> Tensor:
        try:
            return primitive(x, y)
        except ShapeError:
            return constant(if_unlike, dtypes.bool)

    compare = arithmetic.binary(name, compute, "")
    return lambda x, y: if_unlike if y is None else compare(x, y)


def _round(x: Any, ndigits: int | None = None) -> Tensor:
    if not ndigits:
        return arithmetic.round(x)
    return arithmetic.round(x * 10**ndigits) / 10**ndigits


_BINARY: dict[str, Callable[..., Tensor]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "floordiv": arithmetic.floordiv,
    "mod": arithmetic.floormod,
    "pow": arithmetic.pow,
    "matmul": matmul,
    "and": arithmetic.binary("and", bitwise_and, "Returns x & y."),
    "or": arithmetic.binary("or", bitwise_or, "Returns x | y."),
    "xor": arithmetic.binary("xor", bitwise_xor, "Returns x ^ y."),
}
_OPERATORS = {
    **_BINARY,
    **{f"r{name}": _reflected(function) for name, function in _BINARY.items()},
    "neg": arithmetic.negative,
    "abs": arithmetic.abs,
    "round": _round,
    "invert": arithmetic.unary("invert", invert, "Returns ~x."),
    "lt": arithmetic.less,
    "le": arithmetic.less_equal,
    "gt": arithmetic.greater,
    "ge": arithmetic.greater_equal,
    "eq": _equality("equal", equal, False),
    "ne": _equality("not_equal", not_equal, True),
    "getitem": getitem,
}

for _class in (Tensor, Variable):
    for _name, _function in _OPERATORS.items():
        if _class is Tensor or f"__{_name}__" not in vars(_class):
            setattr(_class, f"__{_name}__", _function)
    _class.__hash__ = None  # type: ignore[assignment]
assert Symbol.__hash__ is not None, "graphs key their values by identity"
