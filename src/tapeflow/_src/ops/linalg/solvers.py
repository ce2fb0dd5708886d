"""Linear systems, inverses and determinants, of the matrices in the last two axes."""

from __future__ import annotations

from typing import NamedTuple

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.primitive import NO_PARAMS
from tapeflow._src.ir.sizes import (
    broadcast_dims,
    is_unknown,
    merge,
    merge_dims,
)
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.linalg.diagonals import diag_part, to_matrices
from tapeflow._src.primitives import factors, layout, matrices, solvers, spectra
from tapeflow._src.primitives.arithmetic import conj, less, mul
from tapeflow._src.primitives.elementwise import add, cast, stop_gradient
from tapeflow._src.primitives.matrices import as_column, as_row, dot
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.transcendental import log
from tapeflow._src.util.errors import ShapeError


def _system(matrix: TensorLike, rhs: TensorLike, shared: bool = False) -> tuple[Tensor, Tensor]:
    """Both sides of a system, broadcast to the same leading axes.

    A `shared` matrix gets no new axes, since a solver can use it for many right-hand sides.
    """
    a, b = map(to_matrices, to_tensors(matrix, rhs))
    leading = broadcast_dims(a.dims[:-2], b.dims[:-2])
    a_dims, b_dims = ((*leading, *x.dims[-2:]) for x in (a, b))
    return layout.broadcast(a, a_dims[-len(a.dims) if shared else 0 :]), layout.broadcast(b, b_dims)


@op("matrix", "rhs")
def solve(
    matrix: TensorLike, rhs: TensorLike, adjoint: bool = False, name: str | None = None
) -> Tensor:
    """Finds x in `matrix @ x = rhs`.

    Args:
        matrix: Square matrices of shape [..., n, n], of a float or complex dtype.
        rhs: Right-hand sides of shape [..., n, k] and the same dtype. The leading axes broadcast
            with those of the matrices.
        adjoint: Whether to solve with the conjugate transpose of `matrix`.
        name: A name for the operation.

    Returns:
        The solutions, of shape [..., n, k].

    Raises:
        InvalidArgumentError: If a matrix is singular.

    Examples:
        >>> tf.linalg.solve([[2.0, 0.0], [0.0, 4.0]], [[1.0], [1.0]]).numpy().tolist()
        [[0.5], [0.25]]
    """
    a, b = _system(matrix, rhs, shared=True)
    return solvers.solve(matrices.adjoint(a) if adjoint else a, b)


@op("input")
def inv(input: TensorLike, adjoint: bool = False, name: str | None = None) -> Tensor:
    """Returns the inverse of each matrix. To multiply by it, `solve` is faster and more accurate.

    Args:
        input: Square matrices of shape [..., n, n], of a float or complex dtype.
        adjoint: Whether to invert the conjugate transpose.
        name: A name for the operation.

    Returns:
        A tensor with the shape and dtype of `input`.

    Raises:
        InvalidArgumentError: If a matrix is singular.
    """
    a = to_matrices(input)
    return solvers.inverse(matrices.adjoint(a) if adjoint else a)


@op("matrix", "rhs")
def triangular_solve(
    matrix: TensorLike,
    rhs: TensorLike,
    lower: bool = True,
    adjoint: bool = False,
    name: str | None = None,
) -> Tensor:
    """Finds x in `matrix @ x = rhs` by substitution, reading only one triangle of `matrix`.

    A zero on the diagonal gives inf or NaN.

    Args:
        matrix: Square matrices of shape [..., n, n], of a float or complex dtype.
        rhs: Right-hand sides of shape [..., n, k] and the same dtype. The leading axes broadcast
            with those of the matrices.
        lower: Whether to read the lower triangle, or else the upper. It applies before `adjoint`.
        adjoint: Whether to solve with the conjugate transpose of `matrix`.
        name: A name for the operation.

    Returns:
        The solutions, of shape [..., n, k].

    Examples:
        >>> tf.linalg.triangular_solve([[1.0, 9.0], [2.0, 1.0]], [[1.0], [5.0]]).numpy().tolist()
        [[1.0], [3.0]]
    """
    a, b = _system(matrix, rhs, shared=True)
    return solvers.triangular_solve.apply(a, b, solvers.TriangleParams(bool(lower), bool(adjoint)))


