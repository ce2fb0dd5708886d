"""Reductions of large products, taken without making them: sum((a x b)^2) = sum(a^2) sum(b^2).

This file chooses what to rewrite. networks.py finds the factors, reorderings.py has the forms, and
guards.py keeps them as accurate as the program that was written.
"""

from collections.abc import Sequence

from tapeflow._src.compiler.passes.factors import underlying
from tapeflow._src.compiler.passes.guards import AS_WRITTEN
from tapeflow._src.compiler.passes.matching import elements, made_by, may_fuse, scope_of, users_of
from tapeflow._src.compiler.passes.networks import additions_of, expands, stored_elements
from tapeflow._src.compiler.passes.pieces import reduce_pieces
from tapeflow._src.compiler.passes.reorderings import (
    Reordering,
    SumOfSquares,
    Verdicts,
    reordering_of,
    squared_by,
)
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.compiler.passes.sums import merge_sums
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.statistics import Statistic, norm, variance

# Large products may be kept for later readers where that is quicker than doing without them. Beyond
# their factors, they may take this share of the memory that the program needs anyway, or this many
# elements if that is more.
_SPARE_SHARE, _SPARE_ELEMENTS = 0.15, 1 << 22

_Readers = tuple[Reordering, ...]  # The reductions of one product, whose norm one of them takes.


def _may_reorder(node: Node) -> bool:
    if node.primitive not in (contract, reduce_sum, norm, variance):
        return False
    scope, empty = scope_of(node), any(not x.type.size for x in node.inputs)
    return node.output.dtype.is_floating and may_fuse(scope) and scope != AS_WRITTEN and not empty


def _still_computed(graph: Graph, plans: dict[Node, Reordering]) -> set[Node]:
    needed, nodes = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if node.effectful or not needed.isdisjoint(node.outputs):
            nodes.add(node)
            needed.update(plans[node].reads if node in plans else node.inputs)
    return nodes


def _beyond_spare_memory(graph: Graph, savings: dict[_Readers, float]) -> set[_Readers]:
    """The products that would be quicker to keep, but do not fit. The best bargains are kept."""
    needed = sum(map(elements, [*graph.inputs, *graph.outputs]))
    excess: dict[_Readers, int] = {}
    for readers, saving in savings.items():
        squares = next((form for form in readers if isinstance(form, SumOfSquares)), None)
        if squares and len(readers) > 1:
            factors = sum(stored_elements(leaf.tensor) for leaf in squares.leaves)
            product = elements(squares.operands[0].value.tensor)
            needed += factors
            if saving <= 0 and product > factors:
                excess[readers] = product - factors
    spare, refused = max(_SPARE_ELEMENTS, _SPARE_SHARE * needed), set()
    for readers in sorted(excess, key=lambda readers: savings[readers] / excess[readers]):
        if excess[readers] <= spare:
            spare -= excess[readers]
        else:
            refused.add(readers)
    return refused


def _chosen(graph: Graph, forms: Sequence[Reordering]) -> dict[Node, Reordering]:
    """The forms that pay.

    A sum whose norm is taken is opened by all of its readers or by none. Otherwise the norm would
    not be that of the values which the others see, where the sum cancels.
    """
    savings = {form: form.saving for form in forms if form.saving is not None}
    squared = [part.node for form in forms if isinstance(form, SumOfSquares) for part in form.sums]
    groups: dict[Node | None, list[Reordering]] = {node: [] for node in squared}
    for form in savings:
        for node in {part.node for part in form.sums} & groups.keys():
            groups[node].append(form)
    plans = {form.root: form for form, saving in savings.items() if saving > 0}
    distinct = {tuple(group): sum(map(savings.__getitem__, group)) for group in groups.values()}
    too_large = _beyond_spare_memory(graph, distinct)
    for readers, saving in distinct.items():
        if saving > 0 or readers in too_large:
            plans |= {form.root: form for form in readers}
    while True:
        stored = groups.keys() & _still_computed(graph, plans)
        dropped = {form.root for node in stored for form in groups[node]} & plans.keys()
        if not dropped:
            return plans
        plans = {root: form for root, form in plans.items() if root not in dropped}


def _squared_values(graph: Graph) -> set[Tensor]:
    """The sums and scatters whose squares are added up."""
    found = (squared_by(node) for node in graph.nodes if _may_reorder(node))
    values = (underlying(factor).tensor for factor in found if factor)
    return {x for x in values if made_by(x, add, scatter)}


def reassociate(graph: Graph) -> Graph:
    """Takes reductions of products in a cheaper order, where there is one."""
    if not any(map(expands, graph.nodes)):
        return graph
    graph = reduce_pieces(graph)
    squared = _squared_values(graph)
    if squared:
        graph = merge_sums(graph, squared)
        squared = _squared_values(graph)
    # Only a sum that is squared is taken term by term, since that checks whether they cancel.
    additions = {node for x in squared for node in additions_of(x) or ()}
    users, roots = users_of(graph), filter(_may_reorder, graph.nodes)
    plans = _chosen(graph, [reordering_of(root, users, additions) for root in roots])
    verdicts: Verdicts = {}

    def visit(node: Node, values: Values) -> Tensor | None:
        return plans[node].rebuilt(values, verdicts) if node in plans else None

    return rewrite(graph, visit) if plans else graph


def expand_statistics(graph: Graph) -> Graph:
    """Spells out the norms and variances that are left, which back ends do not know."""

    def visit(node: Node, values: Values) -> Tensor | None:
        if not isinstance(node.primitive, Statistic):
            return None
        return node.primitive.plainly(values[node.inputs[0]], node.params.axes)

    found = any(isinstance(node.primitive, Statistic) for node in graph.nodes)
    return rewrite(graph, visit) if found else graph
