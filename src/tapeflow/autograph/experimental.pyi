# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.transforms.autograph.directives import do_not_convert as do_not_convert
from tapeflow._src.transforms.autograph.directives import set_loop_options as set_loop_options

__all__ = [
    "do_not_convert",
    "set_loop_options",
]
