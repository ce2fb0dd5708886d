"""Nested lists, tuples and dicts."""

from tapeflow._src.util.nest import (
    assert_same_structure,
    is_nested,
    map_structure,
    pack_sequence_as,
)
from tapeflow._src.util.nest import leaves_by_key as flatten

__all__ = ["assert_same_structure", "flatten", "is_nested", "map_structure", "pack_sequence_as"]
