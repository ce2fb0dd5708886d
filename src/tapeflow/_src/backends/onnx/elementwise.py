"""Rules for elementwise primitives. ONNX broadcasts as they do."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from tapeflow._src.backends.onnx.builder import Builder, Rule, Value
from tapeflow._src.backends.onnx.kernels import HALVES
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Node
from tapeflow._src.primitives.arithmetic import DIVISION_BY_ZERO
from tapeflow._src.primitives.effects import CheckParams


def formula(function: Callable[..., Value]) -> Rule:
    """The rule for function(builder, *operands). Half precision is rounded once, at the end."""

    def write(b: Builder, node: Node, *operands: Value) -> Value:
        wide = [b.cast(x, dtypes.float32) if x.dtype in HALVES else x for x in operands]
        return b.cast(function(b, *wide), node.output.dtype)

    return write


def operator(name: str, for_bools: str = "") -> Rule:
    """The rule for a primitive that is one operator."""
    return formula(
        lambda b, *xs: b.op(for_bools if for_bools and xs[0].dtype.is_bool else name, *xs)
    )


def subtract(b: Builder, x: Value, y: Value) -> Value:
    """Runtimes fold the addition of a weight into the convolution before it, and no subtraction."""
    return x + -y if y.name in b.known and y.dtype.is_floating else x - y


def not_equal(b: Builder, x: Value, y: Value) -> Value:
    return ~x.equals(y)


def mul_no_nan(b: Builder, x: Value, y: Value) -> Value:
    return b.where(x.equals(0) | y.equals(0), 0, x * y) if x.dtype.is_floating else x * y


def relu(b: Builder, x: Value) -> Value:
    return b.op("Relu", x) if x.dtype is dtypes.float32 else b.op("Max", x, 0)


def _divisor(b: Builder, y: Value) -> Value:
    """Fails at 0, and has 1 for -1: a processor traps when it divides the least integer by that."""
    y = y + b.cast(b.failure(y.equals(0), DIVISION_BY_ZERO), y.dtype)
    return y if y.dtype.is_unsigned else b.where(y.equals(-1), 1, y)


def quotient(b: Builder, x: Value, y: Value) -> Value:
    result = x / _divisor(b, y)
    return result if y.dtype.is_unsigned else b.where(y.equals(-1), -x, result)


def remainder(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype.is_floating:
        return b.op("Mod", x, y, fmod=1)
    y = _divisor(b, y)
    return x - x / y * y  # Mod with `fmod` may go through floats, which lose digits.


def _shift(b: Builder, x: Value, count: Value, direction: str) -> Value:
    """ONNX shifts unsigned integers only."""
    count = b.op("Min", b.op("Max", count, 0), 8 * x.dtype.size - 1)
    bits = (b.cast(v, dtypes.uint64) for v in (x, count))
    return b.cast(b.op("BitShift", *bits, direction=direction), x.dtype)


def shift_left(b: Builder, x: Value, count: Value) -> Value:
    return _shift(b, x, count, "LEFT")


def shift_right(b: Builder, x: Value, count: Value) -> Value:
    if x.dtype.is_unsigned:
        return _shift(b, x, count, "RIGHT")
    sign = -b.cast(x < 0, x.dtype)
    return b.op("BitwiseXor", _shift(b, b.op("BitwiseXor", x, sign), count, "RIGHT"), sign)


def power(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype.is_floating:
        return b.op("Pow", x, y)
    # By squaring, since Pow goes through floats.
    result = 1 + b.cast(b.failure(y < 0, "integers cannot be raised to negative powers"), x.dtype)
    for _bit in range(8 * x.dtype.size):
        result = result * b.where(b.op("BitwiseAnd", y, 1).equals(1), x, 1)
        x, y = x * x, y / 2
    return result


def write_cast(b: Builder, node: Node, x: Value) -> Value:
    dtype = node.output.dtype
    if not (x.dtype.is_floating and dtype.is_integer):
        return b.cast(x, dtype)
    # ONNX leaves it open what becomes of a float that is out of range, or NaN.
    x = b.cast(x, dtypes.float32) if x.dtype in HALVES else x
    inside = b.where((x > float(dtype.min)) & (x < float(dtype.max)), x, 0)
    result = b.where(x <= float(dtype.min), dtype.min, b.cast(inside, dtype))
    return b.where(x >= float(dtype.max), b.constant(np.array(dtype.max, dtype.numpy)), result)


def _last_places(dtype: DType) -> np.ndarray:
    """For each value of a float's exponent field, what the last bit of its fraction is worth."""
    info = ml_dtypes.finfo(dtype.numpy)
    fields = np.arange(1 << info.nexp).clip(1, (1 << info.nexp) - 2)
    return np.ldexp(1.0, fields + info.minexp - 1 - info.nmant)


