"""Special functions, and other formulas that NumPy lacks."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.factories import binary, unary
from keras_tapeflow.src.ops.promotion import in_float32, inexact, operand, promote
from keras_tapeflow.src.ops.shapes import Axes

rsqrt = unary(tf.math.rsqrt, inexact)
erf = unary(tf.math.erf, inexact)
erfc = unary(tf.math.erfc, inexact)
erfinv = unary(tf.math.erfinv, inexact)
lgamma = unary(tf.math.lgamma, inexact)
gammainc = binary(tf.math.igamma, inexact)
logdet = unary(lambda x: tf.linalg.slogdet(x)[1], inexact)


def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> tf.Tensor:
    return tf.reduce_logsumexp(operand(x, inexact), axis, keepdims)


def cdist(x: TensorLike, y: TensorLike) -> tf.Tensor:
    x, y = promote(x, y, rule=inexact)
    if min(len(x.shape), len(y.shape)) < 2:
        raise ValueError(f"`cdist` inputs must have rank >= 2. Received: {x.shape} and {y.shape}")
    if not x.shape[-1:].is_compatible_with(y.shape[-1:]):
        raise ValueError(f"Last dimension of inputs to `cdist` must match: {x.shape}, {y.shape}")
    return in_float32(tf.norm)(x[..., :, None, :] - y[..., None, :, :], axis=-1)
