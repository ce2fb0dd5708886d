"""Devices, threads, and whether functions are compiled."""

from tapeflow.config import threading
from tapeflow.core.devices import list_logical_devices, list_physical_devices

__all__ = ["list_logical_devices", "list_physical_devices", "threading"]
