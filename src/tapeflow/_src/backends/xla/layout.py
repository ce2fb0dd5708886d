"""Rules for constants, and for primitives that move elements."""

from collections.abc import Sequence
from typing import Any

from tapeflow._src.backends.xla import text
from tapeflow._src.backends.xla.builder import Builder, Value, lowers
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.primitives import indexing, layout
from tapeflow._src.primitives.constants import Frozen, constant, iota
from tapeflow._src.primitives.effects import barrier

lowers(layout.reshape)(Builder.reshape)
lowers(layout.broadcast)(Builder.broadcast)
lowers(layout.permute)(Builder.permute)


@lowers(constant)
def _constant(b: Builder, *, value: Frozen) -> Value:
    return b.constant(value.array, value.type.dtype)


@lowers(iota)
def _iota(b: Builder, *, length: int, dtype: DType) -> Value:
    return b.convert(b.iota([length], 0, dtype if dtype.is_integer else dtypes.int64), dtype)


@lowers(barrier)
def _barrier(b: Builder, *operands: Value) -> Value:
    return b.ops("optimization_barrier", operands, [x.type for x in operands])[0]


@lowers(layout.concat)
def _concat(b: Builder, *parts: Value, axis: int) -> Value:
    return b.op("concatenate", parts, b.node.output.dims, dimension=axis)


def _forwards(dims: Dims, starts: Dims, steps: Dims) -> tuple[list[int], ...]:
    """A region as its first positions, ends and positive steps, and the axes that run backwards."""
    lasts = [start + (n - 1) * step for n, start, step in zip(dims, starts, steps, strict=True)]
    return (
        list(map(min, starts, lasts)),
        [end + 1 for end in map(max, starts, lasts)],
        [abs(step) if n > 1 else 1 for n, step in zip(dims, steps, strict=True)],
        [axis for axis, step in enumerate(steps) if step < 0],
    )


@lowers(layout.slice)
def _slice(b: Builder, x: Value, *, dims: Dims, starts: Dims, steps: Dims) -> Value:
    firsts, ends, strides, backwards = _forwards(dims, starts, steps)
    part = b.op("slice", [x], dims, start_indices=firsts, limit_indices=ends, strides=strides)
    return b.reverse(part, backwards)


@lowers(layout.pad)
def _pad(b: Builder, x: Value, *, dims: Dims, starts: Dims, steps: Dims, fill: Any) -> Value:
    firsts, ends, strides, backwards = _forwards(x.dims, starts, steps)
    return b.op(
        "pad",
        [b.reverse(x, backwards), b.constant(fill, x.dtype)],
        dims,
        edge_padding_low=firsts,
        edge_padding_high=[size - end for size, end in zip(dims, ends, strict=True)],
        interior_padding=[stride - 1 for stride in strides],
    )


def _slice_axes(table: Value, indices: Value, axis: int, batch: int) -> Sequence[int]:
    """The axes of the picked elements that come whole from the table."""
    after = axis + len(indices.dims) - batch
    return [*range(batch, axis), *range(after, after + len(table.dims) - axis - 1)]


def take(b: Builder, table: Value, indices: Value, axis: int, batch: int = 0) -> Value:
    """A gather that clamps its indices."""
    numbers = text.record(
        "gather",
        offset_dims=_slice_axes(table, indices, axis, batch),
        collapsed_slice_dims=[axis],
        operand_batching_dims=range(batch),
        start_indices_batching_dims=range(batch),
        start_index_map=[axis],
        index_vector_dim=len(indices.dims),
    )
    dims = sizes.replace(table.dims, axis, *indices.dims[batch:])
    whole = [1 if i < batch or i == axis else size for i, size in enumerate(table.dims)]
    return b.op("gather", [table, indices], dims, dimension_numbers=numbers, slice_sizes=whole)


def put(
    b: Builder, table: Value, indices: Value, updates: Value, how: Any, axis: int, batch: int = 0
) -> Value:
    """A scatter that drops the updates whose index is out of range."""
    numbers = text.record(
        "scatter",
        update_window_dims=_slice_axes(table, indices, axis, batch),
        inserted_window_dims=[axis],
        input_batching_dims=range(batch),
        scatter_indices_batching_dims=range(batch),
        scatter_dims_to_operand_dims=[axis],
        index_vector_dim=len(indices.dims),
    )
    operands, region = [table, indices, updates], b.combiner(table.dtype, how)
    return b.op("scatter", operands, table.dims, region, scatter_dimension_numbers=numbers)


def _checked(b: Builder, indices: Value, size: int) -> Value:
    indices = b.convert(indices, dtypes.int64)
    b.fail_where(b.map("or", b.compare("LT", indices, 0), b.compare("GE", indices, size)))
    return indices


@lowers(indexing.gather)
def _gather(b: Builder, table: Value, indices: Value, *, axis: int, batch: int) -> Value:
    return take(b, table, _checked(b, indices, table.dims[axis]), axis, batch)


def _only_last_writers(b: Builder, indices: Value, size: int, batch: int) -> Value:
    """Moves out of range each index that a later one repeats: XLA writes in no fixed order."""
    if len(indices.dims) == batch:
        return indices
    order = b.reshape(b.iota([indices.type.size], 0), indices.dims)
    nobody = b.full((*indices.dims[:batch], size), 0, dtypes.int64)
    last = take(b, put(b, nobody, indices, order, "maximum", batch, batch), indices, batch, batch)
    return b.map("select", b.compare("EQ", last, order), indices, size)


@lowers(indexing.scatter)
def _scatter(
    b: Builder, table: Value, indices: Value, updates: Value, *, how: str, axis: int, batch: int
) -> Value:
    indices = _checked(b, indices, table.dims[axis])
    if how == "set":
        indices = _only_last_writers(b, indices, table.dims[axis], batch)
    combine = {"add": "add", "max": "maximum", "min": "minimum", "set": lambda old, new: new}[how]
    return put(b, table, indices, updates, combine, axis, batch)
