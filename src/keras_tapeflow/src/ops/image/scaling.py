"""Resizing images, and scaling them about any point."""

import functools
from collections.abc import Callable, Sequence

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.image.batches import on_batch, restore_dtype
from keras_tapeflow.src.ops.numpy.transcendental import sinc
from keras_tapeflow.src.ops.promotion import as_dtype, operand, precise
from keras_tapeflow.src.ops.shapes import Size, larger, move_axes, size_of, smaller, to_axes

_INTERPOLATIONS = ("bilinear", "nearest", "bicubic", "lanczos3", "lanczos5", "area")


def _sizes_in_proportion(x: tf.Tensor, size: Sequence[Size]) -> tuple[Size, Size]:
    """The height that would suit the width of the images, and the width for their height."""
    return size_of(x, 2) * size[0] // size[1], size_of(x, 1) * size[1] // size[0]


def _crop_to_proportion(x: tf.Tensor, size: Sequence[Size]) -> tf.Tensor:
    spans = []
    for axis, wanted in enumerate(_sizes_in_proportion(x, size), start=1):
        kept = larger(smaller(wanted, size_of(x, axis)), 1)
        start = (size_of(x, axis) - kept) // 2
        spans.append(slice(start, start + kept))
    return x[:, spans[0], spans[1]]


def _pad_to_proportion(x: tf.Tensor, size: Sequence[Size], fill_value: TensorLike) -> tf.Tensor:
    height, width = _sizes_in_proportion(x, size)
    top, left = larger(height - size_of(x, 1), 0) // 2, larger(width - size_of(x, 2), 0) // 2
    margins: list[list[Size]] = [[0, 0], [top, top], [left, left], [0, 0]]
    return tf.pad(x, margins, constant_values=as_dtype(fill_value, x.dtype))


def resize(
    images: TensorLike,
    size: Sequence[Size],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: TensorLike = 0.0,
    data_format: str | None = None,
) -> tf.Tensor:
    if interpolation not in _INTERPOLATIONS:
        raise ValueError(
            f"Invalid value for argument `interpolation`. Expected one of {_INTERPOLATIONS}. "
            f"Received: interpolation={interpolation!r}"
        )
    if fill_mode != "constant":
        raise ValueError(f'Only `fill_mode="constant"` is supported. Received: {fill_mode!r}')

    def compute(x: tf.Tensor) -> tf.Tensor:
        if crop_to_aspect_ratio:
            x = _crop_to_proportion(x, size)
        elif pad_to_aspect_ratio:
            x = _pad_to_proportion(x, size, fill_value)
        return tf.image.resize(x, size, interpolation, antialias=antialias)

    return on_batch(compute, images, data_format)


def _triangle(distance: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(1 - distance)


def _cubic(distance: tf.Tensor) -> tf.Tensor:
    """Keys's kernel, with a = -1/2."""
    near = tf.math.polyval([1.5, -2.5, 0.0, 1.0], distance)
    far = tf.math.polyval([-0.5, 2.5, -4.0, 2.0], distance)
    return tf.where(distance < 1, near, tf.where(distance < 2, far, 0))


def _lanczos(radius: int, distance: tf.Tensor) -> tf.Tensor:
    return tf.where(distance < radius, sinc(distance) * sinc(distance / radius), 0)


_KERNELS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    **dict.fromkeys(["linear", "bilinear", "trilinear", "triangle"], _triangle),
    **dict.fromkeys(["cubic", "bicubic", "tricubic"], _cubic),
    "lanczos3": functools.partial(_lanczos, 3),
    "lanczos5": functools.partial(_lanczos, 5),
}


def _resampling_matrix(
    old: Size, new: Size, scale: tf.Tensor, shift: tf.Tensor, method: str, antialias: bool
) -> tf.Tensor:
    """The weight of each old pixel in each new one. The middle of pixel i is at i + 0.5."""
    sources = (tf.cast(tf.range(new), scale.dtype) + 0.5 - shift) / scale
    distances = tf.abs(tf.cast(tf.range(old), scale.dtype)[:, None] + 0.5 - sources)
    weights = _KERNELS[method](distances * tf.minimum(scale, 1) if antialias else distances)
    inside = (sources >= 0) & (sources <= tf.cast(old, scale.dtype))
    return tf.where(inside, tf.math.divide_no_nan(weights, tf.reduce_sum(weights, 0)), 0)


def scale_and_translate(
    images: TensorLike,
    output_shape: Sequence[Size],
    scale: TensorLike,
    translation: TensorLike,
    spatial_dims: Sequence[int],
    method: str,
    antialias: bool = True,
) -> tf.Tensor:
    if method not in _KERNELS:
        raise ValueError(
            f"Invalid value for argument `method`. Expected one of {list(_KERNELS)}. "
            f"Received: method={method!r}"
        )
    original = operand(images)
    x = operand(original, precise)
    scales, shifts = as_dtype(scale, x.dtype), as_dtype(translation, x.dtype)
    for i, axis in enumerate(to_axes(spatial_dims, len(x.shape))):
        old, new = size_of(x, axis), output_shape[axis]
        matrix = _resampling_matrix(old, new, scales[i], shifts[i], method, antialias)
        x = move_axes(tf.tensordot(x, matrix, [[axis], [0]]), -1, axis)
    return restore_dtype(x, original.dtype)
