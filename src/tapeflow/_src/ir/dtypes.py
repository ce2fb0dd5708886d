"""Element types."""

import builtins
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

import tapeflow._src._native as _native


class DType(_native.DType):
    """The type of a tensor's elements, such as `tf.float32`.

    There is one instance of each, which `tf.as_dtype` finds, so do not call the constructor. A
    dtype equals whatever stands for it, such as "float32" or `np.float32`. It has a `name`, a
    `size` in bytes, and the flags `is_bool`, `is_integer`, `is_unsigned`, `is_floating`,
    `is_complex` and `is_numeric`. No op promotes one dtype to another: use `tf.cast`.

    Args:
        name: The name, as NumPy spells it.
        kind: NumPy's letter for the family, or S for strings.
        size: The bytes in one element.
        buffer_format: The format in Python's buffer protocol, or empty if it has none.
        number: TensorFlow's number for the dtype.

    Examples:
        >>> tf.float32.size, tf.float32.is_floating, tf.int8.max
        (4, True, 127)
        >>> tf.complex64.real_dtype
        tf.float32
    """

    is_quantized = False
    is_numpy_compatible = True

    def __init__(
        self, name: str, kind: str, size: int, buffer_format: str, number: int = 0
    ) -> None:
        super().__init__(size, buffer_format, kind in "fc")
        self.name = name
        self.as_datatype_enum = number  # TensorFlow's number for it, in which 0 is for none.
        self.kind = kind  # NumPy's letter: b, i, u, f or c, and S for strings.
        self.is_bool = kind == "b"
        self.is_integer = kind in "iu"
        self.is_unsigned = kind == "u"
        self.is_floating = kind == "f"
        self.is_complex = kind == "c"
        self.is_numeric = kind in "iufc"

    @functools.cached_property
    def numpy(self) -> np.dtype:
        """The NumPy dtype of the elements, which is `object` for strings."""
        if self.name == "bfloat16":
            import ml_dtypes  # Slow to import, and seldom needed.

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(object if self.kind == "S" else self.name)

    @property
    def as_numpy_dtype(self) -> type:
        """The NumPy scalar type of the elements."""
        return object if self.kind == "S" else self.numpy.type

    @property
    def base_dtype(self) -> "DType":
        """The dtype itself: there are no reference dtypes."""
        return self

    @property
    def real_dtype(self) -> "DType":
        """The dtype of each part of a complex number. For other dtypes, the dtype itself."""
        return _BY_NAME[f"float{4 * self.size}"] if self.is_complex else self

    @functools.cached_property
    def info(self) -> Any:
        """NumPy's `finfo` or `iinfo`, which have different members."""
        if self.name == "bfloat16":
            import ml_dtypes

            return ml_dtypes.finfo(self.numpy)
        if self.kind not in "iuf":
            raise TypeError(f"{self.name} has no smallest or largest value")
        return np.finfo(self.numpy) if self.is_floating else np.iinfo(self.numpy)

    @property
    def min(self) -> float:
        """The least finite value. Only integers and real floats have one."""
        return self.info.min

    @property
    def max(self) -> float:
        """The greatest finite value. Only integers and real floats have one."""
        return self.info.max

    @property
    def limits(self) -> tuple[float, float]:
        """The range of intensities in an image of this dtype."""
        if self.kind in "cS":
            raise ValueError(f"{self.name} has no range of intensities")
        return 0, self.max if self.is_integer else 1

    def is_compatible_with(self, other: "DTypeLike") -> builtins.bool:
        """Tells whether `other` stands for the same dtype.

        Args:
            other: Anything that `tf.as_dtype` takes.

        Returns:
            A bool.

        Raises:
            TypeError: If `other` stands for no dtype.
        """
        return self is as_dtype(other)

    def is_subtype_of(self, other: "DTypeLike") -> builtins.bool:
        """Tells whether `other` is the same dtype, since none includes another.

        Args:
            other: The dtype to compare with.

        Returns:
            A bool.
        """
        return self == other

    def most_specific_common_supertype(self, types: "Iterable[DTypeLike]") -> "DType | None":
        """Finds the dtype that covers this one and others.

        Args:
            types: The other dtypes.

        Returns:
            The dtype itself if all of `types` are the same, and otherwise None.
        """
        return self if all(self == other for other in types) else None

    def __eq__(self, other: object) -> builtins.bool:
        if isinstance(other, DType) or other is None:
            return self is other
        try:
            return self is as_dtype(other)  # type: ignore[arg-type]  # It refuses the rest.
        except TypeError:
            return False

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"tf.{self.name}"

    def __str__(self) -> str:
        return f"<dtype: '{self.name}'>"

    def __reduce__(self) -> "tuple[Callable[[str], DType], tuple[str]]":
        return as_dtype, (self.name,)


DTypeLike: TypeAlias = DType | np.dtype | type | str | int

bool = DType("bool", "b", 1, "?", 10)
int8 = DType("int8", "i", 1, "b", 6)
int16 = DType("int16", "i", 2, "h", 5)
int32 = DType("int32", "i", 4, "i", 3)
int64 = DType("int64", "i", 8, np.dtype(np.int64).char, 9)
uint8 = DType("uint8", "u", 1, "B", 4)
uint16 = DType("uint16", "u", 2, "H", 17)
uint32 = DType("uint32", "u", 4, "I", 22)
uint64 = DType("uint64", "u", 8, np.dtype(np.uint64).char, 23)
float16 = DType("float16", "f", 2, "e", 19)
bfloat16 = DType("bfloat16", "f", 2, "", 14)
float32 = DType("float32", "f", 4, "f", 1)
float64 = DType("float64", "f", 8, "d", 2)
complex64 = DType("complex64", "c", 8, "Zf", 8)
complex128 = DType("complex128", "c", 16, "Zd", 18)
string = DType("string", "S", np.dtype(object).itemsize, "", 7)

_BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
_BY_NUMBER = {value.as_datatype_enum: value for value in _BY_NAME.values()}
_BY_NAME |= {"half": float16, "float": float32, "double": float64}
_BY_PYTHON_TYPE = {float: float32, builtins.bool: bool, str: string, bytes: string}


@functools.cache
def _from_numpy(dtype: np.dtype) -> DType:
    return string if dtype.kind in "OSUT" else _BY_NAME[dtype.name]


def as_dtype(type_value: DTypeLike) -> DType:
    """Finds the DType that a name, a number, a NumPy type or a Python type stands for.

    Python's `float` and the name "float" stand for float32, and `int` for int64. NumPy's strings
    and objects stand for `tf.string`.

    Args:
        type_value: A DType, its name, TensorFlow's number for it, or a type.

    Returns:
        The DType.

    Raises:
        TypeError: If there is no such dtype.

    Examples:
        >>> tf.as_dtype("int32"), tf.as_dtype(np.float64), tf.as_dtype(float)
        (tf.int32, tf.float64, tf.float32)
    """
    if isinstance(type_value, DType):
        return type_value
    try:
        if isinstance(type_value, np.dtype):
            return _from_numpy(type_value)
        if isinstance(type_value, str):
            return _BY_NAME[type_value]
        if isinstance(type_value, int):
            if type(type_value) is int:  # A bool or an enum is no dtype's number.
                return _BY_NUMBER[type_value]
        elif type_value is not None:
            return _BY_PYTHON_TYPE.get(type_value) or _from_numpy(np.dtype(type_value))
    except (KeyError, TypeError, ValueError):
        pass
    raise TypeError(f"cannot convert {type_value!r} to a DType")
