"""Compile scopes. The compiler finds them in `Origin.scope`, and fuses only within one."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.graph_mode.definitions import NodeDef, op_type
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.trace import Trace

_counters: weakref.WeakKeyDictionary[Trace, Iterator[int]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Scope:
    """Ops that may be compiled together."""

    name: str | None  # None for a boundary that shows in no attribute.
    compile: Any = True  # A flag, or a predicate that `of` turns into one.
    separate_gradients: bool = False
    call: object = None  # Sets one call of a `noinline` function apart from all else.

    def of(self, function: str, name: str | None) -> "Scope":
        """The scope of one call of an op."""
        kind = op_type(function)
        return self.decided(NodeDef(current_prefix() + (name or kind), kind))

    def decided(self, node: NodeDef) -> "Scope":
        if not callable(self.compile):
            return self
        return dataclasses.replace(self, compile=bool(self.compile(node)))

    def for_gradient(self, prefix: str) -> "Scope":
        """The scope of what `tf.gradients(name=prefix)` derives from an op of this one."""
        if not self.separate_gradients or self.name is None:
            return self
        return dataclasses.replace(self, name=f"{self.name}_grad_{prefix.replace('/', '_')}")

    @property
    def attrs(self) -> dict[str, Any]:
        if self.name is None:
            return {}
        return {
            "_XlaCompile": self.compile,
            "_XlaScope": self.name.encode(),
            "_XlaSeparateCompiledGradients": self.separate_gradients,
        }


@contextlib.contextmanager
def entered(trace: Trace, scope: Scope | None) -> Iterator[None]:
    before, trace.scope = trace.scope, scope
    try:
        yield
    finally:
        trace.scope = before


def enclosing_name(trace: Trace) -> str | None:
    return trace.scope.name if trace.scope else None


def _next_name(trace: Trace) -> str:
    while trace.parent is not None:
        trace = trace.parent
    return f"jit_scope_{next(_counters.setdefault(trace, itertools.count()))}"


@contextlib.contextmanager
def jit_scope(compile_ops: Any = True, separate_compiled_gradients: bool = False) -> Iterator[None]:
    """Compiles the ops of a block together, and never with those of another scope.

    With `compile_ops=False` they run one by one. It may also be a predicate that decides for an op,
    given a node with a `name` and a type `op`. Gradients join the scope of their forward op, unless
    `separate_compiled_gradients` gives each call of `tf.gradients` a scope of its own.
    """
    trace = current_trace()
    if trace is None:
        raise RuntimeError(
            "jit_scope is not supported when eager execution is enabled; "
            "use it inside tf.function or a tf.Graph"
        )
    choice = compile_ops if callable(compile_ops) else bool(compile_ops)
    name = enclosing_name(trace) or _next_name(trace)
    with entered(trace, Scope(name, choice, bool(separate_compiled_gradients))):
        yield
