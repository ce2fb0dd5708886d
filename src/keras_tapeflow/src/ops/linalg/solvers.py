"""Inverses, determinants, ranks and linear systems."""

from collections.abc import Callable

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.promotion import as_dtype, inexact, operand, promote
from keras_tapeflow.src.ops.shapes import larger, size_of


def det(x: TensorLike) -> tf.Tensor:
    return tf.linalg.det(operand(x, inexact))


def inv(x: TensorLike) -> tf.Tensor:
    return tf.linalg.inv(operand(x, inexact))


def pinv(x: TensorLike, rcond: TensorLike | None = None) -> tf.Tensor:
    x = operand(x, inexact)
    return tf.linalg.pinv(x, None if rcond is None else as_dtype(rcond, x.dtype.real_dtype))


def matrix_rank(x: TensorLike, tol: TensorLike | None = None) -> tf.Tensor:
    x = operand(x, inexact)
    if len(x.shape) < 2:
        raise ValueError(f"Expected input to have rank >= 2. Received: x.shape={x.shape}")
    threshold = None if tol is None else as_dtype(tol, x.dtype.real_dtype)[..., None]
    return tf.linalg.matrix_rank(x, threshold)


def _identity_like(a: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(tf.eye(size_of(a, -1), dtype=a.dtype), tf.shape(a))


def cholesky_inverse(x: TensorLike, upper: bool = False) -> tf.Tensor:
    factor = operand(x, inexact)
    lower = tf.linalg.adjoint(factor) if upper else factor
    return tf.linalg.cholesky_solve(lower, _identity_like(lower))


def matrix_power(x: TensorLike, n: int) -> tf.Tensor:
    base = inv(x) if n < 0 else operand(x)
    if not n:
        return _identity_like(base)
    result = base
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _solve_with(
    solver: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], a: TensorLike, b: TensorLike
) -> tf.Tensor:
    """Lets a solver for matrices take vectors on the right too."""
    a, b = promote(a, b, rule=inexact)
    if len(b.shape) in (1, len(a.shape) - 1):
        return solver(a, b[..., None])[..., 0]
    return solver(a, b)


def solve(a: TensorLike, b: TensorLike) -> tf.Tensor:
    return _solve_with(tf.linalg.solve, a, b)


def solve_triangular(a: TensorLike, b: TensorLike, lower: bool = False) -> tf.Tensor:
    return _solve_with(lambda a, b: tf.linalg.triangular_solve(a, b, lower), a, b)


def lstsq(a: TensorLike, b: TensorLike, rcond: float | None = None) -> tf.Tensor:
    def shortest(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        real = a.dtype.real_dtype
        epsilon = tf.math.nextafter(tf.ones([], real), 2) - 1
        if rcond is None:
            cutoff = epsilon * tf.cast(larger(size_of(a, -2), size_of(a, -1)), real)
        else:
            cutoff = tf.where(as_dtype(rcond, real) < 0, epsilon, as_dtype(rcond, real))
        return tf.linalg.pinv(a, cutoff) @ b

    return _solve_with(shortest, a, b)
