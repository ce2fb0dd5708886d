"""Sums, products and extrema over axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Primitive, Tangents, given
from tapeflow._src.ir.symbolic_sizes import same
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_or, div, equal, mul, mul_no_nan, not_equal
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import NUMBERS, add, cast, select
from tapeflow._src.primitives.layout import broadcast, insert_axes, reshape
from tapeflow._src.primitives.ties import tie
from tapeflow._src.util.errors import DTypeError

Axes = tuple[int, ...]


class ReduceParams(NamedTuple):
    axes: Axes


class Reduction(Primitive[ReduceParams]):
    """Combines the elements along sorted `axes`, which the result lacks."""

    kinds = NUMBERS
    ufunc: np.ufunc

    def __call__(self, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        result = self.bind(x, params=ReduceParams(tuple(axes))) if axes else x
        return insert_axes(result, axes) if keepdims else result

    def neutral(self, dtype: DType) -> float:
        """The result for no elements."""
        return self.ufunc.identity

    def infer(self, types: Sequence[TensorType], params: ReduceParams) -> TensorType:
        (x,) = types
        if x.dtype.kind not in self.kinds:
            raise DTypeError(f"{self.name} does not take {x.dtype.name}")
        return TensorType(x.dtype, tuple([n for i, n in enumerate(x.dims) if i not in params.axes]))

    def reference(self, arrays: Sequence[np.ndarray], params: ReduceParams) -> Arrays:
        (x,) = arrays
        dtype = dtypes.as_dtype(x.dtype)
        wide = np.float64 if dtype.is_floating else x.dtype
        return self.ufunc.reduce(x.astype(wide), params.axes, wide, initial=self.neutral(dtype))

    def batch(self, call: Call[ReduceParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(call.inputs[0], [axis + 1 for axis in call.params.axes])


class ReduceSum(Reduction):
    name, ufunc, linear = "reduce_sum", np.add, True

    def transpose(self, call: Call[ReduceParams], cotangent: Tensor, index: int) -> Tensor:
        return broadcast(insert_axes(cotangent, call.params.axes), call.inputs[0].dims)


class ReduceProd(Reduction):
    name, ufunc = "reduce_prod", np.multiply

    def jvp(self, call: Call[ReduceParams], tangents: Tangents) -> Tensor | None:
        """The product rule over halves, which divides by nothing and so is right at zeros."""
        x, t = (_reduced_axes_first(v, call.params.axes) for v in (*call.inputs, *given(tangents)))
        if x.dims[0] == 0:
            return None
        while (length := x.dims[0]) > 1:
            half = (length + 1) // 2
            (x0, x1), (t0, t1) = _halves(x, half, 1), _halves(t, half, 0)
            x, t = mul(x0, x1), add(mul_no_nan(t0, x1), mul_no_nan(t1, x0))
        return reshape(t, call.output.dims)


def _reduced_axes_first(x: Tensor, axes: Axes) -> Tensor:
    order = [*axes, *(axis for axis in range(len(x.dims)) if axis not in axes)]
    return layout.flatten_axes(layout.permute(x, order), 0, len(axes))


def _halves(x: Tensor, half: int, fill: int) -> tuple[Tensor, Tensor]:
    x = layout.pad(x, (2 * half, *x.dims[1:]), (0,) * len(x.dims), fill=fill)
    return layout.narrow(x, 0, 0, half), layout.narrow(x, 0, half, half)


class Extremum(Reduction):
    """The largest or smallest element, or NaN if there is one. Ties split the gradient evenly."""

    kinds = "biuf"

    def __init__(self, name: str, ufunc: np.ufunc) -> None:
        self.name, self.ufunc = name, ufunc

    def neutral(self, dtype: DType) -> float:
        largest = self.ufunc is np.maximum
        if dtype.is_integer:
            return dtype.min if largest else dtype.max
        if dtype.is_bool:
            return not largest
        return -math.inf if largest else math.inf

    def jvp(self, call: Call[ReduceParams], tangents: Tangents) -> Tensor:
        (x,), (tangent,), axes = call.inputs, given(tangents), call.params.axes
        wins = equal(x, insert_axes(call.output, axes))
        weight = div(1, reduce_sum(cast(wins, x.dtype), axes))
        return mul_no_nan(reduce_sum(select(wins, tangent, 0), axes), weight)


class FirstMaximum(Extremum):
    """A maximum whose gradient goes to the first of tied elements, as in max pooling."""

    def jvp(self, call: Call[ReduceParams], tangents: Tangents) -> Tensor:
        (x,), (tangent,), axes = call.inputs, given(tangents), call.params.axes
        first = insert_axes(first_position(x, call.output, axes), axes)
        picked = reduce_sum(select(equal(_positions(x, axes), first), tangent, 0), axes)
        return tie(picked, call.output)

    def expand(self, inputs: Sequence[Tensor], params: ReduceParams) -> Tensor:
        (x,) = inputs
        return reduce_max(x, params.axes)


reduce_sum, reduce_prod = ReduceSum(), ReduceProd()
reduce_max, reduce_min = Extremum("reduce_max", np.maximum), Extremum("reduce_min", np.minimum)
reduce_first_max = FirstMaximum("reduce_first_max", np.maximum)


def _positions(x: Tensor, axes: Axes) -> Tensor:
    """The row-major position of each element among those that it is reduced with."""
    dims = [size if axis in axes else 1 for axis, size in enumerate(x.dims)]
    count = math.prod(dims)
    return reshape(iota(count, dtypes.int32 if count < 2**31 else dtypes.int64), dims)


def first_position(x: Tensor, extremum: Tensor, axes: Axes) -> Tensor:
    """Where along `axes` an extremum of `x` first stands."""
    wins = equal(x, insert_axes(extremum, axes))
    if x.dtype.is_floating:
        wins = bitwise_or(wins, not_equal(x, x))
    positions = _positions(x, axes)
    return reduce_min(select(wins, positions, positions.dtype.max), axes)


def sum_to(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Undoes broadcasting: sums `x` down to the shape `dims`."""
    if same(x.dims, dims):
        return x
    padded = (1,) * (len(x.dims) - len(dims)) + tuple(dims)
    axes = [axis for axis, size in enumerate(padded) if size == 1 and x.dims[axis] != 1]
    return reshape(reduce_sum(x, axes), dims)
