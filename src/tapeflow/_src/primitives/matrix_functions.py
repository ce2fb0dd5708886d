"""Analytic functions of a matrix: the exponential, the square root and the logarithm.

The derivative of f at A along E is the top right block of f([[A, E], [0, A]]). That holds for
repeated eigenvalues and defective matrices alike, and applied to itself it gives every order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import Arrays, Tangents, given
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.elementwise import INEXACT
from tapeflow._src.primitives.matrices import MatrixPrimitive, finite_only

_ROOT_LIMIT = 64  # More square roots than any nonsingular matrix needs to come near the identity.


def _norms(a: np.ndarray) -> np.ndarray:
    """The 1-norm of each matrix, in a shape that broadcasts with the stack."""
    return np.abs(a).sum(1, keepdims=True).max(2, keepdims=True)


def _exponential(a: np.ndarray) -> np.ndarray:
    if len(a) <= a.shape[1]:  # SciPy loops over the matrices in Python.
        import scipy.linalg

        return scipy.linalg.expm(a)
    # Scaling and squaring. Below norm 1, the Padé approximant of degree 8 is exact to rounding.
    halvings = np.frexp(_norms(a))[1].clip(0)
    x, term = a * 0.5**halvings, np.eye(a.shape[1])
    numerator = denominator = term
    for k in range(1, 9):
        term = term @ x * ((9 - k) / (k * (17 - k)))
        numerator, denominator = numerator + term, denominator + (-1) ** k * term
    y = np.linalg.solve(denominator, numerator)
    for done in range(halvings.max()):
        y = np.where(done < halvings, y @ y, y)
    return y


def _square_root(a: np.ndarray) -> np.ndarray:
    import scipy.linalg

    root = scipy.linalg.sqrtm(a)
    if np.iscomplexobj(a):
        return root
    # Rounding can give a singular matrix a slightly negative eigenvalue.
    is_real = _norms(root.imag) <= 4 * np.finfo(a.dtype).eps ** 0.5 * _norms(root.real)
    return np.where(is_real, root.real, np.nan)


def _logarithm(a: np.ndarray) -> np.ndarray:
    """Inverse scaling and squaring, for the whole batch at once, which SciPy does not do."""
    a, unit = a.astype(np.complex128), np.eye(a.shape[1])
    a[np.linalg.slogdet(a).sign == 0] = np.nan
    scale = np.ones((len(a), 1, 1))
    for _ in range(_ROOT_LIMIT):
        if not (far := (_norms(a - unit) > 0.25).ravel()).any():
            break
        a[far], scale[far] = _square_root(a[far]), 2 * scale[far]
    # log(I + X) is the integral of X / (I + t X) over t from 0 to 1.
    x, (nodes, weights) = a - unit, np.polynomial.legendre.leggauss(8)
    terms = np.linalg.solve(unit + np.multiply.outer((nodes + 1) / 2, x), x)
    return scale * np.tensordot(weights / 2, terms, 1)


class MatrixFunction(MatrixPrimitive[NoParams]):
    def __init__(
        self, name: str, function: Callable[[np.ndarray], np.ndarray], kinds: str = INEXACT
    ) -> None:
        self.name, self.function, self.kinds = name, function, kinds

    @finite_only
    def compute(self, stacks: Sequence[np.ndarray], params: NoParams) -> Arrays:
        (a,) = stacks
        return self.function(a)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        return frechet.bind(call.inputs[0], *given(tangents), params=FrechetParams(self))


def _block_triangle(a: Tensor, e: Tensor) -> Tensor:
    last = len(a.dims) - 1
    halves = [layout.concat(pair, last) for pair in ([a, e], [layout.zeros(a.type), a])]
    return layout.concat(halves, last - 1)


class FrechetParams(NamedTuple):
    of: MatrixFunction


class Frechet(MatrixPrimitive[FrechetParams]):
    """The derivative `of` a matrix function at the first operand, along the second."""

    name = "frechet"

    @finite_only
    def compute(self, stacks: Sequence[np.ndarray], params: FrechetParams) -> Arrays:
        a, e = stacks
        # A direction far longer than the matrix would cost accuracy.
        scale = _norms(e) / _norms(a)
        scale[~np.isfinite(scale) | (scale == 0)] = 1
        n = a.shape[1]
        blocks = np.block([[a, e / scale], [np.zeros_like(a), a]])
        return scale * params.of.function(blocks)[:, :n, n:]

    def jvp(self, call: Call[FrechetParams], tangents: Tangents) -> Tensor:
        (a, e), (da, de) = call.inputs, tangents
        if da is None:
            return self.bind(a, *given(tangents), params=call.params)
        blocks = _block_triangle(a, e), _block_triangle(da, layout.or_zeros(de, e))
        n = a.dims[-1]
        return matrices.columns(matrices.rows(self.bind(*blocks, params=call.params), 0, n), n, n)

    def transpose(self, call: Call[FrechetParams], cotangent: Tensor, index: int) -> Tensor:
        derivative = self.bind(call.inputs[0], matrices.adjoint(cotangent), params=call.params)
        return matrices.adjoint(derivative)


frechet = Frechet()
expm = MatrixFunction("expm", _exponential)
sqrtm = MatrixFunction("sqrtm", _square_root)
logm = MatrixFunction("logm", _logarithm, "c")