@op("chol", "rhs")
def cholesky_solve(chol: TensorLike, rhs: TensorLike, name: str | None = None) -> Tensor:
    """Finds x in `A @ x = rhs`, given the `cholesky` factor of A.

    Args:
        chol: Lower triangular factors of shape [..., n, n]. The upper triangle is not read.
        rhs: Right-hand sides of shape [..., n, k] and the same dtype. The leading axes broadcast
            with those of the matrices.
        name: A name for the operation.

    Returns:
        The solutions, of shape [..., n, k].
    """
    return triangular_solve(chol, triangular_solve(chol, rhs), adjoint=True)


@op("lower_upper", "perm", "rhs")
def lu_solve(
    lower_upper: TensorLike,
    perm: TensorLike,
    rhs: TensorLike,
    validate_args: bool = False,
    name: str | None = None,
) -> Tensor:
    """Finds x in `A @ x = rhs`, given the `lu` factors of A.

    Args:
        lower_upper: The packed triangles that `lu` returns, of shape [..., n, n].
        perm: The order of rows that `lu` returns, of shape [..., n].
        rhs: Right-hand sides of shape [..., n, k] and the same dtype. The leading axes broadcast
            with those of the matrices.
        validate_args: Ignored. Shapes are always checked, but not that `perm` is a permutation.
        name: A name for the operation.

    Returns:
        The solutions, of shape [..., n, k].

    Examples:
        >>> factors = tf.linalg.lu([[0.0, 2.0], [4.0, 0.0]])
        >>> tf.linalg.lu_solve(*factors, [[2.0], [8.0]]).numpy().tolist()
        [[2.0], [1.0]]
    """
    packed, b = _system(lower_upper, rhs)
    merge(packed.dims[-1], b.dims[-2], "the numbers of equations on the two sides")
    b = factors.permute_rows(b, layout.broadcast(to_tensor(perm), packed.dims[:-1]))
    lower, upper = factors.lu_triangles(packed)
    return triangular_solve(upper, triangular_solve(lower, b), lower=False)


def _rounding(a: Tensor, factor: int = 1) -> float:
    """How much of a matrix's largest singular value may be error from rounding."""
    side = 1 if is_unknown(*a.dims[-2:]) else max(a.dims[-2:])
    return factor * side * spectra.epsilon(a.dtype)


def _largest(values: Tensor) -> Tensor:
    return reduce_max(stop_gradient(values), [len(values.dims) - 1])


@op("a", "rcond")
def pinv(
    a: TensorLike,
    rcond: TensorLike | None = None,
    validate_args: bool = False,
    name: str | None = None,
) -> Tensor:
    """Returns the Moore-Penrose pseudo-inverse.

    Args:
        a: Matrices of shape [..., m, n], of a float or complex dtype.
        rcond: Singular values up to this fraction of the largest count as zero. It is a scalar, or
            has one value for each matrix. The default is 10 * max(m, n) times the machine epsilon.
        validate_args: Ignored. Shapes are always checked.
        name: A name for the operation.

    Returns:
        A tensor of shape [..., n, m] and the dtype of `a`.
    """
    a = to_matrices(a)
    values, u, v = spectra.svd(a, full=False)
    if rcond is None:
        rcond = _rounding(a, 10)
    cutoff = as_column(as_column(mul(to_tensor(rcond, values.dtype), _largest(values))))
    # Unlike 1 / values, this has the right derivative where values repeat.
    spectrum = spectra.Spectrum(values, dot(matrices.adjoint(u), a, v))
    return dot(spectrum.over_values(v, cutoff), matrices.adjoint(u))


@op("a", "tol")
def matrix_rank(
    a: TensorLike,
    tol: TensorLike | None = None,
    validate_args: bool = False,
    name: str | None = None,
) -> Tensor:
    """Counts the singular values of each matrix that are above `tol`.

    Args:
        a: Matrices of shape [..., m, n], of a float or complex dtype.
        tol: A threshold that broadcasts with the singular values, whose shape is [..., min(m, n)].
            The default is the largest of them times max(m, n) times the machine epsilon.
        validate_args: Ignored. Shapes are always checked.
        name: A name for the operation.

    Returns:
        An int32 tensor of shape [...].

    Examples:
        >>> int(tf.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]))
        1
    """
    a = to_matrices(a)
    values = spectra.svd(a, full=False)[0]
    if tol is None:
        tol = as_column(mul(_largest(values), _rounding(a)))
    above = cast(less(to_tensor(tol, values.dtype), values), dtypes.int32)
    return reduce_sum(above, [len(above.dims) - 1])


