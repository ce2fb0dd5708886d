"""The empirical neural tangent kernel."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow import distribute, func
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util import nest
from tapeflow.curvature.batches import example_count, unpack
from tapeflow.curvature.gradients import Gradients
from tapeflow.curvature.memory import Budget
from tapeflow.curvature.network import Network
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.staging import (
    for_each_shape,
    on_one_example,
    refuse_randomness,
    trace_read_only,
    with_control_flow,
)
from tapeflow.curvature.sweeps import columns_at_once, output_norms
from tapeflow.func.parameters import Parameters, arrays_as_tensors, mapped

_RANDOM_MODEL = (
    "the model is random from call to call, so it has no one tangent kernel; turn dropout off "
    "with training=False, or draw the noise beforehand and put it in the inputs"
)


def ntk(
    model: Callable[[Any, Any], Any],
    params: ParameterNest,
    x1: TensorNest,
    x2: TensorNest = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Tensor:
    """Computes the neural tangent kernel J(x1) J(x2)ᵀ, for a model's Jacobian J in `params`.

    It has derivatives in the parameters, the inputs, and whatever else the model reads. For a
    complex output the transpose is conjugate, so the kernel is Hermitian.

    Args:
        model: `model(params, batch)` returns one tensor, with a row for each example. It is given
            each example as a batch of one, and must not be random.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        x1: A batch: an array, or a nest of arrays with one first size.
        x2: Another batch, by default `x1`.
        batch_size: If given, the kernel is computed in square blocks of this many examples, which
            bounds the memory. Under MPI, the ranks divide the blocks.
        progress: Whether a long computation shows a progress bar.

    Returns:
        A tensor of shape `[len(x1), len(x2)] + S + S`, where S is the shape of one example's
        output.

    Examples:
        >>> x = tf.constant([[1.0, 0.0], [1.0, 2.0]])
        >>> tf.curvature.ntk(lambda w, x: tf.reduce_sum(w * x, 1), tf.ones([2]), x).numpy()
        array([[1., 1.],
               [1., 5.]], dtype=float32)
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be None or positive, not {batch_size}")
    params, x1, x2 = arrays_as_tensors((params, x1, x1 if x2 is None else x2))

    def output(params: ParameterNest, example: TensorNest) -> Tensor:
        y = on_one_example(with_control_flow(model))(params, example)
        if nest.is_nested(y):
            raise TypeError("the model must return one tensor")
        return y[0]

    def block(a: TensorNest, b: TensorNest) -> Tensor:
        jacobians = func.vmap(func.jacrev(output), (None, 0))
        y = output(params, mapped(lambda x: x[0], a))
        rank = len(y.dims)
        pairs = zip(*(nest.flatten(jacobians(params, x)) for x in (a, b)), strict=True)
        terms = []  # One for each parameter, summed over that parameter's axes.
        for j, k in pairs:
            axes = list(range(rank + 1, len(j.dims)))
            term = tf.tensordot(j, tf.math.conj(k), [axes, axes])
            # To a real output, a complex parameter is two real ones.
            terms.append(term if y.dtype.is_complex else tf.math.real(term))
        order = [0, rank + 1, *range(1, rank + 1), *range(rank + 2, 2 * rank + 2)]
        return tf.transpose(tf.add_n(terms), order)

    def staged(a: TensorNest, b: TensorNest) -> Tensor:
        kernel: Tensor = trace_read_only(lambda: block(a, b), [], _RANDOM_MODEL)()
        return kernel

    def first_output() -> Tensor:
        return output(Parameters(params).value, mapped(lambda x: x[0], x1))

    refuse_randomness(first_output, _RANDOM_MODEL)
    if batch_size is None:
        return compiled(lambda: staged(x1, x2), nest.flatten((x1, x2)))
    program, columns = for_each_shape(staged, "a", "b"), _cut(x2, batch_size)
    return _by_rows(
        lambda a: tf.concat([program(a, b) for b in columns], 1), x1, batch_size, "ntk", progress
    )


def _cut(batch: TensorNest, size: int) -> list[Any]:
    starts = range(0, example_count(batch), size)
    return [mapped(itemgetter(slice(i, i + size)), batch) for i in starts]


