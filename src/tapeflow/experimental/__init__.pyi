# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.experimental import dlpack as dlpack
from tapeflow._src.runtime.asynchronous import async_clear_error as async_clear_error
from tapeflow._src.runtime.asynchronous import async_scope as async_scope
from tapeflow.data.iterators import Optional as Optional

__all__ = [
    "Optional",
    "async_clear_error",
    "async_scope",
    "dlpack",
]
