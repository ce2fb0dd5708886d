"""The base of all primitives, and what happens when one is called."""

from collections.abc import Hashable, Sequence
from typing import Any

from tapeflow._src._native import Executable, Tape, VariableBase, current_recorders, current_trace
from tapeflow._src.ir.graph import (
    NO_PARAMS,
    Arrays,
    Batched,
    Invariant,
    Params,
    Rules,
    Tangents,
    Types,
)
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.cache import remember

__all__ = ["NO_PARAMS", "Arrays", "Batched", "Invariant", "Primitive", "Tangents", "Types"]

_EXECUTABLE_LIMIT = 4096
_executables: dict[Hashable, Executable] = {}


def given(tangents: Tangents) -> list[Tensor]:
    """The tangents that are not zero. A rule is only asked when there is one."""
    return [t for t in tangents if t is not None]


class Primitive(Rules[Params]):
    """An operation that transforms and back ends know directly. A subclass holds all its rules.

    Its parameters are one NamedTuple, whose class is the type argument: `Primitive[GatherParams]`.
    """

    def bind_all(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        trace: Trace | None = current_trace()
        if trace is None:
            return executable_for(self, inputs, params)(*inputs)
        recorders = current_recorders()
        watchers = [r for r in recorders if r.watches(inputs)] if recorders else ()
        if not watchers:
            return trace.add(self, inputs, params).outputs
        if Tape in map(type, watchers):
            params = self.with_residuals(params)
        outputs = trace.add(self, inputs, params).outputs
        executable = executable_for(self, inputs, params)
        for watcher in watchers:
            watcher.record(executable, inputs, outputs, trace.origin)
        return outputs

    def __repr__(self) -> str:
        return self.name


def executable_for(
    primitive: Rules[Params], inputs: Sequence[Tensor | VariableBase], params: Params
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


def _single_node(primitive: Rules[Params], types: list[TensorType], params: Params) -> Executable:
    with Trace(inherit=False) as trace:
        node = trace.add(primitive, tuple(map(trace.placeholder, types)), params)
        return Executable(trace.graph(node.outputs))


def as_list(result: Types | Arrays | Batched | Tangents) -> list[Any]:
    """What a rule returned, as one item for each output."""
    return list(result) if isinstance(result, list | tuple) else [result]
