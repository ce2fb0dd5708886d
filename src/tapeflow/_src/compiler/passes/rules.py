"""Local simplifications. Each looks at one call and the nodes that made its operands.

rule_table.py says which primitives each one is tried on, and in what order.
"""

import math
from collections.abc import Sequence

import numpy as np

from tapeflow._src.compiler.passes.matching import checked_indices, elements, made_by, uniform_value
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import NoParams, Params, Symbol
from tapeflow._src.ir.interpreter import run_reference
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.sizes import Dims, replace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, less, mul, mul_no_nan, neg, sub
from tapeflow._src.primitives.constants import constant, iota, size_constant
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import GatherParams, scatter
from tapeflow._src.primitives.layout import broadcast, concat, pad, permute, reshape
from tapeflow._src.primitives.reductions import ReduceParams
from tapeflow._src.primitives.windows import (
    OverlapParams,
    Window,
    WindowsParams,
    windows,
)
from tapeflow._src.util.errors import OpError

_SHORT_RUN = 16  # A scatter costs about so many times more for each element than a sum does.


def _result_type(primitive: Primitive[Params], params: Params, *inputs: Tensor) -> TensorType:
    result = primitive.infer([x.type for x in inputs], params)
    assert isinstance(result, TensorType), "rules are for primitives with one result"
    return result


def fold_scalars(primitive: Primitive[Params], params: Params, *inputs: Symbol) -> Tensor | None:
    for x in inputs:
        if x.dims or uniform_value(x) is None:
            return None
    result = _result_type(primitive, params, *inputs)
    arrays = [x.node.params.value.array for x in inputs if x.node]
    try:
        return constant(run_reference(primitive, arrays, params, [result])[0])
    except OpError:
        return None  # It must fail when it runs, if it ever does.


def compute_before_broadcasting(
    primitive: Primitive[Params], params: Params, *inputs: Symbol
) -> Tensor | None:
    sources = [x.node and x.node.primitive is broadcast and made_by(x, broadcast) for x in inputs]
    if not any(sources):
        return None
    dims = _result_type(primitive, params, *inputs).dims
    small = [node.inputs[0] if node else x for x, node in zip(inputs, sources, strict=True)]
    return broadcast(primitive.bind(*small, params=params), dims) if 0 not in dims else None


def drop_neutral_operands(
    primitive: Primitive[NoParams], params: NoParams, x: Symbol, y: Symbol
) -> Tensor | None:
    neutral = 0 if primitive in (add, sub) else 1
    for kept, other in ((x, y),) if primitive in (sub, div) else ((x, y), (y, x)):
        if uniform_value(other) == neutral:
            return broadcast(kept, _result_type(primitive, params, x, y).dims)
    return None


def mul_by_a_known_factor(_: Primitive, params: NoParams, x: Symbol, y: Symbol) -> Tensor | None:
    """`mul_no_nan` differs from `mul` only where a zero meets an infinity or a NaN."""
    for value in map(uniform_value, (x, y)):
        if value == 0:
            return layout.full(_result_type(mul_no_nan, params, x, y).dims, 0, x.dtype)
        if value is not None and np.isfinite(value):
            return mul(x, y)
    return mul(x, y) if x is y else None


def double_negation(_: Primitive, params: NoParams, x: Symbol) -> Tensor | None:
    inner = made_by(x, neg)
    return inner.inputs[0] if inner else None


def small_power(_: Primitive, params: NoParams, x: Symbol, y: Symbol) -> Tensor | None:
    exponent = uniform_value(y)
    if y.dims or exponent not in (1, 2, 3):
        return None
    return x if exponent == 1 else mul(x, x) if exponent == 2 else mul(mul(x, x), x)


def known_condition(
    _: Primitive, params: NoParams, condition: Symbol, x: Symbol, y: Symbol
) -> Tensor | None:
    value = uniform_value(condition)
    if value is None:
        return None
    return broadcast(x if value else y, _result_type(select, params, condition, x, y).dims)


def layout_of_a_uniform_value(
    primitive: Primitive[Params], params: Params, x: Symbol
) -> Tensor | None:
    source = made_by(x, broadcast)
    scalar = source.inputs[0] if source else x
    if scalar.dims or not (source or uniform_value(x) is not None):
        return None
    return broadcast(scalar, _result_type(primitive, params, x).dims)


