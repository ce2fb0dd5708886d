"""The functions of tf.parallel_for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.batching.vectorize import Fallback
from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, Nest, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.sizes import to_shape
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.branches import as_block
from tapeflow._src.ops.control_flow.scans import conformed
from tapeflow._src.primitives.constants import iota
from tapeflow._src.transforms import jacobians
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.gradients import gradients
from tapeflow._src.transforms.vectorized import Plan, map_at_once, map_in_turn
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError


@op()
def _indices(iters: IntLike | Tensor) -> Tensor:
    """`iters` is static, so it arrives as the Python value of whatever the user gave."""
    if isinstance(iters, float | list) or (isinstance(iters, int) and iters < 0):
        raise ShapeError(f"iters must be an integer that is not negative, not {iters}")
    return iota(*to_shape([iters]))


def pfor(
    loop_fn: Callable[[Tensor], Nest[TensorLike | None]],
    iters: IntLike | Tensor,
    fallback_to_while_loop: bool = True,
    parallel_iterations: int | None = None,
    warn: bool = False,
) -> Any:
    """Stacks `loop_fn(i)` for each `i` below `iters`, computing all iterations at once.

    The function is traced once and vectorized, so no iteration may depend on another.

    Args:
        loop_fn: A function from an int32 scalar to a tensor or a nest of them.
        iters: The number of iterations.
        fallback_to_while_loop: Whether an op that cannot be vectorized runs in a loop. If false,
            it raises an error.
        parallel_iterations: The most iterations to compute at once. By default, all.
        warn: Whether to warn when an op falls back to a loop.

    Returns:
        A nest like the result of `loop_fn`, whose tensors have a new first axis of size `iters`.

    Examples:
        >>> tf.parallel_for.pfor(lambda i: i * i, 4).numpy().tolist()
        [0, 1, 4, 9]
    """
    plan = Plan(parallel_iterations, fallback=Fallback(fallback_to_while_loop, warn))
    return compiled(lambda: map_at_once(with_autograph(loop_fn), [_indices(iters)], plan))


def for_loop(
    loop_fn: Callable[[Tensor], Nest[TensorLike | None]],
    loop_fn_dtypes: Nest[DTypeLike],
    iters: IntLike | Tensor,
    parallel_iterations: int | None = None,
) -> Any:
    """Stacks `loop_fn(i)` for each `i` below `iters`, one iteration after another.

    Args:
        loop_fn: A function from an int32 scalar to a tensor or a nest of them.
        loop_fn_dtypes: The dtype of each result.
        iters: The number of iterations.
        parallel_iterations: Has no effect.

    Returns:
        A nest like `loop_fn_dtypes`, whose tensors have a new first axis of size `iters`.

    Examples:
        >>> tf.parallel_for.for_loop(lambda i: i + 1, tf.int32, 3).numpy().tolist()
        [1, 2, 3]
    """

    def step(i: Tensor) -> Any:
        return conformed(nest.flatten(as_block(loop_fn)(i)), nest.flatten(loop_fn_dtypes))

    return nest.pack_sequence_as(loop_fn_dtypes, map_in_turn(step, [_indices(iters)]))


def _backward(output: Tensor, inputs: Nest[Source]) -> jacobians.Backward:
    if current_trace() is None:
        raise RuntimeError(
            "the Jacobians of tf.parallel_for need a tf.function or a tf.Graph; "
            "in eager code, use those of tf.GradientTape"
        )
    sources, structure = nest.split(inputs)
    return lambda seed: structure.unflatten(gradients(output, sources, seed))


def jacobian(
    output: TensorLike,
    inputs: Nest[Source],
    use_pfor: bool = True,
    parallel_iterations: int | None = None,
) -> Any:
    """Computes Jacobians inside a `tf.function` or a `tf.Graph`, with no tape.

    Args:
        output: The tensor to differentiate.
        inputs: A tensor or variable, or a nest of them.
        use_pfor: Whether to vectorize the rows. If false, they run in a loop.
        parallel_iterations: The most rows to compute at once. By default, as many as fit in about
            1 GiB of intermediate values.

    Returns:
        A nest like `inputs`, with a Jacobian of shape `output.shape + x.shape` for each `x`, or
        None where the output does not depend on it.

    Raises:
        RuntimeError: In eager code, where `tf.GradientTape.jacobian` serves instead.

    Examples:
        >>> slopes = tf.function(lambda x: tf.parallel_for.jacobian(x * x, x))
        >>> slopes(tf.constant([1.0, 2.0])).numpy().tolist()
        [[2.0, 0.0], [0.0, 4.0]]
    """
    y = to_tensor(output)
    return jacobians.jacobian(_backward(y, inputs), y, use_pfor, parallel_iterations)


def batch_jacobian(
    output: TensorLike, inp: Source, use_pfor: bool = True, parallel_iterations: int | None = None
) -> Tensor | None:
    """Computes the Jacobian of each `output[i]` in `inp[i]`, inside a `tf.function` or `tf.Graph`.

    No example of the output may depend on another example of the input. That is not checked.

    Args:
        output: A tensor of shape `[batch, ...]`.
        inp: A tensor or variable with the same first size.
        use_pfor: Whether to vectorize the rows. If false, they run in a loop.
        parallel_iterations: The most rows to compute at once. By default, as many as fit in about
            1 GiB of intermediate values.

    Returns:
        A tensor of shape `output.shape + inp.shape[1:]`, or None if the two are not connected.
    """
    y = to_tensor(output)
    backward = _backward(y, inp)
    return jacobians.batch_jacobian(backward, y, to_tensor(inp), use_pfor, parallel_iterations)
