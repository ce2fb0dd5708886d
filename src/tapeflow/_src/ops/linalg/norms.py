"""Norms of vectors and matrices."""

from __future__ import annotations

import math

from tapeflow._src.dispatch.aliases import Axis, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import is_unknown, to_axes, to_axis, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute, conj, div, mul
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.spectra import svd
from tapeflow._src.primitives.transcendental import power, sqrt
from tapeflow._src.util.errors import DTypeError, ShapeError


def _vector_norm(x: Tensor, order: str | float, axes: tuple[int, ...]) -> Tensor:
    if is_unknown(order) or order in ("euclidean", 2):
        return sqrt(reduce_sum(cast(mul(x, conj(x)), x.dtype.real_dtype), axes))
    if isinstance(order, str) or not order > 0:
        raise ShapeError(f"a vector norm is 'euclidean' or of positive order, not {order!r}")
    if order in (1, math.inf):
        return (reduce_sum if order == 1 else reduce_max)(absolute(x), axes)
    return power(reduce_sum(power(absolute(x), order), axes), 1 / order)


def _matrix_norm(x: Tensor, order: str | float, row: int, column: int) -> Tensor:
    if order in ("euclidean", "fro"):
        return _vector_norm(x, 2, (min(row, column), max(row, column)))
    if order not in (1, 2, math.inf):
        raise ShapeError(f"a matrix norm is 'euclidean', 'fro', 1, 2 or inf, not {order!r}")
    others = [axis for axis in range(len(x.dims)) if axis not in (row, column)]
    x, first = layout.permute(x, [*others, row, column]), len(others)
    if order == 2:
        return reduce_max(svd(x, full=False)[0], [first])
    summed = first if order == 1 else first + 1  # Down the columns, or along the rows for inf.
    return reduce_max(reduce_sum(absolute(x), [summed]), [first])


@op("tensor")
def norm(
    tensor: TensorLike,
    ord: str | float = "euclidean",
    axis: Axis = None,
    keepdims: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """Returns the norm of all elements, of the vectors along an axis, or of the matrices in two.

    The gradient at the origin is zero, where TensorFlow's is NaN. It comes with a RuntimeWarning,
    since a smooth function that is written with a norm gets wrong derivatives there.

    As in TensorFlow and NumPy, the squares are not scaled first. A float32 norm above about 1e19
    is infinite, and one below about 1e-19 loses digits; cast to float64 for those.

    Args:
        tensor: A float or complex tensor.
        ord: For vectors, "euclidean" or any positive order, including inf. For matrices,
            "euclidean" or "fro" for the Frobenius norm, or 1, 2 or inf for an induced norm.
        axis: None to take all elements as one vector, an axis for vectors, or a pair (rows,
            columns) for matrices.
        keepdims: Whether the reduced axes stay, with size 1.
        name: A name for the operation.

    Returns:
        The norms, in the dtype of `tensor` even if that is complex.

    Examples:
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
        result = _matrix_norm(wide, ord, *(to_axis(one, len(x.dims)) for one in to_dims(axis)))
    else:
        raise ShapeError(f"a norm is over one axis, two or all, not {axis}")
    return layout.insert_axes(cast(result, x.dtype), axes if keepdims else ())


@op("tensor")
def normalize(
    tensor: TensorLike, ord: str | float = "euclidean", axis: Axis = None, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Divides `tensor` by its `norm`. Where the norm is zero, the quotient is NaN.

    Args:
        tensor: A float or complex tensor.
        ord: For vectors, "euclidean" or any positive order, including inf. For matrices,
            "euclidean" or "fro" for the Frobenius norm, or 1, 2 or inf for an induced norm.
        axis: None to take all elements as one vector, an axis for vectors, or a pair (rows,
            columns) for matrices.
        name: A name for the operation.

    Returns:
        The quotient, in the shape of `tensor`, and the norm, with size 1 along the reduced axes.

    Examples:
        >>> unit, length = tf.linalg.normalize([0.0, -2.0])
        >>> unit.numpy().tolist(), length.numpy().tolist()
        ([0.0, -1.0], [2.0])
    """
    x = to_tensor(tensor)
    length = norm(x, ord, axis, keepdims=True)
    return div(x, length), length
