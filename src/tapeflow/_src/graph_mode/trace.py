"""The trace behind a tf.Graph, which never closes and sorts its nodes into operations.

No op knows of tf.Graph. The nodes that are staged during one call from the user's code are one
operation, and the assignments and effects among them happen whenever any of them runs.
"""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

from tapeflow._src._native import VariableBase
from tapeflow._src.graph_mode.definitions import FunctionDef, NodeDef, op_type
from tapeflow._src.graph_mode.operation import Operation, Owner, describe, graph_of
from tapeflow._src.graph_mode.scopes import Scope, scope_in
from tapeflow._src.ir.graph import Node, Origin, Params, Rules, Symbol
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.primitive import NO_PARAMS
from tapeflow._src.ir.trace import PACKAGE, Trace, user_line
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.random.streams import Seeds
from tapeflow._src.primitives.elementwise import stop_gradient
from tapeflow._src.state.variables import Variable
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.gradients import GradientOrigin

# Tells apart the operations of one call. `tf.gradients` makes one for each forward Operation that
# it differentiates, and one for each tensor, given by its serial number, whose cotangents it sums.
# Every other node has the key None.
_Key = Operation | int | None


def _entry_point() -> FrameType:
    """The Python frame of the function in this package that the user's code is now calling."""
    frame = sys._getframe()
    while frame.f_back and frame.f_back.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame


def _title(entry: FrameType) -> tuple[str, str]:
    """The name and type for the operation of a call."""
    function, arguments = entry.f_code.co_name, entry.f_locals
    name = arguments.get("name") or arguments.get("kwargs", {}).get("name")
    if function == "__call__":
        function = getattr(arguments["self"], "name", "call")
    kind = op_type(function)
    return name if isinstance(name, str) else kind, kind


class _Names:
    """Hands out names, none of them twice."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def __call__(self, name: str) -> str:
        """Reserves `name`, with a number after it if it is taken."""
        unique = name
        while unique in self._counts:
            self._counts[name] += 1
            unique = f"{name}_{self._counts[name]}"
        self._counts[unique] = 0
        return unique


@dataclasses.dataclass
class _Call:
    """A call from the user's code. Only one that takes gradients makes several operations."""

    entry: FrameType | None  # None for a block of `GraphTrace.operation`.
    operations: dict[_Key, Operation] = dataclasses.field(default_factory=dict)
    effects: list[Node] = dataclasses.field(default_factory=list)
    prefixes: dict[str, str] = dataclasses.field(default_factory=dict)


