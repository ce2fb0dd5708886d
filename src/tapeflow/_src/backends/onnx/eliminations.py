"""Rules for linear systems and determinants, as loops over the columns of the matrices."""

import math
from collections.abc import Callable, Sequence

from tapeflow._src.backends.onnx.builder import Builder, Shape, Value, declared_shape
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import TensorType
from tapeflow._src.primitives.solvers import SINGULAR, TriangleParams

_ROWS, _COLUMNS = -2, -1


def _repeat(
    b: Builder,
    count: int,
    advance: Callable[..., list[Value]],
    start: Sequence[Value],
    dims: Sequence[Dims],
) -> list[Value]:
    """A loop of `advance(step, *state)`, whose state keeps the shapes `dims`."""
    step, more = b.fresh(dtypes.int64), b.fresh(dtypes.bool)
    state = [b.fresh(x.dtype) for x in start]
    shapes: list[Shape] = [(), *(declared_shape(TensorType(dtypes.bool, d)) for d in dims)]
    inputs = [(step, ()), *zip([more, *state], shapes, strict=True)]
    body = b.graph(inputs, lambda: [more, *advance(step, *state)], shapes)
    operands = [b.size(count), b.scalar(True, dtypes.bool), *start]
    return b.emit("Loop", operands, [x.dtype for x in start], body=body)


def _line(b: Builder, x: Value, position: Value, axis: int) -> Value:
    """One row or column of each matrix, which keeps its axis."""
    return b.apply("Gather", x, b.reshape(position, [1]), axis=axis)


def _row_numbers(b: Builder, n: int) -> Value:
    return b.reshape(b.iota(n), (n, 1))


def _diagonal(b: Builder, x: Value, dims: Dims) -> Value:
    places = b.expand(_row_numbers(b, dims[_ROWS]), (*dims[:-1], 1))
    return b.reshape(b.apply("GatherElements", x, places, axis=_COLUMNS), dims[:-1])


def _eliminated(b: Builder, matrix: Value, dims: Dims) -> tuple[Value, Value]:
    """Gaussian elimination with partial pivoting: the upper triangle, and the sign of the swaps.

    What it leaves below the diagonal has no meaning.
    """
    batch, rows = dims[:-2], _row_numbers(b, dims[_ROWS])

    def advance(k: Value, x: Value, sign: Value) -> list[Value]:
        column = _line(b, x, k, _COLUMNS)
        weights = b.where(rows < k, -1, b.where(b.op("IsNaN", column), math.inf, abs(column)))
        (best,) = b.emit("ArgMax", [weights], [dtypes.int64], axis=len(batch))
        places = b.expand(best, (*batch, 1, dims[_COLUMNS]))
        chosen = b.apply("GatherElements", x, places, axis=_ROWS)
        x = b.where(rows.equals(k), chosen, b.where(rows.equals(best), _line(b, x, k, _ROWS), x))
        pivot = _line(b, chosen, k, _COLUMNS)
        factors = _line(b, x, k, _COLUMNS) / b.where(pivot.equals(0), 1, pivot)
        return [b.where(rows > k, x - factors * chosen, x), b.where(best.equals(k), sign, -sign)]

    start = [matrix, b.full((*batch, 1, 1), 1, matrix.dtype)]
    upper, sign = _repeat(b, dims[_ROWS], advance, start, [dims, (*batch, 1, 1)])
    return upper, b.reshape(sign, batch)


def _substituted(b: Builder, triangle: Value, right: Value, dims: Dims, lower: bool) -> Value:
    """Solves with one triangle of a matrix, for a right side of shape `dims`."""
    rows = _row_numbers(b, dims[_ROWS])

    def advance(step: Value, x: Value) -> list[Value]:
        k = step if lower else b.size(dims[_ROWS] - 1) - step
        column = _line(b, triangle, k, _COLUMNS)
        found = _line(b, x, k, _ROWS) / _line(b, column, k, _ROWS)
        x = b.where(rows > k if lower else rows < k, x - column * found, x)
        return [b.where(rows.equals(k), found, x)]

    return _repeat(b, dims[_ROWS], advance, [right], [dims])[0]


def write_solve(b: Builder, node: Node, matrix: Value, right: Value) -> Value:
    *batch, n, count = node.output.dims
    dims = (*batch, n, n + count)
    upper, _ = _eliminated(b, b.op("Concat", matrix, right, axis=_COLUMNS), dims)
    b.keep(b.failure(_diagonal(b, upper, dims).equals(0), SINGULAR))
    right = b.apply("Slice", upper, b.sizes([n]), b.sizes([n + count]), b.sizes([_COLUMNS]))
    return _substituted(b, upper, right, node.output.dims, lower=False)


def write_triangular_solve(
    b: Builder, node: Node[TriangleParams], triangle: Value, right: Value
) -> Value:
    dims, (lower, adjoint) = node.output.dims, node.params
    if adjoint:
        triangle = b.permute(triangle, [*range(len(dims) - 2), len(dims) - 1, len(dims) - 2])
    return _substituted(b, triangle, right, dims, lower != adjoint)


def _pivots(b: Builder, matrix: Value, dims: Dims) -> tuple[Value, Value, Value]:
    """The numbers whose product is the determinant, the axis that they lie along, and a sign."""
    upper, sign = _eliminated(b, matrix, dims)
    return _diagonal(b, upper, dims), b.sizes([len(dims) - 2]), sign


def write_log_determinant(b: Builder, node: Node, matrix: Value) -> list[Value]:
    pivots, axis, sign = _pivots(b, matrix, node.inputs[0].dims)
    signs = b.where(b.op("IsNaN", pivots), pivots, b.op("Sign", pivots))
    return [
        sign * b.apply("ReduceProd", signs, axis, keepdims=0),
        b.apply("ReduceSum", b.op("Log", abs(pivots)), axis, keepdims=0),
    ]


def write_determinant(b: Builder, node: Node, matrix: Value) -> Value:
    if matrix.dtype is dtypes.float32:  # Runtimes have Det for no other.
        return b.op("Det", matrix)
    pivots, axis, sign = _pivots(b, matrix, node.inputs[0].dims)
    return sign * b.apply("ReduceProd", pivots, axis, keepdims=0)
