"""Version 1's recurrent cells, in which one kernel takes the input and the state side by side."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tapeflow as tf
from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.types import Tensor
from tapeflow.layers.recurrent import Cell

__all__ = ["BasicLSTMCell", "GRUCell", "LSTMStateTuple"]


class LSTMStateTuple(NamedTuple):
    """The state of an LSTM.

    Args:
        c: The memory, of shape `[batch, units]`.
        h: The last output, of the same shape.
    """

    c: Any  # A tensor or, in a cell's `state_size`, a number.
    h: Any

    @property
    def dtype(self) -> DType:
        """The dtype of both parts."""
        return self.c.dtype


def _refuse(reuse: bool | None) -> None:
    if reuse:
        raise ValueError("cells cannot share weights by name; call the same cell again instead")


class BasicLSTMCell(Cell):
    """A long short-term memory cell: `output, state = cell(inputs, state)`.

    Its kernel holds the input, cell, forget and output gates, in that order.

    Args:
        num_units: The size of the output and of the memory.
        forget_bias: A constant that is added to the forget gate.
        state_is_tuple: Whether the state is an LSTMStateTuple, or `c` and `h` side by side.
        activation: A function, or the name of one. By default tanh.
        reuse: Must be false. To share weights, call the same cell again.
        name: The name of the layer.
        dtype: The dtype of the weights.
        **kwargs: Further arguments of a layer, such as `trainable`.

    Examples:
        >>> cell = tf.compat.v1.nn.rnn_cell.BasicLSTMCell(4)
        >>> output, state = cell(tf.ones([2, 3]), cell.zero_state(2, tf.float32))
        >>> output.shape.as_list(), state.c.shape.as_list()
        ([2, 4], [2, 4])
    """

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: str | Callable[[Tensor], Tensor] | None = None,
        reuse: bool | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **kwargs: Any,
    ) -> None:
        _refuse(reuse)
        super().__init__(num_units, activation or "tanh", name=name, dtype=dtype, **kwargs)
        self._forget_bias, self._is_tuple = forget_bias, state_is_tuple
        self.state_size = LSTMStateTuple(num_units, num_units) if state_is_tuple else 2 * num_units

    def build(self, input_shape: TensorShape) -> None:
        """Creates the weights. The first call does this by itself.

        Args:
            input_shape: The shape `[batch, size]` of one step's input.
        """
        size = self._input_size(input_shape)
        self.kernel = self.add_weight("kernel", [size and size + self.units, 4 * self.units])
        self.bias = self.add_weight("bias", [4 * self.units], "zeros")

    def call(
        self, inputs: Tensor, state: LSTMStateTuple | Tensor
    ) -> tuple[Tensor, LSTMStateTuple | Tensor]:
        """Computes one step.

        Args:
            inputs: A tensor of shape `[batch, size]`.
            state: The state after the step before, or `zero_state`.

        Returns:
            The output, of shape `[batch, num_units]`, and the new state.
        """
        c, h = state if self._is_tuple else tf.split(state, 2, 1)
        write, news, keep, read = tf.split(
            tf.concat([inputs, h], 1) @ self.kernel + self.bias, 4, 1
        )
        h, c = self._lstm(c, write, keep + self._forget_bias, news, read)
        return h, LSTMStateTuple(c, h) if self._is_tuple else tf.concat([c, h], 1)


class GRUCell(Cell):
    """A gated recurrent unit whose reset gate applies before the kernel.

    Args:
        num_units: The size of the state, which is also the output.
        activation: A function, or the name of one. By default tanh.
        reuse: Must be false. To share weights, call the same cell again.
        kernel_initializer: For both kernels. By default "glorot_uniform".
        bias_initializer: For both biases. By default ones for the gates, and zeros for the other.
        name: The name of the layer.
        dtype: The dtype of the weights.
        **kwargs: Further arguments of a layer, such as `trainable`.
    """

    def __init__(
        self,
        num_units: int,
        activation: str | Callable[[Tensor], Tensor] | None = None,
        reuse: bool | None = None,
        kernel_initializer: str | Callable[..., TensorLike] | None = None,
        bias_initializer: str | Callable[..., TensorLike] | None = None,
        name: str | None = None,
        dtype: DTypeLike | None = None,
        **kwargs: Any,
    ) -> None:
        _refuse(reuse)
        super().__init__(num_units, activation or "tanh", name=name, dtype=dtype, **kwargs)
        self._initializers = kernel_initializer or "glorot_uniform", bias_initializer
        self.state_size = num_units

    def build(self, input_shape: TensorShape) -> None:
        """Creates the weights. The first call does this by itself.

        Args:
            input_shape: The shape `[batch, size]` of one step's input.
        """
        size, (kernel, bias) = self._input_size(input_shape), self._initializers
        rows, units = size and size + self.units, self.units
        self.gates_kernel = self.add_weight("gates/kernel", [rows, 2 * units], kernel)
        self.gates_bias = self.add_weight("gates/bias", [2 * units], bias or "ones")
        self.candidate_kernel = self.add_weight("candidate/kernel", [rows, units], kernel)
        self.candidate_bias = self.add_weight("candidate/bias", [units], bias or "zeros")

    def call(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Computes one step.

        Args:
            inputs: A tensor of shape `[batch, size]`.
            state: The state after the step before, of shape `[batch, num_units]`.

        Returns:
            The new state twice: as the output, and as the state.
        """
        gates = tf.concat([inputs, state], 1) @ self.gates_kernel + self.gates_bias
        reset, keep = tf.split(gates, 2, 1)
        news = tf.concat([inputs, self._gate(reset) * state], 1) @ self.candidate_kernel
        output = self._gru(state, keep, news + self.candidate_bias)
        return output, output