class GraphTrace(Trace):
    """The trace of one tf.Graph, its `owner`."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(inherit=False)
        self.parent, self.base, self.owner = None, self, owner
        self.operations: dict[str, Operation] = {}
        self.producers: dict[Tensor, Operation] = {}
        self.assignments: dict[Node, VariableBase] = {}
        self.control_inputs: list[Operation] = []
        # The control inputs that bodies have asked for, with the outermost body around each.
        self._awaited: list[tuple[Trace, Operation]] = []
        self.functions: list[FunctionDef] = []  # The `Defun` functions that operations call.
        self.seeds = Seeds()
        self.unique_name, self._operation_name = _Names(), _Names()
        self._call = _Call(sys._getframe())

    @contextlib.contextmanager
    def operation(self, name: str, kind: str, scope: Scope | None = None) -> Iterator[Operation]:
        """Makes one operation of all that a block stages, whoever calls it."""
        before, self._call = self._call, _Call(None)
        try:
            self._call.operations[None] = self._new(name, kind, scope)
            yield self._call.operations[None]
        finally:
            self._call = before

    def _new(self, name: str, kind: str, scope: Scope | None = None) -> Operation:
        name, scope = self._operation_name(name), scope or scope_in(self)
        scope = scope and scope.decided(NodeDef(name, kind))
        made = Operation(self.owner, name, kind, scope, self.control_inputs[:], self._call.effects)
        self.operations[name] = made
        return made

    def _running(self, origin: Origin | None) -> Operation:
        """The operation that a node of this origin, staged now, belongs to."""
        if self._call.entry is None:
            return self._call.operations[None]
        if (entry := _entry_point()) is not self._call.entry:
            self._call = _Call(entry)
        key, operations = self._gradient_key(origin), self._call.operations
        if key not in operations:
            if isinstance(origin, GradientOrigin) and key is not None:
                operations[key] = self._new_gradient(origin, key)
            else:
                name, kind = _title(entry)
                operations[key] = self._new(current_prefix() + name, kind)
        return operations[key]

    def _gradient_key(self, origin: Origin | None) -> _Key:
        """Which of a call's operations a node of this origin belongs to."""
        if not isinstance(origin, GradientOrigin) or origin.forward is None:
            return None
        forward, summed = self.producers.get(origin.forward.output), origin.summed
        if summed is None or (type(summed) is Symbol and self.producers.get(summed) is forward):
            return forward
        return summed.serial

    def _new_gradient(self, origin: GradientOrigin, key: Operation | int) -> Operation:
        prefixes = self._call.prefixes
        if origin.prefix not in prefixes:
            prefixes[origin.prefix] = self.unique_name(current_prefix() + origin.prefix)
        prefix = prefixes[origin.prefix]
        if not isinstance(key, Operation):
            return self._new(f"{prefix}/AddN", "AddN")
        kind = f"{key.type}Grad"
        scope = key._scope and key._scope.for_gradient(prefix)
        return self._new(f"{prefix}/{key.name}_grad/{kind}", kind, scope)

    def handle(self) -> Operation:
        return self._adopting(self._running(None))

    def run_before(self, body: Trace, operations: Sequence[Operation]) -> None:
        """Gives control inputs to the operation that `body`, now being traced, will be part of."""
        while body.parent is not None and body.parent is not self:
            body = body.parent
        self._awaited += [(body, operation) for operation in operations]

    def _adopting(self, operation: Operation) -> Operation:
        """Hands the control inputs of the finished bodies to the operation that stages them."""
        if self._awaited and self._call.entry is not None:
            operation.control_inputs += [other for body, other in self._awaited if not body.open]
            self._awaited = [(body, other) for body, other in self._awaited if body.open]
        return operation

    def add(
        self, primitive: Rules[Params], inputs: Sequence[Tensor], params: Params
    ) -> Node[Params]:
        node = super().add(primitive, inputs, params)
        operation = self._adopting(self._running(node.origin))
        operation._nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, operation))
        if node.effectful:
            operation._effects.append(node)
        origin = node.origin or Origin(operation.type, *user_line(), operation.name)
        scope = operation._scope or origin.scope
        node.origin = origin if scope == origin.scope else dataclasses.replace(origin, scope=scope)
        return node

    def feedable(self, tensor_type: TensorType) -> Symbol:
        """A tensor of the running operation that no node computes."""
        symbol, operation = Symbol(tensor_type, self), self._running(None)
        self.producers[symbol] = operation
        operation._outputs.append(symbol)
        return symbol

    def _refuse_stranger(self, value: Source) -> None:
        if isinstance(value, Symbol | VariableBase) and graph_of(value) not in (None, self.owner):
            raise ValueError(f"{describe(value)} must be from the same graph, but is from another")

    def capture(self, value: Source) -> Symbol:
        self._refuse_stranger(value)
        return super().capture(value)

    def assign(self, variable: VariableBase, value: Tensor) -> Tensor:
        """Stages an assignment, which later reads see only in the runs that include it."""
        self._refuse_stranger(variable)
        node = self.add(stop_gradient, (value,), NO_PARAMS)
        self.assignments[node] = variable
        self._call.effects.append(node)
        return node.output

    def declare(
        self, variable: Variable, make_value: Callable[[], Tensor], name: str | None
    ) -> None:
        """Makes `variable` one of this graph, with no value until a session initializes it."""
        waiting, self.control_inputs = self.control_inputs, []
        try:
            with self.operation(current_prefix() + (name or "Variable"), "VarHandleOp") as handle:
                variable.name, variable.op, variable.graph = f"{handle.name}:0", handle, self.owner
            with self.operation(f"{handle.name}/Assign", "AssignVariableOp") as initializer:
                variable.initial_value = make_value()
                variable.type, variable.initializer = variable.initial_value.type, initializer
                self.assign(variable, variable.initial_value)
        finally:
            self.control_inputs = waiting
        self.owner.add_to_collection("variables", variable)
        if variable.trainable:
            self.owner.add_to_collection("trainable_variables", variable)
