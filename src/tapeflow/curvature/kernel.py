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
from tapeflow.curvature.batches import example_count
from tapeflow.curvature.progress import progress_bar
from tapeflow.curvature.staging import (
    for_each_shape,
    on_one_example,
    refuse_randomness,
    trace_read_only,
    with_control_flow,
)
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
    return _in_blocks(for_each_shape(staged, "a", "b"), x1, x2, batch_size, progress)


def _in_blocks(
    block: Callable[..., Tensor], x1: TensorNest, x2: TensorNest, size: int, progress: bool
) -> Tensor:
    def cut(batch: TensorNest) -> list[Any]:
        starts = range(0, example_count(batch), size)
        return [mapped(itemgetter(slice(i, i + size)), batch) for i in starts]

    rows, columns, rank = cut(x1), cut(x2), distribute.rank()
    # Every rank has a row of blocks, if need be an empty one, since all take part in the gather.
    assigned = np.array_split(np.arange(len(rows)), distribute.size())
    lengths = [sum(example_count(rows[i]) for i in numbers) for numbers in assigned]
    mine, parts = [rows[i] for i in assigned[rank]] or rows[:1], []
    with progress_bar("ntk", "block", len(mine) * len(columns), progress) as bar:
        for a in mine:
            parts.append(tf.concat([block(a, b) for b in columns], 1))
            bar.update(len(columns))
    return distribute.all_gather(tf.concat(parts, 0)[: lengths[rank]], sizes=lengths)
