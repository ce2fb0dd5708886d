"""Products of vectors, matrices and tensors, and the determinant."""

import functools
from collections.abc import Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.arithmetic import conj, multiply
from keras_tapeflow.src.ops.promotion import inexact, operand, promote, with_bools
from keras_tapeflow.src.ops.shapes import (
    flatten,
    insert_axes,
    larger,
    move_axes,
    pad_axis,
    size_of,
    sizes_of,
    smaller,
)


def promote_factors(*values: TensorLike) -> list[tf.Tensor]:
    """Promotes the operands of a matrix product. Quantized layers count on int8 giving int32."""
    factors = promote(*values)
    if factors[0].dtype is tf.int8 and all(operand(value).dtype is tf.int8 for value in values):
        return [tf.cast(factor, tf.int32) for factor in factors]
    return factors


def matmul(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    a, b = promote_factors(x1, x2)
    if b.shape.rank == 1:
        return tensordot(a, b, 1)
    if a.shape.rank == 1:
        return tensordot(a, b, [[0], [-2]])
    return with_bools(tf.matmul, a, b)


def einsum(subscripts: str, *operands: TensorLike, **kwargs: str | bool) -> tf.Tensor:
    """The keywords tune other back ends' products, and change no result."""
    return with_bools(functools.partial(tf.einsum, subscripts), *promote_factors(*operands))


def tensordot(
    x1: TensorLike, x2: TensorLike, axes: int | Sequence[int | Sequence[int]] = 2
) -> tf.Tensor:
    return with_bools(lambda a, b: tf.tensordot(a, b, axes), *promote(x1, x2))


def dot(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    a, b = promote(x1, x2)
    if not (len(a.shape) and len(b.shape)):
        return multiply(a, b)
    return tensordot(a, b, [[-1], [-min(len(b.shape), 2)]])


def inner(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    a, b = promote(x1, x2)
    return tensordot(a, b, [[-1], [-1]]) if len(a.shape) and len(b.shape) else multiply(a, b)


def vdot(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    a, b = promote(x1, x2)
    return tensordot(conj(flatten(a)), flatten(b), 1)


def outer(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    a, b = promote(x1, x2)
    return multiply(flatten(a)[:, None], flatten(b))


def slogdet(x: TensorLike) -> tuple[tf.Tensor, tf.Tensor]:
    sign, log_size = tf.linalg.slogdet(operand(x, inexact))
    return sign, tf.math.real(log_size)


def kron(x1: TensorLike, x2: TensorLike) -> tf.Tensor:
    a, b = promote(x1, x2)
    rank = max(len(a.shape), len(b.shape))
    a, b = (insert_axes(x, range(rank - len(x.shape))) for x in (a, b))
    blocks = multiply(insert_axes(a, range(1, 2 * rank, 2)), insert_axes(b, range(0, 2 * rank, 2)))
    return tf.reshape(blocks, [m * n for m, n in zip(sizes_of(a), sizes_of(b), strict=True)])


def cross(
    x1: TensorLike,
    x2: TensorLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> tf.Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote(x1, x2)
    a, b = move_axes(a, axisa, -1), move_axes(b, axisb, -1)
    if not {a.shape[-1], b.shape[-1]} <= {2, 3, None}:
        raise ValueError(f"A cross product takes vectors of 2 or 3. Received: {a.shape}, {b.shape}")

    def compute(u: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        u, v = (pad_axis(x, -1, 0, 3 - size_of(x, -1)) for x in (u, v))
        return tf.roll(u * tf.roll(v, -1, -1) - tf.roll(u, -1, -1) * v, -1, -1)

    result = with_bools(compute, a, b)
    return result[..., 2] if a.shape[-1] == b.shape[-1] == 2 else move_axes(result, -1, axisc)


def correlate(x1: TensorLike, x2: TensorLike, mode: str = "valid") -> tf.Tensor:
    signal, taps = map(flatten, promote(x1, x2, rule=inexact))
    m, n = size_of(signal, 0), size_of(taps, 0)
    overlap = smaller(m, n)
    # How many results each mode leaves out of the full correlation, at its start and its end.
    # NumPy puts the odd one of "same" at the start if the second operand is the longer.
    start = (overlap - 1 + smaller(larger(n - m, 0), 1)) // 2
    cuts = {
        "full": (0, 0),
        "same": (start, overlap - 1 - start),
        "valid": (overlap - 1, overlap - 1),
    }
    if mode not in cuts:
        raise ValueError(f"Unknown `mode` {mode!r}. Expected one of {list(cuts)}")
    padded = pad_axis(signal, 0, n - 1 - cuts[mode][0], n - 1 - cuts[mode][1])
    return tf.nn.convolution(padded[None, :, None], conj(taps)[:, None, None])[0, :, 0]
