"""Activation functions, and the other small layers that act on each element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors, unwrapped
from tapeflow._src.dispatch.op import noted, op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import (
    Dims,
    broadcast_dims,
    is_unknown,
    merge,
    to_axis,
    to_dims,
)
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_scalar
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.ops.math.factories import of_kind, widen
from tapeflow._src.ops.nn.channels import channels_first
from tapeflow._src.ops.random import samplers
from tapeflow._src.ops.random.stateless import seed_key
from tapeflow._src.ops.random.streams import next_key
from tapeflow._src.primitives import arithmetic, layout
from tapeflow._src.primitives.arithmetic import div, less, less_equal, maximum, mul, neg, sub
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import FLOATS, add, cast, select, stop_gradient
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.special import erfc
from tapeflow._src.primitives.transcendental import exp, expm1, log, sigmoid
from tapeflow._src.util.errors import ShapeError

# The constants that make SELU keep a mean of 0 and a variance of 1 (Klambauer and others, 2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_NoiseShape = Iterable[IntLike | None]


def to_floats(value: TensorLike) -> Tensor:
    """Converts an operand that must hold real floats."""
    return of_kind(to_tensor(value), FLOATS)


@op("features")
def relu(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns max(features, 0). The slope at 0 is 0.

    Args:
        features: A float or integer tensor.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `features`.

    Examples:
        >>> tf.nn.relu([-1.0, 2.0]).numpy().tolist()
        [0.0, 2.0]
    """
    return arithmetic.relu(to_tensor(features))


