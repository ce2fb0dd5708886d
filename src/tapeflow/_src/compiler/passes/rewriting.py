"""Rebuilding a graph through rules that fire as each node is added."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src.ir.graph import Call, Graph, Node, Params, Symbol
from tapeflow._src.ir.interpreter import attributed_to
from tapeflow._src.ir.primitive import as_list
from tapeflow._src.ir.trace import Trace

# Takes the primitive, parameters and operands of a call. Returns an equal value, or None.
Rule = Callable[..., Any]
# Takes a node of the old graph and the new value of each old one. Returns its result, or None.
Visitor = Callable[[Node, dict[Symbol, Any]], Any]

_RULES: dict[Any, list[Rule]] = collections.defaultdict(list)


def rule(*primitives: Any) -> Callable[[Rule], Rule]:
    """Registers a rule for some primitives, or for every primitive of some classes."""

    def register(function: Rule) -> Rule:
        for primitive in primitives:
            _RULES[primitive].append(function)
        return function

    return register


def scope_of(node: Node) -> Any:
    return node.origin.scope if node.origin else None


def may_fuse(scope: Any) -> bool:
    return bool(getattr(scope, "compile", True))


class Rewriter(Trace):
    """A trace that simplifies each call, and merges it with an equal one that came before."""

    def __init__(self, simplify: bool) -> None:
        super().__init__(inherit=False)
        self.simplify = simplify
        self.seen: dict[Any, Call] = {}

    @property
    def current_scope(self) -> Any:
        return self.origin.scope if self.origin else None

    def add(self, primitive: Any, inputs: Sequence[Any], params: Params) -> Any:
        scope = self.current_scope
        if not self.simplify or not may_fuse(scope) or primitive.has_effects(params):
            return self._rewritten(primitive, inputs, params, ())
        key = (primitive, scope, *inputs, primitive.key(params))
        if key not in self.seen:
            rules = _RULES.get(primitive, []) + _RULES.get(type(primitive), [])
            self.seen[key] = self._rewritten(primitive, inputs, params, rules)
        return self.seen[key]

    def _rewritten(self, primitive: Any, inputs: Any, params: Any, rules: Sequence[Rule]) -> Call:
        result = primitive.expand(inputs, params)
        if result is not NotImplemented:
            return Call(inputs, as_list(result), params)
        for apply in rules:
            if (result := apply(primitive, params, *inputs)) is not None:
                return Call(inputs, [result], params)
        return super().add(primitive, inputs, params)


def made_by(x: Any, *primitives: Any) -> Any:
    """The node behind `x`, if it is one of `primitives` and a rule may look into it."""
    node = x.node
    if node is None or node.primitive not in primitives:
        return None
    return node if not x.trace.open or scope_of(node) == x.trace.current_scope else None


def rewrite(graph: Graph, visit: Visitor | None = None) -> Graph:
    """Rebuilds a graph through the rules. `visit` may first replace any node."""
    used = graph.used()
    with Rewriter(graph.options.optimize) as trace:
        values: dict[Symbol, Any] = {x: trace.placeholder(x.type) for x in graph.inputs}
        for node in graph.nodes:
            with attributed_to(node, pure=not node.effectful):
                results = visit(node, values) if visit else None
                if results is None:
                    results = _repeat(node, [values[x] for x in node.inputs], used)
            values.update(zip(node.outputs, as_list(results), strict=False))
        result = trace.graph([values[x] for x in graph.outputs])
    result.options = graph.options
    return result


def _repeat(node: Node, inputs: list[Any], used: set[Symbol]) -> Any:
    results = node.primitive.trimmed(inputs, node.params, [x in used for x in node.outputs])
    return node.primitive.bind_all(inputs, node.params) if results is NotImplemented else results


def users_of(graph: Graph) -> dict[Symbol, list[Node | None]]:
    """The distinct nodes that read each value, with None for being an output of the graph."""
    users: dict[Symbol, list[Node | None]] = collections.defaultdict(list)
    for node in graph.nodes:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    for x in dict.fromkeys(graph.outputs):
        users[x].append(None)
    return users
