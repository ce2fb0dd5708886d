"""Help with timing."""

from tapeflow.core.asynchronous import sync_devices

__all__ = ["sync_devices"]
