"""The ops behind a variable's assignments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src._native import Dispatcher, Hold, VariableBase, current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import Literal, default_dtype, to_tensor
from tapeflow._src.dispatch.dispatcher import Role
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import write_variable
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.segments import unsorted_segment_prod
from tapeflow._src.ops.array.slicing import Key, getitem
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, less, mul, neg, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.util.errors import ShapeError


def updating(pure: Any) -> Callable[..., Any]:
    """Makes update(variable, *args), which assigns pure(variable, *args) and returns as `assign`.

    Eagerly that is one call that writes the variable, which lets it change rows in place.
    """

    def staged(variable: VariableBase, *args: Any) -> None:
        write_variable(variable, pure(variable, *args))

    eager = Dispatcher(staged, bytes([Role.NEST, *pure.staged.roles[1:]]), {})

    def update(variable: Any, *args: Any) -> Any:
        if current_trace() or not variable.type.concrete:
            with Hold(variable):
                return variable.assign(pure(variable, *args))
        eager(variable, *args)
        return variable

    return update


@op("value", shape=lambda dims: dims)
def fitted(value: TensorLike, dtype: dtypes.DType, dims: sizes.Dims | None) -> Tensor:
    """`value` as a tensor that a variable of this dtype and shape can hold."""
    x = to_tensor(value, dtype)
    try:
        merged = sizes.merge_dims(x.dims, dims)
    except ShapeError:
        raise ShapeError(f"{x.type} does not fit a variable of {TensorType(dtype, dims)}") from None
    assert merged is not None  # An op sees only known ranks.
    return layout.reshape(x, merged)


def _same_shape(variable: VariableBase, delta: TensorLike) -> tuple[Tensor, Tensor]:
    x = to_tensor(variable)
    return x, fitted(delta, x.dtype, x.dims)


@op("variable", "delta")
def assign_add(variable: VariableBase, delta: TensorLike) -> Tensor:
    """The value that `variable.assign_add(delta)` assigns."""
    return add(*_same_shape(variable, delta))


@op("variable", "delta")
def assign_sub(variable: VariableBase, delta: TensorLike) -> Tensor:
    """The value that `variable.assign_sub(delta)` assigns."""
    return sub(*_same_shape(variable, delta))


@updating
@op("variable", "indices", "updates")
def scatter_rows(
    variable: VariableBase, indices: TensorLike, updates: TensorLike, how: str
) -> Tensor:
    """Combines `updates` with the rows at `indices`. `how` ends the name of a `scatter_` method."""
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
def batched_rows(variable: VariableBase, indices: TensorLike, updates: TensorLike) -> Tensor:
    """The value that `variable.batch_scatter_update` assigns."""
    table, positions = to_tensor(variable), to_tensor(indices)
    batch = len(positions.dims) - 1
    return scatter(table, positions, to_tensor(updates, table.dtype), "set", batch, batch)


def _flat(x: Tensor) -> Tensor:
    return layout.reshape(x, (math.prod(x.dims),))


def _with_part(table: Tensor, key: Key, value: Tensor) -> Tensor:
    """The table with `value` at table[key], whose positions come from indexing 0, 1, 2, ..."""
    count = iota(math.prod(table.dims), dtypes.int64)
    positions = getitem(layout.reshape(count, table.dims), key)
    updates = _flat(layout.broadcast(value, positions.dims))
    return layout.reshape(scatter(_flat(table), _flat(positions), updates, "set"), table.dims)


@updating
@op("variable", "*key", "value")
def assign_slice(variable: VariableBase, key: Key, value: TensorLike) -> Tensor:
    """Writes `value` to `variable[key]`."""
    table = to_tensor(variable)
    value = to_tensor(value, table.dtype)
    items: Sequence[Any] = key if isinstance(key, tuple | list) and key else [key]
    first, *rest = items
    is_index = isinstance(first, int | Literal | Tensor) and default_dtype(first).is_integer
    if not is_index or len(table.dims) < 2:
        return _with_part(table, key, value)
    # The key starts with one row's index. Update that row, and leave the rest of the table unread.
    row = _with_part(getitem(table, first), tuple(rest), value)
    index = cast(to_tensor(first), dtypes.int64)
    return scatter(table, select(less(index, 0), add(index, table.dims[0]), index), row, "set")
