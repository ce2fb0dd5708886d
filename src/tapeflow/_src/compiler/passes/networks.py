"""Finding, in a graph, the sums of products that make a large tensor from small ones.

Costs are in multiply-adds of a large matmul.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterator, Sequence

from tapeflow._src.compiler.passes.factors import (
    ELEMENT_COST,
    Factor,
    Label,
    combined,
    contracted,
    labelled,
    operands_of,
    underlying,
    volume,
)
from tapeflow._src.compiler.passes.matching import Users, elements, made_by, scope_of, uniform_value
from tapeflow._src.compiler.passes.monomials import Monomial, OneHot, masked
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import ScatterParams, scatter
from tapeflow._src.primitives.windows import windows

_WORTH_A_SEARCH = 1 << 14  # Elements.
_MAX_DEPTH = 4  # Products inside products.
_MAX_ADDITIONS = 4  # In a sum that is squared term by term, which takes a product for each pair.
VIEWS = (layout.reshape, layout.permute, layout.broadcast, layout.slice, windows)

Read = Callable[[Factor], Factor]  # Gives the value to use for a factor of the old graph.


def stored_elements(x: Tensor) -> int:
    """The size of `x`, or of what it is a view of if that is less."""
    node = made_by(x, *VIEWS)
    return min(elements(x), stored_elements(node.inputs[0])) if node else elements(x)


def _is_batched(node: Node[ContractParams]) -> bool:
    return not set(node.params.out).isdisjoint(set(node.params.left) & set(node.params.right))


def expands(node: Node) -> bool:
    """Whether a contraction, or a batch of scatters, makes a large result from smaller operands."""
    if node.primitive is contract:
        given = sum(map(stored_elements if _is_batched(node) else elements, node.inputs))
    elif node.primitive is scatter and node.params.how == "add" and node.params.axis:
        given = 2 * elements(node.inputs[2])
    else:
        return False
    size = elements(node.output)
    return bool(size >= _WORTH_A_SEARCH and size > given)


def additions_of(x: Tensor, room: int = _MAX_ADDITIONS) -> list[Node] | None:
    """The additions and scatters by which `x` sums batches of large products, if it does.

    The gradients of a weight that is used in several places are such a sum. It may also have terms
    that are much smaller, as that of weight decay is.
    """
    source = underlying(labelled(x, range(len(x.dims)))).tensor
    node = made_by(source, add, scatter, contract)
    if not node or (node.primitive is not add and not expands(node)):
        return None
    if node.primitive is contract:
        return [] if _is_batched(node) else None
    if not room or elements(source) < _WORTH_A_SEARCH:
        return None
    found = [node]
    for term in node.inputs if node.primitive is add else node.inputs[:1]:
        if 2 * stored_elements(term) > elements(source):
            below = additions_of(term, room - len(found))
            if below is None:
                return None
            found += below
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """A value of the graph, and the node that makes it, if that was opened.

    That is a product, a cast, a mask, an addition, or a scatter. The operands of a scatter are its
    rows, and then its table unless that is zero.
    """

    value: Factor
    node: Node | None = None
    operands: tuple["Expression", ...] = ()
    mask: Factor | None = None
    inner: tuple[Label, ...] = ()  # The labels that a contraction or a scatter sums over.
    one_hot: OneHot | None = None  # Of a scatter.

    @property
    def adds(self) -> bool:
        return self.node is not None and self.node.primitive in (add, scatter)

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

    def monomials(self, read: Read, masking: bool = True) -> list[Monomial]:
        """The products that add up to the value, once summed over their inner labels."""
        if not self.node:
            return [Monomial((read(self.value),))]
        parts = [operand.monomials(read, masking) for operand in self.operands]
        if self.one_hot:
            parts[0] = [self._scattered(read(self.operands[0].value), read)]
        found = [m for part in parts for m in part] if self.adds else multiplied(parts)
        return [m.masked(read(self.mask)) for m in found] if self.mask and masking else found

    def _scattered(self, rows: Factor, read: Read) -> Monomial:
        assert self.one_hot
        return Monomial((rows,), (self.one_hot._replace(indices=read(self.one_hot.indices)),))

    def as_written(self, read: Read) -> Factor:
        """The value, by the steps and in the dtypes of the graph."""
        if not self.node:
            return read(self.value)
        first, *others = (operand.as_written(read) for operand in self.operands)
        if self.mask:
            return masked(first, read(self.mask))
        if self.one_hot:
            first = self._scattered(first, read).total(self.value.labels)
        if self.adds:
            return combined(add, first, *others) if others else first
        if self.node.primitive is cast:
            return first.map(lambda x: cast(x, self.value.tensor.dtype))
        if self.node.primitive is mul:
            return combined(mul, first, *others)
        return contracted(first, others[0], self.value.labels)


def multiplied(sums: Sequence[Sequence[Monomial]]) -> list[Monomial]:
    """The terms of a product of sums."""
    return [functools.reduce(Monomial.times, terms) for terms in itertools.product(*sums)]


class Network:
    """Opens the products that make large tensors among the operands of `root`.

    Of additions and scatters, it opens only those among `additions`.
    """

    def __init__(self, root: Node, users: Users, additions: Container[Node]) -> None:
        self.root, self.users, self.additions = root, users, additions
        self.sizes: dict[Label, int] = {}
        self.opened: set[Node] = set()  # The contractions, additions and scatters.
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
        node = made_by(x, mul, contract, cast, select, add, scatter)
        large = elements(x) >= _WORTH_A_SEARCH and depth < _MAX_DEPTH
        if not node or not large or scope_of(node) != scope_of(self.root):
            return Expression(factor)
        if node.primitive is mul:
            operands = [self.open(labelled(y, factor.axes), depth + 1) for y in node.inputs]
            return Expression(factor, node, tuple(operands))
        if node.primitive is contract:
            opens = expands(node)
            return self._open_contraction(node, factor, depth) if opens else Expression(factor)
        if node.primitive in (cast, select):
            return self._open_wrapper(node, factor, depth) or Expression(factor)
        if node not in self.additions:
            return Expression(factor)
        self._note_opened(node, 0)
        if node.primitive is scatter:
            return self._open_scatter(node, factor, depth)
        terms = [self.open(labelled(y, factor.axes), depth) for y in node.inputs]
        return Expression(factor, node, tuple(terms))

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
        sizes = a.sizes | b.sizes
        self._note_opened(node, volume(sizes, sizes))
        # The factors of a batch of products are activations and cotangents, which exist anyway.
        below = _MAX_DEPTH if _is_batched(node) else depth + 1
        operands = self.open(a, below), self.open(b, below)
        return Expression(factor, node, operands, inner=tuple(inner.values()))

    def _open_scatter(self, node: Node[ScatterParams], factor: Factor, depth: int) -> Expression:
        (table, indices, rows), axes = node.inputs, factor.axes
        axis, batch, label = node.params.axis, node.params.batch, factor.axes[node.params.axis]
        assert label is not None, "a scatter along an axis of size 1 does not expand"
        lookups = [None if size == 1 else self.fresh_label(size) for size in indices.dims[batch:]]
        one_hot = OneHot(labelled(indices, [*axes[:batch], *lookups]), label, table.dims[axis])
        operands = [Expression(labelled(rows, [*axes[:axis], *lookups, *axes[axis + 1 :]]))]
        if uniform_value(table) != 0:
            operands.append(self.open(labelled(table, axes), depth))
        inner = tuple(a for a in lookups if a is not None)
        return Expression(factor, node, tuple(operands), inner=inner, one_hot=one_hot)

    def _note_opened(self, node: Node, work: int) -> None:
        if node not in self.opened:
            # It is only saved if its other users do without it too, so each counts a share.
            self.opened.add(node)
            moving = ELEMENT_COST * elements(node.output)
            self.cost_of_opened += moving + (work + moving) / self._sharers(node.output)

    def _sharers(self, x: Symbol) -> int:
        count = 0
        for user in self.users[x]:
            views = user and user.primitive in (layout.reshape, layout.permute)
            count += self._sharers(user.output) if user and (views or user in self.additions) else 1
        return count
