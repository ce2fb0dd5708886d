"""Running a graph in which a size depends on data.

The graph is split before its first deferred node. The head runs, and the tail is then specialized
for the sizes that it gave, or for those that an eager node between them gave. Recorders see the
pieces as ordinary calls.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from tapeflow._src._native import Executable, VariableBase
from tapeflow._src.deferred.barriers import exchange
from tapeflow._src.deferred.pending import pending_of
from tapeflow._src.deferred.specializing import call_specialized, value_of
from tapeflow._src.ir.graph import Graph, Node, Origin
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util.errors import UnimplementedError


def _cut(graph: Graph, start: int, stop: int) -> tuple[Graph, Graph]:
    """The nodes before `start`, and those from `stop` on. The first graph returns what all later
    nodes read of its values."""
    head, between, tail = graph.nodes[:start], graph.nodes[start:stop], graph.nodes[stop:]
    options = dataclasses.replace(graph.options, specialize=False)
    ready = graph.inputs + [x for node in head for x in node.outputs]
    made = [x for node in between for x in node.outputs]
    rest, _ = Graph(ready + made, tail, graph.outputs, options).without_unused_inputs()
    read = {*rest.inputs, *(x for node in between for x in node.inputs)}
    return Graph(graph.inputs, head, [x for x in ready if x in read], graph.options), rest


class _SplitAtSize:
    """Runs a graph whose first deferred node waits for the values of its static inputs."""

    def __init__(self, graph: Graph, position: int) -> None:
        head, tail = _cut(graph, position, position)
        node, self.head, self.tail = graph.nodes[position], Executable(head), Executable(tail)
        deciding = {node.inputs[i] for i in node.params.pending.static}
        self.static = [i for i, x in enumerate(tail.inputs) if x in deciding]

    def __call__(self, inputs: Sequence[Tensor | VariableBase]) -> Sequence[Tensor]:
        return call_specialized(self.tail, self.head(*inputs), self.static)


def _is_eager(node: Node) -> bool:
    pending = pending_of(node)
    return pending.eager if pending else node.primitive is exchange


class _SplitAtCalls:
    """Runs a graph around its first eager node, and any others that follow that directly."""

    def __init__(self, graph: Graph, position: int) -> None:
        self.nodes = list(itertools.takewhile(_is_eager, graph.nodes[position:]))
        head, tail = _cut(graph, position, position + len(self.nodes))
        self.head, self.tail = Executable(head), Executable(tail)
        self.read = {*tail.inputs, *(x for node in self.nodes for x in node.inputs)}

    def __call__(self, inputs: Sequence[Tensor | VariableBase]) -> Sequence[Tensor]:
        first = call_specialized(self.head, inputs)
        values = dict(zip(self.head.graph.outputs, first, strict=True))
        for node in self.nodes:
            results = self._run(node, [values[x] for x in node.inputs])
            values.update(zip(node.outputs, results, strict=False))
        return call_specialized(self.tail, [values[x] for x in self.tail.graph.inputs])

    def _run(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if node.primitive.is_barrier(node.params) and not node.effectful:
            what = node.primitive.describe(node.params)
            raise UnimplementedError(
                f"this derivative would call back into Python again, for {what}"
            )
        if (pending := pending_of(node)) is None:
            return exchange.run(inputs, node.params)
        saves = pending.has_history and node.outputs[-1] in self.read
        return pending.run(inputs, node.effectful, saves)


def _split(graph: Graph) -> _SplitAtCalls | _SplitAtSize:
    """Splitting at a callback comes first, so that the part before it can serve many sizes."""
    eager = next((i for i, node in enumerate(graph.nodes) if _is_eager(node)), None)
    if eager is not None:
        return _SplitAtCalls(graph, eager)
    return _SplitAtSize(graph, next(i for i, node in enumerate(graph.nodes) if node.dynamic))


def run_dynamic(
    executable: Executable, inputs: Sequence[Tensor | VariableBase], origin: Origin | None
) -> Sequence[Tensor]:
    graph = executable.graph
    if (split := executable.derived.get("split")) is None:
        exact = [value_of(x).type for x in inputs] == graph.input_types
        if not exact and not any(map(_is_eager, graph.nodes)):
            return call_specialized(executable, inputs)
        split = executable.derived["split"] = _split(graph)
    return split(inputs)
