"""Compile scopes. The compiler finds them in `Origin.scope`, and fuses only within one."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator

from tapeflow._src._native import current_trace
from tapeflow._src.graph_mode.definitions import Attribute, NodeDef, op_type
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.trace import Trace

_counters: weakref.WeakKeyDictionary[Trace, Iterator[int]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Scope:
    """Ops that may be compiled together."""

    name: str | None  # None for a boundary that shows in no attribute.
    compile: bool | Callable[[NodeDef], bool] = True  # `decided` turns a predicate into a flag.
    separate_gradients: bool = False
    call: object = None  # Sets one call of a `noinline` function apart from all else.

    def of(self, function: str, name: str | None) -> "Scope":
        """The scope of one call of an op."""
        kind = op_type(function)
        return self.decided(NodeDef(current_prefix() + (name or kind), kind))

    def decided(self, node: NodeDef) -> "Scope":
        """The scope of one operation, for which a predicate has become a flag."""
        if not callable(self.compile):
            return self
        return dataclasses.replace(self, compile=bool(self.compile(node)))

    def for_gradient(self, prefix: str) -> "Scope":
        """The scope of what `tf.gradients(name=prefix)` derives from an op of this one."""
        if not self.separate_gradients or self.name is None:
            return self
        return dataclasses.replace(self, name=f"{self.name}_grad_{prefix.replace('/', '_')}")

    @property
    def attrs(self) -> dict[str, Attribute]:
        """The attributes by which TensorFlow shows a scope on an operation."""
        if self.name is None:
            return {}
        return {
            "_XlaCompile": bool(self.compile),
            "_XlaScope": self.name.encode(),
            "_XlaSeparateCompiledGradients": self.separate_gradients,
        }


@contextlib.contextmanager
def entered(trace: Trace, scope: Scope | None) -> Iterator[None]:
    """Puts the nodes that a block stages in `scope`."""
    before, trace.scope = trace.scope, scope
    try:
        yield
    finally:
        trace.scope = before


def scope_in(trace: Trace) -> Scope | None:
    """The scope that a trace is in, if a user entered one."""
    return trace.scope if isinstance(trace.scope, Scope) else None


def enclosing_name(trace: Trace) -> str | None:
    return trace.scope.name if trace.scope else None


def _next_name(trace: Trace) -> str:
    while trace.parent is not None:
        trace = trace.parent
    return f"jit_scope_{next(_counters.setdefault(trace, itertools.count()))}"


@contextlib.contextmanager
def jit_scope(
    compile_ops: bool | Callable[[NodeDef], bool] = True, separate_compiled_gradients: bool = False
) -> Iterator[None]:
    """Compiles the ops of a `with` block together, and never with those of another scope.

    A scope inside another keeps the outer one's name, so their ops may still be fused.

    Args:
        compile_ops: False runs the ops one by one. A predicate decides for each op, given a node
            with its `name` and its type in `op`.
        separate_compiled_gradients: Whether each call of `tf.gradients` gets a scope of its own.
            Otherwise gradients join the scope of their forward op.

    Returns:
        A context manager.

    Raises:
        RuntimeError: Outside every `tf.function` and `tf.Graph`.

    Examples:
        >>> with tf.Graph().as_default(), tf.xla.experimental.jit_scope():
        ...     y = tf.exp(tf.constant(1.0))
        >>> y.op.get_attr("_XlaScope")
        b'jit_scope_0'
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
