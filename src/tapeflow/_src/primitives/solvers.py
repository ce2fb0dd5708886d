"""Linear systems and determinants."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src.ir import sizes
from tapeflow._src.ir.graph import Call, NoParams, Params
from tapeflow._src.ir.primitive import NO_PARAMS, Arrays, Batched, Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import conj, equal, mul_no_nan, neg, past_pole, sub
from tapeflow._src.primitives.elementwise import Singularity, add, select
from tapeflow._src.primitives.matrices import MatrixPrimitive, adjoint, dot, finite_only
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.util.errors import InvalidArgumentError

SINGULAR = "the matrix is not invertible"


class Solver(MatrixPrimitive[Params]):
    """Finds x in A x = b. A subclass says how its first operand stands for A."""

    def apply(self, a: Tensor, b: Tensor, params: Params) -> Tensor:
        """Extra leading axes of `b` become more columns, so that the matrix is factored once."""
        if len(b.dims) == len(a.dims):
            return self.bind(a, b, params=params)
        last = len(b.dims) - 1
        b = layout.move_axis(b, 0, last)
        x = self.apply(a, layout.flatten_axes(b, last - 1, last + 1), params)
        return layout.move_axis(layout.reshape(x, b.dims), last, 0)

    def times(self, a: Tensor, x: Tensor, params: Params) -> Tensor:
        """A x, for the matrix A that `a` stands for."""
        return dot(a, x)

    def solve_adjoint(self, a: Tensor, b: Tensor, params: Params) -> Tensor:
        return self.apply(adjoint(a), b, params)

    def results(self, types: Sequence[TensorType], params: Params) -> TensorType:
        a, b = types
        n = sizes.merge(a.dims[-1], b.dims[-2], "the numbers of equations on the two sides")
        return TensorType(b.dtype, (*b.dims[:-2], n, b.dims[-1]))

    def jvp(self, call: Call[Params], tangents: Tangents) -> Tensor:
        """From A dx = db - dA x."""
        da, db = tangents
        if da is None:
            (rhs,) = given(tangents)
        else:
            moved = self.times(da, call.output, call.params)
            rhs = neg(moved) if db is None else sub(db, moved)
        return self.apply(call.inputs[0], rhs, call.params)

    def transpose(self, call: Call[Params], cotangent: Tensor, index: int) -> Tensor:
        return self.solve_adjoint(call.inputs[0], cotangent, call.params)

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Batched:
        if batched[0]:
            return super().batch(call, batched, size)
        return self.apply(call.inputs[0], call.inputs[1], call.params)


class Solve(Solver[NoParams]):
    name = "solve"

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.apply(a, b, NO_PARAMS)

    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> Arrays:
        a, b = stacks
        try:
            return np.linalg.solve(a, b)
        except np.linalg.LinAlgError:
            raise InvalidArgumentError(f"solve: {SINGULAR} (shape {list(a.shape[1:])})") from None


class TriangleParams(NamedTuple):
    lower: bool  # Which triangle of the operand is read.
    adjoint: bool = False  # Whether A is the adjoint of that triangle.


class TriangularSolve(Solver[TriangleParams]):
    """Reads one triangle of the matrix, where it lies."""

    name = "triangular_solve"

    def __call__(self, a: Tensor, b: Tensor, lower: bool) -> Tensor:
        return self.apply(a, b, TriangleParams(lower))

    def compute(self, stacks: Sequence[np.ndarray], params: TriangleParams) -> Arrays:
        a, b = stacks
        a, lower = np.tril(a) if params.lower else np.triu(a), params.lower != params.adjoint
        a = a.conj().mT if params.adjoint else a
        # No library batches this, so Python loops over the matrices or the rows, whichever are few.
        count, n = a.shape[:2]
        if count <= n:
            from scipy.linalg import get_blas_funcs

            trsm = get_blas_funcs("trsm", (a, b))
            return np.stack([trsm(1, *pair, lower=lower) for pair in zip(a, b, strict=True)])
        x = np.zeros_like(b)
        for i in range(n) if lower else reversed(range(n)):
            x[:, i] = (b[:, i] - (a[:, i, None] @ x)[:, 0]) / a[:, i, i, None]
        return x

    def times(self, a: Tensor, x: Tensor, params: TriangleParams) -> Tensor:
        triangle = matrices.lower_part(a) if params.lower else matrices.upper_part(a)
        return dot(adjoint(triangle) if params.adjoint else triangle, x)

    def solve_adjoint(self, a: Tensor, b: Tensor, params: TriangleParams) -> Tensor:
        return self.apply(a, b, params._replace(adjoint=not params.adjoint))


def shifted(x: Tensor, by: int) -> Tensor:
    """Matrices with their rows moved down by one, or up for -1, and zeros moved in."""
    axis = len(x.dims) - 2
    if x.dims[axis] == 0:
        return x
    kept = layout.narrow(x, axis, int(by < 0), x.dims[axis] - 1)
    return layout.pad(kept, x.dims, sizes.replace((0,) * len(x.dims), axis, int(by > 0)))


def _bands(a: Tensor) -> list[Tensor]:
    return [matrices.transposed(matrices.rows(a, i, 1)) for i in range(3)]


def tridiagonal_product(a: Tensor, x: Tensor) -> Tensor:
    """A x, where the rows of `a` are the diagonals above, on and below the main one."""
    terms = map(mul_no_nan, _bands(a), (shifted(x, -1), x, shifted(x, 1)))
    return functools.reduce(add, terms)


class TridiagonalParams(NamedTuple):
    perturb: bool  # Whether to make tiny pivots larger, rather than give NaN.


class TridiagonalSolve(Solver[TridiagonalParams]):
    """The rows of the first operand are the diagonals above, on and below the main one."""

    name = "tridiagonal_solve"
    square = False

    def __call__(self, a: Tensor, b: Tensor, perturb: bool) -> Tensor:
        return self.apply(a, b, TridiagonalParams(perturb))

    @finite_only
    def compute(self, stacks: Sequence[np.ndarray], params: TridiagonalParams) -> Arrays:
        a, b = stacks
        from scipy.linalg import get_lapack_funcs

        factor, substitute = get_lapack_funcs(("gttrf", "gttrs"), (a, b))
        # The batch is solved as one long system, with two more equations: LAPACK's least is three.
        above, main, below = np.pad(a.swapaxes(0, 1).reshape(3, -1), [(0, 0), (0, 2)])
        n = a.shape[2]
        above[n - 1 :: n], below[::n], main[-2:] = 0, 0, 1
        factors = factor(below[1:], main, above[:-1])[:5]
        pivots, tiny = factors[1][:-2], np.finfo(a.dtype).eps * np.abs(a).max((1, 2)).repeat(n)
        singular = (pivots == 0).reshape(-1, n).any(1)
        small = np.abs(pivots) <= (tiny if params.perturb else 0)
        pivots[small] = np.where(tiny > 0, tiny, 1)[small]
        x = substitute(*factors, np.pad(b.reshape(-1, b.shape[2]), [(0, 2), (0, 0)]))[0]
        failed = singular[:, None, None] & (not params.perturb)
        return np.where(failed, np.nan, x[:-2].reshape(b.shape))

    def times(self, a: Tensor, x: Tensor, params: TridiagonalParams) -> Tensor:
        return tridiagonal_product(a, x)

    def solve_adjoint(self, a: Tensor, b: Tensor, params: TridiagonalParams) -> Tensor:
        above, main, below = _bands(a)
        bands = layout.concat([shifted(below, -1), main, shifted(above, 1)], len(a.dims) - 1)
        return self.apply(adjoint(bands), b, params)


solve, triangular_solve, tridiagonal_solve = Solve(), TriangularSolve(), TridiagonalSolve()


def inverse(a: Tensor) -> Tensor:
    return solve(a, layout.reshape(matrices.identity_like(a), matrices.square_dims(a.dims)))


def solve_each(a: Tensor, b: Tensor, singular: Tensor) -> Tensor:
    """Like `solve`, but gives NaN for the matrices that are `singular` and solves the others.

    An identity stands in for each of those, so that no NaN gets into a further derivative.
    """
    singular = matrices.as_column(matrices.as_column(singular))
    return select(singular, math.nan, solve(select(singular, matrices.identity_like(a), a), b))


def is_singular(log_magnitude: Tensor) -> Tensor:
    """Whether `solve` would refuse a matrix, from the logarithm of its determinant."""
    return equal(matrices.real_part(log_magnitude), -math.inf)


def divide_by_triangle(b: Tensor, a: Tensor, lower: bool) -> Tensor:
    """Finds x in x A = b."""
    return adjoint(triangular_solve.apply(a, adjoint(b), TriangleParams(lower, adjoint=True)))


def _paired(tangent: Tensor, slopes: Tensor) -> Tensor:
    """The tangent of a scalar function of each matrix, given its slope in every element."""
    rank = len(slopes.dims)
    return reduce_sum(mul_no_nan(tangent, slopes), (rank - 2, rank - 1))


class Determinant(MatrixPrimitive[NoParams]):
    name = "determinant"

    def results(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        (a,) = types
        return TensorType(a.dtype, a.dims[:-2])

    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> Arrays:
        (a,) = stacks
        return np.linalg.det(a)

    def of_nothing(self, dims: tuple[int, ...]) -> np.ndarray:
        return np.ones(dims)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        (tangent,) = given(tangents)
        return _paired(tangent, cofactors.bind(call.inputs[0]))


class LogDeterminant(MatrixPrimitive[NoParams]):
    """The determinant's sign, and the logarithm of its magnitude."""

    name = "log_determinant"
    may_warn = True
    singularity = Singularity(lambda a, sign, log_magnitude: is_singular(log_magnitude))

    def results(self, types: Sequence[TensorType], params: NoParams) -> list[TensorType]:
        (a,) = types
        return [TensorType(a.dtype, a.dims[:-2])] * 2

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        (a,) = arrays
        return np.linalg.slogdet(a.astype(np.float32) if a.itemsize == 2 else a)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tangents:
        (tangent,), (a,), singular = given(tangents), call.inputs, is_singular(call.outputs[1])
        slopes = matrices.transposed(solve_each(a, matrices.identity_like(a), singular))
        marked = past_pole(tangent, matrices.as_column(matrices.as_column(singular)))
        slope = _paired(marked, slopes)
        if not slope.dtype.is_complex:
            return [None, slope]
        growth = matrices.real_part(slope)
        return [mul_no_nan(sub(slope, growth), call.outputs[0]), growth]


