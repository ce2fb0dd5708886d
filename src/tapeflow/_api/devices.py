"""Placement on devices."""

import tapeflow.core.launcher  # noqa: F401
from tapeflow.ops.devices import device

__all__ = ["device"]
