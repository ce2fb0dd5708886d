# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.util.nest import assert_same_structure as assert_same_structure
from tapeflow._src.util.nest import is_nested as is_nested
from tapeflow._src.util.nest import map_structure as map_structure
from tapeflow._src.util.nest import pack_sequence_as as pack_sequence_as
from tapeflow._src.util.nest import leaves_by_key as flatten

__all__ = [
    "assert_same_structure",
    "flatten",
    "is_nested",
    "map_structure",
    "pack_sequence_as",
]
