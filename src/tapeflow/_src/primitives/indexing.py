"""Reading and writing at positions that are only known at run time.

Both primitives index one `axis` of a table. The first `batch` axes of the indices run in step with
those of the table, and their other axes replace `axis`. An index out of range is an error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Primitive, Tangents
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, equal, mul_no_nan
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.layout import move_axis, or_zeros, with_batch, zeros
from tapeflow._src.util.errors import DTypeError, InvalidArgumentError, ShapeError


def out_of_range(table: Sequence[int | str], params: "GatherParams | ScatterParams") -> str:
    if params.merged:
        return "a coordinate is out of range for the axis that it indexes"
    axis = params.axis
    shape = ", ".join(map(str, table))
    # A cross entropy picks from each row in this way, and its user never wrote an index.
    hint = ". A class label is such an index" if 0 < params.batch == len(table) - 1 else ""
    return f"an index is not in [0, {table[axis]}), for axis {axis} of shape [{shape}]{hint}"


def _picked_type(table: TensorType, indices: TensorType, axis: int, batch: int) -> TensorType:
    if not indices.dtype.is_integer:
        raise DTypeError(f"indices must be integers, not {indices.dtype.name}")
    if not batch <= axis < len(table.dims) or batch > len(indices.dims):
        raise ShapeError(f"cannot index axis {axis} of {table} with {batch} batch axes")
    sizes.merge_dims(table.dims[:batch], indices.dims[:batch])
    return TensorType(table.dtype, sizes.replace(table.dims, axis, *indices.dims[batch:]))


def _positions(
    table: np.ndarray, indices: np.ndarray, params: "GatherParams | ScatterParams"
) -> tuple[np.ndarray, ...]:
    """A NumPy index for the axes of `table` up to the one that is indexed."""
    axis, batch = params.axis, params.batch
    if ((indices < 0) | (indices >= table.shape[axis])).any():
        raise InvalidArgumentError(out_of_range(table.shape, params))
    extra = (1,) * (indices.ndim - batch)
    ranges: Sequence[np.ndarray] = np.indices(table.shape[:axis], sparse=True)
    grid = [g.reshape(g.shape + extra) for g in ranges]
    return (*grid, np.expand_dims(indices, tuple(range(batch, axis))))


class GatherParams(NamedTuple):
    axis: int
    batch: int
    # A user's lookup of rows, whose gradient is IndexedSlices. Many other ops are made of gathers.
    lookup: bool = False
    merged: bool = False  # Whether `axis` is several of the user's, which a message must not show.


class Gather(Primitive[GatherParams]):
    name = "gather"

    def __call__(
        self, table: Tensor, indices: Tensor, axis: int = 0, batch: int = 0, lookup: bool = False
    ) -> Tensor:
        return self.bind(table, indices, params=GatherParams(axis, batch, lookup))

    def infer(self, types: Sequence[TensorType], params: GatherParams) -> TensorType:
        table, indices = types
        return _picked_type(table, indices, params.axis, params.batch)

    def reference(self, arrays: Sequence[np.ndarray], params: GatherParams) -> Arrays:
        table, indices = arrays
        return table[_positions(table, indices, params)]

    def jvp(self, call: Call[GatherParams], tangents: Tangents) -> Tensor | None:
        d_table, _ = tangents  # The result is piecewise constant in the indices.
        return None if d_table is None else self.bind(d_table, call.inputs[1], params=call.params)

    def transpose(self, call: Call[GatherParams], cotangent: Tensor, index: int) -> Tensor:
        (table, indices), params = call.inputs, call.params
        adding = ScatterParams("add", params.axis, params.batch, params.lookup)
        return scatter.bind(zeros(table.type), indices, cotangent, params=adding)

    def batch(self, call: Call[GatherParams], batched: Sequence[bool], size: int) -> Tensor:
        (table, indices), axis, batch = call.inputs, call.params.axis, call.params.batch
        if not batched[0]:
            picked = self.bind(table, move_axis(indices, 0, batch), params=call.params)
            return move_axis(picked, axis, 0)
        if not batched[1] and not batch:
            return self(table, indices, axis + 1)
        table, indices = with_batch(call.inputs, batched, size)
        return self(table, indices, axis + 1, batch + 1)


_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "max": np.maximum, "min": np.minimum}


class ScatterParams(NamedTuple):
    how: str
    axis: int
    batch: int
    lookup: bool = False  # Whether it is the transpose of a gather that has this flag.
    merged: bool = False  # As for a gather.


class Scatter(Primitive[ScatterParams]):
    """The table with `updates` combined in, by "add", "max", "min" or "set" (the last wins)."""

    name = "scatter"

    def __call__(
        self,
        table: Tensor,
        indices: Tensor,
        updates: Tensor,
        how: str,
        axis: int = 0,
        batch: int = 0,
    ) -> Tensor:
        return self.bind(table, indices, updates, params=ScatterParams(how, axis, batch))

    def infer(self, types: Sequence[TensorType], params: ScatterParams) -> TensorType:
        table, indices, updates = types
        how = params.how
        if updates.dtype is not table.dtype:
            raise DTypeError(f"cannot write {updates.dtype.name} into {table.dtype.name}")
        if how != "set" and table.dtype.kind not in ("iufc" if how == "add" else "iuf"):
            raise DTypeError(f"cannot combine {table.dtype.name} by {how}")
        sizes.merge_dims(_picked_type(table, indices, params.axis, params.batch).dims, updates.dims)
        return table

    def reference(self, arrays: Sequence[np.ndarray], params: ScatterParams) -> Arrays:
        table, indices, updates = arrays
        result, positions = table.copy(), _positions(table, indices, params)
        if params.how == "set":
            result[positions] = updates[()]
        else:
            _COMBINERS[params.how].at(result, positions, updates)
        return result

    def jvp(self, call: Call[ScatterParams], tangents: Tangents) -> Tensor:
        (table, indices, updates), how = call.inputs, call.params.how
        axis, batch = call.params.axis, call.params.batch
        d_table, d_updates = or_zeros(tangents[0], table), or_zeros(tangents[2], updates)
        if how in ("add", "set"):
            return self.bind(d_table, indices, d_updates, params=call.params)
        # The tangent of an extremum is the mean of those of the elements that tie for it.
        kept = equal(table, call.output)
        wins = equal(updates, gather(call.output, indices, axis, batch))
        count = self(cast(kept, table.dtype), indices, cast(wins, table.dtype), "add", axis, batch)
        d_table, d_updates = select(kept, d_table, 0), select(wins, d_updates, 0)
        total = self(d_table, indices, d_updates, "add", axis, batch)
        return mul_no_nan(total, div(1, count))

    def transpose(self, call: Call[ScatterParams], cotangent: Tensor, index: int) -> Tensor:
        (table, indices, updates), how = call.inputs, call.params.how
        axis, batch = call.params.axis, call.params.batch
        if index == 0:
            if how == "set":  # What was overwritten has no effect on the result.
                return self(cotangent, indices, zeros(updates.type), how, axis, batch)
            return cotangent
        picked = gather(cotangent, indices, axis, batch, call.params.lookup)
        if how == "add" or indices.type.size == 1:
            return picked
        return select(_last_writers(table, indices, axis, batch), picked, 0)

    def batch(self, call: Call[ScatterParams], batched: Sequence[bool], size: int) -> Tensor:
        how, axis, batch = call.params.how, call.params.axis, call.params.batch
        table, indices, updates = with_batch(call.inputs, batched, size)
        if not batched[1] and not batch:
            return self(table, call.inputs[1], updates, how, axis + 1)
        return self(table, indices, updates, how, axis + 1, batch + 1)


gather, scatter = Gather(), Scatter()


def _last_writers(table: Tensor, indices: Tensor, axis: int, batch: int) -> Tensor:
    """Which updates no later one overwrites, in a shape that broadcasts with them."""
    order = add(layout.reshape(iota(indices.type.size, dtypes.int64), indices.dims), 1)
    nobody = layout.full((*table.dims[:batch], table.dims[axis]), 0, dtypes.int64)
    last = gather(scatter(nobody, indices, order, "max", batch, batch), indices, batch, batch)
    before, after = (1,) * (axis - batch), (1,) * (len(table.dims) - axis - 1)
    dims = (*indices.dims[:batch], *before, *indices.dims[batch:], *after)
    return layout.reshape(equal(last, order), dims)
