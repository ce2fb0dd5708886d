"""The Hessian, Gauss-Newton and empirical Fisher matrices of a loss over batches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

import tapeflow as tf
from tapeflow import distribute, func
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.protocols import RandomStream
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util import nest
from tapeflow.curvature.operator import Operator
from tapeflow.func.parameters import Parameters, arrays_as_tensors, joined, mapped, parted

Loss = Callable[[Any, Any], Tensor]  # From parameters or outputs, and a batch, to a scalar.
Model = Callable[[Any, Any], Any]  # From parameters and a batch to outputs. All three are nests.
Result = TypeVar("Result")
_RANDOM = (
    "the loss is random from call to call, so its curvature is not one matrix; turn dropout off "
    "with training=False, or draw the noise beforehand and put it in the batches"
)


def read_only(call: Callable[[], Result]) -> Result:
    """Stages a call without its assignments, so that a product leaves the model as it was."""
    traced = trace_function(call, [])
    graph = traced.graph.pruned(traced.graph.outputs[: sum(traced.present)])
    used = graph.used()
    pairs = zip(traced.captures, graph.inputs, strict=True)
    if any(isinstance(outside, RandomStream) and x in used for outside, x in pairs):
        raise ValueError(_RANDOM)
    result: Result = traced.pack(replay(graph, traced.captured_values()))
    return result


def with_control_flow(f: Model) -> Model:
    """`f`, with its Python control flow converted whenever it is called in a trace."""
    return lambda first, batch: with_autograph(f)(first, batch)


def for_each_shape(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Like tf.function, where a trace for each shape is meant and so deserves no warning."""
    functions: dict[Hashable, Callable[..., Tensor]] = {}

    def call(*args: TensorNest) -> Tensor:
        shapes = tuple(tuple(getattr(x, "shape", ())) for x in nest.flatten(args))
        return (functions.get(shapes) or functions.setdefault(shapes, tf.function(f)))(*args)

    return call


def example_count(batch: TensorNest) -> int:
    """The first size that all arrays of a batch have."""
    shapes = [x.shape for x in nest.flatten(batch) if hasattr(x, "shape")]
    sizes: set[int | None] = {shape[0] if len(shape) else None for shape in shapes}
    count = sizes.pop() if len(sizes) == 1 else None
    if count is None:
        raise ValueError(f"a batch must be a nest of arrays of one first size, not of {shapes}")
    return count


def on_one_example(f: Model) -> Model:
    """The function of one example, which it passes on as a batch of one."""
    return lambda params, example: f(params, mapped(lambda x: x[None], example))


class _Curvature(Operator):
    """The mean of a matrix over the examples of some batches, which MPI ranks divide."""

    def __init__(
        self,
        loss: Loss,
        params: ParameterNest,
        batches: Iterable[TensorNest],
        progress: bool = True,
    ) -> None:
        super().__init__(Parameters(params), progress)
        if isinstance(batches, Iterator):
            raise TypeError(
                "batches is a one-shot iterator, but each product passes over the same data; "
                "pass a list, or an object whose __iter__ starts afresh"
            )
        self._loss, self._batches = with_control_flow(loss), batches
        self._examples = sum(map(example_count, batches))
        if not self._examples:
            raise ValueError("there are no examples in the batches")
        first = next(filter(example_count, batches), None)
        if first is None:
            raise ValueError("the batches are one-shot: a second pass found none; pass a list")
        self._refuse_randomness(arrays_as_tensors(first))
        self._add_product: Callable[..., Tensor] = for_each_shape(self._with_product)

    def _refuse_randomness(self, batch: TensorNest) -> None:
        """Traces the loss twice and compares. One trace would freeze a draw by Python or NumPy."""

        def value() -> Any:
            return tf.function(read_only)(lambda: self._loss(self._parameters.value, batch))

        first = value()
        if not isinstance(first, Tensor) or first.dims != ():
            raise ValueError("the loss must return one scalar, the mean over its batch")
        if not np.array_equal(first, value(), equal_nan=True):
            raise ValueError(_RANDOM)

    def _product(self, batch: TensorNest, vector: TensorNest) -> Any:
        """The matrix of one batch times a nest like the parameters."""
        raise NotImplementedError

    def _with_product(self, total: Tensor, rows: Tensor, batch: TensorNest) -> Tensor:
        """`total`, plus this batch's weighted term in the product with `rows`."""
        parameters = self._parameters

        def one(row: Tensor) -> Tensor:
            vector = parameters.pack(parted(row, parameters.leaves))
            return joined(nest.flatten(read_only(lambda: self._product(batch, vector))))

        product = one(rows) if len(rows.dims) == 1 else func.vmap(one)(rows)
        return total + product * (example_count(batch) / self._examples)

    def _multiply(self, rows: Tensor) -> Tensor:
        total, seen = tf.zeros_like(rows), 0
        for number, batch in enumerate(self._batches):
            count = example_count(batch)
            seen += count
            if count and number % distribute.size() == distribute.rank():
                total = self._add_product(total, rows, batch)
        if seen != self._examples:
            raise ValueError(
                f"the batches held {self._examples} examples, and now {seen}, but each product "
                "must pass over the same data"
            )
        product: Tensor = distribute.all_reduce(total)
        return product


