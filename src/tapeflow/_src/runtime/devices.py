"""Devices and their names. The kinds of device are listed in wiring/backends.py."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import tapeflow._src._native as _native
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import NotFoundError

_NAME = (
    r"(?i)(?:/?(?:job:localhost|replica:0|task:0)(?=/|$))*"
    r"(?:/?(?:device:)?(?P<kind>[a-z][a-z_]*)(?::(?P<index>\d+|\*))?)?"
)


@dataclasses.dataclass(eq=False, repr=False)
class Device:
    """A place where tensors live and programs run. There is one instance for each."""

    kind: str
    index: int  # Among the visible devices of its kind.

    @property
    def name(self) -> str:
        return f"/job:localhost/replica:0/task:0/device:{self}"

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"


class CallPlan(NamedTuple):
    """What an accelerator's program may do beyond returning its results."""

    # Pairs of an input and an output. That input is given as a variable, which the program
    # updates to that output, or leaves with its old value if the call fails.
    updates: tuple[tuple[int, int], ...] = ()
    runs_ahead: bool = False  # Whether it may return before its checks are known to hold.


class Accelerator(Device):
    """A device with memory of its own. Its tensors are made by `_native.on_device`."""

    @property
    def dlpack_location(self) -> tuple[int, int]:
        raise NotImplementedError

    def compile(self, graph: Graph, plan: CallPlan) -> Callable[..., Sequence[Tensor]]:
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

    def confirm(self, tensor: Tensor) -> None:
        """Waits for the checks that a tensor rests on, and raises the error of one that failed."""
        raise NotImplementedError

    def when_ready(self, tensor: Tensor, respond: Callable[[Tensor], None]) -> None:
        """Calls a function with a tensor once reading it takes no wait, unless its call fails."""
        raise NotImplementedError

    def wait(self) -> None:
        """Returns when the device has finished its programs, or raises the error of one."""
        raise NotImplementedError


def wait_for_accelerators() -> None:
    for device in accelerators_in_use:
        device.wait()


accelerators_in_use: list[Accelerator] = []
CPU = Device("CPU", 0)
_hidden: set[Device] = set()  # By `set_visible_devices`.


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
    match = re.fullmatch(_NAME, name)
    if not match:
        raise ValueError(f'{name!r} is not the name of a local device, such as "/device:GPU:0"')
    if not match["kind"]:
        return None
    kind, index = match["kind"].upper(), int((match["index"] or "*").replace("*", "0"))
    kinds = _native.current_hooks().device_kinds
    if kind not in kinds:
        raise NotFoundError(f"there is no device of kind {kind}; the kinds are {list(kinds)}")
    found = _visible(kind)
    if index >= len(found) and len(found) < len(kinds[kind].discover()):
        raise NotFoundError(f"there is no device {kind}:{index}: set_visible_devices left {found}")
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


def _devices(device_type: str | None) -> dict[PhysicalDevice, Device]:
    return {
        PhysicalDevice(f"/physical_device:{name}:{i}", name): device
        for name, kind in _native.current_hooks().device_kinds.items()
        if device_type in (None, name)
        for i, device in enumerate(kind.discover())
    }


def _visible(device_type: str | None) -> list[Device]:
    return [device for device in _devices(device_type).values() if device not in _hidden]


def device_of(physical: PhysicalDevice) -> Device:
    """The device that an item of `list_physical_devices` stands for."""
    found = _devices(physical.device_type) if isinstance(physical, PhysicalDevice) else {}
    if physical not in found:
        raise ValueError(f"{physical!r} is not among tf.config.list_physical_devices()")
    return found[physical]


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
    return list(_devices(device_type))


def list_logical_devices(device_type: str | None = None) -> list[LogicalDevice]:
    """Lists the devices that `tf.device` takes, one for each visible device.

    Args:
        device_type: "CPU", "XLA_CPU" or "GPU", or None for all of them.

    Returns:
        A named tuple of `name` and `device_type` for each. The list may be empty.
    """
    return [LogicalDevice(f"/device:{d}", d.kind) for d in _visible(device_type)]


def get_visible_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    """Lists the physical devices that `set_visible_devices` has not hidden.

    Args:
        device_type: "CPU", "XLA_CPU" or "GPU", or None for all of them.

    Returns:
        Some of the items of `list_physical_devices`.
    """
    return [name for name, device in _devices(device_type).items() if device not in _hidden]


def set_visible_devices(
    devices: PhysicalDevice | Iterable[PhysicalDevice], device_type: str | None = None
) -> None:
    """Hides all devices but some from `tf.device` and `list_logical_devices`.

    Those that are left are numbered anew, so the first visible GPU is "GPU:0". The CPU always stays
    visible, since it runs what other devices cannot.

    Args:
        devices: An item of `list_physical_devices`, or a list of them.
        device_type: The only kind of device to change, or None for all kinds.

    Raises:
        ValueError: If this machine has no such device.
        RuntimeError: If a device that is already in use would be hidden or get another number.

    Examples:
        >>> tf.config.set_visible_devices([], "GPU")
        >>> tf.config.get_visible_devices("GPU")
        []
    """
    given = [devices] if isinstance(devices, PhysicalDevice | str) else devices
    kept, affected = {CPU, *map(device_of, given)}, list(_devices(device_type).values())
    numbers: dict[Device, int] = {}
    for device in filter(kept.__contains__, affected):
        numbers[device] = sum(other.kind == device.kind for other in numbers)
    for device in affected:
        if device in accelerators_in_use and numbers.get(device) != device.index:
            raise RuntimeError(f"{device} is already in use; set the visible devices first")
    _hidden.update(set(affected) - kept)
    for device, number in numbers.items():
        _hidden.discard(device)
        device.index = number
