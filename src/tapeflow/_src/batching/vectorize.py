"""Vectorization: running a graph on a whole batch at once."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence

import tapeflow._src._native as _native
from tapeflow._src.ir.graph import Call, Graph, Node, Symbol
from tapeflow._src.ir.interpreter import Values, attributed_to, replay, replay_node
from tapeflow._src.ir.primitive import Invariant, as_list
from tapeflow._src.ir.trace import user_line
from tapeflow._src.ir.types import Contents, Tensor, holds
from tapeflow._src.primitives.ties import tie
from tapeflow._src.util.errors import UnimplementedError


class VectorizationError(UnimplementedError, ValueError):
    """Something cannot be vectorized, and falling back to a loop was ruled out."""


@dataclasses.dataclass(eq=False, repr=False)
class Fallback:
    """What one map does about things that it cannot vectorize."""

    allowed: bool = True
    warns: bool = True
    reported: set[str] = dataclasses.field(default_factory=set)

    def announce(self, what: str) -> None:
        if not self.allowed:
            raise VectorizationError(
                f"cannot vectorize {what}; pass fallback_to_while_loop=True to run it in a loop"
            )
        if self.warns and what not in self.reported:
            self.reported.add(what)
            message = f"cannot vectorize {what}, so it runs in a loop over the examples"
            warnings.warn_explicit(message, RuntimeWarning, *user_line())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _fallback.set(self)
        try:
            yield
        finally:
            _fallback.reset(token)


_fallback: contextvars.ContextVar[Fallback] = contextvars.ContextVar("fallback")


def current_fallback() -> Fallback:
    return _fallback.get(None) or Fallback()


def dependents(graph: Graph, sources: Iterable[Symbol]) -> set[Symbol]:
    """The values that differ by example, if the sources do."""
    found = set(sources)
    for node in graph.nodes:
        read = node.inputs[:1] if node.primitive is tie else node.inputs
        if not found.isdisjoint(read) or node.primitive.runs_per_example(node.params):
            found.update(node.outputs)
    return found


def vectorize(
    graph: Graph, inputs: Sequence[Tensor], batched: Sequence[bool], size: int
) -> tuple[list[Tensor], list[bool]]:
    """Calls `graph` on inputs that have a leading axis of `size` where `batched` says so.

    Returns the outputs and which of them have that axis. What does not depend on a batched input
    is computed once.
    """
    values = dict(zip(graph.inputs, inputs, strict=True))
    mapped = {x for x, has_axis in zip(graph.inputs, batched, strict=True) if has_axis}
    for position, node in enumerate(graph.nodes):
        same_inputs = mapped.isdisjoint(node.inputs)
        if same_inputs and not node.primitive.runs_per_example(node.params):
            replay_node(node, values)
        elif not _batch_node(node, values, mapped, size):
            what = node.origin or node.primitive.describe(node.params)
            if not same_inputs:  # Otherwise it is the user's program that asks for a loop.
                current_fallback().announce(str(what))
            # Where shapes differ by example, they only have to agree again at the end.
            if all(x.type.concrete and not holds(x.type, Contents.MIXED) for x in node.outputs):
                _in_turn([node], node.outputs, values, mapped, size)
                continue
            rest = [x for x in dict.fromkeys(graph.outputs) if x not in values]
            _in_turn(graph.nodes[position:], rest, values, mapped, size)
            break
    return [values[x] for x in graph.outputs], [x in mapped for x in graph.outputs]


def _batch_node(node: Node, values: Values, mapped: set[Symbol], size: int) -> bool:
    call = Call([values[x] for x in node.inputs], node.outputs, node.params)
    with attributed_to(node, pure=not node.effectful):
        results = node.primitive.batch(call, [x in mapped for x in node.inputs], size)
    if results is NotImplemented:
        return False
    for x, result in zip(node.outputs, as_list(results), strict=False):
        if isinstance(result, Invariant):
            values[x] = result.value
        else:
            values[x] = result
            mapped.add(x)
    return True


def _in_turn(
    nodes: list[Node], outputs: Sequence[Symbol], values: Values, mapped: set[Symbol], size: int
) -> None:
    inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x in values))
    sliced = [x for x in inputs if x in mapped]

    def one_example(*items: Tensor) -> list[Tensor]:
        own = {x: values[x] for x in inputs} | dict(zip(sliced, items, strict=True))
        return replay(Graph(inputs, nodes, list(outputs)), list(own.values()))

    results = _native.current_hooks().map_examples(one_example, [values[x] for x in sliced], size)
    values.update(zip(outputs, results, strict=True))
    mapped.update(outputs)
