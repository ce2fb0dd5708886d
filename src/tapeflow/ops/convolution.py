"""Convolution and pooling, as contractions and reductions of sliding windows."""

import math
from typing import Any

from tapeflow.core.errors import ShapeError
from tapeflow.core.sizes import Dims, to_dims
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor, to_tensors
from tapeflow.dispatch.op import op
from tapeflow.primitives import layout
from tapeflow.primitives.contraction import contract
from tapeflow.primitives.reductions import reduce_first_max
from tapeflow.primitives.windows import Window, windows


def _per_axis(value: Any, count: int, what: str) -> Dims:
    """One positive number for each spatial axis, from 1, `count` or `count` + 2 numbers."""
    numbers = to_dims(1 if value is None else value)
    if len(numbers) == count + 2 and numbers[0] == numbers[-1] == 1:
        numbers = numbers[1:-1]
    numbers = numbers * count if len(numbers) == 1 else numbers
    if len(numbers) != count or min(numbers) < 1:
        raise ShapeError(f"{what} must be a positive number for each spatial axis, not {value}")
    return numbers


def _margins(padding: Any, spatial: Dims, window: Window) -> list[Any]:
    if padding == "VALID":
        return [(0, 0)] * len(spatial)
    if padding == "SAME":
        triples = zip(spatial, window.strides, window.spans, strict=True)
        totals = [max((n - 1) // stride * stride + span - n, 0) for n, stride, span in triples]
        return [(total // 2, total - total // 2) for total in totals]
    if isinstance(padding, str) or len(padding) != len(spatial) + 2:
        raise ShapeError(f'padding must be "SAME", "VALID" or a pair for each axis, not {padding}')
    return list(padding[1:-1])


def _windows(x: Tensor, window: Window, padding: Any, fill: Any = 0) -> Tensor:
    """[batch, *positions, *window, channels] of a channels-last tensor."""
    if len(x.dims) != len(window.sizes) + 2:
        raise ShapeError(f"the input must have {len(window.sizes) + 2} axes")
    margins = [(0, 0), *_margins(padding, x.dims[1:-1], window), (0, 0)]
    dims = [size + before + after for size, (before, after) in zip(x.dims, margins, strict=True)]
    return windows(layout.pad(x, dims, [before for before, _ in margins], fill=fill), window)


@op("input", "filters")
def conv2d(
    input: Any, filters: Any, strides: Any, padding: Any, dilations: Any = None, name: Any = None
) -> Tensor:
    """Correlates images with filters of shape [height, width, in, out]."""
    x, w = to_tensors(input, filters)
    window = Window(
        1, w.dims[:2], _per_axis(strides, 2, "strides"), _per_axis(dilations, 2, "dilations")
    )
    return contract(_windows(x, window, padding), w, "nhwijc", "ijcf", "nhwf")


@op("input")
def max_pool2d(input: Any, ksize: Any, strides: Any, padding: Any, name: Any = None) -> Tensor:
    """Returns the maximum of each window."""
    window = Window(1, _per_axis(ksize, 2, "ksize"), _per_axis(strides, 2, "strides"), (1, 1))
    return reduce_first_max(_windows(to_tensor(input), window, padding, -math.inf), (3, 4))