def repeated_reshape_or_broadcast(
    primitive: Primitive[layout.ShapeParams], params: layout.ShapeParams, x: Symbol
) -> Tensor | None:
    inner = made_by(x, primitive)
    source = inner.inputs[0] if inner else x
    if source.dims == params.dims:
        return source
    return primitive.bind(source, params=params) if inner else None


def broadcast_that_repeats_nothing(
    _: Primitive, params: layout.ShapeParams, x: Symbol
) -> Tensor | None:
    dims = params.dims
    return reshape(x, dims) if x.dims and x.type.size == math.prod(dims) else None


def repeated_or_trivial_permute(
    _: Primitive, params: layout.PermuteParams, x: Symbol
) -> Tensor | None:
    order = params.order
    if inner := made_by(x, permute):
        return permute(inner.inputs[0], [inner.params.order[axis] for axis in order])
    moving = [axis for axis in order if x.dims[axis] != 1]
    return reshape(x, [x.dims[axis] for axis in order]) if moving == sorted(moving) else None


def slice_of_one_part(_: Primitive, params: layout.SliceParams, x: Symbol) -> Tensor | None:
    dims, starts, steps = params.dims, params.starts, params.steps
    joined = made_by(x, concat)
    if not joined or steps[axis := joined.params.axis] != 1:
        return None
    start = starts[axis]
    for part in joined.inputs:
        if start >= 0 and start + dims[axis] <= part.dims[axis]:
            return layout.slice(part, dims, replace(starts, axis, start), steps)
        start -= part.dims[axis]
    return None


def element_of_a_shape(_: Primitive, params: layout.SliceParams, x: Symbol) -> Tensor | None:
    """Makes a constant of `tf.shape(x)[i]`, so that masks and scales made of it are known."""
    if params.dims != (1,) or not x.dtype.is_integer:
        return None
    if (node := made_by(x, cast)) and made_by(node.inputs[0], constant, concat):
        return cast(layout.slice.bind(node.inputs[0], params=params), x.dtype)
    if (known := made_by(x, constant)) and type(start := params.starts[0]) is int:
        return layout.full((1,), known.params.value.array[start].item(), x.dtype)
    return None


def running_count(_: Primitive, params: layout.AxisParams, x: Symbol) -> Tensor | None:
    """A running sum of ones is how Keras spells the positions in a causal mask."""
    if not x.dtype.is_integer or uniform_value(x) != 1:
        return None
    counts = add(cast(iota(x.dims[params.axis], dtypes.int64), x.dtype), 1)
    return broadcast(
        reshape(counts, replace((1,) * len(x.dims), params.axis, *counts.dims)), x.dims
    )


def slice_that_undoes_a_pad(_: Primitive, params: layout.SliceParams, x: Symbol) -> Tensor | None:
    padded = made_by(x, pad)
    if not padded or padded.inputs[0].dims != params.dims:
        return None
    same = padded.params.starts == params.starts and padded.params.steps == params.steps
    return padded.inputs[0] if same else None


def concat_of_concats(_: Primitive, params: layout.AxisParams, *parts: Symbol) -> Tensor | None:
    axis = params.axis

    def pieces(x: Symbol) -> Sequence[Symbol]:
        inner = made_by(x, concat)
        return inner.inputs if inner and inner.params.axis == axis else [x]

    flat = [piece for part in parts for piece in pieces(part)]
    return concat(flat, axis) if len(parts) < len(flat) <= 16 else None


def _padded_run(x: Symbol) -> tuple[int, int, Symbol] | None:
    """(axis, start, inner) if `x` is `inner` with zeros before or after it along one axis."""
    node = made_by(x, pad)
    if not node or node.params.fill != 0 or set(node.params.steps) != {1}:
        return None
    axes = [axis for axis, n in enumerate(node.inputs[0].dims) if n != x.dims[axis]]
    return (axes[0], node.params.starts[axes[0]], node.inputs[0]) if len(axes) == 1 else None


def sum_of_adjacent_pads(_: Primitive, params: NoParams, x: Symbol, y: Symbol) -> Tensor | None:
    """The gradient of a split is a concatenation."""
    if not (a := _padded_run(x)) or not (b := _padded_run(y)) or a[0] != b[0] or x.dims != y.dims:
        return None
    axis = a[0]
    (start, first), (next_start, second) = (a[1:], b[1:]) if a[1] <= b[1] else (b[1:], a[1:])
    starts = replace((0,) * len(x.dims), axis, start)
    if start == next_start and first.dims == second.dims:
        return pad(add(first, second), x.dims, starts)
    adjacent = start + first.dims[axis] == next_start
    return pad(concat([first, second], axis), x.dims, starts) if adjacent else None


