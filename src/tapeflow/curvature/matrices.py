"""The Hessian, Gauss-Newton and empirical Fisher matrices of a loss over batches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tapeflow import distribute, func
from tapeflow._src._native import current_trace
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import size_constant
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util import nest
from tapeflow.curvature.batch_mean import RANDOM_LOSS, Products
from tapeflow.curvature.batches import Batches, Fingerprint, example_count
from tapeflow.curvature.coordinates import flat, unflat
from tapeflow.curvature.host import Matrix
from tapeflow.curvature.operator import Operator
from tapeflow.curvature.staging import Model, on_one_example, refuse_randomness, with_control_flow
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
        # The user's own tensors are kept, so that a tape which is opened later can watch them.
        self._params = arrays_as_tensors(params)
        super().__init__(Parameters(self._params), progress, memory)
        self._loss, self._batches = with_control_flow(loss), Batches(batches)
        self._check_loss(arrays_as_tensors(next(iter(self._batches))))
        if self._batches.is_loader:
            self._check_loader()

    def _check_loss(self, batch: TensorNest) -> None:
        def value() -> Tensor:
            result = self._loss(Parameters(self._params).value, batch)
            if not isinstance(result, Tensor) or result.dims != ():
                raise ValueError("the loss must return one scalar, the mean over its batch")
            return result

        refuse_randomness(value, RANDOM_LOSS)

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
        model, loss = with_control_flow(model), with_control_flow(loss)
        self._model, self._loss_of_outputs = model, loss
        super().__init__(
            lambda p, batch: loss(model(p, batch), batch), params, batches, progress, memory=memory
        )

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
