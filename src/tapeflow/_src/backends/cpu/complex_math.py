"""Complex arithmetic in kernels, on a vector of real parts and a vector of imaginary parts.

Formulas serve ordinary arguments. Lanes that could overflow halfway, or that hold an infinity or a
NaN, go to the C library, as all of NumPy's do. So special values and branch cuts are those of C.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tapeflow._src.backends.cpu import vector_math
from tapeflow._src.backends.cpu.ir import Function, Value, literal
from tapeflow._src.backends.cpu.vector_math import FORMATS
from tapeflow._src.primitives import arithmetic, elementwise, special, transcendental
from tapeflow._src.primitives.elementwise import Elementwise

_LARGEST_WHOLE_POWER = 99  # Up to here a whole power is a product, and so exact where that is.


class Parts(NamedTuple):
    re: Value
    im: Value


class Packed(Value):
    """Complex numbers as they lie in memory, each as one integer, with their parts at hand.

    Loads, stores and loops then need to know nothing of them. Between two operations the packed
    form goes unused, and LLVM drops it.
    """

    parts: Parts


def _with_parts(x: Value, parts: Parts) -> Packed:
    packed = Packed(*x)
    packed.parts = parts
    return packed


def pack(f: Function, z: Parts) -> Packed:
    lanes, element = z.re.lanes, "i64" if z.re.element == "float" else "i128"
    if lanes == 1:
        pairs = f.vector(z)
    else:
        pairs = f.shuffle(z.re, [i // 2 + i % 2 * lanes for i in range(2 * lanes)], z.im)
    return _with_parts(f.reinterpret(pairs, element, lanes), z)


def unpack(f: Function, x: Value) -> Parts:
    if isinstance(x, Packed):
        return x.parts
    pairs = f.reinterpret(x, "float" if x.element == "i64" else "double", 2 * x.lanes)
    return Parts(*(f.shuffle(pairs, range(first, pairs.lanes, 2)) for first in (0, 1)))


def loaded(f: Function, x: Value) -> Packed:
    """Takes numbers apart beside their load. A packed vector must not outlive a branch."""
    return _with_parts(x, unpack(f, x))


def splat(f: Function, x: Value, lanes: int) -> Value:
    if x.lanes == lanes:
        return x
    return pack(f, Parts(*(f.splat(part, lanes) for part in unpack(f, x))))


def libm(name: str, f: Function, *operands: Parts) -> Parts:
    """Calls a C function on each lane, in double precision.

    Both x86-64 and AArch64 pass and return a `double complex` as two doubles.
    """
    element, lanes = operands[0].re[1:]
    wide = [f.convert("fpext", part, "double") for z in operands for part in z]
    with f.loop(literal(0, "i32"), literal(lanes, "i32"), 1, wide[:2]) as loop:
        arguments = [f.lane(part, loop.index) for part in wide]
        result = f.call(f"c{name}", "{double, double}", 1, *arguments)
        parts = [f.assign(f"extractvalue {result}, {i}", "double") for i in (0, 1)]
        loop.carried = [
            f.with_lane(old, loop.index, new) for old, new in zip(loop.carried, parts, strict=True)
        ]
    return Parts(*(f.convert("fptrunc", part, element) for part in loop.carried))


def _unless(f: Function, rare: Value, usual: Parts, name: str, *operands: Parts) -> Parts:
    return Parts(*f.unless_all(rare, usual, lambda: libm(name, f, *operands)))


def _real(f: Function, like: Parts, value: float) -> Parts:
    return Parts(f.like(like.re, value), f.like(like.re, 0))


def _exceeds(f: Function, x: Value, limit: float) -> Value:
    """Whether the magnitude is above the limit, or NaN."""
    return f.compare("ugt", f.intrinsic("fabs", x), limit)


def select(f: Function, condition: Value, z: Parts, w: Parts) -> Parts:
    return Parts(f.select(condition, z.re, w.re), f.select(condition, z.im, w.im))


def equal(f: Function, z: Parts, w: Parts) -> Value:
    return f.binary("and", f.compare("oeq", z.re, w.re), f.compare("oeq", z.im, w.im))


def not_equal(f: Function, z: Parts, w: Parts) -> Value:
    return f.binary("or", f.compare("une", z.re, w.re), f.compare("une", z.im, w.im))


def is_nonzero(f: Function, z: Parts) -> Value:
    return not_equal(f, z, _real(f, z, 0))


def add(f: Function, z: Parts, w: Parts) -> Parts:
    return Parts(f.add(z.re, w.re), f.add(z.im, w.im))


def sub(f: Function, z: Parts, w: Parts) -> Parts:
    return Parts(f.sub(z.re, w.re), f.sub(z.im, w.im))


def neg(f: Function, z: Parts) -> Parts:
    return Parts(f.negate(z.re), f.negate(z.im))


def conjugate(f: Function, z: Parts) -> Parts:
    return Parts(z.re, f.negate(z.im))


def mul(f: Function, z: Parts, w: Parts) -> Parts:
    re = f.sub(f.mul(z.re, w.re), f.mul(z.im, w.im))
    return Parts(re, f.add(f.mul(z.re, w.im), f.mul(z.im, w.re)))


def mul_no_nan(f: Function, z: Parts, w: Parts) -> Parts:
    neither_is_zero = f.binary("and", is_nonzero(f, z), is_nonzero(f, w))
    return select(f, neither_is_zero, mul(f, z, w), _real(f, z, 0))


def div(f: Function, z: Parts, w: Parts) -> Parts:
    """Smith's method, which divides through by the larger part of `w` and so squares nothing."""
    steep = f.compare("ult", f.intrinsic("fabs", w.re), f.intrinsic("fabs", w.im))
    large, small = select(f, steep, Parts(w.im, w.re), w)
    ratio = f.binary("fdiv", small, large)
    flat_top = Parts(f.add(z.re, f.mul(z.im, ratio)), f.sub(z.im, f.mul(z.re, ratio)))
    steep_top = Parts(f.add(f.mul(z.re, ratio), z.im), f.sub(f.mul(z.im, ratio), z.re))
    nonzero = is_nonzero(f, w)
    top = select(f, nonzero, select(f, steep, steep_top, flat_top), z)
    bottom = f.select(nonzero, f.add(large, f.mul(small, ratio)), 0)
    return Parts(f.binary("fdiv", top.re, bottom), f.binary("fdiv", top.im, bottom))


