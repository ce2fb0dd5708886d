"""Making sparse tensors, and making dense tensors and SciPy's matrices of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import to_shape
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array import creation, runs
from tapeflow._src.ops.array.masks import where
from tapeflow._src.ops.array.runs import INDEX, as_extent, size_of
from tapeflow._src.ops.array.scatter import gather_nd
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.ops.math.arithmetic import minimum, not_equal
from tapeflow._src.ops.sparse.indices import (
    check_canonical,
    check_entries,
    columns,
    flat_positions,
    from_columns,
)
from tapeflow._src.ops.sparse.tensor import SparseTensor, assembled, to_sparse
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.indexing import scatter

if TYPE_CHECKING:
    import scipy.sparse


def from_dense(tensor: TensorLike, name: str | None = None) -> SparseTensor:
    """Lists the elements of a dense tensor that are not zero.

    Args:
        tensor: A tensor of any dtype. False and the empty string count as zero.
        name: Ignored.

    Returns:
        A SparseTensor in row-major order.

    Examples:
        >>> tf.sparse.from_dense([[0, 5], [7, 0]]).indices.numpy().tolist()
        [[0, 1], [1, 0]]
    """
    x = to_tensor(tensor)
    marked = not_equal(x, creation.zeros([], x.dtype))
    if x.dims == ():
        places = where(marked[None])
        return assembled(columns(places, []), gather_nd(x[None], places), [])
    indices = where(marked)
    if x.dims is None:
        return SparseTensor(indices, gather_nd(x, indices), shape(x, INDEX))
    sizes = [size_of(x, axis) for axis in range(len(x.dims))]
    return assembled(indices, gather_nd(x, indices), sizes)


def to_dense(
    sp_input: SparseTensor,
    default_value: TensorLike | None = None,
    validate_indices: bool = True,
    name: str | None = None,
) -> Tensor:
    """Makes the dense tensor that a sparse one stands for.

    Args:
        sp_input: A SparseTensor.
        default_value: A scalar for the positions that have no entry. By default, zero.
        validate_indices: Whether the entries must be in row-major order, with no position twice.
            If not, the last entry at a position wins.
        name: Ignored.

    Returns:
        A tensor of shape `sp_input.dense_shape`.

    Raises:
        InvalidArgumentError: If an index is out of range, or fails the validation.

    Examples:
        >>> tf.sparse.to_dense(tf.SparseTensor([[1]], [5], [3]), -1).numpy().tolist()
        [-1, 5, -1]
    """
    x = to_sparse(sp_input)
    return _dense(x.indices, x.values, default_value, x._static_sizes(), bool(validate_indices))


@op("indices", "values", "default", sizes=["sizes"])
def _dense(
    indices: Tensor,
    values: Tensor,
    default: TensorLike | None,
    sizes: ShapeLike,
    validate: bool,
) -> Tensor:
    dims = to_shape(sizes)
    check_entries(indices, values, runs.shape_vector(dims))
    if validate:
        check_canonical(indices)
    blank = layout.zeros(TensorType(values.dtype, ()))
    if default is not None:
        blank = creation.to_scalar(default, "default_value", values.dtype)
    table = layout.flatten_axes(layout.broadcast(blank, dims), 0, len(dims))
    return layout.reshape(scatter(table, flat_positions(indices, dims), values, "set"), dims)


def eye(
    num_rows: TensorLike,
    num_columns: TensorLike | None = None,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> SparseTensor:
    """Makes a sparse matrix with ones on its diagonal.

    Args:
        num_rows: The number of rows.
        num_columns: The number of columns. By default, that of the rows.
        dtype: The type of the values.
        name: Ignored.

    Returns:
        A SparseTensor of rank 2.
    """
    rows = as_extent(num_rows, "num_rows")
    width = rows if num_columns is None else as_extent(num_columns, "num_columns")
    diagonal = runs.positions(as_extent(minimum(to_tensor(rows, INDEX), width)))
    ones = creation.ones_like(diagonal, dtype)
    return assembled(from_columns([diagonal, diagonal]), ones, [rows, width])


def from_scipy(matrix: scipy.sparse.sparray, dtype: DTypeLike | None = None) -> SparseTensor:
    """Makes a sparse tensor of one of SciPy's sparse arrays or matrices. TensorFlow lacks this.

    Args:
        matrix: A sparse array or matrix in any format. It is not changed.
        dtype: The type of the values. By default, that of `matrix`.

    Returns:
        A SparseTensor in row-major order, in which entries at one position have been added up.

    Examples:
        >>> import scipy.sparse
        >>> x = tf.sparse.from_scipy(scipy.sparse.csr_array([[0.0, 2.0]]), tf.float32)
        >>> tf.sparse.to_scipy(x).toarray()
        array([[0., 2.]], dtype=float32)
    """
    import scipy.sparse  # It is slow to import.

    if not scipy.sparse.issparse(matrix):
        raise TypeError(f"expected one of SciPy's sparse arrays, not a {type(matrix).__name__}")
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    order = np.lexsort(entries.coords[::-1])
    values = to_tensor(entries.data[order], None if dtype is None else dtypes.as_dtype(dtype))
    return SparseTensor(np.stack(entries.coords, 1)[order], values, entries.shape)


def to_scipy(sp_input: SparseTensor) -> scipy.sparse.coo_array:
    """Copies a sparse tensor into SciPy. It works eagerly only, and TensorFlow lacks it.

    Args:
        sp_input: A SparseTensor of numbers or bools.

    Returns:
        A `scipy.sparse.coo_array` with the same entries, in the same order.
    """
    import scipy.sparse  # It is slow to import.

    x = to_sparse(sp_input)
    coordinates = tuple(x._checked_indices().numpy().T)
    return scipy.sparse.coo_array((x.values.numpy(), coordinates), shape=tuple(x.shape))
