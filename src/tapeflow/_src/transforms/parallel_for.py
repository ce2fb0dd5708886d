"""The functions of tf.parallel_for."""

from collections.abc import Callable
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.batching.vectorize import Fallback
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.scans import conformed
from tapeflow._src.primitives.constants import iota
from tapeflow._src.transforms import jacobians
from tapeflow._src.transforms.gradients import gradients
from tapeflow._src.transforms.vectorized import Plan, map_at_once, map_in_turn
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError


@op()
def _indices(iters: Any) -> Tensor:
    if isinstance(iters, float | list) or (isinstance(iters, int) and iters < 0):
        raise ShapeError(f"iters must be an integer that is not negative, not {iters}")
    return iota(iters)


def pfor(
    loop_fn: Callable[[Tensor], Any],
    iters: Any,
    fallback_to_while_loop: bool = True,
    parallel_iterations: int | None = None,
    warn: bool = False,
) -> Any:
    """Stacks `loop_fn(i)` for the int32 scalars `i` below `iters`, all computed at once.

    With `parallel_iterations`, only that many are. See `tf.vectorized_map` for the fallback.
    """
    plan = Plan(parallel_iterations, fallback=Fallback(fallback_to_while_loop, warn))
    return compiled(lambda: map_at_once(with_autograph(loop_fn), [_indices(iters)], plan))


def for_loop(
    loop_fn: Callable[[Tensor], Any],
    loop_fn_dtypes: Any,
    iters: Any,
    parallel_iterations: int | None = None,
) -> Any:
    """Stacks `loop_fn(i)` for one `i` after another, in the structure of `loop_fn_dtypes`.

    `parallel_iterations` is a hint that changes nothing.
    """

    def step(i: Tensor) -> Any:
        return conformed(nest.flatten(with_autograph(loop_fn)(i)), nest.flatten(loop_fn_dtypes))

    return nest.pack_sequence_as(loop_fn_dtypes, map_in_turn(step, [_indices(iters)]))


def _backward(output: Tensor, inputs: Any) -> jacobians.Backward:
    if current_trace() is None:
        raise RuntimeError(
            "the Jacobians of tf.parallel_for need a tf.function or a tf.Graph; "
            "in eager code, use those of tf.GradientTape"
        )
    sources, structure = nest.split(inputs)
    return lambda seed: structure.unflatten(gradients(output, sources, seed))


def jacobian(
    output: Any, inputs: Any, use_pfor: bool = True, parallel_iterations: int | None = None
) -> Any:
    """Returns a Jacobian of shape `output.shape + x.shape` for each `x` in the nest `inputs`.

    It is None for an input that the output does not depend on.
    """
    y = to_tensor(output)
    return jacobians.jacobian(_backward(y, inputs), y, use_pfor, parallel_iterations)


def batch_jacobian(
    output: Any, inp: Any, use_pfor: bool = True, parallel_iterations: int | None = None
) -> Any:
    """Returns the Jacobian of each `output[i]` in `inp[i]`, or None if they are not connected.

    No example of the output may depend on another example of the input.
    """
    y = to_tensor(output)
    backward = _backward(y, inp)
    return jacobians.batch_jacobian(backward, y, to_tensor(inp), use_pfor, parallel_iterations)
