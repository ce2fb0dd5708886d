"""What can be done with a symmetric matrix that is only known by its products."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

import tapeflow as tf
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError
from tapeflow.curvature.density import Density, quadrature
from tapeflow.curvature.progress import progress_bar
from tapeflow.func.parameters import Parameters, joined, parted

Multiply = Callable[[np.ndarray], np.ndarray]
_BLOCK = 32  # The most columns that one pass over the data multiplies.
# For each choice of eigenvalues, a key that sorts the wanted ones first.
_SORT_KEYS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LA": np.negative,
    "SA": np.positive,
    "LM": lambda values: -abs(values),
}


class ConvergenceError(RuntimeError):
    """A solver stopped before it reached its tolerance.

    The error keeps `residual` and `result` as attributes.

    Args:
        message: What went wrong.
        residual: The relative residual that the solver reached.
        result: What it had found by then, in the form that it would have returned.
    """

    def __init__(self, message: str, residual: float = math.nan, result: Any = None) -> None:
        super().__init__(message)
        self.residual, self.result = residual, result


class Estimate(NamedTuple):
    """A mean over random probes, and its standard error.

    Args:
        value: The estimate.
        standard_error: The standard deviation of `value`, estimated from the same probes.
    """

    value: Tensor
    standard_error: Tensor


class Operator:
    """A symmetric matrix with a row for each element of the parameters, in the order of `ravel`."""

    __array_ufunc__ = None  # Makes NumPy leave `array @ operator` to the operator.

    def __init__(self, parameters: Parameters, progress: bool) -> None:
        self._parameters, self._progress = parameters, progress
        dtypes = {x.dtype for x in parameters.leaves}
        if len(dtypes) > 1 or not dtypes <= {tf.float32, tf.float64}:
            names = sorted(dtype.name for dtype in dtypes)
            raise TypeError(f"the parameters must be all float32 or all float64, not {names}")
        size = sum(x.type.size for x in parameters.leaves)
        self.dtype, self.shape = dtypes.pop(), (size, size)
        self._precision = float(self.dtype.info.eps)

    def _multiply(self, rows: Tensor) -> Tensor:
        """The product with a vector, or with each row of a matrix."""
        raise NotImplementedError

    def _flat(self, value: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """A vector, block or nest as a tensor, and the function that gives a result its form."""
        leaves, size = self._parameters.leaves, self.shape[0]
        if nest.is_nested(value):
            vector = joined(self._parameters.matching(value, "the vector's parts"))
            return vector, lambda result: self._parameters.pack(parted(result, leaves))
        tensor = tf.convert_to_tensor(value, self.dtype)
        if len(tensor.dims) in (1, 2) and tensor.dims[0] == size:
            return tensor, lambda result: result
        if len(leaves) == 1 and tensor.dims == leaves[0].type.dims:
            return tf.reshape(tensor, [size]), lambda result: tf.reshape(result, tensor.dims)
        raise ShapeError(f"expected a vector or block of {size} rows, not shape {tensor.shape}")

    def _times(self, block: Tensor) -> Tensor:
        if len(block.dims) == 1:
            return self._multiply(block)
        rows = tf.transpose(block)
        parts = [self._multiply(rows[i : i + _BLOCK]) for i in range(0, rows.dims[0], _BLOCK)]
        return tf.transpose(tf.concat(parts, 0)) if parts else block

    def __matmul__(self, other: TensorNest) -> Any:
        """Multiplies by a vector, or by each column of a matrix.

        Args:
            other: A vector or matrix with a row for each parameter, or a nest like the parameters.

        Returns:
            The product, in the form of `other`.
        """
        block, restore = self._flat(other)
        return restore(self._times(block))

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return tf.transpose(self @ tf.transpose(tf.convert_to_tensor(other, self.dtype)))

    def _times_array(self, array: np.ndarray) -> np.ndarray:
        product: np.ndarray = self._times(tf.constant(array, self.dtype)).numpy()
        if not np.isfinite(product).all():
            raise FloatingPointError(
                f"a product with the {type(self).__name__} has NaN or infinite elements; "
                "tf.debugging.enable_check_numerics() finds the op that made them"
            )
        return product

    @contextlib.contextmanager
    def _counting(self, task: str, total: int | None = None) -> Iterator[Multiply]:
        """The product with an array, which advances a progress bar."""
        with progress_bar(f"{type(self).__name__}.{task}", "product", total, self._progress) as bar:

            def multiply(array: np.ndarray) -> np.ndarray:
                product = self._times_array(array)
                bar.update(array.size // len(array))
                return product

            yield multiply

    def _scipy(self, multiply: Multiply) -> scipy.sparse.linalg.LinearOperator:
        products = dict.fromkeys(["matvec", "rmatvec", "matmat", "rmatmat"], multiply)
        return scipy.sparse.linalg.LinearOperator(self.shape, dtype=self.dtype.numpy, **products)

    def as_linear_operator(self) -> scipy.sparse.linalg.LinearOperator:
        """Wraps the matrix for SciPy's iterative solvers.

        Returns:
            A `scipy.sparse.linalg.LinearOperator`, which takes and gives NumPy arrays.
        """
        return self._scipy(self._times_array)

    def _columns(self, task: str) -> Iterator[tuple[int, np.ndarray]]:
        """All columns of the matrix, in blocks, each with the number of its first."""
        size = self.shape[0]
        with self._counting(task, size) as multiply:
            for start in range(0, size, _BLOCK):
                width = min(_BLOCK, size - start)
                yield start, multiply(np.eye(size, width, -start, self.dtype.numpy))

    def dense(self) -> Tensor:
        """Forms the whole matrix, at the cost of a product for each parameter.

        Returns:
            A square tensor, whose rows are in the order of `tf.func.ravel(params)`.
        """
        return tf.constant(np.hstack([block for _, block in self._columns("dense")]))

    def solve(
        self, b: TensorNest, damping: float = 0.0, rtol: float | None = None, maxiter: int = 1000
    ) -> Any:
        """Solves `(A + damping I) x = b` for this matrix A, by conjugate gradients.

        The damped matrix should be positive definite.

        Args:
            b: A vector, a matrix of such columns, or a nest like the parameters.
            damping: What to add to the diagonal.
            rtol: The relative residual to reach, by default the root of the dtype's epsilon.
            maxiter: The most iterations for one column. Each takes a product.

        Returns:
            `x`, in the form of `b`.

        Raises:
            ConvergenceError: If the true residual is still above `rtol` at the end.
        """
        block, restore = self._flat(b)
        columns = block.numpy().reshape(self.shape[0], -1).T
        rtol = rtol or math.sqrt(self._precision)
        with self._counting("solve") as multiply:
            damped = self._scipy(lambda x: multiply(x) + damping * x)
            with np.errstate(all="ignore"):
                runs = [
                    scipy.sparse.linalg.cg(damped, c, rtol=rtol / 2, maxiter=maxiter)
                    for c in columns
                ]
            solution = np.reshape([x for x, _ in runs], columns.shape)
            # The residual that the solver keeps drifts away from the true one.
            gaps = np.linalg.norm((damped @ solution.T).T - columns, axis=1)
        residual = float(np.max(gaps / np.maximum(np.linalg.norm(columns, axis=1), 1e-30)))
        result = restore(tf.constant(solution.T.reshape(block.dims), self.dtype))
        if not residual <= rtol:
            raise ConvergenceError(
                f"conjugate gradients did not converge in {maxiter} iterations: the relative "
                f"residual is {residual:.3g}, not {rtol:.3g}; try more damping or iterations",
                residual,
                result,
            )
        return result

    def eigh(
        self, k: int = 1, which: str = "LA", tol: float | None = None, maxiter: int = 100
    ) -> tuple[Tensor, Tensor]:
        """Finds the eigenvalues at one end of the spectrum, by Lanczos iteration.

        Args:
            k: The number of eigenvalues.
            which: "LA" for the largest, "SA" for the smallest, or "LM" for the largest in
                magnitude.
            tol: The relative residual to reach, by default the root of the dtype's epsilon.
            maxiter: The most restarts of the iteration.

        Returns:
            A vector of `k` eigenvalues, the most extreme first, and a matrix with their
            eigenvectors as columns.

        Raises:
            ConvergenceError: If `tol` is not reached.
        """
        size = self.shape[0]
        if not 1 <= k <= size or which not in _SORT_KEYS:
            raise ValueError(f"k must be from 1 to {size}, and which one of {list(_SORT_KEYS)}")
        if size <= max(2 * k + 1, 20):  # Lanczos would take at least as many products.
            values, vectors = scipy.linalg.eigh(self.dense().numpy())
        else:
            values, vectors = self._lanczos(k, which, tol or math.sqrt(self._precision), maxiter)
        order = np.argsort(_SORT_KEYS[which](values))[:k]
        return tf.constant(values[order]), tf.constant(vectors[:, order])

    def _lanczos(
        self, k: int, which: str, tol: float, maxiter: int
    ) -> tuple[np.ndarray, np.ndarray]:
        start = np.random.default_rng(0).standard_normal(self.shape[0], self.dtype.numpy)
        with self._counting("eigh") as multiply:
            matrix = self._scipy(multiply)
            try:
                return scipy.sparse.linalg.eigsh(
                    matrix, k, which=which, v0=start, tol=tol, maxiter=maxiter
                )
            except scipy.sparse.linalg.ArpackNoConvergence:
                # ARPACK only hands back what has converged, which at this tolerance is everything.
                values, vectors = scipy.sparse.linalg.eigsh(
                    matrix, k, which=which, v0=start, tol=1e30
                )
            except scipy.sparse.linalg.ArpackError:
                if multiply(start).any():
                    raise
                return np.zeros(k, start.dtype), np.eye(len(start), k, dtype=start.dtype)
            gaps = np.linalg.norm(multiply(vectors) - vectors * values, axis=0)
        residual = float(np.max(gaps / np.maximum(np.abs(values), 1e-30)))
        raise ConvergenceError(
            f"Lanczos did not converge to {tol:.3g} in {maxiter} restarts: the relative residual "
            f"of its first pass is {residual:.3g}; try a larger tol or maxiter",
            residual,
            (tf.constant(values), tf.constant(vectors)),
        )

    def _probes(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Rows of random signs."""
        signs = random.integers(0, 2, (count, self.shape[0]), np.int8)
        return (2 * signs - 1).astype(self.dtype.numpy)

    def _estimate(
        self, task: str, reduce: Callable[[np.ndarray], np.ndarray], samples: int, seed: int
    ) -> Estimate:
        """The mean of reduce(z * Az) over vectors z of random signs (Hutchinson's estimator)."""
        if samples < 2:
            raise ValueError(f"a standard error needs at least 2 samples, not {samples}")
        random = np.random.default_rng(seed)
        total = squares = np.zeros(())
        with self._counting(task, samples) as multiply:
            for done in range(0, samples, _BLOCK):
                probes = self._probes(min(_BLOCK, samples - done), random).T
                terms = reduce((probes * multiply(probes)).astype(np.float64))
                total, squares = total + terms.sum(-1), squares + (terms**2).sum(-1)
        mean = total / samples
        error = np.sqrt(np.maximum(squares / samples - mean**2, 0) / (samples - 1))
        return Estimate(tf.constant(mean, self.dtype), tf.constant(error, self.dtype))

    def diagonal(self, samples: int | None = None, seed: int = 0) -> Tensor | Estimate:
        """Computes or estimates the diagonal.

        Args:
            samples: The number of random products to estimate it from, at least 2. By default it is
                exact, at the cost of a product for each parameter.
            seed: The seed of the random vectors.

        Returns:
            A vector, or with `samples` an `Estimate` of one.
        """
        if samples is not None:
            return self._estimate("diagonal", lambda terms: terms, samples, seed)
        parts = [block.diagonal(-start).copy() for start, block in self._columns("diagonal")]
        return tf.constant(np.concatenate(parts))

    def trace(self, samples: int | None = None, seed: int = 0) -> Tensor | Estimate:
        """Computes or estimates the sum of the diagonal.

        Args:
            samples: The number of random products to estimate it from, at least 2. By default it is
                exact, at the cost of a product for each parameter.
            seed: The seed of the random vectors.

        Returns:
            A scalar, or with `samples` an `Estimate` of one.
        """
        if samples is not None:
            return self._estimate("trace", lambda terms: terms.sum(0), samples, seed)
        return tf.reduce_sum(self.diagonal())

    def density(self, steps: int = 64, samples: int = 4, seed: int = 0) -> Density:
        """Estimates the density of the eigenvalues, by stochastic Lanczos quadrature.

        Args:
            steps: The number of products in one run, which keeps as many vectors in memory. More
                steps resolve finer detail.
            samples: The number of runs, each from a random vector.
            seed: The seed of the random vectors.

        Returns:
            A `Density`, which can be evaluated and plotted.
        """
        if steps < 1 or samples < 1:
            raise ValueError(f"steps and samples must be positive, not {steps} and {samples}")
        random = np.random.default_rng(seed)
        with self._counting("density", steps * samples) as multiply:
            starts = (self._probes(1, random)[0] for _ in range(samples))
            runs = [quadrature(multiply, start, steps, self._precision) for start in starts]
        nodes, weights = map(np.concatenate, zip(*runs, strict=True))
        order = np.argsort(nodes)
        return Density(nodes[order], weights[order] / samples)
