# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.runtime.dlpack import from_dlpack as from_dlpack
from tapeflow._src.runtime.dlpack import to_dlpack as to_dlpack

__all__ = [
    "from_dlpack",
    "to_dlpack",
]
