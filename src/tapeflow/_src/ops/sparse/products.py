"""Sums of rows that indices pick: a gather and a scatter, which cost the entries that exist."""

from __future__ import annotations

from typing import Protocol

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import UNKNOWN, merge, merge_dims, to_shape
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs, segments
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.ops.array.runs import beside
from tapeflow._src.ops.math.factories import docstring, named, of_kind, widen
from tapeflow._src.ops.math.logical import is_non_decreasing
from tapeflow._src.ops.sparse.indices import column
from tapeflow._src.ops.sparse.tensor import SparseTensor, to_sparse
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import conj, divide_no_nan, equal, mul
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import INEXACT, NUMBERS, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.transcendental import sqrt
from tapeflow._src.util.errors import ShapeError


def _sums(rows: Tensor, ids: Tensor, count: IntLike) -> Tensor:
    return scatter(layout.full(to_shape([count, *rows.dims[1:]]), 0, rows.dtype), ids, rows, "add")


def combined(
    rows: Tensor, weights: Tensor | None, ids: Tensor, count: IntLike, combiner: str
) -> Tensor:
    """For each segment the weighted "sum" of its rows, their "mean", or the "sqrtn" in between."""
    merge_dims(rows.dims[:1], ids.dims)
    wide = widen(of_kind(rows, NUMBERS if combiner == "sum" else INEXACT))
    factors = layout.full(ids.dims, 1, wide.dtype) if weights is None else cast(weights, wide.dtype)
    totals = _sums(wide if weights is None else mul(wide, beside(factors, wide)), ids, count)
    if combiner == "mean":
        totals = divide_no_nan(totals, beside(_sums(factors, ids, count), totals))
    elif combiner == "sqrtn":
        squares = beside(_sums(mul(factors, factors), ids, count), totals)
        is_empty = equal(squares, 0)
        totals = select(is_empty, 0, totals / sqrt(select(is_empty, 1, squares)))
    return cast(totals, rows.dtype)


