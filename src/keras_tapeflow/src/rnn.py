"""The loops of recurrent layers.

`rnn` runs any cell. Keras first offers its own two cells to `lstm` and `gru`, which multiply the
inputs of all steps by the kernel at once.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias

from keras.src import tree

import tapeflow as tf
from keras_tapeflow.src.aliases import Nest, TensorLike
from keras_tapeflow.src.ops.control_flow import scan
from keras_tapeflow.src.tensors import convert_to_tensor, shape

Activation: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
Step: TypeAlias = Callable[..., tuple[Nest[tf.Tensor], Nest[tf.Tensor]]]
# The last output, the outputs of all steps, and the last states.
Results: TypeAlias = tuple[Nest[tf.Tensor], Nest[tf.Tensor], Nest[tf.Tensor]]


def _swap_batch_and_time(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, [1, 0, *range(2, len(x.shape))])


def _where(present: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """Chooses by a mask that lines up with the first axes."""
    return tf.where(present[(..., *[None] * (len(new.shape) - len(present.shape)))], new, old)


def _unrolled(
    step: Step, carry: Nest[tf.Tensor], stacks: Nest[tf.Tensor]
) -> tuple[Nest[tf.Tensor], Nest[tf.Tensor]]:
    """What `scan` returns, with no loop in the graph."""
    length = tree.flatten(stacks)[0].shape[0]
    if not length:
        raise ValueError("Unrolling requires a fixed number of timesteps.")
    rows = []
    for slices in zip(*map(tf.unstack, tree.flatten(stacks)), strict=True):
        carry, row = step(carry, tree.pack_sequence_as(stacks, slices))
        rows.append(row)
    return carry, tree.map_structure(lambda *column: tf.stack(column), *rows)


def _held(present: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """Gives each masked step the output of the latest step that was not, or else zeros."""

    def step(before: tf.Tensor, now: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        output = _where(*now, before)
        return output, output

    return scan(step, tf.zeros(shape(outputs)[1:], outputs.dtype), (present, outputs))[1]


def rnn(
    step_function: Step,
    inputs: Nest[TensorLike],
    initial_states: Sequence[Nest[TensorLike]],
    go_backwards: bool = False,
    mask: TensorLike | None = None,
    constants: Sequence[TensorLike] | None = None,
    unroll: bool = False,
    input_length: int | None = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> Results:
    """Runs `step_function(input, states)` along time. A masked step leaves the states alone."""

    def in_order(value: TensorLike) -> tf.Tensor:
        x = convert_to_tensor(value)
        x = x if time_major else _swap_batch_and_time(x)
        return tf.reverse(x, [0]) if go_backwards else x

    def step(states: list[Nest[tf.Tensor]], now: list[tf.Tensor]) -> tuple[list, Nest[tf.Tensor]]:
        output, returned = step_function(now[0], (*states, *(constants or ())))
        pairs = zip(tree.flatten(returned), tree.flatten(states), strict=True)
        after = [(convert_to_tensor(new, old.dtype), old) for new, old in pairs]
        kept = [new if mask is None else _where(now[1], new, old) for new, old in after]
        return tree.pack_sequence_as(states, kept), output

    stacks = [tree.map_structure(in_order, inputs)]
    if mask is not None:
        present = in_order(convert_to_tensor(mask, "bool"))
        stacks.append(present[..., 0] if present.shape[2:] == (1,) else present)
    start = [tree.map_structure(convert_to_tensor, state) for state in initial_states]
    states, outputs = (_unrolled if unroll else scan)(step, start, stacks)

    def finished(x: tf.Tensor) -> tf.Tensor:
        if mask is not None:
            x = (
                _where(stacks[1], x, tf.zeros_like(x))
                if zero_output_for_mask
                else _held(stacks[1], x)
            )
        return x if return_all_outputs else x[-1:]

    outputs = tree.map_structure(finished, outputs)
    last = tree.map_structure(lambda x: x[-1], outputs)
    return (
        last,
        outputs if time_major else tree.map_structure(_swap_batch_and_time, outputs),
        states,
    )


def _cell_loop(
    step: Callable[[list[tf.Tensor], tf.Tensor], tuple[list[tf.Tensor], tf.Tensor]],
    projected: tf.Tensor,
    states: list[tf.Tensor],
    return_sequences: bool,
    go_backwards: bool,
) -> Results:
    """Runs a cell whose output is its first state, on inputs that have time as their first axis."""
    ordered = tf.reverse(projected, [0]) if go_backwards else projected
    last, outputs = scan(step, states, ordered)
    first = last[0]
    return first, _swap_batch_and_time(outputs) if return_sequences else first[:, None], last


def _affine(x: tf.Tensor, kernel: tf.Tensor, bias: TensorLike | None) -> tf.Tensor:
    product = tf.tensordot(x, kernel, 1)
    return product if bias is None else product + convert_to_tensor(bias, x.dtype)


def _operands(kernel: TensorLike, *others: TensorLike) -> list[tf.Tensor]:
    """Tensors of the dtype in which the layer computes. Its inputs may be integers."""
    w = convert_to_tensor(kernel)
    return [w, *(convert_to_tensor(x, w.dtype) for x in others)]


def lstm(
    inputs: TensorLike,
    initial_state_h: TensorLike,
    initial_state_c: TensorLike,
    mask: TensorLike | None,
    kernel: TensorLike,
    recurrent_kernel: TensorLike,
    bias: TensorLike | None,
    activation: Activation,
    recurrent_activation: Activation,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
) -> Results:
    if mask is not None or unroll:
        raise NotImplementedError  # Keras then calls `rnn`.
    w, u, x, *start = _operands(kernel, recurrent_kernel, inputs, initial_state_h, initial_state_c)
    gate = recurrent_activation

    def step(states: list[tf.Tensor], projected: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        h, c = states
        write, forget, candidate, read = tf.split(projected + h @ u, 4, -1)
        c = gate(forget) * c + gate(write) * activation(candidate)
        h = gate(read) * activation(c)
        return [h, c], h

    projected = _affine(_swap_batch_and_time(x), w, bias)
    return _cell_loop(step, projected, start, return_sequences, go_backwards)


def gru(
    inputs: TensorLike,
    initial_state: TensorLike,
    mask: TensorLike | None,
    kernel: TensorLike,
    recurrent_kernel: TensorLike,
    bias: TensorLike | None,
    activation: Activation,
    recurrent_activation: Activation,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
    reset_after: bool = True,
) -> Results:
    if mask is not None or unroll or not reset_after:
        raise NotImplementedError
    w, u, x, *start = _operands(kernel, recurrent_kernel, inputs, initial_state)
    x_bias, h_bias = (None, None) if bias is None else tf.unstack(convert_to_tensor(bias))
    gate = recurrent_activation

    def step(states: list[tf.Tensor], projected: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
        (h,) = states
        x_keep, x_reset, x_new = tf.split(projected, 3, -1)
        h_keep, h_reset, h_new = tf.split(_affine(h, u, h_bias), 3, -1)
        keep = gate(x_keep + h_keep)
        h = keep * h + (1 - keep) * activation(x_new + gate(x_reset + h_reset) * h_new)
        return [h], h

    projected = _affine(_swap_batch_and_time(x), w, x_bias)
    return _cell_loop(step, projected, start, return_sequences, go_backwards)


def _one_direction_at_a_time(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError


bidirectional_lstm = bidirectional_gru = _one_direction_at_a_time


def cudnn_ok(*args: object, **kwargs: object) -> bool:
    return False
