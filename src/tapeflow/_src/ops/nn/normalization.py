"""Normalization by statistics of the input."""

import math
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import UNKNOWN, merge_dims, to_axes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.rearrange import add_margins
from tapeflow._src.ops.math import reductions
from tapeflow._src.ops.math.arithmetic import widen
from tapeflow._src.ops.nn.activations import to_floats
from tapeflow._src.ops.nn.channels import Images
from tapeflow._src.primitives.arithmetic import mul, neg, sub
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.layout import insert_axes
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import power, rsqrt
from tapeflow._src.primitives.windows import Window, windows
from tapeflow._src.util.errors import ShapeError


def _like(value: Any, x: Tensor) -> Tensor:
    """An operand in the dtype of `x`, even if it is a tensor of another precision."""
    return cast(to_tensor(value, hint=x.dtype), x.dtype)


@op("x")
def moments(
    x: Any, axes: Any, shift: Any = None, keepdims: bool = False, name: Any = None
) -> tuple[Tensor, Tensor]:
    """Returns the mean and the variance over `axes`. `shift` is a hint that is not needed."""
    x = to_tensor(x)
    wide, axes = widen(x), to_axes(axes, len(x.dims))
    mean = reductions.mean(wide, axes)
    deviation = sub(wide, insert_axes(mean, axes))
    variance = reductions.mean(reductions.squared_magnitude(deviation), axes)
    kept = axes if keepdims else ()
    return insert_axes(cast(mean, x.dtype), kept), insert_axes(cast(variance, x.dtype), kept)


@op("x", "mean", "variance", "offset", "scale", "variance_epsilon")
def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    offset: Any,
    scale: Any,
    variance_epsilon: Any,
    name: Any = None,
) -> Tensor:
    """Returns scale * (x - mean) / sqrt(variance + variance_epsilon) + offset.

    All operands broadcast, and `scale` and `offset` may be None.
    """
    x = to_floats(x)
    wide = widen(x)
    factor = rsqrt(add(_like(variance, wide), _like(variance_epsilon, wide)))
    factor = factor if scale is None else mul(factor, _like(scale, wide))
    y = mul(sub(wide, _like(mean, wide)), factor)
    return cast(y if offset is None else add(y, _like(offset, wide)), x.dtype)


def fused_batch_norm(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any = None,
    variance: Any = None,
    epsilon: Any = 0.001,
    data_format: Any = "NHWC",
    is_training: bool = True,
    name: Any = None,
    exponential_avg_factor: Any = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes each channel of a batch. Returns the result, a mean and a variance.

    In training it uses the batch's own statistics, and returns `mean` and `variance` moved toward
    them by `exponential_avg_factor`; that variance is the unbiased one. Otherwise it uses `mean`
    and `variance`, and returns them.
    """
    plain = isinstance(exponential_avg_factor, int | float) and exponential_avg_factor == 1
    share = None if plain else exponential_avg_factor
    if (mean is None or variance is None) and not (is_training and plain):
        raise ValueError("fused_batch_norm: inference and running averages need mean and variance")
    return _fused_batch_norm(
        x, scale, offset, mean, variance, epsilon, share, data_format, is_training
    )


@op("x", "scale", "offset", "mean", "variance", "epsilon", "share")
def _fused_batch_norm(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: Any,
    share: Any,
    data_format: Any,
    is_training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x = to_floats(x)
    images = Images(len(x.dims) - 2, data_format)
    wide = widen(images.channels_last(x))
    scale, offset = _per_channel(scale, wide), _per_channel(offset, wide)
    if not is_training:
        mean, variance = _per_channel(mean, wide), _per_channel(variance, wide)
        y = batch_normalization(wide, mean, variance, offset, scale, epsilon)
        return images.restore(cast(y, x.dtype)), mean, variance
    axes = tuple(range(len(x.dims) - 1))
    average = reductions.mean(wide, axes)
    centered = sub(wide, average)
    spread = reductions.mean(mul(centered, centered), axes)
    y = add(mul(centered, mul(rsqrt(add(spread, _like(epsilon, wide))), scale)), offset)
    count = math.prod(wide.dims[:-1])
    unbiased = spread if count is UNKNOWN else mul(spread, count / max(count - 1, 1))
    if share is not None:
        average, unbiased = _blend(mean, average, share), _blend(variance, unbiased, share)
    return images.restore(cast(y, x.dtype)), average, unbiased


def _per_channel(value: Any, x: Tensor) -> Tensor:
    vector = _like(value, x)
    merge_dims(vector.dims, x.dims[-1:])
    return vector


def _blend(old: Any, new: Tensor, share: Any) -> Tensor:
    weight = _like(share, new)
    return add(mul(_per_channel(old, new), sub(1, weight)), mul(new, weight))


@op("input", "bias", "alpha", "beta")
def local_response_normalization(
    input: Any,
    depth_radius: int = 5,
    bias: Any = 1,
    alpha: Any = 1,
    beta: Any = 0.5,
    name: Any = None,
) -> Tensor:
    """Returns input / (bias + alpha * s)**beta for a batch of images with the channels last.

    s is the sum of the squares of the channels within `depth_radius` of each.
    """
    x = to_floats(input)
    if len(x.dims) != 4 or depth_radius < 0:
        raise ShapeError("expected a batch of images, and a depth_radius of at least 0")
    wide = widen(x)
    squares = add_margins(mul(wide, wide), [(0, 0)] * 3 + [(depth_radius, depth_radius)])
    sums = reduce_sum(windows(squares, Window(3, (2 * depth_radius + 1,), (1,), (1,))), [4])
    base = add(_like(bias, wide), mul(_like(alpha, wide), sums))
    return cast(mul(wide, power(base, neg(_like(beta, wide)))), x.dtype)
