"""Elementary functions on whole vectors, for float32 and float64.

Each reduces its argument to a short interval and sums a Taylor series there, with enough terms
that truncation is below rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.backends.cpu.ir import Function, Value, literal
from tapeflow._src.primitives import special, transcendental
from tapeflow._src.primitives.elementwise import Elementwise


class Format(NamedTuple):
    integer: str
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int


FORMATS = {"float": Format("i32", 23, 127, 7, 4), "double": Format("i64", 52, 1023, 13, 10)}

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2 = {
    "float": (355 / 512, math.log(2) - 355 / 512),
    "double": (float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10),
}


def polynomial(f: Function, x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, from the constant term up."""
    result = f.like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = f.fma(result, x, coefficient)
    return result


def at_most(f: Function, x: Value, limit: float) -> Value:
    """NaN passes through."""
    return f.select(f.compare("olt", f.like(x, limit), x), limit, x)


def at_least(f: Function, x: Value, limit: float) -> Value:
    return f.select(f.compare("ogt", f.like(x, limit), x), limit, x)


def nearest_multiple(f: Function, x: Value, unit: float) -> tuple[Value, Value]:
    """x / unit rounded, as a float and an integer. Adding a large number drops the fraction."""
    form = FORMATS[x.element]
    shift = f.like(x, 1.5 * 2**form.fraction_bits)
    shifted = f.fma(x, 1 / unit, shift)
    bits = [f.convert("bitcast", value, form.integer) for value in (shifted, shift)]
    return f.sub(shifted, shift), f.sub(*bits)


def _reduced_exp(f: Function, x: Value) -> tuple[Value, Value]:
    """(n, q) such that exp(x) = 2**n * (1 + q)."""
    multiple, n = nearest_multiple(f, x, math.log(2))
    for part in _LN2[x.element]:
        x = f.fma(multiple, -part, x)
    terms = [1 / math.factorial(k) for k in range(2, FORMATS[x.element].exp_terms + 1)]
    return n, f.fma(f.mul(x, x), polynomial(f, x, terms), x)


def _power_of_two(f: Function, n: Value, element: str) -> Value:
    form = FORMATS[element]
    return f.convert("bitcast", f.binary("shl", f.add(n, form.bias), form.fraction_bits), element)


def exp(f: Function, x: Value) -> Value:
    form = FORMATS[x.element]
    limit = (form.bias + form.fraction_bits + 2) * math.log(2)
    n, q = _reduced_exp(f, at_most(f, at_least(f, x, -limit), limit))
    # Two factors, so that each is a normal number even where the result overflows or is subnormal.
    half = f.binary("ashr", n, 1)
    first, second = (_power_of_two(f, part, x.element) for part in (half, f.sub(n, half)))
    return f.mul(f.fma(q, first, first), second)


def _moderate_expm1(f: Function, x: Value) -> Value:
    n, q = _reduced_exp(f, x)
    scale = _power_of_two(f, n, x.element)
    return f.fma(q, scale, f.sub(scale, 1))


def expm1(f: Function, x: Value) -> Value:
    moderate = _moderate_expm1(f, at_most(f, at_least(f, x, -40), 40))
    return f.select(f.compare("ogt", x, 40), exp(f, x), moderate)


def tanh(f: Function, x: Value) -> Value:
    magnitude = at_most(f, f.intrinsic("fabs", x), 20)
    grown = _moderate_expm1(f, f.add(magnitude, magnitude))
    return f.intrinsic("copysign", f.binary("fdiv", grown, f.add(grown, 2)), x)


def sigmoid(f: Function, x: Value) -> Value:
    small = exp(f, f.sub(f.like(x, 0), f.intrinsic("fabs", x)))
    return f.binary("fdiv", f.select(f.compare("olt", x, 0), small, 1), f.add(small, 1))


def _split_exponent(f: Function, x: Value) -> tuple[Value, Value]:
    """(e, m) such that a positive x is 2**e * m, with m between sqrt(1/2) and sqrt(2)."""
    form = FORMATS[x.element]
    subnormal = f.compare("olt", x, 2.0 ** (1 - form.bias))
    bits = f.convert(
        "bitcast", f.select(subnormal, f.mul(x, 2.0**form.fraction_bits), x), form.integer
    )
    lowest = f.convert("bitcast", f.like(x, math.sqrt(0.5)), form.integer)
    exponent = f.binary("ashr", f.sub(bits, lowest), form.fraction_bits)
    mantissa = f.convert(
        "bitcast", f.sub(bits, f.binary("shl", exponent, form.fraction_bits)), x.element
    )
    e = f.convert("sitofp", f.convert("trunc", exponent, "i32"), x.element)
    return f.sub(e, f.select(subnormal, f.like(x, form.fraction_bits), 0)), mantissa


