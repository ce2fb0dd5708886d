"""Running a graph in which a size depends on data.

The graph is split before its first deferred node. The head runs, and the tail is then specialized
for the sizes that it gave. Recorders see the pieces as ordinary calls.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tapeflow._native as _native
from tapeflow._native import Routine
from tapeflow.core.arrays import to_numpy
from tapeflow.core.cache import remember
from tapeflow.core.graph import Graph
from tapeflow.core.replay import build, replay
from tapeflow.core.tensor import Tensor
from tapeflow.primitives.constants import Frozen, constant

_TAIL_LIMIT = 256


class _Split:
    def __init__(self, graph: Graph) -> None:
        first = next(i for i, node in enumerate(graph.nodes) if node.dynamic)
        head, tail = graph.nodes[:first], graph.nodes[first:]
        ready = graph.inputs + [x for node in head for x in node.outputs]
        options = dataclasses.replace(graph.options, specialize=False)
        self.tail, _ = Graph(ready, tail, graph.outputs, options).without_unused_inputs()
        self.head = Routine(Graph(graph.inputs, head, self.tail.inputs, graph.options))
        deciding = {tail[0].inputs[i] for i in tail[0].params["pending"].static}
        self.static = [i for i, x in enumerate(self.tail.inputs) if x in deciding]
        self.tails: dict[Any, Routine] = {}

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        values = self.head(*inputs)
        key = tuple(Frozen(to_numpy(values[i])) for i in self.static)
        tail = self.tails.get(key) or remember(self.tails, key, self._specialize(key), _TAIL_LIMIT)
        return tail(*values)

    def _specialize(self, key: tuple[Frozen, ...]) -> Routine:
        fixed = dict(zip(self.static, key, strict=True))

        def call(*values: Tensor) -> list[Tensor]:
            inputs = [constant(fixed[i].array) if i in fixed else x for i, x in enumerate(values)]
            return replay(self.tail, inputs)

        return Routine(build(call, self.tail.input_types, self.tail.options))


def _run_dynamic(routine: Routine, inputs: Sequence[Any], origin: Any) -> Sequence[Tensor]:
    types = tuple(x.type for x in inputs)
    if types != tuple(routine.graph.input_types):
        graph = routine.graph
        exact = routine.derived.get(types) or Routine(build(lambda *xs: replay(graph, xs), types))
        return remember(routine.derived, types, exact, _TAIL_LIMIT)(*inputs)
    if "split" not in routine.derived:
        routine.derived["split"] = _Split(routine.graph)
    return routine.derived["split"](inputs)  # type: ignore[no-any-return]


_native.hooks["run_dynamic"] = _run_dynamic
