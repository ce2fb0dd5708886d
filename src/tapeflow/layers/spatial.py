"""Convolution and pooling of images."""

from typing import Any

import tapeflow as tf
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer
from tapeflow.layers.basic import Affine
from tapeflow.layers.choices import activate, channel_axis, positive


def _pair(what: str, value: Any) -> tuple[int, ...]:
    pair = tuple(value) if hasattr(value, "__len__") else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{what} must be one integer or two, not {value!r}")
    return tuple(positive(what, n) for n in pair)


def _layout(data_format: str | None) -> str:
    return "NCHW" if channel_axis(data_format) == 1 else "NHWC"


def _padding(padding: Any, layout: str) -> Any:
    """What the ops take for "valid", "same", or a number of zeros on every side."""
    if isinstance(padding, int) and padding >= 0:
        return [(padding, padding) if axis in "HW" else (0, 0) for axis in layout]
    if not isinstance(padding, str) or padding.lower() not in ("valid", "same"):
        raise ValueError(f'padding must be "valid", "same" or a number, not {padding!r}')
    return padding.upper()


class Conv2D(Affine):
    """Correlates images with `filters` kernels. After `dilation_rate`, it takes what `Dense` does.

    `padding` is "valid", "same", or a number of zeros for every side.
    """

    def __init__(
        self,
        filters: int,
        kernel_size: Any,
        strides: Any = (1, 1),
        padding: Any = "valid",
        data_format: str | None = "channels_last",
        dilation_rate: Any = (1, 1),
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.filters = positive("filters", filters)
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.strides = _pair("strides", strides)
        self.dilation_rate = _pair("dilation_rate", dilation_rate)
        self._layout = _layout(data_format)
        self._padding = _padding(padding, self._layout)

    def build(self, input_shape: Any) -> None:
        if input_shape.rank != 4:
            raise ShapeError(f"{self.name}: the input must have 4 axes, not shape {input_shape}")
        channels = input_shape[self._layout.index("C")]
        self._add_kernel_and_bias(*self.kernel_size, channels, self.filters)

    def call(self, inputs: Any) -> Any:
        y = tf.nn.conv2d(
            inputs, self.kernel, self.strides, self._padding, self._layout, self.dilation_rate
        )
        if self.use_bias:
            y = tf.nn.bias_add(y, self.bias, self._layout)
        return activate(self.activation, y)


class _Pooling2D(Layer):
    def __init__(
        self,
        pool_size: Any = (2, 2),
        strides: Any = None,
        padding: Any = "valid",
        data_format: str | None = "channels_last",
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self.pool_size = _pair("pool_size", pool_size)
        self.strides = _pair("strides", pool_size if strides is None else strides)
        self._layout = _layout(data_format)
        self._padding = _padding(padding, self._layout)


class MaxPooling2D(_Pooling2D):
    """Takes the maximum of each window. Without `strides`, windows do not overlap."""

    def call(self, inputs: Any) -> Any:
        return tf.nn.max_pool2d(inputs, self.pool_size, self.strides, self._padding, self._layout)


class AveragePooling2D(_Pooling2D):
    """Takes the mean of each window, padding aside. Without `strides`, windows do not overlap."""

    def call(self, inputs: Any) -> Any:
        return tf.nn.avg_pool2d(inputs, self.pool_size, self.strides, self._padding, self._layout)


class GlobalAveragePooling2D(Layer):
    """Takes the mean of each channel over the whole image."""

    def __init__(
        self, data_format: str | None = None, keepdims: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._axes, self.keepdims = (2, 3) if channel_axis(data_format) == 1 else (1, 2), keepdims

    def call(self, inputs: Any) -> Any:
        return tf.reduce_mean(inputs, self._axes, self.keepdims)
