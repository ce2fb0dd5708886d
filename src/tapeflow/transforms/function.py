"""tf.function: trace once for each signature, and run compiled."""

import functools
from collections.abc import Callable
from typing import Any

from tapeflow._native import Dispatcher
from tapeflow.core import nest
from tapeflow.core.graph import Options
from tapeflow.core.shapes import TensorSpec
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import Literal, to_tensor
from tapeflow.dispatch.dispatcher import Role, static_key
from tapeflow.dispatch.tracing import Traced, trace

_run_eagerly = False
_functions: list[Any] = []


def run_functions_eagerly(run_eagerly: bool) -> None:
    """Makes every `tf.function` call its Python code directly, which helps when debugging."""
    global _run_eagerly
    _run_eagerly = bool(run_eagerly)
    for dispatcher in _functions:
        dispatcher.bypass = _run_eagerly


def functions_run_eagerly() -> bool:
    """Returns the setting of `run_functions_eagerly`."""
    return _run_eagerly


class _Tracer:
    """What a function does inside a trace: it finds the graph for its arguments, and inlines it.

    An eager call that misses the native cache is traced too, so it also ends up here.
    """

    def __init__(self, function: Callable[..., Any], signature: Any) -> None:
        self.function, self.signature = function, signature
        self.traces: dict[Any, Traced] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _run_eagerly:
            return self.function(*args, **kwargs)
        if self.signature is not None:
            args = nest.map_structure(_conformed, tuple(self.signature), args)
        leaves, structure = nest.split((args, kwargs))
        leaves = [to_tensor(x) if isinstance(x, Literal) else x for x in leaves]
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        types = [x.type for x in nest.flatten(self.signature or tensors) if x is not None]
        key = structure, *types, *(None if isinstance(x, Tensor) else static_key(x) for x in leaves)

        def call(*symbols: Tensor) -> Any:
            rest = iter(symbols)
            args, kwargs = structure.unflatten(
                [next(rest) if isinstance(x, Tensor) else x for x in leaves]
            )
            return self.function(*args, **kwargs)

        if key not in self.traces:
            self.traces[key] = trace(call, types)
        return self.traces[key](*tensors)


def _conformed(spec: TensorSpec, value: Any) -> Tensor:
    tensor = to_tensor(value, spec.dtype)
    if not spec.is_compatible_with(tensor):
        raise TypeError(f"an argument of type {tensor.type} does not match {spec}")
    return tensor


def function(
    func: Callable[..., Any] | None = None,
    input_signature: Any = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
) -> Any:
    """Compiles `func`. With `jit_compile=False`, its graph runs op by op instead."""
    if func is None:
        return lambda func: function(func, input_signature, autograph, jit_compile)
    dispatcher: Any = Dispatcher(_Tracer(func, input_signature), bytes([Role.NEST]), {})
    functools.update_wrapper(dispatcher, func, updated=())
    dispatcher.options = lambda: Options(jit_compile is not False, input_signature is None)
    dispatcher.bypass = _run_eagerly
    _functions.append(dispatcher)
    return dispatcher
