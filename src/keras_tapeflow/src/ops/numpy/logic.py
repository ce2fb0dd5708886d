"""Comparisons, tests of values, and the logic of bools and of bits."""

import math
from collections.abc import Callable
from typing import Protocol

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.factories import Unary, binary, unary
from keras_tapeflow.src.ops.promotion import Rule, is_inexact, numeric, operand, promote, same

equal = binary(tf.equal)
not_equal = binary(tf.not_equal)
less = binary(tf.less)
less_equal = binary(tf.less_equal)
greater = binary(tf.greater)
greater_equal = binary(tf.greater_equal)


def truth(x: TensorLike) -> tf.Tensor:
    """Where `x` is not zero."""
    return operand(x, lambda dtype: tf.bool)


def logical_and(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    return tf.logical_and(truth(x1), truth(x2))


def logical_or(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    return tf.logical_or(truth(x1), truth(x2))


def logical_xor(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    return tf.math.logical_xor(truth(x1), truth(x2))


def logical_not(x: TensorLike) -> tf.Tensor:
    return tf.logical_not(truth(x))


class _Bitwise(Protocol):
    def __call__(self, x: TensorLike, y: TensorLike) -> tf.Tensor: ...


def _bitwise(compute: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], rule: Rule = same) -> _Bitwise:
    """Like `binary`, with the names that Keras gives these operands."""
    apply = binary(compute, rule)

    def function(x: TensorLike, y: TensorLike) -> tf.Tensor:
        return apply(x, y)

    return function


def _left_shift(x: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    # tapeflow clamps the count, as TensorFlow does. NumPy shifts every bit out.
    return tf.where(count < 8 * x.dtype.size, tf.bitwise.left_shift(x, count), 0)


def _right_shift(x: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.where((count < 8 * x.dtype.size) | (x < 0), tf.bitwise.right_shift(x, count), 0)


bitwise_and = _bitwise(tf.bitwise.bitwise_and)
bitwise_or = _bitwise(tf.bitwise.bitwise_or)
bitwise_xor = _bitwise(tf.bitwise.bitwise_xor)
bitwise_left_shift = left_shift = _bitwise(_left_shift, numeric)
bitwise_right_shift = right_shift = _bitwise(_right_shift, numeric)
bitwise_invert = bitwise_not = unary(lambda x: ~x)


def _float_test(test: Callable[[tf.Tensor], tf.Tensor]) -> Unary:
    """The op for a test that no integer passes, and a complex number passes by either part."""

    def compute(x: tf.Tensor) -> tf.Tensor:
        if x.dtype.is_complex:
            return test(tf.math.real(x)) | test(tf.math.imag(x))
        return test(x) if x.dtype.is_floating else tf.zeros_like(x, tf.bool)

    return unary(compute)


isnan = _float_test(tf.math.is_nan)
isinf = _float_test(tf.math.is_inf)
isposinf = _float_test(lambda x: tf.equal(x, math.inf))
isneginf = _float_test(lambda x: tf.equal(x, -math.inf))
isfinite = unary(lambda x: ~(isnan(x) | isinf(x)))


def isreal(x: TensorLike) -> tf.Tensor:
    x = operand(x)
    return tf.equal(tf.math.imag(x), 0) if x.dtype.is_complex else tf.ones_like(x, tf.bool)


def signbit(x: TensorLike) -> tf.Tensor:
    x = operand(x, numeric)
    # The bits tell -0.0 from 0.0, which no comparison does.
    return (tf.bitcast(x, f"int{8 * x.dtype.size}") if is_inexact(x.dtype) else x) < 0


def isclose(
    x1: TensorLike, x2: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> tf.Tensor:
    x, y = promote(x1, x2, rule=lambda dtype: dtype if is_inexact(dtype) else tf.float64)
    close = (tf.abs(x - y) <= atol + rtol * tf.abs(y)) & isfinite(y) | tf.equal(x, y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def allclose(
    x1: TensorLike, x2: TensorLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> tf.Tensor:
    return tf.reduce_all(isclose(x1, x2, rtol, atol, equal_nan))
