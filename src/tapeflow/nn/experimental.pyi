# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.nn.activations import general_dropout as general_dropout
from tapeflow._src.ops.nn.activations import stateless_dropout as stateless_dropout

__all__ = [
    "general_dropout",
    "stateless_dropout",
]
