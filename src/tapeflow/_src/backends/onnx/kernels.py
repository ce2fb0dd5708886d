"""The dtypes in which ONNX's operators are written.

The standard allows more than runtimes implement. These are the ones that ONNX Runtime has kernels
for on a CPU. Any other is computed in a wider dtype, and converted back.
"""

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType

OPSET, IR_VERSION = 18, 8
HALVES = dtypes.float16, dtypes.bfloat16

_COMMON = {dtypes.float32, dtypes.float64, dtypes.int32, dtypes.int64}
_SIGNED = _COMMON | {dtypes.int8, dtypes.int16}
_LONG = _COMMON | {dtypes.uint32, dtypes.uint64}
_NUMBERS = _SIGNED | _LONG | {dtypes.uint8, dtypes.uint16}
_ROWS: list[tuple[str, set[DType]]] = [
    ("Add Sub Mul Div Mod Abs Less LessOrEqual", _NUMBERS),
    ("Equal Expand", _NUMBERS | {dtypes.bool}),
    ("Neg", _SIGNED),
    ("Max Min MatMul Pad", _LONG),
    ("Where CumSum TopK ReduceSum ReduceProd ReduceMax ReduceMin ScatterElements IsNaN", _COMMON),
    ("Conv ConvTranspose MaxPool AveragePool", _COMMON),
]
_KERNELS = {name: supported for names, supported in _ROWS for name in names.split()}


def working_dtype(operator: str, dtype: DType) -> DType:
    """The dtype to run an operator in. A uint64 wraps into an int64, so it loses its order."""
    supported = _KERNELS.get(operator)
    if supported is None or dtype in supported:
        return dtype
    if dtype in HALVES:
        return dtypes.float32
    return dtypes.int32 if dtype.size < 4 else dtypes.int64
