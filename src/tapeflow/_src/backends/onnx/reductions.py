"""Rules for reductions, running totals and sorting."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.backends.onnx import functions
from tapeflow._src.backends.onnx.builder import Builder, Value, declared_shape, is_fixed
from tapeflow._src.backends.onnx.kernels import HALVES
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.types import TensorType
from tapeflow._src.primitives.cumulative import cumprod
from tapeflow._src.primitives.layout import AxisParams
from tapeflow._src.primitives.reductions import ReduceParams, Reduction, reduce_max
from tapeflow._src.primitives.sorting import SortParams

_SHORT_SUM = 4096  # Added one by one in float32, this many terms keep about five digits.


def in_signed_order(x: Value) -> Value:
    """Flips the top bit of a uint64, so that it compares rightly as an int64. It undoes itself."""
    if x.dtype is not dtypes.uint64:
        return x
    return x.builder.op("BitwiseXor", x, x.builder.constant(np.array(1 << 63, np.uint64)))


def _reduced(b: Builder, operator: str, x: Value, axes: Sequence[int]) -> Value:
    return b.apply(operator, x, b.sizes(axes), keepdims=0)


def _neutral(b: Builder, node: Node) -> Value:
    assert isinstance(node.primitive, Reduction)
    dtype = node.output.dtype
    return b.constant(np.array(node.primitive.neutral(dtype), dtype.numpy))


def _rows(b: Builder, node: Node[ReduceParams], x: Value) -> tuple[Value, TensorType]:
    """The reduced axes as one last axis, which starts with the neutral element."""
    axes, dims, kept = node.params.axes, node.inputs[0].dims, node.output.dims
    x = b.permute(x, [*(axis for axis in range(len(dims)) if axis not in axes), *axes])
    count = math.prod(dims[axis] for axis in axes)
    start = b.expand(_neutral(b, node), (*kept, 1))
    rows = b.op("Concat", start, b.reshape(x, (*kept, count)), axis=-1)
    return rows, TensorType(x.dtype, (*kept, count + 1))


def _last(b: Builder, x: Value) -> Value:
    return b.apply("Gather", x, b.size(-1), axis=-1)


def _for_summing(b: Builder, x: Value, count: int) -> Value:
    """ONNX Runtime adds terms one by one, which in float32 is off by percents after millions."""
    is_short = is_fixed(count) and count <= _SHORT_SUM
    return b.cast(x, dtypes.float64) if x.dtype.is_floating and not is_short else x


def write_sum(b: Builder, node: Node[ReduceParams], x: Value) -> Value:
    if x.dtype.is_floating:
        axes = node.params.axes
        terms = _for_summing(b, x, math.prod(node.inputs[0].dims[axis] for axis in axes))
        return b.cast(_reduced(b, "ReduceSum", terms, axes), x.dtype)
    # ONNX Runtime reduces integers through floats, which neither wrap around nor hold 64 bits.
    return _last(b, b.apply("CumSum", _rows(b, node, x)[0], b.size(-1)))


def write_product(b: Builder, node: Node[ReduceParams], x: Value) -> Value:
    if x.dtype.is_floating:
        return _reduced(b, "ReduceProd", x, node.params.axes)
    rows, rows_type = _rows(b, node, x)
    return _last(b, _scan(b, rows, rows_type, len(rows_type.dims) - 1, Value.__mul__))


def write_extremum(b: Builder, node: Node[ReduceParams], x: Value) -> Value:
    operator, axes = "ReduceMax" if node.primitive is reduce_max else "ReduceMin", node.params.axes
    if x.dtype.is_bool:
        rows, rows_type = _rows(b, node, x)
        return _reduced(b, operator, rows, [len(rows_type.dims) - 1])
    if x.dtype.is_integer:
        rows, rows_type = _rows(b, node, x)
        last = [len(rows_type.dims) - 1]
        return in_signed_order(_reduced(b, operator, in_signed_order(rows), last))
    # Runtimes differ on whether an extremum skips NaN, and on no sum.
    nans = _reduced(b, "ReduceSum", b.where(b.op("IsNaN", x), x, 0), axes)
    return _reduced(b, operator, x, axes) + nans


def write_cumsum(b: Builder, node: Node[AxisParams], x: Value) -> Value:
    terms = _for_summing(b, x, node.output.dims[node.params.axis])
    return b.cast(b.apply("CumSum", terms, b.size(node.params.axis)), x.dtype)


def _scan(
    b: Builder, x: Value, like: TensorType, axis: int, combine: Callable[[Value, Value], Value]
) -> Value:
    """A running total, by a loop that combines elements 1, 2, 4... places apart."""
    length, shape = b.size(like.dims[axis]), declared_shape(like)
    step, more, distance, total = map(b.fresh, (dtypes.int64, dtypes.bool, dtypes.int64, x.dtype))

    def part(start: Value, stop: Value) -> Value:
        ends = (b.reshape(end, [1]) for end in (start, stop))
        return b.apply("Slice", total, *ends, b.sizes([axis]))

    def double() -> list[Value]:
        later = combine(part(b.size(0), length - distance), part(distance, length))
        result = b.op("Concat", part(b.size(0), distance), later, axis=axis)
        return [distance * 2 < length, distance * 2, result]

    inputs = [(step, ()), (more, ()), (distance, ()), (total, shape)]
    body = b.graph(inputs, double, [(), (), shape])
    return b.emit("Loop", [None, length > 1, b.size(1), x], [dtypes.int64, x.dtype], body=body)[1]


def _log_add_exp(x: Value, y: Value) -> Value:
    b = x.builder
    gap = b.where(x.equals(y), 0, abs(x - y))  # Equal infinities have no difference.
    return b.op("Max", x, y) + functions.log1p(b, b.op("Exp", -gap))


def write_scan(b: Builder, node: Node[AxisParams], x: Value) -> Value:
    combine = Value.__mul__ if node.primitive is cumprod else _log_add_exp
    wide = b.cast(x, dtypes.float32) if x.dtype in HALVES else x
    return b.cast(_scan(b, wide, node.output.type, node.params.axis, combine), x.dtype)


def write_argsort(b: Builder, node: Node[SortParams], x: Value) -> Value:
    """TopK keeps ties in order, but has no place for NaN, so a second pass moves those."""
    count, largest = b.sizes(node.output.dims[-1:]), int(node.params.descending)

    def order(keys: Value) -> Value:
        return b.emit("TopK", [keys, count], [keys.dtype, dtypes.int64], largest=largest)[1]

    if not x.dtype.is_floating:
        return order(b.cast(in_signed_order(x), dtypes.int64))
    x = b.cast(x, dtypes.float32) if x.dtype in HALVES else x
    nan = b.op("IsNaN", x)
    first = order(b.where(nan, 0, x))
    second = order(b.apply("GatherElements", b.cast(nan, dtypes.int32), first, axis=-1))
    return b.apply("GatherElements", first, second, axis=-1)