@op("matrix", "rhs", "l2_regularizer")
def lstsq(
    matrix: TensorLike,
    rhs: TensorLike,
    l2_regularizer: TensorLike = 0.0,
    fast: bool = True,
    name: str | None = None,
) -> Tensor:
    """Finds the shortest x that minimizes `|matrix @ x - rhs|² + l2_regularizer * |x|²`.

    Args:
        matrix: Matrices of shape [..., m, n], of a float or complex dtype.
        rhs: Right-hand sides of shape [..., m, k]. The leading axes broadcast with those of
            `matrix`.
        l2_regularizer: The scalar weight of the penalty. As in TensorFlow, it is ignored unless
            `fast` is true.
        fast: Whether to solve the normal equations, which squares the condition number and needs
            full rank or a regularizer. Otherwise it uses the pseudo-inverse, which takes any rank.
        name: A name for the operation.

    Returns:
        The solutions, of shape [..., n, k].

    Examples:
        >>> tf.linalg.lstsq([[1.0], [1.0]], [[1.0], [3.0]]).numpy().round(4).tolist()
        [[2.0]]
    """
    a, b = _system(matrix, rhs)
    m, n = a.dims[-2:]
    if not fast:
        return dot(pinv(a, _rounding(a)), b)
    a_h = matrices.adjoint(a)
    gram = dot(a_h, a) if m >= n else dot(a, a_h)
    ridge = cast(to_tensor(l2_regularizer, hint=a.dtype), a.dtype)
    factor = factors.cholesky.bind(add(gram, mul(ridge, matrices.identity_like(gram))))
    return cholesky_solve(factor, dot(a_h, b)) if m >= n else dot(a_h, cholesky_solve(factor, b))


def _compact(diagonals: TensorLike, form: str) -> Tensor:
    """Any form of tridiagonal matrices as three rows, in which column i holds equation i."""
    if form == "matrix":
        a = to_matrices(diagonals)
        n = matrices.square_dims(a.dims)[-1]
        if n not in (0, 1):
            return diag_part(a, k=(-1, 1), align="LEFT_RIGHT")
        return layout.pad(a, (*a.dims[:-2], 3, n), (*[0] * (len(a.dims) - 2), 1, 0))
    if form == "compact":
        a = to_matrices(diagonals)
        merge(a.dims[-2], 3, "the number of diagonals and 3")
        return a
    if form != "sequence" or not isinstance(diagonals, list | tuple) or len(diagonals) != 3:
        raise ShapeError("diagonals_format must be 'compact', 'matrix', or 'sequence' for three")
    above, main, below = parts = to_tensors(*diagonals)
    if not all(x.dims for x in parts):
        raise ShapeError("each diagonal must have at least one axis")
    rows = [_full_length(above, main, 0), main, _full_length(below, main, 1)]
    return layout.concat(list(map(as_row, rows)), len(main.dims) - 1)


def _full_length(side: Tensor, main: Tensor, start: int) -> Tensor:
    if side.dims == main.dims or not (side.type.concrete and main.type.concrete):
        return side
    merge_dims(side.dims, (*main.dims[:-1], main.dims[-1] - 1))
    return layout.pad(side, main.dims, (*[0] * (len(main.dims) - 1), start))


@op("*diagonals", "rhs")
def tridiagonal_matmul(
    diagonals: TensorLike,
    rhs: TensorLike,
    diagonals_format: str = "compact",
    name: str | None = None,
) -> Tensor:
    """Multiplies tridiagonal matrices by dense ones, without forming the tridiagonal ones in full.

    Args:
        diagonals: Matrices of n rows and columns, in the form that `diagonals_format` names.
        rhs: Matrices of shape [..., n, k] and the same dtype. The leading axes broadcast.
        diagonals_format: "compact", "sequence" or "matrix", as `tridiagonal_solve` describes.
        name: A name for the operation.

    Returns:
        The products, of shape [..., n, k].
    """
    a, x = _system(_compact(diagonals, diagonals_format), rhs)
    merge(a.dims[-1], x.dims[-2], "the sizes that are multiplied")
    return solvers.tridiagonal_product(a, x)


