"""The kinds of value that transforms pass around, for their annotations."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tapeflow._src._native import VariableBase
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.types import Tensor

_Leaf = TypeVar("_Leaf")

# A leaf, or lists, tuples and dicts of leaves to any depth.
Nest: TypeAlias = _Leaf | Sequence["Nest[_Leaf]"] | Mapping[Any, "Nest[_Leaf]"]
Source: TypeAlias = Tensor | VariableBase  # What a derivative can be taken with respect to.
Target: TypeAlias = Source | IndexedSlices  # What a derivative can be taken of.