def absolute(f: Function, z: Parts) -> Value:
    return vector_math.hypot(f, *z)


def _is_extreme(f: Function, radius: Value) -> Value:
    """Whether a magnitude is near either end of the range, but for 0."""
    limit = 2.0 ** (FORMATS[radius.element].bias - 4)
    tiny = f.binary("and", f.compare("olt", radius, 1 / limit), f.compare("ogt", radius, 0))
    return f.binary("or", tiny, f.compare("ugt", radius, limit))


def sqrt(f: Function, z: Parts) -> Parts:
    """Finds the larger part first, by a sum that cannot cancel."""
    radius = absolute(f, z)
    large = f.intrinsic("sqrt", f.mul(f.add(radius, f.intrinsic("fabs", z.re)), 0.5))
    small = f.binary("fdiv", f.intrinsic("fabs", z.im), f.add(large, large))
    small = f.select(f.compare("oeq", radius, 0), 0, small)
    re, im = select(f, f.compare("olt", z.re, 0), Parts(small, large), Parts(large, small))
    usual = Parts(re, f.intrinsic("copysign", im, z.im))
    return _unless(f, _is_extreme(f, radius), usual, "sqrt", z)


def rsqrt(f: Function, z: Parts) -> Parts:
    return div(f, _real(f, z, 1), sqrt(f, z))


def _is_far(f: Function, z: Parts, growth: Value) -> Value:
    """Whether exp(growth) may overflow, or the angle is beyond `sine_and_cosine`."""
    too_large = f.compare("ugt", growth, vector_math.largest_exponent(growth))
    return f.binary("or", too_large, _exceeds(f, z.im, vector_math.largest_angle(z.im)))


