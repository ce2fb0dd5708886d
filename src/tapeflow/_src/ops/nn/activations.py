"""Activation functions, and the other small layers that act on each element."""

import math
from typing import Any

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import UNKNOWN, Dims, broadcast_dims, merge, to_axis, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_scalar
from tapeflow._src.ops.math.arithmetic import of_kind, widen
from tapeflow._src.ops.nn.channels import channels_first
from tapeflow._src.ops.random import samplers
from tapeflow._src.ops.random.streams import next_key
from tapeflow._src.primitives import arithmetic, layout
from tapeflow._src.primitives.arithmetic import div, less, less_equal, mul, neg, sub
from tapeflow._src.primitives.elementwise import FLOATS, add, cast, select, stop_gradient
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.special import erfc
from tapeflow._src.primitives.transcendental import exp, expm1, log, sigmoid
from tapeflow._src.util.errors import ShapeError

# The constants that make SELU keep a mean of 0 and a variance of 1 (Klambauer and others, 2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def to_floats(value: Any) -> Tensor:
    """Converts an operand that must hold real floats."""
    return of_kind(to_tensor(value), FLOATS)


@op("features")
def relu(features: Any, name: Any = None) -> Tensor:
    """Returns max(features, 0). The slope at 0 is 0."""
    return arithmetic.relu(to_tensor(features))


@op("features")
def relu6(features: Any, name: Any = None) -> Tensor:
    """Returns min(max(features, 0), 6). The slope at 0 and at 6 is 0."""
    x = to_tensor(features)
    return select(less_equal(6, x), 6, arithmetic.relu(x))


@op("features")
def crelu(features: Any, axis: Any = -1, name: Any = None) -> Tensor:
    """Joins relu(features) and relu(-features) along `axis`."""
    x = to_tensor(features)
    return arithmetic.relu(layout.concat([x, neg(x)], to_axis(axis, len(x.dims))))


@op("features", "alpha")
def leaky_relu(features: Any, alpha: Any = 0.2, name: Any = None) -> Tensor:
    """Returns `features` where they are positive, and `alpha` times them elsewhere."""
    x = to_tensor(features)
    x = cast(x, dtypes.float32) if x.dtype.is_integer else x
    return select(less(0, x), x, mul(x, cast(to_tensor(alpha, hint=x.dtype), x.dtype)))


@op("features")
def elu(features: Any, name: Any = None) -> Tensor:
    """Returns `features` where they are positive, and exp(features) - 1 elsewhere."""
    x = to_floats(features)
    return select(less(x, 0), expm1(x), x)


@op("features")
def selu(features: Any, name: Any = None) -> Tensor:
    """Returns the self-normalizing ELU: about 1.05 x above 0, and 1.76 (exp(x) - 1) below."""
    x = to_floats(features)
    return select(less(x, 0), mul(expm1(x), _SELU_ALPHA * _SELU_SCALE), mul(x, _SELU_SCALE))


@op("features", "beta")
def silu(features: Any, beta: Any = 1.0) -> Tensor:
    """Returns features * sigmoid(beta * features), which is also called swish."""
    x = to_tensor(features)
    plain = type(beta) is float and beta == 1
    return mul(x, sigmoid(x if plain else mul(x, cast(to_tensor(beta, hint=x.dtype), x.dtype))))


@op("features")
def gelu(features: Any, approximate: bool = False, name: Any = None) -> Tensor:
    """Returns `features` times their standard normal CDF, or its usual tanh approximation."""
    if not (narrow := to_tensor(features)).dtype.is_floating:
        raise ValueError(f"gelu: features must be floats, not {narrow.dtype.name}")
    x = widen(narrow)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits in the lower tail.
        scale = 2 * math.sqrt(2 / math.pi)
        share = sigmoid(mul(x, add(mul(mul(x, x), 0.044715 * scale), scale)))
    else:
        share = mul(erfc(mul(x, -math.sqrt(0.5))), 0.5)
    return cast(mul(x, share), narrow.dtype)


def shifted_logits(x: Tensor, axis: int) -> Tensor:
    """Logits less their maximum, in at least float32, so that exp cannot overflow."""
    return sub(widen(x), widen(reduce_max(stop_gradient(x), [axis], keepdims=True)))


def log_probabilities(x: Tensor, axis: int) -> Tensor:
    """The logarithm of the softmax, in at least float32."""
    shifted = shifted_logits(x, axis)
    return sub(shifted, log(reduce_sum(exp(shifted), [axis], keepdims=True)))


@op("logits")
def softmax(logits: Any, axis: Any = None, name: Any = None) -> Tensor:
    """Returns exp(logits) scaled to sum to 1 along `axis`, which is the last by default."""
    x = to_floats(logits)
    axis = to_axis(-1 if axis is None else axis, len(x.dims))
    weights = exp(shifted_logits(x, axis))
    return cast(div(weights, reduce_sum(weights, [axis], keepdims=True)), x.dtype)


@op("logits")
def log_softmax(logits: Any, axis: Any = None, name: Any = None) -> Tensor:
    """Returns the logarithm of the softmax along `axis`, which is the last by default."""
    x = to_floats(logits)
    return cast(log_probabilities(x, to_axis(-1 if axis is None else axis, len(x.dims))), x.dtype)


@op("value", "bias")
def bias_add(value: Any, bias: Any, data_format: Any = None, name: Any = None) -> Tensor:
    """Adds a vector along the last axis, or along axis 1 if `data_format` is like "NCHW"."""
    x, vector = to_tensors(value, bias)
    if len(vector.dims) != 1:
        raise ShapeError("the bias must be a vector")
    axis = to_axis(1 if channels_first(data_format) else -1, len(x.dims))
    merge(x.dims[axis], vector.dims[0], "the number of channels and the length of the bias")
    return add(x, layout.insert_axes(vector, range(1, len(x.dims) - axis)))


def dropout(
    x: Any, rate: Any, noise_shape: Any = None, seed: Any = None, name: Any = None
) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the others by 1 / (1 - rate).

    The choices have `noise_shape`, which broadcasts to the shape of `x`: along an axis where it
    has size 1, elements are kept or dropped together.
    """
    if not isinstance(rate, Tensor | VariableBase) and not 0 <= rate < 1:
        raise ValueError(f"dropout: rate must be in [0, 1), but is {rate}")
    return _dropout(x, rate, next_key(seed), noise_shape)


@op("x", "rate", "key")
def _dropout(x: Any, rate: Any, key: Any, noise_shape: Any) -> Tensor:
    if not (x := to_tensor(x)).dtype.is_floating:
        raise ValueError(f"dropout: x must hold floats, not {x.dtype.name}")
    wide = widen(x)
    chance = to_scalar(cast(to_tensor(rate, hint=wide.dtype), wide.dtype), "rate")
    dims = x.dims if noise_shape is None else _noise_dims(noise_shape, x.dims)
    kept = less_equal(chance, samplers.uniform(key, dims, 0, 1, wide.dtype, None))
    return select(kept, cast(mul(wide, div(1, sub(1, chance))), x.dtype), 0)


def _noise_dims(noise_shape: Any, dims: Dims) -> Dims:
    """`noise_shape`, in which None stands for the size of the input."""
    given = list(noise_shape)
    if len(given) == len(dims):
        given = [size if n is None else n for n, size in zip(given, dims, strict=True)]
    noise = to_dims(given)
    if UNKNOWN not in dims and broadcast_dims(noise, dims) != dims:
        raise ShapeError(f"noise of shape {list(noise)} does not broadcast to {list(dims)}")
    return noise
