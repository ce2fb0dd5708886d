# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.data.dataset import assert_cardinality as assert_cardinality
from tapeflow.data.dataset import cardinality as cardinality
from tapeflow.data.nodes import AUTOTUNE as AUTOTUNE
from tapeflow.data.nodes import INFINITE_CARDINALITY as INFINITE_CARDINALITY
from tapeflow.data.nodes import UNKNOWN_CARDINALITY as UNKNOWN_CARDINALITY
from tapeflow.data.options import AutoShardPolicy as AutoShardPolicy

__all__ = [
    "AUTOTUNE",
    "AutoShardPolicy",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "assert_cardinality",
    "cardinality",
]