def log(f: Function, x: Value) -> Value:
    """With u = m - 1 and s = u / (2 + u), log(m) = 2 atanh(s) = u - s (u - 2s^2/3 - 2s^4/5...)."""
    e, mantissa = _split_exponent(f, x)
    u = f.sub(mantissa, 1)
    s = f.binary("fdiv", u, f.add(u, 2))
    square = f.mul(s, s)
    terms = [2 / (2 * k + 3) for k in range(FORMATS[x.element].log_terms)]
    rest = f.sub(f.mul(square, polynomial(f, square, terms)), u)
    high, low = _LN2[x.element]
    result = f.fma(e, high, f.add(u, f.fma(s, rest, f.mul(e, low))))
    result = f.select(
        f.compare("ult", x, 0), math.nan, f.select(f.compare("oeq", x, 0), -math.inf, result)
    )
    return f.select(f.compare("oeq", x, math.inf), x, result)


def log1p(f: Function, x: Value) -> Value:
    """log(1 + x), plus the first-order effect of what rounding 1 + x lost."""
    rounded = f.add(x, 1)
    lost = f.binary("fdiv", f.sub(x, f.sub(rounded, 1)), rounded)
    return f.add(log(f, rounded), f.select(f.compare("ord", lost, lost), lost, 0))


def rsqrt(f: Function, x: Value) -> Value:
    return f.binary("fdiv", literal(1, x.element, x.lanes), f.intrinsic("sqrt", x))


# pi / 2 in three parts, each exact in its type, and the magnitude up to which they are enough.
_HALF_PI = {
    "float": ((1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15), 1e4),
    "double": ((math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33), 1e9),
}


def largest_angle(x: Value) -> float:
    return _HALF_PI[x.element][1]


def _reduced_sines(f: Function, x: Value) -> tuple[Value, Value, Value]:
    """(n, sin(r), cos(r)) such that x = n pi / 2 + r."""
    multiple, n = nearest_multiple(f, x, math.pi / 2)
    r = x
    for part in _HALF_PI[x.element][0]:
        r = f.intrinsic("fma", multiple, -part, r)
    r = f.select(f.compare("oeq", x, 0), x, r)  # Keeps the sign of a zero.
    square, count = f.mul(r, r), (FORMATS[x.element].exp_terms + 4) // 2
    odd, even = (
        [(-1) ** k / math.factorial(2 * k + i) for k in range(1, count + 1)] for i in (1, 0)
    )
    sine = f.intrinsic("copysign", f.fma(f.mul(r, square), polynomial(f, square, odd), r), r)
    return n, sine, f.fma(square, polynomial(f, square, even), 1)


def _turned(f: Function, n: Value, sine: Value, cosine: Value) -> Value:
    """The sine after n more quarter turns."""
    swapped, negated = (f.compare("ne", f.binary("and", n, bit), 0) for bit in (1, 2))
    value = f.select(swapped, cosine, sine)
    return f.select(negated, f.negate(value), value)


def sine_and_cosine(f: Function, x: Value) -> tuple[Value, Value]:
    """For magnitudes up to `largest_angle`."""
    n, sine, cosine = _reduced_sines(f, x)
    return _turned(f, n, sine, cosine), _turned(f, f.add(n, 1), sine, cosine)


def _up_to(f: Function, limit: float, usual: Value, name: str, x: Value) -> Value:
    """`usual`, but for huge arguments. They are rare, and go to the C library."""
    return f.unless(f.compare("ogt", f.intrinsic("fabs", x), limit), usual, lambda: f.libm(name, x))


def sin(f: Function, x: Value) -> Value:
    return _up_to(f, largest_angle(x), sine_and_cosine(f, x)[0], "sin", x)


def cos(f: Function, x: Value) -> Value:
    return _up_to(f, largest_angle(x), sine_and_cosine(f, x)[1], "cos", x)


def tan(f: Function, x: Value) -> Value:
    return _up_to(f, largest_angle(x), f.binary("fdiv", *sine_and_cosine(f, x)), "tan", x)


