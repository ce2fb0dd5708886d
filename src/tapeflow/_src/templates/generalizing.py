"""Sharing one template between graphs that were traced at different sizes.

A transform such as `vmap` runs the user's Python at every call, on known shapes. The graphs that
it gets differ only in their sizes, so each size becomes a variable, and the type rules say which
of those have to be equal. Whatever is not taken for a size, a constant for example, is part of the
family's key. So a template with a graph's own sizes filled in is that very graph.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from tapeflow._src._native import Executable, Template
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.primitive import as_list
from tapeflow._src.ir.substitution import Substitution
from tapeflow._src.ir.symbolic_sizes import LARGEST, variables_in
from tapeflow._src.ir.types import TensorType, is_list
from tapeflow._src.templates.guards import GuardedScope, Relation
from tapeflow._src.templates.instances import family_in, instantiate
from tapeflow._src.templates.log import names_of_sizes, ops_in

_FAMILY_LIMIT = 256
_families: dict[Hashable, list[Template]] = {}


class _Resizer:
    """Copies a graph, with `replace(n)` for each size above 1. Its values keep their old types."""

    def __init__(self, replace: Callable[[int], int]) -> None:
        self.replace = replace

    def size(self, size: int) -> int:
        return self.replace(size) if size > 1 else size

    def field(self, value: int | tuple[int, ...]) -> int | tuple[int, ...]:
        return tuple(map(self.size, value)) if isinstance(value, tuple) else self.size(value)

    def graph(self, graph: Graph, varying: Collection[int] | None = None) -> Graph:
        new = {}
        for i, x in enumerate(graph.inputs):
            varies = (varying is None or i in varying) and not is_list(x.type)
            new[x] = Symbol(
                TensorType(x.dtype, tuple(map(self.size, x.dims))) if varies else x.type, x.trace
            )
        nodes = [self._node(node, new) for node in graph.nodes]
        inputs, outputs = ([new[x] for x in side] for side in (graph.inputs, graph.outputs))
        return Graph(inputs, nodes, outputs, graph.options)

    def _node(self, old: Node, new: dict[Symbol, Symbol]) -> Node:
        primitive, params = old.primitive, old.params
        if primitive.size_fields:
            fields = {name: self.field(getattr(params, name)) for name in primitive.size_fields}
            params = params._replace(**fields)
        if graphs := old.graphs:
            params = primitive.with_graphs(params, list(map(self.graph, graphs)))
        node = Node([new[x] for x in old.inputs], (), params)
        node.primitive, node.origin, node.effectful = primitive, old.origin, old.effectful
        node.outputs = tuple(Symbol(x.type, x.trace, node) for x in old.outputs)
        new.update(zip(old.outputs, node.outputs, strict=True))
        return node


def _infer_types(graph: Graph, scope: GuardedScope) -> None:
    """Works out the types of a resized graph, which finds the sizes that have to be equal."""
    for node in graph.nodes:
        for inner in node.graphs:
            _infer_types(inner, scope)
        solved = Substitution(scope.solved)  # Sizes stay simple if what is known is put in at once.
        types = [solved(x.type) for x in node.inputs]
        node.primitive.relate_sizes(types, node.params)
        results = as_list(node.primitive.infer(types, node.params))
        for y, result in zip(node.outputs, results, strict=True):
            y.type = result


def _pin_unrelated(scope: GuardedScope, varying: Iterable[int]) -> None:
    """Fixes the sizes that are bounded, but not by those that vary: the parts of a split, say."""
    solved = Substitution(scope.solved)
    free = {i for size in varying for i in variables_in(solved(size))}
    bounds = [guard.size for guard in scope.guards if guard.relation is not Relation.NONZERO]
    links = [variables_in(solved(size)) for size in bounds]
    while joining := [link for link in links if not link <= free and not link.isdisjoint(free)]:
        free.update(*joining)
    bounded = {i for i, (_, high) in enumerate(scope.ranges) if high < LARGEST}.union(*links)
    for i in sorted(bounded - free):
        if scope.solved[i] is scope.variables[i]:
            scope.narrow(i, scope.examples[i], scope.examples[i])


def _generic(
    graph: Graph, varying: Collection[int], scope: GuardedScope, sizes: Sequence[int]
) -> Executable:
    rest = iter(sizes)
    resized = _Resizer(lambda _: next(rest)).graph(graph, varying)
    _infer_types(resized, scope)
    _pin_unrelated(scope, [n for i in varying for n in resized.inputs[i].dims or ()])
    return Executable(resized)


def executable_for_any_size(graph: Graph, varying: Collection[int]) -> Executable:
    """The executable of a graph, which shares its work with graphs of other sizes."""
    if graph.dynamic or not any(n > 1 for i in varying for n in graph.inputs[i].dims or ()):
        return Executable(graph)
    sizes: list[int] = []

    def noted(size: int) -> int:
        sizes.append(size)
        return 2

    family = _Resizer(noted).graph(graph, varying).structure, tuple(varying)
    scope = GuardedScope(sizes, names_of_sizes(graph.input_types, sorted(varying)))
    work = functools.partial(_generic, graph, varying, scope)
    templates = family_in(_families, family, _FAMILY_LIMIT)
    instance: Executable | None = instantiate(
        templates, scope, work, lambda: f"sizes of {ops_in(graph)}"
    )
    return instance or Executable(graph)