def _float_of_bits(b: Builder, bits: Value, dtype: DType) -> Value:
    """Puts a float together from its sign, exponent and fraction, as random draws need."""
    info, bits = ml_dtypes.finfo(dtype.numpy), b.cast(bits, dtypes.uint64)

    def field(start: int, width: int) -> Value:
        shifted = b.op("BitShift", bits, start, direction="RIGHT")
        return b.cast(b.op("BitwiseAnd", shifted, (1 << width) - 1), dtypes.int64)

    fraction, exponent = field(0, info.nmant), field(info.nmant, info.nexp)
    last = (1 << info.nexp) - 1  # The exponent of infinity and NaN. That of subnormals is 0.
    digits = b.cast(
        fraction + b.cast(exponent > 0, dtypes.int64) * (1 << info.nmant), dtypes.float64
    )
    size = digits * b.apply("Gather", b.constant(_last_places(dtype)), exponent)
    special = math.inf * b.cast(fraction.equals(0), dtypes.float64)
    sign = b.cast(1 - 2 * field(info.bits - 1, 1), dtypes.float64)
    return b.cast(b.where(exponent.equals(last), special, size) * sign, dtype)


def _bits_of_float(b: Builder, x: Value) -> Value:
    """Takes a float apart by exact arithmetic, as solvers need to scale their vectors."""
    info, units = ml_dtypes.finfo(x.dtype.numpy), b.constant(_last_places(x.dtype))
    x, last, one = b.cast(x, dtypes.float64), (1 << info.nexp) - 1, 1 << info.nmant
    size = b.where(abs(x) < math.inf, abs(x), 0)
    # The rounded logarithm gives the exponent field, or one more.
    guess = b.op("Round", b.op("Log", size) / math.log(2)) + (1 - info.minexp)
    guess = b.cast(b.op("Min", b.op("Max", guess, 1), last - 1), dtypes.int64)
    is_above = (size < b.apply("Gather", units, guess) * one) & (guess > 1)
    exponent = guess - b.cast(is_above, dtypes.int64)
    digits = b.cast(size / b.apply("Gather", units, exponent), dtypes.int64)
    bits = b.where(abs(x).equals(math.inf), last * one, (exponent - 1) * one + digits)
    sign = b.cast(x + 1 / x < 0, dtypes.int64) * (-1 << (info.bits - 1))
    return bits + sign + b.failure(b.op("IsNaN", x), "ONNX cannot read the bits of a NaN")


def write_bitcast(b: Builder, node: Node, x: Value) -> Value:
    dtype, bits = node.output.dtype, x if x.dtype.is_integer else _bits_of_float(b, x)
    return b.cast(bits, dtype) if dtype.is_integer else _float_of_bits(b, bits, dtype)


def write_check(b: Builder, node: Node[CheckParams], condition: Value, *shown: Value) -> Value:
    message = "".join("..." if part is None else part for part in node.params.template)
    b.keep(b.failure(~condition, message.encode(errors="replace").decode()))
    return b.scalar(True, dtypes.bool)


def write_alarm(b: Builder, node: Node, quiet: Value, *evidence: Value) -> Value:
    """A file cannot call Python to raise or to warn, so it fails in either case."""
    b.keep(b.failure(~quiet, "a solver did not converge, or a result failed its own check"))
    return b.scalar(True, dtypes.bool)
