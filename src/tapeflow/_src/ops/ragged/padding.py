"""Between nested rows and the dense tensors that pad them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tapeflow._src.dispatch.aliases import IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.shapes import TensorShape
from tapeflow._src.ir.sizes import as_vector, merge, to_shape
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array import runs
from tapeflow._src.ops.array.masks import where
from tapeflow._src.ops.array.runs import INDEX, Extent, shape_vector, take
from tapeflow._src.ops.array.static import entries
from tapeflow._src.ops.ragged.nested import (
    Nested,
    Partition,
    bounding_sizes,
    coordinates,
    take_rows,
)
from tapeflow._src.ops.ragged.partitions import read_vector
from tapeflow._src.ops.sparse.indices import flat_positions, from_columns
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import less, maximum, minimum, not_equal
from tapeflow._src.primitives.elementwise import add, select
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.primitives.reductions import reduce_max, reduce_min
from tapeflow._src.util.errors import ShapeError


def padded(x: Nested, default: TensorLike | None, sizes: Sequence[Extent]) -> Tensor:
    """The dense tensor of these sizes that holds as much of `x` as fits."""
    return _padded(x.flat, from_columns(coordinates(x)), default, sizes)


@op("flat", "indices", "default", sizes=["sizes"])
def _padded(
    flat: Tensor, indices: Tensor, default: TensorLike | None, sizes: Sequence[IntLike]
) -> Tensor:
    dims, depth = to_shape(sizes), len(sizes) - len(flat.dims) + 1
    outer, inner = dims[:depth], dims[depth:]
    blank = layout.zeros(TensorType(flat.dtype, ()))
    blank = layout.broadcast(blank if default is None else to_tensor(default, flat.dtype), inner)
    # What is cut off goes to one spare row.
    spare, inside = math.prod(outer), reduce_min(less(indices, shape_vector(outer)), [1])
    places = select(inside, flat_positions(indices, outer), spare)
    table = layout.broadcast(blank, (spare + 1, *inner))
    table = scatter(table, places, _resized(flat, blank), "set")
    return layout.reshape(layout.narrow(table, 0, 0, spare), dims)


def _resized(flat: Tensor, blank: Tensor) -> Tensor:
    """The slices of `flat`, cut to the shape of `blank` or filled up from it."""
    dims, origin = (flat.dims[0], *blank.dims), (0,) * len(flat.dims)
    if dims == flat.dims:
        return flat
    kept = layout.slice(flat, (dims[0], *map(min, flat.dims[1:], blank.dims)), origin)
    inside = layout.pad(layout.full(kept.dims, True, dtypes.bool), dims, origin)
    return select(inside, layout.pad(kept, dims, origin), blank)


def to_dense(x: Nested) -> Tensor:
    return padded(x, None, bounding_sizes(x))


def unpadded(dense: Tensor, like: Nested) -> Nested:
    """Undoes `to_dense(like)`, for a tensor with the same leading axes."""
    places = _places(from_columns(coordinates(like)), dense, like.depth + 1)
    return like.with_flat(take(runs.refolded(dense, 0, like.depth + 1), places))


@op("indices", "dense")
def _places(indices: Tensor, dense: Tensor, rank: int) -> Tensor:
    return flat_positions(indices, dense.dims[:rank])


def shortened(x: Nested, level: int, lengths: Tensor) -> Nested:
    """Keeps at most the first `lengths` items in each row of one partition."""
    old = x.partitions[level]
    new = Partition.of_lengths(_clipped(lengths, old.lengths))
    sources = runs.laid_from(new.splits, runs.starts_of(old.splits), new.total)
    return take_rows(x.below(level + 1), sources).under(*x.partitions[:level], new)


@op("lengths", "limits")
def _clipped(lengths: Tensor, limits: Tensor) -> Tensor:
    merge(lengths.dims[0], limits.dims[0], "the numbers of lengths and of rows")
    return maximum(minimum(lengths, limits), 0)


@op("flat", "splits", "padding")
def lengths_before(flat: Tensor, splits: Tensor, padding: TensorLike) -> Tensor:
    """The length of each row without the slices at its end that equal `padding`."""
    blank = to_tensor(padding, flat.dtype)
    if len(blank.dims) >= len(flat.dims):
        raise ShapeError(f"the padding must have the shape {list(flat.dims[1:])} of one item")
    used = reduce_max(not_equal(flat, blank), range(1, len(flat.dims)))
    ids = runs.run_ids(splits, flat.dims[0])
    ends = select(used, add(runs.offsets_in(splits, ids), 1), 0)
    return scatter(layout.full([splits.dims[0] - 1], 0, INDEX), ids, ends, "max")


def without_padding(
    dense: Tensor, lengths: TensorLike | None, blank: TensorLike | None, depth: int
) -> Nested:
    """The rows of `RaggedTensor.from_tensor`."""
    if lengths is not None and blank is not None:
        raise ValueError("give lengths or padding, not both")
    if depth < 1:
        raise ValueError(f"ragged_rank must be positive, not {depth}")
    if isinstance(lengths, list | tuple) and lengths and to_tensor(lengths[0]).ndim:
        if depth not in (1, len(lengths)):
            raise ValueError(f"there are {len(lengths)} vectors of lengths, for {depth} axes")
        x = Nested(dense).deepened(len(lengths))
        for level, vector in enumerate(lengths):
            x = shortened(x, level, read_vector(vector, "lengths")[0])
        return x
    x = Nested(dense).deepened(depth)
    if blank is not None:
        lengths = lengths_before(x.flat, x.partitions[-1].splits, blank)
    return x if lengths is None else shortened(x, depth - 1, read_vector(lengths, "lengths")[0])


def padded_sizes(x: Nested, shape: ShapeLike | Tensor | None) -> list[Extent]:
    """A shape for `padded`, with the bounding size in place of each None or -1."""
    bounds = bounding_sizes(x)
    if shape is None or (isinstance(shape, TensorShape) and shape.rank is None):
        return bounds
    given = entries(shape, "shape") if isinstance(shape, Tensor) else as_vector(shape)
    if len(given) != len(bounds):
        raise ShapeError(f"shape {shape} does not have the rank of shape {x.shape}")
    sizes: list[Extent] = []
    for size, bound in zip(given, bounds, strict=True):
        wanted = -1 if size is None else runs.as_extent(size)
        if isinstance(wanted, Tensor):
            sizes.append(where(wanted == -1, bound, wanted))
        else:
            sizes.append(bound if wanted == -1 else wanted)
    return sizes
