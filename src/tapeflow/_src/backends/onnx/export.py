"""`to_onnx`: tracing a function, and naming its inputs and outputs."""

import importlib.util
import inspect
import itertools
import os
from collections.abc import Callable, Sequence

from tapeflow._src.backends.onnx.refusals import refusal
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.state import StreamBase
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.trace import eagerly, with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.function import function as functions
from tapeflow._src.transforms.function.signatures import Specs
from tapeflow._src.util import nest


def to_onnx(
    function: Callable[..., object],
    path: str | os.PathLike[str],
    input_signature: Sequence[Specs] | None = None,
) -> None:
    """Writes a function to an ONNX file, with the present values of its variables.

    The function is traced as by `tf.function`, and may have loops, branches and derivatives. A size
    of None stays open. The file fails, when it runs, for sizes that the function refuses. A model
    of more than 2 GB keeps its weights in a second file beside `path`. It needs the extra `onnx`.

    An input is named by its spec, or else by its parameter or its key in a dict. An output is named
    by its key in a dict, or else is `output`, or `output_0`, `output_1` and so on.

    Args:
        function: A Python function, a `tf.function`, a layer or a Keras model.
        path: The file to write. What is there is replaced only once the new file is complete.
        input_signature: A TensorSpec of known rank, or a nest of them, for each argument. It may be
            left out for a `tf.function` that has one.

    Raises:
        UnimplementedError: If the function uses an op that ONNX lacks, calls back into Python,
            changes a variable, or makes a shape that depends on data. The message names the op and
            the line that called it, and no file is written.

    Examples:
        >>> import os, tempfile
        >>> def force(position):
        ...     with tf.GradientTape() as tape:
        ...         tape.watch(position)
        ...         energy = tf.reduce_sum(position**2)
        ...     return -tape.gradient(energy, position)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     tf.export.to_onnx(force, f"{folder}/force.onnx", [tf.TensorSpec([None, 3])])
        ...     os.listdir(folder)
        ['force.onnx']
    """
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("to_onnx needs the package onnx: pip install 'tapeflow[onnx]'")
    from tapeflow._src.backends.onnx import files, model  # These import onnx.

    target = os.fsdecode(path)
    if not os.path.basename(target) or os.path.isdir(target):
        raise IsADirectoryError(f"path must name a file, such as model.onnx, but is {target!r}")
    signature = _signature(function, input_signature)
    specs, structure = nest.split(signature)

    def flat(*tensors: Tensor) -> object:
        return with_autograph(function)(*structure.unflatten(tensors))

    with eagerly():
        concrete = functions.function(flat).get_concrete_function(*specs)
        traced = concrete.staged.specialization.traced
        _refuse_writes(traced)
        weights = [to_numpy(to_tensor(x)) for x in traced.captures]
        inputs = _input_names(function, specs, structure)
        names = _distinct([*inputs, *_output_names(traced)])
        exported = model.Model(traced.graph, names[: len(specs)], names[len(specs) :], weights)
        files.save(target, *exported.write())


def _signature(function: Callable[..., object], given: Sequence[Specs] | None) -> list[Specs]:
    if not callable(function):
        raise TypeError(f"to_onnx needs something callable, not {function!r}")
    unbound = function.__func__ if inspect.ismethod(function) else function
    if given is None and isinstance(unbound, functions.Function):
        given = unbound.input_signature
    if not isinstance(given, list | tuple):
        raise TypeError(f"input_signature must list a TensorSpec for each argument, not {given!r}")
    for spec in nest.flatten(given):
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"input_signature may hold only TensorSpecs, not {spec!r}")
        if spec.shape.rank is None:
            raise ValueError(f"ONNX needs the rank of each input, which {spec!r} leaves open")
    return list(given)


def _refuse_writes(traced: Traced) -> None:
    values = traced.graph.outputs[sum(traced.present) :]
    for variable, value in zip(traced.writes, values, strict=True):
        if isinstance(variable, StreamBase):
            reason = "it moves a random stream, and a file has no state; use a stateless op"
        else:
            reason = f"it changes the variable {variable.name!r}, and a file has no state"
        raise refusal(value.node, reason)


def _input_names(
    function: Callable[..., object], specs: Sequence[TensorSpec], structure: nest.Structure
) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [
        spec.name or _name(known[i] if i < len(known) else f"input_{i}", keys)
        for spec, (i, *keys) in zip(specs, structure.paths(), strict=True)
    ]


def _output_names(traced: Traced) -> list[str]:
    if not any(traced.present):
        raise ValueError("the function returns no tensor, so there is nothing to export")
    paths = itertools.compress(traced.structure.paths(), traced.present)
    return [_name("output", keys) for keys in paths]


def _name(root: str, keys: Sequence[object]) -> str:
    parts = keys if keys and isinstance(keys[0], str) and keys[0] else [root, *keys]
    return "_".join(map(str, parts))


def _distinct(names: Sequence[str]) -> list[str]:
    """Numbers each name that is already taken, without taking one that comes later."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}_{i}" for i in itertools.count(1))
        free = (one for one in numbered if one not in found and one not in names)
        found[next(free) if name in found else name] = None
    return list(found)
