"""Help with timing."""

from tapeflow._src.runtime.asynchronous import sync_devices

__all__ = ["sync_devices"]
