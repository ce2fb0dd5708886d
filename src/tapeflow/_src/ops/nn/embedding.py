"""Looking up rows of a table."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_indices
from tapeflow._src.ops.array.indexing import gather
from tapeflow._src.ops.array.masks import dynamic_partition, dynamic_stitch
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.ops.array.sorting import searchsorted
from tapeflow._src.ops.math.clipping import clip_by_norm
from tapeflow._src.ops.math.factories import TensorOrSlices
from tapeflow._src.ops.math.reductions import cumsum
from tapeflow._src.primitives.arithmetic import sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.layout import reshape


def embedding_lookup(
    params: TensorLike,
    ids: TensorLike | CompositeTensor,
    max_norm: TensorLike | None = None,
    name: str | None = None,
) -> TensorOrSlices:
    """Returns the rows of a table at `ids`, each shortened to a length of at most `max_norm`.

    Args:
        params: The table, a tensor or variable of shape [rows, ...]. A list or tuple is taken for
            shards, each of which holds the next run of the rows.
        ids: Integer row numbers, in any shape. Ragged ones give a ragged result.
        max_norm: If given, a row whose Euclidean norm is larger is scaled down to this norm.
        name: A name for the operation.

    Returns:
        A tensor whose shape is that of `ids`, followed by that of a row.

    Raises:
        InvalidArgumentError: If an id is out of range.

    Examples:
        >>> tf.nn.embedding_lookup(tf.constant([[1, 2], [3, 4]]), [1, 1]).numpy().tolist()
        [[3, 4], [3, 4]]
    """
    shards = params if isinstance(params, list | tuple) else [params]
    if params is None or not shards:
        raise ValueError("embedding_lookup: there is no table")
    if isinstance(ids, CompositeTensor):
        return ids._with_entries(embedding_lookup(shards, ids._entries, max_norm))
    rows = gather(shards[0], ids) if len(shards) == 1 else _from_shards(shards, ids)
    return rows if max_norm is None else _clipped(rows, ids, max_norm)


def _from_shards(shards: Sequence[TensorLike], ids: TensorLike) -> Tensor:
    # Each shard is read by a gather of its own, so that its gradient has only the rows touched.
    places, wanted = _routes(ids, [shape(shard, dtypes.int64)[0] for shard in shards])
    return _arranged(dynamic_stitch(places, list(map(gather, shards, wanted))), ids)


@op("ids", "*lengths")
def _routes(ids: TensorLike, lengths: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """For each shard, the flat positions of its ids, and the rows that those name in it."""
    index = cast(to_indices(ids, "ids"), dtypes.int64)
    flat, count = reshape(index, [math.prod(index.dims)]), len(lengths)
    starts = cumsum(lengths, exclusive=True)
    owners = sub(searchsorted(starts, flat, "right"), 1)
    places = dynamic_partition(iota(flat.dims[0], dtypes.int64), owners, count)
    return places, dynamic_partition(sub(flat, gather(starts, owners)), owners, count)


@op("rows", "ids")
def _arranged(rows: Tensor, ids: TensorLike) -> Tensor:
    return reshape(rows, (*to_tensor(ids).dims, *rows.dims[1:]))


@op("rows", "ids", "max_norm")
def _clipped(rows: Tensor, ids: TensorLike, max_norm: TensorLike) -> Tensor:
    return clip_by_norm(rows, max_norm, list(range(len(to_tensor(ids).dims), len(rows.dims))))
