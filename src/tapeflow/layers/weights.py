"""Saving and loading the weights of a module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tapeflow._src.graph_mode.graph import Graph
from tapeflow._src.graph_mode.ops import group
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.protocols import GraphVariable
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state.checkpoint import storage
from tapeflow._src.state.checkpoint.object_graph import variables_by_path
from tapeflow._src.state.module import Module
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import DTypeError, NotFoundError, ShapeError


def _some(names: Iterable[str]) -> str:
    """Some names for a message: the first, and how many others there are."""
    first, *rest = sorted(names)
    return f"{first!r} and {len(rest)} more" if rest else repr(first)


def value_of(variable: Variable) -> Any:
    """The value of a variable. That of a graph's variable is in the default session."""
    with eagerly():
        return variable.eval() if isinstance(variable, GraphVariable) else variable.numpy()


def _assign(pairs: list[tuple[Variable, np.ndarray]]) -> None:
    """Assigns eagerly or, if the variables belong to a tf.Graph, in the default session."""
    graph = pairs[0][0].graph if pairs and isinstance(pairs[0][0], GraphVariable) else None
    with graph.as_default() if isinstance(graph, Graph) else eagerly():
        done = group([v.assign(array.astype(v.dtype.numpy, copy=False)) for v, array in pairs])
    if done is not None:
        done.run()


def assign_all(
    variables: Mapping[str, Variable], arrays: Mapping[str, np.ndarray], source: storage.PathLike
) -> None:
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


def save_weights(module: Module, path: storage.PathLike) -> None:
    """Writes a module's variables to a safetensors file, each under its path of attributes.

    The file has a format version, and replaces an earlier one only once it is whole.

    Args:
        module: A `tf.Module` that has variables. A layer must have been built.
        path: The file to write. Missing directories are made.

    Examples:
        >>> layer, other = tf.layers.Dense(2), tf.layers.Dense(2)
        >>> layer.build([None, 3])
        >>> other.build([None, 3])
        >>> tf.models.save_weights(layer, "dense.safetensors")
        >>> tf.models.load_weights(other, "dense.safetensors")
        >>> np.array_equal(other.kernel, layer.kernel)
        True
    """
    variables = variables_by_path(module)
    if not variables:
        raise ValueError("the module has no weights to save; build it first")
    storage.write(path, {name: value_of(variable) for name, variable in variables.items()})


def load_weights(module: Module, path: storage.PathLike) -> None:
    """Assigns a module's variables from a file that `save_weights` wrote.

    Floats are converted to the precision of their variables. After any error, no variable has
    changed.

    Args:
        module: A `tf.Module` whose variables all exist. A layer must have been built.
        path: The file to read.

    Raises:
        NotFoundError: If there is no such file, or it or the module lacks a weight that the other
            has.
        ShapeError: If a weight has another shape.
        DataLossError: If the file is damaged.
    """
    assign_all(variables_by_path(module), storage.read(path)[0], path)
