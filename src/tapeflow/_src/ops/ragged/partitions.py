"""Making partitions from the ways in which users describe rows, and checking those."""

from __future__ import annotations

from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import ConversionError, to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import has_data
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs
from tapeflow._src.ops.array.runs import INDEX, Extent, as_extent, as_index
from tapeflow._src.ops.array.segments import id_count
from tapeflow._src.ops.math.arithmetic import cast
from tapeflow._src.ops.math.logical import is_non_decreasing
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_and, equal, less, less_equal
from tapeflow._src.primitives.effects import check
from tapeflow._src.util.errors import ShapeError


def splits_dtype(dtype: DTypeLike) -> DType:
    found = dtypes.as_dtype(dtype)
    if found not in (dtypes.int32, dtypes.int64):
        raise ValueError(f"rows are described in int32 or int64, not in {found.name}")
    return found


def in_dtype(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else cast(x, dtype)


def read_vector(value: TensorLike, what: str) -> tuple[Tensor, DType]:
    """A vector that describes rows, as int64, and the dtype that the result is to show."""
    x = to_tensor(value) if has_data(value) else to_tensor(value, hint=INDEX)
    if not x.dtype.is_integer and x.dims != (0,):
        raise ConversionError(f"{what} must be integers, not {x.dtype.name}")
    if x.dims is not None and len(x.dims) != 1:
        raise ShapeError(f"{what} must be a vector, not {x.type}")
    shown = dtypes.int32 if x.dtype is dtypes.int32 else INDEX
    return with_shape(as_index(x, what), (UNKNOWN,)), shown


@op("splits", "total")
def check_splits(splits: Tensor, total: Extent, what: str) -> Tensor:
    """Checks that splits cut exactly `total` items into rows."""
    if splits.dims == (0,):
        raise ShapeError("row_splits must not be empty: it starts with 0")
    first, count = layout.narrow(splits, 0, 0, 1), to_tensor(total, INDEX)
    last = layout.reshape(layout.narrow(splits, 0, splits.dims[0] - 1, 1), ())
    check(equal(first, 0), f"{what} must begin the first row at 0, but the splits are ", splits)
    check(is_non_decreasing(splits), f"{what} gives negative lengths: ", runs.lengths_of(splits))
    return check(equal(last, count), f"{what} covers ", last, " values, but there are ", count)


@op("ids", sizes=["count"])
def splits_of_ids(ids: Tensor, count: IntLike, what: str) -> Tensor:
    check(is_non_decreasing(ids), f"{what} must be sorted, but are ", ids)
    rows = runs.shape_vector([count])
    inside = bitwise_and(less_equal(0, ids), less(ids, rows))
    check(inside, f"{what} must be at least 0 and below ", rows, ", but are ", ids)
    return runs.splits_of(runs.tally(ids, count))


@op("splits", "rows", "columns")
def check_no_gaps(splits: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Checks that the sparse entries of each row fill its first columns, in order."""
    filled = equal(runs.offsets_in(splits, rows), columns)
    return check(filled, "each row must fill its first columns in order, but has some of ", columns)


_id_count = op("ids")(id_count)


def count_of_ids(ids: Tensor, given: TensorLike | None) -> Extent:
    """The number of segments: the one that is given, or else as many as the ids name."""
    return as_extent(_id_count(ids) if given is None else given, "the number of rows")


def row_splits_to_segment_ids(
    splits: TensorLike, name: str | None = None, out_type: DTypeLike | None = None
) -> Tensor:
    """Gives the number of the row that each value lies in.

    Args:
        splits: A sorted integer vector that starts with 0. Row i is `splits[i]:splits[i + 1]`.
        name: Ignored.
        out_type: int32 or int64. By default, that of `splits`, and int64 for a list.

    Returns:
        A sorted vector of `splits[-1]` integers.

    Examples:
        >>> tf.ragged.row_splits_to_segment_ids([0, 2, 2, 3]).numpy().tolist()
        [0, 0, 2]
    """
    vector, dtype = read_vector(splits, "splits")
    if vector.dims == (0,):
        raise ShapeError("splits must not be empty: it starts with 0")
    total = runs.total_of(vector)
    check_splits(vector, total, "splits")
    return in_dtype(runs.run_ids(vector, total), splits_dtype(out_type or dtype))


def segment_ids_to_row_splits(
    segment_ids: TensorLike,
    num_segments: TensorLike | None = None,
    out_type: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Gives the splits of the rows that segment ids describe.

    Args:
        segment_ids: A sorted integer vector, with the row of each value.
        num_segments: The number of rows. By default, one more than the last id.
        out_type: int32 or int64. By default, that of `segment_ids`, and int64 for a list.
        name: Ignored.

    Returns:
        A vector with the start of each row, and the end of the last.

    Raises:
        InvalidArgumentError: If the ids are out of order or out of range.

    Examples:
        >>> tf.ragged.segment_ids_to_row_splits([0, 0, 2]).numpy().tolist()
        [0, 2, 2, 3]
    """
    ids, dtype = read_vector(segment_ids, "segment_ids")
    splits = splits_of_ids(ids, count_of_ids(ids, num_segments), "segment_ids")
    return in_dtype(splits, splits_dtype(out_type or dtype))
