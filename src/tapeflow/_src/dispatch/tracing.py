"""Tracing Python functions, which may capture tensors and use variables."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

from tapeflow._src._native import Executable, VariableBase, current_trace
from tapeflow._src.deferred.barriers import synchronize
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.results import renewed
from tapeflow._src.dispatch.state import read_if_variable, write_variable
from tapeflow._src.dispatch.transactions import Transaction, plan_transaction
from tapeflow._src.ir.graph import Graph, Options, Origin, Symbol
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import Trace, active_trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util import nest
from tapeflow._src.util.cache import remember
from tapeflow._src.util.collector import fewer_collections

_EXECUTABLE_LIMIT = 256
_by_structure: dict[Hashable, Transaction] = {}


@dataclasses.dataclass(eq=False, repr=False)
class Traced:
    """A traced function.

    The graph takes its arguments and then `captures`, which are outside tensors and variables. It
    returns the tensors of its result and then a new value for each variable in `writes`.
    """

    graph: Graph
    captures: list[Tensor | VariableBase]
    writes: list[VariableBase]
    structure: nest.Structure
    present: list[bool]  # For each leaf of the result, whether it is a tensor rather than None.
    varying: tuple[int, ...] = ()  # The inputs whose sizes are likely to differ in other traces.

    @classmethod
    def of(cls, trace: Trace, result: Any, expand_composites: bool = False) -> "Traced":
        """Ends a trace whose function returned `result`."""
        leaves, structure = (trace.shared and _row(result)) or nest.split(result, expand_composites)
        graph = trace.graph([_output(leaf) for leaf in leaves if leaf is not None])
        captures = [value for value, _ in trace.captures.values()]
        writes = [variable for variable, _ in trace.writes.values()]
        return cls(graph, captures, writes, structure, [leaf is not None for leaf in leaves])

    def captured_values(self) -> list[Tensor]:
        return list(map(read_if_variable, self.captures))

    def pack(self, outputs: Iterable[Any]) -> Any:
        """The function's result, from the graph's outputs."""
        rest = iter(outputs)
        return self.structure.unflatten([next(rest) if p else None for p in self.present])

    def finish(self, outputs: Sequence[Tensor]) -> Any:
        """Assigns the written variables, and returns the function's result."""
        for variable, value in zip(self.writes, outputs[sum(self.present) :], strict=True):
            write_variable(variable, value)
        return self.pack(outputs)

    def __call__(self, *arguments: Tensor) -> Any:
        """Repeats the function's ops, on arguments whose types may be more exact."""
        return self.finish(self._replayed(arguments))

    def _replayed(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return replay(self.graph, [*arguments, *self.captured_values()])

    def call_for_user(self, *arguments: Tensor) -> Any:
        """Like a call, but an argument that the function returns comes back as a new tensor."""
        outputs = self._replayed(arguments)
        for i, y in enumerate(self.graph.outputs[: sum(self.present)]):
            outputs[i] = outputs[i] if y.node else renewed(outputs[i])
        return self.finish(outputs)


class _Row(NamedTuple):
    """All that an op's cache entry asks of the structure of a tensor, or of a sequence of them."""

    container: type[list[Tensor] | tuple[Tensor, ...]] | None
    namespace: str = ""

    def unflatten(self, leaves: list[Tensor]) -> object:
        return self.container(leaves) if self.container else leaves[0]


def _row(result: object) -> tuple[list[Tensor], nest.Structure] | None:
    """Splits what most ops return, so that eager code need not wait for optree's import."""
    if type(result) is Symbol:
        return [result], cast(nest.Structure, _Row(None))
    if (type(result) is list or type(result) is tuple) and set(map(type, result)) == {Symbol}:
        return list(result), cast(nest.Structure, _Row(type(result)))
    return None


def _output(leaf: TensorLike) -> Tensor:
    try:
        return to_tensor(leaf)
    except ValueError as error:
        raise TypeError(
            "a traced function must return tensors, None, or what converts to a tensor, "
            f"in any nest, but it returned a {type(leaf).__name__}"
        ) from error


def trace_function(function: Callable[..., Any], types: Sequence[TensorType]) -> Traced:
    """Traces a function of tensors, which may return any nest."""
    with fewer_collections(), Trace() as trace:
        return Traced.of(trace, function(*map(trace.placeholder, types)))


def trace_step(function: Callable[..., object], types: Sequence[TensorType]) -> Traced:
    """Traces the body of a loop. If it has callbacks, state passes between its steps through the
    variables themselves, where they can see it."""
    traced = trace_function(function, types)

    def between_barriers(*arguments: Tensor) -> object:
        synchronize()
        result = traced(*arguments)
        synchronize()
        return result

    uses_state = any(isinstance(x, VariableBase) for x in traced.captures)
    return (
        trace_function(between_barriers, types)
        if uses_state and traced.graph.has_barrier
        else traced
    )


def compiled(function: Callable[[], Any], batch: Iterable[object] | None = None) -> Any:
    """Calls `function` as one compiled program, unless a trace is already collecting its ops.

    The program is found again by the structure of its graph: the identity of a Python function
    says nothing of what its closure holds now. One template serves all sizes of the tensors in
    `batch`, or by default of every tensor that is no variable.
    """
    if current_trace():
        return function()
    traced = trace_function(function, [])
    graph = dataclasses.replace(traced.graph, options=Options(specialize=True))
    position = {id(x): i for i, x in enumerate(traced.captures)}
    tensors = traced.captures if batch is None else batch
    varying = tuple(
        {position[id(x)]: x for x in tensors if type(x) is Tensor and id(x) in position}
    )
    key = graph.structure, varying, *((position[id(x)], type(x)) for x in traced.writes)
    if (transaction := _by_structure.get(key)) is None:
        transaction = plan_transaction(graph, traced.captures, traced.writes, varying=varying)
        remember(_by_structure, key, transaction, _EXECUTABLE_LIMIT)
    return traced.pack(transaction.run(traced.captures, traced.writes, {}))


def call_in_trace(
    executable: Executable, inputs: Sequence[Tensor | VariableBase], origin: Origin | None
) -> list[Tensor]:
    """A call of an executable inside a trace."""
    trace = active_trace()
    before, trace.origin = trace.origin, origin or trace.origin
    try:
        return replay(executable.graph, list(map(read_if_variable, inputs)))
    finally:
        trace.origin = before
