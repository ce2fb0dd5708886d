"""The Jacobian-vector product, which Keras lists under linear algebra."""

from collections.abc import Callable, Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import Nest, TensorLike
from keras_tapeflow.src.ops.promotion import as_dtype, operand


def jvp(
    fun: Callable[..., Nest[tf.Tensor]],
    primals: Sequence[Nest[TensorLike]],
    tangents: Sequence[Nest[TensorLike]],
    has_aux: bool = False,
) -> tuple[Nest[tf.Tensor], ...]:
    points = tf.nest.map_structure(operand, tuple(primals))
    directions = tf.nest.map_structure(lambda x, t: as_dtype(t, x.dtype), points, tuple(tangents))
    return tf.func.jvp(fun, points, directions, has_aux=has_aux)
