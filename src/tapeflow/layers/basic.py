"""Dense layers, embeddings, and layers that have no weights of their own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import tapeflow as tf
from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer, LayerOptions, Training, by_phase
from tapeflow.layers.choices import (
    Activation,
    Constraint,
    Initializer,
    Regularizer,
    activate,
    channel_axis,
    checked_activation,
    positive,
)


class Affine(Layer):
    """A layer that applies a kernel, adds a bias, and applies an activation."""

    def __init__(
        self,
        activation: Activation = None,
        use_bias: bool = True,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        kernel_regularizer: Regularizer | None = None,
        bias_regularizer: Regularizer | None = None,
        activity_regularizer: Regularizer | None = None,
        kernel_constraint: Constraint | None = None,
        bias_constraint: Constraint | None = None,
        trainable: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, trainable, dtype, activity_regularizer)
        self.activation, self.use_bias = checked_activation(activation), use_bias
        self._kernel = kernel_initializer or "glorot_uniform", kernel_regularizer, kernel_constraint
        self._bias = bias_initializer or "zeros", bias_regularizer, bias_constraint
        self.kernel: Variable | None = None
        self.bias: Variable | None = None

    def _add_kernel_and_bias(self, *shape: int | None) -> None:
        initializer, regularizer, constraint = self._kernel
        self.add_weight("kernel", shape, initializer, True, regularizer, constraint)
        if self.use_bias:
            initializer, regularizer, constraint = self._bias
            self.add_weight("bias", shape[-1:], initializer, True, regularizer, constraint)


@op("x", "kernel", "*bias")
def _dense(x: TensorLike, kernel: TensorLike, bias: Sequence[TensorLike]) -> Tensor:
    y = tf.tensordot(to_tensor(x), kernel, 1)
    return y + bias[0] if bias else y


class Dense(Affine):
    """Computes `activation(inputs @ kernel + bias)` along the last axis.

    Args:
        units: The size of the output's last axis.
        activation: A function to apply to the result, its name, such as "relu", or None.
        use_bias: Whether to add a bias.
        kernel_initializer: The kernel's initializer, by default "glorot_uniform". `Layer` lists the
            names.
        bias_initializer: The bias's initializer, by default "zeros".
        kernel_regularizer: A function from the kernel to a penalty, for `losses`.
        bias_regularizer: The same for the bias.
        activity_regularizer: A function from the outputs to a penalty, for `losses`.
        kernel_constraint: A function that optimizers apply to the kernel after each step.
        bias_constraint: The same for the bias.
        trainable: Whether the weights are trained.
        name: A name for the layer and its weights, by default the class's name in snake case.
        dtype: The dtype of the weights, by default that of the first input.

    Examples:
        >>> layer = tf.layers.Dense(2, "relu", kernel_initializer="ones")
        >>> layer([[1.0, 2.0, 3.0], [-1.0, 0.0, 0.0]]).numpy()
        array([[6., 6.],
               [0., 0.]], dtype=float32)
    """

    def __init__(
        self,
        units: int,
        activation: Activation = None,
        use_bias: bool = True,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        kernel_regularizer: Regularizer | None = None,
        bias_regularizer: Regularizer | None = None,
        activity_regularizer: Regularizer | None = None,
        kernel_constraint: Constraint | None = None,
        bias_constraint: Constraint | None = None,
        trainable: bool = True,
        name: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(
            activation,
            use_bias,
            kernel_initializer,
            bias_initializer,
            kernel_regularizer,
            bias_regularizer,
            activity_regularizer,
            kernel_constraint,
            bias_constraint,
            trainable,
            name,
            dtype,
        )
        self.units = positive("units", units)

    def build(self, input_shape: TensorShape) -> None:
        """Makes `kernel`, of shape `[input_shape[-1], units]`, and `bias`, of shape `[units]`.

        Args:
            input_shape: The shape of the inputs, whose last size must be known.
        """
        if input_shape.rank == 0:
            raise ShapeError(f"{self.name}: the input must have at least one axis")
        self._add_kernel_and_bias(input_shape[-1], self.units)

    def call(self, inputs: Tensor) -> Tensor:
        """Applies the kernel, the bias and the activation.

        Args:
            inputs: A tensor of shape `[..., features]`.

        Returns:
            A tensor of shape `[..., units]`.
        """
        assert self.kernel is not None, "the layer has not been built"
        bias = [self.bias] if self.use_bias and self.bias is not None else []
        return activate(self.activation, _dense(inputs, self.kernel, bias))


class Embedding(Layer):
    """Looks up a learned vector for each integer.

    Args:
        input_dim: The number of vectors. Inputs must be at least 0 and below it.
        output_dim: The length of a vector.
        embeddings_initializer: The table's initializer. `Layer` lists the names.
        embeddings_regularizer: A function from the table to a penalty, for `losses`.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> tf.layers.Embedding(10, 4)([[1, 2, 9]]).shape.as_list()
        [1, 3, 4]
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Initializer = "uniform",
        embeddings_regularizer: Regularizer | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.input_dim = positive("input_dim", input_dim)
        self.output_dim = positive("output_dim", output_dim)
        self._initializer, self._regularizer = embeddings_initializer, embeddings_regularizer

    def build(self, input_shape: TensorShape) -> None:
        """Makes the table `embeddings`, of shape `[input_dim, output_dim]`.

        Args:
            input_shape: Ignored.
        """
        shape = self.input_dim, self.output_dim
        self.embeddings = self.add_weight(
            "embeddings", shape, self._initializer, regularizer=self._regularizer
        )

    def call(self, inputs: Tensor) -> Tensor:
        """Looks up the vectors. The table's gradient is an `IndexedSlices`.

        Args:
            inputs: Integers, in a tensor of any shape. Floats are cast to integers.

        Returns:
            A tensor of shape `inputs.shape + [output_dim]`.
        """
        indices = inputs if inputs.dtype.is_integer else tf.cast(inputs, tf.int64)
        return tf.nn.embedding_lookup(self.embeddings, indices)


