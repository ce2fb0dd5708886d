# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.ragged.functions import boolean_mask as boolean_mask
from tapeflow._src.ops.ragged.functions import constant as constant
from tapeflow._src.ops.ragged.functions import map_flat_values as map_flat_values
from tapeflow._src.ops.ragged.functions import range as range
from tapeflow._src.ops.ragged.functions import stack as stack
from tapeflow._src.ops.ragged.partitions import row_splits_to_segment_ids as row_splits_to_segment_ids
from tapeflow._src.ops.ragged.partitions import segment_ids_to_row_splits as segment_ids_to_row_splits

__all__ = [
    "boolean_mask",
    "constant",
    "map_flat_values",
    "range",
    "row_splits_to_segment_ids",
    "segment_ids_to_row_splits",
    "stack",
]
