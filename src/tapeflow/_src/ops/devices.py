"""Placing ops and tensors on devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.placement import copy, run_on
from tapeflow._src.runtime import dlpack
from tapeflow._src.runtime.devices import CPU, Accelerator, Device, find_device, placing
from tapeflow._src.runtime.tensor import extend


@contextlib.contextmanager
def device(device_name: Any) -> Iterator[None]:
    """Runs a block's ops on a device, named like "GPU:0", "/cpu:0" or "/device:XLA_CPU:0".

    Tensors and variables that the block makes stay there. With None, each op runs where its
    operands are. A compiled function is one program, so a block in it that names an accelerator
    moves the whole function there.
    """
    found = find_device(device_name)
    if isinstance(found, Accelerator) and current_trace():
        run_on(found)
    with placing(found):
        yield


@op("x")
def _copy(x: Any, device: Device | None, source: Device | None) -> Tensor:
    return copy(to_tensor(x), device, source)


def _home(value: Any) -> Device | None:
    tensor = value._value if isinstance(value, VariableBase) else value
    return tensor._device if type(tensor) is Tensor else None


@extend(Tensor, VariableBase)
class _Placing:
    @property
    def device(self: Any) -> str:
        """The name of the device that holds the data, which is empty while there is none."""
        home = _home(self)
        return home.name if home else ""

    def cpu(self: Any) -> Tensor:
        """Returns the value in host memory. Its gradient is copied back."""
        return _copy(self, CPU, _home(self))

    def gpu(self: Any, gpu_index: int = 0) -> Tensor:
        """Returns the value on a GPU. Its gradient is copied back."""
        return _copy(self, find_device(f"GPU:{gpu_index}"), _home(self))


@extend(Tensor)
class _Sharing:
    __dlpack__ = dlpack.export
    __dlpack_device__ = dlpack.location
