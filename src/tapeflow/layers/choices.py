"""The activations and initializers that layers take by name."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tapeflow as tf

# The standard deviation of a unit normal distribution that is cut off at -2 and 2.
_TRUNCATED_STDDEV = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(2**0.5))

_ACTIVATIONS = (
    *("elu", "gelu", "leaky_relu", "relu", "relu6", "selu", "sigmoid"),
    *("silu", "softmax", "softplus", "softsign", "swish", "tanh"),
)


def _scaled(
    gain: float, fan: Callable[[int, int], float], normal: bool, shape: Any, dtype: Any
) -> Any:
    """Draws with variance gain / fan, for a kernel of shape [*window, inputs, outputs]."""
    *window, inputs, outputs = [*shape, *shape][:2] if len(shape) == 1 else shape or (1, 1)
    stddev = math.sqrt(gain / max(math.prod(window) * fan(inputs, outputs), 1))
    if normal:
        return tf.random.truncated_normal(shape, 0.0, stddev / _TRUNCATED_STDDEV, dtype)
    return tf.random.uniform(shape, -(3**0.5) * stddev, 3**0.5 * stddev, dtype)


def _orthogonal(shape: Sequence[int], dtype: Any) -> Any:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = tf.linalg.qr(tf.random.normal([max(rows, columns), min(rows, columns)], dtype="float64"))
    q *= tf.sign(tf.linalg.diag_part(r))  # Without this, QR would favor some signs.
    return tf.cast(tf.reshape(tf.transpose(q) if rows < columns else q, shape), dtype)


_FAMILIES = {
    "glorot": (1.0, lambda inputs, outputs: (inputs + outputs) / 2),
    "he": (2.0, lambda inputs, _: inputs),
    "lecun": (1.0, lambda inputs, _: inputs),
}
_INITIALIZERS: dict[str, Any] = {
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


def _chosen(what: str, choice: Any, names: Sequence[str] | Mapping[str, Any]) -> Any:
    if not callable(choice) and not (isinstance(choice, str) and choice in names):
        raise ValueError(f"an {what} must be a function or one of {list(names)}, not {choice!r}")
    return choice


def checked_activation(choice: Any) -> Any:
    return None if choice in (None, "linear") else _chosen("activation", choice, _ACTIVATIONS)


def activate(choice: Any, x: Any) -> Any:
    if choice is None:
        return x
    return choice(x) if callable(choice) else getattr(tf.nn, choice)(x)


def initial_value(choice: Any, shape: Sequence[int], dtype: Any) -> Any:
    _chosen("initializer", choice, _INITIALIZERS)
    initializer = _INITIALIZERS[choice] if isinstance(choice, str) else choice
    return (initializer() if isinstance(initializer, type) else initializer)(shape, dtype)


def positive(what: str, value: Any) -> int:
    if int(value) != value or value < 1:
        raise ValueError(f"{what} must be a positive integer, not {value!r}")
    return int(value)


def channel_axis(data_format: str | None) -> int:
    if data_format not in (None, "channels_last", "channels_first"):
        raise ValueError(
            f'data_format must be "channels_last" or "channels_first", not {data_format!r}'
        )
    return 1 if data_format == "channels_first" else -1
