"""Special functions in kernels.

The common ones are vector code that works in float64, whose spare digits make a plain formula
accurate for float32. In float64 itself they call SciPy or the C library, as the rare ones do.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from tapeflow._src.backends.cpu import scipy_functions
from tapeflow._src.backends.cpu.ir import Function, Value
from tapeflow._src.backends.cpu.vector_math import exp, log, polynomial, sine_and_cosine
from tapeflow._src.primitives import gamma, special, transcendental
from tapeflow._src.primitives.elementwise import Elementwise

_Formula = Callable[..., Value]

_SHIFT = 12  # From here on, the asymptotic series below are exact to rounding.
# The Bernoulli numbers B2, B4 and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)


def _in_double(formula: _Formula, f: Function, *operands: Value) -> Value:
    result = formula(f, *(f.convert("fpext", x, "double") for x in operands))
    return f.convert("fptrunc", result, operands[0].element)


def _reciprocal(f: Function, x: Value) -> Value:
    return f.binary("fdiv", f.like(x, 1), x)


def _whole_power(f: Function, x: Value, exponent: int) -> Value:
    return functools.reduce(f.mul, [x] * exponent)


def _is_whole(f: Function, x: Value) -> Value:
    return f.compare("oeq", x, f.intrinsic("rint", x))


def power(f: Function, x: Value, y: Value) -> Value:
    if x.element == "double":
        return f.libm("pow", x, y)
    size = _in_double(lambda f, x, y: exp(f, f.mul(y, log(f, f.intrinsic("fabs", x)))), f, x, y)
    whole = _is_whole(f, y)
    odd = f.binary("xor", whole, _is_whole(f, f.mul(y, 0.5)))
    signed = f.select(f.binary("and", whole, odd), f.intrinsic("copysign", size, x), size)
    usual = f.select(whole, signed, f.select(f.compare("olt", x, 0), math.nan, size))
    rare = f.binary("or", f.compare("uno", size, size), f.compare("oeq", x, -math.inf))
    return f.unless(rare, usual, lambda: f.libm("pow", x, y))


def _is_not_positive_and_finite(f: Function, x: Value) -> Value:
    return f.binary("or", f.compare("ule", x, 0), f.compare("oeq", x, math.inf))


def _positive_lgamma(f: Function, x: Value) -> Value:
    """Stirling's series, after the recurrence has moved a small argument up."""
    small = f.compare("olt", x, _SHIFT)
    product = functools.reduce(f.mul, [f.add(x, k) for k in range(_SHIFT)])
    moved = f.select(small, f.add(x, _SHIFT), x)
    inverse = _reciprocal(f, moved)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    series = polynomial(f, f.mul(inverse, inverse), terms)
    rest = f.sub(f.fma(inverse, series, math.log(2 * math.pi) / 2), moved)
    result = f.fma(f.sub(moved, 0.5), log(f, moved), rest)
    root = f.binary("or", f.compare("oeq", x, 1), f.compare("oeq", x, 2))
    return f.select(root, 0, f.sub(result, log(f, f.select(small, product, 1))))


def lgamma(f: Function, x: Value) -> Value:
    if x.element == "double":
        return f.libm("lgamma", x)
    usual = _in_double(_positive_lgamma, f, x)
    return f.unless(_is_not_positive_and_finite(f, x), usual, lambda: f.libm("lgamma", x))


def _first_terms(f: Function, x: Value, exponent: int) -> Value:
    """The sum of (x + k) ** -exponent for k below _SHIFT, over a common denominator."""
    top, bottom = f.like(x, 1), _whole_power(f, x, exponent)
    for k in range(1, _SHIFT):
        term = _whole_power(f, f.add(x, k), exponent)
        top, bottom = f.fma(top, term, bottom), f.mul(bottom, term)
    return f.binary("fdiv", top, bottom)


def _positive_polygamma(order: int, f: Function, x: Value) -> Value:
    """The derivatives of Stirling's series, in the same way. Order 0 is digamma."""
    small, scale = f.compare("olt", x, _SHIFT), math.factorial(order)
    moved = f.select(small, f.add(x, _SHIFT), x)
    inverse = _reciprocal(f, moved)
    terms = [
        b * math.factorial(2 * k + order - 1) / math.factorial(2 * k)
        for k, b in enumerate(_BERNOULLI, 1)
    ]
    series = f.fma(inverse, polynomial(f, f.mul(inverse, inverse), terms), scale / 2)
    if order:
        tail = f.mul(f.fma(inverse, series, scale / order), _whole_power(f, inverse, order))
    else:
        tail = f.fma(inverse, series, f.negate(log(f, moved)))
    total = f.fma(f.select(small, _first_terms(f, x, order + 1), 0), scale, tail)
    return total if order % 2 else f.negate(total)


def digamma(f: Function, x: Value) -> Value:
    call = functools.partial(scipy_functions.call, "psi", f, x)
    if x.element == "double":
        return call()
    usual = _in_double(functools.partial(_positive_polygamma, 0), f, x)
    return f.unless(_is_not_positive_and_finite(f, x), usual, call)


