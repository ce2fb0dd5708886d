# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.autograph import experimental as experimental
from tapeflow._src.transforms.autograph.reports import set_verbosity as set_verbosity
from tapeflow._src.transforms.autograph.reports import to_code as to_code

__all__ = [
    "experimental",
    "set_verbosity",
    "to_code",
]
