"""Converting between float32 and the bits of a float16.

For a processor that has no such instructions, LLVM would call helpers in a compiler's runtime
library, which the process may not have loaded. There the conversions are written out instead.
"""

from tapeflow._src.backends.cpu.ir import Function, Value

_EXTRA_BITS = 23 - 10  # How many more bits of fraction a float32 has.
_REBIAS = (127 - 15) << 23  # The difference of the exponents' biases, in a float32's bits.
# Bits of a float16.
_SIGN, _SMALLEST_NORMAL, _INFINITY, _NAN = 0x8000, 0x0400, 0x7C00, 0x7E00
_INFINITY_32 = 0x7F80_0000


def widen(f: Function, bits: Value) -> Value:
    """The float32 that equals a float16."""
    if f.target.converts_float16:
        return f.convert("fpext", f.convert("bitcast", bits, "half"), "float")
    bits = f.convert("zext", bits, "i32")
    magnitude = f.binary("and", bits, _SIGN - 1)
    moved = f.binary("shl", magnitude, _EXTRA_BITS)
    is_finite = f.compare("ult", magnitude, _INFINITY)
    large = f.select(is_finite, f.add(moved, _REBIAS), f.binary("or", moved, _INFINITY_32))
    # The bits of a subnormal number count units of 2**-24.
    small = f.convert("bitcast", f.mul(f.convert("sitofp", magnitude, "float"), 2.0**-24), "i32")
    result = f.select(f.compare("ult", magnitude, _SMALLEST_NORMAL), small, large)
    sign = f.binary("shl", f.binary("and", bits, _SIGN), 16)
    return f.convert("bitcast", f.binary("or", result, sign), "float")


def narrow(f: Function, x: Value) -> Value:
    """The bits of the float16 nearest to a float32. Ties go to the even one."""
    if f.target.converts_float16:
        return f.convert("bitcast", f.convert("fptrunc", x, "half"), "i16")
    absolute = f.intrinsic("fabs", x)
    magnitude = f.convert("bitcast", absolute, "i32")
    is_odd = f.binary("and", f.binary("lshr", magnitude, _EXTRA_BITS), 1)
    under_half = (1 << _EXTRA_BITS - 1) - 1
    rounded = f.add(f.add(f.sub(magnitude, _REBIAS), under_half), is_odd)
    large = f.intrinsic("umin", f.binary("lshr", rounded, _EXTRA_BITS), _INFINITY)
    # Floats just above 0.5 are 2**-24 apart, so adding 0.5 rounds to a count of subnormal units.
    small = f.binary("and", f.convert("bitcast", f.add(absolute, 0.5), "i32"), _SIGN - 1)
    result = f.select(f.compare("olt", absolute, 2.0**-14), small, large)
    result = f.select(f.compare("uno", x, x), _NAN, result)
    sign = f.binary("and", f.binary("lshr", f.convert("bitcast", x, "i32"), 16), _SIGN)
    return f.convert("trunc", f.binary("or", result, sign), "i16")
