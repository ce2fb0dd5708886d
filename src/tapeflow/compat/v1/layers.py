"""Version 1's names for the layers."""

from __future__ import annotations

from typing import Any

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.graph_mode.graph import get_default_graph
from tapeflow._src.ir.protocols import GraphVariable
from tapeflow._src.ir.types import Tensor
from tapeflow.layers import Conv2D, Dense, Dropout, Flatten, MaxPooling2D

__all__ = ["Conv2D", "Dense", "Dropout", "MaxPooling2D", "dense", "flatten"]


def dense(
    inputs: TensorLike, units: int, *args: Any, reuse: bool | None = None, **kwargs: Any
) -> Tensor:
    """Applies a new `Dense` layer, or one that the default graph already has.

    Args:
        inputs: A tensor whose last axis holds the features.
        units: The size of the result's last axis.
        *args: Further arguments of `Dense`, starting with `activation`.
        reuse: Whether to apply the graph's first layer of the same `name`, with its weights.
        **kwargs: Keyword arguments of `Dense`, such as `name`.

    Returns:
        A tensor of shape `inputs.shape[:-1] + [units]`.

    Raises:
        ValueError: With `reuse`, if there is no such layer or it has other `units`.

    Examples:
        >>> with tf.Graph().as_default():
        ...     x = tf.compat.v1.placeholder(tf.float32, [None, 3])
        ...     y = tf.compat.v1.layers.dense(x, 2, name="head")
        ...     again = tf.compat.v1.layers.dense(x, 2, name="head", reuse=True)
        ...     print(y.shape.as_list(), len(tf.compat.v1.trainable_variables()))
        [None, 2] 2
    """
    name = kwargs.get("name")
    earlier = get_default_graph().get_collection_ref((dense, name or "dense"))
    if reuse:
        if not earlier:
            raise ValueError(f"there is no layer named {name or 'dense'!r} to reuse")
        if earlier[0].units != units:
            raise ValueError(f"layer {earlier[0].name!r} has {earlier[0].units} units, not {units}")
        return earlier[0](inputs)
    layer = Dense(units, *args, **kwargs)
    outputs = layer(inputs)
    if isinstance(layer.kernel, GraphVariable):
        earlier.append(layer)
    return outputs


def flatten(
    inputs: TensorLike, name: str | None = None, data_format: str = "channels_last"
) -> Tensor:
    """Joins all axes but the first.

    Args:
        inputs: A tensor of shape `[batch, ...]`.
        name: The name of the layer.
        data_format: With "channels_first", the second axis is moved to the end beforehand.

    Returns:
        A tensor of shape `[batch, size]`.
    """
    return Flatten(data_format, name=name)(inputs)
