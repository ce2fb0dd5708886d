"""Version 1's names for the layers."""

from typing import Any

from tapeflow._src.graph_mode.graph import get_default_graph
from tapeflow.layers import Conv2D, Dense, Dropout, Flatten, MaxPooling2D

__all__ = ["Conv2D", "Dense", "Dropout", "MaxPooling2D", "dense", "flatten"]


def dense(inputs: Any, units: int, *args: Any, reuse: Any = None, **kwargs: Any) -> Any:
    """Applies a new `Dense(units, ...)` or, with `reuse`, the graph's earlier one of that name."""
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
    if hasattr(layer.kernel, "graph"):
        earlier.append(layer)
    return outputs


def flatten(inputs: Any, name: str | None = None, data_format: str = "channels_last") -> Any:
    """Joins all axes but the first."""
    return Flatten(data_format, name=name)(inputs)
