"""Element types."""

import builtins
import functools
from typing import Any

import numpy as np

import tapeflow._native as _native


class DType(_native.DType):
    """The type of a tensor's elements. There is one instance of each."""

    def __init__(self, name: str, kind: str, size: int, buffer_format: str) -> None:
        super().__init__(size, buffer_format, kind in "fc")
        self.name = name
        self.kind = kind  # NumPy's letter: b, i, u, f or c, and S for strings.
        self.is_bool = kind == "b"
        self.is_integer = kind in "iu"
        self.is_unsigned = kind == "u"
        self.is_floating = kind == "f"
        self.is_complex = kind == "c"
        self.is_numeric = kind in "iufc"

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16":
            import ml_dtypes  # Slow to import, and seldom needed.

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(object if self.kind == "S" else self.name)

    @property
    def as_numpy_dtype(self) -> type:
        return self.numpy.type

    @property
    def base_dtype(self) -> "DType":
        return self

    @property
    def real_dtype(self) -> "DType":
        return _BY_NAME[f"float{4 * self.size}"] if self.is_complex else self

    @property
    def min(self) -> Any:
        return self._limits().min

    @property
    def max(self) -> Any:
        return self._limits().max

    def _limits(self) -> Any:
        if self.name == "bfloat16":
            import ml_dtypes

            return ml_dtypes.finfo(self.numpy)
        if self.kind not in "iuf":
            raise TypeError(f"{self.name} has no smallest or largest value")
        return np.finfo(self.numpy) if self.is_floating else np.iinfo(self.numpy)

    def is_compatible_with(self, other: Any) -> builtins.bool:
        return self is as_dtype(other)

    def __eq__(self, other: object) -> builtins.bool:
        if isinstance(other, DType) or other is None:
            return self is other
        try:
            return self is as_dtype(other)
        except TypeError:
            return False

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: '{self.name}'>"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


bool = DType("bool", "b", 1, "?")
int8 = DType("int8", "i", 1, "b")
int16 = DType("int16", "i", 2, "h")
int32 = DType("int32", "i", 4, "i")
int64 = DType("int64", "i", 8, np.dtype(np.int64).char)
uint8 = DType("uint8", "u", 1, "B")
uint16 = DType("uint16", "u", 2, "H")
uint32 = DType("uint32", "u", 4, "I")
uint64 = DType("uint64", "u", 8, np.dtype(np.uint64).char)
float16 = DType("float16", "f", 2, "e")
bfloat16 = DType("bfloat16", "f", 2, "")
float32 = DType("float32", "f", 4, "f")
float64 = DType("float64", "f", 8, "d")
complex64 = DType("complex64", "c", 8, "Zf")
complex128 = DType("complex128", "c", 16, "Zd")
string = DType("string", "S", np.dtype(object).itemsize, "")

_BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
_BY_NAME |= {"half": float16, "float": float32, "double": float64}
_BY_PYTHON_TYPE = {float: float32, builtins.bool: bool, str: string, bytes: string}


@functools.cache
def _from_numpy(dtype: np.dtype[Any]) -> DType:
    return string if dtype.kind in "OSUT" else _BY_NAME[dtype.name]


def as_dtype(type_value: Any) -> DType:
    """Returns the DType that a DType, a name, a NumPy type or a Python type stands for."""
    if isinstance(type_value, DType):
        return type_value
    try:
        if isinstance(type_value, str):
            return _BY_NAME[type_value]
        if type_value is not None:
            return _BY_PYTHON_TYPE.get(type_value) or _from_numpy(np.dtype(type_value))
    except (KeyError, TypeError, ValueError):
        pass
    raise TypeError(f"cannot convert {type_value!r} to a DType")
