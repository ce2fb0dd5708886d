# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ops.math.logical import bitwise_and as bitwise_and
from tapeflow._src.ops.math.logical import bitwise_or as bitwise_or
from tapeflow._src.ops.math.logical import bitwise_xor as bitwise_xor
from tapeflow._src.ops.math.logical import invert as invert
from tapeflow._src.ops.math.logical import left_shift as left_shift
from tapeflow._src.ops.math.logical import right_shift as right_shift

__all__ = [
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "invert",
    "left_shift",
    "right_shift",
]
