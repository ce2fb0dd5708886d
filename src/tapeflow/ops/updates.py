"""The pure ops behind a variable's assignments. Each returns the variable's next value."""

import math
import weakref
from collections.abc import Callable
from typing import Any

from tapeflow.core import dtypes, sizes
from tapeflow.core.errors import DTypeError, ShapeError
from tapeflow.core.tensor import Tensor, TensorType, extend
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.ops.indexing import getitem
from tapeflow.ops.reductions import reduce_prod
from tapeflow.primitives import layout
from tapeflow.primitives.arithmetic import div, equal, less, less_equal, mul, neg, sub
from tapeflow.primitives.constants import iota
from tapeflow.primitives.elementwise import add, cast, select
from tapeflow.primitives.indexing import gather, scatter


@op("value")
def fitted(value: Any, dtype: dtypes.DType, dims: sizes.Dims | None) -> Tensor:
    """`value` as a tensor that a variable of this dtype and shape can hold."""
    x = to_tensor(value, dtype)
    try:
        merged: Any = sizes.merge_dims(x.dims, dims)
    except ShapeError:
        raise ShapeError(f"{x.type} does not fit a variable of {TensorType(dtype, dims)}") from None
    return layout.reshape(x, merged)


def _same_shape(variable: Any, delta: Any) -> tuple[Tensor, Tensor]:
    x = to_tensor(variable)
    return x, fitted(delta, x.dtype, x.dims)


@op("variable", "delta")
def assign_add(variable: Any, delta: Any) -> Tensor:
    return add(*_same_shape(variable, delta))


@op("variable", "delta")
def assign_sub(variable: Any, delta: Any) -> Tensor:
    return sub(*_same_shape(variable, delta))


def _combined(table: Tensor, indices: Tensor, updates: Tensor, how: str) -> Tensor:
    dims = (*indices.dims, *table.dims[1:])
    updates = updates if updates.dims else layout.broadcast(updates, dims)
    if how in ("mul", "div"):
        return _scaled(table, indices, updates, mul if how == "mul" else div)
    if how == "sub":
        return scatter(table, indices, neg(updates), "add")
    return scatter(table, indices, updates, "set" if how == "update" else how)


def _scaled(table: Tensor, indices: Tensor, factors: Tensor, apply: Callable[..., Any]) -> Tensor:
    """Applies, to each row that is named, the product of all the factors for it."""
    sizes.merge_dims(factors.dims, (*indices.dims, *table.dims[1:]))
    count, row = math.prod(indices.dims), table.dims[1:]
    flat = layout.reshape(indices, (count,))
    same = equal(*(layout.reshape(flat, (*n, *[1] * len(row))) for n in ((count, 1), (1, count))))
    products = reduce_prod(select(same, layout.reshape(factors, (count, *row)), 1), 1)
    return scatter(table, flat, apply(gather(table, flat), products), "set")


@op("variable", "indices", "updates")
def rows(variable: Any, indices: Any, updates: Any, how: str) -> Tensor:
    table = to_tensor(variable)
    return _combined(table, to_tensor(indices), to_tensor(updates, table.dtype), how)


@op("variable", "indices", "updates")
def batched_rows(variable: Any, indices: Any, updates: Any) -> Tensor:
    table, positions = to_tensor(variable), to_tensor(indices)
    batch = len(positions.dims) - 1
    return scatter(table, positions, to_tensor(updates, table.dtype), "set", batch, batch)


def _as_rows(table: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """The table with its indexed axes merged, and the row that each coordinate names in it."""
    if not coordinates.dtype.is_integer:
        raise DTypeError(f"indices must be integers, not {coordinates.dtype.name}")
    if not coordinates.dims or coordinates.dims[-1] > len(table.dims):
        raise ShapeError(f"{coordinates.type} does not hold coordinates in {table.type}")
    depth = coordinates.dims[-1]
    row = layout.full(coordinates.dims[:-1], 0, dtypes.int64)
    for axis, size in enumerate(table.dims[:depth]):
        index = cast(getitem(coordinates, (..., axis)), dtypes.int64)
        inside = select(less_equal(0, index), less(index, size), False)
        row = select(inside, add(mul(row, size), index), -1)  # Once negative, it stays so.
    return layout.reshape(table, (math.prod(table.dims[:depth]), *table.dims[depth:])), row


@op("variable", "indices", "updates")
def cells(variable: Any, indices: Any, updates: Any, how: str) -> Tensor:
    table = to_tensor(variable)
    result = _combined(*_as_rows(table, to_tensor(indices)), to_tensor(updates, table.dtype), how)
    return layout.reshape(result, table.dims)


@op("variable", "indices")
def read_cells(variable: Any, indices: Any) -> Tensor:
    return gather(*_as_rows(to_tensor(variable), to_tensor(indices)))


@op("variable", "*key", "value")
def _assign_slice(variable: Any, key: Any, value: Any) -> Tensor:
    table = to_tensor(variable)
    count = math.prod(table.dims)
    positions = getitem(layout.reshape(iota(count, dtypes.int64), table.dims), key)
    updates = layout.broadcast(to_tensor(value, table.dtype), positions.dims)
    flat = scatter(layout.reshape(table, (count,)), positions, updates, "set")
    return layout.reshape(flat, table.dims)


# For each live result of `variable[key]`, by its serial: (variable, key, the watcher of its life).
_parts: dict[int, tuple[Any, Any, Any]] = {}


def make_assignable(part: Tensor, variable: Any, key: Any) -> None:
    """Gives `part`, which is `variable[key]`, an `assign` method."""
    serial = part.serial
    _parts[serial] = variable, key, weakref.ref(part, lambda _: _parts.pop(serial, None))


@extend(Tensor)
class _Part:
    @property
    def assign(self: Any) -> Callable[..., Any]:
        """On a subscript of a variable, a function that writes to that part of the variable."""
        if self.serial not in _parts:
            raise AttributeError("only a variable, or a subscript of one, has `assign`")
        variable, key, _ = _parts[self.serial]
        return lambda val, name=None: variable.assign(_assign_slice(variable, key, val))
