# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.autograph import experimental as experimental

__all__ = [
    "experimental",
]
