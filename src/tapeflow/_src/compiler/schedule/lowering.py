"""Lowering a graph to stores, matmuls and opaque steps, with everything pointwise inlined."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tapeflow._src.compiler.schedule import access as accesses
from tapeflow._src.compiler.schedule.access import (
    VIEWS,
    Access,
    access,
    in_order,
    row_major,
    through,
)
from tapeflow._src.compiler.schedule.steps import (
    Apply,
    Buffer,
    Checked,
    Const,
    Index,
    Load,
    Matmul,
    Message,
    Opaque,
    Place,
    Store,
    Take,
    Term,
)
from tapeflow._src.compiler.schedule.storage import Cost, choose_stored, is_pointwise
from tapeflow._src.ir.graph import Graph, Node, Rules, Symbol
from tapeflow._src.ir.sizes import Dims, replace
from tapeflow._src.primitives import layout, reductions
from tapeflow._src.primitives.arithmetic import maximum, minimum, mul
from tapeflow._src.primitives.constants import constant, iota, size_constant
from tapeflow._src.primitives.contraction import ContractParams, contract, widening_contract
from tapeflow._src.primitives.elementwise import Elementwise, add
from tapeflow._src.primitives.indexing import (
    GatherParams,
    ScatterParams,
    gather,
    out_of_range,
    scatter,
)
from tapeflow._src.primitives.windows import OverlapParams, overlap_add
from tapeflow._src.templates.buckets import typical

# The elementwise primitive by which each reduction, and each kind of scatter, joins values.
REDUCTIONS: dict[Rules, Elementwise] = {
    reductions.reduce_sum: add,
    reductions.reduce_prod: mul,
    reductions.reduce_max: maximum,
    reductions.reduce_min: minimum,
}
_SCATTERS = {"add": add, "max": maximum, "min": minimum, "set": None}
_FILL_WHOLE = 1 << 15  # Elements. Up to here, one fill is quicker than one for each margin.

Item = Store | Matmul | Opaque


class _Domain:
    """Builds the terms of one store."""

    def __init__(self, lowering: "Lowering", node: Node, dims: Sequence[int]) -> None:
        self.lowering, self.node, self.dims = lowering, node, dims
        self.size = math.prod(dims)
        self.whole, self.cuts = in_order(self.size), frozenset([1, self.size])
        self.loads: list[Place] = []
        self.cost = 0
        self.terms: dict[tuple[Symbol, Access], Term] = {}

    def strided(self, strides: Sequence[int], offset: int = 0) -> Access:
        """An access along the domain's own axes. Ask for these before any term."""
        result = access(offset, zip(self.dims, strides, strict=True))
        self.cuts |= result.cuts
        return result

    def load(self, place: Place) -> Load:
        self.loads.append(place)
        self.cost += 1
        return Load(place)

    def _admit(self, at: Access | None) -> Access | None:
        """The access, unless it would not nest with the domain's others."""
        if at is None or len(at.runs) == 1 or (cuts := at.cuts) <= self.cuts:
            return at
        if not accesses.nest(cuts := cuts | self.cuts):
            return None
        self.cuts = cuts
        return at

    def term(self, x: Symbol, at: Access | None = None) -> Term:
        """The elements of `x` at an access: computed in place if possible, or else loaded."""
        at = at or self.whole
        if (found := self.terms.get((x, at))) is None:
            found = None if x in self.lowering.stored else self.computed(x, at)
            found = self.terms[x, at] = found or self.load(Place(self.lowering.buffer(x), at))
        return found

    def computed(self, x: Symbol, at: Access) -> Term | None:
        """The term for a pointwise node, or None if its operands cannot be reached affinely."""
        node, lowering = x.node, self.lowering
        assert node, "the inputs of a graph are stored"
        primitive = node.primitive
        if primitive is constant:
            return Const(node.params.value.array.ravel()[0], x.dtype)
        if primitive is iota:
            return Index(at, x.dtype)
        if primitive is size_constant:
            return Index(access(node.params.size, [(self.size, 0)]), x.dtype)
        if primitive in VIEWS:
            inner = self._admit(lowering.through_view(at, node))
            return inner and self.term(node.inputs[0], inner)
        dims, places = x.dims, []
        for y in node.inputs:
            own = y.dims
            places.append(at if own == dims else self._admit(lowering.spread(at, dims, own)))
        if None in places:
            return None
        self.cost += lowering.costs[node] or 0
        assert isinstance(primitive, Elementwise)
        return Apply(primitive, tuple(map(self.term, node.inputs, places)), x.dtype)

    def store(
        self,
        term: Term,
        place: Place,
        combine: Elementwise | None = None,
        neutral: np.generic | None = None,
        ordered: bool = False,
    ) -> Store:
        size, cuts, loads, cost = self.size, self.cuts, self.loads, self.cost + 1
        return Store(self.node, size, cuts, term, place, loads, cost, combine, neutral, ordered)


