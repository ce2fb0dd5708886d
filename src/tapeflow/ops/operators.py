"""Python's operators on tensors and variables.

Each is an op itself rather than a method that calls one, so that it runs no bytecode.
"""

from collections.abc import Callable
from typing import Any

from tapeflow.core.graph import Symbol
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.op import op
from tapeflow.ops import arithmetic
from tapeflow.ops.indexing import getitem
from tapeflow.ops.products import matmul
from tapeflow.ops.variables import Variable
from tapeflow.primitives.arithmetic import bitwise_and, bitwise_or, bitwise_xor, invert


def _reflected(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def swapped(y: Any, x: Any) -> Tensor:
        return function(x, y)

    swapped.__name__ = function.__name__
    return op("y", "x")(swapped)


def _equality(function: Callable[..., Tensor], with_none: bool) -> Callable[..., Any]:
    def compare(x: Any, y: Any) -> Any:
        return with_none if y is None else function(x, y)

    return compare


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
    "invert": arithmetic.unary("invert", invert, "Returns ~x."),
    "lt": arithmetic.less,
    "le": arithmetic.less_equal,
    "gt": arithmetic.greater,
    "ge": arithmetic.greater_equal,
    "eq": _equality(arithmetic.equal, False),
    "ne": _equality(arithmetic.not_equal, True),
    "getitem": getitem,
}

for _class in (Tensor, Variable):
    for _name, _function in _OPERATORS.items():
        if _class is Tensor or f"__{_name}__" not in vars(_class):
            setattr(_class, f"__{_name}__", _function)
    _class.__hash__ = None  # type: ignore[assignment]
assert Symbol.__hash__ is not None, "graphs key their values by identity"
