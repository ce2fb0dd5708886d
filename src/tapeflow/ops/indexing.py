"""Subscripts and gathers."""

from typing import Any

from tapeflow.core import dtypes
from tapeflow.core.errors import DTypeError, ShapeError
from tapeflow.core.sizes import to_axis
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.primitives import indexing, layout
from tapeflow.primitives.arithmetic import less
from tapeflow.primitives.elementwise import add, cast, select


@op("params", "indices")
def gather(
    params: Any,
    indices: Any,
    validate_indices: Any = None,
    axis: Any = None,
    batch_dims: int = 0,
    name: str | None = None,
) -> Tensor:
    """Picks slices along `axis`. An index out of range is an error."""
    table, positions = to_tensor(params), to_tensor(indices)
    batch = batch_dims + len(positions.dims) if batch_dims < 0 else batch_dims
    axis = to_axis(batch if axis is None else axis, len(table.dims))
    return indexing.gather(table, positions, axis, batch)


def _without_ellipsis(key: Any, rank: int) -> list[Any]:
    items = list(key) if isinstance(key, tuple | list) else [key]
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(gaps) > 1:
        raise ShapeError(f"too many indices for rank {rank}")
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * missing, *items[gap + 1 :]]


def _static_part(item: Any, size: int) -> range:
    """The positions that an item selects while tracing; a tensor index is applied later."""
    if isinstance(item, slice):
        return range(*item.indices(size))
    if not isinstance(item, int):
        return range(size)
    if not -size <= item < size:
        raise ShapeError(f"index {item} is out of range for size {size}")
    return range(item % size, item % size + 1)


def _pick(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if not index.dtype.is_integer or index.dims:
        raise DTypeError(f"an index must be a slice, None, ... or an integer, not {index.type}")
    index = cast(index, dtypes.int64)
    return indexing.gather(x, select(less(index, 0), add(index, x.dims[axis]), index), axis)


@op("tensor", "*key")
def getitem(tensor: Any, key: Any) -> Tensor:
    """Basic indexing, as in NumPy: integers, slices, None and the ellipsis."""
    x = to_tensor(tensor)
    items = _without_ellipsis(key, len(x.dims))
    per_axis = [item for item in items if item is not None]
    ranges = list(map(_static_part, per_axis, x.dims))
    x = layout.slice(
        x, *([f(r) for r in ranges] for f in (len, lambda r: r.start, lambda r: r.step))
    )
    for axis, item in reversed(list(enumerate(per_axis))):
        if not isinstance(item, int | slice):
            x = _pick(x, axis, to_tensor(item))
    lengths = iter(
        len(r) for r, item in zip(ranges, per_axis, strict=True) if isinstance(item, slice)
    )
    kept = [item for item in items if item is None or isinstance(item, slice)]
    return layout.reshape(x, [1 if item is None else next(lengths) for item in kept])
