"""Which values get a buffer. The others are computed inside each kernel that reads them."""

from collections.abc import Callable

from tapeflow._src.compiler.passes.matching import elements, may_fuse, scope_of, users_of
from tapeflow._src.compiler.schedule.access import VIEWS
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.constants import constant, iota, size_constant
from tapeflow._src.primitives.contraction import Contract
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.primitives.indexing import gather, scatter

# The cost of a node in a kernel, in simple vector instructions, or None if it cannot be in one.
Cost = Callable[[Node], int | None]

_CHEAP = 6  # What may be computed again for each reader.
_TINY = 64  # Elements. A kernel of its own costs more than recomputing this many.
_MAX_COST, _MAX_READS = 200, 16  # Of one inlined value, so that a kernel has room for several.
_MAX_DEPTH = 80  # Terms are built by recursion.
_MADE_BY_POSITION = VIEWS | {iota, size_constant}


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result can be computed alone, from one of each operand."""
    if node.primitive is constant:
        return bool(node.output.type.size == 1 and node.output.dtype.kind in "biufc")
    return isinstance(node.primitive, Elementwise) or node.primitive in _MADE_BY_POSITION


class _Analysis:
    def __init__(self, graph: Graph, cost: Cost) -> None:
        self.graph, self.cost, self.users = graph, cost, users_of(graph)
        self.stored: set[Symbol] = set(graph.inputs)
        self.has_scopes = any(scope_of(node) is not None for node in graph.nodes)
        self.demand: dict[Symbol, int] = {}  # How many elements its readers take in all.

    def store(self, x: Symbol) -> None:
        """A reshape shares the buffer of its input."""
        self.stored.add(x)
        if x.node and x.node.primitive is layout.reshape:
            self.store(x.node.inputs[0])

    def store_base(self, x: Symbol) -> None:
        """Stores the value that `x` is a view of."""
        while x.node and x.node.primitive in VIEWS and x not in self.stored:
            x = x.node.inputs[0]
        self.store(x)

    def required(self, node: Node) -> None:
        """Stores what must be in memory for `node` to run, and its result if it is made there."""
        in_kernel, scope = self.cost(node) is not None, scope_of(node)
        alone = not self.graph.options.optimize or not may_fuse(scope)
        if not in_kernel or alone or not is_pointwise(node):
            for x in node.outputs:
                self.store(x)
        if node.primitive is gather:
            self.store(node.inputs[0])
        for x in node.inputs:
            if not in_kernel or (self.has_scopes and x.node and scope_of(x.node) != scope):
                self.store(x)
            elif isinstance(node.primitive, Contract):
                self.store_base(x)

    def count_demand(self, node: Node) -> None:
        y, demand = node.outputs[0], self.demand
        size = elements(y)
        if node.primitive in VIEWS and y not in self.stored:
            size = demand.get(y, 0)
        pointwise = is_pointwise(node)
        for x in dict.fromkeys(node.inputs):
            demand[x] = demand.get(x, 0) + (size if pointwise else elements(x))

    def worth_storing(self, x: Symbol, cost: int, reads: set[Symbol]) -> bool:
        """Whether a buffer beats computing `x`, from the stored values `reads`, in each reader."""
        size, demand = elements(x), self.demand.get(x, 0)
        if cost > _MAX_COST or len(reads) > _MAX_READS:
            return True
        if (
            demand <= size
            or (size == 1 and cost <= 4 * _CHEAP)
            or (demand <= _TINY and cost <= 8 * _CHEAP)
        ):
            return False
        # Recomputing must not read more than a stored copy would.
        traffic = sum(elements(source) for source in reads)
        repeated = any(u and u.outputs and elements(u.output) > size for u in self.users[x])
        return traffic > 1.25 * size or cost > (1 if repeated and reads else _CHEAP)

    def choose(self) -> None:
        costs: dict[Symbol, int] = {}
        depths: dict[Symbol, int] = {}
        reads: dict[Symbol, set[Symbol]] = {}
        for node in self.graph.nodes:
            if node.primitive is scatter and node.inputs[0] in self.stored:
                # It writes in place, so its other operands must be done reading the table.
                self.stored.update(x for x in node.inputs[1:] if reads.get(x))
            if not node.outputs or (x := node.outputs[0]) in self.stored:
                continue
            cost, depth, sources = self.cost(node) or 0, 1, set()
            for y in dict.fromkeys(node.inputs):
                if y in self.stored:
                    sources.add(y)
                else:
                    cost, depth = cost + costs[y], max(depth, depths[y] + 1)
                    sources |= reads[y]
            costs[x], depths[x], reads[x] = cost, depth, sources
            costly = node.primitive not in VIEWS and self.worth_storing(x, cost, sources)
            if costly or depth > _MAX_DEPTH:
                self.store(x)


def choose_stored(graph: Graph, cost: Cost) -> set[Symbol]:
    analysis = _Analysis(graph, cost)
    for x in graph.outputs:
        analysis.store(x)
    for node in graph.nodes:
        analysis.required(node)
    for node in reversed(graph.nodes):
        if node.outputs:
            analysis.count_demand(node)
    analysis.choose()
    return analysis.stored
