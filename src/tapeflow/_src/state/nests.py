"""The kinds of nest that the libraries take, for their annotations.

A function whose result is nested like one of its arguments returns `Any`, since no annotation can
say that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.state.module import Module

TensorNest: TypeAlias = "TensorLike | Sequence[TensorNest] | Mapping[Any, TensorNest] | None"
# What can be differentiated in. A module stands for the list of its trainable variables.
ParameterNest: TypeAlias = (
    "TensorNest | Module | Sequence[ParameterNest] | Mapping[Any, ParameterNest]"
)
