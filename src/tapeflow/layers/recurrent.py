"""Recurrent cells: layers from (inputs, states) to (outputs, new states)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import tapeflow as tf
from tapeflow._src.dispatch.aliases import DTypeLike
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer, LayerOptions
from tapeflow.layers.choices import (
    Activation,
    Initializer,
    activate,
    checked_activation,
    initial_value,
    positive,
)


class Cell(Layer):
    """One step of a recurrent network. It has the gates' equations, and a subclass the weights."""

    state_size: int | Sequence[int]

    def __init__(
        self,
        units: int,
        activation: Activation,
        recurrent_activation: Activation = "sigmoid",
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.units = self.output_size = positive("units", units)
        self.activation = checked_activation(activation)
        self.recurrent_activation = checked_activation(recurrent_activation)

    def zero_state(self, batch_size: int | Tensor, dtype: DTypeLike | None = None) -> Any:
        """Makes the state to start a sequence from.

        Args:
            batch_size: The number of sequences.
            dtype: The dtype of the state, by default that of the weights.

        Returns:
            A nest like `state_size`, with a separate `[batch_size, size]` tensor of zeros for each
            part.
        """
        return tf.nest.map_structure(
            lambda size: tf.zeros([batch_size, size], dtype or self.dtype), self.state_size
        )

    def _input_size(self, input_shape: TensorShape) -> int | None:
        if input_shape.rank != 2:
            raise ShapeError(f"{self.name}: the input must be [batch, size], not {input_shape}")
        return input_shape[1]

    def _gate(self, x: Tensor) -> Tensor:
        return activate(self.recurrent_activation, x)

    def _lstm(
        self, memory: Tensor, write: Tensor, keep: Tensor, candidate: Tensor, read: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The output and the new memory, from what goes into the input, forget and output gates."""
        memory = self._gate(keep) * memory + self._gate(write) * activate(
            self.activation, candidate
        )
        return self._gate(read) * activate(self.activation, memory), memory

    def _gru(self, state: Tensor, keep: Tensor, candidate: Tensor) -> Tensor:
        """The new state, from what goes into the update gate and the candidate's activation."""
        keep = self._gate(keep)
        return keep * state + (1 - keep) * activate(self.activation, candidate)


class _TwoKernels(Cell):
    """A cell with one kernel for its inputs and another for its state."""

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        recurrent_initializer: Initializer = "orthogonal",
        bias_initializer: Initializer = "zeros",
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(units, activation, recurrent_activation, **kwargs)
        self.use_bias, self._bias_initializer = use_bias, bias_initializer
        self._initializers = kernel_initializer, recurrent_initializer

    def _add_weights(
        self, input_shape: TensorShape, bias_shape: list[int], bias_initializer: Initializer
    ) -> None:
        width, (direct, recurrent) = bias_shape[-1], self._initializers
        self.kernel = self.add_weight("kernel", [self._input_size(input_shape), width], direct)
        self.recurrent_kernel = self.add_weight("recurrent_kernel", [self.units, width], recurrent)
        self.bias = self.add_weight("bias", bias_shape, bias_initializer) if self.use_bias else None


class LSTMCell(_TwoKernels):
    """A long short-term memory cell: `output, [h, c] = cell(inputs, [h, c])`.

    Its weights hold the input, forget, cell and output gates, in that order.

    Args:
        *args: The arguments below, in their order. Only `units` is required.
        unit_forget_bias: Whether the forget gate's bias starts at 1, whatever the initializer
            gives.
        **kwargs: The same by name, and the arguments of `Layer`: `name`, `trainable`, `dtype` and
            `activity_regularizer`.

    Keyword Args:
        units: The size of the output, and of each part of the state.
        activation: The activation of the candidate state, by default "tanh".
        recurrent_activation: The activation of the gates, by default "sigmoid".
        use_bias: Whether to add a bias, as it does by default.
        kernel_initializer: The initializer of the inputs' kernel, by default "glorot_uniform".
        recurrent_initializer: The initializer of the state's kernel, by default "orthogonal".
        bias_initializer: The initializer of the bias, by default "zeros".

    Examples:
        >>> cell = tf.layers.LSTMCell(4)
        >>> state = cell.zero_state(2)
        >>> for x in tf.ones([5, 2, 3]):
        ...     output, state = cell(x, state)
        >>> output.shape.as_list(), len(state)
        ([2, 4], 2)
    """

    def __init__(self, *args: Any, unit_forget_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unit_forget_bias, self.state_size = unit_forget_bias, [self.units, self.units]

    def _first_bias(self, shape: Sequence[int], dtype: DType) -> Tensor:
        parts = tf.split(initial_value(self._bias_initializer, shape, dtype), 4)
        if self.unit_forget_bias:
            parts[1] = tf.ones_like(parts[1])
        return tf.concat(parts, 0)

    def build(self, input_shape: TensorShape) -> None:
        """Makes `kernel`, `recurrent_kernel` and `bias`, each with `4 * units` columns.

        Args:
            input_shape: `[batch, size]`, of which the size must be known.
        """
        self._add_weights(input_shape, [4 * self.units], self._first_bias)

    def call(self, inputs: Tensor, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Takes one step.

        Args:
            inputs: One step's input, of shape `[batch, size]`.
            states: The last output `h` and the memory `c`, each of shape `[batch, units]`.

        Returns:
            The output, and the new `[h, c]`, whose `h` is that output.
        """
        output, memory = states
        z = inputs @ self.kernel + tf.matmul(output, self.recurrent_kernel)
        if self.bias is not None:
            z += self.bias
        output, memory = self._lstm(memory, *tf.split(z, 4, 1))
        return output, [output, memory]


class GRUCell(_TwoKernels):
    """A gated recurrent unit: `output, [h] = cell(inputs, [h])`.

    Its weights hold the update gate, the reset gate and the candidate, in that order. The reset
    gate applies after the recurrent kernel, so each kernel has its own row of `bias`.

    Args:
        *args: The arguments below, in their order. Only `units` is required.
        **kwargs: The same by name, and the arguments of `Layer`: `name`, `trainable`, `dtype` and
            `activity_regularizer`.

    Keyword Args:
        units: The size of the output, and of each part of the state.
        activation: The activation of the candidate state, by default "tanh".
        recurrent_activation: The activation of the gates, by default "sigmoid".
        use_bias: Whether to add a bias, as it does by default.
        kernel_initializer: The initializer of the inputs' kernel, by default "glorot_uniform".
        recurrent_initializer: The initializer of the state's kernel, by default "orthogonal".
        bias_initializer: The initializer of the bias, by default "zeros".

    Examples:
        >>> cell = tf.layers.GRUCell(4)
        >>> output, state = cell(tf.ones([2, 3]), cell.zero_state(2))
        >>> output.shape.as_list(), cell.bias.shape.as_list()
        ([2, 4], [2, 12])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state_size = self.units

    def build(self, input_shape: TensorShape) -> None:
        """Makes `kernel`, `recurrent_kernel` and `bias`, each with `3 * units` columns.

        Args:
            input_shape: `[batch, size]`, of which the size must be known.
        """
        self._add_weights(input_shape, [2, 3 * self.units], self._bias_initializer)

    def call(
        self, inputs: Tensor, states: Tensor | list[Tensor] | tuple[Tensor]
    ) -> tuple[Tensor, Tensor | list[Tensor]]:
        """Takes one step.

        Args:
            inputs: One step's input, of shape `[batch, size]`.
            states: The last output, of shape `[batch, units]`, alone or in a list.

        Returns:
            The output, and the same tensor as the new state, which is in a list if `states` was.
        """
        listed = isinstance(states, list | tuple)
        state = states[0] if isinstance(states, list | tuple) else states
        direct, recurrent = inputs @ self.kernel, tf.matmul(state, self.recurrent_kernel)
        if self.bias is not None:
            direct, recurrent = direct + self.bias[0], recurrent + self.bias[1]
        x, h = tf.split(direct, 3, 1), tf.split(recurrent, 3, 1)
        output = self._gru(state, x[0] + h[0], x[2] + self._gate(x[1] + h[1]) * h[2])
        return output, [output] if listed else output
