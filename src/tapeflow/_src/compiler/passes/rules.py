"""Local simplifications. Each looks at one call and the nodes that made its operands."""

import math
from typing import Any

import numpy as np

from tapeflow._src.compiler.passes.rewriting import made_by, rule
from tapeflow._src.ir.interpreter import run_reference
from tapeflow._src.ir.sizes import replace
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import div, mul, mul_no_nan, neg, sub
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import Cast, Elementwise, add, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import broadcast, concat, pad, permute, reshape
from tapeflow._src.primitives.reductions import Extremum, reduce_prod, reduce_sum
from tapeflow._src.primitives.transcendental import power
from tapeflow._src.primitives.windows import Window, overlap_add, windows
from tapeflow._src.util.errors import OpError


def uniform_value(x: Any) -> Any:
    """The value that every element of `x` is known to have, or None."""
    if spread := made_by(x, broadcast):
        x = spread.inputs[0]
    node = x.node
    if node is None or node.primitive is not constant or x.type.size != 1:
        return None
    return node.params.value.array.ravel()[0]


def _result_dims(primitive: Any, params: Any, *inputs: Any) -> Any:
    return primitive.infer([x.type for x in inputs], params).dims


@rule(Elementwise, Cast, sub, select)
def fold_scalars(primitive: Any, params: Any, *inputs: Any) -> Any:
    if any(x.dims or uniform_value(x) is None for x in inputs):
        return None
    result = primitive.infer([x.type for x in inputs], params)
    arrays = [x.node.params.value.array for x in inputs]
    try:
        return constant(run_reference(primitive, arrays, params, [result])[0])
    except OpError:
        return None  # It must fail when it runs, if it ever does.


@rule(Elementwise, Cast, sub, select)
def compute_before_broadcasting(primitive: Any, params: Any, *inputs: Any) -> Any:
    sources = [made_by(x, broadcast) for x in inputs]
    if not any(sources):
        return None
    dims = _result_dims(primitive, params, *inputs)
    small = [node.inputs[0] if node else x for x, node in zip(inputs, sources, strict=True)]
    return broadcast(primitive.bind(*small, params=params), dims) if 0 not in dims else None


@rule(add, sub, mul, mul_no_nan, div)
def drop_neutral_operands(primitive: Any, params: Any, x: Any, y: Any) -> Any:
    neutral = 0 if primitive in (add, sub) else 1
    for kept, other in [(x, y)] if primitive in (sub, div) else [(x, y), (y, x)]:
        if uniform_value(other) == neutral:
            return broadcast(kept, _result_dims(primitive, params, x, y))
    return None


@rule(mul_no_nan)
def chain_of_a_known_factor(_: Any, params: Any, x: Any, y: Any) -> Any:
    for value in map(uniform_value, (x, y)):
        if value == 0:
            return layout.full(_result_dims(mul_no_nan, params, x, y), 0, x.dtype)
        if value is not None and np.isfinite(value):
            return mul(x, y)
    return mul(x, y) if x is y else None


@rule(neg)
def double_negation(_: Any, params: Any, x: Any) -> Any:
    inner = made_by(x, neg)
    return inner and inner.inputs[0]


@rule(power)
def small_power(_: Any, params: Any, x: Any, y: Any) -> Any:
    exponent = uniform_value(y)
    if y.dims or exponent not in (1, 2, 3):
        return None
    return x if exponent == 1 else mul(x, x) if exponent == 2 else mul(mul(x, x), x)


@rule(select)
def known_condition(_: Any, params: Any, condition: Any, x: Any, y: Any) -> Any:
    value = uniform_value(condition)
    if value is None:
        return None
    return broadcast(x if value else y, _result_dims(select, params, condition, x, y))


@rule(reshape, permute, layout.slice, windows)
def layout_of_a_uniform_value(primitive: Any, params: Any, x: Any) -> Any:
    source = made_by(x, broadcast)
    scalar = source.inputs[0] if source else x
    if scalar.dims or not (source or uniform_value(x) is not None):
        return None
    return broadcast(scalar, _result_dims(primitive, params, x))


@rule(reshape, broadcast)
def repeated_reshape_or_broadcast(primitive: Any, params: Any, x: Any) -> Any:
    dims = params.dims
    inner = made_by(x, primitive)
    return primitive(inner.inputs[0], dims) if inner else x if x.dims == dims else None


@rule(broadcast)
def broadcast_that_repeats_nothing(_: Any, params: Any, x: Any) -> Any:
    dims = params.dims
    return reshape(x, dims) if x.dims and x.type.size == math.prod(dims) else None


