"""Resampling along one axis: each output is a weighted sum of a few neighbouring inputs.

Positions and weights are computed in the graph, from the sizes. They are float32, and round as
TensorFlow's do, because a rounding decides which pixel is the nearest or the last in a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import positions
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute, equal, floor, maximum, minimum, round_even
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.transcendental import exp, sin


class Kernel(NamedTuple):
    """The weight of a pixel, as a function of its distance."""

    weight: Callable[[Tensor], Tensor]
    width: int  # It is zero from half of this on.


def _cubic(near: Sequence[float], far: Sequence[float]) -> Kernel:
    """Two polynomials, for distances below and above 1, with the highest power first."""

    def weight(d: Tensor) -> Tensor:
        inner, outer = (((a * d + b) * d + c) * d + e for a, b, c, e in (near, far))
        return select(d < 1, inner, outer)

    return Kernel(weight, 4)


def _lanczos(radius: int) -> Kernel:
    def weight(d: Tensor) -> Tensor:
        angle = maximum(d, 1e-3) * math.pi
        return select(d <= 1e-3, 1, radius * sin(angle) * sin(angle / radius) / (angle * angle))

    return Kernel(weight, 2 * radius)


KERNELS = {
    "bilinear": Kernel(lambda d: 1 - d, 2),
    "bicubic": _cubic((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2)),  # Keys's, with a = -1/2.
    "mitchellcubic": _cubic((7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9)),
    "gaussian": Kernel(lambda d: exp(-2 * d * d), 3),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
}
METHODS = ("nearest", "area", *KERNELS)
_CUBIC_STEPS = 1024  # Without antialiasing, TensorFlow tabulates the bicubic kernel this finely.


class _Grid:
    """Maps `count` output pixels onto `length` input pixels. Pixel i covers [i, i + 1)."""

    def __init__(self, x: Tensor, axis: int, count: int) -> None:
        self.length, self.count = x.dims[axis], count
        self.outputs = positions(count, 0, 2, dtypes.float32)
        self.end = cast(shape(x)[axis], dtypes.float32)
        self.step = self.end / cast(shape(self.outputs)[0], dtypes.float32)

    def taps(self, first: Tensor, number: int) -> Tensor:
        """[count, number] positions of inputs, which may lie outside."""
        return first + positions(number, 1, 2, dtypes.float32)

    def indices(self, taps: Tensor) -> Tensor:
        return cast(minimum(maximum(taps, 0), self.end - 1), dtypes.int32)


def _area_weights(grid: _Grid) -> tuple[Tensor, Tensor]:
    start, stop = grid.outputs * grid.step, (grid.outputs + 1) * grid.step
    taps = grid.taps(floor(start), (grid.length - 1) // grid.count + 2)
    return taps, maximum(minimum(taps + 1, stop) - maximum(taps, start), 0)


def _kernel_weights(grid: _Grid, method: str, antialias: bool) -> tuple[Tensor, Tensor]:
    kernel = KERNELS[method]
    interpolates = method in ("bilinear", "bicubic") and not antialias
    step = (
        grid.step if interpolates else 1 / (cast(shape(grid.outputs)[0], grid.end.dtype) / grid.end)
    )
    centers = (grid.outputs + 0.5) * step
    if interpolates and method == "bicubic":
        centers = round_even((centers - 0.5) * _CUBIC_STEPS) / _CUBIC_STEPS + 0.5
    if antialias and grid.length > grid.count:
        stretch, number = step, kernel.width * grid.length // grid.count + 2
    else:
        stretch, number = constant(1, dtypes.float32), kernel.width
    taps = grid.taps(floor(centers - stretch * (kernel.width / 2) + 0.5), number)
    distances = absolute((taps + 0.5 - centers) * (1 / stretch))
    return taps, select(distances < kernel.width / 2, kernel.weight(distances), 0)


def resample(x: Tensor, axis: int, count: int, method: str, antialias: bool) -> Tensor:
    """Gives an axis `count` pixels. The result is float32, except for "nearest"."""
    grid = _Grid(x, axis, count)
    if method == "nearest":
        nearest = grid.indices(floor((grid.outputs + 0.5) * grid.step))
        return gather(x, layout.reshape(nearest, (count,)), axis)
    if method == "area":
        taps, weights = _area_weights(grid)
    else:
        taps, weights = _kernel_weights(grid, method, antialias)
    weights = select((taps >= 0) & (taps < grid.end), weights, 0)
    weights = weights / reduce_sum(weights, [1], keepdims=True)
    weights = layout.reshape(weights, weights.dims + (1,) * (len(x.dims) - axis - 1))
    pixels = cast(gather(x, grid.indices(taps), axis), dtypes.float32)
    # A NaN or an infinity must not reach the outputs that give it no weight.
    return reduce_sum(select(equal(weights, 0), 0, pixels) * weights, [axis + 1])
