"""Placing ops and tensors on devices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.placement import copy, run_on
from tapeflow._src.runtime.devices import (
    CPU,
    Accelerator,
    Device,
    LogicalDevice,
    find_device,
    placing,
)
from tapeflow._src.runtime.settings import settings
from tapeflow._src.util.errors import NotFoundError


@contextlib.contextmanager
def device(device_name: str | LogicalDevice | None) -> Iterator[None]:
    """Runs a block's ops on a device.

    Tensors and variables that the block makes stay there. A compiled function is one program, so a
    block in it that names an accelerator moves the whole function there.

    Args:
        device_name: A name such as "GPU:0", "/cpu:0" or "/device:XLA_CPU:0", or an item of
            `tf.config.list_logical_devices`. With None, each op runs where its operands are.

    Returns:
        A context manager.

    Raises:
        NotFoundError: If this machine has no such device, unless
            `tf.config.set_soft_device_placement` has made the CPU stand in for it.

    Examples:
        >>> with tf.device("CPU:0"):
        ...     tf.ones([2]).device
        '/job:localhost/replica:0/task:0/device:CPU:0'
    """
    try:
        found = find_device(device_name)
    except NotFoundError as error:
        if not settings.soft_placement:
            error.add_note("With tf.config.set_soft_device_placement(True), the CPU stands in.")
            raise
        found = CPU
    if isinstance(found, Accelerator) and current_trace():
        run_on(found)
    with placing(found):
        yield


@op("x")
def _copy(x: TensorLike, device: Device | None, source: Device | None) -> Tensor:
    return copy(to_tensor(x), device, source)


def _home(value: Tensor | VariableBase) -> Device | None:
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
