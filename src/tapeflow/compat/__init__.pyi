# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.compat import v1 as v1

__all__ = [
    "v1",
]
