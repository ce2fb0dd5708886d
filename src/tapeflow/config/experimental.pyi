# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.runtime.devices import get_visible_devices as get_visible_devices
from tapeflow._src.runtime.devices import list_logical_devices as list_logical_devices
from tapeflow._src.runtime.devices import list_physical_devices as list_physical_devices
from tapeflow._src.runtime.devices import set_visible_devices as set_visible_devices
from tapeflow._src.runtime.settings import enable_op_determinism as enable_op_determinism
from tapeflow._src.runtime.settings import enable_tensor_float_32_execution as enable_tensor_float_32_execution
from tapeflow._src.runtime.settings import get_memory_growth as get_memory_growth
from tapeflow._src.runtime.settings import set_memory_growth as set_memory_growth
from tapeflow._src.runtime.settings import tensor_float_32_execution_enabled as tensor_float_32_execution_enabled

__all__ = [
    "enable_op_determinism",
    "enable_tensor_float_32_execution",
    "get_memory_growth",
    "get_visible_devices",
    "list_logical_devices",
    "list_physical_devices",
    "set_memory_growth",
    "set_visible_devices",
    "tensor_float_32_execution_enabled",
]
