"""Arithmetic, comparisons and casts."""

from collections.abc import Callable
from typing import Any

from tapeflow.core import dtypes
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor, to_tensors
from tapeflow.dispatch.op import op
from tapeflow.primitives import arithmetic, elementwise, transcendental


def unary(op_name: str, compute: Callable[[Tensor], Tensor], doc: str) -> Callable[..., Tensor]:
    """Makes the op `op_name(x, name=None)`."""

    def function(x: Any, name: str | None = None) -> Tensor:
        return compute(to_tensor(x))

    function.__name__, function.__qualname__, function.__doc__ = op_name, op_name, doc
    return op("x")(function)


def binary(op_name: str, compute: Callable[..., Tensor], doc: str) -> Callable[..., Tensor]:
    """Makes the op `op_name(x, y, name=None)`, whose operands share a dtype and broadcast."""

    def function(x: Any, y: Any, name: str | None = None) -> Tensor:
        return compute(*to_tensors(x, y))

    function.__name__, function.__qualname__, function.__doc__ = op_name, op_name, doc
    return op("x", "y")(function)


def _true_divide(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_integer:
        dtype = dtypes.float32 if x.dtype.size <= 2 else dtypes.float64
        x, y = elementwise.cast(x, dtype), elementwise.cast(y, dtype)
    return arithmetic.div(x, y)


add = binary("add", elementwise.add, "Returns x + y.")
subtract = binary("subtract", arithmetic.sub, "Returns x - y.")
multiply = binary("multiply", arithmetic.mul, "Returns x * y.")
divide = binary("divide", _true_divide, "Returns x / y. Integers are divided as floats.")
floordiv = binary("floordiv", arithmetic.floor_div, "Returns x / y, rounded down.")
floormod = binary("floormod", arithmetic.floor_mod, "Returns the remainder with the sign of y.")
pow = binary("pow", transcendental.power, "Returns x to the power y.")
maximum = binary("maximum", arithmetic.maximum, "Returns the larger of x and y.")
minimum = binary("minimum", arithmetic.minimum, "Returns the smaller of x and y.")
negative = unary("negative", arithmetic.neg, "Returns -x.")
abs = unary("abs", arithmetic.absolute, "Returns the magnitude of x.")
square = unary("square", lambda x: arithmetic.mul(x, x), "Returns x * x.")
sqrt = unary("sqrt", transcendental.sqrt, "Returns the square root of x.")
rsqrt = unary("rsqrt", transcendental.rsqrt, "Returns 1 / sqrt(x).")
exp = unary("exp", transcendental.exp, "Returns e to the power x.")
log = unary("log", transcendental.log, "Returns the natural logarithm of x.")
log1p = unary("log1p", transcendental.log1p, "Returns log(1 + x), accurately near 0.")
sin = unary("sin", transcendental.sin, "Returns the sine of x.")
cos = unary("cos", transcendental.cos, "Returns the cosine of x.")
tanh = unary("tanh", transcendental.tanh, "Returns the hyperbolic tangent of x.")
sigmoid = unary("sigmoid", transcendental.sigmoid, "Returns 1 / (1 + exp(-x)).")

equal = binary("equal", arithmetic.equal, "Returns x == y.")
not_equal = binary("not_equal", arithmetic.not_equal, "Returns x != y.")
less = binary("less", arithmetic.less, "Returns x < y.")
less_equal = binary("less_equal", arithmetic.less_equal, "Returns x <= y.")
greater = binary("greater", lambda x, y: arithmetic.less(y, x), "Returns x > y.")
greater_equal = binary("greater_equal", lambda x, y: arithmetic.less_equal(y, x), "Returns x >= y.")


@op("x")
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Converts the elements to `dtype`. Floats are truncated toward zero to become integers."""
    return elementwise.cast(to_tensor(x), dtypes.as_dtype(dtype))
