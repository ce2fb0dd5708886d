"""Reductions of large products, taken without making them: sum((a x b)^2) = sum(a^2) sum(b^2).

This file chooses what to rewrite. networks.py finds the factors, reorderings.py has the forms, and
guards.py keeps them as accurate as the program that was written.
"""

from collections.abc import Sequence

from tapeflow._src.compiler.passes.guards import AS_WRITTEN
from tapeflow._src.compiler.passes.matching import may_fuse, scope_of, users_of
from tapeflow._src.compiler.passes.networks import expands
from tapeflow._src.compiler.passes.reorderings import (
    Reordering,
    SumOfSquares,
    Verdicts,
    reordering_of,
)
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.statistics import Statistic, norm, variance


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
    for group in groups.values():
        if sum(map(savings.__getitem__, group)) > 0:
            plans |= {form.root: form for form in group}
    while True:
        stored = groups.keys() & _still_computed(graph, plans)
        dropped = {form.root for node in stored for form in groups[node]} & plans.keys()
        if not dropped:
            return plans
        plans = {root: form for root, form in plans.items() if root not in dropped}


def reassociate(graph: Graph) -> Graph:
    """Takes reductions of products in a cheaper order, where there is one."""
    if not any(map(expands, graph.nodes)):
        return graph
    users = users_of(graph)
    plans = _chosen(graph, [reordering_of(n, users) for n in graph.nodes if _may_reorder(n)])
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
