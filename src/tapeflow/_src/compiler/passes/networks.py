"""Sums over products of many factors: finding them in a graph, and ordering their steps.

Costs are in multiply-adds of a large matmul.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tapeflow._src.compiler.passes.factors import (
    ELEMENT_COST,
    Factor,
    Label,
    combined,
    contracted,
    labelled,
    operands_of,
    summed,
    underlying,
    volume,
)
from tapeflow._src.compiler.passes.matching import Users, elements, made_by, scope_of, uniform_value
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.templates.buckets import typical

MAX_FACTORS = 6  # The search for the best order of more would take too long.
_WORTH_A_SEARCH = 1 << 14  # Elements.
_MAX_DEPTH = 4  # Products inside products.

Read = Callable[[Factor], Factor]  # Gives the value to use for a factor of the old graph.


def expands(node: Node) -> bool:
    """Whether a node is a contraction whose result is large, and larger than its operands."""
    if node.primitive is not contract:
        return False
    size = elements(node.output)
    return bool(size >= _WORTH_A_SEARCH and size > sum(elements(x) for x in node.inputs))


def masked(factors: Sequence[Factor], mask: Factor) -> list[Factor]:
    """The factors, with zeros outside the mask in all that have its labels: 0 times NaN is NaN."""

    def apply(condition: Tensor, x: Tensor) -> Tensor:
        return select(condition, x, 0)

    return [combined(apply, mask, f) if set(mask.labels) <= set(f.labels) else f for f in factors]


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """A value of the graph, and the product, cast or mask that makes it, if that was opened."""

    value: Factor
    node: Node | None = None
    operands: tuple["Expression", ...] = ()
    mask: Factor | None = None
    inner: tuple[Label, ...] = ()  # The labels that a contraction sums over.

    def walk(self) -> Iterator["Expression"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    @property
    def leaves(self) -> list[Factor]:
        return [part.value for part in self.walk() if not part.node]

    @property
    def inner_labels(self) -> list[Label]:
        return [label for part in self.walk() for label in part.inner]

    def factors(self, read: Read) -> list[Factor]:
        """The factors whose product, summed over the inner labels, is the value."""
        if not self.node:
            return [read(self.value)]
        found = [factor for operand in self.operands for factor in operand.factors(read)]
        return masked(found, read(self.mask)) if self.mask else found

    def as_written(self, read: Read) -> Factor:
        """The value, by the steps and in the dtypes of the graph."""
        if not self.node:
            return read(self.value)
        first, *others = (operand.as_written(read) for operand in self.operands)
        if self.mask:
            return masked([first], read(self.mask))[0]
        if self.node.primitive is cast:
            return first.map(lambda x: cast(x, self.value.tensor.dtype))
        if self.node.primitive is mul:
            return combined(mul, first, *others)
        return contracted(first, others[0], self.value.labels)


class Network:
    """Opens the products that make large tensors among the operands of `root`."""

    def __init__(self, root: Node, users: Users) -> None:
        self.root, self.users = root, users
        self.sizes: dict[Label, int] = {}
        self.opened: set[Node] = set()  # The contractions.
        self.cost_of_opened = 0.0
        self._fresh = itertools.count(-1, -1)  # The labels of the graph are not negative.

    def fresh_label(self, size: int) -> Label:
        label = next(self._fresh)
        self.sizes[label] = size
        return label

    def open(self, factor: Factor, depth: int = 0) -> Expression:
        self.sizes |= factor.sizes
        factor = underlying(factor)
        x = factor.tensor
        node = made_by(x, mul, contract, cast, select)
        large = elements(x) >= _WORTH_A_SEARCH and depth < _MAX_DEPTH
        if not node or not large or scope_of(node) != scope_of(self.root):
            return Expression(factor)
        if node.primitive is mul:
            operands = [self.open(labelled(y, factor.axes), depth + 1) for y in node.inputs]
            return Expression(factor, node, tuple(operands))
        if node.primitive is contract:
            opens = expands(node)
            return self._open_contraction(node, factor, depth) if opens else Expression(factor)
        return self._open_wrapper(node, factor, depth) or Expression(factor)

    def _open_wrapper(self, node: Node, factor: Factor, depth: int) -> Expression | None:
        """Looks through a widening cast, or a mask along one axis, if a contraction is behind."""
        mask, source = None, node.inputs[0]
        if node.primitive is select:
            mask, source = underlying(labelled(source, factor.axes)), node.inputs[1]
            plain = uniform_value(node.inputs[2]) == 0 and source.dims == node.output.dims
            if not plain or len(mask.labels) > 1 or made_by(source, select):
                return None
        elif not source.dtype.is_floating or source.dtype.size >= node.output.dtype.size:
            return None
        inside = self.open(labelled(source, factor.axes), depth)
        if not any(part.node in self.opened for part in inside.walk()):
            return None
        if mask and not any(set(mask.labels) <= set(leaf.labels) for leaf in inside.leaves):
            return None
        return Expression(factor, node, (inside,), mask)

    def _open_contraction(
        self, node: Node[ContractParams], factor: Factor, depth: int
    ) -> Expression:
        params = node.params
        names = dict(zip(params.out, factor.axes, strict=True))
        pairs = zip(params.left, node.inputs[0].dims, strict=True)
        inner = {a: self.fresh_label(size) for a, size in pairs if a not in names and size != 1}
        left, right = ([inner.get(a, names.get(a)) for a in s] for s in (params.left, params.right))
        a, b = operands_of(node.inputs[0], node.inputs[1], left, right)
        if node not in self.opened:
            # It is only saved if its other users do without it too, so each counts a share.
            self.opened.add(node)
            sizes, size = a.sizes | b.sizes, elements(node.output)
            making = volume(sizes, sizes) + ELEMENT_COST * size
            self.cost_of_opened += ELEMENT_COST * size + making / self._sharers(node.output)
        operands = self.open(a, depth + 1), self.open(b, depth + 1)
        return Expression(factor, node, operands, inner=tuple(inner.values()))

    def _sharers(self, x: Symbol) -> int:
        views = (layout.reshape, layout.permute)
        users = self.users[x]
        return sum(self._sharers(u.output) if u and u.primitive in views else 1 for u in users)


class _Step(NamedTuple):
    first: int  # Two positions in the list of factors, whose product goes to its end.
    second: int
    labels: tuple[Label, ...]
    cost: int


def _steps(factors: Sequence[Factor], out: Sequence[Label]) -> list[_Step]:
    sizes = {label: typical(size) for factor in factors for label, size in factor.sizes.items()}
    return _search(tuple(f.labels for f in factors), tuple(out), tuple(sizes.items()))


@functools.lru_cache(256)
def _search(
    factors: tuple[tuple[Label, ...], ...],
    out: tuple[Label, ...],
    extents: tuple[tuple[Label, int], ...],
) -> list[_Step]:
    import opt_einsum  # Slow to import, and only large graphs get here.

    groups, sizes, steps = list(factors), dict(extents), []
    search = opt_einsum.paths.optimal if len(groups) <= MAX_FACTORS else opt_einsum.paths.greedy
    for pair in search(list(map(frozenset, groups)), frozenset(out) & set(sizes), sizes):
        first, second = sorted(pair)
        b, a = groups.pop(second), groups.pop(first)
        needed = {*out, *itertools.chain(*groups)}
        groups.append(tuple(label for label in dict.fromkeys(a + b) if label in needed))
        moved = sum(volume(labels, sizes) for labels in (a, b, groups[-1]))
        steps.append(_Step(first, second, groups[-1], volume(a + b, sizes) + ELEMENT_COST * moved))
    return steps


def product_cost(factors: Sequence[Factor], out: Sequence[Label]) -> int:
    return sum(step.cost for step in _steps(factors, out))


def product(factors: Sequence[Factor], out: Sequence[Label]) -> Factor:
    """The product of two or more factors, summed down to `out`, in a cheap order."""
    left = list(factors)
    for step in _steps(factors, out):
        b, a = left.pop(step.second), left.pop(step.first)
        left.append(contracted(a, b, step.labels if left else out))
    return summed(left[0], out)
