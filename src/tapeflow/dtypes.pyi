# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.ir.dtypes import DType as DType
from tapeflow._src.ir.dtypes import as_dtype as as_dtype
from tapeflow._src.ir.dtypes import bfloat16 as bfloat16
from tapeflow._src.ir.dtypes import bool as bool
from tapeflow._src.ir.dtypes import complex64 as complex64
from tapeflow._src.ir.dtypes import complex128 as complex128
from tapeflow._src.ir.dtypes import float16 as float16
from tapeflow._src.ir.dtypes import float32 as float32
from tapeflow._src.ir.dtypes import float64 as float64
from tapeflow._src.ir.dtypes import int8 as int8
from tapeflow._src.ir.dtypes import int16 as int16
from tapeflow._src.ir.dtypes import int32 as int32
from tapeflow._src.ir.dtypes import int64 as int64
from tapeflow._src.ir.dtypes import string as string
from tapeflow._src.ir.dtypes import uint8 as uint8
from tapeflow._src.ir.dtypes import uint16 as uint16
from tapeflow._src.ir.dtypes import uint32 as uint32
from tapeflow._src.ir.dtypes import uint64 as uint64
from tapeflow._src.ir.dtypes import float16 as half
from tapeflow._src.ir.dtypes import float64 as double
from tapeflow._src.ops.math.arithmetic import cast as cast
from tapeflow._src.ops.math.casts import complex as complex
from tapeflow._src.ops.math.casts import saturate_cast as saturate_cast

__all__ = [
    "DType",
    "as_dtype",
    "bfloat16",
    "bool",
    "cast",
    "complex",
    "complex128",
    "complex64",
    "double",
    "float16",
    "float32",
    "float64",
    "half",
    "int16",
    "int32",
    "int64",
    "int8",
    "saturate_cast",
    "string",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
]
