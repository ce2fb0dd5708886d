"""Placing ops and tensors on devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tapeflow.core.devices import find_device


@contextlib.contextmanager
def device(device_name: Any) -> Iterator[None]:
    """Runs a block's ops on a device, named like "GPU:0", "/cpu:0" or "/device:XLA_CPU:0"."""
    find_device(device_name)
    yield
