"""Saving and loading the weights of a module."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tapeflow._src.graph_mode.graph import OperationGraph
from tapeflow._src.graph_mode.ops import group
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.protocols import GraphVariable
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.state.checkpoint import object_graph, shards, storage
from tapeflow._src.state.checkpoint.object_graph import ObjectGraph, Ties
from tapeflow._src.state.checkpoint.slots import warn_of_guess
from tapeflow._src.state.module import Module
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import DTypeError, NotFoundError, ShapeError

Names = Mapping[str, str | None] | Callable[[str], str | None]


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
    # All are converted first, since that may run out of memory, or warn of an overflow.
    values = [(v, from_numpy(array.astype(v.dtype.numpy, copy=False))) for v, array in pairs]
    with graph.as_default() if isinstance(graph, OperationGraph) else eagerly():
        done = group([variable.assign(value) for variable, value in values])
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
    variables, _, ties = object_graph.describe(module)
    if not variables:
        raise ValueError("the module has no weights to save; build it first")
    arrays = {name: value_of(variable) for name, variable in variables.items()}
    storage.write(path, arrays, object_graph.encode_ties(ties))


def _by_saved_name(graph: ObjectGraph, saved: Ties) -> dict[str, Variable]:
    """The variables, with the slots of any optimizer renamed to where the file has them."""
    renamed: dict[str, str] = {}
    for optimizer, ties in graph.ties.items():
        places = {tie.variable: tie.slots for tie in saved.get(optimizer, ()) if tie.variable}
        untied = (tie.slots for tie in saved.get(optimizer, ()) if not tie.variable)
        guessed = []
        for tie in ties:
            place = places.get(tie.variable or "")
            if place is None:
                place = next(untied, f"{tie.slots} (of {tie.name})" if saved else tie.slots)
                guessed.append(graph.variables[min(graph.edges[tie.slots].values())].type)
            renamed |= {at: f"{place}/{name}" for name, at in graph.edges[tie.slots].items()}
        if len(set(guessed)) < len(guessed):
            warn_of_guess(optimizer, "they go out in order of first use")
    return {renamed.get(name, name): variable for name, variable in graph.variables.items()}


def _renamed(
    arrays: Mapping[str, np.ndarray], names: Names, source: storage.PathLike
) -> dict[str, np.ndarray]:
    if isinstance(names, Mapping):
        if absent := names.keys() - arrays.keys():
            raise NotFoundError(f"names has {_some(absent)}, which {source} lacks")
        targets = {name: names.get(name, name) for name in arrays}
    else:
        targets = {name: names(name) for name in arrays}
    sources: dict[str, str] = {}
    for name, target in targets.items():
        if target is not None and sources.setdefault(target, name) != name:
            raise ValueError(f"names maps both {sources[target]!r} and {name!r} to {target!r}")
    return {target: arrays[name] for target, name in sources.items()}


def load_weights(module: Module, path: storage.PathLike, names: Names | None = None) -> None:
    """Assigns a module's variables from safetensors, which `save_weights` or another library wrote.

    Floats are converted to the precision of their variables. After any error, no variable has
    changed.

    Args:
        module: A `tf.Module` whose variables all exist. A layer must have been built.
        path: A safetensors file, the JSON index of a sharded one, or a folder that holds
            `model.safetensors` or `model.safetensors.index.json`.
        names: A dict or a function from a name in the file to the path of attributes that leads to
            its variable, such as "dense/kernel", or to None for an array to leave out. A name that
            a dict lacks stays as it is.

    Raises:
        NotFoundError: If there is no such file, or it or the module lacks a weight that the other
            has.
        ShapeError: If a weight has another shape.
        DataLossError: If the file is damaged.
    """
    arrays, metadata, version = shards.read(path)
    if names is not None:
        arrays = _renamed(arrays, names, path)
    graph = object_graph.describe(module)
    if version == 1:
        whole, graph = graph, object_graph.describe(module, version=1)
        saved = {variable.serial for variable in graph.variables.values()}
        if left := [name for name, x in whole.variables.items() if x.serial not in saved]:
            message = f"{path} is of version 1, which left out weights such as {_some(left)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    assign_all(_by_saved_name(graph, object_graph.decode_ties(metadata)), arrays, path)
