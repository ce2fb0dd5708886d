"""Picking slices by index."""

from __future__ import annotations

import operator

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import to_axis, to_size
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import indexing
from tapeflow._src.util.errors import ShapeError


@op("params", "indices")
def gather(
    params: TensorLike,
    indices: TensorLike,
    validate_indices: bool | None = None,
    axis: IntLike | None = None,
    batch_dims: IntLike | None = 0,
    name: str | None = None,
) -> Tensor:
    """Picks slices of `params` along one axis, by their indices.

    The gradients of an index that is picked several times add up.

    Args:
        params: The tensor to pick from.
        indices: A tensor of integers, each from 0 to below the size of `axis`.
        validate_indices: Not used: indices are always checked.
        axis: The axis to pick along. By default, the first after the batch axes.
        batch_dims: How many leading axes `params` and `indices` share, so that each example has
            indices of its own. A negative number counts back from the rank of `indices`. As in
            TensorFlow, it is ignored if `axis` is 0.
        name: A name for the op.

    Returns:
        A tensor with the dtype of `params`, and the shape
        `params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]`.

    Raises:
        InvalidArgumentError: If an index is out of range, as a negative one is.

    Examples:
        >>> x = tf.constant([[1, 2, 3], [4, 5, 6]])
        >>> tf.gather(x, [2, 0], axis=1).numpy().tolist()
        [[3, 1], [6, 4]]
        >>> tf.gather(x, [2, 0], batch_dims=1).numpy().tolist()
        [3, 4]
    """
    table, positions = to_tensor(params), to_tensor(indices)
    batch = 0 if batch_dims is None else to_size(batch_dims)
    if not -len(positions.dims) <= batch <= len(positions.dims):
        raise ShapeError(f"batch_dims {batch} is out of range for rank {len(positions.dims)}")
    batch = operator.index(batch)
    batch = batch + len(positions.dims) if batch < 0 else batch
    if batch and axis == -len(table.dims):
        raise ShapeError(f"axis {axis} is one of the {batch} batch axes")
    axis = to_axis(batch if axis is None else axis, len(table.dims))
    return indexing.gather(table, positions, axis, batch if axis else 0, lookup=axis == 0)
