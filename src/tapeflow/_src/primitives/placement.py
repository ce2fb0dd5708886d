"""Primitives that say where values are. They compute nothing, so back ends never see them."""

from collections.abc import Sequence
from typing import Any

from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.runtime.backend import Placement
from tapeflow._src.runtime.devices import Device


class Copy(Placement):
    """A tensor on `device`, whose gradient goes back to `source`. Either is None if not known."""

    name = "copy"
    linear = cheap = True

    def __call__(self, x: Tensor, device: Device | None, source: Device | None) -> Tensor:
        return self.bind(x, device=device, source=source)

    def infer(self, x: TensorType, **_: Any) -> TensorType:
        return x

    def reference(self, x: Any, **_: Any) -> Any:
        return x

    def transpose(self, call: Call, cotangent: Tensor, index: int) -> Tensor:
        return self(cotangent, call.params["source"], call.params["device"])

    def batch(self, call: Call, batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(*call.inputs, **call.params)

    def expand(self, x: Tensor, **_: Any) -> Tensor:
        return x


class RunOn(Placement):
    """Marks a graph that is to run on `device`."""

    name = "run_on"
    differentiable = False

    def __call__(self, device: Device) -> None:
        self.bind_all([], {"device": device})

    def infer(self, **_: Any) -> list[TensorType]:
        return []

    def reference(self, **_: Any) -> list[Any]:
        return []

    def expand(self, **_: Any) -> list[Tensor]:
        return []

    def has_effects(self, **_: Any) -> bool:
        return True  # Nothing reads the mark, and it must stay.


copy, run_on = Copy(), RunOn()