@op("*diagonals", "rhs")
def tridiagonal_solve(
    diagonals: TensorLike,
    rhs: TensorLike,
    diagonals_format: str = "compact",
    transpose_rhs: bool = False,
    conjugate_rhs: bool = False,
    name: str | None = None,
    partial_pivoting: bool = True,
    perturb_singular: bool = False,
) -> Tensor:
    """Solves tridiagonal systems in linear time.

    The "compact" form has shape [..., 3, n], whose rows are the upper diagonal, the main one and
    the lower one. The last element of the upper and the first of the lower are unused. A "sequence"
    is a list of those three rows, which may lack the unused elements. A "matrix" has shape [..., n,
    n], of which only the three diagonals are read.

    Args:
        diagonals: The matrices, in the form that `diagonals_format` names.
        rhs: Vectors of shape [..., n], or matrices of shape [..., n, k].
        diagonals_format: "compact", "sequence" or "matrix".
        transpose_rhs: Whether `rhs` has shape [..., k, n] instead. It has no effect on vectors.
        conjugate_rhs: Whether to conjugate `rhs` first.
        name: A name for the operation.
        partial_pivoting: Pivoting is always on, so this only has to be true for `perturb_singular`.
        perturb_singular: Whether to replace pivots that are nearly zero with small numbers. Without
            it, a singular system gives NaN.

    Returns:
        The solutions, of shape [..., n] for vectors and [..., n, k] for matrices.

    Examples:
        >>> upper, main, lower = [1.0, 0.0], [2.0, 4.0], [0.0, 0.0]
        >>> tf.linalg.tridiagonal_solve([upper, main, lower], [4.0, 8.0]).numpy().tolist()
        [1.0, 2.0]
    """
    if perturb_singular and not partial_pivoting:
        raise ShapeError("perturb_singular needs partial_pivoting")
    a, b = to_tensors(_compact(diagonals, diagonals_format), rhs)
    vectors = len(b.dims) == len(a.dims) - 1
    b = as_column(b) if vectors else matrices.transposed(b) if transpose_rhs else b
    a, b = _system(a, conj(b) if conjugate_rhs else b)
    x = solvers.tridiagonal_solve(a, b, perturb=bool(perturb_singular))
    return layout.reshape(x, x.dims[:-1]) if vectors else x


@op("input")
def det(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the determinant. Its derivatives are right at singular matrices too.

    Args:
        input: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        A tensor of shape [...] and the dtype of `input`. A matrix with no rows gives 1.

    Examples:
        >>> round(float(tf.linalg.det([[1.0, 2.0], [3.0, 4.0]])), 4)
        -2.0
    """
    return solvers.determinant.bind(to_tensor(input))


class LogMatrixDeterminant(NamedTuple):
    """The result of `tf.linalg.slogdet`.

    Attributes:
        sign: The determinant divided by its magnitude, or 0.
        log_abs_determinant: The natural logarithm of that magnitude.
    """

    sign: Tensor
    log_abs_determinant: Tensor


@op("input")
def slogdet(input: TensorLike, name: str | None = None) -> LogMatrixDeterminant:
    """Returns the sign of the determinant and the logarithm of its magnitude.

    These stay finite where the determinant itself would overflow. A singular matrix has a gradient
    of NaN, which leaves those of the other matrices as they are.

    Args:
        input: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        A named tuple `(sign, log_abs_determinant)`, both of shape [...] and the dtype of `input`. A
        complex sign has magnitude 1. A singular matrix gives 0 and -inf.
    """
    return LogMatrixDeterminant(*solvers.log_determinant.bind_all([to_tensor(input)], NO_PARAMS))


@op("matrix")
def logdet(matrix: TensorLike, name: str | None = None) -> Tensor:
    """Returns the logarithm of the determinant of Hermitian positive definite matrices.

    It reads the lower triangle only. A matrix that is not positive definite gives NaN; `slogdet`
    takes any.

    Args:
        matrix: Square matrices of shape [..., n, n], of a float or complex dtype.
        name: A name for the operation.

    Returns:
        A tensor of shape [...] and the dtype of `matrix`.
    """
    main = matrices.diagonal(factors.cholesky.bind(to_tensor(matrix)))
    half = reduce_sum(log(cast(main, main.dtype.real_dtype)), [len(main.dims) - 1])
    return cast(mul(half, 2), main.dtype)
