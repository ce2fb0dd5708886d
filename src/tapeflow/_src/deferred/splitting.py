"""Running a graph in which a size depends on data.

The graph is split before its first deferred node. The head runs, and the tail is then specialized
for the sizes that it gave, or for those that an eager node between them gave. Recorders see the
pieces as ordinary calls.
"""

import dataclasses
from collections.abc import Sequence

from tapeflow._src._native import Executable, VariableBase
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.graph import Graph, Node, Origin, Symbol
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import Frozen, constant
from tapeflow._src.util.cache import remember

_TAIL_LIMIT = 256


def _cut(graph: Graph, start: int, stop: int, also: Sequence[Symbol] = ()) -> tuple[Graph, Graph]:
    """The nodes before `start` and those from `stop` on. The first graph returns what the second
    takes, and then `also`. The second takes the outputs of the nodes in between last."""
    head, tail = graph.nodes[:start], graph.nodes[stop:]
    options = dataclasses.replace(graph.options, specialize=False)
    ready = graph.inputs + [x for node in head for x in node.outputs]
    rest, _ = Graph(ready, tail, graph.outputs, options).without_unused_inputs()
    between = [x for node in graph.nodes[start:stop] for x in node.outputs]
    first = Graph(graph.inputs, head, [*rest.inputs, *also], graph.options)
    return first, dataclasses.replace(rest, inputs=rest.inputs + between)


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


class _SplitAtCall:
    """Runs a graph whose first deferred node is eager."""

    def __init__(self, graph: Graph, position: int) -> None:
        node: Node = graph.nodes[position]
        head, tail = _cut(graph, position, position + 1, node.inputs)
        pending = node.params.pending
        self.function = pending.function if node.effectful else pending.quiet or pending.function
        self.head, self.tail = Executable(head), Executable(tail)
        self.passed = len(head.outputs) - len(node.inputs)

    def __call__(self, inputs: Sequence[Tensor | VariableBase]) -> Sequence[Tensor]:
        values = self.head(*inputs)
        results = self.function(*values[self.passed :])
        return call_specialized(self.tail, [*values[: self.passed], *results])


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
        kind = _SplitAtCall if graph.nodes[first].params.pending.eager else _SplitAtSize
        split = executable.derived["split"] = kind(graph, first)
    return split(inputs)
