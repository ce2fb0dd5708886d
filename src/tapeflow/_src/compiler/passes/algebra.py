"""Rewrites of contractions that a cost model has to approve.

Costs are in multiply-adds of a large matmul.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import (
    ELEMENT_COST,
    Factor,
    Label,
    aligned,
    contracted,
    labelled,
    operands_of,
    summed,
    underlying,
    volume,
)
from tapeflow._src.compiler.passes.matching import (
    Scope,
    Users,
    made_by,
    may_fuse,
    scope_of,
    users_of,
)
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.layout import broadcast, concat, insert_axes
from tapeflow._src.primitives.reductions import reduce_sum

_WORTH_A_SEARCH = 1 << 14  # Elements.
_MAX_FACTORS = 6


class Network:
    """A sum over a product of factors, found by opening the products that make large tensors."""

    def __init__(self, root: Node, users: Users) -> None:
        self.root, self.users = root, users
        self.factors: list[Factor] = []
        self.sizes: dict[Label, int] = {}
        self.opened: set[Node] = set()
        self.fresh = itertools.count(-1, -1)  # Labels for the summed axes of opened contractions.
        if root.primitive is contract:
            operands: Sequence[Factor] = operands_of(
                root.inputs[0], root.inputs[1], root.params.left, root.params.right
            )
            self.out = root.params.out
        else:
            labels = range(len(root.inputs[0].dims))
            operands = [labelled(root.inputs[0], labels)]
            self.out = tuple(label for label in labels if label not in root.params.axes)
        for operand in operands:
            self.sizes |= operand.sizes
        self.cost_as_written: float = volume(self.sizes, self.sizes)
        for operand in operands:
            self._open(operand, depth=0)

    def _open(self, factor: Factor, depth: int) -> None:
        factor = underlying(factor)
        x = factor.tensor
        node = made_by(x, mul, contract)
        large = x.type.size >= _WORTH_A_SEARCH and depth < 4
        if not node or not large or scope_of(node) != scope_of(self.root):
            self.factors.append(factor)
        elif node.primitive is mul:
            for operand in node.inputs:
                self._open(labelled(operand, factor.axes), depth + 1)
        elif x.type.size > sum(operand.type.size for operand in node.inputs):
            self._open_contraction(node, factor, depth)
        else:
            self.factors.append(factor)

    def _open_contraction(self, node: Node[ContractParams], factor: Factor, depth: int) -> None:
        names = dict(zip(node.params.out, factor.axes, strict=True))
        names |= {label: next(self.fresh) for label in node.params.left if label not in names}
        left, right = ([names[a] for a in side] for side in (node.params.left, node.params.right))
        operands = operands_of(node.inputs[0], node.inputs[1], left, right)
        sizes = operands[0].sizes | operands[1].sizes
        self.sizes |= sizes
        if node not in self.opened:
            # It is only saved if its other users do without it too, so each counts a share.
            self.opened.add(node)
            size = node.output.type.size
            making = volume(sizes, sizes) + ELEMENT_COST * size
            self.cost_as_written += ELEMENT_COST * size + making / self._sharers(node.output)
        for operand in operands:
            self._open(operand, depth + 1)

    def _sharers(self, x: Symbol) -> int:
        views = (layout.reshape, layout.permute)
        users = self.users[x]
        return sum(self._sharers(u.output) if u and u.primitive in views else 1 for u in users)

    def steps(self) -> Iterator[tuple[int, int, tuple[Label, ...], int]]:
        """A good order: two positions in the list of factors, their product's labels, the cost."""
        import opt_einsum  # Slow to import, and only large graphs get here.

        groups = [factor.labels for factor in self.factors]
        sets, out = [frozenset(g) for g in groups], frozenset(self.out) & set(self.sizes)
        for pair in opt_einsum.paths.optimal(sets, out, self.sizes):
            first, second = sorted(pair)
            b, a = groups.pop(second), groups.pop(first)
            needed = {*self.out, *itertools.chain(*groups)}
            groups.append(tuple(label for label in dict.fromkeys(a + b) if label in needed))
            moved = sum(volume(labels, self.sizes) for labels in (a, b, groups[-1]))
            yield first, second, groups[-1], volume(a + b, self.sizes) + ELEMENT_COST * moved

    def rebuilt(self, values: Values) -> Tensor | None:
        """The same sum in a cheaper order, or None."""
        present = {label for factor in self.factors for label in factor.labels}
        if not self.opened or len(self.factors) > _MAX_FACTORS or present != set(self.sizes):
            return None
        steps = list(self.steps())
        if sum(step[-1] for step in steps) >= self.cost_as_written:
            return None
        factors = [f.rebuilt(values) for f in self.factors]
        for first, second, labels, _ in steps:
            b, a = factors.pop(second), factors.pop(first)
            factors.append(contracted(a, b, labels if factors else self.out))
        return aligned(summed(factors[0], self.out), self.out)