def _through_broadcast(at: Access, dims: Dims, operand: Dims) -> Access | None:
    return through(at, dims, 0, accesses.broadcast_strides(operand, len(dims)))


class Lowering:
    """Turns the nodes whose results need a buffer into items, and gives out those buffers."""

    def __init__(self, graph: Graph, cost: Cost) -> None:
        self.graph, self.costs = graph, {node: cost(node) for node in graph.nodes}
        self.stored = choose_stored(graph, self.costs.__getitem__)
        self.buffers: dict[Symbol, Buffer] = {}
        # These rest on the guards of symbolic sizes, so they last for one graph only.
        self.spread = functools.cache(_through_broadcast)
        self._views: dict[Hashable, Access | None] = {}

    def through_view(self, at: Access, view: Node) -> Access | None:
        key = at, view.primitive, view.inputs[0].type, view.params
        if key not in self._views:
            self._views[key] = through(at, view.output.dims, *accesses.view_of(view))
        return self._views[key]

    def buffer(self, x: Symbol) -> Buffer:
        """The buffer of a value, which from now on has to be written."""
        while x.node and x.node.primitive is layout.reshape:
            x = x.node.inputs[0]
        if x not in self.buffers:
            known = x.node.params.value.array if x.node and x.node.primitive is constant else None
            self.buffers[x] = Buffer(x.dtype, x.type.size, known)
            self.stored.add(x)
        return self.buffers[x]

    def run(self) -> tuple[list[Buffer], list[Item], list[Buffer]]:
        """Goes backwards, because lowering a reader decides what it needs in memory."""
        outputs = list(map(self.buffer, self.graph.outputs))
        items: list[Item] = []
        buffered = self.buffers.keys()
        for node in reversed(self.graph.nodes):
            wanted = node.effectful or not buffered.isdisjoint(node.outputs)
            if wanted and node.primitive is not constant:
                items.extend(reversed(self._lower(node)))
        return list(map(self.buffer, self.graph.inputs)), items[::-1], outputs

    def _lower(self, node: Node) -> Sequence[Item]:
        if self.costs[node] is None:
            reads = list(map(self.buffer, node.inputs))
            writes = list(map(self.buffer, node.outputs))
            return [Opaque(node, reads, writes)]
        if node.output.type.size == 0:
            return []
        if is_pointwise(node):
            return _pointwise(self, node)
        return LOWERINGS[node.primitive](self, node)

    def copy(
        self,
        node: Node,
        x: Symbol,
        offset: int,
        strides: Sequence[int],
        combine: Elementwise | None = None,
        neutral: np.generic | None = None,
        ordered: bool = False,
    ) -> list[Item]:
        """Stores `x` into the result of `node`. The last three arguments are those of `Store`."""
        if x.type.size == 0:
            return []
        domain = _Domain(self, node, x.dims)
        place = Place(self.buffer(node.output), domain.strided(strides, offset))
        return [domain.store(domain.term(x), place, combine, neutral, ordered)]

    def fill(
        self, node: Node, value: ArrayLike, dims: Sequence[int] = (), starts: Sequence[int] = ()
    ) -> list[Item]:
        """Stores a constant in the result of `node`, or in a region of it."""
        y = node.output
        domain = _Domain(self, node, dims or y.dims)
        offset, strides = accesses.placement(y.dims, starts or [0] * len(y.dims), [1] * len(y.dims))
        place = Place(self.buffer(y), domain.strided(strides, offset))
        term = Const(np.asarray(value).astype(y.dtype.numpy).flat[0], y.dtype)
        return [domain.store(term, place)] if domain.size else []


def _pointwise(lowering: Lowering, node: Node) -> list[Item]:
    y = node.output
    domain = _Domain(lowering, node, y.dims)
    term = domain.computed(y, domain.whole)
    assert term, "a node can always reach its operands along its own axes"
    return [domain.store(term, Place(lowering.buffer(y), domain.whole))]


def _reduce(lowering: Lowering, node: Node[reductions.ReduceParams]) -> list[Item]:
    x, axes = node.inputs[0], node.params.axes
    assert isinstance(node.primitive, reductions.Reduction)
    neutral = np.asarray(node.primitive.neutral(x.dtype)).astype(x.dtype.numpy).flat[0]
    if x.type.size == 0:
        return lowering.fill(node, neutral)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.dims)]
    strides = accesses.broadcast_strides(kept, len(kept))
    return lowering.copy(node, x, 0, strides, combine=REDUCTIONS[node.primitive], neutral=neutral)


def _concat(lowering: Lowering, node: Node[layout.AxisParams]) -> list[Item]:
    axis, strides = node.params.axis, row_major(node.output.dims)
    items, start = [], 0
    for part in node.inputs:
        items += lowering.copy(node, part, start * strides[axis], strides)
        start += part.dims[axis]
    return items


