"""Placement on devices."""

from tapeflow._src.ops.devices import device

__all__ = ["device"]
