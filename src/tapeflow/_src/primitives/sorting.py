"""Sorting. Everything that sorts finds the order with this primitive, and then gathers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Primitive
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.errors import DTypeError


class SortParams(NamedTuple):
    descending: bool


class Argsort(Primitive[SortParams]):
    """The positions that sort the last axis. Ties keep their order, and NaN is the largest."""

    name = "argsort"
    differentiable = False

    def __call__(self, x: Tensor, descending: bool = False) -> Tensor:
        return self.bind(x, params=SortParams(descending))

    def infer(self, types: Sequence[TensorType], params: SortParams) -> TensorType:
        (x,) = types
        if x.dtype.is_complex:
            raise DTypeError("complex numbers have no order")
        return TensorType(dtypes.int64, x.dims)

    def reference(self, arrays: Sequence[np.ndarray], params: SortParams) -> Arrays:
        (x,) = arrays
        x = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
        if not params.descending:
            return np.argsort(x, kind="stable")
        # Reversed twice, so that ties keep their order.
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]

    def batch(self, call: Call[SortParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(call.inputs[0], params=call.params)


argsort = Argsort()
