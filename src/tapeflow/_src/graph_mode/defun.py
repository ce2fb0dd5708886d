"""Defun: functions that are one operation of a graph, with a compile scope of their own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.graph_mode.definitions import FunctionDef, Signature, attr_values
from tapeflow._src.graph_mode.graph import get_default_graph
from tapeflow._src.graph_mode.operation import Operation
from tapeflow._src.graph_mode.ops import graph_trace
from tapeflow._src.graph_mode.scopes import Scope, enclosing_name, entered, scope_in
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.util import nest


class Defun:
    """A decorator that makes each call of a function of tensors one operation of a `tf.Graph`.

    The decorated function takes its tensors by position, and a `name` for the operation.

    Args:
        *input_types: The dtype to convert each argument to. With none, any arguments are taken.
        compiled: Unless None, the function gets a compile scope, named like the enclosing one or
            else `function_NAME`. True compiles its ops together, and False runs them one by one.
        noinline: Whether to keep the compiler from fusing a call with what is around it.
        separate_compiled_gradients: With `compiled`, whether gradients get a scope of their own.
        func_name: The type of the operations. By default, the name of the function.

    Examples:
        >>> @tf.compat.v1.Defun(tf.float32)
        ... def cube(x):
        ...     return x * x * x
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     y = cube(2.0)
        ...     print(y.op.type, session.run(y))
        cube 8.0
    """

    def __init__(
        self,
        *input_types: DTypeLike,
        compiled: bool | None = None,
        noinline: bool = False,
        separate_compiled_gradients: bool = False,
        func_name: str | None = None,
    ) -> None:
        self._types = [dtypes.as_dtype(dtype) for dtype in input_types]
        self._compiled, self._noinline = compiled, noinline
        self._separate, self._name = separate_compiled_gradients, func_name

    def __call__(self, func: Callable[..., object]) -> Callable[..., Any]:
        if not callable(func):
            raise ValueError(f"Defun decorates a function, not {func!r}")
        title = self._name or getattr(func, "__name__", "function")

        @functools.wraps(func)
        def call(*args: TensorLike, name: str | None = None) -> Any:
            if self._types and len(args) != len(self._types):
                raise ValueError(f"{title} takes {len(self._types)} arguments, got {len(args)}")
            types: Sequence[DType | None] = self._types or [None] * len(args)
            with contextlib.ExitStack() as stack:
                operation = self._enter(stack, title, name)
                inputs = [identity(to_tensor(x, t)) for x, t in zip(args, types, strict=True)]
                result = func(*inputs)
                if operation:
                    _list_in_library(operation, Signature(title, tuple(x.dtype for x in inputs)))
                return operation if result is None else nest.map_structure(identity, result)

        return call

    def _enter(self, stack: contextlib.ExitStack, title: str, name: str | None) -> Operation | None:
        """Enters the scope of a call and, in a tf.Graph, the operation that it returns."""
        trace, outermost = current_trace(), graph_trace()
        if trace is None:
            return None
        stack.enter_context(entered(trace, self._scope(trace, title)))
        if outermost is None:
            return None
        return stack.enter_context(outermost.operation(current_prefix() + (name or title), title))

    def _scope(self, trace: Trace, title: str) -> Scope | None:
        scope = scope_in(trace)
        if self._compiled is not None:
            name = enclosing_name(trace) or f"function_{title}"
            scope = Scope(name, bool(self._compiled), bool(self._separate))
        return dataclasses.replace(scope or Scope(None), call=object()) if self._noinline else scope


def _list_in_library(operation: Operation, signature: Signature) -> None:
    functions = get_default_graph()._trace.functions
    definition = FunctionDef(signature, attr_values(operation._attrs))
    if definition not in functions:
        functions.append(definition)
