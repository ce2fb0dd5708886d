"""Linear systems, inverses and determinants, of the matrices in the last two axes."""

from typing import Any, NamedTuple

from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.primitive import NO_PARAMS
from tapeflow._src.ir.sizes import broadcast_dims, merge, merge_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.linalg.diagonals import diag_part, to_matrices
from tapeflow._src.primitives import factors, layout, matrices, solvers, spectra
from tapeflow._src.primitives.arithmetic import conj, less, mul
from tapeflow._src.primitives.elementwise import add, cast, stop_gradient
from tapeflow._src.primitives.matrices import as_column, as_row, dot, lower_part, upper_part
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.transcendental import log
from tapeflow._src.util.errors import ShapeError


def _system(matrix: Any, rhs: Any, shared: bool = False) -> tuple[Tensor, Tensor]:
    """Both sides of a system, broadcast to the same leading axes.

    A `shared` matrix gets no new axes, since a solver can use it for many right-hand sides.
    """
    a, b = map(to_matrices, to_tensors(matrix, rhs))
    leading = broadcast_dims(a.dims[:-2], b.dims[:-2])
    a_dims, b_dims = ((*leading, *x.dims[-2:]) for x in (a, b))
    return layout.broadcast(a, a_dims[-len(a.dims) if shared else 0 :]), layout.broadcast(b, b_dims)


