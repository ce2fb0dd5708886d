"""The density of a spectrum, by stochastic Lanczos quadrature."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg


def quadrature(
    multiply: Callable[[np.ndarray], np.ndarray], start: np.ndarray, steps: int, precision: float
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights, by `steps` Lanczos iterations, for the spectrum that `start` sees."""
    basis = np.zeros((min(steps, len(start)), len(start)), start.dtype)
    diagonal: list[float] = []
    beside: list[float] = []
    vector = start / np.linalg.norm(start)
    for step in range(len(basis)):
        basis[step], known = vector, basis[: step + 1]
        product = multiply(vector)
        diagonal.append(float(vector @ product))
        # Rounding brings back directions that were removed, and with them ghost eigenvalues.
        rest = product - (known @ product) @ known
        rest -= (known @ rest) @ known
        beside.append(float(np.linalg.norm(rest)))
        if beside[-1] <= 10 * precision * max(map(abs, diagonal + beside)):
            break
        vector = rest / beside[-1]
    nodes, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside[:-1])
    return nodes, vectors[0] ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class Density:
    """An estimate of how eigenvalues are spread: the share `weights[i]` lies near `nodes[i]`."""

    nodes: np.ndarray
    weights: np.ndarray

    def _width(self, width: float | None) -> float:
        return width or float(np.ptp(self.nodes) or np.abs(self.nodes).max() or 1) / 100

    def __call__(self, points: Any, width: float | None = None) -> np.ndarray:
        """Returns the density at `points`, blurred by `width`: 1% of the range unless given."""
        width = self._width(width)
        distances = (np.asarray(points)[..., None] - self.nodes) / width
        return np.exp(-(distances**2) / 2) @ self.weights / (width * np.sqrt(2 * np.pi))  # type: ignore[no-any-return]

    def plot(self, axes: Any = None, width: float | None = None, **style: Any) -> Any:
        """Draws it on a log scale, on Matplotlib's `axes` or new ones, and returns those."""
        if axes is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("a plot needs Matplotlib: pip install matplotlib") from error
            axes = pyplot.subplots()[1]
        margin = 5 * self._width(width)
        points = np.linspace(self.nodes.min() - margin, self.nodes.max() + margin, 1000)
        values = self(points, width)
        axes.semilogy(points, np.maximum(values, 1e-7 * values.max()), **style)
        axes.set(xlabel="eigenvalue", ylabel="density")
        return axes
