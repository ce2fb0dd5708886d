"""Rules for constants, and for primitives that move elements."""

from collections.abc import Sequence

from tapeflow._src.backends.xla import text
from tapeflow._src.backends.xla.builder import Builder, Combine, Value
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import NoParams
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.primitives import indexing, layout
from tapeflow._src.primitives.constants import ConstantParams, IotaParams


def write_reshape(b: Builder, params: layout.ShapeParams, x: Value) -> Value:
    return b.reshape(x, params.dims)


def write_broadcast(b: Builder, params: layout.ShapeParams, x: Value) -> Value:
    return b.broadcast(x, params.dims)


def write_permute(b: Builder, params: layout.PermuteParams, x: Value) -> Value:
    return b.permute(x, params.order)


def write_constant(b: Builder, params: ConstantParams) -> Value:
    return b.constant(params.value.array, params.value.type.dtype)


def write_iota(b: Builder, params: IotaParams) -> Value:
    dtype = params.dtype
    return b.convert(b.iota([params.length], 0, dtype if dtype.is_integer else dtypes.int64), dtype)


def write_barrier(b: Builder, _: NoParams, *operands: Value) -> Value:
    return b.ops("optimization_barrier", operands, [x.type for x in operands])[0]


def write_concat(b: Builder, params: layout.AxisParams, *parts: Value) -> Value:
    return b.op("concatenate", parts, b.node.output.dims, dimension=params.axis)


def _forwards(dims: Dims, starts: Dims, steps: Dims) -> tuple[list[int], ...]:
    """A region as its first positions, ends and positive steps, and the axes that run backwards."""
    lasts = [start + (n - 1) * step for n, start, step in zip(dims, starts, steps, strict=True)]
    return (
        list(map(min, starts, lasts)),
        [end + 1 for end in map(max, starts, lasts)],
        [abs(step) if n > 1 else 1 for n, step in zip(dims, steps, strict=True)],
        [axis for axis, step in enumerate(steps) if step < 0],
    )


def write_slice(b: Builder, params: layout.SliceParams, x: Value) -> Value:
    firsts, ends, strides, backwards = _forwards(params.dims, params.starts, params.steps)
    part = b.op(
        "slice", [x], params.dims, start_indices=firsts, limit_indices=ends, strides=strides
    )
    return b.reverse(part, backwards)


def write_pad(b: Builder, params: layout.PadParams, x: Value) -> Value:
    firsts, ends, strides, backwards = _forwards(x.dims, params.starts, params.steps)
    return b.op(
        "pad",
        [b.reverse(x, backwards), b.constant(params.fill, x.dtype)],
        params.dims,
        edge_padding_low=firsts,
        edge_padding_high=[size - end for size, end in zip(params.dims, ends, strict=True)],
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
    b: Builder,
    table: Value,
    indices: Value,
    updates: Value,
    how: Combine,
    axis: int,
    batch: int = 0,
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


def write_gather(b: Builder, params: indexing.GatherParams, table: Value, indices: Value) -> Value:
    return take(b, table, _checked(b, indices, table.dims[params.axis]), params.axis, params.batch)


def _only_last_writers(b: Builder, indices: Value, size: int, batch: int) -> Value:
    """Moves out of range each index that a later one repeats: XLA writes in no fixed order."""
    if len(indices.dims) == batch:
        return indices
    order = b.reshape(b.iota([indices.type.size], 0), indices.dims)
    nobody = b.full((*indices.dims[:batch], size), 0, dtypes.int64)
    last = take(b, put(b, nobody, indices, order, "maximum", batch, batch), indices, batch, batch)
    return b.map("select", b.compare("EQ", last, order), indices, size)


_COMBINERS: dict[str, Combine] = {
    "add": "add",
    "max": "maximum",
    "min": "minimum",
    "set": lambda old, new: new,
}


def write_scatter(
    b: Builder, params: indexing.ScatterParams, table: Value, indices: Value, updates: Value
) -> Value:
    axis = params.axis
    indices = _checked(b, indices, table.dims[axis])
    if params.how == "set" and not indices.dims:
        corner = [b.constant(0, dtypes.int64)] * len(table.dims)
        corner[axis], row = indices, b.reshape(updates, sizes.replace(table.dims, axis, 1))
        return b.op("dynamic_update_slice", [table, row, *corner], table.dims)
    return _scattered(b, params, table, indices, updates)


def _scattered(
    b: Builder, params: indexing.ScatterParams, table: Value, indices: Value, updates: Value
) -> Value:
    axis = params.axis
    if params.how == "set":
        indices = _only_last_writers(b, indices, table.dims[axis], params.batch)
    return put(b, table, indices, updates, _COMBINERS[params.how], axis, params.batch)


def _rewritten_rows(b: Builder, failed: Value, new: Value, old: Value) -> Value | None:
    """Repeats the scatters that lead from `old` to `new`, if nothing else does, unless `failed`."""
    if new.name == old.name:
        return old
    if not (new.made_by(layout.reshape) or new.made_by(indexing.scatter)):
        return None
    table = _rewritten_rows(b, failed, new.operands[0], old)
    if table is None or (params := new.made_by(indexing.scatter)) is None:
        return table and b.reshape(table, new.dims)
    _, indices, updates = new.operands
    indices = b.map("select", failed, table.dims[params.axis], b.convert(indices, dtypes.int64))
    return _scattered(b, params, table, indices, updates)


def unless_failed(b: Builder, failed: Value, new: Value, old: Value) -> Value:
    """The value that a variable is left with. A write to some rows touches no others."""
    return _rewritten_rows(b, failed, new, old) or b.map("select", failed, old, new)
