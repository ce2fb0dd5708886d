"""Embeddings of bags of ids, which come as the rows of a sparse or a ragged tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs
from tapeflow._src.ops.array.masks import boolean_mask
from tapeflow._src.ops.array.runs import Extent
from tapeflow._src.ops.nn.embedding import embedding_lookup
from tapeflow._src.ops.ragged.nested import Nested
from tapeflow._src.ops.ragged.tensor import RaggedOrDense, RaggedTensor, to_nested, wrapped
from tapeflow._src.ops.sparse.indices import check_entries, column, columns, flat_positions
from tapeflow._src.ops.sparse.products import combined
from tapeflow._src.ops.sparse.tensor import SparseTensor
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.util.errors import ShapeError

Bags: TypeAlias = SparseTensor | RaggedTensor
_COMBINERS = ("sum", "mean", "sqrtn")


def _check_arguments(ids: Bags, weights: Bags | None, combiner: str | None) -> str:
    """Returns the name of the combiner."""
    if not isinstance(ids, SparseTensor | RaggedTensor):
        raise TypeError(f"the ids must be sparse or ragged, not a {type(ids).__name__}")
    if weights is not None and type(weights) is not type(ids):
        raise TypeError(f"the weights must be None, or a {type(ids).__name__} like the ids")
    if combiner is not None and combiner not in _COMBINERS:
        raise ValueError(f"combiner must be one of {_COMBINERS}, not {combiner!r}")
    return combiner or "mean"


def embedding_lookup_sparse(
    params: TensorLike,
    sp_ids: Bags,
    sp_weights: Bags | None,
    combiner: str | None = None,
    max_norm: TensorLike | None = None,
    name: str | None = None,
    allow_fast_lookup: bool = False,
) -> Tensor:
    """Looks up the ids of each row in a table, and combines what it finds.

    It costs one row of the table for each id, and the gradient in the table is an IndexedSlices.
    The entries may be in any order. A row without ids gives zeros, also at the end, where
    TensorFlow leaves it out.

    Args:
        params: The table, or a list of its shards, as for `embedding_lookup`.
        sp_ids: A SparseTensor or a RaggedTensor of integer ids, with a row for each bag.
        sp_weights: A weight for each id, in the same form. None stands for ones.
        combiner: "sum" for the weighted sum. "mean", the default, divides that by the sum of the
            weights, and "sqrtn" by the root of the sum of their squares.
        max_norm: If given, a row of the table whose norm is larger is scaled down to this norm.
        name: Ignored.
        allow_fast_lookup: Ignored.

    Returns:
        A dense tensor with an embedding for each row of `sp_ids`.

    Raises:
        InvalidArgumentError: If an id or an index is out of range, or the weights lie elsewhere.

    Examples:
        >>> table = tf.constant([[1.0, 0.0], [0.0, 1.0]])
        >>> bags = tf.ragged.constant([[0, 1], [], [1]])
        >>> tf.nn.embedding_lookup_sparse(table, bags, None).numpy().tolist()
        [[0.5, 0.5], [0.0, 0.0], [0.0, 1.0]]
    """
    combiner = _check_arguments(sp_ids, sp_weights, combiner)
    weights = None if sp_weights is None else sp_ids._entries_of(sp_weights)
    ids: Tensor | None = sp_ids._entries
    # A plain table is read by the same program that combines its rows.
    if max_norm is not None or params is None or isinstance(params, list | tuple):
        params, ids = embedding_lookup(params, sp_ids._entries, max_norm), None
    if isinstance(sp_ids, SparseTensor):
        sizes = sp_ids._row_count(), combiner
        return _sparse_bags(params, ids, weights, sp_ids._indices, sp_ids._dense_shape, *sizes)
    return _ragged_bags(params, ids, weights, sp_ids.nested_row_splits, combiner)


def _looked_up(table: TensorLike, ids: Tensor | None) -> Tensor:
    """The rows at `ids`. Without those, `table` holds the rows already."""
    if ids is not None and len(ids.dims) != 1:
        raise ShapeError("the ids must be ragged along all axes but the first")
    return to_tensor(table) if ids is None else gather(to_tensor(table), ids, lookup=True)


@op("table", "ids", "weights", "indices", "dense_shape", sizes=["count"])
def _sparse_bags(
    table: TensorLike,
    ids: Tensor | None,
    weights: Tensor | None,
    indices: Tensor,
    dense_shape: Tensor,
    count: IntLike,
    combiner: str,
) -> Tensor:
    bags = column(indices, 0)
    check_entries(indices, bags, dense_shape)
    return combined(_looked_up(table, ids), weights, bags, count, combiner)


@op("table", "ids", "weights", "*splits")
def _ragged_bags(
    table: TensorLike,
    ids: Tensor | None,
    weights: Tensor | None,
    splits: Sequence[Tensor],
    combiner: str,
) -> Tensor:
    rows, bounds = _looked_up(table, ids), splits[0]
    for inner in splits[1:]:
        bounds = gather(inner, bounds)
    bags = runs.run_ids(runs.as_index(bounds, "splits"), rows.dims[0])
    return combined(rows, weights, bags, bounds.dims[0] - 1, combiner)


def safe_embedding_lookup_sparse(
    embedding_weights: TensorLike,
    sparse_ids: Bags,
    sparse_weights: Bags | None = None,
    combiner: str | None = "mean",
    default_id: int | None = None,
    max_norm: TensorLike | None = None,
    name: str | None = None,
    allow_fast_lookup: bool = False,
) -> RaggedOrDense:
    """Like `embedding_lookup_sparse`, but it passes over invalid ids, and takes any rank.

    Negative ids are left out. So are ids whose weight is not positive, unless the combiner is
    "sum". The bags lie along the last axis.

    Args:
        embedding_weights: The table, or a list of its shards, as for `embedding_lookup`.
        sparse_ids: A SparseTensor or a RaggedTensor of integer ids.
        sparse_weights: A weight for each id, in the same form. None stands for ones.
        combiner: "sum", "mean" or "sqrtn", as for `embedding_lookup_sparse`.
        default_id: The id whose embedding a bag gets if no id is left in it. None gives zeros.
        max_norm: If given, a row of the table whose norm is larger is scaled down to this norm.
        name: Ignored.
        allow_fast_lookup: Ignored.

    Returns:
        A tensor with an embedding in place of the last axis of `sparse_ids`. It is ragged if one of
        the other axes is.

    Examples:
        >>> bags = tf.ragged.constant([[1, -1], []])
        >>> table = tf.constant([[5.0], [7.0]])
        >>> tf.nn.safe_embedding_lookup_sparse(table, bags, default_id=0).numpy().tolist()
        [[7.0], [5.0]]
    """
    combiner = _check_arguments(sparse_ids, sparse_weights, combiner)
    ids = sparse_ids._entries
    weights = None if sparse_weights is None else sparse_ids._entries_of(sparse_weights)
    bags, count = _innermost_bags(sparse_ids)
    valid = ids >= 0 if weights is None or combiner == "sum" else (ids >= 0) & (weights > 0)
    ids, bags = boolean_mask(ids, valid), boolean_mask(bags, valid)
    weights = None if weights is None else boolean_mask(weights, valid)
    rows = embedding_lookup(embedding_weights, ids, max_norm)
    default = None
    if default_id is not None:
        default = embedding_lookup(embedding_weights, [default_id], max_norm)
    flat = _with_default(rows, weights, bags, default, count, combiner)
    if isinstance(sparse_ids, SparseTensor):
        return runs.refolded(flat, 0, 1, sparse_ids._sizes()[:-1])
    outer = to_nested(sparse_ids).partitions[:-1]
    return wrapped(Nested(flat, outer).shallowed(), sparse_ids.row_splits.dtype)


def _innermost_bags(ids: Bags) -> tuple[Tensor, Extent]:
    """For each id, the number of its row along the last axis, and the number of those rows."""
    if isinstance(ids, RaggedTensor):
        x = to_nested(ids)
        if x.flat.ndim != 1:
            raise ShapeError("the ids must be ragged along all axes but the first")
        return x.row_ids(x.depth - 1), x.items(x.depth - 1)
    outer = ids._sizes()[:-1]
    leading = columns(ids._checked_indices(), list(range(len(outer))))
    return flat_positions(leading, outer), functools.reduce(operator.mul, outer, 1)


@op("rows", "weights", "bags", "default", sizes=["count"])
def _with_default(
    rows: Tensor,
    weights: Tensor | None,
    bags: Tensor,
    default: Tensor | None,
    count: IntLike,
    combiner: str,
) -> Tensor:
    result = combined(rows, weights, bags, count, combiner)
    if default is None:
        return result
    return select(runs.beside(equal(runs.tally(bags, count), 0), result), default, result)
