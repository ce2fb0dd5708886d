"""The eigenpairs at one end of a symmetric matrix's spectrum, with a check that none is missing.

Lanczos iteration from one start sees one vector of each eigenspace, so it misses the copies of a
repeated eigenvalue, and its residuals do not show that. So the search has rounds:

1. Thick-restart Lanczos finds eigenpairs that are orthogonal to those already known.
2. Fresh products give the true residuals of the best `k`.
3. Lanczos from a new random start either shows that the rest of the spectrum stays behind the
   last of those, or comes upon an eigenvalue that does not, and the next round begins.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

import tapeflow as tf
from tapeflow.curvature.vectors import (
    Multiply,
    along_fixed_direction,
    combine_in_place,
    inner_products,
    norm,
    rounding_allowance,
    split,
)

# For each choice of eigenvalues, a key that sorts the wanted ones first.
SORT_KEYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LA": np.negative,
    "SA": np.positive,
    "LM": lambda values: -abs(values),
}
# The ends of the axis at which each choice looks.
SIDES = {"LA": [1.0], "SA": [-1.0], "LM": [1.0, -1.0]}
MISS_CHANCE = 1e-3  # The most that a check may risk overlooking an eigenvalue just past its edge.
# A search that is slow doubles its basis at every few restarts, within these bounds.
_RESTARTS_PER_GROWTH, _MOST_VECTORS, _MOST_BYTES = 6, 1024, 1 << 28


class Problem(NamedTuple):
    """What is asked, and of what kind of matrix."""

    size: int
    dtype: np.dtype[np.floating]
    precision: float  # The epsilon of the coarsest arithmetic in a product.
    k: int
    which: str
    tol: float
    maxiter: int
    room: int = sys.maxsize  # How many vectors the memory budget has room for.

    @property
    def vectors_needed(self) -> int:
        """The basis, the answer and its products in float64, and what a step works with."""
        return self.basis_size + 6 * self.k + 8

    @property
    def basis_size(self) -> int:
        return max(2 * self.k + 1, 20)

    @property
    def largest_basis(self) -> int:
        affordable = _MOST_BYTES // (self.size * self.dtype.itemsize)
        # A basis is copied as it grows, and the check keeps a second one.
        spare = (self.room - self.vectors_needed) // 2
        return max(self.basis_size, min(_MOST_VECTORS, affordable, spare))

    def limits(self, values: np.ndarray, matrix_norm: float) -> np.ndarray:
        """The residuals to accept. An eigenvalue near zero is only known to the rounding error."""
        floor = rounding_allowance(self.precision) * matrix_norm
        limits: np.ndarray = np.maximum(self.tol * np.abs(values), floor)
        return limits

    def margin(self, value: float, residual: float, matrix_norm: float) -> float:
        """By how much an eigenvalue must beat the last one to count as missed."""
        epsilon = float(np.finfo(self.dtype).eps)
        return float(max(self.tol * abs(value), 2 * residual, 16 * epsilon * matrix_norm))


class Eigenpairs(NamedTuple):
    """The best pairs that were found, the most extreme first."""

    values: np.ndarray
    vectors: np.ndarray  # In rows.
    resolution: np.ndarray  # For each value, how near another must be to pass for a copy of it.
    norm: float  # An estimate of the matrix's norm, from below.
    residual: float  # The largest relative one.
    failure: str | None  # Why they are not the answer.

    @classmethod
    def of(
        cls,
        problem: Problem,
        values: np.ndarray,
        vectors: np.ndarray,
        residuals: np.ndarray,
        matrix_norm: float,
        failure: str | None,
    ) -> Eigenpairs:
        """Checks the vectors that a search ended with, and sets their signs in place."""
        epsilon = float(np.finfo(problem.dtype).eps)
        overlaps = inner_products(vectors, vectors) - np.eye(len(vectors))
        if not failure and not np.abs(overlaps).max() <= rounding_allowance(epsilon):
            failure = "the eigenvectors are not orthonormal"
        # Signs that follow a fixed direction change continuously with the matrix.
        signs = np.where(along_fixed_direction(vectors) < 0, -1, 1)
        vectors *= signs[:, None].astype(vectors.dtype)
        resolution = np.maximum(10 * residuals, 32 * epsilon * matrix_norm)
        scales = problem.limits(values, matrix_norm) / problem.tol
        residual = float(np.max(residuals / np.where(scales > 0, scales, 1)))
        return cls(values, vectors, resolution, matrix_norm, residual, failure)


def eigenpairs(multiply: Multiply, problem: Problem) -> Eigenpairs:
    """Solves the problem, or says why not."""
    search = _Search(multiply, problem, np.empty((0, problem.size), problem.dtype))
    if problem.size <= problem.basis_size:  # Lanczos would take at least as many products.
        identity = np.eye(problem.size, dtype=problem.dtype)
        search.merge(identity, multiply(identity))
        return search.result(INEXACT if search.inaccurate().any() else None)
    return search.result(search.run())


def is_followed_closely(multiply: Multiply, problem: Problem, found: Eigenpairs) -> bool:
    """Whether the next eigenvalue may be a copy of the last one that was found."""
    if problem.k == problem.size:
        return False
    if not found.norm:
        return True
    search = _Search(multiply, problem, found.vectors, seed=1)
    edge = SORT_KEYS[problem.which](found.values)[-1] + found.resolution[-1]
    nothing = _Explored(np.empty(0), found.vectors[:0], np.empty(0), None)
    return search.reaches(edge, nothing) is not False


INEXACT = (
    "fresh products do not confirm the eigenvectors, so the products are too inexact for this tol, "
    "or the matrix is not symmetric, as a custom gradient can make it"
)


class _Explored(NamedTuple):
    """Ritz pairs that were not wanted. Each has the residual `coupling * link`."""

    values: np.ndarray
    vectors: np.ndarray
    couplings: np.ndarray
    link: np.ndarray | None


class _Search:
    """The best pairs so far. Each iteration keeps to the space that is orthogonal to them."""

    def __init__(
        self, multiply: Multiply, problem: Problem, vectors: np.ndarray, seed: int = 0
    ) -> None:
        self.multiply, self.problem, self.key = multiply, problem, SORT_KEYS[problem.which]
        self.random = np.random.default_rng(seed)
        self.epsilon = float(np.finfo(problem.dtype).eps)
        self.vectors, self.images = vectors, np.empty((0, problem.size))
        self.values, self.residuals = np.empty(0), np.empty(0)
        self.norm, self.steps = 0.0, 0
        self.ceiling = math.inf  # For all residuals alike, once those of a round were too large.

    def run(self) -> str | None:
        """Searches until the pairs pass both checks. Returns the reason if they never do."""
        retries = 0
        for _ in range(2 * self.problem.k + 8):
            found, explored, converged = self.iterate()
            self.merge(found, np.concatenate([self.multiply(row[None]) for row in found]))
            if self.inaccurate().any():
                if not converged:
                    restarts = self.problem.maxiter
                    return f"{restarts} restarts were too few; try a larger tol or maxiter"
                if retries == 2:
                    return INEXACT
                retries += 1
                # Merging can mix the residuals of large eigenvalues into those of small ones.
                self.ceiling = float(self.limits().min()) / (2 * math.sqrt(self.problem.k))
                self.keep(self.residuals <= self.ceiling)
            else:
                missed = self.reaches(self.key(self.values)[-1] - self.margin(), explored)
                if missed is None:
                    break
                if not missed:
                    return None
            del found, explored  # They hold the basis, and the next round makes another.
        return "it could not rule out that an eigenvalue was missed; try a larger tol or maxiter"

    def result(self, failure: str | None) -> Eigenpairs:
        found = self.values, self.vectors, self.residuals
        return Eigenpairs.of(self.problem, *found, self.norm, failure)

    def limits(self) -> np.ndarray:
        return self.problem.limits(self.values, self.norm)

    def inaccurate(self) -> np.ndarray:
        return ~(self.residuals <= self.limits())

    def margin(self) -> float:
        return self.problem.margin(self.values[-1], self.residuals[-1], self.norm)

    def keep(self, chosen: np.ndarray) -> None:
        self.values, self.residuals = self.values[chosen], self.residuals[chosen]
        self.vectors, self.images = self.vectors[chosen], self.images[chosen]

    def merge(self, found: np.ndarray, images: np.ndarray) -> None:
        """Takes the best pairs in the span of the known vectors and new ones (Rayleigh-Ritz)."""
        vectors = np.concatenate([self.vectors, found])
        images = np.concatenate([self.images, images]) if len(self.images) else images
        projected = inner_products(vectors, images)
        values, weights = scipy.linalg.eigh(
            projected / 2 + projected.T / 2, inner_products(vectors, vectors)
        )
        best = np.argsort(self.key(values), kind="stable")[: self.problem.k]
        self.norm = max(self.norm, float(np.abs(values).max()))
        self.values = values[best]
        self.vectors = combine_in_place(vectors, weights[:, best])
        self.images = combine_in_place(images, weights[:, best])
        pairs = zip(self.values, self.vectors, self.images, strict=True)
        self.residuals = np.array([norm(image - value * v) for value, v, image in pairs])

    def random_vector(self, basis: np.ndarray) -> np.ndarray:
        """A unit vector that is orthogonal to the known ones, and to `basis`."""
        draw = self.random.standard_normal(self.problem.size, self.problem.dtype)
        direction = split(draw, basis, self.vectors).direction
        assert direction is not None, "the vectors span the whole space"
        return direction

    def times(self, vector: np.ndarray) -> np.ndarray:
        product: np.ndarray = self.multiply(vector[None])[0]
        self.norm, self.steps = max(self.norm, norm(product)), self.steps + 1
        return product

    def wanted(self, values: np.ndarray) -> np.ndarray:
        """The positions of the ascending Ritz values that belong among the best `k`."""
        known, k = self.key(self.values), self.problem.k
        if len(known) == k:
            known = known - self.margin() / 2  # A mere copy of the last one displaces nothing.
        best = np.argsort(np.concatenate([known, self.key(values)]), kind="stable")[:k]
        entering = best[best >= len(known)] - len(known)
        return entering if len(entering) else self.ends(len(values))

    def ends(self, count: int) -> np.ndarray:
        return np.unique([count - 1 if side > 0 else 0 for side in SIDES[self.problem.which]])

    def has_converged(self, values: np.ndarray, couplings: np.ndarray) -> bool:
        """Whether Ritz pairs are accurate enough to stay within `tol` when they are merged."""
        if len(values) + len(self.values) < self.problem.k:
            return False
        targets = np.minimum(self.problem.tol / 2 * np.abs(values), self.ceiling)
        return bool((np.abs(couplings) <= np.maximum(targets, 2 * self.epsilon * self.norm)).all())

    def iterate(self) -> tuple[np.ndarray, _Explored, bool]:
        """Thick-restart Lanczos: the wanted Ritz vectors, the rest, and whether it converged."""
        problem, room = self.problem, self.problem.size - len(self.vectors)
        basis = np.empty((min(room, problem.basis_size), problem.size), problem.dtype)
        projected, size, restarts = np.zeros((len(basis), len(basis))), 0, 0
        vector = self.random_vector(basis[:0])
        while True:
            basis[size] = vector
            size += 1
            coefficients, length, direction = split(self.times(vector), basis[:size], self.vectors)
            projected[size - 1, :size] = projected[:size, size - 1] = coefficients
            # Decomposing a large projection at every step would cost more than the products.
            if size == len(basis) or size % (1 + size // 24) == 0:
                # NumPy's would start threads, which take 50 times as long on a busy machine.
                values, weights = map(np.asarray, tf.linalg.eigh(projected[:size, :size]))
                self.norm = max(self.norm, float(np.abs(values).max()))
                wanted = self.wanted(values)
                couplings = length * weights[-1]
                converged = size == room or self.has_converged(values[wanted], couplings[wanted])
                if converged or (size == len(basis) and restarts == problem.maxiter):
                    others = np.setdiff1d(np.arange(size), wanted)
                    ritz = combine_in_place(basis, weights[:, np.r_[wanted, others]])
                    found, rest = np.split(ritz, [len(wanted)])
                    explored = _Explored(values[others], rest, couplings[others], direction)
                    return found, explored, converged
            vector = self.random_vector(basis[:size]) if direction is None else direction
            if size < len(basis):
                continue
            restarts += 1
            larger = min(2 * size, room, problem.largest_basis)
            if restarts % _RESTARTS_PER_GROWTH == 0 and larger > size:
                basis = np.pad(basis, [(0, larger - size), (0, 0)])
                projected = np.pad(projected, (0, larger - size))
            else:
                best = np.argsort(self.key(values))[: (size + len(wanted) - 1) // 2]
                kept = np.union1d(best, self.ends(size))
                size = len(combine_in_place(basis, weights[:, kept]))
                projected[:size, :size] = np.diag(values[kept])

    def reaches(self, edge: float, explored: _Explored) -> bool | None:
        """Whether another eigenvalue has a key below `edge`. None if that stays undecided."""
        problem = self.problem
        if (self.key(explored.values) <= edge).any():
            return True
        room = problem.size - len(self.vectors) - len(explored.vectors)
        for side in SIDES[problem.which] if room else ():
            answer = self._crosses(side, -edge, explored, 2, max(100, 2 * self.steps))
            if answer is None:  # Vectors that lose their orthogonality can slow it without bound.
                window = min(problem.largest_basis, room)
                steps = max(window, problem.maxiter * problem.basis_size, 2 * self.steps)
                answer = self._crosses(side, -edge, explored, window, steps)
            if answer is not False:
                return answer
        return False

    def _crosses(
        self, side: float, bound: float, explored: _Explored, window: int, steps: int
    ) -> bool | None:
        """Whether `side` times another eigenvalue exceeds `bound`, by Lanczos from a random start.

        The explored vectors are eliminated first. Their Schur complement differs from the rest of
        the matrix by one outer product, and crosses the bound exactly if the matrix does. But it
        lacks the eigenvalues that lie just short of the bound, which would slow the iteration.

        The Lanczos polynomials change sign at the bound once a Ritz value has crossed it. Until
        then, the start's squared length in the eigenvectors past it is at most 1 over the sum of
        their squares there. A random start is unlikely to have much less than 1 / size in any one.
        """
        couplings, link = explored.couplings, explored.link
        shift = side * np.sum(couplings / (bound - side * explored.values) * couplings)
        recent = np.empty((window, self.problem.size), self.problem.dtype)
        vector = self.random_vector(explored.vectors)
        earlier, latest, squares, coupling = 0.0, 1.0, 1.0, 0.0
        for step in range(steps):
            recent[step % window] = vector
            product = self.times(vector)
            if link is not None:
                product += shift * np.float64(link @ vector) * link
            along, length, direction = split(
                product, recent[: step + 1], self.vectors, explored.vectors
            )
            following = float(bound - side * along[step % window]) * latest - coupling * earlier
            if following < 0 or direction is None:
                return following < 0
            earlier, latest = latest, following / length
            squares += latest * latest
            if squares > self.problem.size / MISS_CHANCE**2:
                return False
            vector, coupling = direction, length
        return None
