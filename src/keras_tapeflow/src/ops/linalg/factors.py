"""Decompositions of matrices."""

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import inexact, operand
from keras_tapeflow.src.ops.shapes import size_of, sizes_of, smaller


def cholesky(x: TensorLike, upper: bool = False) -> tf.Tensor:
    factor = tf.linalg.cholesky(operand(x, inexact))
    # The factor of such a matrix is NaN, and Keras promises an error.
    tf.debugging.Assert(
        tf.reduce_all(tf.equal(factor, factor)), ["The matrix is not positive definite."]
    )
    return tf.linalg.adjoint(factor) if upper else factor


def eig(x: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    values, vectors = tf.linalg.eig(operand(x, inexact))
    return values, vectors


def eigh(x: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    values, vectors = tf.linalg.eigh(operand(x, inexact))
    return tf.math.real(values), vectors


def qr(x: TensorLike, mode: str = "reduced") -> tuple[tf.Tensor, tf.Tensor]:
    if mode not in ("reduced", "complete"):
        raise ValueError(
            "`mode` argument value not supported. Expected one of {'reduced', 'complete'}. "
            f"Received: mode={mode}"
        )
    q, r = tf.linalg.qr(operand(x, inexact), full_matrices=mode == "complete")
    return q, r


def svd(
    x: TensorLike, full_matrices: bool = True, compute_uv: bool = True
) -> tf.Tensor | tuple[tf.Tensor, ...]:
    if not compute_uv:
        return tf.linalg.svd(operand(x, inexact), compute_uv=False)
    s, u, v = tf.linalg.svd(operand(x, inexact), full_matrices)
    return u, s, tf.linalg.adjoint(v)


def _eliminate(
    k: tf.Tensor, lu: tf.Tensor, pivots: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Swaps the row with the largest element of column k into row k, and clears those below."""
    batch = len(lu.shape) - 2
    rows, columns = tf.range(size_of(lu, -2)), tf.range(size_of(lu, -1))
    candidates = tf.where(rows >= k, tf.abs(tf.gather(lu, k, axis=-1)), -1)
    pivot = tf.argmax(candidates, -1, output_type=tf.int32)[..., None]
    order = tf.where(tf.equal(rows, k), pivot, tf.where(tf.equal(rows, pivot), k, rows))
    lu = tf.gather(lu, order, axis=batch, batch_dims=batch)
    row = tf.gather(lu, k, axis=-2)[..., None, :]
    column = tf.gather(lu, k, axis=-1)[..., None]
    multipliers = tf.math.divide_no_nan(column, tf.gather(row, k, axis=-1)[..., None])
    below = tf.where(tf.equal(columns, k), multipliers, lu - multipliers * row)
    lu = tf.where((rows[:, None] > k) & (columns >= k), below, lu)
    return k + 1, lu, tf.where(tf.equal(tf.range(size_of(pivots, -1)), k), pivot, pivots)


def lu_factor(x: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives LAPACK's row swaps, for singular and oblong matrices too. `tf.linalg.lu` does not."""
    x = operand(x, inexact)
    steps = smaller(size_of(x, -2), size_of(x, -1))
    pivots = tf.zeros([*sizes_of(x)[:-2], steps], tf.int32)
    _, lu, pivots = tf.while_loop(lambda k, *_: k < steps, _eliminate, (tf.constant(0), x, pivots))
    return lu, pivots
