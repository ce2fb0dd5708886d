"""What a transform differentiates in: nests of tensors, variables and modules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.deferred.barriers import hidden
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor, wrapped_source
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import read_if_variable, write_variable
from tapeflow._src.dispatch.tracing import compiled, trace_function
from tapeflow._src.ir.composites import (
    CompositeTensor,
    entries_for,
    entries_in,
    entries_of,
    in_form_of,
)
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.rows import through_components
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.runtime.tensor import Reference
from tapeflow._src.state.checkpoint.object_graph import variables_by_path
from tapeflow._src.state.foreign import ForeignModule
from tapeflow._src.state.module import Module, trainable_in
from tapeflow._src.state.nests import ParameterNest
from tapeflow._src.transforms.stand_ins import withdrawn
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError

_Result = TypeVar("_Result")
Argnums = int | Sequence[int]
Path = list[Hashable]  # The keys and positions that lead to a part of a nest.


def mapped(function: Callable[[Any], Any], structure: object) -> Any:
    """A nest like `structure`, with `function` applied to each leaf."""
    leaves, spec = nest.split(structure)
    return spec.unflatten([function(leaf) for leaf in leaves])


def arrays_as_tensors(structure: object) -> Any:
    """Converts the NumPy arrays in a nest, so that a trace captures them as inputs.

    Left as an array, a value would be a constant of the trace, and each new one would be compiled
    anew.
    """
    return mapped(
        lambda x: to_tensor(x) if isinstance(x, np.ndarray | np.generic) else x, structure
    )


def _with_paths(structure: object) -> Iterator[tuple[Path, Any]]:
    leaves, spec = nest.split(structure)
    return zip(map(list, spec.paths()), leaves, strict=True)


def _at(path: Path) -> str:
    return f" at path {path}" if path else ""


def _is_plain_data(value: object) -> bool:
    return all(isinstance(leaf, int | float | complex) for leaf in nest.flatten(value))


def matching(like: ParameterNest, given: object, what: str) -> list[Tensor]:
    """The leaves of `given` in the order, dtypes and shapes of those of `like`."""

    def walk(like: Any, given: Any, path: Path) -> Iterator[tuple[tuple[Hashable, ...], Tensor]]:
        ours, theirs = nest.children(like), nest.children(given)
        place = f"{what} differ from what they belong to{_at(path)}"
        if ours is None and (theirs is None or _is_plain_data(given)):
            like, given = entries_of(like), entries_for(like, given)
            tensor = to_tensor(given, hint=like.dtype)
            if tensor.dtype is not like.dtype:
                raise TypeError(f"{place}: {tensor.type} is not {like.type}")
            if not tensor.shape.is_compatible_with(like.shape):
                raise ShapeError(f"{place}: {tensor.type} is not {like.type}")
            yield tuple(path), tensor
        elif ours is None or theirs is None or list(ours) != list(theirs):
            items = ["one tensor" if x is None else f"the items {list(x)}" for x in (ours, theirs)]
            raise ValueError(f"{place}: expected {items[0]}, but got {items[1]}")
        else:
            for key, item in ours.items():
                yield from walk(item, theirs[key], [*path, key])

    found = dict(walk(like, given, []))
    return [found[tuple(path)] for path, _ in _with_paths(like)]


class Parameters:
    """A nest to differentiate in. Pass `value` to the function, and watch `leaves`.

    Tensors are replaced by new ones, so that other uses of the same tensor do not count.
    """

    def __init__(self, structure: object) -> None:
        def fresh(leaf: TensorLike | Module) -> ParameterNest:
            return (
                leaf
                if isinstance(leaf, VariableBase | Module | ForeignModule)
                else tf.identity(leaf)
            )

        self.value = mapped(fresh, mapped(wrapped_source, structure))
        self._nest = mapped(_variables_of, self.value)
        self.leaves, self._spec = nest.split(entries_in(self._nest))
        if not self.leaves:
            raise ValueError("there is nothing to differentiate in; has the module been built?")
        for path, leaf in _with_paths(self._nest):
            if not leaf.dtype.differentiable:
                raise TypeError(
                    f"only floats and complex numbers have derivatives, but the input"
                    f"{_at(path)} is {entries_of(leaf).type}"
                )

    def pack(self, leaves: Sequence[Tensor | CompositeTensor]) -> Any:
        """A nest like the parameters, in which each module has become a list."""
        return self._spec.unflatten(leaves)

    def pack_gradient(self, leaves: Sequence[Tensor]) -> Any:
        """Like `pack`, but a sparse or ragged parameter gives its structure to its gradient."""
        return self._spec.unflatten(map(in_form_of, nest.flatten(self._nest), leaves))

    def matching(self, given: object, what: str) -> list[Tensor]:
        """The leaves of `given`, a nest like the parameters. `what` names it in errors."""
        return matching(self._nest, given, what)


def _variables_of(leaf: ParameterNest) -> ParameterNest:
    return trainable_in(leaf) if isinstance(leaf, Module | ForeignModule) else leaf


def select(
    f: Callable[..., _Result],
    argnums: Argnums,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> tuple[Parameters, Callable[[], _Result]]:
    """The arguments at `argnums`, and the call of `f` on them and the others."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= i < len(args) for i in positions):
        raise TypeError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
    if len({i % len(args) for i in positions}) != len(positions):
        raise ValueError(f"argnums names an argument twice: {argnums}")
    single = isinstance(argnums, int)
    chosen = Parameters(args[positions[0]] if single else tuple(args[i] for i in positions))
    args = list(args)
    for i, value in zip(positions, [chosen.value] if single else chosen.value, strict=True):
        args[i] = value
    return chosen, lambda: with_autograph(f)(*args, **kwargs)


