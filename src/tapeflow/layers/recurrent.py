"""Recurrent cells: layers from (inputs, states) to (outputs, new states)."""

from typing import Any

import tapeflow as tf
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer
from tapeflow.layers.choices import activate, checked_activation, initial_value, positive


class Cell(Layer):
    """One step of a recurrent network. Subclasses lay out the weights of these equations."""

    state_size: Any

    def __init__(
        self, units: int, activation: Any, recurrent_activation: Any = "sigmoid", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units = self.output_size = positive("units", units)
        self.activation = checked_activation(activation)
        self.recurrent_activation = checked_activation(recurrent_activation)

    def zero_state(self, batch_size: Any, dtype: Any = None) -> Any:
        """Returns a separate tensor of zeros for each part of the state."""
        return tf.nest.map_structure(
            lambda size: tf.zeros([batch_size, size], dtype or self.dtype), self.state_size
        )

    def _input_size(self, input_shape: Any) -> Any:
        if input_shape.rank != 2:
            raise ShapeError(f"{self.name}: the input must be [batch, size], not {input_shape}")
        return input_shape[1]

    def _gate(self, x: Any) -> Any:
        return activate(self.recurrent_activation, x)

    def _lstm(self, memory: Any, write: Any, keep: Any, news: Any, read: Any) -> tuple[Any, Any]:
        """The output and the memory, from what goes into each gate."""
        memory = self._gate(keep) * memory + self._gate(write) * activate(self.activation, news)
        return self._gate(read) * activate(self.activation, memory), memory

    def _gru(self, state: Any, keep: Any, news: Any) -> Any:
        keep = self._gate(keep)
        return keep * state + (1 - keep) * activate(self.activation, news)


class _TwoKernels(Cell):
    """A cell with one kernel for its inputs and another for its state."""

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, recurrent_activation, **kwargs)
        self.use_bias, self._bias_initializer = use_bias, bias_initializer
        self._initializers = kernel_initializer, recurrent_initializer

    def _add_weights(self, input_shape: Any, bias_shape: list[int], bias_initializer: Any) -> None:
        width, (direct, recurrent) = bias_shape[-1], self._initializers
        self.kernel = self.add_weight("kernel", [self._input_size(input_shape), width], direct)
        self.recurrent_kernel = self.add_weight("recurrent_kernel", [self.units, width], recurrent)
        self.bias = self.add_weight("bias", bias_shape, bias_initializer) if self.use_bias else None


class LSTMCell(_TwoKernels):
    """A long short-term memory cell: `output, [h, c] = cell(inputs, [h, c])`.

    Its weights hold the input, forget, cell and output gates, in that order.
    """

    def __init__(self, *args: Any, unit_forget_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unit_forget_bias, self.state_size = unit_forget_bias, [self.units, self.units]

    def _first_bias(self, shape: Any, dtype: Any) -> Any:
        parts = tf.split(initial_value(self._bias_initializer, shape, dtype), 4)
        if self.unit_forget_bias:
            parts[1] = tf.ones_like(parts[1])
        return tf.concat(parts, 0)

    def build(self, input_shape: Any) -> None:
        self._add_weights(input_shape, [4 * self.units], self._first_bias)

    def call(self, inputs: Any, states: Any) -> Any:
        output, memory = states
        z = inputs @ self.kernel + tf.matmul(output, self.recurrent_kernel)
        output, memory = self._lstm(memory, *tf.split(z + self.bias if self.use_bias else z, 4, 1))
        return output, [output, memory]


class GRUCell(_TwoKernels):
    """A gated recurrent unit: `output, [h] = cell(inputs, [h])`. The list is optional.

    Its weights hold the update gate, the reset gate and the candidate, in order. The reset gate
    applies after the recurrent kernel, so each kernel has a row of `bias`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state_size = self.units

    def build(self, input_shape: Any) -> None:
        self._add_weights(input_shape, [2, 3 * self.units], self._bias_initializer)

    def call(self, inputs: Any, states: Any) -> Any:
        listed = isinstance(states, list | tuple)
        state = states[0] if listed else states
        direct, recurrent = inputs @ self.kernel, tf.matmul(state, self.recurrent_kernel)
        if self.bias is not None:
            direct, recurrent = direct + self.bias[0], recurrent + self.bias[1]
        x, h = tf.split(direct, 3, 1), tf.split(recurrent, 3, 1)
        output = self._gru(state, x[0] + h[0], x[2] + self._gate(x[1] + h[1]) * h[2])
        return output, [output] if listed else output
