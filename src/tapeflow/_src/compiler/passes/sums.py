"""Merging a sum of like contractions into one.

The products may be added in any order, since each was rounded as written too. The other terms are
exact, and may have been grouped so that they cancel, so they keep their grouping.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import (
    Factor,
    Label,
    aligned,
    labelled,
    underlying,
    widened,
)
from tapeflow._src.compiler.passes.matching import (
    Users,
    elements,
    made_by,
    may_fuse,
    scope_of,
    users_of,
)
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.protocols import CompileScope
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.layout import broadcast, concat, insert_axes

_SMALLEST_SUM = 1 << 10  # Elements.


class _Form(NamedTuple):
    """What must agree for two contractions in a sum to merge."""

    axes: tuple[Label | None, ...]  # The axis of the sum that each axis of the result becomes.
    params: ContractParams
    operands: tuple[TensorType, ...]


def is_private(x: Symbol, scope: CompileScope | None, users: Users) -> bool:
    """Whether a value has one reader, and is made in this scope."""
    return len(users[x]) == 1 and x.node is not None and scope_of(x.node) == scope


def parts_of_sum(root: Node, users: Users) -> tuple[list[Node], list[Symbol]]:
    """The additions of a sum, each after those that it reads, and its terms in order."""
    additions, terms, pending = [root], [], list(root.inputs)
    while pending:
        x = pending.pop()
        inner = made_by(x, add)
        if inner and x.dims == root.output.dims and is_private(x, scope_of(root), users):
            additions.append(inner)
            pending.extend(inner.inputs)
        else:
            terms.append(x)
    return additions[::-1], terms[::-1]


class _Sums:
    """Finds the sums of several contractions of one form."""

    def __init__(self, graph: Graph) -> None:
        self.users = users_of(graph)

    def is_root(self, node: Node) -> bool:
        """Whether a node is the last addition of a sum that is large enough to look at."""
        if node.primitive is not add or elements(node.output) < _SMALLEST_SUM:
            return False
        user = self.users[node.output][0]
        if user and user.primitive is add and user.output.dims == node.output.dims:
            is_inner = is_private(node.output, scope_of(user), self.users)
        else:
            is_inner = False
        return may_fuse(scope_of(node)) and not is_inner

    def form(self, term: Symbol, root: Node) -> tuple[_Form, Node] | None:
        """The form of a term that can merge, and the contraction behind it."""
        factor = underlying(labelled(term, range(len(root.output.dims))))
        node = made_by(factor.tensor, contract)
        if not node or not all(
            is_private(x, scope_of(root), self.users) for x in (term, node.output)
        ):
            return None
        # Stacking copies the operands, to save writing and reading the product.
        if sum(elements(x) for x in node.inputs) * 2 > elements(node.output):
            return None
        return _Form(factor.axes, node.params, tuple(x.type for x in node.inputs)), node


class _Merge(NamedTuple):
    additions: list[Node]
    groups: dict[_Form, list[tuple[Symbol, Node]]]  # Terms, and the contractions behind them.


def _stacked_contraction(form: _Form, nodes: list[Node], values: Values) -> Factor:
    axes, labels = form.axes, form.params
    stacks = (concat([insert_axes(values[n.inputs[i]], [0]) for n in nodes], 0) for i in (0, 1))
    x, y = map(widened, stacks)
    return Factor(contract(x, y, ("term", *labels.left), ("term", *labels.right), labels.out), axes)


def _sum_without(
    additions: Sequence[Node], left_out: Collection[Symbol], values: Values
) -> list[Tensor]:
    """The sum of the other terms, grouped as written, or nothing if there are none."""
    sums: dict[Symbol, list[Tensor]] = {x: [] for x in left_out}
    for node in additions:
        parts = [y for x in node.inputs for y in (sums[x] if x in sums else [widened(values[x])])]
        sums[node.output] = [add(*parts)] if len(parts) == 2 else parts
    return sums[additions[-1].output]


def merge_sums(graph: Graph, only: Collection[Tensor] | None = None) -> Graph:
    """Turns a sum of like contractions into one, whose operands are stacked along a summed axis.

    It does so for all sums, or for those among `only`.
    """
    if sum(node.primitive is contract for node in graph.nodes) < 2:
        return graph
    sums = _Sums(graph)
    plans: dict[Node, _Merge] = {}
    for root in filter(sums.is_root, graph.nodes):
        if only is not None and root.output not in only:
            continue
        additions, terms = parts_of_sum(root, sums.users)
        groups: dict[_Form, list[tuple[Symbol, Node]]] = {}
        for term in terms:
            if found := sums.form(term, root):
                groups.setdefault(found[0], []).append((term, found[1]))
        if groups := {form: group for form, group in groups.items() if len(group) > 1}:
            plans[root] = _Merge(additions, groups)

    def visit(node: Node, values: Values) -> Tensor | None:
        if node not in plans:
            return None
        (additions, groups), result = plans[node], node.output
        merged = {term for group in groups.values() for term, _ in group}
        parts = _sum_without(additions, merged, values)
        for form, group in groups.items():
            stacked = _stacked_contraction(form, [inner for _, inner in group], values)
            parts.append(aligned(stacked, range(len(result.dims))))
        return broadcast(cast(functools.reduce(add, parts), result.dtype), result.dims)

    return rewrite(graph, visit) if plans else graph
