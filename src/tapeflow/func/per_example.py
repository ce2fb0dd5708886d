"""Statistics of the gradients of single examples.

Each is written the naive way, as one compiled program. It is the compiler's algebra that keeps
the gradients themselves from being stored. In all of them, `loss(params, example)` is the scalar
loss of one slice of `batch`, which is a nest of arrays with one first size.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.batching.vectorize import dependents
from tapeflow._src.deferred.barriers import drop_writes
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.protocols import RandomStream
from tapeflow._src.ir.trace import active_trace, user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    div,
    is_finite,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
)
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast, select, stop_gradient
from tapeflow._src.primitives.layout import concat, insert_axes
from tapeflow._src.primitives.numerics import AlarmParams, alarm
from tapeflow._src.primitives.statistics import norm, variance
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.state.variables import Variable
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
def _norms(gradients: Sequence[Tensor]) -> Tensor:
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


@op("gradients", "norms", "limit")
def _clipped_sum(gradients: Tensor, norms: Tensor, limit: Tensor) -> Tensor:
    """The sum of the finite gradients, scaled down to `limit`, in float32 or a wider dtype."""
    dtype = tf.float32 if gradients.dtype.size < 4 else gradients.dtype
    tiny, finite = float(np.finfo(dtype.numpy).tiny), is_finite(norms)
    clipped = bitwise_and(finite, less(limit, norms))
    # limit / norm may underflow. So a gradient is first brought near 1, and then to the limit.
    lengths = select(clipped, norms, 1)
    to_unit = stop_gradient(minimum(maximum(div(1, lengths), tiny), 1 / tiny))
    to_unit = cast(to_unit, dtype.real_dtype)
    to_limit = div(select(clipped, limit, 1), mul(lengths, cast(to_unit, tf.float64)))
    axes = range(len(gradients.dims))
    kept = select(insert_axes(finite, axes[1:]), cast(gradients, dtype), 0)
    units = mul(kept, insert_axes(cast(to_unit, dtype), axes[1:]))
    return contract(cast(to_limit, dtype), units, axes[:1], axes, axes[1:])


@op("limit")
def _checked_limit(limit: Tensor) -> Tensor:
    check(less_equal(0, limit), "max_norm must not be negative or NaN")
    return cast(limit, tf.float64)


def _forgetting(gradient: Loss) -> Loss:
    """`gradient`, as `vmap` traces it, without the assignments that differ by example."""

    def forgetful(params: ParameterNest, example: TensorNest) -> Tensor:
        result, trace = gradient(params, example), active_trace()
        streams = [x for source, x in trace.captures.values() if isinstance(source, RandomStream)]
        private = dependents(Graph(trace.inputs, trace.nodes, []), [*trace.inputs, *streams])
        assigned = [variable for variable, value in trace.writes.values() if value in private]
        drop_writes(trace, [v for v in assigned if not isinstance(v, RandomStream)])
        return result

    return forgetful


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
        norms = _norms(leaves)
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


def clipped_gradient(
    loss: Loss,
    params: ParameterNest,
    batch: TensorNest,
    max_norm: TensorLike,
    noise_multiplier: float | Tensor | Variable | None = None,
    generator: tf.random.Generator | None = None,
    batch_size: TensorLike | None = None,
) -> Any:
    """Computes the mean of the examples' clipped gradients, with noise if asked, as in DP-SGD.

    Whatever an example holds, it moves the sum by no more than `max_norm`, to rounding. One whose
    gradient is not finite adds nothing. If `loss` assigns a variable a value that depends on the
    example or its draws, as batch normalization does, the variable keeps its old value. Random
    state advances, and each example has draws of its own.

    Args:
        loss: `loss(params, example)` gives the scalar loss of one example, which has no batch axis.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        batch: A nest of arrays, whose first axes all run over the examples.
        max_norm: A gradient whose norm is larger is scaled down to this norm. Infinity clips
            nothing.
        noise_multiplier: Normal noise of deviation `noise_multiplier * max_norm` is added to the
            sum. By default there is none.
        generator: The `tf.random.Generator` that the noise is drawn from.
        batch_size: What the sum is divided by, by default the number of examples. Under Poisson
            sampling, pass the expected number.

    Returns:
        A nest like `params`.

    Examples:
        >>> w, x = tf.ones([2]), tf.constant([[4.0, 0.0], [0.0, 1.0]])
        >>> tf.func.clipped_gradient(lambda w, x: tf.reduce_sum(w * x), w, x, 2.0).numpy()
        array([1. , 0.5], dtype=float32)
    """
    if isinstance(max_norm, int | float) and not max_norm > 0:
        raise ValueError(f"max_norm must be positive, not {max_norm}")
    if isinstance(noise_multiplier, int | float) and not noise_multiplier >= 0:
        raise ValueError(f"noise_multiplier must not be negative, but is {noise_multiplier}")
    noisy = noise_multiplier is not None and (
        isinstance(noise_multiplier, Tensor | VariableBase) or noise_multiplier > 0
    )
    if noisy and generator is None:
        raise ValueError("noise needs a generator, such as tf.random.Generator.from_seed(0)")
    # As tensors, these are inputs of the program, which new values then do not compile again.
    given_limit = to_tensor(max_norm, hint=tf.float64)
    multiplier, count = (
        None if x is None else to_tensor(x, hint=tf.float64) for x in (noise_multiplier, batch_size)
    )

    def summarize(gradients: TensorNest) -> Any:
        norms, limit = _norms(nest.flatten(gradients)), _checked_limit(given_limit)

        def mean(g: Tensor) -> Tensor:
            total = _clipped_sum(g, norms, limit)
            if noisy:
                assert multiplier is not None and generator is not None
                deviation = tf.math.multiply_no_nan(limit, tf.cast(multiplier, tf.float64))
                noise = generator.normal(tf.shape(total), dtype=g.dtype)
                total += tf.cast(deviation, total.dtype) * tf.cast(noise, total.dtype)
            # A batch that was sampled may be empty.
            divisor = tf.maximum(tf.size(norms), 1) if count is None else count
            return tf.cast(total / tf.cast(divisor, total.dtype), g.dtype)

        return mapped(mean, gradients)

    return _statistic(summarize, _forgetting(grad(loss)), params, batch)