def sparse_dense_matmul(
    sp_a: SparseTensor | TensorLike,
    b: SparseTensor | TensorLike,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """Multiplies a sparse matrix and a dense one, in either order.

    It costs one row of the dense matrix for each entry, and so do its derivatives. The entries may
    be in any order, and those at one position add up.

    Args:
        sp_a: A SparseTensor of rank 2, or a dense matrix if `b` is sparse.
        b: The other matrix, of the same dtype.
        adjoint_a: Whether to use the conjugate transpose of `sp_a`.
        adjoint_b: Whether to use the conjugate transpose of `b`.
        name: Ignored.

    Returns:
        A dense matrix.

    Raises:
        InvalidArgumentError: If the inner sizes differ, or an index is out of range.

    Examples:
        >>> swap = tf.SparseTensor([[0, 1], [1, 0]], [1, 1], [2, 2])
        >>> tf.sparse.sparse_dense_matmul(swap, [[1, 2], [3, 4]]).numpy().tolist()
        [[3, 4], [1, 2]]
    """
    if isinstance(sp_a, SparseTensor):
        x, dense, options = sp_a, b, (adjoint_a, adjoint_b, False)
    else:
        x, dense, options = to_sparse(b, "sp_a or b"), sp_a, (adjoint_b, adjoint_a, True)
    if isinstance(dense, SparseTensor):
        raise TypeError("only one of the two matrices may be sparse")
    shape = (None, None) if x._static is None else x._static
    if len(shape) != 2:
        raise ShapeError(f"the sparse operand must be a matrix, but has shape {x.shape}")
    outer = int(bool(options[0]) != options[2])
    count = shape[outer]
    sizes = x._dense_shape[outer] if count is None else count, shape[1 - outer]
    return _sparse_dense_matmul(x._indices, x._values, x._dense_shape, dense, *sizes, *options)


@op("indices", "values", "dense_shape", "dense", sizes=["count", "inner_size"])
def _sparse_dense_matmul(
    indices: Tensor,
    values: Tensor,
    dense_shape: Tensor,
    dense: TensorLike,
    count: IntLike,
    inner_size: int | None,
    adjoint: bool,
    adjoint_dense: bool,
    dense_first: bool,
) -> Tensor:
    """With the dense matrix first, it is the transpose of the product of the transposes."""
    matrix = to_tensor(dense, values.dtype)
    if len(matrix.dims) != 2:
        raise ShapeError("the dense operand must be a matrix")
    merge_dims(indices.dims, (*values.dims, 2))
    values, matrix = conj(values) if adjoint else values, conj(matrix) if adjoint_dense else matrix
    outer, inner = (1, 0) if bool(adjoint) != dense_first else (0, 1)
    if bool(adjoint_dense) != dense_first:
        matrix = layout.permute(matrix, (1, 0))
    if inner_size is not None:
        merge(inner_size, matrix.dims[0], "the inner sizes")
    elif matrix.dims[0] is not UNKNOWN:
        runs.check_equal_sizes(dense_shape[inner], matrix.dims[0], "the inner sizes")
    # The gather checks one column of the indices, and the scatter the other.
    rows = gather(matrix, column(indices, inner))
    product = combined(rows, values, column(indices, outer), count, "sum")
    return layout.permute(product, (1, 0)) if dense_first else product


class SparseSegmentOp(Protocol):
    """The signature of `tf.sparse.segment_sum` and its relatives."""

    def __call__(
        self,
        data: TensorLike,
        indices: TensorLike,
        segment_ids: TensorLike,
        num_segments: IntLike | None = None,
        name: str | None = None,
        sparse_gradient: bool = False,
    ) -> Tensor: ...


_combined_later = op("rows", "weights", "ids", sizes=["count"])(combined)


def _segment_op(kind: str, combiner: str, result: str, example: str = "") -> SparseSegmentOp:
    def function(
        data: TensorLike,
        indices: TensorLike,
        segment_ids: TensorLike,
        num_segments: IntLike | None = None,
        name: str | None = None,
        sparse_gradient: bool = False,
    ) -> Tensor:
        picks, ids = to_indices(indices), to_indices(segment_ids, "segment_ids")
        if len(ids.dims) != 1 or len(picks.dims) != 1:
            raise ShapeError("indices and segment_ids must be vectors")
        merge(picks.dims[0], ids.dims[0], "the lengths of indices and segment_ids")
        check(is_non_decreasing(ids), "segment_ids must be sorted, but are ", ids)
        rows = gather(to_tensor(data), picks, lookup=bool(sparse_gradient))
        count = segments.id_count(ids) if num_segments is None else num_segments
        return _combined_later(rows, None, ids, count, combiner)

    doc = docstring(
        f"Picks rows of `data`, and returns {result}.\n\nAn empty segment gives 0.",
        {
            "data": "A dense tensor.",
            "indices": "An integer vector: the rows to pick.",
            "segment_ids": "A sorted integer vector, with the segment of each picked row.",
            "num_segments": "The number of segments. By default, one more than the last id.",
            "sparse_gradient": "Whether the gradient in `data` is an IndexedSlices.",
        },
        "A tensor with a row for each segment.",
        example,
    )
    return op("data", "indices", "segment_ids", sizes=["num_segments"])(
        named(function, f"segment_{kind}", doc)
    )


segment_sum = _segment_op(
    "sum",
    "sum",
    "their sum in each segment",
    """
    >>> tf.sparse.segment_sum([10, 20, 30], [0, 2, 2], [0, 0, 2]).numpy().tolist()
    [40, 0, 30]
    """,
)
segment_mean = _segment_op("mean", "mean", "their mean in each segment")
segment_sqrt_n = _segment_op(
    "sqrt_n", "sqrtn", "each segment's sum over the square root of its size"
)
