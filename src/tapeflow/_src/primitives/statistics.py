"""Reductions that keep their accuracy at any scale, and that the compiler knows as wholes.

Spelled out in simpler primitives, each would hide the product that it reduces from the compiler,
which could then not avoid storing that product.
"""

import math
from collections.abc import Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    div,
    divide_no_nan,
    is_finite,
    less,
    mul,
    sub,
)
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.primitives.elementwise import FLOATS, cast, select
from tapeflow._src.primitives.layout import insert_axes
from tapeflow._src.primitives.reductions import ReduceParams, Reduction, reduce_max, reduce_sum
from tapeflow._src.primitives.transcendental import sqrt


class Statistic(Reduction):
    """A reduction that the compiler replaces, by `plainly` unless it knows a quicker way."""

    kinds = FLOATS

    def plainly(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The result from simpler primitives."""
        raise NotImplementedError

    def __call__(self, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        result = self.bind(x, params=ReduceParams(tuple(axes)))
        return insert_axes(result, axes) if keepdims else result


class Norm(Statistic):
    """The Euclidean norm, in float64. It is right even where squares overflow or underflow."""

    name = "norm"

    def infer(self, types: Sequence[TensorType], params: ReduceParams) -> TensorType:
        return TensorType(dtypes.float64, super().infer(types, params).dims)

    def reference(self, arrays: Sequence[np.ndarray], params: ReduceParams) -> Arrays:
        return np.hypot.reduce(arrays[0].astype(np.float64), params.axes, initial=0)

    def plainly(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if x.dtype is not dtypes.float64:  # Then float64 holds every square.
            wide = cast(x, dtypes.float64)
            return sqrt(reduce_sum(mul(wide, wide), axes))
        peak = reduce_max(absolute(x), axes)
        unit = select(bitwise_and(less(0, peak), is_finite(peak)), peak, 1)
        scaled = div(x, insert_axes(unit, axes))
        return mul(unit, sqrt(reduce_sum(mul(scaled, scaled), axes)))

    def jvp(self, call: Call[ReduceParams], tangents: Tangents) -> Tensor:
        x, tangent = (cast(v, dtypes.float64) for v in (*call.inputs, *given(tangents)))
        axes = call.params.axes
        direction = divide_no_nan(x, insert_axes(call.output, axes))
        return reduce_sum(mul(tangent, direction), axes)


def _count(x: Tensor, axes: Sequence[int], dtype: dtypes.DType) -> Tensor:
    return size_constant(math.prod(x.dims[axis] for axis in axes), dtype)


def _mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return div(reduce_sum(x, axes), _count(x, axes, x.dtype))


def _deviations(x: Tensor, axes: Sequence[int]) -> Tensor:
    wide = cast(x, dtypes.float64)
    return sub(wide, insert_axes(_mean(wide, axes), axes))


class Variance(Statistic):
    """The mean squared deviation from the mean."""

    name = "variance"

    def reference(self, arrays: Sequence[np.ndarray], params: ReduceParams) -> Arrays:
        return arrays[0].astype(np.float64).var(params.axes)

    def plainly(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        deviations = _deviations(x, axes)
        return cast(_mean(mul(deviations, deviations), axes), x.dtype)

    def jvp(self, call: Call[ReduceParams], tangents: Tangents) -> Tensor:
        (x,), (tangent,), axes = call.inputs, given(tangents), call.params.axes
        slopes = div(_deviations(x, axes), div(_count(x, axes, dtypes.float64), 2))
        return reduce_sum(mul(tangent, cast(slopes, x.dtype)), axes)


norm, variance = Norm(), Variance()
