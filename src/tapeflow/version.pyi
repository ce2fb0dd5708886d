# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.exports.table import VERSION as VERSION

__all__ = [
    "VERSION",
]