@op("x")
def _flatten(x: TensorLike, channels: int) -> Tensor:
    x = to_tensor(x)
    if not x.dims:
        raise ShapeError("the input must have a batch axis")
    if channels == 1 and len(x.dims) > 2:
        x = tf.transpose(x, [0, *range(2, len(x.dims)), 1])
    return tf.reshape(x, [x.dims[0], math.prod(x.dims[1:])])


class Flatten(Layer):
    """Joins all axes but the first.

    Args:
        data_format: With "channels_first", axis 1 is first moved to the end, so that both formats
            give the same order.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> tf.layers.Flatten()(tf.zeros([5, 2, 3])).shape.as_list()
        [5, 6]
    """

    def __init__(self, data_format: str | None = None, **kwargs: Unpack[LayerOptions]) -> None:
        super().__init__(**kwargs)
        self._channels = channel_axis(data_format)

    def call(self, inputs: Tensor) -> Tensor:
        """Makes a vector of each example.

        Args:
            inputs: A tensor whose first axis is the batch.

        Returns:
            A matrix with a row for each example.
        """
        return _flatten(inputs, self._channels)


class Dropout(Layer):
    """In training, zeroes random elements and scales up the others, which keeps the mean.

    Args:
        rate: The chance that an element is zeroed: at least 0 and below 1.
        noise_shape: The shape of the mask, which is broadcast to the input. By default each element
            has a draw of its own.
        seed: A seed for the draws, as for `tf.nn.dropout`.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> layer = tf.layers.Dropout(0.5)
        >>> layer(tf.ones([3])).numpy()
        array([1., 1., 1.], dtype=float32)
        >>> np.unique(layer(tf.ones([100]), training=True))
        array([0., 2.], dtype=float32)
    """

    def __init__(
        self,
        rate: float | Tensor | Variable = 0.5,
        noise_shape: Iterable[int | None] | None = None,
        seed: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        if isinstance(rate, int | float) and not 0 <= rate < 1:
            raise ValueError(f"rate must be at least 0 and below 1, not {rate}")
        super().__init__(**kwargs)
        self.rate, self.noise_shape, self.seed = rate, noise_shape, seed

    def call(self, inputs: Tensor, training: Training = False) -> Tensor:
        """Drops elements in training, and otherwise returns the inputs as they are.

        Args:
            inputs: A floating tensor.
            training: Whether this is a training step. In a trace it may be a tensor.

        Returns:
            A tensor like `inputs`.
        """
        return by_phase(
            training,
            lambda: tf.nn.dropout(inputs, self.rate, self.noise_shape, self.seed),
            lambda: inputs,
        )


class Sequential(Layer):
    """Applies layers one after another.

    Args:
        layers: Layers, or any functions of one argument.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> model = tf.layers.Sequential([tf.layers.Dense(8), tf.nn.relu, tf.layers.Dense(1)])
        >>> model(tf.ones([4, 3])).shape.as_list(), len(model.trainable_variables)
        ([4, 1], 4)
    """

    def __init__(
        self, layers: Iterable[Callable[..., Any]] | None = None, **kwargs: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**kwargs)
        self.layers: list[Callable[..., Any]] = []
        for layer in layers or ():
            self.add(layer)

    def add(self, layer: Callable[..., Any]) -> None:
        """Appends a layer, which is frozen if this one is.

        Args:
            layer: A layer, or any function of one argument.
        """
        if not callable(layer):
            raise TypeError(f"a layer must be callable, not {layer!r}")
        self.layers.append(layer)
        if not self.trainable:
            self.trainable = False  # Freezes the new layer too.

    def call(self, inputs: TensorNest, training: Training = False) -> Any:
        """Passes the inputs through each layer in turn.

        Args:
            inputs: What the first layer takes.
            training: Whether this is a training step. It is passed to each `Layer`.

        Returns:
            What the last layer returns.
        """
        for layer in self.layers:
            options = {"training": training} if isinstance(layer, Layer) else {}
            inputs = with_autograph(layer)(inputs, **options)
        return inputs
