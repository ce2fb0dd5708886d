# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.runtime.threads import get_intra_op_parallelism_threads as get_intra_op_parallelism_threads
from tapeflow._src.runtime.threads import set_intra_op_parallelism_threads as set_intra_op_parallelism_threads

__all__ = [
    "get_intra_op_parallelism_threads",
    "set_intra_op_parallelism_threads",
]