def exp(f: Function, z: Parts) -> Parts:
    radius, (sine, cosine) = vector_math.exp(f, z.re), vector_math.sine_and_cosine(f, z.im)
    usual = Parts(f.mul(radius, cosine), f.mul(radius, sine))
    return _unless(f, _is_far(f, z, z.re), usual, "exp", z)


def expm1(f: Function, z: Parts) -> Parts:
    """Near 0, where exp(z) - 1 would cancel, it takes 1 - cos(y) as sin(y)^2 / (1 + cos(y))."""
    whole, (sine, cosine) = exp(f, z), vector_math.sine_and_cosine(f, z.im)
    drop = f.binary("fdiv", f.mul(sine, sine), f.add(cosine, 1))
    near = f.sub(f.mul(vector_math.expm1(f, z.re), cosine), drop)
    far = f.binary("or", _is_far(f, z, z.re), f.compare("olt", cosine, 0))
    return Parts(f.select(far, f.sub(whole.re, 1), near), whole.im)


def _squared_radius_minus_one(f: Function, z: Parts) -> Value:
    """For `z` near the unit circle, where the rounding errors of the squares matter."""
    squares = [f.mul(part, part) for part in z]
    errors = [f.intrinsic("fma", x, x, f.negate(s)) for x, s in zip(z, squares, strict=True)]
    large, small = vector_math.larger_and_smaller(f, *squares)
    share = f.select(f.compare("olt", large, 0.5), 0.5, f.like(large, 1))  # Subtracts exactly.
    rounded = f.add(f.sub(large, share), f.add(small, f.sub(share, 1)))
    error = f.add(*errors)  # The two may cancel `rounded`, so what their sum loses counts too.
    second = f.sub(error, errors[0])
    lost = f.add(f.sub(errors[0], f.sub(error, second)), f.sub(errors[1], second))
    return f.add(f.add(rounded, error), lost)


def log(f: Function, z: Parts) -> Parts:
    radius = absolute(f, z)
    near = f.mul(vector_math.log1p(f, _squared_radius_minus_one(f, z)), 0.5)
    re = f.select(_exceeds(f, f.sub(radius, 1.25), 0.75), vector_math.log(f, radius), near)
    usual = Parts(re, vector_math.moderate_atan2(f, z.im, z.re))
    return _unless(f, _is_extreme(f, radius), usual, "log", z)


def log1p(f: Function, z: Parts) -> Parts:
    """log(1 + z), plus the first-order effect of what rounding 1 + x lost."""
    rounded = Parts(f.add(z.re, 1), z.im)
    lost = div(f, Parts(f.sub(z.re, f.sub(rounded.re, 1)), f.like(z.re, 0)), rounded).re
    whole = log(f, rounded)
    return Parts(f.add(whole.re, f.select(f.compare("ord", lost, lost), lost, 0)), whole.im)


def sigmoid(f: Function, z: Parts) -> Parts:
    negative, one = f.compare("olt", z.re, 0), _real(f, z, 1)
    small = exp(f, select(f, negative, z, neg(f, z)))
    return div(f, select(f, negative, small, one), add(f, one, small))


def _sinh(f: Function, z: Parts) -> Parts:
    odd, even = vector_math.sinh_and_cosh(f, z.re)
    sine, cosine = vector_math.sine_and_cosine(f, z.im)
    return Parts(f.mul(odd, cosine), f.mul(even, sine))


def _cosh(f: Function, z: Parts) -> Parts:
    odd, even = vector_math.sinh_and_cosh(f, z.re)
    sine, cosine = vector_math.sine_and_cosine(f, z.im)
    return Parts(f.mul(even, cosine), f.mul(odd, sine))


def _tanh(f: Function, z: Parts) -> Parts:
    """Its denominator is a sum of squares, which does not cancel near the poles."""
    odd, even = vector_math.sinh_and_cosh(f, z.re)
    sine, cosine = vector_math.sine_and_cosine(f, z.im)
    bottom = f.add(f.mul(odd, odd), f.mul(cosine, cosine))
    tops = f.mul(odd, even), f.mul(sine, cosine)
    return Parts(*(f.binary("fdiv", top, bottom) for top in tops))