def _pad(lowering: Lowering, node: Node[layout.PadParams]) -> list[Item]:
    """Fills the whole result, or only its margins if it is large, and copies the operand in."""
    x, params = node.inputs[0], node.params
    dims, starts, steps, fill = params.dims, params.starts, params.steps, params.fill
    whole = typical(node.output.type.size) <= _FILL_WHOLE or set(steps) != {1}
    items = lowering.fill(node, fill) if whole else []
    for axis in range(0 if whole else len(dims)):
        end = starts[axis] + x.dims[axis]
        for start, length in ((0, starts[axis]), (end, dims[axis] - end)):
            region = (*x.dims[:axis], length, *dims[axis + 1 :])
            corner = (*starts[:axis], start, *[0] * (len(dims) - axis - 1))
            items += lowering.fill(node, fill, region, corner)
    return items + lowering.copy(node, x, *accesses.placement(dims, starts, steps), ordered=whole)


def _overlap_add(lowering: Lowering, node: Node[OverlapParams]) -> list[Item]:
    x, window, y = node.inputs[0], node.params.window, node.output
    strides = accesses.window_strides(y.dims, window)
    overlaps = any(span > stride for span, stride in zip(window.spans, window.strides, strict=True))
    if not overlaps and x.type.size == y.type.size:
        return lowering.copy(node, x, 0, strides)
    combine = add if overlaps else None
    return lowering.fill(node, 0) + lowering.copy(
        node, x, 0, strides, combine=combine, ordered=True
    )


def _indexed(
    domain: _Domain, node: Node[GatherParams] | Node[ScatterParams], buffer: Buffer
) -> Place:
    """The element of the table that each point of a gather or scatter refers to."""
    (table, indices), axis, batch = node.inputs[:2], node.params.axis, node.params.batch
    strides, own = row_major(table.dims), row_major(indices.dims)
    base = domain.strided(replace(strides, axis, *[0] * (len(own) - batch)))
    after = len(strides) - axis - 1
    at = domain.strided([*own[:batch], *[0] * (axis - batch), *own[batch:], *[0] * after])
    message = Message(
        out_of_range(["{}"] * len(strides), node.params), (table.dims[axis], *table.dims)
    )
    index = Checked(domain.term(indices, at), table.dims[axis], message)
    return Place(buffer, base, index, strides[axis])


def _gather(lowering: Lowering, node: Node[GatherParams]) -> list[Item]:
    y = node.output
    domain = _Domain(lowering, node, y.dims)
    term = domain.load(_indexed(domain, node, lowering.buffer(node.inputs[0])))
    return [domain.store(term, Place(lowering.buffer(y), in_order(y.type.size)))]


def _scatter(lowering: Lowering, node: Node[ScatterParams]) -> list[Item]:
    (table, _, updates), result = node.inputs, lowering.buffer(node.output)
    items: list[Item] = []
    if updates.type.size:
        domain = _Domain(lowering, node, updates.dims)
        place, combine = _indexed(domain, node, result), _SCATTERS[node.params.how]
        items.append(domain.store(domain.term(updates), place, combine=combine, ordered=True))
    if table in lowering.stored:
        return [Take(node, [lowering.buffer(table)], [result]), *items]
    return lowering.copy(node, table, 0, row_major(table.dims)) + items


@functools.lru_cache(1024)
def _product_domain(
    params: ContractParams, *shapes: Dims
) -> tuple[list[int], frozenset[int], list[Access]]:
    """The axes of a contraction, their cuts, and the access to each operand and to the result."""
    labelled = list(zip((params.left, params.right, params.out), shapes, strict=True))
    sizes = {a: n for labels, dims in labelled for a, n in zip(labels, dims, strict=True)}
    order = list(dict.fromkeys([*params.out, *params.left]))
    found = []
    for labels, dims in labelled:
        stride = dict(zip(labels, row_major(dims), strict=True))
        found.append(access(0, [(sizes[label], stride.get(label, 0)) for label in order]))
    cuts = found[0].cuts | found[1].cuts | found[2].cuts
    return [sizes[label] for label in order], cuts, found


def _contract(lowering: Lowering, node: Node[ContractParams]) -> list[Item]:
    (left, right), out = node.inputs, node.output
    dims, cuts, at = _product_domain(node.params, left.dims, right.dims, out.dims)
    domain = _Domain(lowering, node, dims)
    domain.cuts |= cuts
    x, y = domain.term(left, at[0]), domain.term(right, at[1])
    assert isinstance(x, Load) and isinstance(y, Load), "operands are views of stored values"
    return [Matmul(node, domain.cuts, x.place, y.place, Place(lowering.buffer(out), at[2]))]


# Every primitive that kernels compute, beside the pointwise ones.
LOWERINGS: dict[Rules, Callable[[Lowering, Node], list[Item]]] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    layout.concat: _concat,
    layout.pad: _pad,
    overlap_add: _overlap_add,
    gather: _gather,
    scatter: _scatter,
    contract: _contract,
    widening_contract: _contract,
}
