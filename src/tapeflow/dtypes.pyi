# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ir.dtypes import DType as DType
from tapeflow._src.ir.dtypes import as_dtype as as_dtype
from tapeflow._src.ops.math.arithmetic import cast as cast
from tapeflow._src.ops.math.casts import complex as complex
from tapeflow._src.ops.math.casts import saturate_cast as saturate_cast

__all__ = [
    "DType",
    "as_dtype",
    "cast",
    "complex",
    "saturate_cast",
]
