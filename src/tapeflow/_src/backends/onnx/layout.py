"""Rules for constants, and for primitives that move or pick elements."""

import math
from collections.abc import Sequence

from tapeflow._src.backends.onnx.builder import Builder, Value, is_fixed
from tapeflow._src.backends.onnx.kernels import working_dtype
from tapeflow._src.backends.onnx.reductions import in_signed_order
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.symbolic_sizes import same
from tapeflow._src.primitives.constants import ConstantParams, IotaParams, SizeParams
from tapeflow._src.primitives.indexing import GatherParams, ScatterParams
from tapeflow._src.primitives.layout import AxisParams, PadParams, PermuteParams, SliceParams


def write_constant(b: Builder, node: Node[ConstantParams]) -> Value:
    return b.constant(node.params.value.array)


def write_size(b: Builder, node: Node[SizeParams]) -> Value:
    return b.cast(b.size(node.params.size), node.params.dtype)


def write_iota(b: Builder, node: Node[IotaParams]) -> Value:
    return b.cast(b.iota(node.params.length), node.params.dtype)


def write_first(b: Builder, node: Node, x: Value, *others: Value) -> Value:
    return x


def write_empty(b: Builder, node: Node, *inputs: Value) -> Value:
    return b.reshape(b.cast(b.sizes([]), node.output.dtype), node.output.dims)


def write_reshape(b: Builder, node: Node, x: Value) -> Value:
    return b.reshape(x, node.output.dims)


def write_broadcast(b: Builder, node: Node, x: Value) -> Value:
    return b.expand(x, node.output.dims)


def write_permute(b: Builder, node: Node[PermuteParams], x: Value) -> Value:
    return b.permute(x, node.params.order)


def write_concat(b: Builder, node: Node[AxisParams], *parts: Value) -> Value:
    return b.op("Concat", *parts, axis=node.params.axis)


def _places(b: Builder, count: int, start: int, step: int) -> Value:
    return b.iota(count) * b.size(step) + b.size(start)


def write_slice(b: Builder, node: Node[SliceParams], x: Value) -> Value:
    cuts = []
    for axis, (count, start, step) in enumerate(zip(*node.params, strict=True)):
        if not is_fixed(step) or step < 1:  # Slice would count a stop of -1 from the end.
            x = b.apply("Gather", x, _places(b, count, start, step), axis=axis)
        elif not same((count, start, step), (node.inputs[0].dims[axis], 0, 1)):
            cuts.append((start, start + count * step, axis, step))
    return b.apply("Slice", x, *map(b.sizes, zip(*cuts, strict=True))) if cuts else x


def padded(b: Builder, x: Value, margins: Sequence[int], fill: complex | bytes = 0) -> Value:
    """`margins` has the number to add before each axis, and then the number after each."""
    if all(same(margin, 0) for margin in margins):
        return x
    return b.apply("Pad", x, b.sizes(margins), b.scalar(fill, working_dtype("Pad", x.dtype)))


def write_pad(b: Builder, node: Node[PadParams], x: Value) -> Value:
    params, dims = node.params, node.inputs[0].dims
    before = list(params.starts)
    for axis, step in enumerate(params.steps):
        if not same(step, 1):
            places, count = _places(b, dims[axis], before[axis], step), dims[axis]
            dims, before[axis] = sizes.replace(dims, axis, params.dims[axis]), 0
            table = b.full(dims, params.fill, x.dtype)
            x = put(b, table, dims, places, count, x, ScatterParams("none", axis, 0))
    after = [whole - start - n for whole, start, n in zip(params.dims, before, dims, strict=True)]
    return padded(b, x, before + after, params.fill)


def _checked(b: Builder, indices: Value, size: int) -> Value:
    """ONNX counts a negative index from the end, so that is made one which it refuses too."""
    indices = b.cast(indices, dtypes.int64)
    return b.where(indices < 0, b.size(size), indices)


def _four_axes(dims: Dims, axis: int, batch: int, length: int) -> Dims:
    """A table's shape as its batch, the axes before `axis`, `length`, and the axes after."""
    return math.prod(dims[:batch]), math.prod(dims[batch:axis]), length, math.prod(dims[axis + 1 :])


def _for_each_element(b: Builder, indices: Value, picked: Dims) -> Value:
    return b.expand(b.reshape(indices, (picked[0], 1, picked[2], 1)), picked)


def write_gather(b: Builder, node: Node[GatherParams], table: Value, indices: Value) -> Value:
    axis, batch, dims = node.params.axis, node.params.batch, node.inputs[0].dims
    indices = _checked(b, indices, dims[axis])
    if not batch:
        return b.apply("Gather", table, indices, axis=axis)
    picked = _four_axes(dims, axis, batch, math.prod(node.inputs[1].dims[batch:]))
    table = b.reshape(table, _four_axes(dims, axis, batch, dims[axis]))
    result = b.apply("GatherElements", table, _for_each_element(b, indices, picked), axis=2)
    return b.reshape(result, node.output.dims)


def put(
    b: Builder,
    table: Value,
    dims: Dims,
    indices: Value,
    count: int,
    updates: Value,
    params: ScatterParams,
) -> Value:
    """Scatters by `count` indices for each of the batch. `params.how` is ONNX's reduction."""
    picked = _four_axes(dims, params.axis, params.batch, count)
    table = b.reshape(table, sizes.replace(picked, 2, dims[params.axis]))
    updates = b.cast(b.reshape(updates, picked), working_dtype("ScatterElements", table.dtype))
    indices = _for_each_element(b, indices, picked)
    result = b.apply("ScatterElements", table, indices, updates, axis=2, reduction=params.how)
    return b.reshape(result, dims)


def _last_updates(b: Builder, indices: Value, updates: Value, picked: Dims, size: int) -> Value:
    """Gives updates of one place the value of the last, since ONNX leaves their order open."""
    rows, count = picked[0], picked[2]
    indices, order = b.reshape(indices, (rows, count)), b.expand(b.iota(count), (rows, count))
    nobody = b.full((rows, size), 0, dtypes.int64)
    last = b.apply("ScatterElements", nobody, indices, order, axis=1, reduction="max")
    winners = _for_each_element(b, b.apply("GatherElements", last, indices, axis=1), picked)
    return b.apply("GatherElements", b.reshape(updates, picked), winners, axis=2)


def write_scatter(
    b: Builder, node: Node[ScatterParams], table: Value, indices: Value, updates: Value
) -> Value:
    params, dims = node.params, node.output.dims
    count = math.prod(node.inputs[1].dims[params.batch :])
    indices = _checked(b, indices, dims[params.axis])
    if params.how == "add":
        return put(b, table, dims, indices, count, updates, params)
    if params.how == "set":
        if not same(count, 1):
            picked = _four_axes(dims, params.axis, params.batch, count)
            updates = _last_updates(b, indices, updates, picked, dims[params.axis])
        return put(b, table, dims, indices, count, updates, params._replace(how="none"))
    result = put(b, in_signed_order(table), dims, indices, count, in_signed_order(updates), params)
    if not table.dtype.is_floating:
        return in_signed_order(result)
    nans = [b.where(b.op("IsNaN", x), x, 0) for x in (table, updates)]
    return result + put(b, nans[0], dims, indices, count, nans[1], params._replace(how="add"))
