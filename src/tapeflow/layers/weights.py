"""Saving and loading the weights of a module."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tapeflow._src.graph_mode.ops import group
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state.checkpoint import storage
from tapeflow._src.state.checkpoint.object_graph import variables_by_path
from tapeflow._src.util.errors import DTypeError, NotFoundError, ShapeError


def _some(names: Any) -> str:
    first, *rest = sorted(names)
    return repr(first) + f" and {len(rest)} more" * bool(rest)


def value_of(variable: Any) -> Any:
    """The value of a variable. That of a graph's variable is in the default session."""
    with eagerly():
        return variable.eval() if hasattr(variable, "graph") else variable.numpy()


def _assign(pairs: list[tuple[Any, np.ndarray]]) -> None:
    graph = getattr(pairs[0][0], "graph", None) if pairs else None
    with graph.as_default() if graph else eagerly():
        done = group([v.assign(array.astype(v.dtype.numpy, copy=False)) for v, array in pairs])
    if done is not None:
        done.run()


def assign_all(variables: Mapping[str, Any], arrays: Mapping[str, np.ndarray], source: Any) -> None:
    """Gives each variable the array of its name, once all are known to fit."""
    if missing := variables.keys() - arrays.keys():
        raise NotFoundError(f"{source} lacks the weight {_some(missing)}")
    if extra := arrays.keys() - variables.keys():
        hint = "" if variables else "; build the model first"
        raise NotFoundError(f"the model lacks the weight {_some(extra)} that is in {source}{hint}")
    for name, variable in variables.items():
        shape, dtype = arrays[name].shape, dtypes.as_dtype(arrays[name].dtype)
        if not variable.shape.is_compatible_with(shape):
            raise ShapeError(f"weight {name!r} has shape {variable.shape}, but {shape} in {source}")
        if dtype is not variable.dtype and not (dtype.is_floating and variable.dtype.is_floating):
            raise DTypeError(
                f"weight {name!r} has dtype {variable.dtype.name}, but {dtype.name} in {source}"
            )
    _assign([(variable, arrays[name]) for name, variable in variables.items()])


def save_weights(module: Any, path: storage.PathLike) -> None:
    """Writes a module's variables to a safetensors file, each under its path of attributes.

    The file has a format version, and replaces an earlier one only once it is whole.
    """
    variables = variables_by_path(module)
    if not variables:
        raise ValueError("the module has no weights to save; build it first")
    storage.write(path, {name: value_of(variable) for name, variable in variables.items()})


def load_weights(module: Any, path: storage.PathLike) -> None:
    """Assigns a built module's variables from a file that `save_weights` wrote.

    If the file is damaged, or any weight is missing, extra or of another shape, none is changed.
    """
    assign_all(variables_by_path(module), storage.read(path)[0], path)
