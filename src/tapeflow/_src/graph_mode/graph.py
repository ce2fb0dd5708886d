"""tf.Graph, and which one is the default."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tapeflow._src._native import VariableBase, current_trace, set_trace
from tapeflow._src.graph_mode.definitions import FunctionDef, GraphDef, Library
from tapeflow._src.graph_mode.operation import Operation, describe
from tapeflow._src.graph_mode.trace import GraphTrace
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.names import name_scope
from tapeflow._src.ir.trace import within


class Graph:
    """Collects operations instead of running them. A `tf.compat.v1.Session` runs them later."""

    def __init__(self) -> None:
        self._trace = GraphTrace(self)
        self._collections: dict[Any, list[Any]] = {}
        self._functions: list[FunctionDef] = []

    @contextlib.contextmanager
    def as_default(self) -> Iterator["Graph"]:
        """Adds the ops that this thread calls in a `with` block to this graph."""
        trace = current_trace()
        if trace is not None and trace.base is self._trace:
            yield self
        else:
            with within(self._trace), name_scope(""):
                yield self

    def get_operations(self) -> list[Operation]:
        """Returns the operations, oldest first."""
        return list(self._trace.operations.values())

    def get_operation_by_name(self, name: str) -> Operation:
        """Returns the operation of that name, or raises KeyError."""
        if name not in self._trace.operations:
            raise KeyError(f"the graph has no operation named {name!r}")
        return self._trace.operations[name]

    def get_tensor_by_name(self, name: str) -> Any:
        """Returns the tensor or variable with a name such as "x:0", or raises KeyError."""
        operation, _, index = name.rpartition(":")
        if not operation or not index.isdecimal():
            raise ValueError(f'{name!r} is not the name of a tensor, which looks like "op:0"')
        outputs = self.get_operation_by_name(operation).outputs
        outputs = outputs or [v for v in self.get_collection("variables") if v.name == name]
        if int(index) >= len(outputs):
            raise KeyError(f"the graph has no tensor named {name!r}")
        return outputs[int(index)]

    def as_graph_element(self, obj: Any) -> Any:
        """Returns the tensor, variable or operation of this graph that `obj` is or names."""
        if isinstance(obj, str):
            try:
                return (self.get_tensor_by_name if ":" in obj else self.get_operation_by_name)(obj)
            except KeyError as error:
                raise ValueError(error.args[0]) from None
        if not isinstance(obj, Symbol | VariableBase | Operation):
            raise TypeError(f"expected a tensor, variable or operation of a graph, got {obj!r}")
        if isinstance(obj, Symbol) and not isinstance(obj.trace, GraphTrace):
            raise ValueError(f"{obj!r} belongs to a function or a loop, not to the graph itself")
        if getattr(obj, "graph", self) is not self:
            what = repr(obj) if isinstance(obj, Operation) else describe(obj)
            raise ValueError(f"{what} is not an element of this graph, but of another")
        return obj

    def add_to_collection(self, name: Any, value: Any) -> None:
        """Appends `value` to the list that the graph keeps under `name`."""
        self.get_collection_ref(name).append(value)

    def get_collection_ref(self, name: Any) -> list[Any]:
        """Returns the list that the graph keeps under `name`, which may be changed in place."""
        return self._collections.setdefault(name, [])

    def get_collection(self, name: Any, scope: str | None = None) -> list[Any]:
        """Returns a copy of a collection: all of it, or the items whose name matches `scope`."""
        items = self._collections.get(name, [])
        return [
            x for x in items if scope is None or (hasattr(x, "name") and re.match(scope, x.name))
        ]

    def get_all_collection_keys(self) -> list[Any]:
        return list(self._collections)

    def clear_collection(self, name: Any) -> None:
        self._collections.pop(name, None)

    @contextlib.contextmanager
    def control_dependencies(self, control_inputs: Iterable[Any] | None) -> Iterator[None]:
        """Makes a block's operations run `control_inputs` first. None drops the enclosing ones."""
        before = self._trace.control_inputs
        found = [self.as_graph_element(x) for x in control_inputs or ()]
        added = [x if isinstance(x, Operation) else x.op for x in found]
        self._trace.control_inputs = [] if control_inputs is None else before + added
        try:
            yield
        finally:
            self._trace.control_inputs = before

    def as_graph_def(self) -> GraphDef:
        """Returns a description of the operations, and of the `Defun` functions that they call."""
        nodes = [operation.node_def for operation in self.get_operations()]
        return GraphDef(nodes, Library(self._functions[:]))


_global = [Graph()]  # The default outside every `as_default` block.


def get_default_graph() -> Graph:
    """Returns the graph of the innermost `as_default` block, or else the global one."""
    trace = current_trace()
    return trace.base.owner if trace and trace.base else _global[0]


def _only_at_top_level(action: str) -> None:
    if current_trace() not in (None, _global[0]._trace):
        raise AssertionError(f"cannot {action} inside a tf.function or another graph")


def reset_default_graph() -> None:
    """Replaces the global default graph with an empty one."""
    _only_at_top_level("reset the default graph")
    _global[0] = Graph()
    if current_trace():
        set_trace(_global[0]._trace)


def disable_eager_execution() -> None:
    """Makes this thread add its ops to the global default graph from now on."""
    if current_trace() is None:
        set_trace(_global[0]._trace)


def enable_eager_execution(
    config: Any = None, device_policy: Any = None, execution_mode: Any = None
) -> None:
    """Undoes `disable_eager_execution`. The arguments are hints, which have no effect."""
    _only_at_top_level("enable eager execution")
    set_trace(None)


def enable_v2_behavior() -> None:
    """Enables eager execution, the only behavior of version 2 that can be turned off."""
    enable_eager_execution()
