"""Transposes, diagonals and bands of the matrices in the last two axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import is_unknown, merge_dims, some_size, to_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import bitwise_and, equal, less_equal
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.util.errors import ShapeError

_ALIGNMENTS = ("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT")


def to_matrices(value: TensorLike) -> Tensor:
    x = to_tensor(value)
    matrices.check_matrix(x)
    return x


@op("a")
def matrix_transpose(
    a: TensorLike, name: str = "matrix_transpose", conjugate: bool = False
) -> Tensor:
    """Swaps the last two axes.

    Args:
        a: Matrices of shape [..., m, n].
        name: A name for the operation.
        conjugate: Whether to conjugate complex elements too.

    Returns:
        A tensor of shape [..., n, m].
    """
    return (matrices.adjoint if conjugate else matrices.transposed)(to_tensor(a))


@op("matrix")
def adjoint(matrix: TensorLike, name: str | None = None) -> Tensor:
    """Returns the conjugate transpose, which for real matrices is the transpose.

    Args:
        matrix: Matrices of shape [..., m, n].
        name: A name for the operation.

    Returns:
        A tensor of shape [..., n, m].
    """
    return matrices.adjoint(to_tensor(matrix))


@op("x")
def trace(x: TensorLike, name: str | None = None) -> Tensor:
    """Returns the sum of the main diagonal of each matrix.

    Args:
        x: Matrices of shape [..., m, n], which need not be square.
        name: A name for the operation.

    Returns:
        A tensor of shape [...] and the dtype of `x`.
    """
    main = matrices.diagonal(to_matrices(x))
    return reduce_sum(main, [len(main.dims) - 1])


@op("input")
def band_part(input: TensorLike, num_lower: int, num_upper: int, name: str | None = None) -> Tensor:
    """Zeroes all but the main diagonal, `num_lower` below it and `num_upper` above it.

    Args:
        input: Matrices of shape [..., m, n].
        num_lower: How many diagonals to keep below the main one, up to m. Negative keeps all.
        num_upper: How many to keep above it, up to n. Negative keeps all.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `input`.

    Examples:
        >>> tf.linalg.band_part([[1, 2], [3, 4]], -1, 0).numpy().tolist()
        [[1, 0], [3, 4]]
    """
    x = to_matrices(input)
    m, n = x.dims[-2:]
    for count, size, side in (num_lower, m, "lower"), (num_upper, n, "upper"):
        if count > 0 and count > size:
            raise ShapeError(f"the matrix has fewer than {count} {side} diagonals")
    offsets, far = matrices.offsets(x), np.iinfo(np.int32).max
    below, above = (far if count < 0 else count for count in (num_lower, num_upper))
    return select(bitwise_and(less_equal(-below, offsets), less_equal(offsets, above)), x, 0)


def _diagonal_range(k: IntLike | Sequence[IntLike], align: str) -> tuple[int, int]:
    ends = to_dims(k)
    if len(ends) not in (1, 2) or ends[0] > ends[-1]:
        raise ShapeError(f"k must be a diagonal, or the lowest and the highest of a band, not {k}")
    if align not in _ALIGNMENTS:
        raise ShapeError(f"align must be one of {_ALIGNMENTS}, not {align!r}")
    return ends[0], ends[-1]


class _Band:
    """Some diagonals of a matrix, and their packed form: one row for each, the highest first.

    `cells` and `slots` are the flat positions of their elements in the matrix and in that form.
    """

    def __init__(self, m: int, n: int, k: IntLike | Sequence[IntLike], align: str) -> None:
        low, high = _diagonal_range(k, align)
        if is_unknown(m, n, low, high):  # Only the types matter.
            width = some_size(m, n, low, high)
            self.dims = (width,) if low == high else (high - low + 1, width)
            self.cells = self.slots = iota(some_size(width))
            return
        if any(d and not -m < d < n for d in (low, high)):
            raise ShapeError(f"a matrix of {m} rows and {n} columns has no diagonal {k}")
        d = np.arange(high, low - 1, -1)[:, None]
        lengths = np.minimum(m + np.minimum(d, 0), n - np.maximum(d, 0))
        width = int(lengths.max())
        to_right = np.where(d >= 0, align.startswith("RIGHT"), align.endswith("RIGHT"))
        step = np.arange(width) - to_right * (width - lengths)
        inside = (step >= 0) & (step < lengths)
        self.dims = (width,) if low == high else (len(d), width)
        self.cells = constant(((step - np.minimum(d, 0)) * n + step + np.maximum(d, 0))[inside])
        self.slots = constant(np.flatnonzero(inside))


def _copy(source: Tensor, taken: Tensor, target: Tensor, places: Tensor, batch: int) -> Tensor:
    """`target` with elements of `source`, at flat positions behind the `batch` leading axes."""
    table, values = (layout.flatten_axes(x, batch, len(x.dims)) for x in (target, source))
    return reshape(scatter(table, places, gather(values, taken, batch), "set", batch), target.dims)


def _with_band(x: Tensor, packed: Tensor, k: IntLike | Sequence[IntLike], align: str) -> Tensor:
    *leading, m, n = x.dims
    if _diagonal_range(k, align) == (0, 0) and m == n:
        merge_dims(packed.dims, x.dims[:-1])
        return select(equal(matrices.offsets(x), 0), matrices.as_row(packed), x)
    band = _Band(m, n, k, align)
    merge_dims(packed.dims, (*leading, *band.dims))
    return _copy(packed, band.slots, x, band.cells, len(leading))


@op("input", "diagonal")
def set_diag(
    input: TensorLike,
    diagonal: TensorLike,
    name: str = "set_diag",
    k: IntLike | Sequence[IntLike] = 0,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """Returns `input` with one diagonal, or a band of them, replaced.

    Args:
        input: Matrices of shape [..., m, n].
        diagonal: The new elements, in the shape that `diag_part` returns for the same `k`.
        name: A name for the operation.
        k: A diagonal, where 0 is the main one and positive ones are above it, or a pair (lowest,
            highest) for a band.
        align: Where the shorter diagonals of a band stand in their rows: "RIGHT_LEFT",
            "LEFT_RIGHT", "LEFT_LEFT" or "RIGHT_RIGHT". The first word is for the upper diagonals
            and the second for the lower.

    Returns:
        A tensor with the shape and dtype of `input`.

    Examples:
        >>> tf.linalg.set_diag([[1, 2], [3, 4]], [9], k=-1).numpy().tolist()
        [[1, 2], [9, 4]]
    """
    x, packed = to_tensors(input, diagonal)
    return _with_band(to_matrices(x), packed, k, align)


@op("diagonal", "padding_value")
def diag(
    diagonal: TensorLike,
    name: str = "diag",
    k: IntLike | Sequence[IntLike] = 0,
    num_rows: int = -1,
    num_cols: int = -1,
    padding_value: TensorLike = 0,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """Returns matrices with the given diagonal, or band, and `padding_value` elsewhere.

    With neither size given they are square. With one given, the other is the least that fits.

    Args:
        diagonal: Shape [..., length] for one diagonal. For a band it is [..., diagonals, length],
            with the highest diagonal first, as `diag_part` returns it.
        name: A name for the operation.
        k: A diagonal, where 0 is the main one and positive ones are above it, or a pair (lowest,
            highest) for a band.
        num_rows: The number of rows, or -1 to infer it.
        num_cols: The number of columns, or -1 to infer it.
        padding_value: The scalar to put outside the band.
        align: Where the shorter diagonals of a band stand in their rows: "RIGHT_LEFT",
            "LEFT_RIGHT", "LEFT_LEFT" or "RIGHT_RIGHT". The first word is for the upper diagonals
            and the second for the lower.

    Returns:
        A tensor of shape [..., rows, columns] and the dtype of `diagonal`.

    Examples:
        >>> tf.linalg.diag([7], k=1).numpy().tolist()
        [[0, 7], [0, 0]]
    """
    packed, (low, high) = to_tensor(diagonal), _diagonal_range(k, align)
    batch = len(packed.dims) - (2 if low < high else 1)
    if batch < 0:
        raise ShapeError(f"the diagonals for k={k} need more axes")
    m, n = packed.dims[-1] - min(high, 0), packed.dims[-1] + max(low, 0)
    if (num_rows, num_cols) != (-1, -1):
        m, n = m if num_rows == -1 else num_rows, n if num_cols == -1 else num_cols
    elif (low, high) != (0, 0):
        m = n = max(m, n)
    blank = layout.broadcast(_padding(padding_value, packed), (*packed.dims[:batch], m, n))
    return _with_band(blank, packed, k, align)


def _padding(value: TensorLike, like: Tensor) -> Tensor:
    if like.dtype.is_bool:
        return cast(to_tensor(value), like.dtype)
    return reshape(to_tensor(value, like.dtype), ())


@op("input", "padding_value")
def diag_part(
    input: TensorLike,
    name: str = "diag_part",
    k: IntLike | Sequence[IntLike] = 0,
    padding_value: TensorLike = 0,
    align: str = "RIGHT_LEFT",
) -> Tensor:
    """Returns one diagonal, or a band of them, of each matrix.

    Args:
        input: Matrices of shape [..., m, n].
        name: A name for the operation.
        k: A diagonal, where 0 is the main one and positive ones are above it, or a pair (lowest,
            highest) for a band.
        padding_value: The scalar that fills up the shorter diagonals of a band.
        align: Where the shorter diagonals of a band stand in their rows: "RIGHT_LEFT",
            "LEFT_RIGHT", "LEFT_LEFT" or "RIGHT_RIGHT". The first word is for the upper diagonals
            and the second for the lower.

    Returns:
        Shape [..., length] for one diagonal. For a band it is [..., diagonals, length], with the
        highest diagonal first and the length of the longest.

    Examples:
        >>> tf.linalg.diag_part([[1, 2], [3, 4]], k=(-1, 1)).numpy().tolist()
        [[0, 2], [1, 4], [3, 0]]
    """
    x = to_matrices(input)
    if _diagonal_range(k, align) == (0, 0):
        return matrices.diagonal(x)
    *leading, m, n = x.dims
    band = _Band(m, n, k, align)
    blank = layout.broadcast(_padding(padding_value, x), (*leading, *band.dims))
    return _copy(x, band.cells, blank, band.slots, len(leading))


@op("diagonal")
def tensor_diag(diagonal: TensorLike, name: str | None = None) -> Tensor:
    """Returns zeros with every axis twice, but for `diagonal[i]` at each index `(*i, *i)`.

    Unlike `diag`, it takes no axis for a batch.

    Args:
        diagonal: A tensor with at least one axis.
        name: A name for the operation.

    Returns:
        A tensor whose shape is that of `diagonal` twice over.

    Examples:
        >>> tf.linalg.tensor_diag(tf.ones([2, 3])).shape
        TensorShape([2, 3, 2, 3])
    """
    x = to_tensor(diagonal)
    if not x.dims:
        raise ShapeError("the diagonal must have at least one axis")
    return reshape(diag(reshape(x, [math.prod(x.dims)])), x.dims * 2)


@op("input")
def tensor_diag_part(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the elements at the indices `(*i, *i)` of a tensor that has every axis twice.

    Args:
        input: A tensor whose shape has two equal halves, such as [2, 3, 2, 3].
        name: A name for the operation.

    Returns:
        A tensor whose shape is one of those halves.
    """
    x = to_matrices(input)
    half = len(x.dims) // 2
    dims = merge_dims(x.dims[:half], x.dims[half:]) or ()
    return reshape(matrices.diagonal(reshape(x, [math.prod(dims)] * 2)), dims)
