"""Rules for elementwise primitives. Special functions use CHLO, StableHLO's companion dialect."""

from tapeflow._src.backends.xla.builder import Builder, Value
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, NoParams, Rules
from tapeflow._src.primitives import arithmetic, gamma, special, transcendental
from tapeflow._src.primitives.complex import imag, make_complex
from tapeflow._src.primitives.effects import CheckParams
from tapeflow._src.primitives.elementwise import CastParams, add, select
from tapeflow._src.primitives.numerics import AlarmParams

# The primitives that are one op each.
PLAIN_OPS: dict[Rules, str] = {
    add: "add",
    select: "select",
    imag: "imag",
    make_complex: "complex",
    arithmetic.sub: "subtract",
    arithmetic.mul: "multiply",
    arithmetic.div: "divide",
    arithmetic.neg: "negate",
    arithmetic.maximum: "maximum",
    arithmetic.minimum: "minimum",
    arithmetic.floor: "floor",
    arithmetic.ceil: "ceil",
    arithmetic.round_even: "round_nearest_even",
    arithmetic.bitwise_and: "and",
    arithmetic.bitwise_or: "or",
    arithmetic.bitwise_xor: "xor",
    arithmetic.invert: "not",
    transcendental.sqrt: "sqrt",
    transcendental.rsqrt: "rsqrt",
    transcendental.exp: "exponential",
    transcendental.expm1: "exponential_minus_one",
    transcendental.log: "log",
    transcendental.log1p: "log_plus_one",
    transcendental.tanh: "tanh",
    transcendental.sin: "sine",
    transcendental.cos: "cosine",
    transcendental.sigmoid: "logistic",
    transcendental.erf: "chlo.erf",
    special.tan: "tan",
    special.atan2: "atan2",
    special.sinh: "chlo.sinh",
    special.cosh: "chlo.cosh",
    special.asin: "chlo.asin",
    special.acos: "chlo.acos",
    special.atan: "chlo.atan",
    special.asinh: "chlo.asinh",
    special.acosh: "chlo.acosh",
    special.atanh: "chlo.atanh",
    special.erfc: "chlo.erfc",
    special.erfinv: "chlo.erf_inv",
    special.nextafter: "chlo.next_after",
    gamma.lgamma: "chlo.lgamma",
}
DIRECTIONS: dict[Rules, str] = {
    arithmetic.equal: "EQ",
    arithmetic.not_equal: "NE",
    arithmetic.less: "LT",
    arithmetic.less_equal: "LE",
}


def write_plain(b: Builder, _: NoParams, *operands: Value) -> Value:
    return b.map(PLAIN_OPS[b.node.primitive], *operands, dtype=b.node.output.dtype)


def write_comparison(b: Builder, _: NoParams, x: Value, y: Value) -> Value:
    return b.compare(DIRECTIONS[b.node.primitive], x, y)


def write_mul_no_nan(b: Builder, _: NoParams, x: Value, y: Value) -> Value:
    zero = b.map("or", b.compare("EQ", x, 0), b.compare("EQ", y, 0))
    return b.map("select", zero, 0, b.map("multiply", x, y))


def write_digamma(b: Builder, _: NoParams, x: Value) -> Value:
    """XLA's is NaN at 0, where ours has the sign of the pole."""
    return b.map("select", b.compare("EQ", x, 0), b.map("divide", -1, x), b.map("chlo.digamma", x))


def write_relu(b: Builder, _: NoParams, x: Value) -> Value:
    return b.map("maximum", x, 0)


def write_absolute(b: Builder, _: NoParams, x: Value) -> Value:
    return x if x.dtype.is_unsigned else b.map("abs", x, dtype=x.dtype.real_dtype)


def write_trunc(b: Builder, _: NoParams, x: Value) -> Value:
    return b.map("select", b.compare("LT", x, 0), b.map("ceil", x), b.map("floor", x))


def conjugated(b: Builder, x: Value) -> Value:
    real, imaginary = (b.map(part, x, dtype=x.dtype.real_dtype) for part in ("real", "imag"))
    return b.map("complex", real, b.map("negate", imaginary), dtype=x.dtype)


def write_conjugate(b: Builder, _: NoParams, x: Value) -> Value:
    return conjugated(b, x)


def write_hypot(b: Builder, _: NoParams, x: Value, y: Value) -> Value:
    pair = dtypes.complex128 if x.dtype is dtypes.float64 else dtypes.complex64
    point = b.map("complex", b.widened(x), b.widened(y), dtype=pair)
    return b.convert(b.map("abs", point, dtype=pair.real_dtype), x.dtype)


def write_division(b: Builder, _: NoParams, x: Value, y: Value) -> Value:
    if y.dtype.is_integer:
        b.fail_where(b.compare("EQ", y, 0))
    return b.map("divide" if b.node.primitive is arithmetic.quotient else "remainder", x, y)


def write_shift(b: Builder, _: NoParams, x: Value, count: Value) -> Value:
    right = "shift_right_logical" if x.dtype.is_unsigned else "shift_right_arithmetic"
    name = "shift_left" if b.node.primitive is arithmetic.shift_left else right
    return b.map(name, x, b.map("clamp", 0, count, 8 * x.dtype.size - 1))


def write_power(b: Builder, _: NoParams, x: Value, y: Value) -> Value:
    if not x.dtype.is_integer:
        return b.map("power", x, y)
    # XLA's own integer power reads only the lowest bits of the exponent.
    b.fail_where(b.compare("LT", y, 0))
    result = b.constant(1, x.dtype)
    for _bit in range(8 * x.dtype.size):
        is_odd = b.compare("NE", b.map("and", y, 1), 0)
        result = b.map("multiply", result, b.map("select", is_odd, x, 1))
        x, y = b.map("multiply", x, x), b.map("shift_right_logical", y, 1)
    return result


def write_cast(b: Builder, params: CastParams, x: Value) -> Value:
    dtype = params.dtype
    if dtype.is_bool:
        return b.compare("NE", x, 0)
    if dtype.is_complex and not x.dtype.is_complex:
        return b.map("complex", b.convert(x, dtype.real_dtype), 0, dtype=dtype)
    if x.dtype.is_complex and not dtype.is_complex:
        x = b.map("real", x, dtype=x.dtype.real_dtype)
    return b.convert(x, dtype)  # XLA saturates, and makes 0 of NaN, as the primitive does.


def has_plain_bits(node: Node) -> bool:
    return all(x.dtype.kind in "iuf" for x in (*node.inputs, node.output))


def write_bitcast(b: Builder, params: CastParams, x: Value) -> Value:
    return b.map("bitcast_convert", x, dtype=params.dtype)


def write_check(b: Builder, _: CheckParams | AlarmParams, condition: Value, *shown: Value) -> Value:
    b.fail_where(b.map("not", condition))
    return b.constant(True, dtypes.bool)
