"""The base of all primitives, and what happens when one is called."""

from collections.abc import Sequence
from typing import Any

from tapeflow._src._native import Executable, Tape, current_recorders, current_trace
from tapeflow._src.ir.graph import Call, params_key
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.cache import remember

_EXECUTABLE_LIMIT = 4096
_executables: dict[Any, Executable] = {}


class Invariant:
    """Marks a result of a batching rule that is the same for the whole batch."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


class Primitive:
    """An operation that transforms and back ends know directly. A subclass holds all its rules.

    Rules return one value, or a list if the primitive has several outputs. None stands for a zero
    tangent or cotangent. Only `infer` ever meets unknown sizes, unless the class says otherwise.
    """

    name = ""
    linear = False  # In all its differentiable inputs together, which gives it a jvp.
    cheap = False  # Better recomputed than kept for the backward pass.
    differentiable = True
    dynamic = False  # Never compiled: it stands for nodes that are not known yet.
    cacheable = True  # False if its parameters hold on to graphs or users' objects.

    def infer(self, *types: Any, **params: Any) -> Any:
        """The type of the result. Raises ShapeError or DTypeError for bad operands."""
        raise NotImplementedError

    def reference(self, *arrays: Any, **params: Any) -> Any:
        """The result by NumPy: the test oracle, and what runs when a back end has no kernel."""
        raise NotImplementedError(f"{self.name} has no reference")

    def jvp(self, call: Call, tangents: Sequence[Any]) -> Any:
        """The tangent of the result, made with ops that are linear in `tangents`.

        It may lack axes that broadcasting would add.
        """
        if not self.linear:
            raise LookupError(f"no derivative is defined for {self.name}")
        return self.bind(*tangents, *call.inputs[len(tangents) :], **call.params)

    def transpose(self, call: Call, cotangent: Any, index: int) -> Any:
        """The adjoint for the linear input `index`, whose type is known but not its value.

        It may have extra axes that broadcasting added, which the caller sums.
        """
        raise LookupError(f"{self.name} is not linear")

    def vjp(self, call: Call, cotangents: Sequence[Any], wanted: Sequence[bool]) -> Any:
        """The cotangent of each input. Only for primitives that hold graphs or users' rules."""
        return NotImplemented

    def batch(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        """The result with a leading batch axis, given inputs that have one where `batched`.

        `call.outputs` are those of one example, and serve for their types.
        """
        return NotImplemented

    def expand(self, *inputs: Any, **params: Any) -> Any:
        """The same result from simpler primitives, if back ends are not to see this one."""
        return NotImplemented

    def trimmed(self, inputs: Sequence[Any], params: dict[str, Any], used: Sequence[bool]) -> Any:
        """The results of a cheaper call that gives only the `used` outputs, and None for others."""
        return NotImplemented

    def has_effects(self, **params: Any) -> bool:
        return False

    def with_residuals(self, params: dict[str, Any]) -> dict[str, Any]:
        """Parameters for a call that appends to its outputs whatever else `vjp` will need."""
        return params

    def rebind(self, inputs: Sequence[Any], params: dict[str, Any]) -> Sequence[Tensor]:
        """Repeats a node on new inputs, whose types may be more exact than the old ones."""
        return self.bind_all(inputs, params)

    def bind(self, *inputs: Any, **params: Any) -> Any:
        """Runs or stages a primitive that has one output."""
        return self.bind_all(inputs, params)[0]

    def bind_all(self, inputs: Sequence[Any], params: dict[str, Any]) -> Sequence[Tensor]:
        trace: Trace | None = current_trace()
        if trace is None:
            return executable_for(self, inputs, params)(*inputs)
        watchers = [r for r in current_recorders() if r.watches(inputs)]
        if not watchers:
            return trace.add(self, inputs, params).outputs
        if any(type(watcher) is Tape for watcher in watchers):
            params = self.with_residuals(params)
        outputs = trace.add(self, inputs, params).outputs
        executable = executable_for(self, inputs, params)
        for watcher in watchers:
            watcher.record(executable, inputs, outputs, trace.origin)
        return outputs

    def __repr__(self) -> str:
        return self.name


def executable_for(
    primitive: Primitive, inputs: Sequence[Any], params: dict[str, Any]
) -> Executable:
    """The executable of one node, which carries that node's cached derivatives."""
    types = [x.type for x in inputs]
    if not primitive.cacheable:
        return _single_node(primitive, types, params)
    key = (primitive, *types, params_key(params))
    found = _executables.get(key)
    return found or remember(
        _executables, key, _single_node(primitive, types, params), _EXECUTABLE_LIMIT
    )


def _single_node(
    primitive: Primitive, types: list[TensorType], params: dict[str, Any]
) -> Executable:
    with Trace(inherit=False) as trace:
        node = trace.add(primitive, tuple(map(trace.placeholder, types)), params)
        return Executable(trace.graph(node.outputs))


def as_list(result: Any) -> list[Any]:
    """What a rule returned, as one item for each output."""
    return list(result) if isinstance(result, list | tuple) else [result]
