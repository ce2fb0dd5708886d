"""Traces of blocks, which give Python values by name."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from tapeflow._src.control_flow.stacks import least_type
from tapeflow._src.deferred.pending import zeros_like
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import active_trace, recording
from tapeflow._src.ir.types import Tensor, TensorType, is_list, unwritten
from tapeflow._src.ops.control_flow.carries import Flat
from tapeflow._src.ops.control_flow.forms import Composite
from tapeflow._src.primitives.layout import zeros
from tapeflow._src.transforms.autograph.places import same
from tapeflow._src.transforms.autograph.values import Values, can_vary, is_stale
from tapeflow._src.util import nest

_STAGED = Symbol | Composite | IndexedSlices


class Outcome:
    """A trace of a function that returns any values by name. It can be repeated in a branch.

    The function is given tensors of the types of `arguments`, but nothing of their values.
    """

    def __init__(
        self,
        function: Callable[..., Values],
        arguments: Sequence[Tensor] = (),
        types: Sequence[TensorType] = (),
    ) -> None:
        def run(*inputs: Tensor) -> list[Tensor]:
            self.objects = function(*inputs)
            self._split = {name: nest.split(value) for name, value in self.objects.items()}
            found = [leaf for leaves, _ in self._split.values() for leaf in leaves]
            # What a trace inside this one left behind is of no use to the graph.
            self.stale = {name for name, (leaves, _) in self._split.items() if is_stale(leaves)}
            self._staged = {id(leaf): leaf for leaf in found if _is_staged(leaf)}
            self._flat = Flat(list(self._staged.values()))
            return self._flat.tensors()

        self._arguments = arguments
        self._traced = trace_function(run, types)

    def value(self, name: str) -> object:
        """What `objects[name]` held when the function ended. Its items may have been put back."""
        (leaves, structure), now = self._split[name], nest.flatten(self.objects[name])
        if len(leaves) == len(now) and all(map(operator.is_, leaves, now)):
            return self.objects[name]
        return structure.unflatten(leaves)

    def repeat(self, leaves: Values) -> Values:
        """Stages the function again, and returns what some leaves of its values are this time."""
        again = dict(zip(self._staged, self._flat.pack(self._traced()), strict=True))
        return {label: again.get(id(leaf), leaf) for label, leaf in leaves.items()}

    def stand_in(self, name: str) -> object:
        """A value like `value(name)`, for where the program will never look at it."""
        graph = self._traced.graph
        outputs: Sequence[Tensor] = graph.outputs[: sum(self._traced.present)]
        # Sizes that come from data, or from a callback, are not worth finding: any will do.
        inputs_known = all(t.concrete or is_list(t) for t in graph.input_types)
        sized_by_inputs = not inputs_known and not graph.has_barrier
        if sized_by_inputs and not all(x.type.concrete for x in outputs):
            # Only the ops know their sizes. They are staged for that alone, and never run.
            with _without_effects():
                inputs = [*self._arguments, *self._traced.captured_values()]
                outputs = replay(graph, inputs)[: len(outputs)]
        blanks = [_blank(x, sized_by_inputs) for x in outputs]
        found = dict(zip(self._staged, self._flat.pack(blanks), strict=True))
        leaves, structure = self._split[name]
        return structure.unflatten([found.get(id(leaf), leaf) for leaf in leaves])

    def does_the_same(self, other: "Outcome", names: Iterable[str]) -> bool:
        """Whether two traces staged the same ops, and gave `names` the same numbers."""
        a, b = self._traced, other._traced
        if list(map(id, a.captures)) != list(map(id, b.captures)):
            return False
        return _outline(a.graph) == _outline(b.graph) and all(
            len(left := self._numbers(name)) == len(right := other._numbers(name))
            and all(map(same, left, right))
            for name in names
        )

    def _numbers(self, name: str) -> list[object]:
        return [x for x in self._split[name][0] if can_vary(x) and not isinstance(x, _STAGED)]


def _blank(like: Tensor, sized: bool) -> Tensor:
    if like.type.concrete:
        return zeros(like.type)
    if sized:
        return zeros_like(like)
    return zeros(unwritten(like.dtype) if is_list(like.type) else least_type(like.type))


def _outline(graph: Graph) -> list[object]:
    """Like `Graph.structure`, but equal for two traces of an op that waits for its shapes."""
    values = [*graph.inputs, *(x for node in graph.nodes for x in node.outputs)]
    number = {x: i for i, x in enumerate(values)}
    nodes = [
        (
            node.primitive,
            node.origin and (node.origin.op, node.origin.file, node.origin.line),
            [number[x] for x in node.inputs],
            node.primitive.key(node.params) if node.primitive.cacheable else None,
            list(map(_outline, node.graphs)),
        )
        for node in graph.nodes
    ]
    return [nodes, [number[x] for x in graph.outputs]]


@contextlib.contextmanager
def _without_effects() -> Iterator[None]:
    trace = active_trace()
    before, trace.pure = trace.pure, True
    try:
        with recording(()):
            yield
    finally:
        trace.pure = before


def _is_staged(leaf: object) -> bool:
    return isinstance(leaf, _STAGED) and not is_stale(leaf)
