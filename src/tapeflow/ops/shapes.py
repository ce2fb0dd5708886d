"""Reading and changing shapes; joining and splitting."""

import itertools
import math
from typing import Any

from tapeflow.core import dtypes
from tapeflow.core.errors import ShapeError
from tapeflow.core.sizes import UNKNOWN, replace, to_axis, to_dims
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import converters, to_tensor, to_tensors
from tapeflow.dispatch.op import op
from tapeflow.primitives import layout
from tapeflow.primitives.constants import constant


@op("input")
def shape(input: Any, out_type: Any = None, name: str | None = None) -> Tensor:
    """Returns the shape as a vector."""
    return constant(to_tensor(input).dims, dtypes.as_dtype(out_type or dtypes.int32))


@op("tensor")
def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    """Returns the same elements in another shape, of which one size may be -1 for "the rest"."""
    x, dims = to_tensor(tensor), to_dims(shape)
    if dims.count(-1) > 1:
        raise ShapeError(f"only one size may be -1, but the shape is {list(dims)}")
    if -1 in dims:
        size, others = math.prod(x.dims), -math.prod(dims)
        if UNKNOWN not in (size, others) and (others == 0 or size % others):
            raise ShapeError(f"cannot reshape {size} elements to {list(dims)}")
        dims = replace(dims, dims.index(-1), size // others)
    return layout.reshape(x, dims)


@op("input")
def expand_dims(input: Any, axis: Any, name: str | None = None) -> Tensor:
    """Inserts an axis of size 1."""
    x = to_tensor(input)
    return layout.insert_axes(x, [to_axis(axis, len(x.dims) + 1)])


@op("*values")
def concat(values: Any, axis: Any, name: str = "concat") -> Tensor:
    """Joins tensors along an existing axis."""
    parts = _parts(values)
    return layout.concat(parts, to_axis(axis, len(parts[0].dims)))


@op("*values")
def stack(values: Any, axis: int = 0, name: str = "stack") -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = _parts(values)
    axis = to_axis(axis, len(parts[0].dims) + 1)
    return layout.concat([layout.insert_axes(part, [axis]) for part in parts], axis)


def _parts(values: Any) -> list[Tensor]:
    if not isinstance(values, list | tuple):
        return [to_tensor(values)]
    if not values:
        raise ShapeError("there is nothing to join")
    return to_tensors(*values)


converters[list] = lambda values, dtype: stack(to_tensors(*values, dtype=dtype))


@op("value")
def split(
    value: Any, num_or_size_splits: Any, axis: Any = 0, num: Any = None, name: str = "split"
) -> list[Tensor]:
    """Splits along `axis` into a number of equal parts, or parts of given sizes."""
    x = to_tensor(value)
    axis = to_axis(axis, len(x.dims))
    total, lengths = x.dims[axis], to_dims(num_or_size_splits)
    if not hasattr(num_or_size_splits, "__len__"):
        lengths = (total // max(lengths[0], 1),) * lengths[0]
    elif -1 in lengths:
        lengths = replace(lengths, lengths.index(-1), total - sum(lengths) - 1)
    if sum(lengths) != total or not lengths or num not in (None, len(lengths)):
        raise ShapeError(f"cannot split {total} elements into {num_or_size_splits}")
    starts = itertools.accumulate(lengths, initial=0)
    return [layout.narrow(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


@op("tensor")
def pad(
    tensor: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0, name: Any = None
) -> Tensor:
    """Adds (before, after) elements along each axis."""
    x = to_tensor(tensor)
    if mode.upper() != "CONSTANT" or len(paddings) != len(x.dims):
        raise ShapeError(f"cannot pad by {paddings} in mode {mode}")
    dims = [size + before + after for size, (before, after) in zip(x.dims, paddings, strict=True)]
    return layout.pad(x, dims, [before for before, _ in paddings], fill=constant_values)
