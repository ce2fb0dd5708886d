"""Reading and writing at coordinates: the last axis of `indices` indexes several axes at once."""

from __future__ import annotations

import math
from typing import Protocol

from tapeflow._src.dispatch import shape_rules
from tapeflow._src.dispatch.aliases import IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import Dims, is_unknown, replace, to_dims, to_shape
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.ops.math.factories import docstring, named
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_and, less, less_equal, mul, neg
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import GatherParams, ScatterParams, gather, scatter
from tapeflow._src.util.errors import ShapeError


class ScatterOp(Protocol):
    """The signature of `tensor_scatter_nd_add` and its relatives."""

    def __call__(
        self,
        tensor: TensorLike,
        indices: TensorLike,
        updates: TensorLike,
        bad_indices_policy: str = "",
        name: str | None = None,
    ) -> Tensor: ...


def _ignores(policy: str) -> bool:
    if policy not in ("", "DEFAULT", "ERROR", "IGNORE"):
        raise ShapeError(f'bad_indices_policy must be "ERROR" or "IGNORE", not {policy!r}')
    return policy == "IGNORE"


def _flat_positions(coordinates: Tensor, dims: Dims) -> Tensor:
    """Row-major positions in `dims`. Coordinates out of range give the one just past the end."""
    leading = coordinates.dims[:-1]
    flat = layout.full(leading, 0, dtypes.int64)
    if is_unknown(*dims):
        return flat
    valid = layout.full(leading, True, dtypes.bool)
    for i, size in enumerate(dims):
        column = layout.reshape(layout.narrow(coordinates, len(leading), i, 1), leading)
        index = cast(column, dtypes.int64)
        valid = bitwise_and(valid, bitwise_and(less_equal(0, index), less(index, size)))
        flat = add(mul(flat, size), index)
    return select(valid, flat, math.prod(dims))


def _as_rows(table: Tensor, indices: TensorLike, axis: int, spare: bool) -> tuple[Tensor, Tensor]:
    """The table with the indexed axes merged into `axis`, and the positions along that one.

    A `spare` row of zeros at the end takes the coordinates that are out of range.
    """
    coordinates = to_indices(indices)
    if len(coordinates.dims) <= axis or axis + coordinates.dims[-1] > len(table.dims):
        raise ShapeError(f"{coordinates.type} are not coordinates in {table.type}")
    stop = axis + coordinates.dims[-1]
    rows = layout.flatten_axes(table, axis, stop)
    dims = replace(rows.dims, axis, rows.dims[axis] + spare)
    if stop == axis + 1 and not spare:  # An error can then tell of the index as it was given.
        return rows, layout.reshape(coordinates, coordinates.dims[:-1])
    positions = _flat_positions(coordinates, table.dims[axis:stop])
    return layout.pad(rows, dims, (0,) * len(dims)), positions


@op("params", "indices")
def gather_nd(
    params: TensorLike,
    indices: TensorLike,
    batch_dims: IntLike | None = 0,
    name: str | None = None,
    bad_indices_policy: str = "",
) -> Tensor:
    """Picks the element or slice at each vector of coordinates in `indices`.

    Args:
        params: The tensor to pick from.
        indices: An integer tensor whose last axis, of size k, holds coordinates in the first k axes
            of `params` after the batch axes.
        batch_dims: How many leading axes `params` and `indices` share, so that each example has
            coordinates of its own.
        name: A name for the op.
        bad_indices_policy: Coordinates out of range, as negative ones are, raise
            InvalidArgumentError, unless this is "IGNORE", which gives zeros for them.

    Returns:
        A tensor with the dtype of `params`, and the shape
        `indices.shape[:-1] + params.shape[batch_dims + k:]`.

    Examples:
        >>> tf.gather_nd([[1, 2], [3, 4]], [[1, 0], [0, 1]]).numpy().tolist()
        [3, 2]
        >>> tf.gather_nd([[1, 2], [3, 4]], [[1]]).numpy().tolist()
        [[3, 4]]
    """
    given = to_dims(0 if batch_dims is None else batch_dims)  # A vector of one will do.
    table = to_tensor(params)
    if len(given) != 1 or not 0 <= given[0] <= len(table.dims):
        raise ShapeError(f"batch_dims must be one number from 0 to the rank, not {batch_dims}")
    batch = int(given[0])
    rows, positions = _as_rows(table, indices, batch, _ignores(bad_indices_policy))
    how = GatherParams(batch, batch, merged=len(rows.dims) < len(table.dims))
    return gather.bind(rows, positions, params=how)


