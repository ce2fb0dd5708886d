"""Layers that give their input zero mean and unit variance, and then scale and shift it."""

from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import compatible, to_axis
from tapeflow._src.ir.trace import recording
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer, by_phase


def _along(x: Any, axes: tuple[int, ...], weight: Any) -> Any:
    """A weight with one element for each position along `axes`, ready to broadcast against `x`."""
    weight = to_tensor(weight, x.dtype)
    if not weight.dims:
        return weight
    if not all(compatible(x.dims[axis], n) for axis, n in zip(axes, weight.dims, strict=True)):
        raise ShapeError(f"the layer was built for sizes {list(weight.dims)} along axes {axes}")
    sizes = dict(zip(axes, weight.dims, strict=True))
    return tf.reshape(weight, [sizes.get(axis, 1) for axis in range(len(x.dims))])


@op("x", "gamma", "beta", "epsilon")
def _normalize(
    x: Any, gamma: Any, beta: Any, epsilon: Any, axes: tuple[int, ...], over: tuple[int, ...]
) -> tuple[Any, ...]:
    """Normalizes by the statistics over the axes `over`, and returns those too."""
    x = to_tensor(x)
    mean = tf.reduce_mean(x, over, keepdims=True)
    centered = x - mean
    variance = tf.reduce_mean(centered * centered, over, keepdims=True)
    factor = tf.math.rsqrt(variance + epsilon) * _along(x, axes, gamma)
    return centered * factor + _along(x, axes, beta), *(
        tf.squeeze(statistic, over) if over else statistic for statistic in (mean, variance)
    )


@op("x", "gamma", "beta", "epsilon", "mean", "variance")
def _normalize_by(
    x: Any, gamma: Any, beta: Any, epsilon: Any, axes: tuple[int, ...], mean: Any, variance: Any
) -> Any:
    x = to_tensor(x)
    gamma, beta, mean, variance = (_along(x, axes, w) for w in (gamma, beta, mean, variance))
    return (x - mean) * (tf.math.rsqrt(variance + epsilon) * gamma) + beta


@op("average", "value", "momentum")
def _moved(average: Any, value: Any, momentum: Any) -> Any:
    value = to_tensor(value)
    return value + (average - value) * momentum


class _Normalization(Layer):
    def __init__(
        self,
        axis: Any = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis, self.epsilon, self.center, self.scale = axis, epsilon, center, scale
        self._initializers = gamma_initializer, beta_initializer
        self.gamma: Any = 1.0
        self.beta: Any = 0.0

    def build(self, input_shape: Any) -> None:
        shape = [input_shape[axis] for axis in self._axes(input_shape)]
        if self.scale:
            self.add_weight("gamma", shape, self._initializers[0])
        if self.center:
            self.add_weight("beta", shape, self._initializers[1])
        self._shape = shape

    def _axes(self, shape: Any) -> tuple[int, ...]:
        return tuple(sorted({to_axis(i, len(shape)) for i in tf.nest.flatten(self.axis)}))


class LayerNormalization(_Normalization):
    """Normalizes each example over `axis`, which may be a list."""

    def call(self, inputs: Any) -> Any:
        axes = self._axes(inputs.shape)
        return _normalize(inputs, self.gamma, self.beta, self.epsilon, axes, axes)[0]


class BatchNormalization(_Normalization):
    """Normalizes each channel, along `axis`, over the batch and all other axes.

    In training it uses the batch's statistics, and moves `moving_mean` and `moving_variance` toward
    them by `1 - momentum`. Otherwise, and whenever it is frozen, it uses the moving ones.
    """

    def __init__(
        self,
        axis: Any = -1,
        momentum: float = 0.99,
        *args: Any,
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        **kwargs: Any,
    ) -> None:
        super().__init__(axis, *args, **kwargs)
        self.momentum = momentum
        self._first_statistics = moving_mean_initializer, moving_variance_initializer

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        mean, variance = self._first_statistics
        self.moving_mean = self.add_weight("moving_mean", self._shape, mean, False)
        self.moving_variance = self.add_weight("moving_variance", self._shape, variance, False)

    def call(self, inputs: Any, training: Any = False) -> Any:
        axes, moving = self._axes(inputs.shape), (self.moving_mean, self.moving_variance)
        arguments = inputs, self.gamma, self.beta, self.epsilon, axes

        def train() -> Any:
            others = tuple(axis for axis in range(len(inputs.shape)) if axis not in axes)
            outputs, *statistics = _normalize(*arguments, others)
            with recording(()):  # No derivative flows into an assignment.
                for average, value in zip(moving, statistics, strict=True):
                    average.assign(_moved(average, value, self.momentum))
            return outputs

        phase = training if self.trainable else False
        return by_phase(phase, train, lambda: _normalize_by(*arguments, *moving))
