"""Convolution and pooling of images."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import Unpack

import tapeflow as tf
from tapeflow._src.dispatch.aliases import DTypeLike
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer, LayerOptions
from tapeflow.layers.basic import Affine
from tapeflow.layers.choices import (
    Activation,
    Constraint,
    Initializer,
    Regularizer,
    activate,
    channel_axis,
    positive,
)

OneOrTwo = int | Sequence[int]  # One number for both axes of an image, or (height, width).


def _pair(what: str, value: OneOrTwo) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, Sized) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{what} must be one integer or two, not {value!r}")
    return tuple(positive(what, n) for n in pair)


def _layout(data_format: str | None) -> str:
    return "NCHW" if channel_axis(data_format) == 1 else "NHWC"


def _padding(padding: str | int, layout: str) -> str | list[tuple[int, int]]:
    """What the ops take for "valid", "same", or a number of zeros on every side."""
    if isinstance(padding, int) and padding >= 0:
        return [(padding, padding) if axis in "HW" else (0, 0) for axis in layout]
    if not isinstance(padding, str) or padding.lower() not in ("valid", "same"):
        raise ValueError(f'padding must be "valid", "same" or a number, not {padding!r}')
    return padding.upper()


class Conv2D(Affine):
    """Correlates images with learned kernels, adds a bias, and applies an activation.

    Args:
        filters: The number of output channels.
        kernel_size: The height and width of a kernel, or one number for both.
        strides: The step between windows, likewise.
        padding: "valid" for none, "same" for as many zeros as give `ceil(size / stride)` windows,
            or a number of zeros for every side.
        data_format: "channels_last", which None also means, or "channels_first".
        dilation_rate: The spacing of a kernel's elements on the image: two numbers, or one for both
            axes.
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
        >>> layer = tf.layers.Conv2D(8, 3, strides=2, padding="same")
        >>> layer(tf.ones([1, 10, 10, 3])).shape.as_list(), layer.kernel.shape.as_list()
        ([1, 5, 5, 8], [3, 3, 3, 8])
    """

    def __init__(
        self,
        filters: int,
        kernel_size: OneOrTwo,
        strides: OneOrTwo = (1, 1),
        padding: str | int = "valid",
        data_format: str | None = "channels_last",
        dilation_rate: OneOrTwo = (1, 1),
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
        self.filters = positive("filters", filters)
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.strides = _pair("strides", strides)
        self.dilation_rate = _pair("dilation_rate", dilation_rate)
        self._layout = _layout(data_format)
        self._padding = _padding(padding, self._layout)

    def build(self, input_shape: TensorShape) -> None:
        """Makes `kernel`, of shape `[*kernel_size, channels, filters]`, and `bias`.

        Args:
            input_shape: The shape of a batch of images, whose number of channels must be known.
        """
        if input_shape.rank != 4:
            raise ShapeError(f"{self.name}: the input must have 4 axes, not shape {input_shape}")
        channels = input_shape[self._layout.index("C")]
        self._add_kernel_and_bias(*self.kernel_size, channels, self.filters)

    def call(self, inputs: Tensor) -> Tensor:
        """Applies the kernels, the bias and the activation.

        Args:
            inputs: A batch of images: `[batch, height, width, channels]`, or with the channels
                second.

        Returns:
            Images of `filters` channels, in the same format.
        """
        assert self.kernel is not None, "the layer has not been built"
        y = tf.nn.conv2d(
            inputs, self.kernel, self.strides, self._padding, self._layout, self.dilation_rate
        )
        if self.use_bias and self.bias is not None:
            y = tf.nn.bias_add(y, self.bias, self._layout)
        return activate(self.activation, y)


class _Pooling2D(Layer):
    def __init__(
        self,
        pool_size: OneOrTwo = (2, 2),
        strides: OneOrTwo | None = None,
        padding: str | int = "valid",
        data_format: str | None = "channels_last",
        name: str | None = None,
        *,
        trainable: bool = True,
        dtype: DTypeLike | None = None,
        activity_regularizer: Regularizer | None = None,
    ) -> None:
        super().__init__(name, trainable, dtype, activity_regularizer)
        self.pool_size = _pair("pool_size", pool_size)
        self.strides = _pair("strides", pool_size if strides is None else strides)
        self._layout = _layout(data_format)
        self._padding = _padding(padding, self._layout)


class MaxPooling2D(_Pooling2D):
    """Takes the maximum of each window of an image, channel by channel. Padding never wins.

    Args:
        pool_size: The height and width of a window, or one number for both.
        strides: The step between windows, likewise. By default it is `pool_size`, so they do not
            overlap.
        padding: "valid" for none, "same" for as much as gives `ceil(size / stride)` windows, or a
            number of positions to add on every side.
        data_format: "channels_last", which None also means, or "channels_first".
        name: A name for the layer and its weights, by default the class's name in snake case.
        trainable: Whether the weights are trained.
        dtype: The dtype of the weights, by default that of the first input.
        activity_regularizer: A function from the outputs to a penalty, for `losses`.

    Examples:
        >>> tf.layers.MaxPooling2D(2)(tf.reshape(tf.range(8.0), [1, 2, 4, 1])).numpy().ravel()
        array([5., 7.], dtype=float32)
    """

    def call(self, inputs: Tensor) -> Tensor:
        """Reduces each window to one value.

        Args:
            inputs: A batch of images: `[batch, height, width, channels]`, or with the channels
                second.

        Returns:
            Images with a pixel for each window, in the same format.
        """
        return tf.nn.max_pool2d(inputs, self.pool_size, self.strides, self._padding, self._layout)


class AveragePooling2D(_Pooling2D):
    """Takes the mean of each window of an image, channel by channel. Padding is not counted.

    Args:
        pool_size: The height and width of a window, or one number for both.
        strides: The step between windows, likewise. By default it is `pool_size`, so they do not
            overlap.
        padding: "valid" for none, "same" for as much as gives `ceil(size / stride)` windows, or a
            number of positions to add on every side.
        data_format: "channels_last", which None also means, or "channels_first".
        name: A name for the layer and its weights, by default the class's name in snake case.
        trainable: Whether the weights are trained.
        dtype: The dtype of the weights, by default that of the first input.
        activity_regularizer: A function from the outputs to a penalty, for `losses`.

    Examples:
        >>> tf.layers.AveragePooling2D(2)(tf.reshape(tf.range(8.0), [1, 2, 4, 1])).numpy().ravel()
        array([2.5, 4.5], dtype=float32)
    """

    def call(self, inputs: Tensor) -> Tensor:
        """Reduces each window to one value.

        Args:
            inputs: A batch of images: `[batch, height, width, channels]`, or with the channels
                second.

        Returns:
            Images with a pixel for each window, in the same format.
        """
        return tf.nn.avg_pool2d(inputs, self.pool_size, self.strides, self._padding, self._layout)


class GlobalAveragePooling2D(Layer):
    """Takes the mean of each channel over the whole image.

    Args:
        data_format: "channels_last", which None also means, or "channels_first".
        keepdims: Whether the height and the width stay, as axes of size 1.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> tf.layers.GlobalAveragePooling2D()(tf.ones([2, 5, 5, 3])).shape.as_list()
        [2, 3]
    """

    def __init__(
        self, data_format: str | None = None, keepdims: bool = False, **kwargs: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**kwargs)
        self._axes = (2, 3) if channel_axis(data_format) == 1 else (1, 2)
        self.keepdims = keepdims

    def call(self, inputs: Tensor) -> Tensor:
        """Averages over the height and the width.

        Args:
            inputs: A batch of images: `[batch, height, width, channels]`, or with the channels
                second.

        Returns:
            A tensor of shape `[batch, channels]`, or of four axes with `keepdims`.
        """
        return tf.reduce_mean(inputs, self._axes, self.keepdims)
