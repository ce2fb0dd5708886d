# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.xla import experimental as experimental

__all__ = [
    "experimental",
]
