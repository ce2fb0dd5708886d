"""The Hessian, Gauss-Newton and empirical Fisher matrices of a loss over batches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow import distribute, func
from tapeflow._src._native import current_recorders, current_trace
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ResourceExhaustedError
from tapeflow.curvature.batch_mean import Products
from tapeflow.curvature.batches import Fingerprint, example_count
from tapeflow.curvature.coordinates import flat, unflat
from tapeflow.curvature.diagonals import Diagonals, fisher_diagonal
from tapeflow.curvature.errors import warn
from tapeflow.curvature.host import BLOCK, Matrix, is_watched, require_finite
from tapeflow.curvature.network import Network, has_plain_leaves
from tapeflow.curvature.objective import Objective, require_eager
from tapeflow.curvature.operator import Estimate, Operator, mean_and_error
from tapeflow.curvature.staging import Model, on_one_example, with_control_flow
from tapeflow.curvature.sweeps import MANY_OUTPUTS, NotSeparableError
from tapeflow.func.parameters import Parameters, arrays_as_tensors

Loss = Callable[[Any, Any], Tensor]  # From parameters or outputs, and a batch, to a scalar.


class _Curvature(Operator):
    """The mean of a matrix over the examples of some batches, which MPI ranks divide."""

    def __init__(
        self,
        loss: Loss,
        params: ParameterNest,
        batches: Iterable[TensorNest],
        progress: bool = True,
        *,
        memory: float | None = None,
    ) -> None:
        self._start(loss, params, batches, progress, memory, None)

    def _start(
        self,
        loss: Loss,
        params: ParameterNest,
        batches: Iterable[TensorNest],
        progress: bool,
        memory: float | None,
        model: Model | None,
    ) -> None:
        params = arrays_as_tensors(params)
        super().__init__(Parameters(params), progress, memory)
        self._objective = Objective.of(loss, params, batches, model)
        self._loss, self._params, self._batches, _ = self._objective
        if self._batches.is_loader:
            self._check_loader()

    def _check_loader(self) -> None:
        """Refuses a bad loader at once, where that takes neither a trace's values nor all ranks."""
        can_multiply = not current_trace() and distribute.size() == 1
        with eagerly():
            seen = Fingerprint.of(self._batches)
            if seen != self._batches.first_pass and can_multiply:
                matrix, operands = self._products.matrix(type(self).__name__)
                matrix.check_loader(seen, operands)

    def _product(self, params: ParameterNest, batch: TensorNest, vector: TensorNest) -> Any:
        """The matrix of one batch times a nest like the parameters."""
        raise NotImplementedError

    def _flat_product(self, batch: TensorNest, row: Tensor) -> Tensor:
        parameters = Parameters(self._params)
        vector = parameters.pack(unflat(row, parameters.leaves))
        return flat(nest.flatten(self._product(parameters.value, batch, vector)))

    @functools.cached_property
    def _products(self) -> Products:
        vector = TensorType(self.dtype, self.shape[:1])
        return Products(self._flat_product, vector, self._batches, self._budget)

    def _products_with_diagonal(self, of_batch: Callable[[TensorNest], Tensor]) -> Products:
        """Products with a diagonal matrix, which is the mean of one for each batch."""
        vector = TensorType(self.dtype, self.shape[:1])
        return Products(
            lambda batch, row: of_batch(batch) * row, vector, self._batches, self._budget
        )

    def _diagonal_of(self, products: Products) -> Tensor:
        name = type(self).__name__
        self._budget.require(f"{name}.diagonal", products.work + 3 * products.vector.bytes)
        matrix, operands = products.matrix(name)
        ones = tf.ones([1, self.shape[0]], self.dtype)
        return require_finite(matrix.multiply(ones, operands), matrix)[0]

    def _work(self, count: int) -> int:
        return min(count, self._products.block) * self._products.work

    def _matrix(self) -> tuple[Matrix, list[Tensor]]:
        return self._products.matrix(type(self).__name__)

    def _multiply(self, rows: Tensor) -> Tensor:
        if current_trace() and distribute.size() == 1 and (batches := self._batches.frozen()):
            return self._products.inline(rows, batches)  # Any back end can compile that.
        return super()._multiply(rows)


