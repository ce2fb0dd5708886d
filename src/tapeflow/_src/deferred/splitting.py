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
from tapeflow._src.ir.graph import Graph, Node, Origin, Symbol
from tapeflow._src.ir.interpreter import Values, holds_sizes, replay_node
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.util.errors import UnimplementedError


def _constant_sizes(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that make integers from constants alone. A tail repeats them, to know those too."""
    found: list[Node] = []
    known: set[Symbol] = set()
    for node in nodes:
        is_plain = node.primitive.cacheable and not node.effectful
        if is_plain and known.issuperset(node.inputs) and all(map(holds_sizes, node.outputs)):
            found.append(node)
            known.update(node.outputs)
    return found


def _cut(graph: Graph, start: int, stop: int) -> tuple[Graph, Graph]:
    """The nodes before `start`, and those from `stop` on. The first graph returns what all later
    nodes read of its values."""
    head, between, tail = graph.nodes[:start], graph.nodes[start:stop], graph.nodes[stop:]
    options = dataclasses.replace(graph.options, specialize=False)
    ready = graph.inputs + [x for node in head for x in node.outputs]
    made = [x for node in between for x in node.outputs]
    repeated = _constant_sizes(head)
    own = {x for node in repeated for x in node.outputs}
    given = [x for x in ready + made if x not in own]
    rest, _ = Graph(given, repeated + tail, graph.outputs, options).pruned().without_unused_inputs()
    read = {*rest.inputs, *(x for node in between for x in node.inputs)}
    return Graph(graph.inputs, head, [x for x in ready if x in read], graph.options), rest


def _deciding(node: Node) -> set[Symbol]:
    """The inputs whose values decide a node's shapes."""
    pending = pending_of(node)
    return {node.inputs[i] for i in pending.static} if pending else set()


class _SplitAtSize:
    """Runs a graph whose first deferred node waits for the values of its static inputs."""

    def __init__(self, graph: Graph, position: int) -> None:
        head, tail = _cut(graph, position, position)
        node, self.head, self.tail = graph.nodes[position], Executable(head), Executable(tail)
        deciding = _deciding(node)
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
        first = _call_part(self.head, inputs)
        values = dict(zip(self.head.graph.outputs, first, strict=True))
        for node in self.nodes:
            results = self._run(node, [values[x] for x in node.inputs])
            values.update(zip(node.outputs, results, strict=False))
        return _call_part(self.tail, [values[x] for x in self.tail.graph.inputs])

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


class _SplitAround:
    """Runs a graph of unknown sizes in three parts, of which the second is one node.

    That node needs data to find its sizes. The other parts have templates, and serve all sizes.
    """

    def __init__(self, graph: Graph, position: int) -> None:
        head, tail = _cut(graph, position, position + 1)
        node, self.head, self.tail = graph.nodes[position], Executable(head), Executable(tail)
        inputs, deciding = list(dict.fromkeys(node.inputs)), _deciding(node)
        self.middle = Executable(Graph(inputs, [node], list(node.outputs), tail.options))
        self.static = [i for i, x in enumerate(inputs) if x in deciding]

    def __call__(self, inputs: Sequence[Tensor | VariableBase]) -> Sequence[Tensor]:
        head, middle, tail = self.head, self.middle, self.tail
        values = dict(zip(head.graph.outputs, call_specialized(head, inputs), strict=True))
        results = call_specialized(middle, [values[x] for x in middle.graph.inputs], self.static)
        values.update(zip(middle.graph.outputs, results, strict=True))
        return _call_part(tail, [values[x] for x in tail.graph.inputs])


def _call_part(part: Executable, inputs: Sequence[Tensor | VariableBase]) -> Sequence[Tensor]:
    """One that is dynamic may have to be split again."""
    return part(*inputs) if part.graph.dynamic else call_specialized(part, inputs)


def _first_to_need_data(graph: Graph, types: Sequence[TensorType]) -> int | None:
    """The position of the first node that would still wait if the inputs had these types."""
    with Trace(inherit=False) as trace:
        values: Values = dict(zip(graph.inputs, map(trace.placeholder, types), strict=True))
        for position, node in enumerate(graph.nodes):
            start = len(trace.nodes)
            replay_node(node, values)
            if any(staged.dynamic for staged in trace.nodes[start:]):
                return position
    return None


def _split(
    graph: Graph, types: list[TensorType]
) -> _SplitAtCalls | _SplitAtSize | _SplitAround | None:
    """How to run a dynamic graph. None if it only waits for the types of its inputs."""
    # A callback comes first, so that the part before it can serve many sizes.
    eager = next((i for i, node in enumerate(graph.nodes) if _is_eager(node)), None)
    if eager is not None:
        return _SplitAtCalls(graph, eager)
    if types == graph.input_types:
        return _SplitAtSize(graph, next(i for i, node in enumerate(graph.nodes) if node.dynamic))
    position = _first_to_need_data(graph, types)
    return None if position is None else _SplitAround(graph, position)


def run_dynamic(
    executable: Executable, inputs: Sequence[Tensor | VariableBase], origin: Origin | None
) -> Sequence[Tensor]:
    if "split" not in executable.derived:
        types = [value_of(x).type for x in inputs]
        executable.derived["split"] = _split(executable.graph, types)
    split = executable.derived["split"]
    return split(inputs) if split else call_specialized(executable, inputs)
