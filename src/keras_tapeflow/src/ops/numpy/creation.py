"""New tensors: constants, ranges, grids and window functions."""

import math
from collections.abc import Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import DTypeLike, TensorLike
from keras_tapeflow.src.ops.promotion import as_dtype, inexact, numeric, operand, precise, promote
from keras_tapeflow.src.ops.shapes import (
    Shape,
    Size,
    flatten,
    larger,
    move_axes,
    spread,
    to_shape,
)
from keras_tapeflow.src.tensors import convert_to_tensor, to_dtype


def array(x: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
    return convert_to_tensor(x, dtype)


def copy(x: TensorLike) -> tf.Tensor:
    return tf.identity(operand(x))


def zeros(shape: Shape, dtype: DTypeLike | None = None) -> tf.Tensor:
    return tf.zeros(to_shape(shape), to_dtype(dtype))


def ones(shape: Shape, dtype: DTypeLike | None = None) -> tf.Tensor:
    return tf.ones(to_shape(shape), to_dtype(dtype))


def full(shape: Shape, fill_value: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
    return tf.broadcast_to(as_dtype(fill_value, to_dtype(dtype)), to_shape(shape))


def zeros_like(x: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
    return tf.zeros_like(operand(x), None if dtype is None else to_dtype(dtype))


def ones_like(x: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
    return tf.ones_like(operand(x), None if dtype is None else to_dtype(dtype))


def full_like(x: TensorLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> tf.Tensor:
    x = operand(x)
    return full(tf.shape(x), fill_value, x.dtype if dtype is None else dtype)


empty = zeros
empty_like = zeros_like


def diagonal_offsets(rows: Size, columns: Size | None) -> tf.Tensor:
    """For each element of a matrix, the diagonal that it lies on: its column less its row."""
    sizes = [operand(size) for size in (rows, rows if columns is None else columns)]
    if not all(size.dtype.is_integer for size in sizes):
        raise TypeError(f"The sizes of a matrix must be integers. Received: {rows}, {columns}")
    row, column = (tf.range(as_dtype(size, tf.int32)) for size in sizes)
    return column - row[:, None]


def _diagonal_number(k: Size) -> tf.Tensor:
    number = operand(k)
    if not number.dtype.is_integer:
        raise TypeError(f"Argument `k` must be an integer. Received: k={k}")
    return as_dtype(number, tf.int32)


def eye(N: Size, M: Size | None = None, k: Size = 0, dtype: DTypeLike | None = None) -> tf.Tensor:
    return tf.cast(tf.equal(diagonal_offsets(N, M), _diagonal_number(k)), to_dtype(dtype))


def tri(N: Size, M: Size | None = None, k: Size = 0, dtype: DTypeLike | None = None) -> tf.Tensor:
    return tf.cast(diagonal_offsets(N, M) <= _diagonal_number(k), to_dtype(dtype))


def identity(n: Size, dtype: DTypeLike | None = None) -> tf.Tensor:
    return eye(n, dtype=dtype)


def arange(
    start: TensorLike,
    stop: TensorLike | None = None,
    step: TensorLike | None = None,
    dtype: DTypeLike | None = None,
) -> tf.Tensor:
    if stop is None:
        start, stop = 0, start
    bounds = start, stop, 1 if step is None else step
    common = promote(*bounds, rule=numeric)[0].dtype
    # The length of a range of floats depends on their last digits, so they keep all of those.
    exact = tf.float64 if common.is_floating else common
    first, limit, delta = (as_dtype(bound, exact) for bound in bounds)
    # A step that leads away from the limit gives an empty range, where tapeflow's raises.
    limit = tf.where(delta > 0, tf.maximum(first, limit), tf.minimum(first, limit))
    return as_dtype(tf.range(first, limit, delta), common if dtype is None else to_dtype(dtype))


def _ends(
    start: TensorLike, stop: TensorLike, dtype: DTypeLike | None
) -> tuple[tf.Tensor, tf.Tensor, tf.DType]:
    """The ends of a spaced range in the dtype to compute in, and the dtype of the range."""
    common = promote(start, stop, rule=inexact)[0].dtype
    result = common if dtype is None else to_dtype(dtype)
    if common.is_complex or result.is_complex:
        exact = tf.complex128
    else:
        exact = tf.float64 if result.is_integer or result is tf.float64 else precise(common)
    return as_dtype(start, exact), as_dtype(stop, exact), result


def _spaced(
    start: tf.Tensor, stop: tf.Tensor, num: Size, endpoint: bool, axis: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Evenly spaced values, and the step between them."""
    if isinstance(num, int) and num < 0:
        raise ValueError(f"Argument `num` must be a non-negative integer. Received: num={num}")
    count = tf.cast(num, tf.int32)
    gaps = count - 1 if endpoint else count
    step = (stop - start) / tf.cast(larger(gaps, 1), start.dtype)
    index = spread(tf.range(count), 0, len(step.shape) + 1)
    values = start + tf.cast(index, start.dtype) * step
    values = tf.where(tf.equal(index, larger(gaps, 1)), stop, values)
    return move_axes(values, 0, axis), tf.where(gaps > 0, step, math.nan)


def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: Size = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    first, last, result = _ends(start, stop, dtype)
    values, step = _spaced(first, last, num, endpoint, axis)
    values = as_dtype(tf.floor(values) if result.is_integer else values, result)
    return (values, as_dtype(step, inexact(result))) if retstep else values


def logspace(
    start: TensorLike,
    stop: TensorLike,
    num: Size = 50,
    endpoint: bool = True,
    base: TensorLike = 10,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> tf.Tensor:
    first, last, result = _ends(start, stop, dtype)
    exponents, _ = _spaced(first, last, num, endpoint, axis)
    return as_dtype(tf.pow(as_dtype(base, first.dtype), exponents), result)


def geomspace(
    start: TensorLike,
    stop: TensorLike,
    num: Size = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> tf.Tensor:
    first, last, result = _ends(start, stop, dtype)
    # In 64 bits, so that the rounding of the exponents does not show in the result.
    first, last = (
        as_dtype(x, x.dtype if x.dtype.is_complex else tf.float64) for x in (first, last)
    )
    ratio = last / first
    fractions, _ = _spaced(tf.zeros_like(ratio), tf.ones_like(ratio), num, endpoint, 0)
    values = tf.where(tf.equal(fractions, 1), last, first * tf.pow(ratio, fractions))
    return as_dtype(move_axes(values, 0, axis), result)


def meshgrid(*x: TensorLike, indexing: str = "xy") -> list[tf.Tensor]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f'Argument `indexing` must be "xy" or "ij". Received: {indexing}')
    vectors = [flatten(operand(vector)) for vector in x]
    axes = list(range(len(x)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [tf.size(vectors[axis]) for axis in axes]
    pairs = zip(vectors, axes, strict=True)
    return [tf.broadcast_to(spread(vector, axis, len(x)), shape) for vector, axis in pairs]


def vander(x: TensorLike, N: int | None = None, increasing: bool = False) -> tf.Tensor:
    x = operand(x, numeric)
    powers = tf.range(tf.size(x) if N is None else N)
    factors = tf.where(powers > 0, x[:, None], 1)
    columns = tf.math.cumprod(factors, axis=1)
    return columns if increasing else columns[:, ::-1]


def _window_positions(length: TensorLike) -> tf.Tensor:
    """The places of a symmetric window's samples, from -1 to 1. A single one stands at 0."""
    last = tf.reshape(as_dtype(length, tf.float64), []) - 1
    return (2 * tf.range(tf.maximum(last + 1, 0)) - last) / tf.maximum(last, 1)


def _cosine_window(length: TensorLike, weights: Sequence[float]) -> tf.Tensor:
    angles = math.pi * _window_positions(length)
    terms = [weight * tf.cos(k * angles) for k, weight in enumerate(weights)]
    return as_dtype(tf.add_n(terms), to_dtype(None))


def hanning(x: TensorLike) -> tf.Tensor:
    return _cosine_window(x, (0.5, 0.5))


def hamming(x: TensorLike) -> tf.Tensor:
    return _cosine_window(x, (0.54, 0.46))


def blackman(x: TensorLike) -> tf.Tensor:
    return _cosine_window(x, (0.42, 0.5, 0.08))


def bartlett(x: TensorLike) -> tf.Tensor:
    return as_dtype(1 - tf.abs(_window_positions(x)), to_dtype(None))


def kaiser(x: TensorLike, beta: TensorLike) -> tf.Tensor:
    beta = as_dtype(beta, tf.float64)
    heights = tf.math.bessel_i0(beta * tf.sqrt(1 - tf.square(_window_positions(x))))
    return as_dtype(heights / tf.math.bessel_i0(beta), to_dtype(None))
