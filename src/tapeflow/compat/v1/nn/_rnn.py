"""Running a cell over sequences."""

from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ops.control_flow.loops import sweep
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers import Layer


@op("x")
def _swap_batch_and_time(x: Any) -> Any:
    x = to_tensor(x)
    return tf.transpose(x, [1, 0, *range(2, len(x.dims))])


@op("running", "new", "old")
def _where_running(running: Any, new: Any, old: Any) -> Any:
    running, new = to_tensor(running), to_tensor(new)
    if running.shape.rank != 1 or not running.shape.is_compatible_with(new.shape[:1]):
        raise ShapeError("sequence_length must have one length for each sequence of the batch")
    return tf.where(tf.reshape(running, [*running.dims, *[1] * (len(new.dims) - 1)]), new, old)


def _size(x: Any, axis: int) -> Any:
    return tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]


def dynamic_rnn(
    cell: Any,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: Any = None,
    parallel_iterations: Any = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: str | None = None,
) -> tuple[Any, Any]:
    """Runs `cell` over inputs of shape [batch, time, ...]. Returns all outputs and the last state.

    Past a sequence's length, which may be 0, its outputs are zero and its state stays as it is.
    The state starts as `initial_state`, or as zeros of `dtype`. With `time_major`, the first two
    axes of inputs and outputs are swapped. `parallel_iterations` and `swap_memory` are hints.
    """
    each, arrange = tf.nest.map_structure, to_tensor if time_major else _swap_batch_and_time
    if any(to_tensor(x).shape.rank in (0, 1, 2) for x in tf.nest.flatten(inputs)):
        raise ShapeError("the inputs must have axes for the batch, the time and the features")
    steps = each(arrange, inputs)
    first = tf.nest.flatten(steps)[0]
    if initial_state is None:
        if dtype is None:
            raise ValueError("dynamic_rnn needs a dtype when there is no initial_state")
        initial_state = cell.zero_state(_size(first, 1), dtype)
    if isinstance(cell, Layer) and not cell.built:
        cell._scope_prefix = f"{scope or 'rnn'}/{cell._scope_prefix}"
    lengths = None if sequence_length is None else tf.cast(sequence_length, tf.int32)

    def step(state: Any, element: Any) -> Any:
        time, x = element
        output, new = cell(x, state)
        if lengths is not None:
            running = time < lengths
            output = each(lambda y: _where_running(running, y, 0), output)
            new = each(lambda y, old: _where_running(running, y, old), new, state)
        return new, output

    times = tf.range(_size(first, 0))
    state, outputs = sweep(step, each(to_tensor, initial_state), (times, steps))
    return each(arrange, outputs), state
