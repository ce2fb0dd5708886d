"""Where the core learns of back ends, which it never imports."""

from collections.abc import Callable, Sequence
from typing import Any

import tapeflow._native as _native
from tapeflow._native import Routine
from tapeflow.core.frame import eagerly
from tapeflow.core.graph import Graph
from tapeflow.core.tensor import Tensor

# Turns a graph of known shapes into a native Program, or any function from tensors to tensors.
Compiler = Callable[[Graph], Callable[..., Sequence[Tensor]]]

_compilers: dict[str, Compiler] = {}


def register_backend(name: str, compiler: Compiler) -> None:
    _compilers[name] = compiler


def _compile(routine: Routine) -> Any:
    with eagerly():
        return _compilers["cpu"](routine.graph)


_native.hooks["compile"] = _compile
