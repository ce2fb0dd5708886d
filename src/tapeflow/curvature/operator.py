"""What can be done with a symmetric matrix that is only known by its products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse.linalg

import tapeflow as tf
from tapeflow import func
from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.util import nest
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError, ShapeError
from tapeflow.curvature import eigenpairs, lanczos, lean_lanczos, solving
from tapeflow.curvature.coordinates import common_dtype, flat, real_type, unflat
from tapeflow.curvature.density import Density, quadrature
from tapeflow.curvature.errors import ConvergenceError as ConvergenceError
from tapeflow.curvature.errors import warn
from tapeflow.curvature.host import BLOCK, Matrix, counted_products, is_watched, require_finite
from tapeflow.curvature.memory import Budget
from tapeflow.curvature.objective import Objective
from tapeflow.curvature.progress import progress_bar
from tapeflow.func.parameters import Parameters, joined, parted

# An operator to invert, or a function from a block of columns to a block.
Preconditioner: TypeAlias = "Operator | Callable[[Tensor], TensorLike]"
_SOLVER_VECTORS = 20  # Of float64, which the iteration keeps for each system.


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
    _objective: Objective  # Each kind of matrix sets it.

    def __init__(self, parameters: Parameters, progress: bool, memory: float | None) -> None:
        self._parameters, self._progress, self._budget = parameters, progress, Budget(memory)
        size = sum(real_type(x.type).size for x in parameters.leaves)
        self.dtype, self.shape = common_dtype(parameters.leaves), (size, size)
        self._precision = float(self.dtype.info.eps)

    def _matrix(self) -> tuple[Matrix, list[Tensor]]:
        """The matrix as a function of some operands, and the values that they have now."""
        raise NotImplementedError

    def _work(self, count: int) -> int:
        """The bytes that a product with `count` vectors works in, beside those and its result."""
        raise NotImplementedError

    def _bytes(self, vectors: int, multiplied: int = 1) -> int:
        """What a job takes that keeps some vectors, and multiplies some of them at once."""
        # A pass holds the sum so far, and the next.
        return (vectors + 2 * multiplied) * self.shape[0] * self.dtype.size + self._work(multiplied)

    def _require(self, task: str, vectors: int, multiplied: int = 1) -> None:
        advice = (
            "use smaller batches" if multiplied == 1 else "use fewer vectors or smaller batches"
        )
        job = f"{type(self).__name__}.{task}"
        self._budget.require(job, self._bytes(vectors, multiplied), advice)

    def _room(self, task: str, least: int) -> int:
        """How many vectors a job may keep while it multiplies one. It needs `least`."""
        self._require(task, least)
        spare = self._budget.target - self._bytes(0)
        return max(least, spare // max(self.shape[0] * self.dtype.size, 1))

    def _multiply(self, rows: Tensor) -> Tensor:
        """The product with each row of a matrix."""
        matrix, operands = self._matrix()
        return matrix.multiply(rows, operands)

    def _without_derivative(self, what: str) -> tuple[Matrix, list[Tensor]]:
        """`_matrix`, for a result that leaves as NumPy arrays."""
        if current_trace():
            raise OperatorNotAllowedInGraphError(
                f"{what} gives NumPy arrays, so it cannot be traced, vectorized or differentiated"
            )
        matrix, operands = self._matrix()
        if is_watched(operands):
            warn(
                f"{what} gives NumPy arrays, which have no derivative, so any derivative taken "
                "through them leaves this term out; use @, eigh, trace or solve, or call it "
                "outside the tape"
            )
        return matrix, operands

    def _flat(self, value: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """A vector, block or nest as a tensor, and the function that gives a result its form."""
        leaves, size = self._parameters.leaves, self.shape[0]
        if nest.is_nested(value):
            vector = flat(self._parameters.matching(value, "the vector's parts"))
            return vector, lambda result: self._parameters.pack(unflat(result, leaves))
        is_tensor = isinstance(value, Tensor | VariableBase)
        if value.dtype.is_complex if is_tensor else np.iscomplexobj(value):
            return self._flat_complex(value)
        tensor = tf.convert_to_tensor(value, self.dtype)
        if len(tensor.dims) in (1, 2) and tensor.dims[0] == size:
            return tensor, lambda result: result
        if len(leaves) == 1 and tensor.dims == leaves[0].type.dims:
            return tf.reshape(tensor, [size]), lambda result: tf.reshape(result, tensor.dims)
        raise ShapeError(f"expected a vector or block of {size} rows, not shape {tensor.shape}")

    def _flat_complex(self, value: TensorLike) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """`_flat`, for complex elements in the order of `ravel`."""
        leaves = self._parameters.leaves
        if not any(x.dtype.is_complex for x in leaves):
            raise TypeError("the parameters are real, so a vector cannot be complex")
        tensor = tf.convert_to_tensor(value, next(x.dtype for x in leaves if x.dtype.is_complex))
        size = sum(x.type.size for x in leaves)

        def to_real(vector: Tensor) -> Tensor:
            return flat(parted(tf.reshape(vector, [size]), leaves))

        def to_complex(vector: Tensor) -> Tensor:
            return tf.cast(joined(unflat(vector, leaves)), tensor.dtype)

        if len(tensor.dims) == 2 and tensor.dims[0] == size:
            return func.vmap(to_real, 1, 1)(tensor), func.vmap(to_complex, 1, 1)
        if tensor.dims == (size,) or (len(leaves) == 1 and tensor.dims == leaves[0].type.dims):
            return to_real(tensor), lambda result: tf.reshape(to_complex(result), tensor.dims)
        raise ShapeError(f"expected a vector or block of {size} rows, not shape {tensor.shape}")

    def _rows(self, value: TensorNest) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """Like `_flat`, with each vector in a row."""
        block, restore = self._flat(value)
        if len(block.dims) == 1:
            return block[None], lambda rows: restore(rows[0])
        return tf.transpose(block), lambda rows: restore(tf.transpose(rows))

    def __matmul__(self, other: TensorNest) -> Any:
        """Multiplies by a vector, or by each column of a matrix.

        Args:
            other: A vector or matrix with a row for each parameter, or a nest like the parameters.
                For complex parameters it may be complex, as from `ravel`, or real, as from `eigh`.

        Returns:
            The product, in the form of `other`.
        """
        rows, restore = self._rows(other)
        self._require("__matmul__", 2 * rows.dims[0], rows.dims[0])
        return restore(self._multiply(rows) if rows.dims[0] else rows)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return tf.transpose(self @ tf.transpose(tf.convert_to_tensor(other, self.dtype)))

    def _times_array(self, array: np.ndarray) -> np.ndarray:
        matrix, operands = self._without_derivative("as_linear_operator()")
        with eagerly():
            rows, restore = self._rows(tf.constant(array, self.dtype))
            if not np.isfinite(rows).all():
                raise FloatingPointError("the vector to multiply has NaN or infinite elements")
            product: np.ndarray = restore(matrix.multiply(rows, operands)).numpy()
        matrix.refuse_non_finite(product)
        return product

    def as_linear_operator(self) -> scipy.sparse.linalg.LinearOperator:
        """Wraps the matrix for SciPy's iterative solvers.

        Its products have no derivative, and warn if a tape is watching what they depend on.

        Returns:
            A `scipy.sparse.linalg.LinearOperator`, which takes and gives NumPy arrays.
        """
        products = dict.fromkeys(["matvec", "rmatvec", "matmat", "rmatmat"], self._times_array)
        return scipy.sparse.linalg.LinearOperator(self.shape, dtype=self.dtype.numpy, **products)

    def _blocks(self, task: str, total: int, kept: int, each: int) -> Iterator[tuple[int, int]]:
        """The start and length of each block of `total` products, under a progress bar.

        The job keeps `kept` vectors, and `each` more for every product of a block.
        """
        fixed = kept * self.shape[0] * self.dtype.size
        block = self._budget.count(f"{type(self).__name__}.{task}", fixed, self._bytes(each), BLOCK)
        with progress_bar(f"{type(self).__name__}.{task}", "product", total, self._progress) as bar:
            for start in range(0, total, block):
                count = min(block, total - start)
                yield start, count
                bar.update(count)

    def dense(self) -> Tensor:
        """Forms the whole matrix, at the cost of a product for each parameter.

        Returns:
            A square tensor, whose rows are in the order of `tf.func.ravel(params)`.
        """
        (matrix, operands), size = self._matrix(), self.shape[0]
        columns = []
        for start, count in self._blocks("dense", size, kept=3 * size, each=1):
            units = tf.one_hot(tf.range(start, start + count), size, dtype=self.dtype)
            columns.append(require_finite(matrix.multiply(units, operands), matrix))
        return tf.transpose(tf.concat(columns, 0))

    def _tolerance(self, name: str, given: float | None, maxiter: int) -> float:
        if (given is not None and not 0 <= given < math.inf) or maxiter < 0:
            raise ValueError(f"{name} and maxiter must be positive, not {given} and {maxiter}")
        return float(given or math.sqrt(self._precision))

    def _damping(self, damping: TensorLike) -> Tensor:
        if isinstance(damping, Tensor | VariableBase):
            tensor = tf.cast(damping, self.dtype)
        else:
            tensor = tf.constant(np.asarray(damping, self.dtype.numpy))
        if tensor.dims not in ((), (1,), self.shape[:1]):
            raise ShapeError(
                f"damping must be a scalar or a vector of {self.shape[0]}, not {tensor.shape}"
            )
        if (value := static_value(tensor)) is not None and not np.isfinite(value).all():
            raise FloatingPointError(f"damping is NaN or infinite in {self.dtype.name}")
        return tensor

    @property
    def _solver_vectors(self) -> int:
        """How many vectors of this dtype `solve` takes for each system."""
        return _SOLVER_VECTORS * tf.float64.size // self.dtype.size

    def _preconditioner(self, matrix: Operator, damping: Tensor) -> Callable[[Tensor], Tensor]:
        """The inverse of this matrix, to stand for that of another."""
        raise TypeError(f"a {type(self).__name__} has no direct inverse to precondition with")

    def solve(
        self,
        b: TensorNest,
        damping: TensorLike = 0.0,
        rtol: float | None = None,
        maxiter: int = 1000,
        preconditioner: Preconditioner | None = None,
    ) -> Any:
        """Solves `(A + damping I) x = b` for this matrix A, by MINRES.

        The damped matrix need not be positive definite. A fresh product checks the answer. A
        derivative solves the system again, to the same `rtol`.

        Args:
            b: A vector, a matrix of such columns, or a nest like the parameters. Columns share
                their passes over the data.
            damping: What to add to the diagonal: a scalar, or a vector.
            rtol: The relative residual to reach, by default the root of the dtype's epsilon.
            maxiter: The most iterations for one column. Each takes a product.
            preconditioner: A function that multiplies a matrix of columns by a positive definite
                approximation of the damped matrix's inverse. Or a `KFAC` or `EKFAC`, which is then
                inverted with the same damping.

        Returns:
            `x`, in the form of `b`.

        Raises:
            ConvergenceError: If the true residual is still above `rtol` at the end. It says whether
                the matrix is singular or indefinite, or the solution is out of the dtype's range.
            FloatingPointError: If `b`, `damping` or the matrix is not finite.
        """
        rtol = self._tolerance("rtol", rtol, maxiter)
        (rows, restore), (matrix, operands) = self._rows(b), self._matrix()
        self._require("solve", self._solver_vectors * rows.dims[0], rows.dims[0])
        if isinstance(preconditioner, Operator):
            preconditioner = preconditioner._preconditioner(self, self._damping(damping))
        apply, captures = None, list[Tensor]()
        if preconditioner is not None:
            apply, captures = solving.as_preconditioner(preconditioner, rows)
        damped, operands = solving.Damped(matrix, apply, len(captures)), [*captures, *operands]
        params = solving.SolveParams(damped, rtol, maxiter, self._progress, "solve", restore)
        return restore(solving.solve([rows, self._damping(damping), *operands], params)[0])

    def eigh(
        self, k: int = 1, which: str = "LA", tol: float | None = None, maxiter: int = 100
    ) -> tuple[Tensor, Tensor]:
        """Finds the eigenvalues at one end of the spectrum, by Lanczos iteration.

        A repeated eigenvalue is given as often as it occurs. Fresh products check each residual,
        and a search from a new random start checks that no eigenvalue was missed. If the memory
        budget has no room for a Lanczos basis, each eigenvector takes two runs of its own.

        Values and vectors have derivatives of any order. One that depends on how a tie between
        eigenvalues is broken gives a RuntimeWarning.

        Args:
            k: The number of eigenvalues.
            which: "LA" for the largest, "SA" for the smallest, or "LM" for the largest in
                magnitude.
            tol: The residual to reach, relative to each eigenvalue, by default the root of the
                dtype's epsilon. For one near zero, the rounding error of a product is enough.
            maxiter: The most restarts of one search.

        Returns:
            A vector of `k` eigenvalues, the most extreme first, and a matrix with their
            orthonormal eigenvectors as columns.

        Raises:
            ConvergenceError: If `tol` is not reached, or a check fails.
            FloatingPointError: If the matrix is not finite.
        """
        size, choices = self.shape[0], list(lanczos.SORT_KEYS)
        if not 1 <= k <= size or which not in choices:
            raise ValueError(f"k must be from 1 to {size}, and which one of {choices}")
        tol, (matrix, operands) = self._tolerance("tol", tol, maxiter), self._matrix()
        dtype = np.dtype(self.dtype.numpy)
        problem = lanczos.Problem(size, dtype, matrix.precision, int(k), which, tol, int(maxiter))
        least = min(problem.vectors_needed, lean_lanczos.vectors_needed(problem.k))
        problem = problem._replace(room=self._room("eigh", least))
        found = eigenpairs.eigh(operands, eigenpairs.EighParams(matrix, problem, self._progress))
        return found[0], tf.transpose(found[1])

    def _probes(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Rows of random signs."""
        signs = random.integers(0, 2, (count, self.shape[0]), np.int8)
        return (2 * signs - 1).astype(self.dtype.numpy)

    def _estimate(
        self, task: str, reduce: Callable[[Tensor], Tensor], samples: int, seed: int
    ) -> Estimate:
        """The mean of reduce(z * Az) over vectors z of random signs (Hutchinson's estimator)."""
        if samples < 2:
            raise ValueError(f"a standard error needs at least 2 samples, not {samples}")
        random, (matrix, operands) = np.random.default_rng(seed), self._matrix()

        def terms(count: int) -> Tensor:
            probes = tf.constant(self._probes(count, random))
            products = require_finite(matrix.multiply(probes, operands), matrix)
            return reduce(tf.cast(probes * products, tf.float64))

        blocks = (terms(count) for _, count in self._blocks(task, samples, kept=12, each=10))
        return Estimate(*(tf.cast(x, self.dtype) for x in mean_and_error(blocks, samples)))

    def diagonal(self, samples: int | None = None, seed: int = 0) -> Tensor | Estimate:
        """Computes or estimates the diagonal.

        Args:
            samples: The number of random products to estimate it from, at least 2. By default it is
                exact. That takes a product for each parameter of a `Hessian`, a backward pass for
                each output of a `GaussNewton`, and one in all for an `EmpiricalFisher`.
            seed: The seed of the random vectors.

        Returns:
            A vector, or with `samples` an `Estimate` of one.
        """
        if samples is not None:
            return self._estimate("diagonal", lambda terms: terms, samples, seed)
        return self._exact_diagonal()

    def _exact_diagonal(self) -> Tensor:
        matrix, operands = self._matrix()
        blocks = self._blocks("diagonal", self.shape[0], kept=2, each=1)
        parts = [require_finite(matrix.diagonal(*block, operands), matrix) for block in blocks]
        return tf.concat(parts, 0)

    def trace(self, samples: int | None = None, seed: int = 0) -> Tensor | Estimate:
        """Computes or estimates the sum of the diagonal.

        Args:
            samples: The number of random products to estimate it from, at least 2. By default it is
                exact. That takes a product for each parameter of a `Hessian`, a backward pass for
                each output of a `GaussNewton`, and one in all for an `EmpiricalFisher`.
            seed: The seed of the random vectors.

        Returns:
            A scalar, or with `samples` an `Estimate` of one.
        """
        if samples is not None:
            return self._estimate("trace", lambda terms: tf.reduce_sum(terms, 1), samples, seed)
        return tf.cast(tf.reduce_sum(tf.cast(self.diagonal(), tf.float64)), self.dtype)

    def density(self, steps: int = 64, samples: int = 4, seed: int = 0) -> Density:
        """Estimates the density of the eigenvalues, by stochastic Lanczos quadrature.

        It has no derivative, and warns if a tape is watching what it depends on.

        Args:
            steps: The number of products in one run, which keeps as many vectors in memory if the
                budget allows. More steps resolve finer detail.
            samples: The number of runs, each from a random vector.
            seed: The seed of the random vectors.

        Returns:
            A `Density`, which can be evaluated and plotted.
        """
        if steps < 1 or samples < 1:
            raise ValueError(f"steps and samples must be positive, not {steps} and {samples}")
        random, total = np.random.default_rng(seed), steps * samples
        matrix, operands = self._without_derivative("density()")
        window = self._room("density", 12) - 10  # A step works with ten vectors.
        with counted_products(matrix, operands, "density", self._progress, total) as multiply:
            starts = (self._probes(1, random)[0] for _ in range(samples))
            runs = [
                quadrature(multiply, start, steps, matrix.precision, window) for start in starts
            ]
        nodes, weights = map(np.concatenate, zip(*runs, strict=True))
        order = np.argsort(nodes)
        return Density(nodes[order], weights[order] / samples)


def mean_and_error(blocks: Iterator[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """The mean of `count` rows that come in blocks, and its standard error."""
    first = next(blocks)
    # Raw squares would cancel where the spread is small, and leave the range at extreme scales.
    center = tf.stop_gradient(first[0])
    peak = tf.stop_gradient(tf.reduce_max(tf.abs(first), 0))
    unit = tf.where(peak > 0, peak, tf.ones_like(peak))
    total = squares = tf.zeros_like(center)
    for block in itertools.chain([first], blocks):
        deviations = (block - center) / unit
        total += tf.reduce_sum(deviations, 0)
        squares += tf.reduce_sum(deviations * deviations, 0)
    mean = total / count
    variance = (squares / count - mean * mean) / (count - 1)
    varies = variance > 0  # Elsewhere the root would have an infinite slope.
    root = tf.sqrt(tf.where(varies, variance, tf.ones_like(variance)))
    return center + unit * mean, tf.where(varies, unit * root, tf.zeros_like(root))
