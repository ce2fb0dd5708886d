"""Functions of floats that ONNX lacks, or that runtimes have for float32 alone.

Each keeps its relative accuracy near zero and in its tails, as the primitive does.
"""

import functools
import math
from collections.abc import Callable, Sequence

import scipy.special
from numpy.polynomial import chebyshev

from tapeflow._src.backends.onnx.builder import Builder, Value
from tapeflow._src.ir import dtypes

Function = Callable[[Builder, Value], Value]
_ERFC_CENTER = 3.75  # The x that is mapped to the middle of the interval of the fit.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _with_sign(b: Builder, magnitude: Value, x: Value) -> Value:
    return b.where(x < 0, -magnitude, magnitude)


def _in_float64(operator: str) -> Callable[[Function], Function]:
    """Uses a formula for float64, and ONNX's own operator otherwise."""
    return lambda formula: (
        lambda b, x: formula(b, x) if x.dtype is dtypes.float64 else b.op(operator, x)
    )


def rsqrt(b: Builder, x: Value) -> Value:
    return 1 / b.op("Sqrt", x)


def trunc(b: Builder, x: Value) -> Value:
    return b.where(x < 0, b.op("Ceil", x), b.op("Floor", x))


def sigmoid(b: Builder, x: Value) -> Value:
    """ONNX Runtime's Sigmoid has no correct digit below 1e-7, which a logarithm would show."""
    return 1 / (1 + b.op("Exp", -x))


def log1p(b: Builder, x: Value) -> Value:
    rounded = x + 1  # The quotient below undoes this rounding.
    result = b.op("Log", rounded) * (x / (rounded - 1))
    return b.where(rounded.equals(1) | x.equals(math.inf), x, result)


def expm1(b: Builder, x: Value) -> Value:
    terms = 15 if x.dtype is dtypes.float64 else 8
    series = x * _polynomial(x, [1 / math.factorial(n + 1) for n in range(terms)])
    return b.where(abs(x) < 0.5, series, b.op("Exp", x) - 1)


@functools.cache
def _erfc_coefficients(degree: int) -> list[float]:
    """Fits (1 + 2x) exp(x^2) erfc(x), which is smooth and near 1 for all positive x."""
    t = chebyshev.chebpts1(degree + 1)
    x = _ERFC_CENTER * (1 + t) / (1 - t)
    return list(
        chebyshev.cheb2poly(chebyshev.chebfit(t, (1 + 2 * x) * scipy.special.erfcx(x), degree))
    )


def erfc(b: Builder, x: Value) -> Value:
    size = b.op("Min", abs(x), 30)  # Beyond it, the result underflows.
    coefficients = _erfc_coefficients(22 if x.dtype is dtypes.float64 else 10)
    fit = _polynomial((size - _ERFC_CENTER) / (size + _ERFC_CENTER), coefficients)
    tail = fit / (1 + 2 * size) * b.op("Exp", -(x * x))
    return b.where(x < 0, 2 - tail, tail)


@_in_float64("Erf")
def erf(b: Builder, x: Value) -> Value:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    series = x * (2 / math.sqrt(math.pi)) * _polynomial(x * x, terms)
    return b.where(abs(x) < 0.5, series, _with_sign(b, 1 - erfc(b, abs(x)), x))


@_in_float64("Tan")
def tan(b: Builder, x: Value) -> Value:
    return b.op("Sin", x) / b.op("Cos", x)


@_in_float64("Atan")
def atan(b: Builder, x: Value) -> Value:
    """Corrects the angle in float32 by the tangent of its error."""
    x = b.where(abs(x) > 1e30, b.op("Sign", x) * 1e30, x)
    angle = b.cast(b.op("Atan", b.cast(x, dtypes.float32)), x.dtype)
    sine, cosine = b.op("Sin", angle), b.op("Cos", angle)
    return angle + (x * cosine - sine) / (cosine + x * sine)


@_in_float64("Asin")
def asin(b: Builder, x: Value) -> Value:
    return atan(b, x / b.op("Sqrt", (1 - x) * (1 + x)))


@_in_float64("Acos")
def acos(b: Builder, x: Value) -> Value:
    return 2 * atan(b, b.op("Sqrt", (1 - x) / (1 + x)))


@_in_float64("Cosh")
def cosh(b: Builder, x: Value) -> Value:
    root = b.op("Exp", abs(x) / 2)  # Its square would overflow before the result does.
    return root / 2 * root + 0.5 / root / root


@_in_float64("Sinh")
def sinh(b: Builder, x: Value) -> Value:
    return b.op("Tanh", x) * cosh(b, x)


def _unless_huge(b: Builder, x: Value, result: Value) -> Value:
    """Where squares could overflow, both inverse functions are log(2x)."""
    return b.where(x > 1e9, b.op("Log", x) + math.log(2), result)


@_in_float64("Asinh")
def asinh(b: Builder, x: Value) -> Value:
    result = log1p(b, abs(x) + x * x / (1 + b.op("Sqrt", 1 + x * x)))
    return _with_sign(b, _unless_huge(b, abs(x), result), x)


@_in_float64("Acosh")
def acosh(b: Builder, x: Value) -> Value:
    return _unless_huge(b, x, log1p(b, x - 1 + b.op("Sqrt", x - 1) * b.op("Sqrt", x + 1)))


@_in_float64("Atanh")
def atanh(b: Builder, x: Value) -> Value:
    return _with_sign(b, log1p(b, 2 * abs(x) / (1 - abs(x))) / 2, x)


def atan2(b: Builder, y: Value, x: Value) -> Value:
    # Two zeros or two infinities have no quotient. A reciprocal tells -0 from 0.
    diagonal = b.cast(abs(x) > 0, x.dtype)
    angle = atan(b, b.where(abs(x).equals(abs(y)), diagonal, abs(y / x)))
    angle = b.where(x + 1 / x < 0, math.pi - angle, angle)
    return angle * (1 - 2 * b.cast(y + 1 / y < 0, y.dtype))


def hypot(b: Builder, x: Value, y: Value) -> Value:
    large, small = b.op("Max", abs(x), abs(y)), b.op("Min", abs(x), abs(y))
    ratio = b.where(large.equals(0), 0, small / large)
    infinite = abs(x).equals(math.inf) | abs(y).equals(math.inf)
    return b.where(infinite, math.inf, large * b.op("Sqrt", 1 + ratio * ratio))
