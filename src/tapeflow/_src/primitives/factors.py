"""Factorizations into triangles: Cholesky, LU and QR."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import Arrays, Batched, Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import mul, neg, sub
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.matrices import MatrixPrimitive, adjoint, dot, lower_part, upper_part
from tapeflow._src.primitives.solvers import (
    SINGULAR,
    Solver,
    TriangleParams,
    divide_by_triangle,
    triangular_solve,
)
from tapeflow._src.util.errors import InvalidArgumentError


class Cholesky(MatrixPrimitive[NoParams]):
    """Reads the lower triangle, but has the derivative of a function of Hermitian matrices."""

    name = "cholesky"

    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        (a,) = stacks
        try:
            return np.linalg.cholesky(a)
        except np.linalg.LinAlgError:  # NumPy does not say which matrix failed.
            if len(a) == 1:
                return np.tril(np.full_like(a, np.nan))
            return np.concatenate([self.compute([half], params) for half in np.array_split(a, 2)])

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        return cholesky_tangent.bind(call.output, *given(tangents))


class CholeskyDerivative(Solver[NoParams]):
    """A linear map of its second operand, at the factor L that is its first.

    Such a map solves a system that is linear in L too, so it has derivatives of any order as a
    solver does. With its triangles, it takes twice the work of the factorization.
    """

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Batched:
        """The columns of a right-hand side are not independent, so each example gets a factor."""
        return MatrixPrimitive.batch(self, call, batched, size)


def _divided(factor: np.ndarray, b: np.ndarray, adjoint: bool) -> np.ndarray:
    """inverse(A) B adjoint(inverse(A)) for the Hermitian part of B, where A is L or its adjoint."""
    x = (b + b.conj().mT) / 2
    for _ in range(2):
        x = np.asarray(triangular_solve.compute([factor, x], TriangleParams(True, adjoint)))
        x = x.conj().mT
    return x


def _lower_half(x: np.ndarray) -> np.ndarray:
    """The triangle that makes a Hermitian matrix when its adjoint is added."""
    return (np.tril(x) + np.tril(x, -1)) / 2


class CholeskyTangent(CholeskyDerivative):
    """Finds the lower triangle X, with a real diagonal, in 2 X adjoint(L) = B.

    The equation holds for the Hermitian parts of its two sides.
    """

    name = "cholesky_tangent"

    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        factor, b = stacks
        return np.asarray(factor @ _lower_half(_divided(factor, b, adjoint=False)))

    def times(self, a: Tensor, x: Tensor, params: NoParams) -> Tensor:
        return mul(dot(x, adjoint(a)), 2)

    def solve_adjoint(self, a: Tensor, b: Tensor, params: NoParams) -> Tensor:
        return cholesky_cotangent.bind(a, b)


class CholeskyCotangent(CholeskyDerivative):
    """Finds the Hermitian X in 2 X L = B.

    The equation holds in the lower triangle, and on the diagonal for the real parts.
    """

    name = "cholesky_cotangent"

    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        factor, b = stacks
        return _divided(factor, _lower_half(factor.conj().mT @ np.tril(b)), adjoint=True)

    def times(self, a: Tensor, x: Tensor, params: NoParams) -> Tensor:
        return mul(dot(x, a), 2)

    def solve_adjoint(self, a: Tensor, b: Tensor, params: NoParams) -> Tensor:
        return cholesky_tangent.bind(a, b)


def _eliminate(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian elimination with partial pivoting, one column of the whole batch at a time."""
    (count, n), a = a.shape[:2], a.copy()
    order, each = np.tile(np.arange(n), (count, 1)), np.arange(count)
    for j in range(n):
        pivot = j + np.abs(a[:, j:, j]).argmax(1)
        for x in (a, order):
            x[each, j], x[each, pivot] = x[each, pivot], x[each, j]
        a[:, j + 1 :, j] /= a[:, j, j, None]
        a[:, j + 1 :, j + 1 :] -= a[:, j + 1 :, j, None] * a[:, None, j, j + 1 :]
    return a, order


