"""Placement on devices."""

from tapeflow.ops.devices import device

__all__ = ["device"]
