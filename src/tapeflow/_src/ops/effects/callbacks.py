"""Calling Python from compiled code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tapeflow._src._native import current_trace
from tapeflow._src.deferred.barriers import call_outside
from tapeflow._src.deferred.closures import call_noting_closure
from tapeflow._src.deferred.history import call_once
from tapeflow._src.deferred.pending import Pending, defer
from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.composites import CompositeSpec, CompositeTensor, holds_composite
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.protocols import Operation
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.sizes import merge_dims
from tapeflow._src.ir.trace import at_user_line, recording
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.effects.printing import staged_operation
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, InvalidArgumentError

# What `Tout` declares: one result, a list of results, or none.
ResultType: TypeAlias = DTypeLike | TensorSpec
ResultTypes: TypeAlias = ResultType | list[ResultType] | list[DType] | tuple[ResultType, ...] | None


def _declared(Tout: ResultTypes) -> list[TensorType]:  # noqa: N803
    items = [] if Tout is None else Tout if isinstance(Tout, list | tuple) else [Tout]
    return [
        item.type if isinstance(item, TensorSpec) else TensorType(dtypes.as_dtype(item), None)
        for item in items
    ]


def _result(value: TensorLike, declared: TensorType, name: str) -> Tensor:
    tensor = to_tensor(value, hint=declared.dtype)
    if tensor.dtype is not declared.dtype:
        raise DTypeError(f"{name} returned {tensor.type}, but Tout says {declared.dtype.name}")
    merge_dims(tensor.dims, declared.dims)
    return tensor


def _call(
    func: Callable[..., Any],
    run: Callable[..., Any],
    inp: Sequence[TensorLike] | None,
    Tout: ResultTypes,  # noqa: N803
    differentiable: bool,
    stateful: bool,
) -> Tensor | list[Tensor] | Operation | None:
    """Calls or stages run(*tensors), which is `func` with the conversions that it needs."""
    if not callable(func):
        raise ValueError(f"func must be callable, not {func!r}")
    if not isinstance(inp, list | tuple):
        raise TypeError(f"inp must be a list of tensors, not a {type(inp).__name__}")
    inputs, types = [to_tensor(x) for x in inp], _declared(Tout)
    label = f"the Python function {getattr(func, '__name__', type(func).__name__)}"

    def function(*values: Tensor) -> Sequence[Tensor]:
        answer = run(*values)
        if not types:
            return []
        several = isinstance(answer, list | tuple if isinstance(Tout, list | tuple) else tuple)
        results = list(answer) if several else [] if answer is None else [answer]
        if len(results) != len(types):
            raise InvalidArgumentError(
                f"{label} returned {len(results)} values, but Tout lists {len(types)}"
            )
        return [_result(value, t, label) for value, t in zip(results, types, strict=True)]

    moving = frozenset(i for i, x in enumerate(inputs) if differentiable and x.dtype.differentiable)
    depends = [moving if t.dtype.differentiable else frozenset() for t in types]
    staged = functools.partial(call_once, function) if stateful else function
    if stateful and current_trace():
        staged = functools.partial(call_outside, staged)
        if differentiable and any(t.dtype.differentiable for t in types):
            staged = functools.partial(call_noting_closure, staged, label)
    pending = Pending(
        staged, types, depends, effectful=stateful, eager=True, barrier=stateful, name=label
    )
    with at_user_line(label):
        outputs = list(defer(pending, inputs))
    if not types:
        return staged_operation()
    return outputs if isinstance(Tout, list | tuple) else outputs[0]


def _call_on_components(
    func: Callable[..., Any],
    inp: Sequence[TensorLike | CompositeTensor],
    Tout: ResultTypes,  # noqa: N803
) -> Any:
    """`py_function`, where sparse or ragged tensors are among the inputs or the results."""
    given = [x if isinstance(x, CompositeTensor) else to_tensor(x) for x in inp]
    components, arguments = nest.split(given, expand_composites=True)
    specs = [] if Tout is None else list(Tout) if isinstance(Tout, list | tuple) else [Tout]
    declared, results = nest.split(specs, expand_composites=True)

    def run(*tensors: Tensor) -> list[object]:
        answer = func(*arguments.unflatten(tensors))
        values = answer if isinstance(answer, list | tuple) and specs != [Tout] else [answer]
        if specs and len(values) != len(specs):
            raise InvalidArgumentError(f"got {len(values)} results, but Tout lists {len(specs)}")
        flat: list[object] = []
        for value, spec in zip(values, specs, strict=False):
            if isinstance(spec, CompositeSpec):
                flat += nest.flatten(spec._conform(value), expand_composites=True)
            else:
                flat.append(value)
        return flat

    outputs = _call(func, run, components, declared, differentiable=True, stateful=True)
    if not isinstance(outputs, list):
        return outputs
    values = results.unflatten(outputs)
    return values if isinstance(Tout, list | tuple) else values[0]


def _decorator(
    caller: Callable[..., Any], **options: ResultTypes | bool
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(func: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(func)(lambda *args: caller(func, args, **options))

    return decorate


def numpy_function(
    func: Callable[..., Any] | None = None,
    inp: Sequence[TensorLike] | None = None,
    Tout: ResultTypes | None = None,  # noqa: N803
    stateful: bool = True,
    name: str | None = None,
) -> Any:
    """Calls a Python function on NumPy arrays, each time that the program reaches this point.

    It sees the assignments made before it, and what follows sees its own. Its results have no
    gradient, but `tf.custom_gradient` can give them one. A derivative never calls it again.

    Args:
        func: A function that takes a copy of each tensor in `inp` as an array, and returns an array
            for each item of `Tout`. Leave it out to use this as a decorator.
        inp: A list of tensors.
        Tout: The dtype of the result, or a list of dtypes for several. While tracing, their shapes
            are unknown, unless a TensorSpec stands in place of the dtype.
        stateful: Whether the function has effects or uses variables. If not, a call may be dropped
            or repeated.
        name: A name for the op.

    Returns:
        A tensor, or a list of tensors if `Tout` is a list. With no results declared, None, or
        inside a `tf.Graph` the operation to run. Without `func`, a decorator.

    Examples:
        >>> @tf.function
        ... def median(x):
        ...     return tf.numpy_function(np.median, [x], tf.float32)
        >>> float(median(tf.constant([1.0, 9.0, 2.0])))
        2.0
    """
    if func is None:
        return _decorator(numpy_function, Tout=Tout, stateful=stateful, name=name)

    def run(*tensors: Tensor) -> Any:
        arrays = [np.array(to_numpy(x)) for x in tensors]
        with recording(()):
            return func(*(a.item() if a.dtype == object and not a.ndim else a for a in arrays))

    return _call(func, run, inp, Tout, differentiable=False, stateful=stateful)


def py_function(
    func: Callable[..., Any] | None = None,
    inp: Sequence[TensorLike] | None = None,
    Tout: ResultTypes | None = None,  # noqa: N803
    name: str | None = None,
) -> Any:
    """Calls a Python function on eager tensors, each time that the program reaches this point.

    It sees the assignments made before it, and what follows sees its own. The ops that it runs are
    differentiable in `inp`. They are saved for that, so a derivative never calls it again. A
    derivative that is taken inside a trace does not reach the variables in its closure, and warns
    of that when it runs: pass those in `inp`.

    Args:
        func: A function that takes the tensors in `inp`, and returns a tensor for each item of
            `Tout`. Leave it out to use this as a decorator.
        inp: A list of tensors.
        Tout: The dtype or TensorSpec of the result, or a list of them for several. While tracing,
            the shape of a result is unknown unless a TensorSpec gives it.
        name: A name for the op.

    Returns:
        A tensor, or a list of tensors if `Tout` is a list. With no results declared, None, or
        inside a `tf.Graph` the operation to run. Without `func`, a decorator.

    Examples:
        >>> @tf.py_function(Tout=tf.float32)
        ... def halve_if_large(x):
        ...     return x / 2 if x.numpy() > 10 else x
        >>> float(tf.function(halve_if_large)(tf.constant(12.0)))
        6.0
    """
    if func is None:
        return _decorator(py_function, Tout=Tout, name=name)
    if holds_composite((inp, Tout)):
        return _call_on_components(func, inp or [], Tout)
    return _call(func, func, inp, Tout, differentiable=True, stateful=True)
