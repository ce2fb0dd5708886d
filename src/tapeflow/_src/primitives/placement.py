"""Primitives that say where values are. They compute nothing, so back ends never see them."""

from collections.abc import Sequence

import numpy as np

from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.runtime.backend import Placement, PlacementParams
from tapeflow._src.runtime.devices import Device


class Copy(Placement):
    """A tensor on `device`, whose gradient goes back to `source`. Either is None if not known."""

    name = "copy"
    linear = cheap = True

    def __call__(self, x: Tensor, device: Device | None, source: Device | None) -> Tensor:
        return self.bind(x, params=PlacementParams(device, source))

    def infer(self, types: Sequence[TensorType], params: PlacementParams) -> TensorType:
        (x,) = types
        return x

    def reference(self, arrays: Sequence[np.ndarray], params: PlacementParams) -> Arrays:
        (x,) = arrays
        return x

    def transpose(self, call: Call[PlacementParams], cotangent: Tensor, index: int) -> Tensor:
        return self(cotangent, call.params.source, call.params.device)

    def batch(self, call: Call[PlacementParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(*call.inputs, params=call.params)

    def expand(self, inputs: Sequence[Tensor], params: PlacementParams) -> Tensor:
        (x,) = inputs
        return x


class RunOn(Placement):
    """Marks a graph that is to run on `device`."""

    name = "run_on"
    differentiable = False

    def __call__(self, device: Device) -> None:
        self.bind_all([], PlacementParams(device))

    def infer(self, types: Sequence[TensorType], params: PlacementParams) -> list[TensorType]:
        return []

    def reference(self, arrays: Sequence[np.ndarray], params: PlacementParams) -> Arrays:
        return []

    def expand(self, inputs: Sequence[Tensor], params: PlacementParams) -> list[Tensor]:
        return []

    def has_effects(self, params: PlacementParams) -> bool:
        return True  # Nothing reads the mark, and it must stay.


copy, run_on = Copy(), RunOn()