def _products_of_the_rest(values: np.ndarray, order: int) -> np.ndarray:
    """For each choice of `order` distinct values, the product of the others. Zero for repeats."""
    choices: Sequence[np.ndarray] = np.indices((values.shape[1],) * order, sparse=True)

    def without_chosen(terms: np.ndarray) -> np.ndarray:
        return terms.sum(1).reshape(-1, *[1] * order) - sum(terms[:, i] for i in choices)

    keep = without_chosen(values == 0) == 0
    for i, j in itertools.combinations(choices, 2):
        keep &= i != j
    return np.where(keep, np.exp(without_chosen(np.log(values + (values == 0), dtype=float))), 0)


def _cofactors_by_svd(a: np.ndarray, directions: Sequence[np.ndarray]) -> np.ndarray:
    """Leibniz's formula, in the bases that make the matrix diagonal. It divides by nothing."""
    u, values, vh = np.linalg.svd(a)
    u_h, v = u.conj().mT, vh.conj().mT
    rotated, order = [u_h @ e @ v for e in directions], len(directions) + 1
    weights, total = _products_of_the_rest(values, order), 0
    for image in itertools.permutations(range(order)):
        operands: list[Any] = [weights, [..., *range(order)], np.eye(a.shape[1]), [image[0], order]]
        for i, e in enumerate(rotated, 1):
            operands += [e, [..., i, image[i]]]
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(image, 2))
        total += sign * np.einsum(*operands, [..., 0, order], optimize=True)
    return np.linalg.det(u @ vh)[:, None, None] * (u.conj() @ total @ vh.conj())


class Cofactors(MatrixPrimitive[NoParams]):
    """The gradient of the determinant, differentiated along each operand after the first.

    It is symmetric and linear in those, so one rule gives every order, at singular matrices too.
    """

    name = "cofactors"

    @finite_only
    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> Arrays:
        a, *directions = stacks
        if not directions and (scale := np.linalg.det(a)).all():
            quick = scale[:, None, None] * np.linalg.inv(a).mT
            if np.isfinite(quick).all():
                return quick
        return _cofactors_by_svd(a, directions)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        """A tangent of the matrix is one more direction, and that of a direction replaces it."""
        terms = [
            self.bind(*(sizes.replace(call.inputs, i, t) if i else (*call.inputs, t)))
            for i, t in enumerate(tangents)
            if t is not None
        ]
        return functools.reduce(add, terms)

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        return conj(self.bind(*sizes.replace(call.inputs, index, conj(cotangent))))


determinant, log_determinant, cofactors = Determinant(), LogDeterminant(), Cofactors()
