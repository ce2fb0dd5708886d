"""Traces, and the per-thread stack of traces and recorders.

A trace collects the nodes of one graph. It starts with no recorders, so that those outside it see
only the call of the finished graph, whose captures are then explicit inputs.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn, Self

from tapeflow._src._native import (
    VariableBase,
    current_hooks,
    current_recorders,
    current_trace,
    set_recorders,
    set_trace,
)
from tapeflow._src.ir.graph import Graph, Node, Origin, Params, Rules, Symbol, SymbolOwner
from tapeflow._src.ir.protocols import CompileScope, Operation, Recorder
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.errors import FailedPreconditionError, OperatorNotAllowedInGraphError

PACKAGE = __file__.rpartition("_src" + os.sep)[0]  # The folder of `tapeflow`.
IMPORTED_AT = time.time() - 2  # No file of the package was read before this, with seconds to spare.
_OUR_FOLDERS = PACKAGE, os.path.join(os.path.dirname(PACKAGE[:-1]), "keras_tapeflow", "")


class Trace(SymbolOwner):
    """The graph being traced. Use it as a context manager, and call `graph` before leaving."""

    def __init__(self, inherit: bool = True) -> None:
        self.parent: Trace | None = current_trace()
        outer = self.parent if inherit else None
        self.base = self.parent.base if self.parent else None
        self.autograph: bool = self.parent.autograph if self.parent else True
        self.nodes: list[Node] = []
        self.inputs: list[Symbol] = []
        # The input that stands for each outside tensor or variable, by the id of that object.
        self.captures = {}
        # The latest value of each variable that was assigned, by its id.
        self.writes: dict[int, tuple[VariableBase, Symbol]] = {}
        # The last barrier, the node that reads variables again after it, and what it gives for
        # each that has not been assigned since, by its id. See deferred/barriers.py.
        self.barrier: Node | None = None
        self.refresh: Node | None = None
        self.refreshed: dict[int, Symbol] = {}
        # A node's inputs before capture, where they differ: `tf.gradients` follows these.
        self.sources = {}
        self.known = {}  # The memo of `static_value`.
        # What the placeholders stand for in the call that is being traced, where that is known.
        self.arguments: dict[Symbol, Tensor] = {}
        # How to find the range of a placeholder, or None if that was asked for in vain.
        self.ranges = {}
        self.lifted: dict[Symbol, Tensor] = {}  # The memo of `lift`.
        self.reserved: dict[int, Symbol] = {}  # By id, the state that `lift` moved a stream to.
        self.created: list[VariableBase] = outer.created if outer else []  # Variables made in it.
        self.origin = outer.origin if outer else None
        self.scope: CompileScope | None = outer.scope if outer else None
        self.pure: bool = False  # Set while recomputing, when effects must not happen again.
        self.shared = False  # Set for the program of an eager op, which serves every call site.
        self.open = True
        self._inferred: dict[Hashable, TensorType | Sequence[TensorType]] = {}

    def __enter__(self) -> Self:
        self._hidden = current_recorders()
        set_trace(self)
        set_recorders(())
        return self

    def __exit__(self, *_: object) -> None:
        set_trace(self.parent)
        set_recorders(self._hidden)
        # Symbols point at their trace, which must not keep users' tensors alive through them.
        title = self.title
        vars(self).clear()
        self.open, self.title = False, title

    def placeholder(self, tensor_type: TensorType) -> Symbol:
        self.inputs.append(Symbol(tensor_type, self))
        return self.inputs[-1]

    def capture(self, value: Tensor | VariableBase) -> Symbol:
        """The symbol of this trace for a tensor, or for a variable's value on entry."""
        if type(value) is Symbol:
            if value.trace is self:
                return value
            if not value.trace.open:
                reject(value)
        if id(value) not in self.captures:
            self.captures[id(value)] = value, Symbol(value.type, self)
        return self.captures[id(value)][1]

    def add(
        self, primitive: Rules[Params], inputs: Sequence[Tensor], params: Params
    ) -> Node[Params]:
        """Appends a node. Recorders are not told; `Primitive.bind` does that."""
        symbols = inputs
        for x in inputs:
            if type(x) is not Symbol or x.trace is not self:
                symbols = tuple(map(self.capture, inputs))
                break
        operands = [x.type for x in symbols]
        if operands and primitive.cacheable:
            key = primitive, primitive.key(params), *operands
            if (types := self._inferred.get(key)) is None:
                types = self._inferred[key] = primitive.infer(operands, params)
        else:
            types = primitive.infer(operands, params)
        node = Node(symbols, (), params)
        node.primitive, node.origin = primitive, self.origin
        node.effectful = primitive.has_effects(params) and not self.pure
        if isinstance(types, TensorType):
            node.outputs = (Symbol(types, self, node),)
        else:
            node.outputs = tuple(Symbol(t, self, node) for t in types)
        if symbols is not inputs:
            self.sources[node] = inputs
        self.nodes.append(node)
        return node

    def assign(self, variable: VariableBase, value: Tensor) -> Tensor | VariableBase:
        """Gives a variable a new value, and returns what the user's assignment does."""
        self.capture(variable)
        self.writes[id(variable)] = variable, self.capture(value)
        self.refreshed.pop(id(variable), None)
        return variable

    def handle(self) -> Operation | None:
        """What a call that has no result returns to the user."""
        return None

    def graph(self, outputs: Sequence[Tensor]) -> Graph:
        """The graph from placeholders, then captures, to `outputs`, then written values."""
        results = [*map(self.capture, outputs), *(value for _, value in self.writes.values())]
        inputs = self.inputs + [symbol for _, symbol in self.captures.values()]
        return Graph(inputs, self.nodes, results).pruned()


