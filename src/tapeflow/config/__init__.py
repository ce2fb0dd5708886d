"""Devices, threads, and whether functions are compiled."""

from tapeflow._src.runtime.devices import list_logical_devices, list_physical_devices
from tapeflow._src.transforms.function.function import functions_run_eagerly, run_functions_eagerly
from tapeflow.config import threading

__all__ = [
    "functions_run_eagerly",
    "list_logical_devices",
    "list_physical_devices",
    "run_functions_eagerly",
    "threading",
]
