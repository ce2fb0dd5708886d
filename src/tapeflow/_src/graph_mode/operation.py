"""Operations: the nodes of a graph, grouped as the user made them."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import Nest, TensorLike
from tapeflow._src.graph_mode.definitions import Attribute, NodeDef, attr_values
from tapeflow._src.graph_mode.scopes import Scope
from tapeflow._src.ir import protocols
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.protocols import GraphVariable, TfGraph
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.variables import Variable
from tapeflow._src.transforms.aliases import Source, Target

# The keys are tensors, their names, or tuples of those. A mapping's key type has to match exactly.
Feeds: TypeAlias = Mapping[Any, Nest[TensorLike]]


class Runner(Protocol):
    """What operations and tensors need of a session."""

    def run(self, fetches: Nest[Fetch], feed_dict: Feeds | None = None) -> Any: ...


class _Records(Protocol):
    """What operations read of their graph's trace."""

    sources: dict[Node, Sequence[Source]]
    producers: dict[Tensor, Operation]


class Owner(TfGraph, Protocol):
    """The tf.Graph, as its operations and its trace see it. The class stands above them."""

    @property
    def _trace(self) -> _Records: ...


class _Sessions(threading.local):
    def __init__(self) -> None:
        self.stack: list[Runner] = []


default_sessions = _Sessions()


class Operation:
    """One step of a `tf.Graph`: what one call of an op, a layer or a function added to it.

    Graphs make their operations; a tensor's `op` is the one that produces it. The arguments
    `graph`, `name`, `type` and `control_inputs` are also attributes.

    Args:
        graph: The `tf.Graph` that the operation belongs to.
        name: Its name, which is unique in that graph.
        type: TensorFlow's name for its kind, such as "MatMul".
        scope: The compile scope that it was made in, if any.
        control_inputs: The operations that run whenever this one does, and before it.
        effects: The nodes with effects in the call that made it, which run whenever it does.

    Examples:
        >>> with tf.Graph().as_default():
        ...     x = tf.compat.v1.placeholder(tf.float32, name="x")
        ...     y = tf.exp(x, name="y")
        >>> y.op, [tensor.name for tensor in y.op.inputs]
        (<tf.Operation 'y' type=Exp>, ['x:0'])
    """

    def __init__(
        self,
        graph: Owner,
        name: str,
        type: str,
        scope: Scope | None,
        control_inputs: list[Operation],
        effects: list[Node],
    ) -> None:
        self.graph, self.name, self.type, self.control_inputs = graph, name, type, control_inputs
        self._scope, self._effects = scope, effects
        self._nodes: list[Node] = []
        self._outputs: list[Symbol] = []
        self._attrs = scope.attrs if scope else {}

    @property
    def inputs(self) -> tuple[Symbol | VariableBase, ...]:
        """The tensors and variables that the operation reads."""
        trace, found = self.graph._trace, []
        seen = {id(x) for node in self._nodes for x in node.outputs}
        for node in self._nodes:
            fresh = [x for x in trace.sources.get(node, node.inputs) if id(x) not in seen]
            seen.update(map(id, fresh))
            # Eager tensors, and the symbols that capture them, come from no operation.
            found += [
                x
                for x in fresh
                if isinstance(x, Variable) or (type(x) is Symbol and x in trace.producers)
            ]
        return tuple(found)

    @property
    def outputs(self) -> list[Symbol]:
        """The tensors that the operation produces."""
        inner = {x for node in self._nodes for x in node.inputs}.union(self._outputs)
        # What an op hands back comes before the state that it updates on the side.
        for node in sorted(self._nodes, key=self._effects.__contains__):
            self._outputs += [x for x in node.outputs if x not in inner]
        return list(self._outputs)

    def _index(self, tensor: Tensor) -> int:
        if not any(x is tensor for x in self.outputs):
            assert isinstance(tensor, Symbol)
            self._outputs.append(tensor)  # A result that the operation also uses itself.
        return next(i for i, x in enumerate(self._outputs) if x is tensor)

    @property
    def node_def(self) -> NodeDef:
        """A description with the operation's name, type, input names and attributes."""
        names = [x.name.removesuffix(":0") for x in self.inputs]
        names += [f"^{other.name}" for other in self.control_inputs]
        return NodeDef(self.name, self.type, names, attr_values(self._attrs))

    def get_attr(self, name: str) -> Attribute:
        """Looks up an attribute of the operation.

        Args:
            name: In a compile scope, "_XlaCompile", "_XlaScope" or
                "_XlaSeparateCompiledGradients". For a placeholder, "dtype" or "shape".

        Returns:
            A flag, bytes, a dtype or a shape.

        Raises:
            ValueError: If the operation has no such attribute.
        """
        if name not in self._attrs:
            raise ValueError(f"No attr named {name!r} in operation {self.name!r}")
        return self._attrs[name]

    def run(self, feed_dict: Feeds | None = None, session: Runner | None = None) -> None:
        """Runs the operation, and all that it depends on.

        Args:
            feed_dict: Values for placeholders or other tensors, as in `Session.run`.
            session: The session to run in. By default, that of the innermost `with` block.
        """
        session_or_default(session).run(self, feed_dict)

    def __repr__(self) -> str:
        return f"<tf.Operation {self.name!r} type={self.type}>"


Element: TypeAlias = Symbol | VariableBase | Operation  # What a graph consists of.
# An element, its name, or an IndexedSlices. The protocol is the type of a tensor's `op`.
Fetch: TypeAlias = Target | protocols.Operation | str


def graph_of(value: Fetch) -> TfGraph | None:
    """The tf.Graph that a value belongs to. Eager values, and those of functions, have none."""
    if isinstance(value, Symbol):
        trace = value.trace
        root = trace.base if trace.open else None
        return root.owner if root and root is trace else None
    return value.graph if isinstance(value, Operation | GraphVariable) else None


def session_or_default(session: Runner | None) -> Runner:
    if session is None and not default_sessions.stack:
        raise ValueError(
            "there is no default session; pass `session`, or use `with session.as_default():`"
        )
    return session or default_sessions.stack[-1]


def describe(tensor: Symbol | VariableBase) -> str:
    """How errors speak of a graph's tensor or variable."""
    return f"{tensor.name!r} ({tensor.type.dtype.name}, shape {TensorShape(tensor.type.dims)})"
