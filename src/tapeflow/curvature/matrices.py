"""The Hessian, Gauss-Newton and empirical Fisher matrices of a loss over batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow import distribute, func
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest
from tapeflow.curvature.operator import Operator
from tapeflow.func.parameters import Parameters, arrays_as_tensors, joined, mapped, parted

Loss = Callable[[Any, Any], Any]
_RANDOM = (
    "the loss is random from call to call, so its curvature is not one matrix; turn dropout off "
    "with training=False, or draw the noise beforehand and put it in the batches"
)


def read_only(call: Callable[[], Any]) -> Any:
    """Stages a call without its assignments, so that a product leaves the model as it was."""
    traced = trace_function(call, [])
    graph = traced.graph.pruned(traced.graph.outputs[: sum(traced.present)])
    used = graph.used()
    pairs = zip(traced.captures, graph.inputs, strict=True)
    if any(hasattr(outside, "split_stream") and x in used for outside, x in pairs):
        raise ValueError(_RANDOM)
    return traced.pack(replay(graph, traced.captured_values()))


def converted(f: Loss) -> Loss:
    return lambda first, batch: with_autograph(f)(first, batch)


def for_each_shape(f: Callable[..., Any]) -> Callable[..., Any]:
    """Like tf.function, where a trace for each shape is meant and so deserves no warning."""
    functions: dict[Any, Any] = {}

    def call(*args: Any) -> Any:
        shapes = tuple(tuple(getattr(x, "shape", ())) for x in nest.flatten(args))
        return (functions.get(shapes) or functions.setdefault(shapes, tf.function(f)))(*args)

    return call


def example_count(batch: Any) -> int:
    shapes = [x.shape for x in nest.flatten(batch) if hasattr(x, "shape")]
    sizes: set[Any] = {shape[0] if len(shape) else None for shape in shapes}
    if len(sizes) != 1 or None in sizes:
        raise ValueError(f"a batch must be a nest of arrays of one first size, not of {shapes}")
    return sizes.pop()  # type: ignore[no-any-return]


def on_one_example(f: Loss) -> Loss:
    """The function of one example, which it passes on as a batch of one."""
    return lambda params, example: f(params, mapped(lambda x: x[None], example))


class _Curvature(Operator):
    """The mean of a matrix over the examples of some batches, which MPI ranks share."""

    def __init__(self, loss: Loss, params: Any, batches: Iterable[Any], progress: bool = True):
        super().__init__(Parameters(params), progress)
        if isinstance(batches, Iterator):
            raise TypeError(
                "batches is a one-shot iterator, but each product passes over the same data; "
                "pass a list, or an object whose __iter__ starts afresh"
            )
        self._loss, self._batches = converted(loss), batches
        self._examples = sum(map(example_count, batches))
        if not self._examples:
            raise ValueError("there are no examples in the batches")
        first = next(filter(example_count, batches), None)
        if first is None:
            raise ValueError("the batches are one-shot: a second pass found none; pass a list")
        self._refuse_chance(arrays_as_tensors(first))
        self._add_product = for_each_shape(self._with_product)

    def _refuse_chance(self, batch: Any) -> None:
        """Tracing would hide the randomness of Python and NumPy, by keeping their first draw."""

        def value() -> Any:
            return tf.function(read_only)(lambda: self._loss(self._parameters.value, batch))

        first = value()
        if not isinstance(first, Tensor) or first.dims != ():
            raise ValueError("the loss must return one scalar, the mean over its batch")
        if not np.array_equal(first, value(), equal_nan=True):
            raise ValueError(_RANDOM)

    def _product(self, batch: Any, vector: Any) -> Any:
        """The matrix of one batch times a nest like the parameters."""
        raise NotImplementedError

    def _with_product(self, total: Tensor, rows: Tensor, batch: Any) -> Tensor:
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
        return distribute.all_reduce(total)  # type: ignore[no-any-return]


class Hessian(_Curvature):
    """The Hessian of the mean loss over all examples, in `params`.

    `loss(params, batch)` is the mean over one batch, which is a nest of arrays of one first size.
    Batches may differ in size. Variables are read at each product, and never assigned.

    >>> hessian = tf.curvature.Hessian(
    ...     lambda w, x: tf.reduce_mean((x * w) ** 2), tf.ones([1]), [tf.constant([[1.0], [3.0]])]
    ... )
    >>> float(hessian.trace())
    10.0
    """

    def _product(self, batch: Any, vector: Any) -> Any:
        return func.hvp(lambda p: self._loss(p, batch), (self._parameters.value,), (vector,))


class GaussNewton(_Curvature):
    """JᵀHJ, for the Jacobian J of a model and the Hessian H of the loss in the model's outputs.

    `model(params, batch)` gives the outputs, and `loss(outputs, batch)` the mean over the batch.
    """

    def __init__(
        self, model: Loss, loss: Loss, params: Any, batches: Iterable[Any], progress: bool = True
    ) -> None:
        model, loss = converted(model), converted(loss)
        self._model, self._loss_of_outputs = model, loss
        super().__init__(lambda p, batch: loss(model(p, batch), batch), params, batches, progress)

    def _product(self, batch: Any, vector: Any) -> Any:
        def curve(outputs: Any, moved: Any) -> Any:
            return func.hvp(lambda y: self._loss_of_outputs(y, batch), (outputs,), (moved,))

        return _sandwich(lambda p: self._model(p, batch), self._parameters.value, vector, curve)


class EmpiricalFisher(_Curvature):
    """The mean of ggᵀ over the gradients g of single examples, which are never formed.

    `loss(params, batch)` is as for Hessian, and is given each example as a batch of one.
    """

    def _product(self, batch: Any, vector: Any) -> Any:
        def losses(params: Any) -> Any:
            return func.vmap(on_one_example(self._loss), (None, 0))(params, batch)

        count = example_count(batch)
        return _sandwich(losses, self._parameters.value, vector, lambda _, moved: moved / count)


def _sandwich(f: Callable[[Any], Any], params: Any, vector: Any, middle: Any) -> Any:
    """Jᵀ middle(f(params), J vector), for the Jacobian J of `f`."""

    def forward(params: Any) -> Any:
        return func.jvp(f, (params,), (vector,))

    outputs, pull_back, moved = func.vjp(forward, params, has_aux=True)
    return pull_back(middle(outputs, moved))[0]
