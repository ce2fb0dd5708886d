"""Statistics of the gradients of single examples.

Each is written the naive way, as one compiled program. It is the compiler's algebra that keeps
the gradients themselves from being stored. In all of them, `loss(params, example)` is the scalar
loss of one slice of `batch`, which is a nest of arrays with one first size.
"""

from collections.abc import Callable
from typing import Any

import tapeflow as tf
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest
from tapeflow.func.derivatives import grad
from tapeflow.func.mapping import vmap
from tapeflow.func.parameters import arrays_as_tensors, mapped

Loss = Callable[[Any, Any], Any]


def _statistic(summarize: Callable[[Any], Any], loss: Loss, params: Any, batch: Any) -> Any:
    params, batch = arrays_as_tensors((params, batch))
    return compiled(lambda: summarize(vmap(grad(loss), (None, 0))(params, batch)))


@op("*gradients")
def _norms(gradients: Any) -> Tensor:
    squares = [tf.square(tf.abs(g) if g.dtype.is_complex else g) for g in gradients]
    sums = [tf.reduce_sum(s, list(range(1, len(s.dims)))) for s in squares]
    widest = max((s.dtype for s in sums), key=lambda dtype: dtype.size)
    return tf.sqrt(tf.add_n([tf.cast(s, widest) for s in sums]))


def per_example_gradients(loss: Loss, params: Any, batch: Any) -> Any:
    """Returns the gradient of `loss(params, example)` for each example, along a first axis."""
    return _statistic(lambda gradients: gradients, loss, params, batch)


def per_example_norms(loss: Loss, params: Any, batch: Any) -> Tensor:
    """Returns a vector with the Euclidean norm of each example's whole gradient."""
    return _statistic(lambda found: _norms(nest.flatten(found)), loss, params, batch)  # type: ignore[no-any-return]


def per_example_variance(loss: Loss, params: Any, batch: Any) -> Any:
    """Returns the variance over the examples of each element of the gradient, divided by N.

    It is the difference of two moments, so it loses accuracy where the mean dwarfs the spread.
    """

    def variance(g: Tensor) -> Tensor:
        # The two moments each reduce to a product, which the deviations from the mean do not.
        return tf.nn.relu(tf.reduce_mean(tf.square(g), 0) - tf.square(tf.reduce_mean(g, 0)))  # type: ignore[no-any-return]

    return _statistic(lambda gradients: mapped(variance, gradients), loss, params, batch)


def clipped_gradient(
    loss: Loss,
    params: Any,
    batch: Any,
    max_norm: Any,
    noise_multiplier: Any = None,
    generator: Any = None,
    batch_size: Any = None,
) -> Any:
    """Returns the mean of the examples' gradients, each scaled down to a norm of `max_norm`.

    With `noise_multiplier`, normal noise of deviation `noise_multiplier * max_norm` is drawn from
    the `tf.random.Generator` and added to the sum. The sum is divided by `batch_size`, which is by
    default the number of examples; under Poisson sampling, pass the expected number.
    """
    if isinstance(max_norm, int | float) and not max_norm > 0:
        raise ValueError(f"max_norm must be positive, not {max_norm}")
    if isinstance(noise_multiplier, int | float) and not noise_multiplier >= 0:
        raise ValueError(f"noise_multiplier must not be negative, but is {noise_multiplier}")
    noisy = noise_multiplier is not None and (
        tf.is_tensor(noise_multiplier) or noise_multiplier > 0
    )
    if noisy and generator is None:
        raise ValueError("noise needs a generator, such as tf.random.Generator.from_seed(0)")
    # As tensors, these are inputs of the program, which new values then do not compile again.
    limit, multiplier, count = (
        x if x is None else to_tensor(x, hint=tf.float64)
        for x in (max_norm, noise_multiplier, batch_size)
    )

    def summarize(gradients: Any) -> Any:
        norms = _norms(nest.flatten(gradients))
        bound = tf.cast(limit, norms.dtype)
        scales = bound / tf.maximum(norms, bound)

        def mean(g: Tensor) -> Tensor:
            total = tf.tensordot(tf.cast(scales, g.dtype), g, 1)
            if noisy:
                deviation = tf.cast(multiplier, g.dtype) * tf.cast(limit, g.dtype)
                total += deviation * generator.normal(tf.shape(total), dtype=g.dtype)
            # A batch that was sampled may be empty.
            divisor = tf.maximum(tf.size(norms), 1) if count is None else count
            return total / tf.cast(divisor, g.dtype)

        return mapped(mean, gradients)

    return _statistic(summarize, loss, params, batch)
