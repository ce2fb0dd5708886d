"""Version 1's recurrent cells, in which one kernel takes the input and the state side by side."""

from typing import Any, NamedTuple

import tapeflow as tf
from tapeflow.layers.recurrent import Cell

__all__ = ["BasicLSTMCell", "GRUCell", "LSTMStateTuple"]


class LSTMStateTuple(NamedTuple):
    """The state of an LSTM: its memory `c` and its output `h`."""

    c: Any
    h: Any

    @property
    def dtype(self) -> Any:
        """The dtype of both parts."""
        return self.c.dtype


def _refuse(reuse: Any) -> None:
    if reuse:
        raise ValueError("cells cannot share weights by name; call the same cell again instead")


class BasicLSTMCell(Cell):
    """A long short-term memory cell: `output, state = cell(inputs, state)`.

    Its kernel holds the input, cell, forget and output gates, in that order, and `forget_bias` is
    added to the third. Without `state_is_tuple`, the state is `c` and `h` side by side.
    """

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        _refuse(reuse)
        super().__init__(num_units, activation or "tanh", name=name, dtype=dtype, **kwargs)
        self._forget_bias, self._is_tuple = forget_bias, state_is_tuple
        self.state_size = LSTMStateTuple(num_units, num_units) if state_is_tuple else 2 * num_units

    def build(self, input_shape: Any) -> None:
        size = self._input_size(input_shape)
        self.kernel = self.add_weight("kernel", [size and size + self.units, 4 * self.units])
        self.bias = self.add_weight("bias", [4 * self.units], "zeros")

    def call(self, inputs: Any, state: Any) -> Any:
        c, h = state if self._is_tuple else tf.split(state, 2, 1)
        write, news, keep, read = tf.split(
            tf.concat([inputs, h], 1) @ self.kernel + self.bias, 4, 1
        )
        h, c = self._lstm(c, write, keep + self._forget_bias, news, read)
        return h, LSTMStateTuple(c, h) if self._is_tuple else tf.concat([c, h], 1)


class GRUCell(Cell):
    """A gated recurrent unit whose reset gate applies before the kernel. It outputs its state."""

    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        _refuse(reuse)
        super().__init__(num_units, activation or "tanh", name=name, dtype=dtype, **kwargs)
        self._initializers = kernel_initializer or "glorot_uniform", bias_initializer
        self.state_size = num_units

    def build(self, input_shape: Any) -> None:
        size, (kernel, bias) = self._input_size(input_shape), self._initializers
        rows, units = size and size + self.units, self.units
        self.gates_kernel = self.add_weight("gates/kernel", [rows, 2 * units], kernel)
        self.gates_bias = self.add_weight("gates/bias", [2 * units], bias or "ones")
        self.candidate_kernel = self.add_weight("candidate/kernel", [rows, units], kernel)
        self.candidate_bias = self.add_weight("candidate/bias", [units], bias or "zeros")

    def call(self, inputs: Any, state: Any) -> Any:
        gates = tf.concat([inputs, state], 1) @ self.gates_kernel + self.gates_bias
        reset, keep = tf.split(gates, 2, 1)
        news = tf.concat([inputs, self._gate(reset) * state], 1) @ self.candidate_kernel
        output = self._gru(state, keep, news + self.candidate_bias)
        return output, output
