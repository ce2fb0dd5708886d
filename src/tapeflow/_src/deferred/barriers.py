"""What makes a callback a barrier: state is written before it, and read again after it.

A graph still takes each variable as an input and returns its last value. Around a callback,
`exchange` nodes also copy values to and from the variables themselves. A trace cannot know which
variables the callback uses, so it publishes all that it has assigned, and refreshes all that it
goes on to use. A loop, a branch or a function that holds a barrier is one to the trace around it.
"""

import collections
import contextlib
import contextvars
import enum
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tapeflow._src._native import Hold, VariableBase, current_trace
from tapeflow._src.ir.graph import Call, Graph, Node, Symbol
from tapeflow._src.ir.primitive import Batched, Invariant, Primitive
from tapeflow._src.ir.trace import Trace, active_trace
from tapeflow._src.ir.types import Tensor, TensorType


class Action(enum.Enum):
    PUBLISH = enum.auto()  # Assigns each operand to its variable.
    REFRESH = enum.auto()  # Returns each variable's value, or the operand if it is hidden.
    HIDE = enum.auto()  # Until REVEAL, the graph's values of the variables are its own.
    REVEAL = enum.auto()


class ExchangeParams(NamedTuple):
    action: Action
    # A graph does not keep its variables alive. Whoever calls it does.
    variables: tuple[weakref.ref[VariableBase], ...]


class Running:
    """A call that has barriers, while it runs.

    `cells` gives, by serial number, what holds a variable's value if it does not hold it itself.
    """

    def __init__(self, written: Iterable[VariableBase], cells: Mapping[int, VariableBase]) -> None:
        self.cells = cells
        self.written = {variable.serial: self.cell(variable) for variable in written}
        self.hold = Hold(*self.written.values())
        self.hidden: collections.Counter[int] = collections.Counter()
        # By serial number, what callbacks have read from their closures, and which one did.
        self.closed_over: dict[int, str] = {}

    def cell(self, variable: VariableBase) -> VariableBase:
        return self.cells.get(variable.serial, variable)

    def publish(self, variable: VariableBase, value: Tensor) -> None:
        if self.hidden[variable.serial]:
            return
        if variable.serial in self.written:
            self.cell(variable)._value = value
        else:  # A transform has dropped the assignment, so it stays inside the graph.
            self.hidden[variable.serial] += 1

    def refresh(self, variable: VariableBase, known: Tensor) -> Tensor:
        value = self.cell(variable)._value
        return known if value is None or self.hidden[variable.serial] else value


_running: contextvars.ContextVar[Running | None] = contextvars.ContextVar("running", default=None)


def running_call() -> Running | None:
    return _running.get()


def run_as(
    call: Running | None, function: Callable[..., Sequence[Tensor]], *inputs: Tensor | VariableBase
) -> Sequence[Tensor]:
    """Calls a function whose exchanges belong to `call`."""
    token = _running.set(call)
    try:
        return function(*inputs)
    finally:
        _running.reset(token)


