"""Running sums and products along an axis."""

import math
from collections.abc import Sequence

import numpy as np

from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Primitive, Tangents, given
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import equal, mul, mul_no_nan, sub
from tapeflow._src.primitives.elementwise import FLOATS, NUMBERS, add, select
from tapeflow._src.primitives.layout import AxisParams
from tapeflow._src.primitives.transcendental import exp
from tapeflow._src.util.errors import DTypeError


def delay(x: Tensor, axis: int, steps: int, fill: float) -> Tensor:
    """Moves the elements `steps` places on along `axis`, with `fill` in the places they leave."""
    if x.dims[axis] == 0:
        return x
    kept = layout.narrow(x, axis, 0, x.dims[axis] - steps)
    return layout.pad(kept, x.dims, sizes.replace((0,) * len(x.dims), axis, steps), fill=fill)


def doublings(length: int) -> list[int]:
    """The distances 1, 2, 4... at which a scan of `length` elements combines them."""
    if is_unknown(length):
        return []
    return [1 << i for i in range(max(int(length) - 1, 0).bit_length())]


def _recurrence(decay: Tensor, terms: Tensor, axis: int) -> Tensor:
    """Solves y[i] = decay[i] * y[i - 1] + terms[i]. It divides by nothing, so zeros are safe."""
    for steps in doublings(terms.dims[axis]):
        terms = add(terms, mul_no_nan(delay(terms, axis, steps, 0), decay))
        decay = mul(decay, delay(decay, axis, steps, 1))
    return terms


class Cumulative(Primitive[AxisParams]):
    """Combines each element with all those before it along `axis`."""

    kinds = NUMBERS
    ufunc: np.ufunc
    neutral: float

    def __call__(self, x: Tensor, axis: int) -> Tensor:
        return self.bind(x, params=AxisParams(axis))

    def infer(self, types: Sequence[TensorType], params: AxisParams) -> TensorType:
        (x,) = types
        if x.dtype.kind not in self.kinds:
            raise DTypeError(f"{self.name} does not take {x.dtype.name}")
        return x

    def reference(self, arrays: Sequence[np.ndarray], params: AxisParams) -> Arrays:
        (x,) = arrays
        wide = np.float64 if dtypes.as_dtype(x.dtype).is_floating else x.dtype
        return self.ufunc.accumulate(x.astype(wide, copy=False), params.axis, wide)

    def batch(self, call: Call[AxisParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(call.inputs[0], call.params.axis + 1)


class CumulativeSum(Cumulative):
    name, ufunc, neutral, linear = "cumsum", np.add, 0, True

    def transpose(self, call: Call[AxisParams], cotangent: Tensor, index: int) -> Tensor:
        axis = call.params.axis
        return layout.reverse(self(layout.reverse(cotangent, [axis]), axis), [axis])


class CumulativeProduct(Cumulative):
    name, ufunc, neutral = "cumprod", np.multiply, 1

    def jvp(self, call: Call[AxisParams], tangents: Tangents) -> Tensor:
        (tangent,) = given(tangents)
        axis = call.params.axis
        before = delay(call.output, axis, 1, self.neutral)
        return _recurrence(call.inputs[0], mul_no_nan(tangent, before), axis)


class CumulativeLogSumExp(Cumulative):
    name, ufunc, neutral, kinds = "cumulative_logsumexp", np.logaddexp, -math.inf, FLOATS

    def jvp(self, call: Call[AxisParams], tangents: Tangents) -> Tensor:
        (tangent,) = given(tangents)
        axis, total = call.params.axis, call.output

        def weight(part: Tensor) -> Tensor:
            """The slope of the running total in one of the two values that it combines."""
            return exp(sub(part, select(equal(total, self.neutral), 0, total)))

        before = delay(total, axis, 1, self.neutral)
        return _recurrence(weight(before), mul_no_nan(tangent, weight(call.inputs[0])), axis)


cumsum, cumprod, cumulative_logsumexp = CumulativeSum(), CumulativeProduct(), CumulativeLogSumExp()
