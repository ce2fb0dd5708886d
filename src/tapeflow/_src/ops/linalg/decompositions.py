"""Factorizations, spectra and functions of the matrices in the last two axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.primitive import NO_PARAMS
from tapeflow._src.ir.sizes import merge_dims, to_size
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.linalg.diagonals import diag
from tapeflow._src.primitives import factors, layout, matrices, matrix_functions, spectra
from tapeflow._src.primitives.arithmetic import conj, less_equal, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.solvers import shifted
from tapeflow._src.util.errors import DTypeError, ShapeError


class Lu(NamedTuple):
    """The result of `tf.linalg.lu`.

    Attributes:
        lu: L below the diagonal, and U on and above it.
        p: For each row of `L @ U`, the row of the input that it equals.
    """

    lu: Tensor
    p: Tensor


class Qr(NamedTuple):
    """The result of `tf.linalg.qr`.

    Attributes:
        q: Matrices with orthonormal columns.
        r: Upper triangular matrices.
    """

    q: Tensor
    r: Tensor


@op("input")
def cholesky(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the lower triangular L for which `L @ adjoint(L)` is the input.

    It reads the lower triangle only, and its gradient is Hermitian. For a matrix that is not
    positive definite, the triangle is NaN.

    Args:
        input: Hermitian positive definite matrices of shape [..., n, n], float or complex.
        name: A name for the operation.

    Returns:
        The factors, with the shape and dtype of `input` and zeros above the diagonal.

    Examples:
        >>> tf.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).numpy().tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    return factors.cholesky.bind(to_tensor(input))


@op("input")
def lu(input: TensorLike, output_idx_type: DTypeLike = dtypes.int32, name: str | None = None) -> Lu:
    """Factors matrices into a lower triangle L and an upper triangle U, with partial pivoting.

    Args:
        input: Square matrices of shape [..., n, n], of a float or complex dtype.
        output_idx_type: The dtype of `p`: int32 or int64.
        name: A name for the operation.

    Returns:
        A named tuple `(lu, p)`. `lu` has the shape of `input` and holds both triangles, without the
        diagonal of L, which is all ones. `p` has shape [..., n]: row i of `L @ U` is row `p[i]` of
        the input.

    Raises:
        InvalidArgumentError: If a matrix is singular.

    Examples:
        >>> lu, p = tf.linalg.lu([[1.0, 3.0], [2.0, 4.0]])
        >>> lu.numpy().tolist(), p.numpy().tolist()
        ([[2.0, 4.0], [0.5, 1.0]], [1, 0])
    """
    if (dtype := dtypes.as_dtype(output_idx_type)) not in (dtypes.int32, dtypes.int64):
        raise DTypeError(f"output_idx_type must be int32 or int64, not {dtype.name}")
    packed, order = factors.lu.bind_all([to_tensor(input)], NO_PARAMS)
    return Lu(packed, cast(order, dtype))


@op("input")
def qr(input: TensorLike, full_matrices: bool = False, name: str | None = None) -> Qr:
    """Factors matrices into `q @ r`, where `q` has orthonormal columns and `r` is upper triangular.

    The diagonal of `r` may be negative. The derivative needs the first min(m, n) columns of the
    input to be independent.

    Args:
        input: Matrices of shape [..., m, n], of a float or complex dtype.
        full_matrices: Whether to complete `q` to a square matrix.
        name: A name for the operation.

    Returns:
        A named tuple `(q, r)` of shapes [..., m, k] and [..., k, n], where k is m with
        `full_matrices` and min(m, n) without.

    Examples:
        >>> q, r = tf.linalg.qr(tf.ones([5, 3]))
        >>> q.shape, r.shape
        (TensorShape([5, 3]), TensorShape([3, 3]))
    """
    return Qr(*factors.qr.bind_all([to_tensor(input)], factors.QRParams(bool(full_matrices))))


@op("tensor")
def svd(
    tensor: TensorLike,
    full_matrices: bool = False,
    compute_uv: bool = True,
    name: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Returns the singular values `s` and vectors `u` and `v` of matrices.

    The input is `u @ diag(s) @ adjoint(v)`. Unlike in NumPy, `s` comes first and `v` is not
    transposed. A matrix that is not finite gives NaN.

    Args:
        tensor: Matrices of shape [..., m, n], of a float or complex dtype.
        full_matrices: Whether to complete `u` and `v` to square matrices.
        compute_uv: Whether to return the vectors too.
        name: A name for the operation.

    Returns:
        `(s, u, v)`, or only `s` without `compute_uv`. With k = min(m, n), `s` is real and
        descending, of shape [..., k]. `u` is [..., m, k] and `v` is [..., n, k], or [..., m, m] and
        [..., n, n] with `full_matrices`.

    Examples:
        >>> tf.linalg.svd([[0.0, -2.0], [3.0, 0.0]], compute_uv=False).numpy().tolist()
        [3.0, 2.0]
    """
    results = spectra.svd(to_tensor(tensor), full=bool(full_matrices and compute_uv))
    return tuple(results) if compute_uv else results[0]


@op("tensor")
def eigh(tensor: TensorLike, name: str | None = None) -> tuple[Tensor, ...]:
    """Returns the eigenvalues and eigenvectors of Hermitian matrices.

    It reads the lower triangle only. Where values repeat, their vectors are any orthonormal basis
    of their subspace, and derivatives stay finite. A matrix that is not finite gives NaN.

    Args:
        tensor: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        The ascending values, of shape [..., n], and their unit vectors as the columns of [..., n,
        n]. Both have the dtype of `tensor`, even if it is complex.

    Examples:
        >>> values, vectors = tf.linalg.eigh([[3.0, 0.0], [0.0, 1.0]])
        >>> values.numpy().tolist(), abs(vectors).numpy().tolist()
        ([1.0, 3.0], [[0.0, 1.0], [1.0, 0.0]])
    """
    return tuple(spectra.eigh(to_tensor(tensor)))


