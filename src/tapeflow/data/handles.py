"""How pipelines and iterators pass through graphs.

A handle is a string tensor that carries a Python object. While a function is traced, each method of
a dataset stages a node that calls Python on handles when the graph runs. So one trace serves all
datasets with the same elements, and a dataset may be built from tensors that have no value yet.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import current_trace, from_buffer
from tapeflow._src.deferred.pending import Pending, defer
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.effects.callbacks import py_function
from tapeflow._src.util import nest
from tapeflow._src.util.errors import InvalidArgumentError

HANDLE = TensorType(dtypes.string, ())
_serials = itertools.count()


class _Carrier(bytes):
    """No two have the same text, so nothing that compares strings can mix them up."""

    target: object

    def __bytes__(self) -> bytes:
        return self  # Tensors copy their strings with `bytes`.


def handle_for(target: object) -> Tensor:
    carrier, array = _Carrier(b"handle %d" % next(_serials)), np.empty((), object)
    carrier.target, array[()] = target, carrier
    return from_buffer(HANDLE, array, False)


def target_of(handle: Tensor) -> Any:
    carrier = to_numpy(handle).item()
    if not isinstance(carrier, _Carrier):
        raise InvalidArgumentError(f"{carrier!r} stands for no dataset or iterator")
    return carrier.target


def targets_among(values: Iterable[object]) -> list[object]:
    """What those of the values that are handles carry."""
    strings = (to_numpy(x).item() for x in values if type(x) is Tensor and x.type is HANDLE)
    return [x.target for x in strings if isinstance(x, _Carrier)]


def call(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[object],
    types: Sequence[TensorType],
    name: str,
    effects: bool = False,
) -> Sequence[Tensor]:
    """Calls function(*arguments) now or, in a trace, when the tensors among them have values.

    With `effects` it is a callback, which runs exactly once and may use variables.
    """
    if current_trace() is None:
        return function(*arguments)
    leaves, structure = nest.split(tuple(arguments), expand_composites=True)
    inputs = [x for x in leaves if isinstance(x, Tensor)]
    static = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}

    def run(*values: Tensor) -> list[Tensor]:
        rest = iter(values)
        given = [static[i] if i in static else next(rest) for i in range(structure.num_leaves)]
        return list(function(*structure.unflatten(given)))

    if not effects:
        return defer(Pending(run, types, [frozenset()] * len(types), eager=True, name=name), inputs)
    run.__name__ = name
    results = py_function(run, inputs, tuple(TensorSpec(t.dims, t.dtype) for t in types))
    return results if types else ()
