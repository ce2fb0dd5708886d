"""The options that layers take, such as activations and initializers, and their checks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import tapeflow as tf
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.types import Tensor

Activation: TypeAlias = str | Callable[[Tensor], Tensor] | None
# A name, a function from a shape and a dtype to a value, or a class of such functions.
Initializer: TypeAlias = str | Callable[..., TensorLike] | type
Regularizer: TypeAlias = Callable[..., Tensor]  # From a weight or an output to a penalty.
Constraint: TypeAlias = Callable[[Tensor], Tensor]

# The standard deviation of a unit normal distribution that is cut off at -2 and 2.
_TRUNCATED_STDDEV = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(2**0.5))

_ACTIVATIONS = (
    *("elu", "gelu", "leaky_relu", "relu", "relu6", "selu", "sigmoid"),
    *("silu", "softmax", "softplus", "softsign", "swish", "tanh"),
)


def _scaled(
    gain: float, fan: Callable[[int, int], float], normal: bool, shape: Sequence[int], dtype: DType
) -> Tensor:
    """Draws with variance gain / fan, for a kernel of shape [*window, inputs, outputs]."""
    if len(shape) < 2:
        window: list[int] = []
        inputs = outputs = math.prod(shape)
    else:
        *window, inputs, outputs = shape
    stddev = math.sqrt(gain / max(math.prod(window) * fan(inputs, outputs), 1))
    if normal:
        return tf.random.truncated_normal(shape, 0.0, stddev / _TRUNCATED_STDDEV, dtype)
    return tf.random.uniform(shape, -(3**0.5) * stddev, 3**0.5 * stddev, dtype)


def _orthogonal(shape: Sequence[int], dtype: DType) -> Tensor:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = tf.linalg.qr(tf.random.normal([max(rows, columns), min(rows, columns)], dtype="float64"))
    q *= tf.sign(tf.linalg.diag_part(r))  # Without this, QR would favor some signs.
    return tf.cast(tf.reshape(tf.transpose(q) if rows < columns else q, shape), dtype)


# The gain of each family, and its fan from the numbers of inputs and outputs.
_FAMILIES = {
    "glorot": (1.0, lambda inputs, outputs: (inputs + outputs) / 2),
    "he": (2.0, lambda inputs, _: inputs),
    "lecun": (1.0, lambda inputs, _: inputs),
}
_INITIALIZERS: dict[str, Callable[..., TensorLike]] = {
    "zeros": tf.zeros,
    "ones": tf.ones,
    "uniform": tf.random_uniform_initializer(),
    "random_uniform": tf.random_uniform_initializer(),
    "random_normal": tf.random_normal_initializer(),
    "orthogonal": _orthogonal,
    **{
        f"{family}_{law}": functools.partial(_scaled, *scale, law == "normal")
        for family, scale in _FAMILIES.items()
        for law in ("normal", "uniform")
    },
}


def _check_choice(what: str, choice: Activation | Initializer, names: Collection[str]) -> None:
    if not callable(choice) and not (isinstance(choice, str) and choice in names):
        raise ValueError(f"an {what} must be a function or one of {list(names)}, not {choice!r}")


def checked_activation(choice: Activation) -> Activation:
    """The activation as a layer keeps it: a known name, a function, or None for none."""
    if choice in (None, "linear"):
        return None
    _check_choice("activation", choice, _ACTIVATIONS)
    return choice


def activate(choice: Activation, x: Tensor) -> Tensor:
    if choice is None:
        return x
    return choice(x) if callable(choice) else getattr(tf.nn, choice)(x)


def initial_value(choice: Initializer, shape: Sequence[int], dtype: DType) -> TensorLike:
    _check_choice("initializer", choice, _INITIALIZERS)
    initializer = _INITIALIZERS[choice] if isinstance(choice, str) else choice
    return (initializer() if isinstance(initializer, type) else initializer)(shape, dtype)


def positive(what: str, value: int) -> int:
    if int(value) != value or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")
    return int(value)


def channel_axis(data_format: str | None) -> int:
    """1 for "channels_first", and -1 for "channels_last" or None."""
    if data_format not in (None, "channels_last", "channels_first"):
        raise ValueError(
            f'data_format must be "channels_last" or "channels_first", not {data_format!r}'
        )
    return 1 if data_format == "channels_first" else -1