@op("matrix", "rhs")
def solve(matrix: Any, rhs: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    """Finds x in `matrix @ x = rhs`. A singular matrix raises InvalidArgumentError.

    >>> tf.linalg.solve([[2.0, 0.0], [0.0, 4.0]], [[1.0], [1.0]]).numpy().tolist()
    [[0.5], [0.25]]
    """
    a, b = _system(matrix, rhs, shared=True)
    return solvers.solve(matrices.adjoint(a) if adjoint else a, b)


@op("input")
def inv(input: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    """Returns the inverse. A singular matrix raises InvalidArgumentError."""
    a = to_matrices(input)
    return solvers.inverse(matrices.adjoint(a) if adjoint else a)


@op("matrix", "rhs")
def triangular_solve(
    matrix: Any, rhs: Any, lower: bool = True, adjoint: bool = False, name: str | None = None
) -> Tensor:
    """Solves a system with one triangle of `matrix`. A zero on its diagonal gives inf or NaN."""
    a, b = _system(matrix, rhs, shared=True)
    triangular = solvers.triangular_solve
    solve = triangular.solve_adjoint if adjoint else triangular.apply
    return solve(lower_part(a) if lower else upper_part(a), b, solvers.TriangleParams(bool(lower)))


@op("chol", "rhs")
def cholesky_solve(chol: Any, rhs: Any, name: str | None = None) -> Tensor:
    """Solves a system, given the `cholesky` factor of its matrix."""
    return triangular_solve(chol, triangular_solve(chol, rhs), adjoint=True)


@op("lower_upper", "perm", "rhs")
def lu_solve(
    lower_upper: Any, perm: Any, rhs: Any, validate_args: bool = False, name: str | None = None
) -> Tensor:
    """Solves a system, given the `lu` factors of its matrix. Shapes are always validated."""
    packed, b = _system(lower_upper, rhs)
    merge(packed.dims[-1], b.dims[-2], "the numbers of equations on the two sides")
    b = factors.permute_rows(b, layout.broadcast(to_tensor(perm), packed.dims[:-1]))
    lower, upper = factors.lu_triangles(packed)
    return triangular_solve(upper, triangular_solve(lower, b), lower=False)


def _largest(values: Tensor) -> Tensor:
    return reduce_max(stop_gradient(values), [len(values.dims) - 1])


@op("a", "rcond")
def pinv(a: Any, rcond: Any = None, validate_args: bool = False, name: str | None = None) -> Tensor:
    """Returns the Moore-Penrose pseudo-inverse.

    Singular values up to `rcond` times the largest count as zero. The default is ten times the
    longer side times the dtype's precision.
    """
    a = to_matrices(a)
    values, u, v = spectra.svd(a, full=False)
    if rcond is None:
        rcond = 10 * max(a.dims[-2:]) * spectra.epsilon(a.dtype)
    cutoff = as_column(as_column(mul(to_tensor(rcond, values.dtype), _largest(values))))
    # Unlike 1 / values, this has the right derivative where values repeat.
    spectrum = spectra.Spectrum(values, dot(matrices.adjoint(u), a, v))
    return dot(spectrum.over_values(v, cutoff), matrices.adjoint(u))


@op("a", "tol")
def matrix_rank(
    a: Any, tol: Any = None, validate_args: bool = False, name: str | None = None
) -> Tensor:
    """Counts the singular values above `tol`, which by default is the size of rounding errors."""
    a = to_matrices(a)
    values = spectra.svd(a, full=False)[0]
    if tol is None:
        tol = as_column(mul(_largest(values), max(a.dims[-2:]) * spectra.epsilon(a.dtype)))
    above = cast(less(to_tensor(tol, values.dtype), values), dtypes.int32)
    return reduce_sum(above, [len(above.dims) - 1])


@op("matrix", "rhs", "l2_regularizer")
def lstsq(
    matrix: Any, rhs: Any, l2_regularizer: Any = 0.0, fast: bool = True, name: str | None = None
) -> Tensor:
    """Finds the shortest x that minimizes `|matrix @ x - rhs|² + l2_regularizer * |x|²`.

    The `fast` way solves the normal equations, so it needs full rank or a regularizer. The other
    takes any rank, but as in TensorFlow it applies no regularizer.
    """
    a, b = _system(matrix, rhs)
    m, n = a.dims[-2:]
    if not fast:
        return dot(pinv(a, max(m, n) * spectra.epsilon(a.dtype)), b)
    a_h = matrices.adjoint(a)
    gram = dot(a_h, a) if m >= n else dot(a, a_h)
    ridge = cast(to_tensor(l2_regularizer, hint=a.dtype), a.dtype)
    factor = factors.cholesky.bind(add(gram, mul(ridge, matrices.identity_like(gram))))
    return cholesky_solve(factor, dot(a_h, b)) if m >= n else dot(a_h, cholesky_solve(factor, b))


def _compact(diagonals: Any, form: str) -> Tensor:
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
    diagonals: Any, rhs: Any, diagonals_format: str = "compact", name: str | None = None
) -> Tensor:
    """Multiplies by tridiagonal matrices, in a form that `tridiagonal_solve` describes."""
    a, x = _system(_compact(diagonals, diagonals_format), rhs)
    merge(a.dims[-1], x.dims[-2], "the sizes that are multiplied")
    return solvers.tridiagonal_solve.times(a, x)


@op("*diagonals", "rhs")
def tridiagonal_solve(
    diagonals: Any,
    rhs: Any,
    diagonals_format: str = "compact",
    transpose_rhs: bool = False,
    conjugate_rhs: bool = False,
    name: str | None = None,
    partial_pivoting: bool = True,
    perturb_singular: bool = False,
) -> Tensor:
    """Solves tridiagonal systems in linear time. `rhs` holds vectors or matrices.

    The "compact" form has three rows: the upper diagonal, the main one and the lower one. The last
    element of the upper and the first of the lower are unused. A "sequence" is those three rows,
    which may lack the unused elements, and a "matrix" is square.

    Pivoting is always on. A singular system gives NaN, unless `perturb_singular` replaces the
    pivots that are nearly zero.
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
def det(input: Any, name: str | None = None) -> Tensor:
    """Returns the determinant. Its derivatives are right at singular matrices too."""
    return solvers.determinant.bind(to_tensor(input))


class LogMatrixDeterminant(NamedTuple):
    sign: Tensor
    log_abs_determinant: Tensor


@op("input")
def slogdet(input: Any, name: str | None = None) -> LogMatrixDeterminant:
    """Returns the sign of the determinant and the logarithm of its magnitude."""
    return LogMatrixDeterminant(*solvers.log_determinant.bind_all([to_tensor(input)], NO_PARAMS))


@op("matrix")
def logdet(matrix: Any, name: str | None = None) -> Tensor:
    """Returns the logarithm of the determinant of Hermitian positive definite matrices."""
    main = matrices.diagonal(factors.cholesky.bind(to_tensor(matrix)))
    half = reduce_sum(log(cast(main, main.dtype.real_dtype)), [len(main.dims) - 1])
    return cast(mul(half, 2), main.dtype)
