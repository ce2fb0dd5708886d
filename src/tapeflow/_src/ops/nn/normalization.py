"""Normalization by statistics of the input."""

from __future__ import annotations

import math

from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import Axis, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import UNKNOWN, merge_dims, to_axes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import add_margins
from tapeflow._src.ops.math import reductions
from tapeflow._src.ops.math.factories import widen
from tapeflow._src.ops.nn.activations import to_floats
from tapeflow._src.ops.nn.channels import Images
from tapeflow._src.primitives.arithmetic import div, maximum, mul, neg, sub
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.layout import insert_axes
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import power, rsqrt
from tapeflow._src.primitives.windows import Window, windows
from tapeflow._src.util.errors import ShapeError


def _like(value: TensorLike, x: Tensor) -> Tensor:
    """An operand in the dtype of `x`, even if it is a tensor of another precision."""
    return cast(to_tensor(value, hint=x.dtype), x.dtype)


@op("x")
def moments(
    x: TensorLike,
    axes: Axis,
    shift: TensorLike | None = None,
    keepdims: bool = False,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the mean and the variance over `axes`.

    The variance divides by the number of elements, not by one less.

    Args:
        x: A float tensor. 16-bit floats are summed in float32.
        axes: The axes to reduce, such as [0, 1, 2] for the statistics of each channel of images.
        shift: Ignored. The variance is always taken about the mean.
        keepdims: Whether the reduced axes stay, with size 1.
        name: A name for the operation.

    Returns:
        A pair `(mean, variance)`, in the dtype of `x`.

    Examples:
        >>> mean, variance = tf.nn.moments([[1.0, 5.0], [3.0, 5.0]], axes=[0])
        >>> mean.numpy().tolist(), variance.numpy().tolist()
        ([2.0, 5.0], [1.0, 0.0])
    """
    x = to_tensor(x)
    wide, axes = widen(x), to_axes(axes, len(x.dims))
    mean = reductions.mean(wide, axes)
    deviation = sub(wide, insert_axes(mean, axes))
    variance = reductions.mean(reductions.squared_magnitude(deviation), axes)
    kept = axes if keepdims else ()
    return insert_axes(cast(mean, x.dtype), kept), insert_axes(cast(variance, x.dtype), kept)


@op("x", "mean", "variance", "offset", "scale", "variance_epsilon")
def batch_normalization(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    offset: TensorLike | None,
    scale: TensorLike | None,
    variance_epsilon: TensorLike,
    name: str | None = None,
) -> Tensor:
    """Returns scale * (x - mean) / sqrt(variance + variance_epsilon) + offset.

    All operands broadcast. They may be of another precision than `x`, and 16-bit floats are
    computed in float32.

    Args:
        x: A float tensor.
        mean: The mean to subtract, such as `moments` returns.
        variance: The variance to normalize by.
        offset: What to add at the end, often called beta, or None.
        scale: What to multiply by, often called gamma, or None.
        variance_epsilon: A small number that keeps the divisor from being 0.
        name: A name for the operation.

    Returns:
        A tensor of the broadcast shape and the dtype of `x`.

    Examples:
        >>> y = tf.nn.batch_normalization([1.0, 5.0], 3.0, 4.0, 10.0, None, 0.0)
        >>> y.numpy().round(4).tolist()
        [9.0, 11.0]
    """
    x = to_floats(x)
    wide = widen(x)
    factor = rsqrt(add(_like(variance, wide), _like(variance_epsilon, wide)))
    factor = factor if scale is None else mul(factor, _like(scale, wide))
    y = mul(sub(wide, _like(mean, wide)), factor)
    return cast(y if offset is None else add(y, _like(offset, wide)), x.dtype)


def fused_batch_norm(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    epsilon: TensorLike = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    name: str | None = None,
    exponential_avg_factor: TensorLike = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes each channel of a batch, and keeps running statistics.

    Args:
        x: Floats with a batch axis, channels and at least one spatial axis.
        scale: A vector with a factor for each channel.
        offset: A vector with what to add to each channel.
        mean: The running mean of each channel. It is needed for inference, and if
            `exponential_avg_factor` is not 1.
        variance: The running variance of each channel, needed when `mean` is.
        epsilon: A small number that is added to the variance.
        data_format: A format with the channels last, such as "NHWC", or in axis 1, such as "NCHW".
        is_training: Whether to normalize by the batch's own statistics, or else by `mean` and
            `variance`.
        name: A name for the operation.
        exponential_avg_factor: The weight of the batch's statistics in the new running ones.

    Returns:
        The normalized `x`, a mean and a variance. In training those are `mean` and `variance` moved
        toward the batch's mean and unbiased variance, and otherwise they are unchanged. For 16-bit
        `x` they are float32.

    Raises:
        ValueError: If `mean` or `variance` is needed but not given.

    Examples:
        >>> x = tf.reshape([1.0, 3.0], [2, 1, 1, 1])
        >>> y, mean, variance = tf.compat.v1.nn.fused_batch_norm(x, [1.0], [0.0])
        >>> mean.numpy().tolist(), variance.numpy().tolist()
        ([2.0], [2.0])
    """
    plain = isinstance(exponential_avg_factor, int | float) and exponential_avg_factor == 1
    new_weight = None if plain else exponential_avg_factor
    if (mean is None or variance is None) and not (is_training and plain):
        raise ValueError("fused_batch_norm: inference and running averages need mean and variance")
    y, average, spread = _fused_batch_norm(
        x, scale, offset, mean, variance, epsilon, new_weight, data_format, is_training
    )
    return y, with_shape(average, (UNKNOWN,)), with_shape(spread, (UNKNOWN,))


@op("x", "scale", "offset", "mean", "variance", "epsilon", "new_weight")
def _fused_batch_norm(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    mean: TensorLike | None,
    variance: TensorLike | None,
    epsilon: TensorLike,
    new_weight: TensorLike | None,
    data_format: str,
    is_training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x = to_floats(x)
    images = Images(len(x.dims) - 2, data_format)
    wide = widen(images.channels_last(x))
    scale, offset = _per_channel(scale, wide), _per_channel(offset, wide)
    if not is_training:
        assert mean is not None and variance is not None
        mean, variance = _per_channel(mean, wide), _per_channel(variance, wide)
        y = batch_normalization(wide, mean, variance, offset, scale, epsilon)
        return images.restore(cast(y, x.dtype)), mean, variance
    axes = tuple(range(len(x.dims) - 1))
    average = reductions.mean(wide, axes)
    centered = sub(wide, average)
    spread = reductions.mean(mul(centered, centered), axes)
    y = add(mul(centered, mul(rsqrt(add(spread, _like(epsilon, wide))), scale)), offset)
    count = math.prod(wide.dims[:-1])
    total = size_constant(count, dtypes.float64)
    unbiased = mul(spread, cast(div(total, maximum(sub(total, 1), 1)), spread.dtype))
    if new_weight is not None:
        assert mean is not None and variance is not None
        average, unbiased = (
            _blend(mean, average, new_weight),
            _blend(variance, unbiased, new_weight),
        )
    return images.restore(cast(y, x.dtype)), average, unbiased


def _per_channel(value: TensorLike, x: Tensor) -> Tensor:
    vector = _like(value, x)
    merge_dims(vector.dims, x.dims[-1:])
    return vector


def _blend(old: TensorLike, new: Tensor, new_weight: TensorLike) -> Tensor:
    weight = _like(new_weight, new)
    return add(mul(_per_channel(old, new), sub(1, weight)), mul(new, weight))


@op("input", "bias", "alpha", "beta")
def local_response_normalization(
    input: TensorLike,
    depth_radius: int = 5,
    bias: TensorLike = 1,
    alpha: TensorLike = 1,
    beta: TensorLike = 0.5,
    name: str | None = None,
) -> Tensor:
    """Returns input / (bias + alpha * s)**beta for a batch of images with the channels last.

    s is the sum of the squares of the channels within `depth_radius` of each, at the same pixel.

    Args:
        input: Floats of shape [batch, height, width, channels].
        depth_radius: How many channels on each side count.
        bias: An offset, which is positive to keep the divisor from being 0.
        alpha: The factor of the sum, which is not divided by the number of channels in it.
        beta: The exponent.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `input`.
    """
    x = to_floats(input)
    if len(x.dims) != 4 or depth_radius < 0:
        raise ShapeError("expected a batch of images, and a depth_radius of at least 0")
    wide = widen(x)
    squares = add_margins(mul(wide, wide), [(0, 0)] * 3 + [(depth_radius, depth_radius)])
    sums = reduce_sum(windows(squares, Window(3, (2 * depth_radius + 1,), (1,), (1,))), [4])
    base = add(_like(bias, wide), mul(_like(alpha, wide), sums))
    return cast(mul(wide, power(base, neg(_like(beta, wide)))), x.dtype)
