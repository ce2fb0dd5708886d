"""Activation functions."""

from typing import Any

from tapeflow.core.sizes import to_axis
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.primitives import arithmetic
from tapeflow.primitives.elementwise import stop_gradient
from tapeflow.primitives.reductions import reduce_max, reduce_sum
from tapeflow.primitives.transcendental import exp, log


@op("features")
def relu(features: Any, name: str | None = None) -> Tensor:
    """Returns max(features, 0). The slope at 0 is 0."""
    return arithmetic.relu(to_tensor(features))


@op("logits")
def log_softmax(logits: Any, axis: Any = None, name: str | None = None) -> Tensor:
    """Returns the logarithm of the softmax along `axis`, which is the last by default."""
    x = to_tensor(logits)
    axes = [to_axis(-1 if axis is None else axis, len(x.dims))]
    shifted = arithmetic.sub(x, reduce_max(stop_gradient(x), axes, keepdims=True))
    return arithmetic.sub(shifted, log(reduce_sum(exp(shifted), axes, keepdims=True)))
