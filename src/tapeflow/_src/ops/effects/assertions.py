"""Assertions about the values of tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import default_dtype, to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.composites import entries_of, first_composite
from tapeflow._src.ir.dtypes import as_dtype
from tapeflow._src.ir.protocols import Operation
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.effects.printing import asserted, staged_operation
from tapeflow._src.ops.math import arithmetic
from tapeflow._src.ops.math.factories import BinaryOp, docstring, named
from tapeflow._src.primitives.arithmetic import absolute, equal, less, mul, sub
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, identity
from tapeflow._src.util.errors import DTypeError, ShapeError

_MESSAGE_ARGS = {
    "message": "Text for the error to begin with.",
    "summarize": "How many elements of a tensor the error shows at each end of each axis, or -1\n"
    "for all. By default, 3.",
    "name": "Not used.",
}
_RETURNS = "None, or inside a `tf.Graph` the operation to run."
_WHEN = "It is raised at once in eager code, and otherwise when the graph runs. NaN always fails."


class ComparisonAssertion(Protocol):
    """The signature of `assert_equal` and its relatives."""

    def __call__(
        self,
        x: TensorLike,
        y: TensorLike,
        message: str | Tensor | None = None,
        summarize: int | None = None,
        name: str | None = None,
    ) -> Operation | None: ...


class SignAssertion(Protocol):
    """The signature of `assert_positive` and its relatives."""

    def __call__(
        self,
        x: TensorLike,
        message: str | Tensor | None = None,
        summarize: int | None = None,
        name: str | None = None,
    ) -> Operation | None: ...


def _lead(message: str | Tensor | None) -> list[str | Tensor]:
    return [] if message is None else [message, "\n"]


def _comparison(
    op_name: str, compare: BinaryOp, sign: str, example: str = ""
) -> ComparisonAssertion:
    def assertion(
        x: TensorLike,
        y: TensorLike,
        message: str | Tensor | None = None,
        summarize: int | None = None,
        name: str | None = None,
    ) -> Operation | None:
        if first_composite((x, y)) is not None:
            holds, failure = entries_of(compare(x, y)), f"Condition x {sign} y did not hold."
            return asserted(holds, *_lead(message), failure, summarize=summarize)
        x, y = to_tensors(x, y)
        text: list[str | Tensor] = [f"Condition x {sign} y did not hold.\nx = ", x, "\ny = ", y]
        return asserted(compare(x, y), *_lead(message), *text, summarize=summarize)

    description = f"Raises InvalidArgumentError unless `x {sign} y` for every element.\n\n{_WHEN}"
    args = {
        "x": "A tensor.",
        "y": "A tensor of the same dtype, whose shape broadcasts with that of `x`.",
    }
    return named(
        assertion, op_name, docstring(description, args | _MESSAGE_ARGS, _RETURNS, example)
    )


def _sign_test(op_name: str, compare: BinaryOp, sign: str) -> SignAssertion:
    def assertion(
        x: TensorLike,
        message: str | Tensor | None = None,
        summarize: int | None = None,
        name: str | None = None,
    ) -> Operation | None:
        x = to_tensor(x)
        text: list[str | Tensor] = [f"Condition x {sign} 0 did not hold element-wise.\nx = ", x]
        return asserted(compare(x, 0), *_lead(message), *text, summarize=summarize)

    description = f"Raises InvalidArgumentError unless `x {sign} 0` for every element.\n\n{_WHEN}"
    args = {"x": "A tensor of integers or floats."}
    return named(assertion, op_name, docstring(description, args | _MESSAGE_ARGS, _RETURNS))


assert_equal = _comparison(
    "assert_equal",
    arithmetic.equal,
    "==",
    example="""
    >>> tf.debugging.assert_equal([1, 1], 1)
    >>> try:
    ...     tf.debugging.assert_equal([1, 2], 1, message="Expected ones.")
    ... except tf.errors.InvalidArgumentError as error:
    ...     print(error)
    Expected ones.
    Condition x == y did not hold.
    x = [1 2]
    y = 1
    """,
)
assert_greater = _comparison("assert_greater", arithmetic.greater, ">")
assert_greater_equal = _comparison("assert_greater_equal", arithmetic.greater_equal, ">=")
assert_less = _comparison("assert_less", arithmetic.less, "<")
assert_less_equal = _comparison("assert_less_equal", arithmetic.less_equal, "<=")
assert_positive = _sign_test("assert_positive", arithmetic.greater, ">")
assert_negative = _sign_test("assert_negative", arithmetic.less, "<")
assert_non_positive = _sign_test("assert_non_positive", arithmetic.less_equal, "<=")
assert_non_negative = _sign_test("assert_non_negative", arithmetic.greater_equal, ">=")


@op("x", "y", "rtol", "atol")
def _assert_near(x: Tensor, y: Tensor, rtol: TensorLike | None, atol: TensorLike | None) -> Tensor:
    if not x.dtype.differentiable:
        raise DTypeError("only float and complex tensors can be near each other")
    real = x.dtype.real_dtype
    default = 10 * float(real.info.eps)
    rtol, atol = (to_tensor(default if t is None else t, real) for t in (rtol, atol))
    return less(absolute(sub(x, y)), add(atol, mul(rtol, absolute(y))))


def assert_near(
    x: TensorLike,
    y: TensorLike,
    rtol: TensorLike | None = None,
    atol: TensorLike | None = None,
    message: str | Tensor | None = None,
    summarize: int | None = None,
    name: str | None = None,
) -> Operation | None:
    """Raises InvalidArgumentError unless `|x - y| < atol + rtol * |y|` for every element.

    It is raised at once in eager code, and otherwise when the graph runs. NaN and infinity always
    fail.

    Args:
        x: A tensor of floats or complex numbers.
        y: A tensor of the same dtype, whose shape broadcasts with that of `x`.
        rtol: The relative tolerance. By default, ten times the dtype's epsilon.
        atol: The absolute tolerance, with the same default.
        message: Text for the error to begin with.
        summarize: How many elements of a tensor the error shows at each end of each axis, or -1 for
            all. By default, 3.
        name: Not used.

    Returns:
        None, or inside a `tf.Graph` the operation to run.

    Examples:
        >>> tf.debugging.assert_near([1.0, 2.0], [1.001, 2.0], atol=0.01)
    """
    x, y = to_tensors(x, y)
    text: list[str | Tensor] = ["x and y not equal to tolerance.\nx = ", x, "\ny = ", y]
    return asserted(_assert_near(x, y, rtol, atol), *_lead(message), *text, summarize=summarize)


@op("x")
def _assert_rank(x: TensorLike, rank: IntLike, message: str | None) -> Tensor:
    x = to_tensor(x)
    if not isinstance(rank, int):
        raise ShapeError(f"a rank must be an integer scalar, not {rank}")
    if len(x.dims) != rank:
        lead = "" if message is None else message + "\n"
        raise ShapeError(f"{lead}x must have rank {rank}, not {len(x.dims)}")
    # A call that is deferred until the rank is known would be pruned if it had no effect.
    return check(to_tensor(True))


def assert_rank(
    x: TensorLike, rank: IntLike, message: str | None = None, name: str | None = None
) -> Operation | None:
    """Raises an error unless `x` has a given number of axes.

    It is raised as soon as the rank is known: while tracing, or else when the graph runs.

    Args:
        x: A tensor.
        rank: The rank that it must have, an integer scalar.
        message: Text for the error to begin with.
        name: Not used.

    Returns:
        None, or inside a `tf.Graph` the operation to run.

    Raises:
        InvalidArgumentError: If the rank is another. The error is a ValueError too.
    """
    _assert_rank(x, rank, message)
    return staged_operation()


def assert_type(
    tensor: TensorLike, tf_type: DTypeLike, message: str | None = None, name: str | None = None
) -> None:
    """Raises TypeError, at once, unless a tensor has a given dtype.

    Args:
        tensor: A tensor.
        tf_type: The dtype that it must have.
        message: Text for the error to begin with.
        name: Not used.
    """
    found, wanted = default_dtype(tensor), as_dtype(tf_type)
    if found is not wanted:
        lead = "" if message is None else message + "\n"
        raise DTypeError(f"{lead}the tensor must have dtype {wanted.name}, not {found.name}")


@op("*tensors")
def _assert_shapes(
    tensors: Sequence[TensorLike], patterns: Sequence[Sequence[Hashable]], message: str | None
) -> Tensor:
    lead = "" if message is None else message + "\n"
    named_sizes: dict[Hashable, int] = {}
    for number, (x, pattern) in enumerate(zip(map(to_tensor, tensors), patterns, strict=True)):
        is_open = bool(pattern) and pattern[0] in (..., "*")
        entries = pattern[1:] if is_open else pattern
        # TensorFlow takes a scalar for a vector of one element, and the other way round.
        dims = x.dims or (1,) * len(entries[:1])
        dims = () if not pattern and x.dims == (1,) else dims
        fits = len(dims) >= len(entries) if is_open else len(dims) == len(entries)
        for entry, size in zip(entries[::-1], dims[::-1], strict=False):
            if entry not in (None, ".") and size is not UNKNOWN:
                wanted = entry if isinstance(entry, int) else named_sizes.setdefault(entry, size)
                fits = fits and size == wanted
        if not fits:
            found = f"has the shape {list(x.dims)}, not {list(pattern)}"
            raise ShapeError(f"{lead}tensor {number} {found}, where {named_sizes}")
    return check(to_tensor(True))


def assert_shapes(
    shapes: Iterable[tuple[TensorLike, Iterable[Hashable] | None]],
    data: None = None,
    summarize: int | None = None,
    message: str | None = None,
    name: str | None = None,
) -> Operation | None:
    """Raises an error unless tensors have shapes that fit patterns, and so fit each other.

    It is raised as soon as the sizes are known: while tracing, or else when the graph runs.

    Args:
        shapes: Pairs of a tensor and a pattern, which has an item for each axis. An int is that
            size, None or "." is any size, and another name is the same size wherever it stands. A
            first item of `...` or "*" stands for any number of axes.
        data: Not used. The error shows the shapes.
        summarize: Not used.
        message: Text for the error to begin with.
        name: Not used.

    Returns:
        None, or inside a `tf.Graph` the operation to run.

    Raises:
        InvalidArgumentError: If a shape does not fit. The error is a ValueError too.

    Examples:
        >>> x, w = tf.ones([5, 3]), tf.ones([3, 2])
        >>> tf.debugging.assert_shapes([(x, (..., "D")), (w, ("D", 2))])
    """
    pairs = [(x, tuple(pattern)) for x, pattern in shapes if pattern is not None]
    if any(entry in (..., "*") for _, pattern in pairs for entry in pattern[1:]):
        raise ValueError("only the first item of a pattern can stand for several axes")
    _assert_shapes([x for x, _ in pairs], [pattern for _, pattern in pairs], message)
    return staged_operation()


@op("tensor")
def checked(tensor: TensorLike, message: str) -> Tensor:
    """The same tensor, once it has been found to hold no NaN or infinity."""
    x = to_tensor(tensor)
    if not x.dtype.is_floating:
        raise DTypeError(f"only floats can be checked, not {x.dtype.name}")
    check(equal(x, x), f"{message} : Tensor had NaN values")
    check(less(absolute(x), float("inf")), f"{message} : Tensor had Inf values")
    return identity(x)
