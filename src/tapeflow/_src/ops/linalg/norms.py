"""Norms of vectors and matrices."""

import math
from typing import Any

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import to_axes, to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute, conj, div, mul
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.spectra import svd
from tapeflow._src.primitives.transcendental import power, sqrt
from tapeflow._src.util.errors import DTypeError, ShapeError


def _vector_norm(x: Tensor, order: Any, axes: tuple[int, ...]) -> Tensor:
    if order in ("euclidean", 2):
        return sqrt(reduce_sum(cast(mul(x, conj(x)), x.dtype.real_dtype), axes))
    if isinstance(order, str) or not order > 0:
        raise ShapeError(f"a vector norm is 'euclidean' or of positive order, not {order!r}")
    if order in (1, math.inf):
        return (reduce_sum if order == 1 else reduce_max)(absolute(x), axes)
    return power(reduce_sum(power(absolute(x), order), axes), 1 / order)


def _matrix_norm(x: Tensor, order: Any, row: int, column: int) -> Tensor:
    if order in ("euclidean", "fro"):
        return _vector_norm(x, 2, (min(row, column), max(row, column)))
    if order not in (1, 2, math.inf):
        raise ShapeError(f"a matrix norm is 'euclidean', 'fro', 1, 2 or inf, not {order!r}")
    others = [axis for axis in range(len(x.dims)) if axis not in (row, column)]
    x, first = layout.permute(x, [*others, row, column]), len(others)
    if order == 2:
        return reduce_max(svd(x, full=False)[0], [first])
    return reduce_max(reduce_sum(absolute(x), [first + (order != 1)]), [first])


@op("tensor")
def norm(
    tensor: Any,
    ord: Any = "euclidean",
    axis: Any = None,
    keepdims: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns the norm of all elements, of the vectors along an axis, or of the matrices in two.

    `ord` is "euclidean" or any positive order for vectors. For matrices it is "euclidean" or "fro",
    or 1, 2 or inf for an induced norm. The gradient at the origin is zero.

    >>> tf.norm([[3.0, 4.0], [0.0, -1.0]], axis=1).numpy().tolist()
    [5.0, 1.0]
    """
    x = to_tensor(tensor)
    if not x.dtype.is_numeric:
        raise DTypeError(f"{x.dtype.name} has no norm")
    axes = to_axes(axis, len(x.dims))
    # The squares of 16-bit floats overflow long before their norm does.
    wide = cast(x, dtypes.float32) if x.dtype.is_floating and x.dtype.size == 2 else x
    if axis is None or len(axes) == 1:
        result = _vector_norm(wide, ord, axes)
    elif len(axes) == 2:
        result = _matrix_norm(wide, ord, *(to_axis(one, len(x.dims)) for one in axis))
    else:
        raise ShapeError(f"a norm is over one axis, two or all, not {axis}")
    return layout.insert_axes(cast(result, x.dtype), axes if keepdims else ())


@op("tensor")
def normalize(
    tensor: Any, ord: Any = "euclidean", axis: Any = None, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `tensor` divided by its `norm`, and that norm with its axes kept."""
    x = to_tensor(tensor)
    length = norm(x, ord, axis, keepdims=True)
    return div(x, length), length