@rule(permute)
def repeated_or_trivial_permute(_: Any, params: Any, x: Any) -> Any:
    order = params.order
    if inner := made_by(x, permute):
        return permute(inner.inputs[0], [inner.params.order[axis] for axis in order])
    moving = [axis for axis in order if x.dims[axis] != 1]
    return reshape(x, [x.dims[axis] for axis in order]) if moving == sorted(moving) else None


@rule(layout.slice)
def slice_of_one_part(_: Any, params: Any, x: Any) -> Any:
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


@rule(layout.slice)
def slice_that_undoes_a_pad(_: Any, params: Any, x: Any) -> Any:
    dims, starts, steps = params.dims, params.starts, params.steps
    padded = made_by(x, pad)
    region = padded and (padded.inputs[0].dims, padded.params.starts, padded.params.steps)
    return padded.inputs[0] if region == (dims, starts, steps) else None


@rule(concat)
def concat_of_concats(_: Any, params: Any, *parts: Any) -> Any:
    axis = params.axis

    def pieces(x: Any) -> Any:
        inner = made_by(x, concat)
        return inner.inputs if inner and inner.params.axis == axis else [x]

    flat = [piece for part in parts for piece in pieces(part)]
    return concat(flat, axis) if len(parts) < len(flat) <= 16 else None


def _padded_run(x: Any) -> tuple[int, int, Any] | None:
    """(axis, start, inner) if `x` is `inner` with zeros before or after it along one axis."""
    node = made_by(x, pad)
    if not node or node.params.fill != 0 or set(node.params.steps) != {1}:
        return None
    axes = [axis for axis, n in enumerate(node.inputs[0].dims) if n != x.dims[axis]]
    return (axes[0], node.params.starts[axes[0]], node.inputs[0]) if len(axes) == 1 else None


@rule(add)
def sum_of_adjacent_pads(_: Any, params: Any, x: Any, y: Any) -> Any:
    """The gradient of a split is a concatenation."""
    a, b = _padded_run(x), _padded_run(y)
    if not a or not b or a[0] != b[0] or x.dims != y.dims:
        return None
    (axis, start, first), (_, next_start, second) = (a, b) if a[1] <= b[1] else (b, a)
    starts = replace((0,) * len(x.dims), axis, start)
    if start == next_start and first.dims == second.dims:
        return pad(add(first, second), x.dims, starts)
    adjacent = start + first.dims[axis] == next_start
    return pad(concat([first, second], axis), x.dims, starts) if adjacent else None


@rule(add)
def add_scattered_rows_in_place(_: Any, params: Any, x: Any, y: Any) -> Any:
    """So that accumulating the gradient of a gather costs the rows touched, not the table."""
    for total, share in ((x, y), (y, x)):
        node = made_by(share, scatter)
        sparse = node and node.params.how == "add" and uniform_value(node.inputs[0]) == 0
        if sparse and x.dims == y.dims:
            return scatter.bind(total, *node.inputs[1:], params=node.params)
    return None


@rule(gather)
def gather_at_known_places(_: Any, params: Any, table: Any, indices: Any) -> Any:
    axis, batch = params.axis, params.batch
    if batch:
        return None
    if made_by(indices, iota) and indices.dims[0] <= min(table.dims[axis], indices.dtype.max):
        return layout.narrow(table, axis, 0, indices.dims[0])
    index = uniform_value(indices)
    if indices.dims or index is None or not 0 <= index < table.dims[axis]:
        return None
    return reshape(layout.narrow(table, axis, int(index), 1), replace(table.dims, axis))


@rule(reduce_sum, reduce_prod, Extremum)
def reduction_of_one_element(primitive: Any, params: Any, x: Any) -> Any:
    axes = params.axes
    if any(x.dims[axis] != 1 for axis in axes):
        return None
    return reshape(x, _result_dims(primitive, params, x))


def _takes_single_elements(window: Window, dims: Any) -> tuple[Any, ...] | None:
    """The slice that windows of one element amount to."""
    if set(window.sizes) != {1}:
        return None
    before, after = (1,) * window.axis, (1,) * (len(dims) - window.stop)
    picked = (*dims[: window.axis], *window.counts(dims), *dims[window.stop :])
    return picked, (0,) * len(dims), (*before, *window.strides, *after)


@rule(windows)
def windows_of_one_element(_: Any, params: Any, x: Any) -> Any:
    window = params.window
    region = _takes_single_elements(window, x.dims)
    return region and reshape(layout.slice(x, *region), _result_dims(windows, params, x))


@rule(overlap_add)
def overlap_of_one_element(_: Any, params: Any, x: Any) -> Any:
    window, dims = params.window, params.dims
    region = _takes_single_elements(window, dims)
    return region and pad(reshape(x, region[0]), dims, *region[1:])
