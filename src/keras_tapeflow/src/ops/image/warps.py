"""Warping images: each pixel of the result says where in the image it comes from."""

from keras.src.random.seed_generator import SeedGenerator

import tapeflow as tf
from keras_tapeflow.src import random
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.image.batches import on_batch
from keras_tapeflow.src.ops.image.filters import blur
from keras_tapeflow.src.ops.image.sampling import sample
from keras_tapeflow.src.ops.promotion import as_dtype, operand, precise, promote
from keras_tapeflow.src.ops.shapes import size_of, sizes_of


def _is_linear(interpolation: str) -> bool:
    if interpolation not in ("nearest", "bilinear"):
        raise ValueError(
            'Invalid value for argument `interpolation`. Expected "nearest" or "bilinear". '
            f"Received: interpolation={interpolation!r}"
        )
    return interpolation == "bilinear"


def _pixel_grid(images: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The row and the column of each pixel, to broadcast with [batch, height, width]."""
    rows, columns = (tf.cast(tf.range(size_of(images, axis)), dtype) for axis in (1, 2))
    return rows[:, None], columns


def _projected(images: tf.Tensor, transforms: tf.Tensor) -> list[tf.Tensor]:
    """The rows and columns that projective transforms, of 8 numbers each, send the pixels to."""
    y, x = _pixel_grid(images, transforms.dtype)
    a0, a1, a2, b0, b1, b2, c0, c1 = tf.unstack(tf.reshape(transforms, [-1, 1, 1, 8]), axis=3)
    depth = c0 * x + c1 * y + 1
    return [(b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth]


def affine_transform(
    images: TensorLike,
    transform: TensorLike,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: TensorLike = 0,
    data_format: str | None = None,
) -> tf.Tensor:
    def compute(x: tf.Tensor) -> tf.Tensor:
        transforms = operand(transform, precise)
        if len(transforms.shape) not in (1, 2) or transforms.shape[-1] not in (8, None):
            raise ValueError(
                "Invalid transform rank: expected rank 1 (single transform) or rank 2 (batch of "
                f"transforms), with 8 numbers to each. Received: shape={transforms.shape}"
            )
        sources = _projected(x, transforms)
        return sample(x, sources, _is_linear(interpolation), fill_mode, fill_value)

    return on_batch(compute, images, data_format)


def _corners(points: TensorLike, name: str) -> tf.Tensor:
    corners = as_dtype(points, tf.float64)
    if len(corners.shape) not in (2, 3) or not corners.shape[-2:].is_compatible_with([4, 2]):
        raise ValueError(
            f"Invalid {name} shape: expected (4, 2) for a single image or (N, 4, 2) for a batch. "
            f"Received: shape={corners.shape}"
        )
    return corners


def compute_homography_matrix(start_points: TensorLike, end_points: TensorLike) -> tf.Tensor:
    """The projective transforms, as rows of 8, that send four end points back to their start."""
    dtype = promote(start_points, end_points, rule=precise)[0].dtype
    start, end = _corners(start_points, "start_points"), _corners(end_points, "end_points")
    start, end = start + tf.zeros_like(end), end + tf.zeros_like(start)
    affine = tf.concat([end, tf.ones_like(end[..., :1])], -1)
    unused = tf.zeros_like(affine)
    # Multiplied by the depth, each coordinate of each point is linear in the 8 numbers.
    for_x = tf.concat([affine, unused, -start[..., :1] * end], -1)
    for_y = tf.concat([unused, affine, -start[..., 1:] * end], -1)
    targets = tf.concat([start[..., :1], start[..., 1:]], -2)
    transforms = tf.linalg.solve(tf.concat([for_x, for_y], -2), targets)
    return as_dtype(tf.reshape(transforms, [-1, 8]), dtype)


def perspective_transform(
    images: TensorLike,
    start_points: TensorLike,
    end_points: TensorLike,
    interpolation: str = "bilinear",
    fill_value: TensorLike = 0,
    data_format: str | None = None,
) -> tf.Tensor:
    def compute(x: tf.Tensor) -> tf.Tensor:
        sources = _projected(x, compute_homography_matrix(start_points, end_points))
        return sample(x, sources, _is_linear(interpolation), "constant", fill_value)

    return on_batch(compute, images, data_format)


def elastic_transform(
    images: TensorLike,
    alpha: TensorLike = 20.0,
    sigma: TensorLike = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: TensorLike = 0.0,
    seed: int | SeedGenerator | None = None,
    data_format: str | None = None,
) -> tf.Tensor:
    def compute(x: tf.Tensor) -> tf.Tensor:
        dtype = precise(x.dtype)
        spread = as_dtype(sigma, dtype)
        noise = spread * random.normal([*sizes_of(x)[:3], 2], dtype=dtype.name, seed=seed)
        taps = tf.cast(6 * spread, tf.int32) | 1  # An odd number, to three deviations each way.
        smooth = blur(noise, tf.fill([2], taps), tf.fill([2], spread))
        shifts = as_dtype(alpha, dtype) * smooth
        rows, columns = _pixel_grid(x, dtype)
        sources = [rows + shifts[..., 0], columns + shifts[..., 1]]
        return sample(x, sources, _is_linear(interpolation), fill_mode, fill_value)

    return on_batch(compute, images, data_format)
