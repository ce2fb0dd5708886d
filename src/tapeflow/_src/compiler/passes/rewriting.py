"""Rebuilding a graph through rules that fire as each node is added."""

from collections.abc import Callable, Collection, Hashable, Sequence

from tapeflow._src.compiler.passes.matching import may_fuse
from tapeflow._src.compiler.passes.rule_table import CLASS_RULES, ELEMENTWISE_TRIGGERS, RULES, Rule
from tapeflow._src.ir.graph import Graph, Node, Params, Rules, Symbol
from tapeflow._src.ir.primitive import Primitive, as_list
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import Elementwise

Values = dict[Symbol, Tensor]  # The value in the new graph of each one in the old.
# Takes a node of the old graph. Returns what replaces its results, or None to keep the node.
Visitor = Callable[[Node, Values], Tensor | Sequence[Tensor] | None]


def _rules_for(primitive: Rules[Params], inputs: Sequence[Tensor]) -> Sequence[Rule[Params]]:
    if isinstance(primitive, Elementwise) and primitive not in ELEMENTWISE_TRIGGERS:
        for x in inputs:
            if type(x) is Symbol and x.node and x.node.primitive in ELEMENTWISE_TRIGGERS:
                break
        else:
            return ()
    return RULES.get(primitive) or CLASS_RULES.get(type(primitive), ())


class Rewriter(Trace):
    """A trace that simplifies each call, and merges it with an equal one that came before."""

    def __init__(self, simplify: bool, keep: Collection[Rules] = ()) -> None:
        super().__init__(inherit=False)
        self.simplify, self.keep = simplify, keep
        self.seen: dict[Hashable, Node] = {}

    def add(
        self, primitive: Rules[Params], inputs: Sequence[Tensor], params: Params
    ) -> Node[Params]:
        scope = self.origin.scope if self.origin else None
        if not self.simplify or not may_fuse(scope) or primitive.has_effects(params):
            return self._rewritten(primitive, inputs, params, ())
        key = (primitive, scope, *inputs, primitive.key(params))
        if (node := self.seen.get(key)) is None:
            rules = () if primitive in self.keep else _rules_for(primitive, inputs)
            node = self.seen[key] = self._rewritten(primitive, inputs, params, rules)
        return node

    def copy(self, old: Node, inputs: tuple[Tensor, ...]) -> Tensor:
        """Adds a node with one result, to which no rule can apply."""
        primitive, params, origin = old.primitive, old.params, old.origin
        scope = origin.scope if origin else None
        key = (primitive, scope, *inputs, primitive.key(params))
        if (node := self.seen.get(key)) is None:
            node = Node(inputs, (), params)
            node.primitive, node.origin, node.effectful = primitive, origin, False
            node.outputs = (Symbol(old.outputs[0].type, self, node),)
            self.nodes.append(node)
            if self.simplify and may_fuse(scope):
                self.seen[key] = node
        return node.outputs[0]

    def _rewritten(
        self,
        primitive: Rules[Params],
        inputs: Sequence[Tensor],
        params: Params,
        rules: Sequence[Rule[Params]],
    ) -> Node[Params]:
        expanded = primitive.expand(inputs, params)
        if expanded is not NotImplemented:
            return self._stand_in(primitive, Node(inputs, as_list(expanded), params))
        for apply in rules:
            assert isinstance(primitive, Primitive)
            if (result := apply(primitive, params, *inputs)) is not None:
                return self._stand_in(primitive, Node(inputs, [result], params))
        return super().add(primitive, inputs, params)

    def _stand_in(self, primitive: Rules[Params], node: Node[Params]) -> Node[Params]:
        """Completes a node that stays out of the graph, because other nodes make its outputs."""
        node.primitive, node.origin, node.effectful = primitive, self.origin, False
        return node


def rewrite(graph: Graph, visit: Visitor | None = None, keep: Collection[Rules] = ()) -> Graph:
    """Rebuilds a graph through the rules. `visit` may first replace any node.

    A graph that comes with a visitor has been through the rules before. They only look upstream, so
    they are not tried again on a node that has no change above it. None is tried on the primitives
    to `keep`.
    """
    used = graph.used()
    with Rewriter(graph.options.optimize, keep) as trace:
        values: Values = {x: trace.placeholder(x.type) for x in graph.inputs}
        changed: set[Symbol] = set()
        for node in graph.nodes:
            trace.origin, trace.pure = node.origin, not node.effectful
            replaced = visit(node, values) if visit else None
            inputs, outputs = tuple([values[x] for x in node.inputs]), node.outputs
            if replaced is not None:
                values.update(zip(outputs, as_list(replaced), strict=False))
            elif len(outputs) != 1 or node.effectful or not node.primitive.cacheable:
                values.update(_repeated(node, inputs, used))
            elif visit and changed.isdisjoint(node.inputs):
                values[outputs[0]] = trace.copy(node, inputs)
                continue
            else:
                values[outputs[0]] = trace.add(node.primitive, inputs, node.params).outputs[0]
            changed.update(outputs)
        result = trace.graph([values[x] for x in graph.outputs])
    result.options = graph.options
    return result


def _repeated(node: Node, inputs: Sequence[Tensor], used: set[Symbol]) -> Values:
    results = node.primitive.trimmed(inputs, node.params, [x in used for x in node.outputs])
    if results is NotImplemented:
        results = node.primitive.bind_all(inputs, node.params)
    # A trimmed node gives None for the results that nothing reads.
    return {old: new for old, new in zip(node.outputs, results, strict=False) if new is not None}