def _cotangent_derivative(order: int, f: Function, x: Value) -> Value:
    """A derivative of pi cot(pi x), which is a polynomial in the cotangent."""
    terms = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        terms = terms.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    fraction = f.sub(x, f.intrinsic("rint", x))
    distance = f.intrinsic("fabs", fraction)
    sine, cosine = (
        sine_and_cosine(f, f.mul(turns, math.pi))[0]
        for turns in (fraction, f.sub(f.like(x, 0.5), distance))
    )
    return polynomial(f, f.binary("fdiv", cosine, sine), list(terms.coef))


def _polygamma(order: int, f: Function, x: Value) -> Value:
    """Reflects an argument that is not positive. At a pole it is the limit from above."""
    reflects = f.compare("ole", x, 0)
    usual = _positive_polygamma(order, f, f.select(reflects, f.sub(f.like(x, 1), x), x))

    def reflected() -> Value:
        result = f.sub(f.mul(usual, (-1) ** order), _cotangent_derivative(order, f, x))
        return f.select(_is_whole(f, x), -((-1) ** order) * math.inf, result)

    return f.unless(reflects, usual, reflected)


_DEEPEST_TAIL, _TAIL_OFFSET = 104, 4  # The first is beyond -log of the least float32.


@functools.cache
def _inverse_erf_terms() -> "np.polynomial.Polynomial":
    """A polynomial in u = 1 / sqrt(4 - log(1 - x^2)) that follows u erfinv(x) / x."""
    import statistics  # Like np.polynomial, it would slow the first op of every process.

    low, high = (_DEEPEST_TAIL + _TAIL_OFFSET) ** -0.5, _TAIL_OFFSET**-0.5
    u = (low + high + (high - low) * np.cos(np.linspace(0, np.pi, 129)[1::2])) / 2
    depth = u**-2 - _TAIL_OFFSET
    x = np.sqrt(-np.expm1(-depth))
    quantiles = [statistics.NormalDist().inv_cdf(p) for p in np.exp(-depth) / (1 + x) / 2]
    return np.polynomial.Polynomial.fit(u, -u * quantiles / math.sqrt(2) / x, 22)


def _inverse_erf(f: Function, x: Value, below: Value, above: Value) -> Value:
    """Takes x, 1 - x and 1 + x, each without loss."""
    terms, room = _inverse_erf_terms(), f.mul(below, above)
    root = f.intrinsic("sqrt", f.sub(f.like(x, _TAIL_OFFSET), log(f, room)))
    offset, scale = terms.mapparms()
    fitted = polynomial(f, f.fma(_reciprocal(f, root), scale, offset), list(terms.coef))
    return f.mul(x, f.select(f.compare("oeq", room, 0), math.inf, f.mul(root, fitted)))


def _erfinv(f: Function, x: Value) -> Value:
    return _inverse_erf(f, x, f.sub(f.like(x, 1), x), f.add(x, 1))


def _erfcinv(f: Function, x: Value) -> Value:
    return _inverse_erf(f, f.sub(f.like(x, 1), x), x, f.sub(f.like(x, 2), x))


def _ndtri(f: Function, p: Value) -> Value:
    twice = f.add(p, p)
    return f.mul(_inverse_erf(f, f.sub(twice, 1), f.sub(f.like(p, 2), twice), twice), math.sqrt(2))


def _quantile(formula: _Formula, name: str, f: Function, x: Value) -> Value:
    return scipy_functions.call(name, f, x) if x.element == "double" else _in_double(formula, f, x)


def _incomplete_gamma(name: str, f: Function, a: Value, x: Value) -> Value:
    return f.select(f.compare("ogt", a, 0), scipy_functions.call(name, f, a, x), math.nan)


def _bessel(order: int, scaled: bool, f: Function, x: Value) -> Value:
    suffix = "e" if scaled else ""
    if order < 2:
        return scipy_functions.call(f"i{order}{suffix}", f, x)
    return scipy_functions.call(f"iv{suffix}", f, f.like(x, order), x)


_CALL = 190  # The cost of a call for each lane.
# Each with its cost in simple instructions.
FUNCTIONS: dict[Elementwise, tuple[_Formula, int]] = {
    transcendental.power: (power, 100),
    gamma.lgamma: (lgamma, 150),
    gamma.digamma: (digamma, 150),
    **{
        primitive: (functools.partial(_in_double, functools.partial(_polygamma, order)), 150)
        for order, primitive in gamma.POLYGAMMAS.items()
    },
    special.erfinv: (functools.partial(_quantile, _erfinv, "erfinv"), 130),
    special.erfcinv: (functools.partial(_quantile, _erfcinv, "erfcinv"), 130),
    special.ndtri: (functools.partial(_quantile, _ndtri, "ndtri"), 130),
    gamma.igamma: (functools.partial(_incomplete_gamma, "gammainc"), _CALL),
    gamma.igammac: (functools.partial(_incomplete_gamma, "gammaincc"), _CALL),
    gamma.igamma_inverse: (functools.partial(scipy_functions.call, "gammaincinv"), _CALL),
    gamma.betainc: (functools.partial(scipy_functions.call, "betainc"), _CALL),
    # The orders that the first three derivatives of `bessel_i0` and `bessel_i1` need.
    **{
        special.bessel(order, scaled): (functools.partial(_bessel, order, scaled), _CALL)
        for order in range(5)
        for scaled in (False, True)
    },
}
