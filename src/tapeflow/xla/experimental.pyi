# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.graph_mode.scopes import jit_scope as jit_scope

__all__ = [
    "jit_scope",
]
