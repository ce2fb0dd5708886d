"""Devices, threads, and whether functions are compiled."""

from tapeflow.config import threading
from tapeflow.core.devices import list_logical_devices, list_physical_devices
from tapeflow.transforms.function import functions_run_eagerly, run_functions_eagerly

__all__ = [
    "functions_run_eagerly",
    "list_logical_devices",
    "list_physical_devices",
    "run_functions_eagerly",
    "threading",
]
