"""K-FAC and EK-FAC: curvature matrices with a Kronecker-factored block for each weight."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.effects import check
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util.errors import ShapeError
from tapeflow.curvature.batches import Batches
from tapeflow.curvature.diagonals import separable_network
from tapeflow.curvature.eigenbasis import Eigenbasis, RotatedMatrix, Rotations, decompose
from tapeflow.curvature.errors import ConvergenceError, warn
from tapeflow.curvature.factors import Factors, FactorSums, Pair
from tapeflow.curvature.gradients import Basis, Gradients
from tapeflow.curvature.host import Matrix
from tapeflow.curvature.objective import Objective, require_eager
from tapeflow.curvature.operator import Operator, Preconditioner
from tapeflow.curvature.staging import Model, for_each_shape, with_control_flow
from tapeflow.curvature.sweeps import FISHERS, MANY_OUTPUTS, Statistic, Sweep
from tapeflow.func.parameters import Parameters, arrays_as_tensors


def require_integer(name: str, value: int, least: int) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


class KFAC(Operator):
    """The Kronecker-factored approximation of the Gauss-Newton matrix, which is cheap to invert.

    It has the methods of `Hessian`, a direct `solve`, `logdet` and `sample`. The matrix has a block
    for each weight that enters contractions or lookups in the traced model: dense layers,
    convolutions, einsums, embeddings, and those in the steps of a loop. Tokens, pixels and steps
    count as further examples. Any other parameter, such as a bias, gets its exact diagonal.

    The factors are computed at once, in one pass over the data, and stay as they are until
    `update`. So results have derivatives in vectors and damping, but none in the parameters.

    Args:
        model: `model(params, batch)` gives the outputs. It is given each example as a batch of
            one, and must not be random.
        loss: `loss(outputs, batch)` gives the mean loss over one batch.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables. All must be float32 or
            complex64, or all float64 or complex128.
        batches: The data, as a list or anything else that can be iterated many times. A batch is a
            nest of arrays with one first size. Under MPI, every rank passes all of them and
            computes some.
        progress: Whether a long computation shows a progress bar.
        fisher: "exact" uses the Hessian of the loss in the outputs, at a backward pass for each
            output. "sampled" estimates the same from random cotangents, and suits models with many
            outputs. "empirical" uses each example's gradient, in one backward pass.
        samples: The number of cotangents that "sampled" draws for each example.
        seed: The seed of those draws.
        max_factor: The largest size of a factor that is a whole matrix. A larger one is diagonal.
            With 0, the whole approximation is the exact diagonal.
        memory: The most bytes that a computation may take beside the parameters and batches. By
            default, blocks are sized for 4 GiB, and only the machine's memory is a limit.

    Raises:
        ValueError: If the model or the loss ties the examples of a batch together.
        ResourceExhaustedError: If the job does not fit in `memory`. It says so before it starts.
        FloatingPointError: If a factor is not finite.

    Examples:
        >>> x = tf.constant([[1.0, 0.0], [0.0, 2.0]])
        >>> kfac = tf.curvature.KFAC(
        ...     model=lambda w, x: x @ w,
        ...     loss=lambda y, x: tf.reduce_mean(y * y),
        ...     params=tf.ones([2, 1]),
        ...     batches=[x],
        ... )
        >>> kfac.solve(tf.ones([2])).numpy().round(4)
        array([1.  , 0.25], dtype=float32)
    """

    def __init__(
        self,
        model: Model,
        loss: Model,
        params: ParameterNest,
        batches: Iterable[TensorNest],
        progress: bool = True,
        *,
        fisher: str = "exact",
        samples: int = 1,
        seed: int = 0,
        max_factor: int = 8192,
        memory: float | None = None,
    ) -> None:
        if fisher not in FISHERS:
            raise ValueError(f"fisher must be one of {list(FISHERS)}, not {fisher!r}")
        if require_integer("samples", samples, 1) != 1 and fisher != "sampled":
            raise ValueError(f'samples is only for fisher="sampled", not for {fisher!r}')
        self._name, self._seed = type(self).__name__, require_integer("seed", seed, 0)
        max_factor = require_integer("max_factor", max_factor, 0)
        params = arrays_as_tensors(params)
        require_eager(self._name, params)
        super().__init__(Parameters(params), progress, memory)
        with eagerly():
            self._objective = Objective.of(loss, params, batches, model)
            self._network = separable_network(with_control_flow(model), self._objective)
        self._sweep = Sweep(self._network, with_control_flow(loss), fisher, samples, self._budget)
        self._sums = FactorSums(self._network.parts, self.dtype, max_factor)
        self._finish = for_each_shape(self._sums.finish)
        self._rotations = Rotations(self._network.parts)
        passes = max(map(self._sweep.columns, self._objective.batches.signatures))
        if fisher == "exact" and passes > MANY_OUTPUTS:
            warn(
                f"the model has {passes:,} outputs for each example, and {self._name} takes a "
                'backward pass for each; fisher="sampled" takes one in all'
            )
        self._updates = 0
        with eagerly():
            self.update()

    def update(self, batches: Iterable[TensorNest] | None = None) -> None:
        """Computes the factors anew, at the present values of the variables.

        That is much quicker than making another operator, since nothing is traced again. A
        `tf.function` that has already used the operator keeps the old factors.

        Args:
            batches: Other data to use from now on.
        """
        objective = self._objective
        require_eager(self._name, objective.params)
        with eagerly():
            if batches is not None:
                objective = objective._replace(batches=Batches(batches))
            self._budget.require(self._name, self._peak_bytes(), "lower max_factor")
            self._factors, self._diagonals, self._eigenbasis = self._compute(objective.batches)
        self._objective, self._updates = objective, self._updates + 1

    def _peak_bytes(self) -> int:
        """The factors, their eigenvectors, LAPACK's room for the largest, and the eigenvalues."""
        sizes = [x.bytes for x in self._sums.statistic.like]
        return 2 * sum(sizes) + 4 * max(sizes) + self.shape[0] * self.dtype.size

    def _pass(
        self, statistic: Statistic, batches: Batches, operands: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        seed = self._seed + (self._updates << 32)  # Each update draws anew.
        sums = self._sweep.run(self._name, statistic, batches, seed, self._progress, operands)
        if not all(np.isfinite(x).all() for x in sums):
            raise FloatingPointError(
                f"a factor of {self._name} has NaN or infinite elements; "
                "tf.debugging.enable_check_numerics() finds the op that made them"
            )
        return sums

    def _compute(
        self, batches: Batches
    ) -> tuple[dict[int, Pair], dict[int, Tensor], Eigenbasis | None]:
        """The factors and diagonals, and the eigenbasis unless it can wait until it is needed."""
        sums = self._pass(self._sums.statistic, batches)
        return *self._finish(sums, tf.constant(batches.examples, self.dtype)), None

    def _decomposed(self) -> Eigenbasis:
        if self._eigenbasis is None:
            with eagerly():
                self._eigenbasis = decompose(
                    self._network.parts, self._factors, self._diagonals, self._name, self._progress
                )
        return self._eigenbasis

    @property
    def factors(self) -> list[Factors]:
        """The `Factors` of each block. A parameter that is not among them has its diagonal."""
        blocks = self._network.parts.blocks
        return [Factors(blocks[i].parameter, *self._factors[i]) for i in sorted(self._factors)]

    def _matrix(self) -> tuple[Matrix, list[Tensor]]:
        return RotatedMatrix(self._name, self.shape[0], self._rotations, self._decomposed()), []

    def _work(self, count: int) -> int:
        return self._peak_bytes() + count * self.shape[0] * self.dtype.size

    def _scalar_damping(self, damping: TensorLike, what: str, definite: bool) -> Tensor:
        """The damping, after a check that it makes the matrix regular, or even `definite`."""
        tensor = self._damping(damping)
        if tensor.dims not in ((), (1,)):
            raise ShapeError(f"{what} takes a scalar damping, not one of shape {tensor.shape}")
        tensor, matrix = tf.reshape(tensor, []), self._decomposed()
        damped = [x + tensor for x in matrix.values]
        is_fine = tf.reduce_all([tf.reduce_all(x > 0 if definite else x != 0) for x in damped])
        if matrix.has_null_space:
            is_fine &= tf.not_equal(tensor, 0)
        fault = "not positive definite" if definite else "singular"
        message = f"the damped {self._name} is {fault}, so it gives no {what}; use more damping"
        known = static_value(is_fine)
        if known is None:
            check(is_fine, message)
        elif not known:
            raise ValueError(message) if definite else ConvergenceError(message)
        return tensor

    def _inverse_times(self, rows: Tensor, damping: TensorLike) -> Tensor:
        damping = self._scalar_damping(damping, "inverse", definite=False)
        return self._rotations.power(self._decomposed(), rows, damping, -1)

    def _preconditioner(self, matrix: Operator, damping: Tensor) -> Callable[[Tensor], Tensor]:
        if (matrix.shape, matrix.dtype) != (self.shape, self.dtype):
            raise ValueError("the preconditioner is for other parameters than the matrix")
        scalar = self._scalar_damping(tf.reduce_mean(damping), "preconditioner", definite=True)
        inverse = functools.partial(self._rotations.power, self._decomposed())
        return lambda columns: tf.transpose(inverse(tf.transpose(columns), scalar, -1))

    def solve(
        self,
        b: TensorNest,
        damping: TensorLike = 0.0,
        rtol: float | None = None,
        maxiter: int = 1000,
        preconditioner: Preconditioner | None = None,
    ) -> Any:
        """Solves `(A + damping I) x = b` for this matrix A, directly, in its eigenbasis.

        Args:
            b: A vector, a matrix of such columns, or a nest like the parameters.
            damping: What to add to the diagonal. For a vector there is no direct way, so it goes by
                iteration, as for `Hessian`.
            rtol: The relative residual to reach, if the damping is a vector.
            maxiter: The most iterations, if the damping is a vector.
            preconditioner: As for `Hessian`, if the damping is a vector.

        Returns:
            `x`, in the form of `b`.

        Raises:
            ConvergenceError: If the damped matrix is singular. The undamped one often is: under a
                softmax, for one, a shift of all the logits changes nothing.
            FloatingPointError: If `b` or `damping` is not finite.
        """
        if self._damping(damping).dims not in ((), (1,)):
            return super().solve(b, damping, rtol, maxiter, preconditioner)
        rows, restore = self._rows(b)
        self._require("solve", rows.dims[0], rows.dims[0])
        if not current_trace() and not np.isfinite(rows).all():
            raise FloatingPointError("the right side b has NaN or infinite elements")
        return restore(self._inverse_times(rows, damping))

    def logdet(self, damping: TensorLike = 0.0) -> Tensor:
        """Computes the logarithm of the determinant of `A + damping I`.

        Args:
            damping: The scalar to add to the diagonal.

        Returns:
            A scalar.

        Raises:
            ValueError: If the damped matrix is not positive definite.
        """
        damping = self._scalar_damping(damping, "log-determinant", definite=True)
        logs = (tf.math.log(tf.cast(x + damping, tf.float64)) for x in self._decomposed().values)
        return tf.cast(tf.add_n([tf.reduce_sum(x) for x in logs]), self.dtype)

    def sample(self, count: int = 1, damping: TensorLike = 0.0, seed: int = 0) -> Tensor:
        """Draws from the Gaussian with mean zero whose precision is `A + damping I`.

        Args:
            count: The number of draws.
            damping: The scalar to add to the diagonal.
            seed: The seed of the draws.

        Returns:
            A matrix with a draw in each column, in the order of `tf.func.ravel(params)`.

        Raises:
            ValueError: If the damped matrix is not positive definite.
        """
        self._require("sample", 2 * require_integer("count", count, 1), count)
        damping = self._scalar_damping(damping, "Gaussian", definite=True)
        noise = tf.random.stateless_normal([count, self.shape[0]], [seed, 0], dtype=self.dtype)
        return tf.transpose(self._rotations.power(self._decomposed(), noise, damping, -0.5))

    def _exact_diagonal(self) -> Tensor:
        return self._rotations.diagonal(self._decomposed())


class EKFAC(KFAC):
    """K-FAC with corrected eigenvalues, which takes a second pass over the data.

    It keeps the eigenvectors of `KFAC`, and along each of them has the curvature of the matrix
    itself. So it is at least as close to that matrix, and has its trace. It has the methods of
    `KFAC`.

    Args:
        model: `model(params, batch)` gives the outputs. It is given each example as a batch of
            one, and must not be random.
        loss: `loss(outputs, batch)` gives the mean loss over one batch.
        params: What to differentiate in, as for `KFAC`.
        batches: The data, as a list or anything else that can be iterated many times.
        progress: Whether a long computation shows a progress bar.
        fisher: "exact", "sampled" or "empirical", as for `KFAC`.
        samples: The number of cotangents that "sampled" draws for each example.
        seed: The seed of those draws.
        max_factor: The largest size of a factor that is a whole matrix.
        memory: The most bytes that a computation may take beside the parameters and batches.
    """

    @functools.cached_property
    def _squares(self) -> Statistic:
        like = [TensorType(self.dtype, self._network.parts.dims[i]) for i in self._sums.factored]
        held = 2 * sum(x.bytes for x in self._sums.statistic.like)  # Factors and eigenvectors.
        return Statistic(like, self._rotated_squares, forms_gradients=True, held=held)

    def _rotated_squares(
        self, gradients: Gradients, weights: Tensor, sides: Sequence[Tensor]
    ) -> list[Tensor]:
        """Takes the eigenvectors of the factors that are whole matrices."""
        rest, factored = iter(sides), self._sums.factored
        bases = [Basis(*(next(rest) if full else None for full in x)) for x in factored.values()]
        blocks = Gradients([gradients.blocks[i] for i in factored], [])
        return blocks.products(blocks, weights, bases)

    def _compute(
        self, batches: Batches
    ) -> tuple[dict[int, Pair], dict[int, Tensor], Eigenbasis | None]:
        self._sweep.require(self._name, self._squares, batches)
        factors, diagonals, _ = super()._compute(batches)
        matrix = decompose(self._network.parts, factors, diagonals, self._name, self._progress)
        factored = self._sums.factored
        sides = [x for i in factored for x in matrix.bases[i] if x is not None]
        sums = self._pass(self._squares, batches, sides) if factored else []
        for i, total in zip(factored, sums, strict=True):
            matrix.values[i] = total / batches.examples
        return factors, diagonals, matrix
