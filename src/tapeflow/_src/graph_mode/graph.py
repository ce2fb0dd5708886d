"""The public tf.Graph (not the IR graph of `ir/graph.py`), and which one is the default."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tapeflow._src._native import VariableBase, current_trace, set_trace
from tapeflow._src.graph_mode.definitions import GraphDef, Library
from tapeflow._src.graph_mode.operation import Element, Fetch, Operation, describe, graph_of
from tapeflow._src.graph_mode.trace import GraphTrace
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.names import name_scope
from tapeflow._src.ir.trace import within
from tapeflow._src.state.variables import Variable


class OperationGraph:
    """Collects operations instead of running them. A `tf.compat.v1.Session` runs them later.

    This is the programming model of TensorFlow 1. New code is better served by `tf.function`.

    Examples:
        >>> graph = tf.Graph()
        >>> with graph.as_default():
        ...     x = tf.compat.v1.placeholder(tf.float32, [], name="x")
        ...     y = tf.square(x, name="y")
        >>> [operation.name for operation in graph.get_operations()]
        ['x', 'y']
        >>> float(tf.compat.v1.Session(graph=graph).run("y:0", {"x:0": 3.0}))
        9.0
    """

    def __init__(self) -> None:
        self._trace = GraphTrace(self)
        self._collections: dict[Hashable, list[Any]] = {}

    @contextlib.contextmanager
    def as_default(self) -> Iterator[OperationGraph]:
        """Adds the ops that this thread calls in a `with` block to this graph.

        Returns:
            A context manager that gives the graph.
        """
        trace = current_trace()
        if trace is not None and trace.base is self._trace:
            yield self
        else:
            with within(self._trace), name_scope(""):
                yield self

    def get_operations(self) -> list[Operation]:
        """Lists the graph's operations.

        Returns:
            A new list, oldest first.
        """
        return list(self._trace.operations.values())

    def get_operation_by_name(self, name: str) -> Operation:
        """Finds an operation.

        Args:
            name: Its full name, with the prefixes of name scopes.

        Returns:
            The operation.

        Raises:
            KeyError: If the graph has none of that name.
        """
        if name not in self._trace.operations:
            raise KeyError(f"the graph has no operation named {name!r}")
        return self._trace.operations[name]

    def get_tensor_by_name(self, name: str) -> Symbol | VariableBase:
        """Finds a tensor or a variable.

        Args:
            name: The name of an operation and the index of one of its outputs, such as "x:0".

        Returns:
            The tensor, or the variable if the name is a variable's.

        Raises:
            KeyError: If the graph has none of that name.
            ValueError: If the name has no index.
        """
        operation, _, index = name.rpartition(":")
        if not operation or not index.isdecimal():
            raise ValueError(f'{name!r} is not the name of a tensor, which looks like "op:0"')
        outputs = self.get_operation_by_name(operation).outputs
        outputs = outputs or [v for v in self.get_collection("variables") if v.name == name]
        if int(index) >= len(outputs):
            raise KeyError(f"the graph has no tensor named {name!r}")
        return outputs[int(index)]

    def as_graph_element(self, obj: Fetch) -> Element:
        """Resolves a name, or checks that an object belongs to this graph.

        Args:
            obj: A tensor, a variable or an operation, or the name of one.

        Returns:
            The tensor, variable or operation.

        Raises:
            ValueError: If the name is unknown, or the object belongs to another graph.
            TypeError: If the object is of another kind, such as an eager tensor.
        """
        if isinstance(obj, str):
            try:
                return (self.get_tensor_by_name if ":" in obj else self.get_operation_by_name)(obj)
            except KeyError as error:
                raise ValueError(error.args[0]) from None
        if not isinstance(obj, Symbol | VariableBase | Operation):
            raise TypeError(f"expected a tensor, variable or operation of a graph, got {obj!r}")
        if isinstance(obj, Symbol) and not isinstance(obj.trace, GraphTrace):
            raise ValueError(f"{obj!r} belongs to a function or a loop, not to the graph itself")
        if graph_of(obj) not in (None, self):
            what = repr(obj) if isinstance(obj, Operation) else describe(obj)
            raise ValueError(f"{what} is not an element of this graph, but of another")
        return obj

    def add_to_collection(self, name: Hashable, value: object) -> None:
        """Appends a value to a collection: a list that the graph keeps under a name.

        Args:
            name: The collection's key. Variables are in "variables" and "trainable_variables".
            value: Any object. It is added even if it is there already.
        """
        self.get_collection_ref(name).append(value)

    def get_collection_ref(self, name: Hashable) -> list[Any]:
        """Gives access to a collection, and creates it if it is missing.

        Args:
            name: The collection's key.

        Returns:
            The graph's own list, which may be changed in place.
        """
        return self._collections.setdefault(name, [])

    def get_collection(self, name: Hashable, scope: str | None = None) -> list[Any]:
        """Copies a collection.

        Args:
            name: The collection's key.
            scope: A regular expression. If given, only the items that have a `name` whose start
                matches it are kept.

        Returns:
            A new list, which is empty if there is no such collection.
        """
        items = self._collections.get(name, [])
        return [
            x for x in items if scope is None or (hasattr(x, "name") and re.match(scope, x.name))
        ]

    def get_all_collection_keys(self) -> list[Hashable]:
        """Lists the graph's collections.

        Returns:
            Their keys, oldest first.
        """
        return list(self._collections)

    def clear_collection(self, name: Hashable) -> None:
        """Removes a collection, if it exists.

        Args:
            name: The collection's key.
        """
        self._collections.pop(name, None)

    @contextlib.contextmanager
    def control_dependencies(self, control_inputs: Iterable[Fetch] | None) -> Iterator[None]:
        """Makes each operation that is created in a `with` block run `control_inputs` first.

        Args:
            control_inputs: Operations, or tensors that stand for theirs. They add to those of
                enclosing blocks. None drops those instead.

        Returns:
            A context manager.
        """
        body = current_trace()
        if body is not None and body is not self._trace and body.base is self._trace:
            # The body's own effects all happen, in order, so only the graph's are left to ask for.
            outer = [x for x in control_inputs or () if graph_of(x) is not None]
            self._trace.run_before(body, self._operations_for(outer))
            yield
            return
        before, added = self._trace.control_inputs, self._operations_for(control_inputs or ())
        self._trace.control_inputs = [] if control_inputs is None else before + added
        try:
            yield
        finally:
            self._trace.control_inputs = before

    def _operations_for(self, fetches: Iterable[Fetch]) -> list[Operation]:
        found = map(self.as_graph_element, fetches)
        return [x if isinstance(x, Operation) else self._producer(x) for x in found]

    def _producer(self, value: Symbol | VariableBase) -> Operation:
        """The operation that computes a tensor, or that declares a variable."""
        if isinstance(value, Symbol):
            return self._trace.producers[value]
        if not isinstance(value, Variable) or graph_of(value) is None:
            raise ValueError(f"{describe(value)} is an eager variable, which has no operation")
        return self._trace.operations[value.op.name]

    def as_graph_def(self) -> GraphDef:
        """Describes the graph. Unlike TensorFlow's, the result is not a protocol buffer.

        Returns:
            An object with the operations in `node`, and in `library.function` the `Defun`
            functions that they call.
        """
        nodes = [operation.node_def for operation in self.get_operations()]
        return GraphDef(nodes, Library(self._trace.functions[:]))


_global = [OperationGraph()]  # The default outside every `as_default` block.


def get_default_graph() -> OperationGraph:
    """Finds the graph that operations are added to.

    Returns:
        The graph of the innermost `as_default` block, or else the global one.
    """
    trace = current_trace()
    owner = trace.base.owner if trace and trace.base else None
    return owner if isinstance(owner, OperationGraph) else _global[0]


def _only_at_top_level(action: str) -> None:
    if current_trace() not in (None, _global[0]._trace):
        raise AssertionError(f"cannot {action} inside a tf.function or another graph")


def reset_default_graph() -> None:
    """Replaces the global default graph with an empty one.

    Raises:
        AssertionError: Inside a `tf.function`, or the `as_default` block of another graph.
    """
    _only_at_top_level("reset the default graph")
    _global[0] = OperationGraph()
    if current_trace():
        set_trace(_global[0]._trace)


def disable_eager_execution() -> None:
    """Makes this thread add its ops to the global default graph from now on."""
    if current_trace() is None:
        set_trace(_global[0]._trace)


def enable_eager_execution(
    config: object = None, device_policy: object = None, execution_mode: object = None
) -> None:
    """Undoes `disable_eager_execution` for this thread.

    Args:
        config: Has no effect.
        device_policy: Has no effect.
        execution_mode: Has no effect.

    Raises:
        AssertionError: Inside a `tf.function`, or the `as_default` block of another graph.
    """
    _only_at_top_level("enable eager execution")
    set_trace(None)


def enable_v2_behavior() -> None:
    """Enables eager execution, the only behavior of version 2 that can be turned off."""
    enable_eager_execution()
