"""Placement on devices."""

import tapeflow._src.runtime.launcher  # noqa: F401
from tapeflow._src.ops.devices import device

__all__ = ["device"]
