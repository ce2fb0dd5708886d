"""Running a cell over sequences."""

from __future__ import annotations

from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.aliases import DTypeLike, Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.loops import sweep
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers import Layer
from tapeflow.layers.recurrent import Cell


@op("x")
def _swap_batch_and_time(x: TensorLike) -> Tensor:
    x = to_tensor(x)
    return tf.transpose(x, [1, 0, *range(2, len(x.dims))])


@op("running", "new", "old")
def _where_running(running: TensorLike, new: TensorLike, old: TensorLike) -> Tensor:
    running, new = to_tensor(running), to_tensor(new)
    if running.shape.rank != 1 or not running.shape.is_compatible_with(new.shape[:1]):
        raise ShapeError("sequence_length must have one length for each sequence of the batch")
    return tf.where(tf.reshape(running, [*running.dims, *[1] * (len(new.dims) - 1)]), new, old)


def _size(x: Tensor, axis: int) -> Tensor | int:
    size = x.shape[axis]
    return tf.shape(x)[axis] if size is None else size


def dynamic_rnn(
    cell: Cell,
    inputs: Nest[TensorLike],
    sequence_length: TensorLike | None = None,
    initial_state: Nest[TensorLike] | None = None,
    dtype: DTypeLike | None = None,
    parallel_iterations: int | None = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: str | None = None,
) -> tuple[Any, Any]:
    """Runs a recurrent cell over a batch of sequences, as one loop.

    Args:
        cell: Called as `output, state = cell(input, state)` for each step.
        inputs: A tensor of shape `[batch, time, ...]` and rank 3 or more, or a nest of them.
        sequence_length: The length of each sequence, which may be 0. Past it, a sequence's outputs
            are zero and its state stays as it is.
        initial_state: The state before the first step. By default, the cell's `zero_state`.
        dtype: The dtype of that zero state. It is required without `initial_state`.
        parallel_iterations: Has no effect.
        swap_memory: Has no effect.
        time_major: Whether inputs and outputs have the shape `[time, batch, ...]`.
        scope: The prefix of the names of the cell's new variables. By default "rnn".

    Returns:
        A pair: the outputs of all steps, of shape `[batch, time, ...]`, and the last state.

    Examples:
        >>> cell = tf.compat.v1.nn.rnn_cell.GRUCell(4)
        >>> outputs, state = tf.compat.v1.nn.dynamic_rnn(
        ...     cell, tf.ones([2, 5, 3]), sequence_length=[5, 2], dtype=tf.float32
        ... )
        >>> outputs.shape.as_list(), bool(tf.reduce_all(outputs[1, 1] == state[1]))
        ([2, 5, 4], True)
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

    def step(
        state: Nest[Tensor], element: tuple[Tensor, Nest[Tensor]]
    ) -> tuple[Nest[Tensor], Nest[Tensor]]:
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
