"""What loops and branches share: tracing the graphs that they hold, and fixed points over them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tapeflow._src._native import current_trace
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.batching.vectorize import Fallback, VectorizationError
from tapeflow._src.ir.graph import Call, Graph, Node, Params
from tapeflow._src.ir.interpreter import build, recompute, replay
from tapeflow._src.ir.primitive import Batched, Primitive, Tangents
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Contents, Tensor, TensorType, holds
from tapeflow._src.primitives.effects import check

Result = TypeVar("Result")
Item = TypeVar("Item")


@dataclasses.dataclass
class Closure:
    """A graph whose last inputs stand for `captures`, which are tensors from outside."""

    graph: Graph
    captures: list[Tensor]

    @classmethod
    def of(
        cls, function: Callable[..., Sequence[Tensor]], types: Sequence[TensorType] = ()
    ) -> "Closure":
        """Traces a function that uses no variable. Only what it needs is captured."""
        outer, count = current_trace(), len(types)
        with Trace() as trace:
            trace.pure = bool(outer and outer.pure)
            graph = trace.graph(function(*map(trace.placeholder, types)))
            outside = {
                symbol: value
                for value, symbol in trace.captures.values()
                if isinstance(value, Tensor)
            }
        used = graph.used()
        kept = [x for x in graph.inputs[count:] if x in used]
        graph = dataclasses.replace(graph, inputs=graph.inputs[:count] + kept)
        return cls(graph, [outside[x] for x in kept])

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return replay(self.graph, [*arguments, *self.captures])


def without_effects(graph: Graph) -> Graph:
    def quiet(*inputs: Tensor) -> list[Tensor]:
        return list(map(recompute(graph, inputs, None).__getitem__, graph.outputs))

    return build(quiet, graph.input_types, graph.options) if graph.effectful else graph


class Control(Primitive[Params]):
    """A primitive that has graphs among its parameters. All their shapes are known."""

    cacheable, adds_in_place = False, True

    def has_effects(self, params: Params) -> bool:
        return any(graph.effectful for graph in self.graphs(params))

    def bind_all(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        if (trace := current_trace()) and trace.pure:
            params = self.with_graphs(params, list(map(without_effects, self.graphs(params))))
        return super().bind_all(inputs, params)


def batch_as_whole(call: Call[Params], rule: Callable[[], Batched]) -> Batched:
    """The result of a batching rule, or NotImplemented where a mixed list keeps it from working.

    If part of a body ran in a loop over the examples, their lists might not fit together again.
    """
    if not any(holds(y.type, Contents.MIXED) for y in call.outputs):
        return rule()
    try:
        with Fallback(allowed=False).applied():
            return rule()
    except VectorizationError:
        return NotImplemented


def pull_back_onto(
    graph: Graph,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    cotangents: Tangents,
    wanted: Sequence[bool],
    totals: Tangents,
) -> Tangents:
    """Like `pull_back`, with each input's sum starting from its total rather than from zero."""
    whole = dataclasses.replace(graph, outputs=graph.inputs + graph.outputs)
    return pull_back(whole, inputs, [*inputs, *outputs], [*totals, *cotangents], wanted)


def can_be_masked(graph: Graph) -> bool:
    """Whether a graph can run for a whole batch when only some examples are to run it.

    Running it twice on the same values must have the effects of running it once, and the lists
    that it gives must have items of the same shapes either way.
    """
    if any(holds(y.type, Contents.MIXED) for y in graph.outputs):
        return False

    def repeatable(node: Node) -> bool:
        if isinstance(node.primitive, Control):
            return all(map(can_be_masked, node.graphs))
        return node.primitive is check

    return all(repeatable(node) for node in graph.nodes if node.effectful)


class _Unsettled(Exception):
    """An attempt assumed too little."""


def propagate_until_stable(attempt: Callable[[], Result]) -> Result:
    """Repeats `attempt` until nothing that it `require`s is new."""
    while True:
        with contextlib.suppress(_Unsettled):
            return attempt()


def require(assumed: set[int], found: Iterable[int]) -> None:
    """Adds `found` to `assumed`, and abandons the attempt if that changes it."""
    if not assumed.issuperset(found := list(found)):
        assumed.update(found)
        raise _Unsettled


def flagged(flags: Iterable[bool]) -> list[int]:
    return [i for i, flag in enumerate(flags) if flag]


def pick(values: Sequence[Item] | dict[int, Item], positions: Iterable[int]) -> list[Item]:
    return [values[i] for i in positions]
