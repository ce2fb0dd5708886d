"""The kinds of argument that public functions take, for their annotations."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.dtypes import DTypeLike as DTypeLike
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.types import Tensor

_Leaf = TypeVar("_Leaf")


class SupportsArray(Protocol):
    """Data that NumPy can read, such as an array, a pandas table or an IndexedSlices."""

    def __array__(self) -> np.ndarray: ...


class SupportsTensor(Protocol):
    """An object that makes a tensor of itself, as a Keras variable does. Gradients flow through."""

    def __tf_tensor__(self, dtype: DType | None, name: str | None, /) -> "TensorLike": ...


Scalar: TypeAlias = bool | int | float | complex | str | bytes | np.generic
# Whatever `convert_to_tensor` takes.
TensorLike: TypeAlias = (
    Tensor | VariableBase | SupportsArray | SupportsTensor | Scalar | Sequence["TensorLike"]
)
# A static argument may be given as a tensor. Inside an `@op` it is a Python value by then.
IntLike: TypeAlias = SupportsIndex
Axis: TypeAlias = IntLike | Sequence[IntLike] | None  # None stands for every axis.
ShapeLike: TypeAlias = TensorShape | IntLike | Sequence[IntLike | None]
# A leaf, or sequences and mappings of leaves to any depth.
Nest: TypeAlias = _Leaf | Sequence["Nest[_Leaf]"] | Mapping[Any, "Nest[_Leaf]"]