@op("features")
def relu6(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns min(max(features, 0), 6). The slope at 0 and at 6 is 0.

    Args:
        features: A float or integer tensor.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `features`.
    """
    x = to_tensor(features)
    return select(less_equal(6, x), 6, arithmetic.relu(x))


@op("features")
def crelu(features: TensorLike, axis: IntLike = -1, name: str | None = None) -> Tensor:
    """Joins relu(features) and relu(-features) along `axis`.

    Args:
        features: A float or signed integer tensor with at least one axis.
        axis: The axis to join them along.
        name: A name for the operation.

    Returns:
        A tensor like `features`, but twice as long along `axis`.

    Examples:
        >>> tf.nn.crelu([-1, 2]).numpy().tolist()
        [0, 2, 1, 0]
    """
    x = to_tensor(features)
    return arithmetic.relu(layout.concat([x, neg(x)], to_axis(axis, len(x.dims))))


@op("features", "alpha")
def leaky_relu(features: TensorLike, alpha: TensorLike = 0.2, name: str | None = None) -> Tensor:
    """Returns `features` where they are positive, and `alpha` times them elsewhere.

    Args:
        features: A float tensor, or an integer one, which is cast to float32.
        alpha: The slope at and below 0. A tensor broadcasts with `features`, and has a gradient.
        name: A name for the operation.

    Returns:
        A float tensor in the shape of `features`.

    Examples:
        >>> tf.nn.leaky_relu([-2.0, 3.0], alpha=0.25).numpy().tolist()
        [-0.5, 3.0]
    """
    x = to_tensor(features)
    x = cast(x, dtypes.float32) if x.dtype.is_integer else x
    slope = cast(to_tensor(alpha, hint=x.dtype), x.dtype)
    # `relu` gives a second derivative of zeros, where `x` itself would give None.
    return select(less(0, x), arithmetic.relu(x), mul(x, slope))


@op("features")
def elu(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns `features` where they are positive, and exp(features) - 1 elsewhere.

    Args:
        features: A float tensor.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `features`.
    """
    x = to_floats(features)
    return select(less(x, 0), expm1(x), x)


@op("features")
def selu(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns the self-normalizing ELU: about 1.05 x above 0, and 1.76 (exp(x) - 1) below.

    Args:
        features: A float tensor.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `features`.
    """
    x = to_floats(features)
    return select(less(x, 0), mul(expm1(x), _SELU_ALPHA * _SELU_SCALE), mul(x, _SELU_SCALE))


@op("features", "beta")
def silu(features: TensorLike, beta: TensorLike = 1.0) -> Tensor:
    """Returns features * sigmoid(beta * features), which is also called swish.

    Args:
        features: A float tensor.
        beta: How sharp the gate is. A tensor broadcasts with `features`, and has a gradient.

    Returns:
        A tensor with the shape and dtype of `features`.
    """
    x = to_tensor(features)
    plain = type(beta) is float and beta == 1
    return mul(x, sigmoid(x if plain else mul(x, cast(to_tensor(beta, hint=x.dtype), x.dtype))))


@op("features")
def gelu(features: TensorLike, approximate: bool = False, name: str | None = None) -> Tensor:
    """Returns `features` times their standard normal CDF, or its usual tanh approximation.

    Args:
        features: A float tensor.
        approximate: Whether to use (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2 for the
            CDF.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `features`.

    Raises:
        ValueError: If `features` are not floats.
    """
    if not (narrow := to_tensor(features)).dtype.is_floating:
        raise ValueError(f"gelu: features must be floats, not {narrow.dtype.name}")
    x = widen(narrow)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits in the lower tail.
        scale = 2 * math.sqrt(2 / math.pi)
        cdf = sigmoid(mul(x, add(mul(mul(x, x), 0.044715 * scale), scale)))
    else:
        cdf = mul(erfc(mul(x, -math.sqrt(0.5))), 0.5)
    return cast(mul(x, cdf), narrow.dtype)


def shifted_logits(x: Tensor, axis: int) -> Tensor:
    """Logits less their maximum, in at least float32, so that exp cannot overflow."""
    peak = widen(reduce_max(stop_gradient(x), [axis], keepdims=True))
    # Logits that are all -inf stay so, where -inf less -inf would be NaN.
    return sub(widen(x), maximum(peak, peak.dtype.min))


def total_weight(weights: Tensor, axis: int, keepdims: bool = True) -> Tensor:
    """The sum of the exponentials of shifted logits, which is safe to divide by.

    It is at least 1, or else it is 0 because all the logits are -inf. It is the second operand of
    `maximum`, which gets the gradient if it is NaN: loss scaling has to see an overflow.
    """
    return maximum(0.5, reduce_sum(weights, [axis], keepdims))


def log_probabilities(x: Tensor, axis: int) -> Tensor:
    """The logarithm of the softmax, in at least float32."""
    shifted = shifted_logits(x, axis)
    return sub(shifted, log(total_weight(exp(shifted), axis)))


@noted
@op("logits")
def softmax(logits: TensorLike, axis: IntLike | None = None, name: str | None = None) -> Tensor:
    """Returns exp(logits) scaled to sum to 1 along `axis`, which is the last by default.

    Large logits do not overflow. A logit of -inf gets probability 0. If all along the axis are
    -inf, as in a row that attention masks entirely, all get 0 and their derivatives are 0, where
    TensorFlow gives NaN.

    Args:
        logits: A float tensor with at least one axis.
        axis: The axis of the classes, by default the last.
        name: A name for the operation.

    Returns:
        Probabilities, with the shape and dtype of `logits`.

    Examples:
        >>> tf.nn.softmax([1000.0, 1000.0, float("-inf")]).numpy().tolist()
        [0.5, 0.5, 0.0]
    """
    x = to_floats(logits)
    axis = to_axis(-1 if axis is None else axis, len(x.dims))
    weights = exp(shifted_logits(x, axis))
    return cast(div(weights, total_weight(weights, axis)), x.dtype)


@op("logits")
def log_softmax(logits: TensorLike, axis: IntLike | None = None, name: str | None = None) -> Tensor:
    """Returns the logarithm of the softmax along `axis`, which is the last by default.

    It stays finite and accurate where the probabilities themselves would round to 0. A logit of
    -inf gives -inf, even if all along the axis are.

    Args:
        logits: A float tensor with at least one axis.
        axis: The axis of the classes, by default the last.
        name: A name for the operation.

    Returns:
        Log-probabilities, with the shape and dtype of `logits`.

    Examples:
        >>> tf.nn.log_softmax([0.0, -1000.0]).numpy().tolist()
        [0.0, -1000.0]
    """
    x = to_floats(logits)
    return cast(log_probabilities(x, to_axis(-1 if axis is None else axis, len(x.dims))), x.dtype)


@op("value", "bias")
def bias_add(
    value: TensorLike, bias: TensorLike, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Adds a vector along the axis of the channels.

    Args:
        value: A tensor with at least one axis.
        bias: A vector of the same dtype, with an element for each channel.
        data_format: None or a format like "NHWC" for channels in the last axis, or one like "NCHW"
            for channels in axis 1.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `value`.

    Examples:
        >>> tf.nn.bias_add([[[0, 0], [0, 0]]], [1, 2], "NCW").numpy().tolist()
        [[[1, 1], [2, 2]]]
    """
    x, vector = to_tensors(value, bias)
    if len(vector.dims) != 1:
        raise ShapeError("the bias must be a vector")
    axis = to_axis(1 if channels_first(data_format) else -1, len(x.dims))
    merge(x.dims[axis], vector.dims[0], "the number of channels and the length of the bias")
    return add(x, layout.insert_axes(vector, range(1, len(x.dims) - axis)))


def dropout(
    x: TensorLike,
    rate: float | Tensor | VariableBase,
    noise_shape: _NoiseShape | None = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the others by 1 / (1 - rate).

    The scaling keeps the expected value of each element.

    Args:
        x: A float tensor.
        rate: The probability of dropping an element, a scalar in [0, 1).
        noise_shape: The shape of the random choices, which broadcasts to that of `x`: along an axis
            where it has size 1, elements are kept or dropped together. A size of None is that of
            `x`.
        seed: Selects a repeatable sequence of choices, as in `tf.random.uniform`.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        ValueError: If `x` does not hold floats, or `rate` is a number outside [0, 1).
        InvalidArgumentError: If `rate` is a tensor outside [0, 1]. One of 1 drops every element.

    Examples:
        >>> rows = tf.nn.dropout(tf.ones([4, 2]), 0.5, noise_shape=[4, 1]).numpy().tolist()
        >>> all(row in ([0.0, 0.0], [2.0, 2.0]) for row in rows)
        True
    """
    chance, checks_rate = _to_rate(rate)
    return _dropout(x, chance, next_key(seed), noise_shape, checks_rate)


def stateless_dropout(
    x: TensorLike,
    rate: float | Tensor | VariableBase,
    seed: TensorLike,
    rng_alg: str | int | None = None,
    noise_shape: _NoiseShape | None = None,
    name: str | None = None,
) -> Tensor:
    """Like `tf.nn.dropout`, but drops the same elements for the same seed.

    Args:
        x: A float tensor.
        rate: The probability of dropping an element, a scalar in [0, 1).
        seed: A pair of integers, which decides the choices. They differ from TensorFlow's.
        rng_alg: None, or an `alg` of `tf.random.stateless_uniform`. All give the same choices.
        noise_shape: The shape of the random choices, as for `tf.nn.dropout`.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `x`.

    Examples:
        >>> x = tf.ones([8])
        >>> first, again = (tf.nn.experimental.stateless_dropout(x, 0.5, [1, 2]) for _ in range(2))
        >>> bool(tf.reduce_all(first == again))
        True
    """
    chance, checks_rate = _to_rate(rate)
    key = seed_key(seed, "auto_select" if rng_alg is None else rng_alg)
    return _dropout(x, chance, key, noise_shape, checks_rate)


def general_dropout(
    x: TensorLike,
    rate: float | Tensor | VariableBase,
    uniform_sampler: Callable[..., TensorLike],
    noise_shape: _NoiseShape | None = None,
    name: str | None = None,
) -> Tensor:
    """Like `tf.nn.dropout`, but takes its random numbers from a function.

    Args:
        x: A float tensor.
        rate: The probability of dropping an element, a scalar in [0, 1).
        uniform_sampler: Called with the keywords `shape` and `dtype`, it returns draws from [0, 1),
            as `tf.random.Generator.uniform` does. An element is dropped where its draw is below
            `rate`. It is not called if `rate` is the number 0.
        noise_shape: The shape of the random choices, as for `tf.nn.dropout`.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    chance, checks_rate = _to_rate(rate)
    x = _droppable(x)
    if not checks_rate and rate == 0:
        return x
    draws = uniform_sampler(shape=_noise_shape(x, noise_shape), dtype=x.dtype)
    return with_shape(_dropped(x, chance, draws, checks_rate), x.dims)


def _to_rate(rate: TensorLike) -> tuple[TensorLike, bool]:
    """The rate of dropout, and whether it is a tensor, whose range is checked when it runs."""
    rate = unwrapped(rate)
    if isinstance(rate, Tensor | VariableBase):
        return rate, True
    if not 0 <= (number := np.asarray(rate)) < 1:
        raise ValueError(f"dropout: rate must be in [0, 1), but is {number}")
    return rate, False


def _droppable(value: TensorLike) -> Tensor:
    if not (x := to_tensor(value)).dtype.is_floating:
        raise ValueError(f"dropout: x must hold floats, not {x.dtype.name}")
    return x


@op("x", "rate", "key")
def _dropout(
    x: TensorLike, rate: TensorLike, key: Tensor, noise_shape: _NoiseShape | None, checks_rate: bool
) -> Tensor:
    x = _droppable(x)
    dims = x.dims if noise_shape is None else _noise_dims(noise_shape, x.dims)
    draws = samplers.uniform(key, dims, None, None, widen(x).dtype, None)
    return _dropped(x, rate, draws, checks_rate)


@op("x", "rate", "draws")
def _dropped(x: Tensor, rate: TensorLike, draws: TensorLike, checks_rate: bool) -> Tensor:
    wide = widen(x)
    chance = to_scalar(cast(to_tensor(rate, hint=wide.dtype), wide.dtype), "rate")
    if checks_rate:
        in_range = arithmetic.bitwise_and(less_equal(0, chance), less_equal(chance, 1))
        check(in_range, "dropout: rate must be in [0, 1], but is ", chance)
    kept = less_equal(chance, cast(to_tensor(draws), wide.dtype))
    return select(kept, cast(mul(wide, div(1, sub(1, chance))), x.dtype), 0)


@op("x")
def _noise_shape(x: Tensor, noise_shape: _NoiseShape | None) -> Tensor:
    dims = x.dims if noise_shape is None else _noise_dims(noise_shape, x.dims)
    return shape(layout.full(dims, False, dtypes.bool))


def _noise_dims(noise_shape: _NoiseShape, dims: Dims) -> Dims:
    """`noise_shape`, in which None stands for the size of the input."""
    given = list(noise_shape)
    if len(given) == len(dims):
        given = [size if n is None else n for n, size in zip(given, dims, strict=True)]
    noise = to_dims(given)
    if not is_unknown(*dims) and broadcast_dims(noise, dims) != dims:
        raise ShapeError(f"noise of shape {list(noise)} does not broadcast to {list(dims)}")
    return noise
