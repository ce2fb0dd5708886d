"""Assertions about the values of tensors."""

from collections.abc import Callable
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.effects.printing import asserted
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.primitives.arithmetic import absolute, equal, less, mul, sub
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, identity
from tapeflow._src.util.errors import DTypeError, ShapeError


def _lead(message: Any) -> list[Any]:
    return [] if message is None else [message, "\n"]


def _comparison(name: str, compare: Callable[..., Tensor], sign: str) -> Callable[..., Any]:
    def assertion(
        x: Any, y: Any, message: Any = None, summarize: int | None = None, name: str | None = None
    ) -> Any:
        x, y = to_tensors(x, y)
        text = [f"Condition x {sign} y did not hold.\nx = ", x, "\ny = ", y]
        return asserted(compare(x, y), *_lead(message), *text, summarize=summarize)

    assertion.__name__ = assertion.__qualname__ = name
    assertion.__doc__ = f"Raises InvalidArgumentError unless `x {sign} y` for every element."
    return assertion


def _sign_test(name: str, compare: Callable[..., Tensor], sign: str) -> Callable[..., Any]:
    def assertion(
        x: Any, message: Any = None, summarize: int | None = None, name: str | None = None
    ) -> Any:
        x = to_tensor(x)
        text = [f"Condition x {sign} 0 did not hold element-wise.\nx = ", x]
        return asserted(compare(x, 0), *_lead(message), *text, summarize=summarize)

    assertion.__name__ = assertion.__qualname__ = name
    assertion.__doc__ = f"Raises InvalidArgumentError unless `x {sign} 0` for every element."
    return assertion


assert_equal = _comparison("assert_equal", arithmetic.equal, "==")
assert_greater = _comparison("assert_greater", arithmetic.greater, ">")
assert_greater_equal = _comparison("assert_greater_equal", arithmetic.greater_equal, ">=")
assert_less = _comparison("assert_less", arithmetic.less, "<")
assert_less_equal = _comparison("assert_less_equal", arithmetic.less_equal, "<=")
assert_positive = _sign_test("assert_positive", arithmetic.greater, ">")
assert_non_negative = _sign_test("assert_non_negative", arithmetic.greater_equal, ">=")


@op("x", "y", "rtol", "atol")
def _assert_near(x: Any, y: Any, rtol: Any, atol: Any) -> Tensor:
    if not x.dtype.differentiable:
        raise DTypeError("only float and complex tensors can be near each other")
    real = x.dtype.real_dtype
    default = 10 * float(real.info.eps)
    rtol, atol = (to_tensor(default if t is None else t, real) for t in (rtol, atol))
    return less(absolute(sub(x, y)), add(atol, mul(rtol, absolute(y))))


def assert_near(
    x: Any,
    y: Any,
    rtol: Any = None,
    atol: Any = None,
    message: Any = None,
    summarize: int | None = None,
    name: str | None = None,
) -> Any:
    """Raises InvalidArgumentError unless `|x - y| < atol + rtol * |y|` for every element.

    Each tolerance is ten times the dtype's epsilon unless given.
    """
    x, y = to_tensors(x, y)
    text = ["x and y not equal to tolerance.\nx = ", x, "\ny = ", y]
    return asserted(_assert_near(x, y, rtol, atol), *_lead(message), *text, summarize=summarize)


@op("x")
def _assert_rank(x: Any, rank: Any, message: Any) -> Tensor:
    x = to_tensor(x)
    if not isinstance(rank, int):
        raise ShapeError(f"a rank must be an integer scalar, not {rank}")
    if len(x.dims) != rank:
        raise ShapeError("".join(_lead(message)) + f"x must have rank {rank}, not {len(x.dims)}")
    return check(to_tensor(True))  # An effect, so that a check which waits for the rank is kept.


def assert_rank(x: Any, rank: Any, message: str | None = None, name: str | None = None) -> Any:
    """Raises an error, as soon as the rank of `x` is known, if it is not `rank`."""
    _assert_rank(x, rank, message)
    return current_trace() and current_trace().handle()


@op("tensor")
def checked(tensor: Any, message: str) -> Tensor:
    """The same tensor, once it has been found to hold no NaN or infinity."""
    x = to_tensor(tensor)
    if not x.dtype.is_floating:
        raise DTypeError(f"only floats can be checked, not {x.dtype.name}")
    check(equal(x, x), f"{message} : Tensor had NaN values")
    check(less(absolute(x), float("inf")), f"{message} : Tensor had Inf values")
    return identity(x)