def reassociate(graph: Graph) -> Graph:
    """Sums over outer products without making them: sum((a x b)^2) = sum(a^2) sum(b^2)."""
    users = users_of(graph)

    def visit(node: Node, values: Values) -> Tensor | None:
        eligible = node.primitive in (contract, reduce_sum) and node.output.dtype.is_floating
        if not eligible or not may_fuse(scope_of(node)):
            return None
        return Network(node, users).rebuilt(values)

    def expands(node: Node) -> bool:
        size = node.output.type.size
        return size >= _WORTH_A_SEARCH and size > sum(x.type.size for x in node.inputs)

    worthwhile = any(node.primitive is contract and expands(node) for node in graph.nodes)
    return rewrite(graph, visit) if worthwhile else graph


class _Form(NamedTuple):
    """What must agree for two contractions in a sum to merge."""

    axes: tuple[Label | None, ...]  # The axis of the sum that each axis of the result becomes.
    params: ContractParams
    operands: tuple[TensorType, ...]


class _Sums:
    """Finds the sums of several contractions of one form."""

    def __init__(self, graph: Graph) -> None:
        self.users = users_of(graph)

    def _private(self, x: Symbol, scope: Scope | None) -> bool:
        return len(self.users[x]) == 1 and x.node is not None and scope_of(x.node) == scope

    def terms(self, root: Node) -> list[Symbol]:
        found, pending = [], list(root.inputs)
        while pending:
            x = pending.pop()
            inner = made_by(x, add)
            if inner and x.dims == root.output.dims and self._private(x, scope_of(root)):
                pending.extend(inner.inputs)
            else:
                found.append(x)
        return found

    def is_root(self, node: Node) -> bool:
        """Whether a node is the last addition of a sum that is large enough to look at."""
        if node.primitive is not add or node.output.type.size < _WORTH_A_SEARCH // 16:
            return False
        user = self.users[node.output][0]
        if user and user.primitive is add and user.output.dims == node.output.dims:
            is_inner = self._private(node.output, scope_of(user))
        else:
            is_inner = False
        return may_fuse(scope_of(node)) and not is_inner

    def form(self, term: Symbol, root: Node) -> tuple[_Form, Node] | None:
        """The form of a term that can merge, and the contraction behind it."""
        factor = underlying(labelled(term, range(len(root.output.dims))))
        node = made_by(factor.tensor, contract)
        if not node or not all(self._private(x, scope_of(root)) for x in (term, node.output)):
            return None
        # Stacking copies the operands, to save writing and reading the product.
        if sum(x.type.size for x in node.inputs) * 2 > node.output.type.size:
            return None
        return _Form(factor.axes, node.params, tuple(x.type for x in node.inputs)), node


def _stacked_contraction(form: _Form, nodes: list[Node], values: Values) -> Factor:
    axes, labels = form.axes, form.params
    x, y = (concat([insert_axes(values[n.inputs[i]], [0]) for n in nodes], 0) for i in (0, 1))
    return Factor(contract(x, y, ("term", *labels.left), ("term", *labels.right), labels.out), axes)


def merge_sums(graph: Graph) -> Graph:
    """Turns a sum of like contractions into one, whose operands are stacked along a summed axis."""
    sums = _Sums(graph)
    # The terms of each sum by their form, with the contraction behind those that have one.
    plans: dict[Node, dict[_Form | None, list[tuple[Symbol, Node | None]]]] = {}
    for root in filter(sums.is_root, graph.nodes):
        groups: dict[_Form | None, list[tuple[Symbol, Node | None]]] = {}
        for term in sums.terms(root):
            form, node = sums.form(term, root) or (None, None)
            groups.setdefault(form, []).append((term, node))
        if any(form and len(group) > 1 for form, group in groups.items()):
            plans[root] = groups

    def visit(node: Node, values: Values) -> Tensor | None:
        parts = []
        for form, group in plans.get(node, {}).items():
            if form and len(group) > 1:
                merged = _stacked_contraction(form, [inner for _, inner in group if inner], values)
                parts.append(aligned(merged, range(len(node.output.dims))))
            else:
                parts.extend(values[term] for term, _ in group)
        while len(parts) > 1:
            parts.append(add(parts.pop(), parts.pop()))
        return broadcast(parts[0], node.output.dims) if parts else None

    return rewrite(graph, visit) if plans else graph
