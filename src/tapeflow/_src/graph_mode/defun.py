"""Defun: functions that are one operation of a graph, with a compile scope of their own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.graph_mode.definitions import FunctionDef, Signature, attr_values
from tapeflow._src.graph_mode.ops import graph_trace
from tapeflow._src.graph_mode.scopes import Scope, enclosing_name, entered
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.util import nest


class Defun:
    """A decorator that makes each call of a function of tensors one operation.

    Arguments convert to `input_types`, if any are given. `compiled` puts the function in a compile
    scope: the enclosing one, or else `function_NAME`. `noinline` keeps the compiler from fusing a
    call with what is around it.
    """

    def __init__(
        self,
        *input_types: Any,
        compiled: bool | None = None,
        noinline: bool = False,
        separate_compiled_gradients: bool = False,
        func_name: str | None = None,
    ) -> None:
        self._types = [dtypes.as_dtype(dtype) for dtype in input_types]
        self._compiled, self._noinline = compiled, noinline
        self._separate, self._name = separate_compiled_gradients, func_name

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(func):
            raise ValueError(f"Defun decorates a function, not {func!r}")
        title = self._name or getattr(func, "__name__", "function")

        @functools.wraps(func)
        def call(*args: Any, name: str | None = None) -> Any:
            if self._types and len(args) != len(self._types):
                raise ValueError(f"{title} takes {len(self._types)} arguments, got {len(args)}")
            types: list[Any] = self._types or [None] * len(args)
            with contextlib.ExitStack() as stack:
                operation = self._enter(stack, title, name)
                inputs = [identity(to_tensor(x, t)) for x, t in zip(args, types, strict=True)]
                result = func(*inputs)
                if operation:
                    _list_in_library(operation, Signature(title, tuple(x.dtype for x in inputs)))
                return operation if result is None else nest.map_structure(identity, result)

        return call

    def _enter(self, stack: contextlib.ExitStack, title: str, name: str | None) -> Any:
        """Enters the scope of a call and, in a graph, the operation that it returns."""
        trace, graph = current_trace(), graph_trace()
        if trace is None:
            return None
        stack.enter_context(entered(trace, self._scope(trace, title)))
        path = current_prefix() + (name or title)
        return graph and stack.enter_context(graph.operation(path, title))

    def _scope(self, trace: Trace, title: str) -> Scope | None:
        scope = trace.scope
        if self._compiled is not None:
            name = enclosing_name(trace) or f"function_{title}"
            scope = Scope(name, bool(self._compiled), bool(self._separate))
        return dataclasses.replace(scope or Scope(None), call=object()) if self._noinline else scope


def _list_in_library(operation: Any, signature: Signature) -> None:
    definition = FunctionDef(signature, attr_values(operation._attrs))
    if definition not in operation.graph._functions:
        operation.graph._functions.append(definition)
