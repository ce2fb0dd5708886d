"""Dense layers, embeddings, and layers that have no weights of their own."""

import math
from collections.abc import Iterable
from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer, by_phase
from tapeflow.layers.choices import activate, channel_axis, checked_activation, positive


class Affine(Layer):
    """A layer that applies a kernel, adds a bias, and applies an activation."""

    def __init__(
        self,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        trainable: bool = True,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, trainable, dtype, activity_regularizer)
        self.activation, self.use_bias = checked_activation(activation), use_bias
        self._kernel = kernel_initializer or "glorot_uniform", kernel_regularizer, kernel_constraint
        self._bias = bias_initializer or "zeros", bias_regularizer, bias_constraint
        self.kernel: Any = None
        self.bias: Any = None

    def _add_kernel_and_bias(self, *shape: Any) -> None:
        self.add_weight("kernel", shape, self._kernel[0], True, *self._kernel[1:])
        if self.use_bias:
            self.add_weight("bias", shape[-1:], self._bias[0], True, *self._bias[1:])


@op("x", "kernel", "*bias")
def _dense(x: Any, kernel: Any, bias: Any) -> Any:
    y = tf.tensordot(to_tensor(x), kernel, 1)
    return y + bias[0] if bias else y


class Dense(Affine):
    """Computes `activation(inputs @ kernel + bias)` along the last axis.

    After `units` come `activation`, `use_bias`, then an initializer and a regularizer for the
    kernel and the bias, `activity_regularizer`, their constraints, `trainable`, `name` and `dtype`.
    """

    def __init__(self, units: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.units = positive("units", units)

    def build(self, input_shape: Any) -> None:
        if input_shape.rank == 0:
            raise ShapeError(f"{self.name}: the input must have at least one axis")
        self._add_kernel_and_bias(input_shape[-1], self.units)

    def call(self, inputs: Any) -> Any:
        return activate(self.activation, _dense(inputs, self.kernel, [self.bias] * self.use_bias))


class Embedding(Layer):
    """Looks up a row of `output_dim` numbers for each integer below `input_dim`."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.input_dim = positive("input_dim", input_dim)
        self.output_dim = positive("output_dim", output_dim)
        self._initializer, self._regularizer = embeddings_initializer, embeddings_regularizer

    def build(self, input_shape: Any) -> None:
        shape = self.input_dim, self.output_dim
        self.embeddings = self.add_weight(
            "embeddings", shape, self._initializer, regularizer=self._regularizer
        )

    def call(self, inputs: Any) -> Any:
        indices = inputs if inputs.dtype.is_integer else tf.cast(inputs, tf.int64)
        return tf.nn.embedding_lookup(self.embeddings, indices)


@op("x")
def _flatten(x: Any, channels: int) -> Any:
    x = to_tensor(x)
    if not x.dims:
        raise ShapeError("the input must have a batch axis")
    if channels == 1 and len(x.dims) > 2:
        x = tf.transpose(x, [0, *range(2, len(x.dims)), 1])
    return tf.reshape(x, [x.dims[0], math.prod(x.dims[1:])])


class Flatten(Layer):
    """Joins all axes but the first. Channels end up last, whichever `data_format` they are in."""

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._channels = channel_axis(data_format)

    def call(self, inputs: Any) -> Any:
        return _flatten(inputs, self._channels)


class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales up the others."""

    def __init__(
        self, rate: Any = 0.5, noise_shape: Any = None, seed: int | None = None, **kwargs: Any
    ) -> None:
        if isinstance(rate, int | float) and not 0 <= rate < 1:
            raise ValueError(f"rate must be at least 0 and below 1, not {rate}")
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = rate, noise_shape, seed

    def call(self, inputs: Any, training: Any = False) -> Any:
        return by_phase(
            training,
            lambda: tf.nn.dropout(inputs, self.rate, self.noise_shape, self.seed),
            lambda: inputs,
        )


class Sequential(Layer):
    """Applies layers, or any functions of one tensor, one after another."""

    def __init__(self, layers: Iterable[Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers: list[Any] = []
        for layer in layers or ():
            self.add(layer)

    def add(self, layer: Any) -> None:
        """Appends a layer."""
        if not callable(layer):
            raise TypeError(f"a layer must be callable, not {layer!r}")
        self.layers.append(layer)
        if not self.trainable:
            self.trainable = False

    def call(self, inputs: Any, training: Any = False) -> Any:
        for layer in self.layers:
            options = {"training": training} if isinstance(layer, Layer) else {}
            inputs = with_autograph(layer)(inputs, **options)
        return inputs
