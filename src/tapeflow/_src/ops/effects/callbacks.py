"""Calling Python from compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import current_trace
from tapeflow._src.deferred.pending import Pending, defer
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.sizes import merge_dims
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.errors import DTypeError, InvalidArgumentError


def _declared(Tout: Any) -> list[TensorType]:  # noqa: N803
    items = [] if Tout is None else Tout if isinstance(Tout, list | tuple) else [Tout]
    return [
        item.type if isinstance(item, TensorSpec) else TensorType(dtypes.as_dtype(item), None)
        for item in items
    ]


def _result(value: Any, declared: TensorType, name: str) -> Tensor:
    tensor = to_tensor(value, hint=declared.dtype)
    if tensor.dtype is not declared.dtype:
        raise DTypeError(f"{name} returned {tensor.type}, but Tout says {declared.dtype.name}")
    merge_dims(tensor.dims, declared.dims)
    return tensor


def _call(
    func: Callable[..., Any],
    run: Callable[..., Any],
    inp: Any,
    Tout: Any,  # noqa: N803
    differentiable: bool,
    stateful: bool,
) -> Any:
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
    pending = Pending(function, types, depends, effectful=stateful, eager=True, name=label)
    outputs = list(defer(pending, inputs))
    if not types:
        return current_trace() and current_trace().handle()
    return outputs if isinstance(Tout, list | tuple) else outputs[0]


def _decorator(caller: Callable[..., Any], **options: Any) -> Any:
    def decorate(func: Callable[..., Any]) -> Any:
        return functools.wraps(func)(lambda *args: caller(func, args, **options))

    return decorate


def numpy_function(
    func: Callable[..., Any] | None = None,
    inp: Any = None,
    Tout: Any = None,  # noqa: N803
    stateful: bool = True,
    name: str | None = None,
) -> Any:
    """Calls `func` on the tensors in `inp` as NumPy arrays, each time the program runs.

    `Tout` is the dtype of its result, or a list of them. Results have no static shape and no
    gradient; `tf.custom_gradient` can give them one. A call that is not `stateful` may be dropped
    or repeated. Without `func`, this returns a decorator.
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
    inp: Any = None,
    Tout: Any = None,  # noqa: N803
    name: str | None = None,
) -> Any:
    """Calls `func` eagerly on the tensors in `inp`, each time the program runs.

    `Tout` is the dtype or TensorSpec of its result, or a list of them. Its ops are differentiable
    in `inp`; a compiled derivative calls it again. Without `func`, this returns a decorator.
    """
    if func is None:
        return _decorator(py_function, Tout=Tout, name=name)
    return _call(func, func, inp, Tout, differentiable=True, stateful=True)
