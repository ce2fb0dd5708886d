"""Roots, exponentials, logarithms, and the trigonometric functions."""

import math

import tapeflow as tf
from keras_tapeflow.src.ops.factories import binary, unary
from keras_tapeflow.src.ops.promotion import as_dtype, in_float32, inexact, precise

sqrt = unary(tf.sqrt, inexact)
exp = unary(tf.exp, inexact)
exp2 = unary(lambda x: tf.pow(as_dtype(2, x.dtype), x), inexact)
expm1 = unary(tf.math.expm1, inexact)
log = unary(tf.math.log, inexact)
log1p = unary(tf.math.log1p, inexact)
log2 = unary(in_float32(lambda x: tf.math.log(x) / math.log(2)), inexact)
log10 = unary(in_float32(lambda x: tf.math.log(x) / math.log(10)), inexact)

sin = unary(tf.sin, inexact)
cos = unary(tf.cos, inexact)
tan = unary(tf.tan, inexact)
sinh = unary(tf.sinh, inexact)
cosh = unary(tf.cosh, inexact)
tanh = unary(tf.tanh, inexact)
arcsin = unary(tf.asin, inexact)
arccos = unary(tf.acos, inexact)
arctan = unary(tf.atan, inexact)
arcsinh = unary(tf.asinh, inexact)
arccosh = unary(tf.acosh, inexact)
arctanh = unary(tf.atanh, inexact)
arctan2 = binary(tf.atan2, inexact)
deg2rad = unary(in_float32(lambda x: x * (math.pi / 180)), inexact)
rad2deg = unary(in_float32(lambda x: x * (180 / math.pi)), inexact)
i0 = unary(tf.math.bessel_i0, inexact)

# The series of sin(t) / t in powers of t², highest first. It is exact to float64 for |t| < 1.
_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(10))]


def _sinc(x: tf.Tensor) -> tf.Tensor:
    # Near 0 the derivatives of the quotient cancel, and at 0 they do not exist.
    t = math.pi * x
    near = tf.abs(t) < 1
    series = tf.math.polyval(_SINC_SERIES, tf.square(tf.where(near, t, 0)))
    far = tf.where(near, 1, t)
    return tf.where(near, series, tf.sin(far) / far)


def _cbrt(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x < 0, -tf.pow(-x, 1 / 3), tf.pow(x, 1 / 3))


def _hypot(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    # Scaling by the larger side keeps the squares in range.
    y = as_dtype(y, x.dtype)
    scale = tf.stop_gradient(tf.maximum(tf.abs(x), tf.abs(y)))
    scale = tf.where(scale > 0, scale, 1)
    length = scale * tf.sqrt(tf.square(x / scale) + tf.square(y / scale))
    return tf.where(tf.math.is_inf(x) | tf.math.is_inf(y), math.inf, length)


def _logaddexp(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    # One mask picks both terms, so that derivatives of every order are right at a tie.
    y = as_dtype(y, x.dtype)
    first = x > y
    high, low = tf.where(first, x, y), tf.where(first, y, x)
    return tf.where(tf.math.is_inf(high), tf.maximum(x, y), high + tf.math.softplus(low - high))


def _logaddexp2(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return _logaddexp(x * math.log(2), as_dtype(y, precise(y.dtype)) * math.log(2)) / math.log(2)


sinc = unary(in_float32(_sinc), inexact)
cbrt = unary(in_float32(_cbrt), inexact)
hypot = binary(in_float32(_hypot), inexact)
logaddexp = binary(in_float32(_logaddexp), inexact)
logaddexp2 = binary(in_float32(_logaddexp2), inexact)
