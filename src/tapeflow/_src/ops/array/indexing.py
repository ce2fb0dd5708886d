"""Picking slices by index."""

from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import indexing


@op("params", "indices")
def gather(
    params: Any,
    indices: Any,
    validate_indices: Any = None,
    axis: Any = None,
    batch_dims: int = 0,
    name: Any = None,
) -> Tensor:
    """Picks slices along `axis`, whose place the axes of `indices` take.

    The first `batch_dims` axes of both run in step, and `axis` defaults to the next one. An index
    out of range is always an error.

    >>> tf.gather([[1, 2, 3], [4, 5, 6]], [2, 0], batch_dims=1).numpy().tolist()
    [3, 4]
    """
    table, positions = to_tensor(params), to_tensor(indices)
    batch = batch_dims + len(positions.dims) if batch_dims < 0 else batch_dims
    axis = to_axis(batch if axis is None else axis, len(table.dims))
    return indexing.gather(table, positions, axis, batch if axis else 0)
