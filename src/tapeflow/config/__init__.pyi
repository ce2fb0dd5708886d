# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.config import threading as threading
from tapeflow._src.runtime.devices import list_logical_devices as list_logical_devices
from tapeflow._src.runtime.devices import list_physical_devices as list_physical_devices
from tapeflow._src.transforms.function.function import functions_run_eagerly as functions_run_eagerly
from tapeflow._src.transforms.function.function import run_functions_eagerly as run_functions_eagerly

__all__ = [
    "functions_run_eagerly",
    "list_logical_devices",
    "list_physical_devices",
    "run_functions_eagerly",
    "threading",
]
