"""Logic on bools, operations on the bits of integers, and tests of values."""

import math
from typing import Any

from tapeflow._src.dispatch.convert import to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.arithmetic import Compute, binary, of_kind, unary
from tapeflow._src.primitives import arithmetic, layout
from tapeflow._src.primitives.elementwise import FLOATS, INTEGERS
from tapeflow._src.primitives.reductions import reduce_min


def _only(kinds: str, compute: Compute) -> Compute:
    return lambda x, *rest: compute(of_kind(x, kinds), *rest)


def _ordered(compare: Compute) -> Compute:
    def compute(x: Tensor) -> Tensor:
        x = layout.flatten_axes(x, 0, len(x.dims))
        pairs = max(x.dims[0] - 1, 0)
        return reduce_min(compare(*(layout.narrow(x, 0, i, pairs) for i in (0, 1))), [0])

    return compute


logical_and = binary("logical_and", _only("b", arithmetic.bitwise_and), "Returns x and y.")
logical_or = binary("logical_or", _only("b", arithmetic.bitwise_or), "Returns x or y.")
logical_not = unary("logical_not", _only("b", arithmetic.invert), "Returns not x.")


@op("x", "y")
def logical_xor(x: Any, y: Any, name: str | None = "LogicalXor") -> Tensor:
    """Returns whether exactly one of x and y is true."""
    return _only("b", arithmetic.bitwise_xor)(*to_tensors(x, y))


bitwise_and = binary("bitwise_and", _only(INTEGERS, arithmetic.bitwise_and), "Returns x & y.")
bitwise_or = binary("bitwise_or", _only(INTEGERS, arithmetic.bitwise_or), "Returns x | y.")
bitwise_xor = binary("bitwise_xor", _only(INTEGERS, arithmetic.bitwise_xor), "Returns x ^ y.")
invert = unary("invert", _only(INTEGERS, arithmetic.invert), "Flips every bit.")
left_shift = binary(
    "left_shift", arithmetic.shift_left, "Returns x << y, with y clamped to the width of x."
)
right_shift = binary(
    "right_shift", arithmetic.shift_right, "Returns x >> y, with y clamped to the width of x."
)

is_nan = unary("is_nan", _only(FLOATS, arithmetic.is_nan), "Returns where x is NaN.")
is_inf = unary(
    "is_inf",
    _only(FLOATS, lambda x: arithmetic.equal(arithmetic.absolute(x), math.inf)),
    "Returns where x is infinite, with either sign.",
)
is_finite = unary(
    "is_finite", _only(FLOATS, arithmetic.is_finite), "Returns where x is neither infinite nor NaN."
)
is_non_decreasing = unary(
    "is_non_decreasing",
    _ordered(arithmetic.less_equal),
    "Returns whether no element, in row-major order, is below the one before it.",
)
is_strictly_increasing = unary(
    "is_strictly_increasing",
    _ordered(arithmetic.less),
    "Returns whether every element, in row-major order, is above the one before it.",
)