def active_trace() -> Trace:
    """The current trace, for code that only runs inside one."""
    trace: Trace | None = current_trace()
    if trace is None:
        raise RuntimeError("nothing is being traced")
    return trace


@contextlib.contextmanager
def recording(recorders: tuple[Recorder, ...]) -> Iterator[None]:
    """Runs a block under other recorders."""
    before = current_recorders()
    set_recorders(recorders)
    try:
        yield
    finally:
        set_recorders(before)


@contextlib.contextmanager
def within(trace: Trace | None) -> Iterator[None]:
    """Runs a block in another trace, and outside every recorder."""
    before = current_trace()
    set_trace(trace)
    try:
        with recording(()):
            yield
    finally:
        set_trace(before)


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Runs a block outside every trace and recorder."""
    return within(None)


def _user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FOLDERS):
        frame = frame.f_back
    return frame


def user_line() -> tuple[str, int]:
    """The file and line of the innermost caller outside this package."""
    frame = _user_frame()
    return frame.f_code.co_filename, frame.f_lineno


class at_user_line:  # noqa: N801
    """Gives the nodes that a block stages an origin, as the decorator of ops does for its own."""

    def __init__(self, op: str) -> None:
        self.op, self.trace = op, current_trace()

    def __enter__(self) -> None:
        if trace := self.trace:
            self.before = trace.origin
            if not (trace.origin or trace.shared):
                trace.origin = Origin(self.op, *user_line())

    def __exit__(self, *_: object) -> None:
        if trace := self.trace:
            trace.origin = self.before


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function as it is to be called now: in a trace, with its control flow converted."""
    trace = current_trace()
    return current_hooks().convert(function) if trace and trace.autograph else function


def reject(value: object) -> NoReturn:
    """Says why `value` has no data to compute with."""
    if isinstance(value, VariableBase):
        raise FailedPreconditionError(f"variable {value.name} is not initialized")
    if not isinstance(value, Symbol):
        raise TypeError(f"expected a tensor, got a {type(value).__name__}")
    made = "" if value.node else f", an input of {value.trace.title},"
    if value.trace.open:
        remark = current_hooks().why_not_converted(_user_frame().f_code)
        raise OperatorNotAllowedInGraphError(
            f"{value!r}{made} has no value while tracing, so Python cannot read it or branch on "
            f"it{remark}; use tf.cond or tf.while_loop, or return it"
        )
    raise TypeError(
        f"{value!r}{made} is out of scope: it leaked from a trace that has ended; "
        "return it from the traced function, or assign it to a tf.Variable"
    )
