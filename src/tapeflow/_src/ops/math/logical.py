"""Logic on bools, operations on the bits of integers, and tests of values."""

from __future__ import annotations

import math

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.symbolic_sizes import larger
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import Compute, binary, of_kind, unary
from tapeflow._src.primitives import arithmetic, layout
from tapeflow._src.primitives.elementwise import FLOATS, INTEGERS, REALS
from tapeflow._src.primitives.reductions import reduce_min


def _only(kinds: str, compute: Compute) -> Compute:
    """`compute`, for operands whose dtype is of one of the `kinds` only."""
    return lambda x, *rest: compute(of_kind(x, kinds), *rest)


def _ordered(compare: Compute) -> Compute:
    """A test of whether `compare` holds between each element and the next."""

    def compute(x: Tensor) -> Tensor:
        x = layout.flatten_axes(x, 0, len(x.dims))
        pairs = larger(x.dims[0] - 1, 0)
        return reduce_min(compare(*(layout.narrow(x, 0, i, pairs) for i in (0, 1))), [0])

    return compute


logical_and = binary(
    "logical_and",
    _only("b", arithmetic.bitwise_and),
    "Returns where both x and y are true.",
    "b",
    example="""
    >>> tf.logical_and([True, True, False], [True, False, False]).numpy().tolist()
    [True, False, False]
    """,
)
logical_or = binary(
    "logical_or", _only("b", arithmetic.bitwise_or), "Returns where x or y is true, or both.", "b"
)
logical_not = unary("logical_not", _only("b", arithmetic.invert), "Returns where x is false.", "b")


@op("x", "y")
def logical_xor(x: TensorLike, y: TensorLike, name: str | None = "LogicalXor") -> Tensor:
    """Returns where exactly one of x and y is true.

    Args:
        x: A tensor of bools.
        y: A tensor of bools, whose shape broadcasts with that of `x`.
        name: A name for the op.

    Returns:
        A bool tensor of the shape that the operands broadcast to.
    """
    return _only("b", arithmetic.bitwise_xor)(*to_tensors(x, y))


bitwise_and = binary(
    "bitwise_and",
    _only(INTEGERS, arithmetic.bitwise_and),
    "Returns x & y: the bits that are set in both.",
    INTEGERS,
    example="""
    >>> tf.bitwise.bitwise_and([0b1100, 0b0011], 0b0110).numpy().tolist()
    [4, 2]
    """,
)
bitwise_or = binary(
    "bitwise_or",
    _only(INTEGERS, arithmetic.bitwise_or),
    "Returns x | y: the bits that are set in either.",
    INTEGERS,
)
bitwise_xor = binary(
    "bitwise_xor",
    _only(INTEGERS, arithmetic.bitwise_xor),
    "Returns x ^ y: the bits that are set in exactly one of the two.",
    INTEGERS,
)
invert = unary(
    "invert", _only(INTEGERS, arithmetic.invert), "Returns ~x, with every bit flipped.", INTEGERS
)
left_shift = binary(
    "left_shift",
    arithmetic.shift_left,
    """Returns x << y.

    For a dtype of n bits, `y` is first clamped to the range from 0 to n - 1.
    """,
    INTEGERS,
)
right_shift = binary(
    "right_shift",
    arithmetic.shift_right,
    """Returns x >> y, which keeps the sign of a signed integer.

    For a dtype of n bits, `y` is first clamped to the range from 0 to n - 1.
    """,
    INTEGERS,
    example="""
    >>> tf.bitwise.right_shift([8, -8], 2).numpy().tolist()
    [2, -2]
    """,
)

_BOOLS = "A bool tensor with the shape of `x`."
_VERDICT = "A bool scalar, which is true if `x` has fewer than two elements."

is_nan = unary(
    "is_nan", _only(FLOATS, arithmetic.is_nan), "Returns where x is NaN.", FLOATS, returns=_BOOLS
)
is_inf = unary(
    "is_inf",
    _only(FLOATS, lambda x: arithmetic.equal(arithmetic.absolute(x), math.inf)),
    "Returns where x is infinite, with either sign.",
    FLOATS,
    returns=_BOOLS,
)
is_finite = unary(
    "is_finite",
    _only(FLOATS, arithmetic.is_finite),
    "Returns where x is neither infinite nor NaN.",
    FLOATS,
    returns=_BOOLS,
    example="""
    >>> tf.math.is_finite([1.0, np.inf, np.nan]).numpy().tolist()
    [True, False, False]
    """,
)
is_non_decreasing = unary(
    "is_non_decreasing",
    _ordered(arithmetic.less_equal),
    "Returns whether every element, in row-major order, is at least the one before it.",
    REALS,
    returns=_VERDICT,
    example="""
    >>> bool(tf.math.is_non_decreasing([[1, 2], [2, 3]]))
    True
    """,
)
is_strictly_increasing = unary(
    "is_strictly_increasing",
    _ordered(arithmetic.less),
    "Returns whether every element, in row-major order, is above the one before it.",
    REALS,
    returns=_VERDICT,
)
