"""Placing ops and tensors on devices."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.placement import copy, run_on
from tapeflow._src.runtime.devices import CPU, Accelerator, Device, find_device, placing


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


def _device_name(self: Tensor | VariableBase) -> str:
    """The name of the device that holds the data, which is empty while there is none."""
    home = _home(self)
    return home.name if home else ""


def _to_cpu(self: Tensor | VariableBase) -> Tensor:
    """Returns the value in host memory. Its gradient is copied back."""
    return _copy(self, CPU, _home(self))


def _to_gpu(self: Tensor | VariableBase, gpu_index: int = 0) -> Tensor:
    """Copies the value to a GPU. Its gradient is copied back.

    Args:
        gpu_index: Which GPU.

    Returns:
        A tensor on that GPU.
    """
    return _copy(self, find_device(f"GPU:{gpu_index}"), _home(self))


class OnDevice:
    """The members that tensors and variables have for devices."""

    __slots__ = ()
    device = property(_device_name)
    cpu: Callable[..., Tensor] = _to_cpu
    gpu: Callable[..., Tensor] = _to_gpu
