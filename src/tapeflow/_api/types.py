"""Tensors, dtypes and shapes."""

from tapeflow._src.dispatch.convert import convert_to_tensor
from tapeflow._src.ir.dtypes import (
    DType,
    as_dtype,
    bfloat16,
    bool,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    string,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tapeflow._src.ir.shapes import TensorShape, TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.module import Module
from tapeflow._src.state.variables import Variable

half, double = float16, float64
newaxis = None

__all__ = [
    "Module",
    "double",
    "half",
    "newaxis",
    "DType",
    "Tensor",
    "TensorShape",
    "TensorSpec",
    "Variable",
    "as_dtype",
    "bfloat16",
    "bool",
    "complex128",
    "complex64",
    "convert_to_tensor",
    "float16",
    "float32",
    "float64",
    "int16",
    "int32",
    "int64",
    "int8",
    "string",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
]
