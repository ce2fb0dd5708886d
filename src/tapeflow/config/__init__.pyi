# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.config import experimental as experimental
from tapeflow.config import threading as threading
from tapeflow._src.runtime.devices import get_visible_devices as get_visible_devices
from tapeflow._src.runtime.devices import list_logical_devices as list_logical_devices
from tapeflow._src.runtime.devices import list_physical_devices as list_physical_devices
from tapeflow._src.runtime.devices import set_visible_devices as set_visible_devices
from tapeflow._src.runtime.settings import get_soft_device_placement as get_soft_device_placement
from tapeflow._src.runtime.settings import set_soft_device_placement as set_soft_device_placement
from tapeflow._src.transforms.function.function import functions_run_eagerly as functions_run_eagerly
from tapeflow._src.transforms.function.function import run_functions_eagerly as run_functions_eagerly

__all__ = [
    "experimental",
    "functions_run_eagerly",
    "get_soft_device_placement",
    "get_visible_devices",
    "list_logical_devices",
    "list_physical_devices",
    "run_functions_eagerly",
    "set_soft_device_placement",
    "set_visible_devices",
    "threading",
]
