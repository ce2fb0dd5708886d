"""The ops that only a graph needs: placeholders, dependencies and initialization."""

import contextlib
from collections.abc import Iterable
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.deferred.pending import DeferredParams, Pending, deferred
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.graph_mode.graph import get_default_graph
from tapeflow._src.graph_mode.operation import Operation
from tapeflow._src.graph_mode.trace import GraphTrace
from tapeflow._src.ir.names import current_prefix
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest
from tapeflow._src.util.errors import ShapeError


def graph_trace() -> GraphTrace | None:
    """The current trace, if ops now go straight into a graph."""
    trace = current_trace()
    return trace if isinstance(trace, GraphTrace) else None


def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """Returns a tensor whose value each run must feed. Any size, or the shape, may be None."""
    trace, spec = current_trace(), TensorSpec(shape, dtype)
    if trace is None or trace.base is None:
        raise RuntimeError(
            "placeholder is not compatible with eager execution or tf.function; "
            "use it in a tf.Graph, or call tf.compat.v1.disable_eager_execution()"
        )
    with trace.base.operation(current_prefix() + (name or "Placeholder"), "Placeholder") as made:
        made._attrs.update(dtype=spec.dtype, shape=spec.shape)
        return trace.base.feedable(spec.type)  # type: ignore[no-any-return]


def placeholder_with_default(input: Any, shape: Any, name: str | None = None) -> Tensor:
    """Returns a tensor of the partly known `shape` that is `input` unless a run feeds it."""
    default = to_tensor(input)
    spec = TensorSpec(shape, default.dtype)
    if not spec.is_compatible_with(default):
        raise ShapeError(f"the default, of shape {default.shape}, does not fit shape {spec.shape}")
    if graph_trace() is None:
        return default
    # Deferred, so that nothing relies on the default's shape or value while the graph is built.
    pending = Pending(lambda x: [x], [spec.type], [frozenset({0})])
    return deferred.bind(default, params=DeferredParams(pending))


def control_dependencies(control_inputs: Iterable[Any] | None) -> Any:
    """In a graph, makes the operations of a `with` block run `control_inputs` first.

    Eagerly and in `tf.function` it does nothing, since every effect happens there, in order.
    """
    trace = graph_trace()
    if trace is None:
        return contextlib.nullcontext()
    return trace.owner.control_dependencies(control_inputs)


def group(*inputs: Any, name: str | None = None) -> Operation | None:
    """In a graph, returns an operation that runs all of `inputs`. Elsewhere returns None."""
    trace = graph_trace()
    if trace is None:
        return None
    with (
        control_dependencies([x for x in nest.flatten(inputs) if x is not None]),
        trace.operation(current_prefix() + (name or "group_deps"), "NoOp") as operation,
    ):
        return operation


def no_op(name: str | None = None) -> Operation | None:
    """In a graph, returns an operation that does nothing. Elsewhere returns None."""
    return group(name=name or "NoOp")


def global_variables(scope: str | None = None) -> list[Any]:
    """Returns the default graph's variables, or those whose name matches `scope`."""
    return get_default_graph().get_collection("variables", scope)


def trainable_variables(scope: str | None = None) -> list[Any]:
    """Returns the default graph's trainable variables, or those whose name matches `scope`."""
    return get_default_graph().get_collection("trainable_variables", scope)


def global_variables_initializer() -> Operation | None:
    """Returns an operation that gives each variable of the default graph its initial value."""
    return group([variable.initializer for variable in global_variables()], name="init")
