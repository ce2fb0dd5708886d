"""Connections along which the derivative is zero.

Inside the transforms, None stands for any derivative that is zero, so that no work is spent on it.
To a user, None means that the source is not connected to the target. A tie marks where the two
differ, as between the slope of a ReLU and its input. No cotangent flows along it. It is only
followed once a derivative has come out as None, to tell whether that should be zeros.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import Arrays, Batched, Invariant, Primitive, Tangents
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import constant


class Tie(Primitive[NoParams]):
    """Returns its first operand, which then counts as connected to the others, its anchors.

    It takes any shapes, and the compiler removes it. Its own derivatives read no anchor, so they
    keep none alive. A tie that a jvp rule puts on a tangent is transposed into one on a cotangent.
    """

    name, cheap = "tie", True

    def __call__(self, x: Tensor, *anchors: Tensor) -> Tensor:
        anchors = tuple(a for a in anchors if a.dtype.differentiable)
        return self.bind(x, *anchors) if anchors and x.dtype.differentiable else x

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        return types[0]

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        return arrays[0]

    def depends(self, call: Call[NoParams]) -> Sequence[Collection[int]]:
        return [(0,)]

    def anchors(self, call: Call[NoParams]) -> Collection[int]:
        return range(1, len(call.inputs))

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor | None:
        return tangents[0]

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        return self(cotangent, *call.inputs[1:])

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Batched:
        result = self(*call.inputs)
        return result if batched[0] else Invariant(result)

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        return inputs[0]


tie = Tie()


def anchor_for(values: Iterable[Tensor]) -> Tensor:
    """One scalar that is tied to all the values, and can stand for them in other ties."""
    return tie(constant(0, dtypes.float32), *values)


def tie_all(results: Iterable[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    """The results, each connected to every operand."""
    if not any(x.dtype.differentiable for x in operands):
        return list(results)
    anchor = anchor_for(operands)
    return [tie(y, anchor) for y in results]
