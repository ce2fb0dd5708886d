"""Reading and writing variables. A variable enters a graph as a value and leaves as one."""

from typing import Any

from tapeflow._src._native import Cell, Dispatcher, current_frame, current_recorders
from tapeflow._src.ir.primitive import routine_for
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import credit, identity

_read_eagerly = Dispatcher(identity, b"\1", {})  # An op of one operand.


def read_variable(variable: Cell) -> Tensor:
    """The variable's present value, as a new tensor whose gradient goes to the variable."""
    frame = current_frame()
    if frame is None:
        return _read_eagerly(variable)  # type: ignore[no-any-return]
    on_entry = frame.capture(variable)
    if written := frame.writes.get(id(variable)):
        node = frame.add(credit, (written[1], on_entry), {})
    else:
        node = frame.add(identity, (on_entry,), {})
    frame.sources[node] = (*node.inputs[:-1], variable)
    for recorder in current_recorders():
        if recorder.watches([variable]):
            recorder.record(
                routine_for(identity, [variable], {}), [variable], node.outputs, frame.origin
            )
    return node.output  # type: ignore[no-any-return]


def write_variable(variable: Cell, value: Tensor) -> Any:
    """Assigns a value of the variable's own type. No gradient flows through a write."""
    if frame := current_frame():
        return frame.assign(variable, value)
    variable._value = value
    return variable


def read_if_variable(value: Tensor | Cell) -> Tensor:
    return read_variable(value) if isinstance(value, Cell) else value