def add_scattered_rows_in_place(
    _: Primitive, params: NoParams, x: Symbol, y: Symbol
) -> Tensor | None:
    """So that accumulating the gradient of a gather at one index costs a row, not the table."""
    for total, sparse in ((x, y), (y, x)):
        node = made_by(sparse, scatter)
        if not node or node.params.how != "add":
            continue
        start, indices, rows = node.inputs
        if uniform_value(start) != 0 or x.dims != y.dims:
            continue
        if math.prod(indices.dims[node.params.batch :]) == 1:
            return scatter.bind(total, indices, rows, params=node.params)
    return None


def sum_of_one_hot_rows(_: Primitive, params: ReduceParams, x: Symbol) -> Tensor | None:
    """The gradient of picking one entry of each row, which a softmax's own then sums again."""
    negated = made_by(x, neg)
    node = made_by(negated.inputs[0] if negated else x, scatter)
    if not node or node.params.how != "add" or tuple(params.axes) != (node.params.axis,):
        return None
    start, indices, picked = node.inputs
    axis, batch = node.params.axis, node.params.batch
    if not batch or any(size != 1 for size in indices.dims[batch:]) or uniform_value(start) != 0:
        return None
    length, dims = start.dims[axis], start.dims[:axis] + start.dims[axis + 1 :]
    places = reshape(checked_indices(indices, length), dims[:batch] + (1,) * (len(dims) - batch))
    within = less(places, size_constant(length, dtypes.int64))  # So that the check stays.
    return select(within, reshape(neg(picked) if negated else picked, dims), 0)


def add_padded_rows_in_place(_: Primitive, params: NoParams, x: Symbol, y: Symbol) -> Tensor | None:
    """So that adding the gradient of a short slice to a running total costs the slice alone."""
    run = _padded_run(y) if x.node is None and x.dims == y.dims else None
    if not run or _SHORT_RUN * elements(run[2]) > elements(x):
        return None
    axis, start, rows = run
    return scatter(x, add(iota(rows.dims[axis], dtypes.int64), start), rows, "add", axis)


def gather_at_known_places(
    _: Primitive, params: GatherParams, table: Symbol, indices: Symbol
) -> Tensor | None:
    axis, batch = params.axis, params.batch
    if batch:
        return None
    if made_by(indices, iota) and indices.dims[0] <= min(table.dims[axis], indices.dtype.max):
        return layout.narrow(table, axis, 0, indices.dims[0])
    index = uniform_value(indices)
    if indices.dims or index is None or not 0 <= index.item() < table.dims[axis]:
        return None
    return reshape(layout.narrow(table, axis, index.item(), 1), replace(table.dims, axis))


def reduction_of_one_element(
    primitive: Primitive[ReduceParams], params: ReduceParams, x: Symbol
) -> Tensor | None:
    axes = params.axes
    if any(x.dims[axis] != 1 for axis in axes):
        return None
    return reshape(x, _result_type(primitive, params, x).dims)


def sum_of_zeros(
    primitive: Primitive[ReduceParams], params: ReduceParams, x: Symbol
) -> Tensor | None:
    return layout.zeros(_result_type(primitive, params, x)) if uniform_value(x) == 0 else None


def _takes_single_elements(window: Window, dims: Dims) -> layout.SliceParams | None:
    """The slice that windows of one element amount to."""
    if set(window.sizes) != {1}:
        return None
    before, after = (1,) * window.axis, (1,) * (len(dims) - window.stop)
    picked = (*dims[: window.axis], *window.counts(dims), *dims[window.stop :])
    return layout.SliceParams(picked, (0,) * len(dims), (*before, *window.strides, *after))


def windows_of_one_element(_: Primitive, params: WindowsParams, x: Symbol) -> Tensor | None:
    if not (region := _takes_single_elements(params.window, x.dims)):
        return None
    picked = layout.slice(x, region.dims, region.starts, region.steps)
    return reshape(picked, _result_type(windows, params, x).dims)


def overlap_of_one_element(_: Primitive, params: OverlapParams, x: Symbol) -> Tensor | None:
    if not (region := _takes_single_elements(params.window, params.dims)):
        return None
    return pad(reshape(x, region.dims), params.dims, region.starts, region.steps)
