"""The kinds of nest that the libraries take, for their annotations.

A function whose result is nested like one of its arguments returns `Any`, since no annotation can
say that.
"""

from typing import TypeAlias

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import Nest, Scalar, SupportsArray, SupportsTensor
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.foreign import ForeignModule
from tapeflow._src.state.module import Module

_Leaf: TypeAlias = (
    Tensor | VariableBase | CompositeTensor | SupportsArray | SupportsTensor | Scalar | None
)
TensorNest: TypeAlias = Nest[_Leaf]
# What can be differentiated in. A module stands for the list of its trainable variables.
ParameterNest: TypeAlias = Nest[_Leaf | Module | ForeignModule]
