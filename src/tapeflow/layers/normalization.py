"""Layers that give their input zero mean and unit variance, and then scale and shift it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

import tapeflow as tf
from tapeflow._src._native import Hold
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.sizes import compatible, to_axis
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers.base import Layer, LayerOptions, Training, by_phase
from tapeflow.layers.choices import Initializer


def _along(x: Tensor, axes: tuple[int, ...], weight: TensorLike) -> Tensor:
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
    x: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    epsilon: TensorLike,
    axes: tuple[int, ...],
    over: tuple[int, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes by the statistics over the axes `over`, and returns those too."""
    x = to_tensor(x)
    mean = tf.reduce_mean(x, over, keepdims=True)
    centered = x - mean
    variance = tf.reduce_mean(centered * centered, over, keepdims=True)
    factor = tf.math.rsqrt(variance + epsilon) * _along(x, axes, gamma)
    outputs = centered * factor + _along(x, axes, beta)
    if over:
        mean, variance = tf.squeeze(mean, over), tf.squeeze(variance, over)
    return outputs, mean, variance


@op("x", "gamma", "beta", "epsilon", "mean", "variance")
def _normalize_by(
    x: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    epsilon: TensorLike,
    axes: tuple[int, ...],
    mean: TensorLike,
    variance: TensorLike,
) -> Tensor:
    """Normalizes by the given statistics."""
    x = to_tensor(x)
    gamma, beta, mean, variance = (_along(x, axes, w) for w in (gamma, beta, mean, variance))
    return (x - mean) * (tf.math.rsqrt(variance + epsilon) * gamma) + beta


@op("average", "value", "momentum")
def _moved(average: TensorLike, value: TensorLike, momentum: TensorLike) -> Tensor:
    """A moving average, after it has seen `value`."""
    value = to_tensor(value)
    return value + (to_tensor(average) - value) * momentum


class _Normalization(Layer):
    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Initializer = "zeros",
        gamma_initializer: Initializer = "ones",
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.axis, self.epsilon, self.center, self.scale = axis, epsilon, center, scale
        self._initializers = gamma_initializer, beta_initializer
        self.gamma: Variable | float = 1.0
        self.beta: Variable | float = 0.0

    def build(self, input_shape: TensorShape) -> None:
        """Makes `gamma` and `beta`, with an element for each position along `axis`.

        Args:
            input_shape: The shape of the inputs, whose sizes along `axis` must be known.
        """
        shape = [input_shape[axis] for axis in self._axes(input_shape)]
        if self.scale:
            self.add_weight("gamma", shape, self._initializers[0])
        if self.center:
            self.add_weight("beta", shape, self._initializers[1])
        self._shape = shape

    def _axes(self, shape: TensorShape) -> tuple[int, ...]:
        return tuple(sorted({to_axis(i, len(shape)) for i in tf.nest.flatten(self.axis)}))


class LayerNormalization(_Normalization):
    """Gives each example zero mean and unit variance, and then scales and shifts it.

    Args:
        axis: The axis, or a list of axes, that the statistics are taken over.
        epsilon: A small number that is added to the variance.
        center: Whether to add a learned shift, `beta`.
        scale: Whether to multiply by a learned scale, `gamma`.
        beta_initializer: The shift's initializer. `Layer` lists the names.
        gamma_initializer: The scale's initializer.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> tf.layers.LayerNormalization(epsilon=0.0)([[1.0, 3.0], [10.0, 2.0]]).numpy()
        array([[-1.,  1.],
               [ 1., -1.]], dtype=float32)
    """

    def call(self, inputs: Tensor) -> Tensor:
        """Normalizes over `axis`.

        Args:
            inputs: A floating tensor of known rank.

        Returns:
            A tensor like `inputs`.
        """
        axes = self._axes(inputs.shape)
        return _normalize(inputs, self.gamma, self.beta, self.epsilon, axes, axes)[0]


class BatchNormalization(_Normalization):
    """Gives each channel zero mean and unit variance, and then scales and shifts it.

    In training it uses the statistics over the batch and all other axes, and moves `moving_mean`
    and `moving_variance` toward them. Otherwise, and whenever it is frozen, it uses the moving
    ones.

    Args:
        axis: The axis of the channels, or a list of such axes.
        momentum: The fraction of a moving statistic that each training step keeps.
        epsilon: A small number that is added to the variance.
        center: Whether to add a learned shift, `beta`.
        scale: Whether to multiply by a learned scale, `gamma`.
        beta_initializer: The shift's initializer. `Layer` lists the names.
        gamma_initializer: The scale's initializer.
        moving_mean_initializer: The initializer of `moving_mean`.
        moving_variance_initializer: The initializer of `moving_variance`.
        **kwargs: The arguments of `Layer`: `name`, `trainable`, `dtype` and `activity_regularizer`.

    Examples:
        >>> layer = tf.layers.BatchNormalization(momentum=0.5, epsilon=0.0)
        >>> layer([[1.0], [3.0]], training=True).numpy().ravel()
        array([-1.,  1.], dtype=float32)
        >>> layer.moving_mean.numpy()
        array([1.], dtype=float32)
    """

    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Initializer = "zeros",
        gamma_initializer: Initializer = "ones",
        *,
        moving_mean_initializer: Initializer = "zeros",
        moving_variance_initializer: Initializer = "ones",
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(
            axis, epsilon, center, scale, beta_initializer, gamma_initializer, **kwargs
        )
        self.momentum = momentum
        self._first_statistics = moving_mean_initializer, moving_variance_initializer

    def build(self, input_shape: TensorShape) -> None:
        """Makes `gamma`, `beta` and the moving statistics, with an element for each channel.

        Args:
            input_shape: The shape of the inputs, whose sizes along `axis` must be known.
        """
        super().build(input_shape)
        mean, variance = self._first_statistics
        self.moving_mean = self.add_weight("moving_mean", self._shape, mean, False)
        self.moving_variance = self.add_weight("moving_variance", self._shape, variance, False)

    def call(self, inputs: Tensor, training: Training = False) -> Tensor:
        """Normalizes each channel, and in training updates the moving statistics.

        Args:
            inputs: A floating tensor of known rank.
            training: Whether this is a training step. In a trace it may be a tensor.

        Returns:
            A tensor like `inputs`.
        """
        axes, moving = self._axes(inputs.shape), (self.moving_mean, self.moving_variance)
        arguments = inputs, self.gamma, self.beta, self.epsilon, axes

        def train() -> Tensor:
            others = tuple(axis for axis in range(len(inputs.shape)) if axis not in axes)
            outputs, *statistics = _normalize(*arguments, others)
            with Hold(*moving), recording(()):  # No derivative flows into an assignment.
                for average, value in zip(moving, statistics, strict=True):
                    average.assign(_moved(average, value, self.momentum))
            return outputs

        phase = training if self.trainable else False
        return by_phase(phase, train, lambda: _normalize_by(*arguments, *moving))