def permute_rows(x: Tensor, order: Tensor) -> Tensor:
    return gather(x, order, len(x.dims) - 2, len(x.dims) - 2)


def lu_triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    return add(lower_part(packed, -1), matrices.identity_like(packed)), upper_part(packed)


class LU(MatrixPrimitive[NoParams]):
    """Both triangles in one matrix, and the order of rows in which they multiply to the input."""

    name = "lu"

    def results(self, types: Sequence[TensorType], params: NoParams) -> list[TensorType]:
        (a,) = types
        return [a, TensorType(dtypes.int64, a.dims[:-1])]

    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> Arrays:
        (a,) = stacks
        # SciPy loops over the matrices in Python, which only pays when they are few.
        if len(a) > a.shape[1] or a.shape[1] == 1:
            packed, order = _eliminate(a)
        else:
            import scipy.linalg

            places, lower, upper = scipy.linalg.lu(a, check_finite=False, p_indices=True)
            packed, order = np.tril(lower, -1) + upper, places.argsort(1)
        if not packed.diagonal(0, 1, 2).all():
            raise InvalidArgumentError(f"lu: {SINGULAR} (shape {list(a.shape[1:])})")
        return packed, order

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tangents:
        (tangent,), (packed, order) = given(tangents), call.outputs
        lower, upper = lu_triangles(packed)
        half = triangular_solve(lower, permute_rows(tangent, order), lower=True)
        whole = divide_by_triangle(half, upper, lower=False)
        return [add(dot(lower, lower_part(whole, -1)), dot(upper_part(whole), upper)), None]


def with_complement(basis: Tensor, tangent: Tensor) -> Tensor:
    """The tangent of a unitary matrix, given that of its first columns.

    The others are any basis of the space that is left, so they are rotated only as far as it takes
    to stay orthogonal to the first.
    """
    known, total = tangent.dims[-1], basis.dims[-1]
    if known == total:
        return tangent
    rest = matrices.columns(basis, known, total - known)
    rotation = neg(dot(matrices.columns(basis, 0, known), dot(adjoint(tangent), rest)))
    return layout.concat([tangent, rotation], len(basis.dims) - 1)


class QRParams(NamedTuple):
    full: bool  # Whether Q is square, where the matrix is tall.


class QR(MatrixPrimitive[QRParams]):
    name = "qr"
    square = False

    def results(self, types: Sequence[TensorType], params: QRParams) -> list[TensorType]:
        (a,) = types
        *leading, m, n = a.dims
        k = m if params.full or m == n else min(m, n)
        return [TensorType(a.dtype, (*leading, m, k)), TensorType(a.dtype, (*leading, k, n))]

    def compute(self, stacks: Sequence[np.ndarray], params: QRParams) -> Arrays:
        (a,) = stacks
        return np.linalg.qr(a, "complete" if params.full else "reduced")

    def jvp(self, call: Call[QRParams], tangents: Tangents) -> list[Tensor]:
        (da,), (whole_q, whole_r) = given(tangents), call.outputs
        k = min(call.inputs[0].dims[-2:])
        q, r = matrices.columns(whole_q, 0, k), matrices.rows(whole_r, 0, k)
        x = divide_by_triangle(matrices.columns(da, 0, k), matrices.columns(r, 0, k), lower=False)
        inside = dot(adjoint(q), x)
        # The rotation of Q, adjoint(Q) dQ, is skew-Hermitian. It is the one that keeps R
        # triangular, with a real diagonal.
        half = sub(lower_part(inside), mul(matrices.diagonal_part(inside), 0.5))
        rotation = sub(half, adjoint(half))
        dq = add(x, dot(q, sub(rotation, inside)))
        dr = upper_part(sub(dot(adjoint(q), da), dot(rotation, r)))
        return [with_complement(whole_q, dq), layout.pad(dr, whole_r.dims, (0,) * len(dr.dims))]


cholesky, lu, qr = Cholesky(), LU(), QR()
cholesky_tangent, cholesky_cotangent = CholeskyTangent(), CholeskyCotangent()
