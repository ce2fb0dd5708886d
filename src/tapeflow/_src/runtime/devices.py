"""Devices and their names. The kinds of device are listed in wiring/backends.py."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tapeflow._src._native as _native
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import NotFoundError

_NAME = re.compile(
    r"(?:/?(?:job:localhost|replica:0|task:0)(?=/|$))*"
    r"(?:/?(?:device:)?(?P<kind>[a-z][a-z_]*)(?::(?P<index>\d+|\*))?)?",
    re.IGNORECASE,
)


@dataclasses.dataclass(eq=False)
class Device:
    """A place where tensors live and programs run. There is one instance for each."""

    kind: str
    index: int

    @property
    def name(self) -> str:
        return f"/job:localhost/replica:0/task:0/device:{self}"

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"


class Accelerator(Device):
    """A device with memory of its own. Its tensors are made by `_native.on_device`."""

    @property
    def dlpack_location(self) -> tuple[int, int]:
        raise NotImplementedError

    def compile(self, graph: Graph) -> Callable[..., Sequence[Tensor]]:
        """A function from tensors on any device to tensors on this one."""
        raise NotImplementedError

    def upload(self, tensor: Tensor) -> Tensor:
        """A copy of a host tensor on this device."""
        raise NotImplementedError

    def download(self, tensor: Tensor) -> Tensor:
        """A host tensor with the data of one on this device."""
        raise NotImplementedError

    def export(self, tensor: Tensor, stream: int | None) -> object:
        """A DLPack capsule of a tensor on this device."""
        raise NotImplementedError

    def wait(self) -> None:
        """Returns when the device has finished the programs that it was given."""
        raise NotImplementedError


def wait_for_accelerators() -> None:
    for device in accelerators_in_use:
        device.wait()


accelerators_in_use: list[Accelerator] = []
CPU = Device("CPU", 0)


@contextlib.contextmanager
def placing(device: Device | None) -> Iterator[None]:
    """Runs a block's ops on a device, or with None wherever their operands are."""
    before = _native.current_device()
    _native.set_device(device)
    try:
        yield
    finally:
        _native.set_device(before)


class DeviceKind(NamedTuple):
    """How to find the devices of one kind, such as "GPU"."""

    discover: Callable[[], Sequence[Device]]  # Gives the same objects each time.
    advice: str  # What to do if there is none.


def find_device(name: "str | Device | LogicalDevice | None") -> Device | None:
    """The device that a name such as "/gpu:0" stands for, or None if the name leaves it open."""
    if name is None or isinstance(name, Device):
        return name
    name = name.name if isinstance(name, LogicalDevice) else name
    if not isinstance(name, str):
        raise TypeError(f'a device is named by a string such as "GPU:0", not by {name!r}')
    match = _NAME.fullmatch(name)
    if not match:
        raise ValueError(f'{name!r} is not the name of a local device, such as "/device:GPU:0"')
    if not match["kind"]:
        return None
    kind, index = match["kind"].upper(), int((match["index"] or "*").replace("*", "0"))
    kinds = _native.current_hooks().device_kinds
    if kind not in kinds:
        raise NotFoundError(f"there is no device of kind {kind}; the kinds are {list(kinds)}")
    found = kinds[kind].discover()
    if index >= len(found):
        reason = f"this machine has {list(found)}" if found else kinds[kind].advice
        raise NotFoundError(f"there is no device {kind}:{index}: {reason}")
    return found[index]


class PhysicalDevice(NamedTuple):
    """A device that this machine has."""

    name: str
    device_type: str


class LogicalDevice(NamedTuple):
    """A device under the name that `tf.device` takes."""

    name: str
    device_type: str


def _devices(device_type: str | None) -> list[Device]:
    kinds = _native.current_hooks().device_kinds
    wanted = [kind for name, kind in kinds.items() if device_type in (None, name)]
    return [device for kind in wanted for device in kind.discover()]


def list_physical_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    """Lists this machine's devices.

    Args:
        device_type: "CPU", "XLA_CPU" or "GPU", or None for all of them.

    Returns:
        A named tuple of `name` and `device_type` for each. The list may be empty.

    Examples:
        >>> tf.config.list_physical_devices("CPU")
        [PhysicalDevice(name='/physical_device:CPU:0', device_type='CPU')]
    """
    return [PhysicalDevice(f"/physical_device:{d}", d.kind) for d in _devices(device_type)]


def list_logical_devices(device_type: str | None = None) -> list[LogicalDevice]:
    """Lists the devices that `tf.device` takes, one for each physical device.

    Args:
        device_type: "CPU", "XLA_CPU" or "GPU", or None for all of them.

    Returns:
        A named tuple of `name` and `device_type` for each. The list may be empty.
    """
    return [LogicalDevice(f"/device:{d}", d.kind) for d in _devices(device_type)]