class Hessian(_Curvature):
    """The Hessian of the mean loss over all examples, as an operator that is never formed.

    Multiply by it with `@`, or use methods such as `eigh`, `solve` and `trace`. Each product passes
    over all the batches. Variables are read at each call, and never assigned. Results have
    derivatives in the parameters, the batches, and whatever else the loss reads.

    The matrix is real. A complex element has two rows, for its real and its imaginary part.

    Args:
        loss: `loss(params, batch)` gives the mean loss over one batch. It must not be random.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables. All must be float32 or
            complex64, or all float64 or complex128.
        batches: The data, as a list or anything else that can be iterated many times. A batch is a
            nest of arrays with one first size, which may differ between batches. Under MPI, every
            rank passes all of them and computes some.
        progress: Whether a long computation shows a progress bar.
        memory: The most bytes that a computation may take beside the parameters and batches. By
            default, blocks are sized for 4 GiB, and only the machine's memory is a limit.

    Examples:
        >>> def loss(w, x):
        ...     return tf.reduce_mean((x * w) ** 2)
        >>> hessian = tf.curvature.Hessian(loss, tf.ones([1]), [tf.constant([[1.0], [3.0]])])
        >>> float(hessian.trace()), (hessian @ tf.constant([2.0])).numpy()
        (10.0, array([20.], dtype=float32))
    """

    def _product(self, params: ParameterNest, batch: TensorNest, vector: TensorNest) -> Any:
        return func.hvp(lambda p: self._loss(p, batch), (params,), (vector,))


class GaussNewton(_Curvature):
    """The Gauss-Newton matrix JᵀHJ, as an operator with the methods of `Hessian`.

    J is the Jacobian of the model, and H the Hessian of the loss in the model's outputs. If the
    loss is convex in those, the matrix has no negative eigenvalue.

    Args:
        model: `model(params, batch)` gives the outputs. It must not be random.
        loss: `loss(outputs, batch)` gives the mean loss over one batch.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables. All must be float32 or
            complex64, or all float64 or complex128.
        batches: The data, as a list or anything else that can be iterated many times. A batch is a
            nest of arrays with one first size, which may differ between batches. Under MPI, every
            rank passes all of them and computes some.
        progress: Whether a long computation shows a progress bar.
        memory: The most bytes that a computation may take beside the parameters and batches. By
            default, blocks are sized for 4 GiB, and only the machine's memory is a limit.

    Examples:
        >>> matrix = tf.curvature.GaussNewton(
        ...     model=lambda w, x: x * w * w,
        ...     loss=lambda y, x: tf.reduce_mean(y * y),
        ...     params=tf.ones([1]),
        ...     batches=[tf.ones([2, 1])],
        ... )
        >>> matrix.dense().numpy()
        array([[8.]], dtype=float32)
    """

    def __init__(
        self,
        model: Model,
        loss: Loss,
        params: ParameterNest,
        batches: Iterable[TensorNest],
        progress: bool = True,
        *,
        memory: float | None = None,
    ) -> None:
        self._model, self._loss_of_outputs = with_control_flow(model), with_control_flow(loss)
        self._start(loss, params, batches, progress, memory, model)

    @functools.cached_property
    def _diagonals(self) -> Diagonals:
        with eagerly():
            return Diagonals(self._model, self._loss_of_outputs, self._objective, self._budget)

    @functools.cached_property
    def _diagonal_products(self) -> Products:
        return self._products_with_diagonal(self._diagonals.of_batch)

    def _exact_diagonal(self) -> Tensor:
        # Only values can show that the examples do not affect each other, and a trace has none.
        if self.shape[0] > BLOCK and not current_trace():
            with contextlib.suppress(NotSeparableError, ResourceExhaustedError):
                if self._diagonals.outputs < self.shape[0]:
                    return self._diagonal_by_outputs()
        return super()._exact_diagonal()

    def _diagonal_by_outputs(self) -> Tensor:
        if (outputs := self._diagonals.outputs) > MANY_OUTPUTS:
            warn(
                f"the model has {outputs:,} outputs for each example, and the exact diagonal takes "
                "a backward pass for each; sampled_diagonal() takes a few in all"
            )
        with eagerly():
            diagonal = self._diagonals.compute(self._progress)
        if not np.isfinite(diagonal).all():
            raise FloatingPointError(self._matrix()[0].not_finite)
        if current_recorders() and is_watched(self._matrix()[1]):
            return self._diagonal_of(self._diagonal_products)
        return diagonal

    def sampled_diagonal(self, samples: int = 2, seed: int = 0) -> Estimate:
        """Estimates the diagonal from random cotangents of the outputs, for a model that has many.

        Each example draws its own, so the error falls with the number of examples too. It is
        usually far smaller than that of `diagonal(samples)`. The estimate is never negative, and
        has no derivative. Its sum estimates the trace.

        Args:
            samples: The number of passes over the data, at least 2.
            seed: The seed of the draws.

        Returns:
            An `Estimate` of a vector.

        Raises:
            ValueError: If the loss is not convex in the outputs, or the model or the loss ties the
                examples of a batch together.
        """
        if samples < 2:
            raise ValueError(f"a standard error needs at least 2 samples, not {samples}")
        require_eager("sampled_diagonal", self._params)
        advice = "leave out some parameters"
        self._budget.require("sampled_diagonal", 12 * self.shape[0] * self.dtype.size, advice)
        with eagerly():
            seeds = range(seed << 32, (seed << 32) + samples)
            draws = (self._diagonals.compute(self._progress, x)[None] for x in seeds)
            estimate = Estimate(*mean_and_error(draws, samples))
        if not np.isfinite(estimate.value).all():
            raise FloatingPointError(self._matrix()[0].not_finite)
        return estimate

    def _product(self, params: ParameterNest, batch: TensorNest, vector: TensorNest) -> Any:
        def curve(outputs: TensorNest, moved: TensorNest) -> Any:
            return func.hvp(lambda y: self._loss_of_outputs(y, batch), (outputs,), (moved,))

        return _sandwich(lambda p: self._model(p, batch), params, vector, curve)


