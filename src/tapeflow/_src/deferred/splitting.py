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
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.graph import Graph, Node, Origin
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import Frozen, constant
from tapeflow._src.util.cache import remember
from tapeflow._src.util.errors import UnimplementedError

_TAIL_LIMIT = 256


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
        head, self.tail = _cut(graph, position, position)
        node, self.head = graph.nodes[position], Executable(head)
        deciding = {node.inputs[i] for i in node.params.pending.static}
        self.static = [i for i, x in enumerate(self.tail.inputs) if x in deciding]
        self.tails: dict[tuple[Frozen, ...], Executable] = {}

    def __call__(self, inputs: Sequence[Tensor | VariableBase]) -> Sequence[Tensor]:
        values = self.head(*inputs)
        key = tuple(Frozen(to_numpy(values[i])) for i in self.static)
        tail = self.tails.get(key) or remember(self.tails, key, self._specialize(key), _TAIL_LIMIT)
        return tail(*values)

    def _specialize(self, key: tuple[Frozen, ...]) -> Executable:
        fixed = dict(zip(self.static, key, strict=True))

        def call(*values: Tensor) -> list[Tensor]:
            inputs = [constant(fixed[i].array) if i in fixed else x for i, x in enumerate(values)]
            return replay(self.tail, inputs)

        return Executable(build(call, self.tail.input_types, self.tail.options))


def _is_eager(node: Node) -> bool:
    pending = pending_of(node)
    return pending.eager if pending else node.primitive is exchange


class _SplitAtCalls:
    """Runs a graph whose first deferred node is eager, as are any that follow it directly."""

    def __init__(self, graph: Graph, position: int) -> None:
        self.nodes = list(itertools.takewhile(_is_eager, graph.nodes[position:]))
        head, tail = _cut(graph, position, position + len(self.nodes))
        self.head, self.tail = Executable(head), Executable(tail)
        self.read = {*tail.inputs, *(x for node in self.nodes for x in node.inputs)}

    def __call__(self, inputs: Sequence[Tensor | VariableBase]) -> Sequence[Tensor]:
        values = dict(zip(self.head.graph.outputs, self.head(*inputs), strict=True))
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


def _exact_type(value: Tensor | VariableBase) -> TensorType:
    """A variable's own type may leave sizes open, which its present value does not."""
    return (
        value._value if isinstance(value, VariableBase) and value._value is not None else value
    ).type


def call_specialized(
    executable: Executable, inputs: Sequence[Tensor | VariableBase]
) -> Sequence[Tensor]:
    """Calls an executable eagerly, on inputs whose types may be more exact than its graph's."""
    types, graph = tuple(map(_exact_type, inputs)), executable.graph
    if types == tuple(graph.input_types):
        return executable(*inputs)
    if (exact := executable.derived.get(types)) is None:
        exact = Executable(build(lambda *values: replay(graph, values), types, graph.options))
        remember(executable.derived, types, exact, _TAIL_LIMIT)
    return exact(*inputs)


def run_dynamic(
    executable: Executable, inputs: Sequence[Tensor | VariableBase], origin: Origin | None
) -> Sequence[Tensor]:
    graph = executable.graph
    if list(map(_exact_type, inputs)) != graph.input_types:
        return call_specialized(executable, inputs)
    if (split := executable.derived.get("split")) is None:
        first = next(i for i, node in enumerate(graph.nodes) if node.dynamic)
        kind = _SplitAtCalls if _is_eager(graph.nodes[first]) else _SplitAtSize
        split = executable.derived["split"] = kind(graph, first)
    return split(inputs)