def _by_rows(
    compute: Callable[[Any], Tensor], x: TensorNest, size: int, title: str, progress: bool
) -> Tensor:
    """Joins the results for batches of `size` examples, which the ranks divide."""
    batches, rank = _cut(x, size), distribute.rank()
    # Every rank has some rows, if need be none, since all take part in the gather.
    assigned = np.array_split(np.arange(len(batches)), distribute.size())
    lengths = [sum(example_count(batches[i]) for i in numbers) for numbers in assigned]
    mine, parts = [batches[i] for i in assigned[rank]] or batches[:1], []
    with progress_bar(title, "batch", len(mine), progress) as bar:
        for batch in mine:
            parts.append(compute(batch))
            bar.update()
    return distribute.all_gather(tf.concat(parts, 0)[: lengths[rank]], sizes=lengths)


def ntk_diagonal(
    model: Callable[[Any, Any], Any],
    params: ParameterNest,
    x: TensorNest,
    batch_size: int | None = None,
    progress: bool = True,
    *,
    memory: float | None = None,
) -> Tensor:
    """Computes the diagonal of the neural tangent kernel, without its blocks or any Jacobian.

    That is the squared norm of each output's gradient, and takes a backward pass for each output.
    It has the derivatives that `ntk` has.

    Args:
        model: `model(params, batch)` returns one tensor, with a row for each example. It is given
            each example as a batch of one, and must not be random.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        x: A batch: an array, or a nest of arrays with one first size.
        batch_size: How many examples to take at a time, by default as many as fit in memory. Under
            MPI, the ranks divide these batches.
        progress: Whether a long computation shows a progress bar.
        memory: The most bytes that it may take beside its arguments. By default, batches are sized
            for 4 GiB, and only the machine's memory is a limit.

    Returns:
        A real tensor with the shape of the model's outputs for `x`.

    Examples:
        >>> x = tf.constant([[1.0, 0.0], [1.0, 2.0]])
        >>> tf.curvature.ntk_diagonal(lambda w, x: tf.reduce_sum(w * x, 1), tf.ones([2]), x).numpy()
        array([1., 5.], dtype=float32)
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be None or positive, not {batch_size}")
    budget, (params, x) = Budget(memory), arrays_as_tensors((params, x))
    signature, tensors = unpack(x)
    if not signature.count:
        raise ValueError("there are no examples in x")

    def output(params: ParameterNest, batch: TensorNest) -> Tensor:
        y = with_control_flow(model)(params, batch)
        if nest.is_nested(y):
            raise TypeError("the model must return one tensor")
        return y[:1]

    refuse_randomness(lambda: output(params, mapped(lambda x: x[:1], x)), _RANDOM_MODEL)
    network = Network(output, params, [signature])
    outputs = network.outputs(signature)
    kept = 2 * signature.count * outputs.size * network.dtype.size
    if batch_size is None:
        each = sum(network.bytes_needed(signature.resized(1), forms_gradients=True))
        share = -(-signature.count // distribute.size())
        batch_size = budget.count("ntk_diagonal", kept, each, share)
    needs = network.bytes_needed(signature.resized(min(batch_size, signature.count)), True)
    chunk = columns_at_once(budget, "ntk_diagonal", needs, kept, outputs.size)

    is_complex, leaves = outputs.types[0].dtype.is_complex, Parameters(params).leaves

    def squared_norms(gradients: Gradients) -> Tensor:
        # The four real derivatives of a complex output hold each complex derivative twice.
        twice = [is_complex and leaves[i].dtype.is_complex for i in network.parts.loose]
        loose = [x * 0.5**0.5 if t else x for x, t in zip(gradients.loose, twice, strict=True)]
        return gradients._replace(loose=loose).squared_norms()

    @for_each_shape
    def rows(batch: list[Tensor]) -> Tensor:
        own = signature.resized(batch[0].dims[0])
        return output_norms(network, own, batch, squared_norms, chunk)

    (found,) = outputs.split(_by_rows(rows, tensors, batch_size, "ntk_diagonal", progress))
    return (tf.reduce_sum(found, -1) if is_complex else found)[:, 0]


def ntk_trace(
    model: Callable[[Any, Any], Any],
    params: ParameterNest,
    x: TensorNest,
    batch_size: int | None = None,
    progress: bool = True,
    *,
    memory: float | None = None,
) -> Tensor:
    """Computes the trace of the neural tangent kernel: the sum of `ntk_diagonal`.

    Args:
        model: `model(params, batch)` returns one tensor, with a row for each example.
        params: What to differentiate in, as for `ntk`.
        x: A batch: an array, or a nest of arrays with one first size.
        batch_size: How many examples to take at a time, by default as many as fit in memory.
        progress: Whether a long computation shows a progress bar.
        memory: The most bytes that it may take beside its arguments.

    Returns:
        A real scalar.
    """
    return tf.reduce_sum(ntk_diagonal(model, params, x, batch_size, progress, memory=memory))
