"""Statistics of the gradients of single examples.

Each is written the naive way, as one compiled program. It is the compiler's algebra that keeps
the gradients themselves from being stored. In all of them, `loss(params, example)` is the scalar
loss of one slice of `batch`, which is a nest of arrays with one first size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.state.variables import Variable
from tapeflow._src.util import nest
from tapeflow.func.derivatives import grad
from tapeflow.func.mapping import vmap
from tapeflow.func.parameters import arrays_as_tensors, mapped

Loss = Callable[[Any, Any], Tensor]  # From the parameters and one example, which are nests.


def _statistic(
    summarize: Callable[[Any], Any], loss: Loss, params: ParameterNest, batch: TensorNest
) -> Any:
    params, batch = arrays_as_tensors((params, batch))
    return compiled(lambda: summarize(vmap(grad(loss), (None, 0))(params, batch)))


@op("*gradients")
def _norms(gradients: Sequence[Tensor]) -> Tensor:
    squares = [tf.square(tf.abs(g) if g.dtype.is_complex else g) for g in gradients]
    sums = [tf.reduce_sum(s, list(range(1, len(s.dims)))) for s in squares]
    widest = max((s.dtype for s in sums), key=lambda dtype: dtype.size)
    return tf.sqrt(tf.add_n([tf.cast(s, widest) for s in sums]))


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
    return _statistic(lambda gradients: gradients, loss, params, batch)


def per_example_norms(loss: Loss, params: ParameterNest, batch: TensorNest) -> Tensor:
    """Computes the Euclidean norm of each example's gradient, over all the parameters together.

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
    norms: Tensor = _statistic(lambda found: _norms(nest.flatten(found)), loss, params, batch)
    return norms


def per_example_variance(loss: Loss, params: ParameterNest, batch: TensorNest) -> Any:
    """Computes the variance, over the examples, of each element of the gradient.

    This is the mean squared deviation: the divisor is the number of examples, not one less. It is
    the difference of two moments, so it loses accuracy where the mean dwarfs the spread.

    Args:
        loss: `loss(params, example)` gives the scalar loss of one example, which has no batch axis.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        batch: A nest of arrays, whose first axes all run over the examples.

    Returns:
        A nest like `params`.
    """

    def variance(g: Tensor) -> Tensor:
        # The compiler turns each moment into a matrix product, and so never stores `g`. It could
        # not do that for the deviations from the mean.
        return tf.nn.relu(tf.reduce_mean(tf.square(g), 0) - tf.square(tf.reduce_mean(g, 0)))

    return _statistic(lambda gradients: mapped(variance, gradients), loss, params, batch)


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

    Args:
        loss: `loss(params, example)` gives the scalar loss of one example, which has no batch axis.
        params: What to differentiate in: a nest of tensors, arrays and variables, or a module,
            which stands for the list of its trainable variables.
        batch: A nest of arrays, whose first axes all run over the examples.
        max_norm: A gradient whose norm is larger is scaled down to this norm.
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
    limit = to_tensor(max_norm, hint=tf.float64)
    multiplier, count = (
        None if x is None else to_tensor(x, hint=tf.float64) for x in (noise_multiplier, batch_size)
    )

    def summarize(gradients: TensorNest) -> Any:
        norms = _norms(nest.flatten(gradients))
        bound = tf.cast(limit, norms.dtype)
        scales = bound / tf.maximum(norms, bound)

        def mean(g: Tensor) -> Tensor:
            total = tf.tensordot(tf.cast(scales, g.dtype), g, 1)
            if noisy:
                assert multiplier is not None and generator is not None
                deviation = tf.cast(multiplier, g.dtype) * tf.cast(limit, g.dtype)
                total += deviation * generator.normal(tf.shape(total), dtype=g.dtype)
            # A batch that was sampled may be empty.
            divisor = tf.maximum(tf.size(norms), 1) if count is None else count
            return total / tf.cast(divisor, g.dtype)

        return mapped(mean, gradients)

    return _statistic(summarize, loss, params, batch)
