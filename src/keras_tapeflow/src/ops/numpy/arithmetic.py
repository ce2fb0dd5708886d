"""Elementwise arithmetic and rounding."""

import math
from collections.abc import Callable

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.factories import binary, unary
from keras_tapeflow.src.ops.numpy.logic import signbit
from keras_tapeflow.src.ops.promotion import (
    as_dtype,
    in_float32,
    inexact,
    is_inexact,
    numeric,
    operand,
    precise,
    promote,
    with_bools,
)

add = binary(tf.add)
subtract = binary(tf.subtract)
multiply = binary(tf.multiply)
divide = true_divide = binary(tf.divide, inexact)
divide_no_nan = binary(tf.math.divide_no_nan, inexact)
floor_divide = binary(tf.math.floordiv, numeric)
mod = binary(tf.math.floormod, numeric)
fmod = binary(tf.truncatemod, numeric)
maximum = binary(tf.maximum)
minimum = binary(tf.minimum)
float_power = binary(tf.pow, inexact)
nextafter = binary(tf.math.nextafter, inexact)

negative = unary(tf.negative)
reciprocal = unary(tf.math.reciprocal, inexact)
square = unary(tf.square, numeric)
sign = unary(tf.sign)
absolute = abs = unary(lambda x: with_bools(tf.abs, x))
fabs = unary(tf.abs, inexact)
floor = unary(tf.floor, inexact)
ceil = unary(tf.math.ceil, inexact)

real = unary(lambda x: tf.math.real(x) if x.dtype.is_complex else x)
imag = unary(lambda x: tf.math.imag(x) if x.dtype.is_complex else tf.zeros_like(x))
conjugate = conj = unary(lambda x: tf.math.conj(x) if x.dtype.is_complex else x)
angle = unary(tf.math.angle, inexact)


def power(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    base, exponent = promote(x1, x2, rule=numeric)
    # Given a plain number, `pow` can multiply instead.
    return tf.pow(base, x2 if type(x2) in (int, float) else exponent)


def _skipping_nan(
    choose: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    def compute(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return choose(tf.where(tf.equal(x, x), x, y), tf.where(tf.equal(y, y), y, x))

    return compute


fmax = binary(_skipping_nan(tf.maximum))
fmin = binary(_skipping_nan(tf.minimum))


def _copysign(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(signbit(x), signbit(y)), x, -x)


def _heaviside(x: tf.Tensor, at_zero: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(x, 0), at_zero, tf.maximum(tf.sign(x), 0))


copysign = binary(_copysign, inexact)
heaviside = binary(_heaviside, inexact)


def _gcd(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Euclid's algorithm, until every element is done."""
    if not x.dtype.is_integer:
        raise TypeError(f"Divisors and multiples take integers. Received: dtype={x.dtype.name}")

    def step(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        done = tf.equal(b, 0)
        return tf.where(done, a, b), tf.where(done, b, a % tf.maximum(b, 1))

    start = tf.abs(x) + tf.zeros_like(y), tf.abs(y) + tf.zeros_like(x)
    return tf.while_loop(lambda a, b: tf.reduce_any(b > 0), step, start)[0]


gcd = binary(_gcd)
lcm = binary(lambda x, y: tf.abs(x // tf.maximum(_gcd(x, y), 1) * y))


def ldexp(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    exponent = operand(x2, numeric)
    if not exponent.dtype.is_integer:
        raise TypeError(f"The exponent of `ldexp` must be an integer. Received: {exponent.dtype}")
    x = operand(x1, inexact)
    dtype = precise(x.dtype)
    # The power alone can overflow where the product does not, so it is applied in thirds.
    exponent = tf.cast(exponent, tf.int64)
    third = exponent // 3
    result = as_dtype(x, dtype)
    for part in (third, third, exponent - 2 * third):
        result = result * tf.pow(as_dtype(2, dtype), as_dtype(part, dtype))
    return tf.where(tf.equal(x, 0), x, as_dtype(result, x.dtype))


def clip(x: TensorLike, x_min: TensorLike | None, x_max: TensorLike | None) -> tf.Tensor:
    result = operand(x, numeric)
    for bound, limit in ((x_min, tf.maximum), (x_max, tf.minimum)):
        if bound is None:
            continue
        if is_inexact(result.dtype):
            result = limit(result, as_dtype(bound, result.dtype))
        elif isinstance(bound, int):  # It may lie beyond the range of the dtype.
            result = limit(result, min(max(bound, result.dtype.min), result.dtype.max))
        else:
            result, bound = promote(result, bound)
            result = limit(result, bound)
    return result


def _trunc(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x < 0, tf.math.ceil(x), tf.floor(x)) if x.dtype.is_floating else x


trunc = unary(_trunc)


def _round_scaled(x: tf.Tensor, decimals: int) -> tf.Tensor:
    # A positive power of ten is exact, where its reciprocal is not.
    if decimals > 0:
        return tf.round(x * 10.0**decimals) / 10.0**decimals
    return tf.round(x / 10.0**-decimals) * 10.0**-decimals


def round(x: TensorLike, decimals: int = 0) -> tf.Tensor:
    x = operand(x)
    if is_inexact(x.dtype):
        return in_float32(_round_scaled)(x, decimals) if decimals else tf.round(x)
    if decimals >= 0:
        return x
    return tf.cast(_round_scaled(tf.cast(x, tf.float64), decimals), x.dtype)


def nan_to_num(
    x: TensorLike, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> tf.Tensor:
    x = operand(x)
    if x.dtype.is_complex:
        parts = [nan_to_num(part, nan, posinf, neginf) for part in (real(x), imag(x))]
        return tf.complex(parts[0], parts[1])
    if not x.dtype.is_floating:
        return x
    result = x
    for found, value in (
        (tf.math.is_nan(x), nan),
        (tf.equal(x, math.inf), x.dtype.max if posinf is None else posinf),
        (tf.equal(x, -math.inf), x.dtype.min if neginf is None else neginf),
    ):
        result = tf.where(found, as_dtype(value, x.dtype), result)
    return result