@op("tensor")
def eigvalsh(tensor: TensorLike, name: str | None = None) -> Tensor:
    """Returns the eigenvalues of Hermitian matrices, of which it reads the lower triangle only.

    Args:
        tensor: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        The ascending values, of shape [..., n] and the dtype of `tensor`.
    """
    return spectra.eigh(to_tensor(tensor))[0]


@op("tensor")
def eig(tensor: TensorLike, name: str | None = None) -> tuple[Tensor, ...]:
    """Returns the eigenvalues and right eigenvectors of general square matrices.

    Derivatives need the matrix to be diagonalizable. A matrix that is not finite gives NaN.

    Args:
        tensor: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        The values in ascending magnitude, of shape [..., n], and their unit vectors as the columns
        of [..., n, n]. Both are complex128 for float64 or complex128 input, and otherwise
        complex64.
    """
    return tuple(spectra.eig(to_tensor(tensor)))


@op("tensor")
def eigvals(tensor: TensorLike, name: str | None = None) -> Tensor:
    """Returns the eigenvalues of general square matrices.

    Args:
        tensor: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        The values in ascending magnitude, of shape [..., n]. They are complex128 for float64 or
        complex128 input, and otherwise complex64.
    """
    return spectra.eig(to_tensor(tensor))[0]


@op("x", "start")
def _columns_from(x: Tensor, start: Tensor, count: int | Tensor) -> Tensor:
    """An op of its own, so that it is deferred until `count`, which depends on data, is known."""
    return gather(to_tensor(x), add(to_tensor(start), iota(to_size(count))), len(x.dims) - 1)


def _selected(results: list[Tensor], select: str, ends: Sequence[Any] | None) -> list[Tensor]:
    """The eigenpairs between `ends`, which are indices for "i" and values for "v"."""
    if select == "a":
        return results
    if select not in ("i", "v") or ends is None or len(ends) != 2 or ends[0] > ends[1]:
        raise ShapeError("select must be 'a', or 'i' or 'v' with an ascending pair as select_range")
    if select == "i":
        first, last = map(to_size, ends)
        return [matrices.columns(x, first, last - first + 1) for x in results]
    start, stop = (reduce_sum(cast(less_equal(results[0], end), dtypes.int32), [0]) for end in ends)
    return [_columns_from(x, start, sub(stop, start)) for x in results]


@op("alpha", "beta")
def eigh_tridiagonal(
    alpha: TensorLike,
    beta: TensorLike,
    eigvals_only: bool = True,
    select: str = "a",
    select_range: Sequence[float] | None = None,
    tol: float | None = None,
    name: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Returns the eigenvalues, and perhaps vectors, of one Hermitian tridiagonal matrix.

    It solves the dense problem, so selecting a few values is no cheaper than taking all.

    Args:
        alpha: The main diagonal, a vector of length n.
        beta: The diagonal above it, of length n - 1 and the same dtype.
        eigvals_only: Whether to leave out the vectors.
        select: "a" for all values, "i" for those whose index is in [low, high], or "v" for those
            whose value is in (low, high].
        select_range: The pair (low, high), for "i" and "v".
        tol: The error that is allowed. Ignored, since results have full precision.
        name: A name for the operation.

    Returns:
        The k selected values, real and ascending. Without `eigvals_only`, a pair of those and their
        vectors, as the columns of a matrix of shape [n, k].

    Examples:
        >>> tf.linalg.eigh_tridiagonal(
        ...     [3.0, 1.0, 2.0], [0.0, 0.0], select="i", select_range=(0, 1)
        ... ).numpy().tolist()
        [1.0, 2.0]
    """
    main, above = to_tensors(alpha, beta)
    if len(main.dims) != 1:
        raise ShapeError("the diagonal must be a vector")
    merge_dims(above.dims, (main.dims[0] - 1,))
    below = shifted(diag(layout.pad(conj(above), main.dims, (0,))), 1)
    values, vectors = spectra.eigh(add(diag(main), below))
    values = cast(values, values.dtype.real_dtype)
    results = _selected([values] if eigvals_only else [values, vectors], select, select_range)
    return results[0] if eigvals_only else tuple(results)


@op("input")
def expm(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the matrix exponential, the sum of `input**k / k!` over all matrix powers k.

    Args:
        input: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `input`. A matrix that is not finite gives NaN.

    Examples:
        >>> tf.linalg.expm([[0.0, 2.0], [0.0, 0.0]]).numpy().round(4).tolist()
        [[1.0, 2.0], [0.0, 1.0]]
    """
    return matrix_functions.expm.bind(to_tensor(input))


@op("input")
def logm(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the principal matrix logarithm, which `expm` undoes.

    Args:
        input: Square matrices of shape [..., n, n], of a complex dtype.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `input`. A singular matrix gives NaN.
    """
    return matrix_functions.logm.bind(to_tensor(input))


@op("input")
def sqrtm(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the principal matrix square root: an X for which `X @ X` is the input.

    Args:
        input: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `input`. A real matrix whose root is not real gives
        NaN.
    """
    return matrix_functions.sqrtm.bind(to_tensor(input))