def largest_exponent(x: Value) -> float:
    """An argument up to which `exp` is finite, with room to spare."""
    return (FORMATS[x.element].bias - 2) * math.log(2)


def sinh_and_cosh(f: Function, x: Value) -> tuple[Value, Value]:
    """For magnitudes up to `largest_exponent`. Both are sums of positive terms."""
    grown = _moderate_expm1(f, f.intrinsic("fabs", x))
    shrunk = f.binary("fdiv", grown, f.add(grown, 1))  # 1 - exp(-|x|)
    odd = f.intrinsic("copysign", f.mul(f.add(grown, shrunk), 0.5), x)
    return odd, f.fma(f.mul(grown, 0.5), shrunk, 1)


def sinh(f: Function, x: Value) -> Value:
    return _up_to(f, largest_exponent(x), sinh_and_cosh(f, x)[0], "sinh", x)


def cosh(f: Function, x: Value) -> Value:
    return _up_to(f, largest_exponent(x), sinh_and_cosh(f, x)[1], "cosh", x)


def larger_and_smaller(f: Function, x: Value, y: Value) -> tuple[Value, Value]:
    less = f.compare("olt", x, y)
    return f.select(less, y, x), f.select(less, x, y)


def hypot(f: Function, x: Value, y: Value) -> Value:
    """Scales by a power of two where a square would overflow or underflow."""
    form = FORMATS[x.element]
    limit, shift = 2.0 ** (form.bias * 2 // 5), 2.0 ** (form.bias * 4 // 5)
    large, small = larger_and_smaller(f, f.intrinsic("fabs", x), f.intrinsic("fabs", y))
    huge, tiny = f.compare("ogt", large, limit), f.compare("olt", large, 1 / limit)
    scale, undo = (
        f.select(huge, 1 / factor, f.select(tiny, factor, f.like(x, 1)))
        for factor in (shift, 1 / shift)
    )
    a, b = f.mul(large, scale), f.mul(small, scale)
    result = f.mul(f.intrinsic("sqrt", f.fma(a, a, f.mul(b, b))), undo)
    infinite = f.binary("or", *(f.compare("oeq", side, math.inf) for side in (large, small)))
    return f.select(infinite, math.inf, result)  # Even beside a NaN.


def moderate_atan2(f: Function, y: Value, x: Value) -> Value:
    """For sides whose sum is finite. Finds the angle from the nearest multiple of pi / 4."""
    height, width = f.intrinsic("fabs", y), f.intrinsic("fabs", x)
    large, small = larger_and_smaller(f, width, height)
    diagonal = f.compare("ogt", f.mul(small, 2), large)  # Then their difference is exact.
    top = f.select(diagonal, f.sub(small, large), small)
    bottom = f.select(diagonal, f.add(small, large), large)
    t = f.binary("fdiv", top, f.select(f.compare("oeq", bottom, 0), 1, bottom))
    square, count = f.mul(t, t), FORMATS[x.element].fraction_bits // 2 - 1
    terms = [(-1) ** k / (2 * k + 1) for k in range(1, count + 1)]
    rest = f.fma(f.mul(t, square), polynomial(f, square, terms), t)
    eighths = f.select(diagonal, 1, f.like(x, 0))
    left = f.compare("slt", f.convert("bitcast", x, FORMATS[x.element].integer), 0)
    for reflected, mirror in ((f.compare("olt", width, height), 2), (left, 4)):
        eighths = f.select(reflected, f.sub(f.like(x, mirror), eighths), eighths)
        rest = f.select(reflected, f.negate(rest), rest)
    high, low, _ = _HALF_PI[x.element][0]
    angle = f.intrinsic("fma", eighths, high / 2, f.fma(eighths, low / 2, rest))
    return f.intrinsic("copysign", angle, y)


def atan2(f: Function, y: Value, x: Value) -> Value:
    huge = f.compare("oeq", f.add(f.intrinsic("fabs", x), f.intrinsic("fabs", y)), math.inf)
    return f.unless(huge, moderate_atan2(f, y, x), lambda: f.libm("atan2", y, x))


def atan(f: Function, x: Value) -> Value:
    return moderate_atan2(f, x, f.like(x, 1))


def _other_side(f: Function, x: Value) -> Value:
    """sqrt(1 - x^2), without cancelling near 1."""
    return f.intrinsic("sqrt", f.intrinsic("fma", x, f.negate(x), 1))


def asin(f: Function, x: Value) -> Value:
    return moderate_atan2(f, x, _other_side(f, x))


def acos(f: Function, x: Value) -> Value:
    return moderate_atan2(f, _other_side(f, x), x)


_LARGEST_SQUARED = 1e18


def asinh(f: Function, x: Value) -> Value:
    square = f.mul(x, x)
    excess = f.binary("fdiv", square, f.add(f.intrinsic("sqrt", f.add(square, 1)), 1))
    usual = f.intrinsic("copysign", log1p(f, f.add(f.intrinsic("fabs", x), excess)), x)
    return _up_to(f, _LARGEST_SQUARED, usual, "asinh", x)


def acosh(f: Function, x: Value) -> Value:
    above = f.select(f.compare("olt", x, 1), math.nan, f.sub(x, 1))
    usual = log1p(f, f.add(above, f.intrinsic("sqrt", f.fma(above, above, f.add(above, above)))))
    return _up_to(f, _LARGEST_SQUARED, usual, "acosh", x)


def atanh(f: Function, x: Value) -> Value:
    size = f.intrinsic("fabs", x)
    ratio = f.binary("fdiv", f.add(size, size), f.sub(f.like(x, 1), size))
    return f.intrinsic("copysign", f.mul(log1p(f, ratio), 0.5), x)


_ERFC_LIMIT = 10.2  # Beyond it, erfc is 0 in float32.


@functools.cache
def _erfc_terms() -> list[float]:
    """A polynomial in u = (x - 2) / (x + 2) that follows erfc(x) exp(x^2) (x + 2) from x = 0 on."""
    top = (_ERFC_LIMIT - 2) / (_ERFC_LIMIT + 2)
    u = (top - 1 + (top + 1) * np.cos(np.linspace(0, np.pi, 64))) / 2
    scaled = np.array([math.erfc(x) * math.exp(x * x) * (x + 2) for x in 2 * (1 + u) / (1 - u)])
    return list(np.polynomial.polynomial.polyfit(u, scaled, 10, w=1 / scaled))


def _upper_tail(f: Function, x: Value) -> Value:
    """erfc(|x|) in float32."""
    x = at_most(f, f.intrinsic("fabs", x), _ERFC_LIMIT)
    shifted, square = f.add(x, 2), f.mul(x, x)
    scaled = polynomial(f, f.binary("fdiv", f.sub(x, 2), shifted), _erfc_terms())
    lost = f.intrinsic("fma", f.mul(x, -1), x, square)  # By rounding the square.
    return f.mul(f.binary("fdiv", f.fma(scaled, lost, scaled), shifted), exp(f, f.mul(square, -1)))


def erfc(f: Function, x: Value) -> Value:
    if x.element == "double":
        return f.libm("erfc", x)
    tail = _upper_tail(f, x)
    return f.select(f.compare("olt", x, 0), f.sub(f.like(x, 2), tail), tail)


def erf(f: Function, x: Value) -> Value:
    if x.element == "double":
        return f.libm("erf", x)
    terms = [(-1) ** k / math.factorial(k) / (k + 0.5) / math.sqrt(math.pi) for k in range(11)]
    near = f.fma(x, polynomial(f, f.mul(x, x), [terms[0] - 1, *terms[1:]]), x)
    far = f.intrinsic("copysign", f.sub(f.like(x, 1), _upper_tail(f, x)), x)
    return f.select(f.compare("olt", f.intrinsic("fabs", x), 1), near, far)


# Each with its cost in simple instructions.
FUNCTIONS: dict[Elementwise, tuple[Callable[..., Value], int]] = {
    transcendental.exp: (exp, 20),
    transcendental.expm1: (expm1, 40),
    transcendental.tanh: (tanh, 24),
    transcendental.sigmoid: (sigmoid, 28),
    transcendental.log: (log, 30),
    transcendental.log1p: (log1p, 40),
    transcendental.rsqrt: (rsqrt, 12),
    transcendental.sin: (sin, 30),
    transcendental.cos: (cos, 30),
    special.tan: (tan, 40),
    special.sinh: (sinh, 32),
    special.cosh: (cosh, 32),
    special.asinh: (asinh, 60),
    special.acosh: (acosh, 55),
    special.atanh: (atanh, 50),
    special.asin: (asin, 50),
    special.acos: (acos, 50),
    special.atan: (atan, 40),
    special.atan2: (atan2, 45),
    special.hypot: (hypot, 22),
    transcendental.erf: (erf, 60),
    special.erfc: (erfc, 45),
}
