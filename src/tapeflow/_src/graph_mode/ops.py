"""The ops that only a tf.Graph needs: placeholders, dependencies and initialization."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from tapeflow._src._native import current_trace
from tapeflow._src.deferred.pending import DeferredParams, Pending, deferred
from tapeflow._src.dispatch.aliases import DTypeLike, Nest, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.graph_mode.graph import get_default_graph
from tapeflow._src.graph_mode.operation import Fetch, Operation
from tapeflow._src.graph_mode.trace import GraphTrace
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.variables import Variable
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError


def graph_trace() -> GraphTrace | None:
    """The current trace, if ops now go straight into a tf.Graph."""
    trace = current_trace()
    return trace if isinstance(trace, GraphTrace) else None


def placeholder(
    dtype: DTypeLike, shape: ShapeLike | None = None, name: str | None = None
) -> Tensor:
    """Makes a tensor of a `tf.Graph` whose value each run that needs it must feed.

    Args:
        dtype: The dtype that fed values are converted to.
        shape: The shape that they must fit. A size of None allows any size, and a shape of None
            any rank.
        name: The name of the operation.

    Returns:
        A symbolic tensor, to be used as a key of `feed_dict`.

    Raises:
        RuntimeError: Outside a `tf.Graph`.
    """
    trace, spec = current_trace(), TensorSpec(shape, dtype)
    if trace is None or not isinstance(trace.base, GraphTrace):
        raise RuntimeError(
            "placeholder is not compatible with eager execution or tf.function; "
            "use it in a tf.Graph, or call tf.compat.v1.disable_eager_execution()"
        )
    with trace.base.operation(current_prefix() + (name or "Placeholder"), "Placeholder") as made:
        made._attrs.update(dtype=spec.dtype, shape=spec.shape)
        return trace.base.feedable(spec.type)


def placeholder_with_default(
    input: TensorLike, shape: ShapeLike | None, name: str | None = None
) -> Tensor:
    """Makes a placeholder that need not be fed.

    Args:
        input: The value for the runs that do not feed it.
        shape: The shape that `input` and fed values must fit, in which sizes may be None.
        name: The name of the operation.

    Returns:
        A tensor of that shape. Outside a `tf.Graph`, `input` as a tensor.

    Examples:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     rate = tf.compat.v1.placeholder_with_default(0.5, [])
        ...     print(session.run(rate), session.run(rate, {rate: 2.0}))
        0.5 2.0
    """
    default = to_tensor(input)
    spec = TensorSpec(shape, default.dtype)
    if not spec.is_compatible_with(default):
        raise ShapeError(f"the default, of shape {default.shape}, does not fit shape {spec.shape}")
    if graph_trace() is None:
        return default
    # Deferred, so that nothing relies on the default's shape or value while the graph is built.
    pending = Pending(lambda x: [x], [spec.type], [frozenset({0})])
    return deferred.bind(default, params=DeferredParams(pending))


def control_dependencies(
    control_inputs: Iterable[Fetch] | None,
) -> contextlib.AbstractContextManager[None]:
    """In a `tf.Graph`, makes the operations of a `with` block run `control_inputs` first.

    Eagerly and in `tf.function` it does nothing, since every effect happens there, in order.
    Inside a loop, a branch or a function of a graph, the graph's own operations among
    `control_inputs` run once, before that whole loop, branch or call.

    Args:
        control_inputs: Operations, or tensors that stand for theirs. They add to those of
            enclosing blocks. None drops those instead.

    Returns:
        A context manager.

    Examples:
        >>> with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ...     steps = tf.Variable(0)
        ...     with tf.control_dependencies([steps.assign_add(1)]):
        ...         step = tf.no_op()
        ...     session.run(tf.compat.v1.global_variables_initializer())
        ...     session.run(step)
        ...     print(session.run(steps))
        1
    """
    trace = current_trace()
    if trace is None or trace.base is None:
        return contextlib.nullcontext()
    return get_default_graph().control_dependencies(control_inputs)


def group(*inputs: Nest[Fetch | None], name: str | None = None) -> Operation | None:
    """Makes one operation that runs several.

    Args:
        *inputs: Operations and tensors, in any nests. None is skipped.
        name: The name of the operation.

    Returns:
        An operation with no outputs. Outside a `tf.Graph` None, since the inputs run anyway.
    """
    trace = graph_trace()
    if trace is None:
        return None
    with (
        control_dependencies([x for x in nest.flatten(inputs) if x is not None]),
        trace.operation(current_prefix() + (name or "group_deps"), "NoOp") as operation,
    ):
        return operation


def no_op(name: str | None = None) -> Operation | None:
    """Makes an operation that does nothing but run its control dependencies.

    Args:
        name: The name of the operation.

    Returns:
        The operation, or None outside a `tf.Graph`.
    """
    return group(name=name or "NoOp")


def global_variables(scope: str | None = None) -> list[Variable]:
    """Lists the default graph's variables.

    Args:
        scope: A regular expression. If given, only variables whose name starts with a match.

    Returns:
        A new list, oldest first.
    """
    return get_default_graph().get_collection("variables", scope)


def trainable_variables(scope: str | None = None) -> list[Variable]:
    """Lists the default graph's trainable variables.

    Args:
        scope: A regular expression. If given, only variables whose name starts with a match.

    Returns:
        A new list, oldest first.
    """
    return get_default_graph().get_collection("trainable_variables", scope)


def global_variables_initializer() -> Operation | None:
    """Makes an operation that gives the default graph's variables their initial values.

    It covers the variables that exist now. Each session has to run it for itself.

    Returns:
        The operation, or None outside a `tf.Graph`.
    """
    return group([variable.initializer for variable in global_variables()], name="init")
