"""A matrix that is diagonal once each block is rotated on its two sides."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

import tapeflow as tf
from tapeflow import distribute
from tapeflow._src.ir.types import Tensor
from tapeflow.curvature.factors import Pair
from tapeflow.curvature.gradients import Basis
from tapeflow.curvature.host import Matrix
from tapeflow.curvature.network import Parts
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.staging import for_each_shape

_ROUNDING = 8  # In epsilons of a factor's largest eigenvalue: what cannot be told from zero.


class Eigenbasis(NamedTuple):
    """A basis for each block, and the eigenvalues of each part."""

    bases: list[Basis]
    values: list[Tensor]
    has_null_space: bool  # Whether a factor has one, so that some eigenvalues are only rounding.

    def flat_values(self) -> np.ndarray:
        return np.concatenate([np.asarray(x).ravel() for x in self.values])


def _decomposed(factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pairs = [scipy.linalg.eigh(x, check_finite=False, driver="evd") for x in factor]
    values, vectors = map(np.stack, zip(*pairs, strict=True))
    noise = _ROUNDING * np.finfo(factor.dtype).eps * np.abs(values).max(1, keepdims=True)
    return np.where(np.abs(values) <= noise, 0, values), vectors


def _eigenpairs(matrices: Sequence[Tensor], title: str, progress: bool) -> list[list[Tensor]]:
    """The values and vectors of each stack of matrices. The ranks divide them, largest first."""
    order = sorted(range(len(matrices)), key=lambda i: -matrices[i].dims[1])
    rank, ranks = distribute.rank(), distribute.size()
    found = {}
    with progress_bar(title, "factor", len(order[rank::ranks]), progress) as bar:
        for i in order[rank::ranks]:
            found[i] = [tf.constant(x) for x in _decomposed(np.asarray(matrices[i]))]
            bar.update()
    for turn, i in enumerate(order if ranks > 1 else ()):
        pair = found.get(i) or [matrices[i][:, 0], matrices[i]]  # Only its types count.
        found[i] = distribute.broadcast(pair, turn % ranks)
    return [found[i] for i in range(len(matrices))]


def decompose(
    parts: Parts,
    factors: Mapping[int, Pair],
    diagonals: Mapping[int, Tensor],
    title: str,
    progress: bool,
) -> Eigenbasis:
    sides = [x for pair in factors.values() for x in pair]
    pairs = iter(_eigenpairs([x for x in sides if len(x.dims) == 3], title, progress))
    bases, values, has_null_space = [Basis()] * len(parts.blocks), dict(diagonals), False
    for i, pair in factors.items():
        (left, u), (right, v) = (next(pairs) if len(x.dims) == 3 else (x, None) for x in pair)
        bases[i], values[i] = Basis(u, v), left[:, :, None] * right[:, None]
        has_null_space |= not (np.asarray(left).all() and np.asarray(right).all())
    return Eigenbasis(bases, [values[i] for i in range(len(values))], has_null_space)


def _powered(
    parts: Parts,
    rows: Tensor,
    bases: Sequence[Basis],
    values: Sequence[Tensor],
    damping: Tensor,
    power: float,
) -> Tensor:
    results = []
    for i, (stack, eigenvalues) in enumerate(zip(parts.split(rows), values, strict=True)):
        basis, damped = bases[i] if i < len(bases) else Basis(), eigenvalues + damping
        scales = {1: damped, -1: 1 / damped, -0.5: tf.math.rsqrt(damped)}[power]
        results.append(basis.transposed().rotate(basis.rotate(stack) * scales))
    return parts.join(results)


class Rotations:
    """The programs that work with any eigenbasis of some parts."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._powered = parts, for_each_shape(functools.partial(_powered, parts))

    def power(self, matrix: Eigenbasis, rows: Tensor, damping: Tensor, power: float) -> Tensor:
        """The product of rows with a power of the damped matrix: 1, -1 or -1/2."""
        return self._powered(rows, matrix.bases, matrix.values, damping, power)

    def diagonal(self, matrix: Eigenbasis) -> Tensor:
        values = list(matrix.values)
        for i, basis in enumerate(matrix.bases):
            squares = Basis(*(None if x is None else x * x for x in basis))
            values[i] = squares.transposed().rotate(values[i][None])[0]
        return self._parts.vector(values)


class RotatedMatrix(Matrix):
    """An eigenbasis as the iterative solvers see it. It has no operands."""

    def __init__(self, name: str, size: int, rotations: Rotations, matrix: Eigenbasis) -> None:
        dtype = matrix.values[0].dtype
        super().__init__(name, size, dtype, float(dtype.info.eps))
        self._rotations, self._matrix = rotations, matrix

    def multiply(self, rows: Tensor, operands: Sequence[Tensor]) -> Tensor:
        return self._rotations.power(self._matrix, rows, tf.zeros([], self.dtype), 1)
