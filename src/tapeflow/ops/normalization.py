"""Normalization by statistics of the input."""

from typing import Any

from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensors
from tapeflow.dispatch.op import op
from tapeflow.ops.reductions import mean
from tapeflow.primitives.arithmetic import mul, sub
from tapeflow.primitives.elementwise import add
from tapeflow.primitives.transcendental import rsqrt


@op("x", "scale", "offset")
def fused_batch_norm(x: Any, scale: Any, offset: Any, epsilon: float = 0.001) -> tuple[Tensor, ...]:
    """Normalizes each channel over the batch. Returns the result, the mean and the variance."""
    x, scale, offset = to_tensors(x, scale, offset)
    axes = tuple(range(len(x.dims) - 1))
    average = mean(x, axes)
    centered = sub(x, average)
    variance = mean(mul(centered, centered), axes)
    y = add(mul(centered, mul(rsqrt(add(variance, epsilon)), scale)), offset)
    count = x.type.size // max(x.dims[-1], 1)
    return y, average, mul(variance, count / max(count - 1, 1))
