"""Statistics of the gradients of single examples.

Each is written the naive way, as one compiled program. It is the compiler's algebra that keeps
the gradients themselves from being stored. In all of them, `loss(params, example)` is the scalar
loss of one slice of `batch`, which is a nest of arrays with one first size.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.trace import user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import (
    absolute,
)
from tapeflow._src.primitives.layout import concat, insert_axes
from tapeflow._src.primitives.numerics import AlarmParams, alarm
from tapeflow._src.primitives.statistics import norm, variance
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util import nest
from tapeflow.func.derivatives import grad
from tapeflow.func.mapping import vmap
from tapeflow.func.parameters import arrays_as_tensors, mapped

Loss = Callable[[Any, Any], Tensor]  # From the parameters and one example, which are nests.


def _statistic(
    summarize: Callable[[Any], Any], gradient: Loss, params: ParameterNest, batch: TensorNest
) -> Any:
    params, batch = arrays_as_tensors((params, batch))
    return compiled(
        lambda: summarize(vmap(gradient, (None, 0))(params, batch)), nest.flatten(batch)
    )


@op("*gradients")
def norms_of(gradients: Sequence[Tensor]) -> Tensor:
    """The norm of each example's gradients together, in float64."""
    reals = [absolute(g) if g.dtype.is_complex else g for g in gradients]
    parts = [insert_axes(norm(g, range(1, len(g.dims))), [0]) for g in reals]
    return norm(concat(parts, 0), [0])


@op("gradients")
def _variance(gradients: Tensor) -> Tensor:
    if gradients.dtype.is_complex:
        return variance(tf.math.real(gradients), [0]) + variance(tf.math.imag(gradients), [0])
    return variance(gradients, [0])


def _warn_of_overflow() -> None:
    message = (
        "the norm of an example's gradient is too large for the dtype of the parameters, and comes "
        "out as infinity; scale the loss down, or give the parameters a wider dtype"
    )
    warnings.warn_explicit(message, RuntimeWarning, *user_line())


def per_example_gradients(loss: Loss, params: ParameterNest, batch: TensorNest) -> Any:
    """Computes the gradient of each example's loss.

    Args:
        loss: `loss(params, example)` gives the scalar loss of one example, which has no batch axis.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        batch: A nest of arrays, whose first axes all run over the examples.

    Returns:
        A nest like `params`, each of whose tensors has a new first axis for the examples.

    Examples:
        >>> w, x = tf.ones([2]), tf.constant([[3.0, 4.0], [0.0, 1.0]])
        >>> tf.func.per_example_gradients(lambda w, x: tf.reduce_sum(w * x), w, x).numpy()
        array([[3., 4.],
               [0., 1.]], dtype=float32)
    """
    return _statistic(lambda gradients: gradients, grad(loss), params, batch)


def per_example_norms(loss: Loss, params: ParameterNest, batch: TensorNest) -> Tensor:
    """Computes the Euclidean norm of each example's gradient, over all the parameters together.

    A norm that fits its dtype is right even if its square does not. One that is too large for
    float16 is infinite, with a RuntimeWarning.

    Args:
        loss: `loss(params, example)` gives the scalar loss of one example, which has no batch axis.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        batch: A nest of arrays, whose first axes all run over the examples.

    Returns:
        A vector with a norm for each example.

    Examples:
        >>> w, x = tf.ones([2]), tf.constant([[3.0, 4.0], [0.0, 1.0]])
        >>> tf.func.per_example_norms(lambda w, x: tf.reduce_sum(w * x), w, x).numpy()
        array([5., 1.], dtype=float32)
    """

    def summarize(gradients: TensorNest) -> Tensor:
        leaves = nest.flatten(gradients)
        widest = max((g.dtype.real_dtype for g in leaves), key=lambda dtype: dtype.size)
        norms = norms_of(leaves)
        narrowed = tf.cast(norms, widest)
        if widest is tf.float16:  # Its range ends at 65504, which ordinary gradients reach.
            fits = tf.math.is_finite(narrowed) | ~tf.math.is_finite(norms)
            alarm.bind(fits, params=AlarmParams(_warn_of_overflow))
        return narrowed

    norms: Tensor = _statistic(summarize, grad(loss), params, batch)
    return norms


def per_example_variance(loss: Loss, params: ParameterNest, batch: TensorNest) -> Any:
    """Computes the variance, over the examples, of each element of the gradient.

    This is the mean squared deviation: the divisor is the number of examples, not one less. It
    stays accurate where the mean dwarfs the spread. For complex gradients it is real: the mean
    squared magnitude of the deviations.

    Args:
        loss: `loss(params, example)` gives the scalar loss of one example, which has no batch axis.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        batch: A nest of arrays, whose first axes all run over the examples.

    Returns:
        A nest like `params`.
    """
    return _statistic(lambda gradients: mapped(_variance, gradients), grad(loss), params, batch)