_Formula = Callable[[Function, Parts], Parts]


def _hyperbolic(formula: _Formula, name: str, f: Function, z: Parts) -> Parts:
    far = _is_far(f, z, f.mul(f.intrinsic("fabs", z.re), 2))
    return _unless(f, far, formula(f, z), name, z)


def _circular(formula: _Formula, name: str, f: Function, z: Parts) -> Parts:
    """From the hyperbolic function of i z. An odd function is then divided by i."""
    turned = Parts(f.negate(z.im), z.re)
    w = formula(f, turned)
    usual = w if formula is _cosh else Parts(w.im, f.negate(w.re))
    return _unless(f, _is_far(f, turned, f.mul(f.intrinsic("fabs", z.im), 2)), usual, name, z)


def _whole_power(f: Function, z: Parts, exponent: Value) -> Parts:
    """By repeated squaring. The first factor is taken as it is, since 1 * z is NaN at infinity."""
    count = f.convert("fptosi", f.intrinsic("fabs", exponent), "i32")
    result = _real(f, z, 1)
    for bit in range(_LARGEST_WHOLE_POWER.bit_length()):
        taken, started = (
            f.compare("ne", f.binary("and", count, mask), 0) for mask in (1 << bit, (1 << bit) - 1)
        )
        result = select(f, taken, select(f, started, mul(f, result, z), z), result)
        z = mul(f, z, z)
    return select(f, f.compare("olt", exponent, 0), div(f, _real(f, z, 1), result), result)


def power(f: Function, z: Parts, w: Parts) -> Parts:
    whole = Parts(f.intrinsic("rint", w.re), f.like(w.re, 0))
    general = f.binary("or", not_equal(f, w, whole), _exceeds(f, w.re, _LARGEST_WHOLE_POWER))
    result = _unless(f, general, _whole_power(f, z, f.select(general, 0, w.re)), "pow", z, w)
    of_zero = f.select(f.compare("ogt", w.re, 0), 0, f.like(w.re, math.nan))
    zero_base = f.binary("and", equal(f, z, _real(f, z, 0)), is_nonzero(f, w))
    return select(f, zero_base, Parts(of_zero, of_zero), result)


# Each with its cost in simple instructions. A function of complex operands gives Parts or a Value.
FUNCTIONS: dict[Elementwise, tuple[Callable[..., Parts | Value], int]] = {
    elementwise.add: (add, 2),
    elementwise.select: (select, 2),
    arithmetic.sub: (sub, 2),
    arithmetic.neg: (neg, 2),
    arithmetic.conjugate: (conjugate, 1),
    arithmetic.mul: (mul, 6),
    arithmetic.mul_no_nan: (mul_no_nan, 12),
    arithmetic.div: (div, 35),
    arithmetic.equal: (equal, 3),
    arithmetic.not_equal: (not_equal, 3),
    arithmetic.absolute: (absolute, 22),
    transcendental.sqrt: (sqrt, 50),
    transcendental.rsqrt: (rsqrt, 85),
    transcendental.exp: (exp, 60),
    transcendental.expm1: (expm1, 120),
    transcendental.log: (log, 150),
    transcendental.log1p: (log1p, 190),
    transcendental.sigmoid: (sigmoid, 100),
    transcendental.sin: (functools.partial(_circular, _sinh, "sin"), 80),
    transcendental.cos: (functools.partial(_circular, _cosh, "cos"), 80),
    transcendental.tanh: (functools.partial(_hyperbolic, _tanh, "tanh"), 95),
    transcendental.power: (power, 190),
    special.tan: (functools.partial(_circular, _tanh, "tan"), 95),
    special.sinh: (functools.partial(_hyperbolic, _sinh, "sinh"), 80),
    special.cosh: (functools.partial(_hyperbolic, _cosh, "cosh"), 80),
    **{
        p: (functools.partial(libm, p.name), 190)
        for p in (
            special.asin,
            special.acos,
            special.atan,
            special.asinh,
            special.acosh,
            special.atanh,
        )
    },
}