def _combine(
    table: Tensor, indices: TensorLike, updates: Tensor, how: str, policy: str = ""
) -> Tensor:
    """`table` with `updates` combined in at coordinates, by "set", "add", "min" or "max"."""
    spare = _ignores(policy)
    rows, positions = _as_rows(table, indices, 0, spare)
    if table.dtype.is_bool and how != "set":
        rows, updates = cast(rows, dtypes.uint8), cast(updates, dtypes.uint8)
        how = "max" if how == "add" else how
    params = ScatterParams(how, 0, 0, merged=len(rows.dims) < len(table.dims))
    result = cast(scatter.bind(rows, positions, updates, params=params), table.dtype)
    return layout.reshape(layout.narrow(result, 0, 0, rows.dims[0] - spare), table.dims)


@op("indices", "updates", sizes=["shape"], shape=shape_rules.as_given)
def scatter_nd(
    indices: TensorLike,
    updates: TensorLike,
    shape: ShapeLike,
    bad_indices_policy: str = "",
    name: str | None = None,
) -> Tensor:
    """Makes a tensor of zeros, and adds `updates` to it at the coordinates in `indices`.

    Updates at the same coordinates add up. Among strings, the last one wins.

    Args:
        indices: An integer tensor whose last axis, of size k, holds coordinates in the first k axes
            of the result.
        updates: A tensor of shape `indices.shape[:-1] + shape[k:]`.
        shape: The shape of the result.
        bad_indices_policy: Coordinates out of range raise InvalidArgumentError, unless this is
            "IGNORE", which drops their updates.
        name: A name for the op.

    Returns:
        A tensor of `shape`, with the dtype of `updates`.

    Examples:
        >>> tf.scatter_nd([[2], [0], [2]], [1, 2, 3], [4]).numpy().tolist()
        [2, 0, 4, 0]
    """
    values = to_tensor(updates)
    table = layout.zeros(TensorType(values.dtype, to_shape(shape)))
    how = "set" if values.dtype is dtypes.string else "add"
    return _combine(table, indices, values, how, bad_indices_policy)


@op("tensor", "indices", "updates")
def tensor_scatter_nd_update(
    tensor: TensorLike, indices: TensorLike, updates: TensorLike, name: str | None = None
) -> Tensor:
    """Returns `tensor` with `updates` in place of what `gather_nd` would pick.

    Where coordinates repeat, the last update wins, and it alone gets a gradient.

    Args:
        tensor: The tensor to start from, which is not changed.
        indices: An integer tensor whose last axis, of size k, holds coordinates in the first k axes
            of `tensor`.
        updates: A tensor with the dtype of `tensor`, and the shape
            `indices.shape[:-1] + tensor.shape[k:]`.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `tensor`.

    Raises:
        InvalidArgumentError: If coordinates are out of range.

    Examples:
        >>> tf.tensor_scatter_nd_update([[1, 2], [3, 4]], [[1, 0]], [9]).numpy().tolist()
        [[1, 2], [9, 4]]
    """
    table, values = to_tensors(tensor, updates)
    return _combine(table, indices, values, "set")


def _scatter_op(suffix: str, how: str, action: str, example: str = "") -> ScatterOp:
    def function(
        tensor: TensorLike,
        indices: TensorLike,
        updates: TensorLike,
        bad_indices_policy: str = "",
        name: str | None = None,
    ) -> Tensor:
        table, values = to_tensors(tensor, updates)
        values = neg(values) if suffix == "sub" else values
        return _combine(table, indices, values, how, bad_indices_policy)

    doc = docstring(
        f"""Returns `tensor` {action} at the coordinates in `indices`.

        Coordinates may repeat, and then every one of their updates counts.
        """,
        {
            "tensor": "The tensor to start from, which is not changed.",
            "indices": "An integer tensor whose last axis, of size k, holds coordinates in the\n"
            "first k axes of `tensor`.",
            "updates": "A tensor with the dtype of `tensor`, and the shape\n"
            "`indices.shape[:-1] + tensor.shape[k:]`.",
            "bad_indices_policy": "Coordinates out of range raise InvalidArgumentError, unless\n"
            'this is "IGNORE", which drops their updates.',
        },
        "A tensor with the shape and dtype of `tensor`.",
        example,
    )
    return op("tensor", "indices", "updates")(named(function, f"tensor_scatter_nd_{suffix}", doc))


tensor_scatter_nd_add = _scatter_op(
    "add",
    "add",
    "with `updates` added",
    example="""
    >>> tf.tensor_scatter_nd_add([1, 1, 1], [[2], [0], [2]], [10, 20, 30]).numpy().tolist()
    [21, 1, 41]
    """,
)
tensor_scatter_nd_sub = _scatter_op("sub", "add", "with `updates` subtracted")
tensor_scatter_nd_min = _scatter_op("min", "min", "lowered to any smaller `updates`")
tensor_scatter_nd_max = _scatter_op("max", "max", "raised to any larger `updates`")