class Hessian(_Curvature):
    """The Hessian of the mean loss over all examples, as an operator that is never formed.

    Multiply by it with `@`, or use methods such as `eigh`, `solve` and `trace`. Each product passes
    over all the batches. Variables are read at each product, and never assigned.

    Args:
        loss: `loss(params, batch)` gives the mean loss over one batch. It must not be random.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables. All must be float32, or all
            float64.
        batches: The data, as a list or anything else that can be iterated many times. A batch is a
            nest of arrays with one first size, which may differ between batches. Under MPI, every
            rank passes all of them and computes some.
        progress: Whether a long computation shows a progress bar.

    Examples:
        >>> def loss(w, x):
        ...     return tf.reduce_mean((x * w) ** 2)
        >>> hessian = tf.curvature.Hessian(loss, tf.ones([1]), [tf.constant([[1.0], [3.0]])])
        >>> float(hessian.trace()), (hessian @ tf.constant([2.0])).numpy()
        (10.0, array([20.], dtype=float32))
    """

    def _product(self, batch: TensorNest, vector: TensorNest) -> Any:
        return func.hvp(lambda p: self._loss(p, batch), (self._parameters.value,), (vector,))


class GaussNewton(_Curvature):
    """The Gauss-Newton matrix JᵀHJ, as an operator with the methods of `Hessian`.

    J is the Jacobian of the model, and H the Hessian of the loss in the model's outputs. If the
    loss is convex in those, the matrix has no negative eigenvalue.

    Args:
        model: `model(params, batch)` gives the outputs. It must not be random.
        loss: `loss(outputs, batch)` gives the mean loss over one batch.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables. All must be float32, or all
            float64.
        batches: The data, as a list or anything else that can be iterated many times. A batch is a
            nest of arrays with one first size, which may differ between batches. Under MPI, every
            rank passes all of them and computes some.
        progress: Whether a long computation shows a progress bar.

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
    ) -> None:
        model, loss = with_control_flow(model), with_control_flow(loss)
        self._model, self._loss_of_outputs = model, loss
        super().__init__(lambda p, batch: loss(model(p, batch), batch), params, batches, progress)

    def _product(self, batch: TensorNest, vector: TensorNest) -> Any:
        def curve(outputs: TensorNest, moved: TensorNest) -> Any:
            return func.hvp(lambda y: self._loss_of_outputs(y, batch), (outputs,), (moved,))

        return _sandwich(lambda p: self._model(p, batch), self._parameters.value, vector, curve)


class EmpiricalFisher(_Curvature):
    """The mean of ggᵀ over the examples' gradients g, as an operator with the methods of `Hessian`.

    The gradients themselves are never formed.

    Args:
        loss: `loss(params, batch)` gives the mean loss over one batch, and is given each example as
            a batch of one. It must not be random.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables. All must be float32, or all
            float64.
        batches: The data, as a list or anything else that can be iterated many times. A batch is a
            nest of arrays with one first size, which may differ between batches. Under MPI, every
            rank passes all of them and computes some.
        progress: Whether a long computation shows a progress bar.

    Examples:
        >>> fisher = tf.curvature.EmpiricalFisher(
        ...     lambda w, x: tf.reduce_mean(x * w), tf.ones([1]), [tf.constant([[1.0], [3.0]])]
        ... )
        >>> float(fisher.trace())
        5.0
    """

    def _product(self, batch: TensorNest, vector: TensorNest) -> Any:
        def losses(params: ParameterNest) -> Any:
            return func.vmap(on_one_example(self._loss), (None, 0))(params, batch)

        count = example_count(batch)
        return _sandwich(losses, self._parameters.value, vector, lambda _, moved: moved / count)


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
