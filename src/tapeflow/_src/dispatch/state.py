"""Reading and writing variables. A variable enters a graph as a value and leaves as one."""

from tapeflow._src._native import Dispatcher, VariableBase, current_recorders, current_trace, store
from tapeflow._src.deferred.barriers import latest_value
from tapeflow._src.ir.primitive import NO_PARAMS, executable_for
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import identity, redirect_gradient

_read_eagerly = Dispatcher(identity, b"\1", {})  # An op of one operand.


class VariableMethods:
    """A place that holds a tensor: a variable, or the state of a random stream."""

    name = ""  # For messages.


class StreamBase(VariableBase):
    """A variable that holds random state. It never goes back, even if a call fails."""

    def far_ahead(self, state: Tensor) -> Tensor:
        """Skips more draws than any call makes.

        Args:
            state: A state of this stream.

        Returns:
            The state after those draws.
        """
        raise NotImplementedError


def read_variable(variable: VariableBase) -> Tensor:
    """The variable's present value, as a new tensor whose gradient goes to the variable."""
    trace = current_trace()
    if trace is None:
        return _read_eagerly(variable)
    on_entry, latest = trace.capture(variable), latest_value(trace, variable)
    if latest is not on_entry:
        node = trace.add(redirect_gradient, (latest, on_entry), NO_PARAMS)
    else:
        node = trace.add(identity, (on_entry,), NO_PARAMS)
    trace.sources[node] = (*node.inputs[:-1], variable)
    for recorder in current_recorders():
        if recorder.watches([variable]):
            recorder.record(
                executable_for(identity, [variable], NO_PARAMS),
                [variable],
                node.outputs,
                trace.origin,
            )
    return node.output


def write_variable(variable: VariableBase, value: Tensor) -> Tensor | VariableBase:
    """Assigns a value of the variable's own type. No gradient flows through a write."""
    if trace := current_trace():
        return trace.assign(variable, value)
    store(variable, value)
    return variable


def read_if_variable(value: Tensor | VariableBase) -> Tensor:
    return read_variable(value) if isinstance(value, VariableBase) else value
