"""From a traced graph to one of the primitives that have rules."""

import copy
import dataclasses
from collections.abc import Callable, Hashable

from tapeflow._src.backends.onnx.refusals import refusal
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.compiler.pipeline import simplify
from tapeflow._src.deferred.pending import pending_of
from tapeflow._src.ir.graph import Graph, Node, Options, Rules
from tapeflow._src.ir.primitive import as_list
from tapeflow._src.ir.symbolic_sizes import same
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.layout import zeros
from tapeflow._src.primitives.statistics import Statistic
from tapeflow._src.primitives.windows import overlap_add, windows

# Their rules drop axes of size 1, after which a convolution could not be told from other products.
_CONVOLVING: frozenset[Rules] = frozenset([contract, windows, overlap_add])
_NOTHING = Graph([], [], [])


def refuse_callbacks(graph: Graph) -> None:
    for node in graph.nodes:
        for inner in node.graphs:
            refuse_callbacks(inner)
        if node.primitive.is_barrier(node.params):
            raise refusal(node, "it calls back into Python")


def _spell_out(node: Node, values: Values) -> Tensor | None:
    if not isinstance(node.primitive, Statistic):
        return None
    return node.primitive.plainly(values[node.inputs[0]], node.params.axes)


def _with_inner(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    def visit(node: Node) -> Node:
        if node.graphs:
            node = copy.copy(node)
            node.params = node.primitive.with_graphs(node.params, list(map(transform, node.graphs)))
        return node

    return Graph(graph.inputs, list(map(visit, graph.nodes)), graph.outputs)


def prepared(graph: Graph) -> Graph:
    """The simplified graph. Passes that weigh costs are left out: they need to know the sizes."""
    if waiting := next((node for node in graph.nodes if node.dynamic), None):
        pending = pending_of(waiting)
        if pending and pending.eager:
            raise refusal(
                waiting, "Python has to run it, as a callback or a loop of changing shapes"
            )
        raise refusal(waiting, "a shape depends on the values of tensors, not just on their sizes")
    graph = rewrite(dataclasses.replace(graph, options=Options()), keep=_CONVOLVING)
    return _with_inner(rewrite(graph, _spell_out, keep=_CONVOLVING), prepared)


def is_empty(node: Node) -> bool:
    """Whether all that a node does is to make a tensor of no elements."""
    if len(node.outputs) != 1 or node.effectful or is_list(node.output.type):
        return False
    return any(same(size, 0) for size in node.output.dims)


def has_right_types(graph: Graph) -> bool:
    """Whether each node has the types that its rule gives, which other sizes may undo."""
    return all(
        as_list(node.primitive.infer([x.type for x in node.inputs], node.params))
        == [y.type for y in node.outputs]
        and all(map(has_right_types, node.graphs))
        for node in graph.nodes
    )


def _has_no_positions(node: Node) -> bool:
    window = node.params.window
    counted = node.output if node.primitive is windows else node.inputs[0]
    return any(same(size, 0) for size in counted.dims[window.axis : window.stop])


def loses_windows(graph: Graph, resized: Graph) -> bool:
    """Whether the new sizes of a graph leave no room for a window that had some.

    Runtimes then fail to convolve, and pool a part of a window, so it takes a graph of its own.
    """
    for old, new in zip(graph.nodes, resized.nodes, strict=True):
        slides = old.primitive in (windows, overlap_add)
        if slides and _has_no_positions(new) and not _has_no_positions(old):
            return True
        if any(map(loses_windows, old.graphs, new.graphs)):
            return True
    return False


class NormalForms:
    """Keys that are equal only for graphs that compute the same, in whatever order of nodes."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, graph: Graph) -> Hashable:
        graph = simplify(rewrite(simplify(graph), _zeros_if_empty))
        numbers = {x: self._number(i, x.type) for i, x in enumerate(graph.inputs)}
        effects = []
        for node in graph.nodes:
            inner = list(map(self, node.graphs))
            key = node.primitive.key(
                node.primitive.with_graphs(node.params, [_NOTHING] * len(inner))
            )
            call = self._number(node.primitive, key, *inner, *(numbers[x] for x in node.inputs))
            numbers.update((y, self._number(call, i)) for i, y in enumerate(node.outputs))
            if node.effectful:
                effects.append(call)
        return tuple(graph.input_types), tuple(numbers[y] for y in graph.outputs), tuple(effects)

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _zeros_if_empty(node: Node, _: Values) -> Tensor | None:
    return zeros(node.output.type) if is_empty(node) else None
