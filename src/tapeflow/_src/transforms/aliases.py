"""The kinds of value that transforms pass around, for their annotations."""

from typing import TypeAlias

from tapeflow._src._native import VariableBase
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.types import Tensor

Source: TypeAlias = Tensor | VariableBase  # What a derivative can be taken with respect to.
Watched: TypeAlias = Source | CompositeTensor  # What a user may name as a source.
Target: TypeAlias = Watched | IndexedSlices  # What a derivative can be taken of.