def call_outside(function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
    """Runs a callback. Its caller holds no variable meanwhile, so it may wait for other threads."""
    call = _running.get()
    if call is None:
        return function(*inputs)
    call.hold.suspend()
    results = run_as(None, function, *inputs)
    call.hold.resume()
    return results


class Exchange(Primitive[ExchangeParams]):
    """Moves values between a running graph and variables. Like a callback, it is never compiled."""

    name = "exchange"
    dynamic, cacheable, differentiable = True, False, False

    def infer(self, types: Sequence[TensorType], params: ExchangeParams) -> list[TensorType]:
        if params.action is not Action.REFRESH:
            return []
        # A callback may give another shape to a variable that leaves sizes open.
        pairs = zip((reference() for reference in params.variables), types, strict=True)
        return [t if v is None or v.type.concrete else v.type for v, t in pairs]

    def has_effects(self, params: ExchangeParams) -> bool:
        return True

    def is_barrier(self, params: ExchangeParams) -> bool:
        return True

    def key(self, params: ExchangeParams) -> Hashable:
        variables = (reference() for reference in params.variables)
        return params.action, *(v.serial for v in variables if v is not None)

    def bind_all(self, inputs: Sequence[Tensor], params: ExchangeParams) -> Sequence[Tensor]:
        if current_trace() is None:  # A node that is repeated alone belongs to no call.
            return inputs if params.action is Action.REFRESH else ()
        if params.action is Action.REFRESH:
            return super().bind_all(inputs, params)
        with barrier():
            return super().bind_all(inputs, params)

    def batch(self, call: Call[ExchangeParams], batched: Sequence[bool], size: int) -> Batched:
        """A value that differs by example stands in for its variable, and is not exchanged."""
        action, variables = call.params
        shared = [i for i, has_axis in enumerate(batched) if not has_axis]
        params = ExchangeParams(action, tuple(variables[i] for i in shared))
        results = self.bind_all([call.inputs[i] for i in shared], params)
        fresh = dict(zip(shared, map(Invariant, results), strict=False))
        return [fresh.get(i, call.inputs[i]) for i in range(len(call.outputs))]

    def run(self, inputs: Sequence[Tensor], params: ExchangeParams) -> Sequence[Tensor]:
        call, action = _running.get(), params.action
        results = list(inputs) if action is Action.REFRESH else []
        for i, reference in enumerate(params.variables):
            if call is None or (variable := reference()) is None:
                continue
            if action is Action.PUBLISH:
                call.publish(variable, inputs[i])
            elif action is Action.REFRESH:
                results[i] = call.refresh(variable, inputs[i])
            else:
                call.hidden[variable.serial] += 1 if action is Action.HIDE else -1
        return results


exchange = Exchange()


def _params(action: Action, variables: Iterable[VariableBase]) -> ExchangeParams:
    return ExchangeParams(action, tuple(map(weakref.ref, variables)))


@contextlib.contextmanager
def barrier() -> Iterator[None]:
    """Makes a barrier of the node that a block stages."""
    trace = active_trace()
    # A tf.Graph does not know yet which assignments will run. Each plan of a session does.
    if trace.pure or trace is trace.base:
        yield
        return
    if changed := [pair for key, pair in trace.writes.items() if key not in trace.refreshed]:
        variables, values = zip(*changed, strict=True)
        trace.add(exchange, values, _params(Action.PUBLISH, variables))
    yield
    trace.barrier, trace.refresh, trace.refreshed = trace.nodes[-1], None, {}
    for key, (variable, value) in trace.writes.items():
        trace.writes[key] = variable, _refreshed(trace, variable, value)


def _refreshed(trace: Trace, variable: VariableBase, known: Symbol) -> Symbol:
    """Adds a variable to the node that follows the last barrier, and returns its new output.

    One node serves them all, because the program is split at each.
    """
    assert trace.barrier is not None
    if trace.refresh is None:
        trace.refresh = trace.add(exchange, (), _params(Action.REFRESH, ()))
        trace.refresh.effectful = True
        trace.nodes.insert(trace.nodes.index(trace.barrier) + 1, trace.nodes.pop())
    node: Node[ExchangeParams] = trace.refresh
    added = _params(Action.REFRESH, [variable])
    output = Symbol(exchange.infer([known.type], added)[0], trace, node)
    node.inputs, node.outputs = (*node.inputs, known), (*node.outputs, output)
    node.params = ExchangeParams(Action.REFRESH, node.params.variables + added.variables)
    trace.refreshed[id(variable)] = output
    return output


def latest_value(trace: Trace, variable: VariableBase) -> Symbol:
    """What a variable holds at this point of a trace."""
    on_entry = trace.capture(variable)
    if written := trace.writes.get(id(variable)):
        return written[1]
    if trace.barrier is None:
        return on_entry
    found = trace.refreshed.get(id(variable))
    return _refreshed(trace, variable, on_entry) if found is None else found


def synchronize() -> None:
    """Stages a barrier that calls nothing."""
    exchange.bind_all((), _params(Action.PUBLISH, ()))


def refreshed(variables: Sequence[VariableBase], known: Sequence[Tensor]) -> Sequence[Tensor]:
    """Stages the values that variables have after a barrier, given those that they had before."""
    return exchange.bind_all(known, _params(Action.REFRESH, variables)) if variables else ()


@contextlib.contextmanager
def hidden(graph: Graph, variables: Iterable[VariableBase]) -> Iterator[None]:
    """For a block that stages `graph` with values of its own for variables, or drops their writes.

    The callbacks in the graph then neither see nor change those values.
    """
    variables = list(variables) if graph.has_barrier else []
    if variables:
        exchange.bind_all((), _params(Action.HIDE, variables))
    yield
    if variables:
        exchange.bind_all((), _params(Action.REVEAL, variables))


def drop_writes(trace: Trace, variables: Sequence[VariableBase]) -> None:
    """Ends the current trace's use of variables, and keeps what it assigned them inside it."""
    if variables and trace.barrier is not None:
        trace.add(exchange, (), _params(Action.HIDE, variables))
        trace.nodes.insert(0, trace.nodes.pop())
        trace.add(exchange, (), _params(Action.REVEAL, variables))
    for variable in variables:
        del trace.writes[id(variable)]
