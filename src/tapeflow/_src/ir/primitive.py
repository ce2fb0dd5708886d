"""The base of all primitives, and what happens when one is called."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, Generic

import numpy as np

from tapeflow._src._native import Executable, Tape, VariableBase, current_recorders, current_trace
from tapeflow._src.ir.graph import Call, Graph, NoParams, Params
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.cache import remember

_EXECUTABLE_LIMIT = 4096
_executables: dict[Hashable, Executable] = {}


class Invariant:
    """Marks a result of a batching rule that is the same for the whole batch."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


NO_PARAMS = NoParams()
Tangents = Sequence[Tensor | None]  # Or cotangents. None stands for zero.
# What the rules return, for one output or for several.
Types = TensorType | Sequence[TensorType]
Arrays = object  # Whatever NumPy makes an array of, or a list or tuple of those.
Batched = Tensor | Invariant | Sequence[Tensor | Invariant]


def given(tangents: Tangents) -> list[Tensor]:
    """The tangents that are not zero. A rule is only asked when there is one."""
    return [t for t in tangents if t is not None]


class Primitive(Generic[Params]):
    """An operation that transforms and back ends know directly. A subclass holds all its rules.

    Its parameters are one NamedTuple, whose class is the type argument: `Primitive[GatherParams]`.
    Rules return one value, or a list if the primitive has several outputs. None stands for a zero
    tangent or cotangent. Only `infer` ever meets unknown sizes, unless the class says otherwise.
    """

    name = ""
    linear = False  # In all its differentiable inputs together, which gives it a jvp.
    cheap = False  # Better recomputed than kept for the backward pass.
    differentiable = True
    dynamic = False  # Never compiled: it stands for nodes that are not known yet.
    cacheable = True  # False if its parameters hold on to graphs or users' objects.
    yields_sizes = False  # Its reference may give symbolic sizes.
    adds_in_place = False  # Whether it has `vjp_onto`.

    def infer(self, types: Sequence[TensorType], params: Params) -> Types:
        """The type of the result. Raises ShapeError or DTypeError for bad operands."""
        raise NotImplementedError

    def reference(self, arrays: Sequence[np.ndarray], params: Params) -> Arrays:
        """The result by NumPy: the test oracle, and what runs when a back end has no kernel."""
        raise NotImplementedError(f"{self.name} has no reference")

    def depends(self, call: Call[Params]) -> Sequence[Collection[int]]:
        """For each output, the inputs that it may have derivatives in."""
        return [range(len(call.inputs) if self.differentiable else 0)] * len(call.outputs)

    def anchors(self, call: Call[Params]) -> Collection[int]:
        """The inputs in which a derivative is zeros, rather than None: see primitives/ties.py."""
        return ()

    def jvp(self, call: Call[Params], tangents: Tangents) -> Tensor | None | Tangents:
        """The tangent of the result, made with ops that are linear in `tangents`.

        It may lack axes that broadcasting would add.
        """
        if not self.linear:
            raise LookupError(f"no derivative is defined for {self.name}")
        return self.bind(*given(tangents), params=call.params)

    def transpose(self, call: Call[Params], cotangent: Tensor, index: int) -> Tensor:
        """The adjoint for the linear input `index`, whose type is known but not its value.

        It may have extra axes that broadcasting added, which the caller sums.
        """
        raise LookupError(f"{self.name} is not linear")

    def vjp(self, call: Call[Params], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        """The cotangent of each input. Only for primitives whose jvp cannot be transposed."""
        if self.adds_in_place:
            return self.vjp_onto(call, cotangents, wanted, [None] * len(wanted))
        return NotImplemented

    def vjp_onto(
        self, call: Call[Params], cotangents: Tangents, wanted: Sequence[bool], totals: Tangents
    ) -> Tangents:
        """Like `vjp`, added to `totals`. Done inside, adding to a slice costs only that slice."""
        raise NotImplementedError

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Batched:
        """The result with a leading batch axis, given inputs that have one where `batched`.

        `call.outputs` are those of one example, and serve for their types.
        """
        return NotImplemented

    def expand(self, inputs: Sequence[Tensor], params: Params) -> Tensor | Sequence[Tensor]:
        """The same result from simpler primitives, if back ends are not to see this one."""
        return NotImplemented

    def trimmed(
        self, inputs: Sequence[Tensor], params: Params, used: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """The results of a cheaper call that gives only the `used` outputs, and None for others."""
        return NotImplemented

    def has_effects(self, params: Params) -> bool:
        return False

    def is_barrier(self, params: Params) -> bool:
        """Whether a call may use any variable, as a callback does. It can never be recomputed."""
        return False

    def runs_per_example(self, params: Params) -> bool:
        """Whether each example of a batch makes the call, even if they all have the same inputs."""
        return False

    def has_eager_rule(self, params: Params) -> bool:
        """Whether its derivative calls Python, so that no compiled loop or branch may hold it."""
        return False

    def with_residuals(self, params: Params) -> Params:
        """Parameters for a call that appends to its outputs whatever else `vjp` will need."""
        return params

    def graphs(self, params: Params) -> Sequence[Graph]:
        """The graphs that a call runs."""
        return ()

    def with_graphs(self, params: Params, graphs: Sequence[Graph]) -> Params:
        """The parameters, with other graphs in the places of those that `graphs` lists."""
        return params

    def key(self, params: Params) -> Hashable:
        """What is equal for parameters that mean the same. A graph counts by its structure."""
        return params

    def describe(self, params: Params) -> str:
        """What to call a node in a message, if it has no origin."""
        return self.name

    def rebind(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        """Repeats a node on new inputs, whose types may be more exact than the old ones."""
        return self.bind_all(inputs, params)

    def bind(self, *inputs: Tensor, params: Params = NO_PARAMS) -> Tensor:  # type: ignore[assignment]
        """Runs or stages a primitive that has one output."""
        return self.bind_all(inputs, params)[0]

    def bind_all(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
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
    primitive: Primitive[Params], inputs: Sequence[Tensor | VariableBase], params: Params
) -> Executable:
    """The executable of one node, which carries that node's cached derivatives."""
    types = [x.type for x in inputs]
    if not primitive.cacheable:
        return _single_node(primitive, types, params)
    key = (primitive, *types, primitive.key(params))
    found = _executables.get(key)
    return found or remember(
        _executables, key, _single_node(primitive, types, params), _EXECUTABLE_LIMIT
    )


def _single_node(
    primitive: Primitive[Params], types: list[TensorType], params: Params
) -> Executable:
    with Trace(inherit=False) as trace:
        node = trace.add(primitive, tuple(map(trace.placeholder, types)), params)
        return Executable(trace.graph(node.outputs))


def as_list(result: Types | Arrays | Batched | Tangents) -> list[Any]:
    """What a rule returned, as one item for each output."""
    return list(result) if isinstance(result, list | tuple) else [result]
