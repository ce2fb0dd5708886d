"""The dense ops that take ragged tensors, each with its rule.

An op that meets a composite tensor among its arguments hands the call to it, and a ragged tensor
looks the op up here. That happens in a trace only: an eager call is traced once for each signature,
like any other, so it runs as one program and calls on dense tensors pay nothing.

A rule takes the op, and then the op's arguments by name, with `Nested` for each ragged tensor.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

from tapeflow._src.dispatch.aliases import Axis, DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import Operand, to_tensor, to_tensors
from tapeflow._src.dispatch.op import op as make_op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.sizes import to_axes, to_axis, to_dims, to_shape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops import operators
from tapeflow._src.ops.array import creation, indexing, masks, rearrange, runs, segments, shapes
from tapeflow._src.ops.array.scatter import gather_nd
from tapeflow._src.ops.linalg.matmul import matmul
from tapeflow._src.ops.math import arithmetic, casts, clipping, logical, special
from tapeflow._src.ops.math import reductions as dense
from tapeflow._src.ops.nn import activations, losses
from tapeflow._src.ops.ragged import gathering, joining, nested, padding, reductions, slicing
from tapeflow._src.ops.ragged.broadcasting import aligned
from tapeflow._src.ops.ragged.nested import Nested
from tapeflow._src.ops.ragged.shape import RaggedShape
from tapeflow._src.util.errors import ShapeError

Op: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[..., Nested | Tensor | list[Nested] | RaggedShape]
Argument: TypeAlias = Nested | Operand


def as_nested(value: Argument) -> Nested:
    return value if isinstance(value, Nested) else Nested(to_tensor(value))


def _static(value: Any, what: str) -> Any:
    """An argument that decides the form of a ragged result, as Python data."""
    if isinstance(value, list | tuple):
        return [_static(item, what) for item in value]
    if not isinstance(value, Tensor):
        return value
    if (found := static_value(value)) is None:
        raise ValueError(f"for a ragged tensor, {what} must be known while tracing")
    return found.tolist()


def _on_flat_values(op: Op, **arguments: object) -> Nested:
    """An op that works on the items of its first argument one by one."""
    (first, x), *others = arguments.items()
    if not isinstance(x, Nested) or any(isinstance(other, Nested) for _, other in others):
        raise TypeError(f"only `{first}` may be ragged here")
    return x.with_flat(op(**arguments | {first: x.flat}))


def _broadcasting(op: Op, **arguments: Any) -> Nested:
    """An elementwise op, all of whose arguments but `name` are operands."""
    arguments.pop("name", None)
    flats, partitions = aligned(of_one_dtype(list(arguments.values())))
    return Nested(op(**dict(zip(arguments, flats, strict=True))), partitions)


def _where(
    op: Op, condition: Argument, x: Argument | None = None, y: Argument | None = None, **_: object
) -> Nested | Tensor:
    if x is None and y is None:
        return gathering.true_coordinates(as_nested(condition))
    if x is None or y is None:
        raise ShapeError("give both x and y, or neither")
    flats, partitions = aligned([as_nested(condition), *of_one_dtype([x, y])])
    return Nested(op(*flats), partitions)


def of_one_dtype(values: Sequence[Argument]) -> list[Nested]:
    plain = [x.flat if isinstance(x, Nested) else x for x in values]
    return [
        x if isinstance(x, Nested) else Nested(flat)
        for x, flat in zip(values, to_tensors(*plain), strict=True)
    ]


def _add_n(op: Op, inputs: Sequence[Argument], **_: object) -> Nested:
    terms = of_one_dtype(inputs)
    depth = max(x.depth for x in terms)
    terms = [x.deepened(depth) for x in terms]
    return Nested(op([x.flat for x in terms]), nested.shared_partitions(terms, depth))


def _scalar_mul(op: Op, scalar: TensorLike, x: Nested, **_: object) -> Nested:
    return x.with_flat(op(scalar, x.flat))


def _dropout(op: Op, **arguments: object) -> Nested:
    if arguments.get("noise_shape") is not None:
        raise ValueError("noise_shape is not supported for a ragged tensor")
    return _on_flat_values(op, **arguments)


def _one_hot(op: Op, indices: Nested, axis: IntLike | None = None, **others: object) -> Nested:
    axis = to_axis(-1 if axis is None else _static(axis, "axis"), indices.rank + 1)
    if axis <= indices.depth:
        raise ShapeError("the new axis must come after the ragged ones")
    return indices.with_flat(op(indices.flat, axis=axis - indices.depth, **others))


def _reduction(combine: reductions.Combine, averages: bool = False) -> Rule:
    def rule(
        op: Op, input_tensor: Nested, axis: Axis = None, keepdims: bool = False, **_: object
    ) -> Nested | Tensor:
        x = input_tensor
        x = x.with_flat(reductions.as_float(x.flat)) if averages else x
        if axis is None and not keepdims:
            return op(x.flat)
        axes = to_axes(_static(axis, "axis"), x.rank)
        if len(axes) == x.rank:
            return shapes.reshape(op(x.flat), [1] * x.rank if keepdims else [])
        if all(one > x.depth for one in axes):
            return x.with_flat(op(x.flat, [one - x.depth for one in axes], keepdims))
        return reductions.reduce(x, axes, keepdims, combine)

    return rule


def _count_nonzero(
    op: Op,
    input: Nested,
    axis: Axis = None,
    keepdims: bool | None = None,
    dtype: DTypeLike = dtypes.int64,
    **_: object,
) -> Nested:
    ones = input.with_flat(op(input.flat, []))
    total = _reduction(segments.unsorted_segment_sum)(dense.reduce_sum, ones, axis, bool(keepdims))
    assert isinstance(total, Nested | Tensor)
    counts = as_nested(total)
    return counts.with_flat(_counts_as(counts.flat, dtype, input.flat))


_counts_as = make_op("counts", "counted")(dense.counts_as)


def _segments(
    op: Op, data: Argument, segment_ids: Argument, num_segments: TensorLike, **_: object
) -> Nested:
    ids = as_nested(segment_ids)
    ids = ids.deepened(ids.rank - 1)
    rows = as_nested(data).deepened(ids.depth)
    nested.shared_partitions([rows, ids], ids.depth)
    return reductions.by_segment(rows, ids, runs.as_extent(num_segments), op)


def _softmax(op: Op, logits: Nested, axis: IntLike | None = None, **_: object) -> Nested:
    axis = to_axis(-1 if axis is None else _static(axis, "axis"), logits.rank)
    if axis > logits.depth:
        return logits.with_flat(op(logits.flat, axis - logits.depth))
    return reductions.softmax(logits, axis, logarithm=op is activations.log_softmax)


def _cumsum(op: Op, x: Nested, axis: IntLike = 0, **others: object) -> Nested:
    axis = to_axis(_static(axis, "axis"), x.rank)
    if axis > x.depth:
        return x.with_flat(op(x.flat, axis - x.depth, **others))
    # Differences of one running sum over all rows would lose the digits of the later ones.
    return padding.unpadded(op(padding.to_dense(x), axis, **others), x)


def _gather(
    op: Op,
    params: Argument,
    indices: Argument,
    axis: IntLike | None = None,
    batch_dims: IntLike | None = 0,
    **_: object,
) -> Nested:
    axis, batch = _static(axis, "axis"), _static(batch_dims or 0, "batch_dims")
    return gathering.gather(as_nested(params), as_nested(indices), axis, batch)


def _gather_nd(op: Op, params: Argument, indices: Argument, **others: object) -> Nested:
    if others.get("batch_dims") or others.get("bad_indices_policy") == "IGNORE":
        raise ValueError("for ragged tensors there are no batch_dims, and no index is ignored")
    return gathering.gather_nd(as_nested(params), as_nested(indices))


def _concat(op: Op, values: Nested | Sequence[Argument], axis: IntLike, **_: object) -> Nested:
    if isinstance(values, Nested):
        return values
    return joining.concat(of_one_dtype(values), _static(axis, "axis"))


def _stack(op: Op, values: Nested | Sequence[Argument], axis: int = 0, **_: object) -> Nested:
    parts = [values] if isinstance(values, Nested) else values
    return joining.stack(of_one_dtype(parts), _static(axis, "axis"))


def _split(
    op: Op, value: Nested, num_or_size_splits: Axis, axis: IntLike = 0, **_: object
) -> list[Nested]:
    axis, how = to_axis(_static(axis, "axis"), value.rank), _static(num_or_size_splits, "a split")
    if axis == 0:
        return [nested.take_rows(value, rows) for rows in op(runs.positions(value.items()), how)]
    if (size := value.shape[axis]) is None:
        raise ShapeError(f"axis {axis} cannot be split, since it is ragged or its size is unknown")
    ends = itertools.accumulate(len(part) for part in op(runs.positions(size), how))
    keys = itertools.starmap(slice, itertools.pairwise([0, *ends]))
    return [slicing.subscript(value, (*[slice(None)] * axis, key)) for key in keys]


def _expand_dims(op: Op, input: Nested, axis: IntLike, **_: object) -> Nested:
    return nested.expand_dims(input, to_axis(_static(axis, "axis"), input.rank + 1))


def _squeeze(op: Op, input: Nested, axis: Axis = None, **_: object) -> Nested:
    if axis is None:
        raise ValueError("a ragged tensor can only be squeezed along axes that are named")
    x = input
    for one in reversed(to_axes(_static(axis, "axis"), x.rank)):
        if one > x.depth or not x.partitions:
            x = x.with_flat(op(x.flat, one - x.depth))
            continue
        rows = x.partitions[one - 1] if one else nested.Partition.even(1, x.items())
        nested.check_same_rows(rows.splits, runs.positions(rows.nrows + 1))
        x = x.below(one).under(*x.partitions[: one - 1]) if one else x.below()
    return x


def _tile(op: Op, input: Nested, multiples: Sequence[IntLike], **_: object) -> Nested:
    counts = to_shape(_static(multiples, "multiples"))
    if len(counts) != input.rank:
        raise ShapeError(f"expected {input.rank} multiples, got {list(counts)}")
    return slicing.tile(input, counts)


def _reverse(op: Op, tensor: Nested, axis: Sequence[IntLike], **_: object) -> Nested:
    return slicing.reverse(tensor, to_axes(to_dims(_static(axis, "axis")), tensor.rank))


def _matmul(op: Op, a: Argument, b: Argument, **options: object) -> Nested:
    """Vectors along a dense last axis, times one matrix."""
    plain = not isinstance(b, Nested) and to_tensor(b).ndim == 2
    turned = options.get("transpose_a") or options.get("adjoint_a")
    if not (isinstance(a, Nested) and plain and runs.rank_of(a.flat) > 1) or turned:
        raise TypeError(
            "a ragged tensor must have a dense last axis, and be multiplied by one dense matrix"
        )
    return a.with_flat(op(a.flat, b, **options))


def _shape(op: Op, input: Nested, out_type: DTypeLike | None = None, **_: object) -> RaggedShape:
    x, dtype = input, dtypes.as_dtype(out_type or dtypes.int32)
    outer = [op(x.partitions[0].lengths, dtype)[0]]
    rows = [None if p.uniform is None else to_tensor(p.uniform, dtype) for p in x.partitions]
    return RaggedShape([*outer, *rows, *shapes.unstack(op(x.flat, dtype), x.rank - x.depth)[1:]])


def _size(op: Op, input: Nested, **options: object) -> Tensor:
    return op(input.flat, **options)


def _rank(op: Op, input: Nested, **_: object) -> Tensor:
    return op(input.flat) + input.depth


def _named(module: ModuleType, names: str) -> list[Op]:
    return [getattr(module, name) for name in names.split()]


_UNARY = [
    *_named(arithmetic, "abs cast ceil cos exp expm1 floor log log1p negative reciprocal rint"),
    *_named(arithmetic, "reciprocal_no_nan round rsqrt sigmoid sign sin sqrt square tanh"),
    *_named(arithmetic, "_easy_pow"),
    *_named(special, "acos acosh asin asinh atan atanh cosh sinh tan digamma lgamma log_sigmoid"),
    *_named(special, "bessel_i0 bessel_i0e bessel_i1 bessel_i1e erf erfc erfcinv erfinv ndtri"),
    *_named(special, "softplus softsign"),
    *_named(casts, "angle conj imag real saturate_cast"),
    *_named(logical, "invert is_finite is_inf is_nan logical_not"),
    *_named(creation, "identity ones_like stop_gradient zeros_like"),
    *_named(activations, "elu gelu leaky_relu relu relu6 selu silu"),
    operators.invert_op,
]
_BROADCASTING: list[Op] = [
    *_named(arithmetic, "add subtract multiply divide truediv realdiv floordiv floormod"),
    *_named(arithmetic, "truncatediv truncatemod maximum minimum squared_difference _general_pow"),
    *_named(arithmetic, "divide_no_nan multiply_no_nan xdivy xlogy xlog1py"),
    *_named(arithmetic, "equal not_equal less less_equal greater greater_equal"),
    *_named(special, "atan2 betainc igamma igammac nextafter polygamma zeta"),
    *_named(logical, "logical_and logical_or logical_xor left_shift right_shift"),
    *_named(logical, "bitwise_and bitwise_or bitwise_xor"),
    *_named(operators, "bitwise_and_op bitwise_or_op bitwise_xor_op equal_op not_equal_op"),
    casts.complex,
    clipping.clip_by_value,
    losses.sigmoid_cross_entropy_with_logits,
]
_SEGMENT_OPS = [
    getattr(segments, f"unsorted_segment_{kind}")
    for kind in ("sum", "prod", "max", "min", "mean", "sqrt_n")
]
_BY_OP: dict[Op, Rule] = {
    **dict.fromkeys(_UNARY, _on_flat_values),
    **dict.fromkeys(_BROADCASTING, _broadcasting),
    **dict.fromkeys(_SEGMENT_OPS, _segments),
    dense.reduce_sum: _reduction(segments.unsorted_segment_sum),
    dense.reduce_prod: _reduction(segments.unsorted_segment_prod),
    dense.reduce_max: _reduction(segments.unsorted_segment_max),
    dense.reduce_min: _reduction(segments.unsorted_segment_min),
    dense.reduce_any: _reduction(reductions.any_true),
    dense.reduce_all: _reduction(reductions.all_true),
    dense.reduce_mean: _reduction(reductions.mean, averages=True),
    dense.reduce_variance: _reduction(reductions.variance, averages=True),
    dense.reduce_std: _reduction(reductions.std, averages=True),
    dense.reduce_logsumexp: _reduction(reductions.logsumexp),
    dense.reduce_euclidean_norm: _reduction(reductions.euclidean_norm),
    dense.count_nonzero: _count_nonzero,
    dense.cumsum: _cumsum,
    activations.softmax: _softmax,
    activations.log_softmax: _softmax,
    activations._dropout: _dropout,
    arithmetic._add_n: _add_n,
    arithmetic.scalar_mul: _scalar_mul,
    creation.one_hot: _one_hot,
    masks.where: _where,
    indexing.gather: _gather,
    gather_nd: _gather_nd,
    matmul: _matmul,
    rearrange.reverse: _reverse,
    rearrange.tile: _tile,
    shapes.concat: _concat,
    shapes.stack: _stack,
    shapes.split: _split,
    shapes.expand_dims: _expand_dims,
    shapes.squeeze: _squeeze,
    shapes.shape: _shape,
    shapes.size: _size,
    shapes.rank: _rank,
}
# By the Python function that each op was made from, which is what a staged op knows of itself.
RULES: dict[Op, Rule] = {
    inspect.unwrap(op): functools.partial(rule, op) for op, rule in _BY_OP.items()
}
