"""The ops behind a variable's assignments."""

import math
import weakref
from collections.abc import Callable
from typing import Any

from tapeflow._native import Dispatcher, current_frame
from tapeflow.core import dtypes, sizes
from tapeflow.core.errors import ShapeError
from tapeflow.core.tensor import Tensor, TensorType, extend
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.dispatcher import Role
from tapeflow.dispatch.op import op
from tapeflow.dispatch.state import write_variable
from tapeflow.ops.segments import unsorted_segment_prod
from tapeflow.ops.slicing import getitem
from tapeflow.primitives import layout
from tapeflow.primitives.arithmetic import div, mul, neg, sub
from tapeflow.primitives.constants import iota
from tapeflow.primitives.elementwise import add
from tapeflow.primitives.indexing import gather, scatter


def updating(pure: Any) -> Callable[..., Any]:
    """Makes update(variable, *args), which assigns pure(variable, *args) and returns as `assign`.

    Eagerly that is one call that writes the variable, which lets it change rows in place.
    """

    def staged(variable: Any, *args: Any) -> None:
        write_variable(variable, pure(variable, *args))

    eager = Dispatcher(staged, bytes([Role.NEST, *pure.staged.roles[1:]]), {})

    def update(variable: Any, *args: Any) -> Any:
        if current_frame() or not variable.type.concrete:
            return variable.assign(pure(variable, *args))
        eager(variable, *args)
        return variable

    return update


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


@updating
@op("variable", "indices", "updates")
def scatter_rows(variable: Any, indices: Any, updates: Any, how: str) -> Tensor:
    table, positions = to_tensor(variable), to_tensor(indices)
    values = to_tensor(updates, table.dtype)
    if not values.dims:
        values = layout.broadcast(values, (*positions.dims, *table.dims[1:]))
    if how in ("mul", "div"):
        # A row that is named twice takes the product of its factors.
        factors = gather(unsorted_segment_prod(values, positions, table.dims[0]), positions)
        values, how = (mul if how == "mul" else div)(gather(table, positions), factors), "update"
    elif how == "sub":
        values, how = neg(values), "add"
    return scatter(table, positions, values, "set" if how == "update" else how)


@op("variable", "indices", "updates")
def batched_rows(variable: Any, indices: Any, updates: Any) -> Tensor:
    table, positions = to_tensor(variable), to_tensor(indices)
    batch = len(positions.dims) - 1
    return scatter(table, positions, to_tensor(updates, table.dtype), "set", batch, batch)


@updating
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
        return lambda val, name=None: _assign_slice(variable, key, val)
