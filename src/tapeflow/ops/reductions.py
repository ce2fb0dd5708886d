"""Reductions over axes."""

import math
from collections.abc import Callable
from typing import Any

from tapeflow.core.sizes import to_axes
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.primitives import reductions
from tapeflow.primitives.arithmetic import absolute, div, less, quotient, sub
from tapeflow.primitives.elementwise import add, select, stop_gradient
from tapeflow.primitives.layout import insert_axes
from tapeflow.primitives.transcendental import exp, log

Axes = tuple[int, ...]


def reduction(op_name: str, compute: Callable[[Tensor, Axes], Tensor], doc: str) -> Any:
    """Makes the op `op_name(input_tensor, axis=None, keepdims=False, name=None)`."""

    def function(
        input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
    ) -> Tensor:
        x = to_tensor(input_tensor)
        axes = to_axes(axis, len(x.dims))
        return insert_axes(compute(x, axes), axes if keepdims else ())

    function.__name__, function.__qualname__, function.__doc__ = op_name, op_name, doc
    return op("input_tensor")(function)


def mean(x: Tensor, axes: Axes) -> Tensor:
    count = math.prod(x.dims[axis] for axis in axes)
    total = reductions.reduce_sum(x, axes)
    return quotient(total, max(count, 1)) if x.dtype.is_integer else div(total, count)


def safe_peak(x: Tensor, axes: Axes) -> Tensor:
    """What to subtract before exp so that nothing overflows: the maximum, where it is finite."""
    peak = reductions.reduce_max(stop_gradient(x), axes)
    return select(less(absolute(peak), math.inf), peak, 0)


def _logsumexp(x: Tensor, axes: Axes) -> Tensor:
    peak = safe_peak(x, axes)
    return add(log(reductions.reduce_sum(exp(sub(x, insert_axes(peak, axes))), axes)), peak)


reduce_sum = reduction("reduce_sum", reductions.reduce_sum, "Returns the sum over `axis`.")
reduce_prod = reduction("reduce_prod", reductions.reduce_prod, "Returns the product over `axis`.")
reduce_max = reduction("reduce_max", reductions.reduce_max, "Returns the maximum over `axis`.")
reduce_min = reduction("reduce_min", reductions.reduce_min, "Returns the minimum over `axis`.")
reduce_mean = reduction("reduce_mean", mean, "Returns the mean over `axis`.")
reduce_logsumexp = reduction(
    "reduce_logsumexp", _logsumexp, "Returns log(sum(exp(x))) over `axis`, without overflow."
)
