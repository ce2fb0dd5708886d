"""Symmetric linear systems, by conjugate gradients, and by MINRES where those break down.

The solver of one system is a generator, which yields each vector that it needs multiplied and is
sent the product. So any number of systems advance together, and share each pass over the data.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import NamedTuple, TypeVar

import numpy as np

from tapeflow.curvature.vectors import Multiply, binary_scale, norm, rounding_allowance

Result = TypeVar("Result")
Steps = Generator[np.ndarray, np.ndarray, Result]
# The residual of a positive definite system grows by at most the root of its condition number.
_MOST_GROWTH = 1e16


class Solution(NamedTuple):
    x: np.ndarray
    residual: float  # The true one, relative to the right side.
    failure: str | None  # Why that is above the tolerance.


def solve_rows(
    multiply: Multiply, rows: np.ndarray, rtol: float, maxiter: int, precision: float
) -> list[Solution]:
    """Solves a system for each row. `precision` is the epsilon of the products' arithmetic."""
    running = {i: _System(rtol, maxiter, precision).solve(b) for i, b in enumerate(rows)}
    solutions: dict[int, Solution] = {}
    products = None
    while True:
        # Finished rows stay in the block, as zeros, since each new shape would be compiled anew.
        block = np.zeros(rows.shape)
        for i, steps in list(running.items()):
            try:
                with np.errstate(all="ignore"):
                    block[i] = next(steps) if products is None else steps.send(products[i])
            except StopIteration as stop:
                solutions[i] = stop.value
                del running[i]
        if not running:
            return [solutions[i] for i in range(len(rows))]
        products = multiply(block)


class _System:
    """The solver of one system, and what it has learned of the matrix."""

    def __init__(self, rtol: float, maxiter: int, precision: float) -> None:
        self.rtol, self.maxiter, self.precision = rtol, maxiter, precision
        self.iterations = 0
        self.broke_down = False
        self.norm = 0.0  # The most that the matrix has stretched a vector.
        self.least_stretch = self.least_curvature = math.inf

    def solve(self, given: np.ndarray) -> Steps[Solution]:
        """Iterates, measures the true residual, and starts again from that while it helps."""
        if not given.any():
            return Solution(given, 0.0, None)
        if not np.isfinite(given).all():
            return Solution(given * np.nan, math.nan, "the right side is not finite")
        scale = binary_scale(given.astype(np.float64))
        b = given.astype(np.float64) / scale
        length = norm(b)
        best, rest = Solution(np.zeros_like(given), 1.0, None), b
        while True:
            had_broken_down = self.broke_down
            method = self.minres if self.broke_down else self.conjugate_gradients
            step = yield from method(rest, self.rtol * length / 2)
            exact = best.x + step * scale
            x = exact.astype(given.dtype)
            if not np.isfinite(x).all():
                return best._replace(
                    failure=self.diagnosis(f"the solution overflows {given.dtype}")
                )
            # The residual that an iteration keeps drifts away from the true one.
            gap = b - (yield x.astype(np.float64) / scale)
            found = Solution(x, norm(gap) / length, None)
            if found.residual <= self.rtol:
                return found
            if step.any() and np.abs(exact).max() < np.finfo(given.dtype).tiny:
                return found._replace(failure=f"the solution underflows {given.dtype}")
            stalled = not found.residual < best.residual / 2
            # Conjugate gradients that are cut short give a useful step, whatever its residual.
            if found.residual < best.residual or not self.broke_down:
                best, rest = found, gap
            if self.iterations >= self.maxiter:
                reason = f"{self.maxiter} iterations were too few; try more damping or iterations"
                return best._replace(failure=self.diagnosis(reason))
            if stalled and self.broke_down == had_broken_down:
                reason = "rounding keeps it from improving; try more damping or a larger rtol"
                return best._replace(failure=self.diagnosis(reason))

    def diagnosis(self, reason: str) -> str:
        """The reason for stopping, after whatever is known to be wrong with the matrix."""
        negligible = rounding_allowance(self.precision) * self.norm
        faults = []
        if self.least_curvature < -negligible:
            faults.append(f"indefinite, with an eigenvalue of {self.least_curvature:.3g} or less")
        if self.least_stretch <= negligible:
            faults.append("singular, or nearly so")
        return f"the matrix is {', and '.join(faults)}, and {reason}" if faults else reason

    def times(self, unit: np.ndarray) -> Steps[tuple[np.ndarray, float]]:
        """The product with a unit vector, and the curvature along it."""
        product = yield unit
        curvature, stretch = float(unit @ product), norm(product)
        self.iterations += 1
        self.norm = max(self.norm, stretch)
        self.least_stretch = min(self.least_stretch, stretch)
        self.least_curvature = min(self.least_curvature, curvature)
        return product, curvature

    def conjugate_gradients(self, b: np.ndarray, target: float) -> Steps[np.ndarray]:
        x, rest, direction = np.zeros_like(b), b.copy(), b
        first = length = norm(b)
        while length > target and self.iterations < self.maxiter:
            reach = norm(direction)
            unit = direction / reach
            product, curvature = yield from self.times(unit)
            if curvature <= 0:
                self.broke_down = True
                break
            distance = length / reach * length / curvature
            rest -= distance * product
            previous, length = length, norm(rest)
            if not length < _MOST_GROWTH * first:
                self.broke_down = True
                break
            x += distance * unit
            direction = rest + (length / previous) ** 2 * direction
        return np.zeros_like(b) if self.broke_down and not length < first else x

    def minres(self, b: np.ndarray, target: float) -> Steps[np.ndarray]:
        """Minimizes the residual, by Givens rotations of the Lanczos tridiagonal matrix."""
        x, residual = np.zeros_like(b), norm(b)
        vector, previous, coupling = b / residual, np.zeros_like(b), 0.0
        direction = old_direction = np.zeros_like(b)
        cos, sin, old_cos, old_sin = 1.0, 0.0, 1.0, 0.0
        first, least_squares, least_stretch = residual, x, math.inf
        while abs(residual) > target and self.iterations < self.maxiter:
            product, curvature = yield from self.times(vector)
            following = product - curvature * vector - coupling * previous
            length = norm(following)
            diagonal = cos * curvature - old_cos * sin * coupling
            stretch = math.hypot(diagonal, cos * length)  # Of the residual, by the matrix.
            self.least_stretch = min(self.least_stretch, stretch)
            if stretch < least_stretch:
                least_squares, least_stretch = x, stretch
            # Past the least-squares solution of a singular system, x only grows, until the rounding
            # of its product is as large as the right side.
            rounding = self.precision * self.norm
            if stretch <= rounding or rounding * norm(x) > first / 10:
                return least_squares
            above, far_above = sin * curvature + old_cos * cos * coupling, old_sin * coupling
            pivot = math.hypot(diagonal, length)
            old_cos, old_sin, cos, sin = cos, sin, diagonal / pivot, length / pivot
            new_direction = (vector - above * direction - far_above * old_direction) / pivot
            old_direction, direction = direction, new_direction
            x = x + cos * residual * direction
            residual *= -sin
            previous, vector, coupling = vector, following / length, length
        return x