class EmpiricalFisher(_Curvature):
    """The mean of ggᵀ over the examples' gradients g, as an operator with the methods of `Hessian`.

    The gradients themselves are never formed.

    Args:
        loss: `loss(params, batch)` gives the mean loss over one batch, and is given each example as
            a batch of one. It must not be random.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables. All must be float32 or
            complex64, or all float64 or complex128.
        batches: The data, as a list or anything else that can be iterated many times. A batch is a
            nest of arrays with one first size, which may differ between batches. Under MPI, every
            rank passes all of them and computes some.
        progress: Whether a long computation shows a progress bar.
        memory: The most bytes that a computation may take beside the parameters and batches. By
            default, blocks are sized for 4 GiB, and only the machine's memory is a limit.

    Examples:
        >>> fisher = tf.curvature.EmpiricalFisher(
        ...     lambda w, x: tf.reduce_mean(x * w), tf.ones([1]), [tf.constant([[1.0], [3.0]])]
        ... )
        >>> float(fisher.trace())
        5.0
    """

    @functools.cached_property
    def _diagonal_products(self) -> Products:
        network = Network(self._loss, self._params, self._batches.signatures)
        return self._products_with_diagonal(functools.partial(fisher_diagonal, network))

    def _exact_diagonal(self) -> Tensor:
        is_dense = all(signature.is_dense for signature in self._batches.signatures)
        if self.shape[0] <= BLOCK or not is_dense or not has_plain_leaves(self._params):
            return super()._exact_diagonal()
        return self._diagonal_of(self._diagonal_products)

    def _product(self, params: ParameterNest, batch: TensorNest, vector: TensorNest) -> Any:
        def losses(params: ParameterNest) -> Any:
            return func.vmap(on_one_example(self._loss), (None, 0))(params, batch)

        count = example_count(batch)
        return _sandwich(
            losses, params, vector, lambda _, moved: moved / size_constant(count, moved.dtype)
        )


def _sandwich(
    f: Callable[[Any], Any],
    params: ParameterNest,
    vector: TensorNest,
    middle: Callable[[Any, Any], TensorNest],
) -> Any:
    """Jᵀ middle(f(params), J vector), for the Jacobian J of `f`."""

    def forward(params: ParameterNest) -> Any:
        return func.jvp(f, (params,), (vector,))

    outputs, pull_back, moved = func.vjp(forward, params, has_aux=True)
    return pull_back(middle(outputs, moved))[0]
