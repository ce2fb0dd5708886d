"""The density of a spectrum, by stochastic Lanczos quadrature."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from tapeflow.curvature.errors import ConvergenceError
from tapeflow.curvature.vectors import Multiply, norm, split

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def quadrature(
    multiply: Multiply, start: np.ndarray, steps: int, precision: float, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights, by `steps` Lanczos iterations, for the spectrum that `start` sees.

    Each vector is made orthogonal to the last `window`, which must be at least two. Where those are
    not all, an eigenvalue may give several nodes, which share its weight.
    """
    steps = min(steps, len(start))
    basis = np.zeros((min(steps, window), len(start)), start.dtype)
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    vector, scale, asymmetry = start / norm(start), 0.0, 0.0
    for step in range(steps):
        basis[step % window] = vector
        # Rounding brings back directions that were removed, and with them ghost eigenvalues.
        coefficients, length, direction = split(multiply(vector[None])[0], basis[: step + 1])
        if step:
            asymmetry = max(asymmetry, abs(coefficients[(step - 1) % window] - off_diagonal[-1]))
        diagonal.append(coefficients[step % window])
        off_diagonal.append(length)
        scale = max(scale, abs(diagonal[-1]), length)
        if direction is None or length <= np.finfo(start.dtype).eps * scale:
            break
        vector = direction
    if asymmetry > 10 * math.sqrt(precision) * scale:
        raise ConvergenceError(
            "the products are not those of one symmetric matrix, as a custom gradient can cause",
            asymmetry / scale,
        )
    scale = scale or 1.0
    nodes, vectors = scipy.linalg.eigh_tridiagonal(
        np.divide(diagonal, scale), np.divide(off_diagonal[:-1], scale), lapack_driver="stev"
    )
    return nodes * scale, vectors[0] ** 2


@dataclasses.dataclass(frozen=True, eq=False)
class Density:
    """An estimate of how the eigenvalues of a matrix are spread, as `density()` returns it.

    Args:
        nodes: Positions on the axis of eigenvalues, in ascending order.
        weights: The fraction of the eigenvalues that lies near each node. They sum to 1.

    Examples:
        >>> density = tf.curvature.Density(np.array([0.0, 1.0]), np.array([0.75, 0.25]))
        >>> density([0.0, 1.0], width=0.1).round(2)
        array([2.99, 1.  ])
    """

    nodes: np.ndarray
    weights: np.ndarray

    def _width(self, width: float | None) -> float:
        if width is not None and not width >= 0:
            raise ValueError(f"width must be positive, not {width}")
        return width or float(np.ptp(self.nodes) or np.abs(self.nodes).max() or 1) / 100

    def __call__(self, points: ArrayLike, width: float | None = None) -> np.ndarray:
        """Evaluates the density.

        Args:
            points: Positions on the axis of eigenvalues.
            width: The deviation of the Gaussian that blurs each node, by default 1% of their range.

        Returns:
            An array like `points`.
        """
        width = self._width(width)
        distances = (np.asarray(points)[..., None] - self.nodes) / width
        blurred: np.ndarray = np.exp(-(distances**2) / 2) @ self.weights
        return blurred / (width * math.sqrt(2 * math.pi))

    def plot(self, axes: Axes | None = None, width: float | None = None, **style: Any) -> Axes:
        """Draws the density on a log scale. It needs Matplotlib.

        Args:
            axes: The Matplotlib axes to draw on, by default those of a new figure.
            width: The deviation of the Gaussian that blurs each node, by default 1% of their range.
            **style: Keywords for the line, as Matplotlib's `plot` takes them.

        Returns:
            The axes.
        """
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
