"""Extreme eigenpairs in the memory of a few vectors, where a Lanczos basis would not fit.

The three-term recurrence needs two vectors at a time. A first run keeps only its coefficients, and
a second from the same start adds up the eigenvector. Each run finds one pair, orthogonal to those
already known. The last run shows that none was missed, by the bound that lanczos.py describes.

The vectors stay tensors of the matrix's dtype, so that nothing is copied or widened.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

import tapeflow as tf
from tapeflow._src.ir.types import Tensor
from tapeflow.curvature.lanczos import INEXACT, MISS_CHANCE, SIDES, SORT_KEYS, Eigenpairs, Problem
from tapeflow.curvature.staging import for_each_shape
from tapeflow.curvature.vectors import inner_products, norm

Multiply = Callable[[Tensor], Tensor]  # Of a block of one row.


def vectors_needed(k: int) -> int:
    """The two of the recurrence, and the answer: as found, as mixed, and as it is handed out."""
    return 3 * k + 2


def _dot(a: Tensor, b: Tensor) -> float:
    return float(inner_products(np.asarray(a), np.asarray(b))[0, 0])


def _length(x: Tensor) -> float:
    return norm(np.asarray(x)[0])


@for_each_shape
def _weighted_sum(weights: Tensor, vectors: Sequence[Tensor]) -> Tensor:
    return tf.add_n([weights[i] * x for i, x in enumerate(vectors)])


def _combined(weights: Sequence[float] | np.ndarray, vectors: Sequence[Tensor]) -> Tensor:
    return _weighted_sum(tf.constant(np.asarray(weights), vectors[0].dtype), list(vectors))


class _Step(NamedTuple):
    vector: Tensor
    diagonal: float
    coupling: float  # With the next vector.


class _Search:
    def __init__(self, multiply: Multiply, problem: Problem) -> None:
        self.multiply, self.problem, self.key = multiply, problem, SORT_KEYS[problem.which]
        self.epsilon, self.norm = float(np.finfo(problem.dtype).eps), 0.0
        self.vectors: list[Tensor] = []
        self.values, self.residuals = np.empty(0), np.empty(0)

    def orthogonal(self, x: Tensor) -> Tensor:
        """`x` without its parts along the known vectors."""
        if not self.vectors:
            return x
        return _combined([1.0, *(-_dot(x, v) for v in self.vectors)], [x, *self.vectors])

    def unit(self, x: Tensor) -> Tensor:
        x = self.orthogonal(x)
        return _combined([1 / _length(x)], [x])

    def steps(self, seed: int) -> Iterator[_Step]:
        """The recurrence from a random start. The same seed repeats it exactly."""
        dims, dtype = [1, self.problem.size], tf.as_dtype(self.problem.dtype)
        vector = self.unit(tf.random.stateless_normal(dims, [seed, 0], dtype=dtype))
        previous, coupling = vector, 0.0
        while True:
            previous = _combined([1.0, -coupling], [self.multiply(vector), previous])
            diagonal = _dot(previous, vector)
            previous = self.orthogonal(_combined([1.0, -diagonal], [previous, vector]))
            coupling = _length(previous)
            self.norm = max(self.norm, math.hypot(diagonal, coupling))
            yield _Step(vector, diagonal, coupling)
            previous, vector = vector, _combined([1 / coupling], [previous])

    def edge(self) -> float:
        """The key that an eigenvalue must beat to enter the answer."""
        if len(self.values) < self.problem.k:
            return math.inf
        margin = self.problem.margin(self.values[-1], self.residuals[-1], self.norm)
        return float(self.key(self.values)[-1] - margin)

    def rules_out(self, diagonal: Sequence[float], couplings: Sequence[float]) -> bool:
        """Whether the Lanczos polynomials are too large at the edge for anything to lie past it."""
        bound = -self.edge()
        for side in SIDES[self.problem.which]:
            earlier, latest, squares, before = 0.0, 1.0, 1.0, 0.0
            for element, coupling in zip(diagonal, couplings, strict=True):
                following = (bound - side * element) * latest - before * earlier
                earlier, latest, before = latest, following / coupling, coupling
                squares += latest * latest
                if squares > self.problem.size / MISS_CHANCE**2:
                    break
            else:
                return False
        return True

    def first_run(self, seed: int) -> tuple[np.ndarray | None, bool]:
        """The next eigenvector's weights, or None if there is none, and whether that is certain."""
        problem = self.problem
        diagonal: list[float] = []
        couplings: list[float] = []
        most = (problem.maxiter + 1) * problem.basis_size
        # The runs' residuals must stay within tol when the vectors are mixed.
        tol = problem.tol / (2 * math.sqrt(problem.k))
        for _, element, coupling in itertools.islice(self.steps(seed), most):
            diagonal.append(element)
            couplings.append(coupling)
            value, weights = self.extreme_pair(diagonal, couplings)
            floor, enters = 2 * self.epsilon * self.norm, self.key(value) < self.edge()
            if enters and coupling * abs(weights[-1]) <= max(tol * abs(value), floor):
                return weights, True
            if not enters and (coupling <= floor or self.rules_out(diagonal, couplings)):
                return None, True
        return weights if enters else None, False

    def extreme_pair(
        self, diagonal: Sequence[float], couplings: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        scale = self.norm or 1.0
        matrix = np.divide(diagonal, scale), np.divide(couplings[:-1], scale)
        ends = [len(diagonal) - 1 if side > 0 else 0 for side in SIDES[self.problem.which]]
        pairs = [scipy.linalg.eigh_tridiagonal(*matrix, False, "i", (i, i)) for i in ends]
        values, weights = min(pairs, key=lambda pair: self.key(pair[0])[0])
        return values[0] * scale, weights[:, 0]

    def second_run(self, seed: int, weights: np.ndarray) -> Tensor:
        total = None
        for weight, step in zip(weights, self.steps(seed), strict=False):
            terms = [step.vector] if total is None else [step.vector, total]
            total = _combined([weight, 1.0][: len(terms)], terms)
            del step, terms  # They would hold two vectors during the next product.
        assert total is not None
        return total

    def merge(self, found: Tensor) -> None:
        """Takes the best pairs in the span of the known vectors and a new one (Rayleigh-Ritz)."""
        vectors, self.vectors = [*self.vectors, found], []
        projected = np.array(
            [[_dot(image, v) for v in vectors] for image in map(self.multiply, vectors)]
        )
        overlaps = [[_dot(u, v) for v in vectors] for u in vectors]
        values, weights = scipy.linalg.eigh(projected / 2 + projected.T / 2, overlaps)
        best = np.argsort(self.key(values), kind="stable")[: self.problem.k]
        self.values, self.vectors = values[best], [_combined(weights[:, i], vectors) for i in best]
        del vectors, found
        pairs = zip(self.values, self.vectors, strict=True)
        gaps = (_combined([1.0, -value], [self.multiply(v), v]) for value, v in pairs)
        self.residuals = np.array(list(map(_length, gaps)))

    def run(self) -> str | None:
        """Searches until no eigenvalue is missing. Returns the reason if that never happens."""
        failure = None
        for seed in range(2 * self.problem.k + 8):
            weights, is_certain = self.first_run(seed)
            if weights is not None:
                self.merge(self.unit(self.second_run(seed, weights)))
            if not is_certain:
                failure = "its steps were too few; try a larger tol, maxiter or memory"
            if len(self.values) == self.problem.k and (failure or weights is None):
                return failure
        return "it could not rule out that an eigenvalue was missed; try a larger tol or maxiter"

    def result(self, failure: str | None) -> Eigenpairs:
        problem = self.problem
        if not failure and not (self.residuals <= problem.limits(self.values, self.norm)).all():
            failure = INEXACT
        vectors, self.vectors = np.concatenate([np.asarray(v) for v in self.vectors]), []
        return Eigenpairs.of(problem, self.values, vectors, self.residuals, self.norm, failure)


def eigenpairs(multiply: Multiply, problem: Problem) -> Eigenpairs:
    """Solves the problem, or says why not."""
    search = _Search(multiply, problem)
    return search.result(search.run())