def split_aux(result: object, has_aux: bool) -> tuple[Any, Any]:
    """A function's result as a nest of tensors, and what it returned beside that."""
    if not has_aux:
        return mapped(_result, result), None
    if not (isinstance(result, list | tuple) and len(result) == 2):
        raise TypeError("with has_aux, the function must return a pair: its result, and the rest")
    return mapped(_result, result[0]), result[1]


def _result(leaf: TensorLike | CompositeTensor) -> Tensor | CompositeTensor:
    return leaf if isinstance(leaf, CompositeTensor) else to_tensor(leaf)


@op("*parts")
def joined(parts: Sequence[TensorLike]) -> Tensor:
    """All the elements in one vector, of a dtype that holds them all."""
    tensors = [to_tensor(part) for part in parts]
    dtypes = {x.dtype for x in tensors}
    dtype = tensors[0].dtype if len(dtypes) == 1 else np.result_type(*(d.numpy for d in dtypes))
    flat = [cast(layout.flatten_axes(x, 0, len(x.dims)), tf.as_dtype(dtype)) for x in tensors]
    return layout.concat(flat, 0)


@op("vector", "*like")
def parted(vector: TensorLike, like: Sequence[Tensor | VariableBase]) -> list[Tensor]:
    """The inverse of `joined`: a vector's parts, with the dtypes and shapes of `like`."""
    vector, types = to_tensor(vector), [x.type for x in like]
    total = sum(math.prod(x.dims) for x in types)
    if not vector.shape.is_compatible_with(tf.TensorShape((total,))):
        raise ShapeError(f"expected a vector of {total} elements")
    parts, start = [], 0
    for x in types:
        part = layout.narrow(vector, 0, start, math.prod(x.dims))
        parts.append(cast(layout.reshape(part, x.dims), x.dtype))
        start += math.prod(x.dims)
    return parts


def ravel(structure: ParameterNest) -> tuple[Tensor, Callable[[TensorLike], Any]]:
    """Joins all the elements of a nest into one vector.

    Args:
        structure: A nest of tensors, arrays, variables and modules. A module stands for the list of
            its trainable variables.

    Returns:
        The vector, of a dtype that holds all the elements, and a function from any such vector to a
        nest of tensors with the original dtypes and shapes.

    Examples:
        >>> vector, unravel = tf.func.ravel({"a": tf.ones([2, 2]), "b": tf.zeros([])})
        >>> vector.shape.as_list(), float(unravel(vector + 1)["b"])
        ([5], 1.0)
    """
    leaves, spec = nest.split(mapped(_variables_of, structure))
    if not leaves:
        return tf.zeros([0]), lambda vector: spec.unflatten([])
    like = [x if isinstance(x, VariableBase) else to_tensor(x) for x in leaves]
    return joined(like), lambda vector: spec.unflatten(parted(vector, like))


def substituted(
    call: Callable[[], _Result], variables: Sequence[VariableBase], values: Sequence[Tensor]
) -> _Result:
    """Makes a call in which variables have other values. They themselves stay as they are."""
    replaced = {id(variable): value for variable, value in zip(variables, values, strict=True)}

    def staged() -> _Result:
        traced = trace_function(call, [])
        others = replaced | withdrawn(variables)
        inputs = [read_if_variable(others.get(id(x), x)) for x in traced.captures]
        with hidden(traced.graph, variables):
            outputs = replay(traced.graph, inputs)
        for variable, value in zip(traced.writes, outputs[sum(traced.present) :], strict=True):
            if id(variable) not in replaced:
                write_variable(variable, value)
        return traced.pack(outputs)

    return compiled(staged)


def _named_variable(module: Module, key: str | Reference) -> VariableBase:
    if isinstance(key, Reference):
        return key.deref()
    known = variables_by_path(module)
    if key not in known:
        raise ValueError(f"the module has no variable at {key!r}; it has {list(known)}")
    return known[key]


def functional_call(
    module: Module,
    weights: Sequence[TensorLike] | Mapping[Any, TensorLike],
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
) -> Any:
    """Calls a module with other weights, to which its derivatives then go.

    The replaced variables are never assigned. The call is traced, so put it inside `tf.function`
    where speed matters.

    Args:
        module: A callable module whose variables exist.
        weights: A list like `module.trainable_variables`, or a dict of the weights to replace,
            whose keys are paths of attributes such as "dense/kernel", or `variable.ref()`.
        args: A tuple of the call's arguments. Anything else is its only argument.
        kwargs: The call's keywords.

    Returns:
        What `module(*args, **kwargs)` returns with those weights.

    Examples:
        >>> layer = tf.layers.Dense(1, use_bias=False)
        >>> layer.build([None, 2])
        >>> tf.func.functional_call(layer, {"kernel": [[1.0], [2.0]]}, tf.ones([1, 2])).numpy()
        array([[3.]], dtype=float32)
    """
    if isinstance(weights, Mapping):
        like: Any = {
            str(i) if isinstance(k, Reference) else k: _named_variable(module, k)
            for i, k in enumerate(weights)
        }
        weights = dict(zip(like, weights.values(), strict=True))
    else:
        like = trainable_in(module)
    values = matching(like, weights, "the weights")
    if not callable(module):
        raise TypeError(f"a {type(module).__name__} is not callable")
    args, named = arrays_as_tensors((args if isinstance(args, tuple) else (args,), kwargs or {}))
    run = functools.partial(substituted, variables=nest.flatten(like), values=values)
    return through_components(run, lambda: with_autograph(module)(*args, **named))
