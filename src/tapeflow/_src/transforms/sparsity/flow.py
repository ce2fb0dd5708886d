"""How sets flow through one primitive on tensors of known shapes.

The graph is that of a derivative, so the primitives that meet the seed are nearly all linear, and
of those there are few kinds. One that copies elements runs its own NumPy reference on the sets. One
that adds elements up is the transpose of such a copy, whose reference says where each one goes. A
product drops what meets a zero. Any other primitive connects every element with every other.
"""

import math
from collections.abc import Sequence

import numpy as np

from tapeflow._src.ir.graph import Node
from tapeflow._src.primitives import arithmetic, layout
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.cumulative import Cumulative, doublings
from tapeflow._src.primitives.effects import barrier
from tapeflow._src.primitives.elementwise import Elementwise, add, cast, select
from tapeflow._src.primitives.fourier import Fourier
from tapeflow._src.primitives.indexing import GatherParams, gather, scatter
from tapeflow._src.primitives.matrices import MatrixPrimitive
from tapeflow._src.primitives.reductions import Reduction, reduce_sum
from tapeflow._src.primitives.windows import WindowsParams, overlap_add, windows
from tapeflow._src.transforms.sparsity.facts import FREE, ZERO, Pool, TensorFacts, compact

_PRODUCTS = {arithmetic.mul, arithmetic.mul_no_nan, arithmetic.bitwise_and}
# These give zero where all their operands are.
_KEEP_ZEROS = {
    *(add, cast, arithmetic.sub, arithmetic.neg, arithmetic.conjugate, arithmetic.absolute),
    *(arithmetic.maximum, arithmetic.minimum, arithmetic.relu, arithmetic.bitwise_or),
}
_EXACT = {
    *_PRODUCTS,
    *_KEEP_ZEROS,
    *(select, gather, arithmetic.div, arithmetic.floor, arithmetic.ceil, arithmetic.round_even),
}


def copies(node: Node) -> bool:
    """Whether each element of the result is one of an operand, or a constant."""
    return isinstance(node.primitive, layout.Layout) or node.primitive in (windows, barrier)


def is_exact(node: Node) -> bool:
    """Whether back ends give the very bits of the reference, so that masks come out the same."""
    if not node.inputs or not any(y.dtype.differentiable for y in node.outputs):
        return True
    if any(y.dtype.is_complex for y in node.outputs):
        return copies(node) or node.primitive in (cast, select, gather, arithmetic.conjugate)
    overwrites = node.primitive is scatter and node.params.how != "add"
    return copies(node) or overwrites or node.primitive in _EXACT


def flow(pool: Pool, node: Node, operands: Sequence[TensorFacts]) -> list[np.ndarray] | None:
    """The sets of each result, in a shape that broadcasts to it. None if there is no rule."""
    primitive, sets = node.primitive, [x.sets for x in operands]
    if copies(node):
        return [_copied(node, sets)]
    if isinstance(primitive, Elementwise):
        return [_selected(pool, *operands) if primitive is select else _combined(pool, node, sets)]
    if isinstance(primitive, Reduction):
        axes = node.params.axes
        united = pool.reduce(sets[0], axes).squeeze(axes)
        return [united if primitive is reduce_sum else pool.unite(united, FREE)]
    if primitive is contract:
        return [_contracted(pool, node, *operands)]
    if primitive is gather and not operands[1].moves:
        return [_gathered(pool, node, *operands)]
    if primitive is scatter and not operands[1].moves:
        return [_scattered(pool, node, *operands)]
    if primitive is overlap_add:
        dims = node.params.dims
        places = windows.reference([numbered(dims)], WindowsParams(node.params.window))
        return [_added_at(pool, sets[0], np.asarray(places), dims)]
    if isinstance(primitive, Cumulative):
        return [_accumulated(pool, sets[0], node.params.axis)]
    if isinstance(primitive, MatrixPrimitive):
        return _by_example(pool, node, sets, sets[0].ndim - 2)
    if isinstance(primitive, Fourier):
        return _by_example(pool, node, sets, sets[0].ndim - len(node.params.lengths))
    return None


def _copied(node: Node, sets: Sequence[np.ndarray]) -> np.ndarray:
    params = node.params
    if node.primitive is layout.pad:
        params = params._replace(fill=FREE if params.fill else ZERO)
    return np.asarray(node.primitive.reference(sets, params))


def _combined(pool: Pool, node: Node, sets: Sequence[np.ndarray]) -> np.ndarray:
    united = pool.unite(*sets)
    if node.primitive in _KEEP_ZEROS:
        return united
    if node.primitive not in _PRODUCTS and node.primitive is not arithmetic.div:
        return pool.unite(united, FREE)
    for factor in map(compact, sets[:1] if node.primitive is arithmetic.div else sets):
        if not factor.all():
            united = np.where(factor == ZERO, ZERO, united)
    return united


def _selected(pool: Pool, mask: TensorFacts, chosen: TensorFacts, other: TensorFacts) -> np.ndarray:
    if mask.value is not None:
        return np.where(compact(mask.value), compact(chosen.sets), compact(other.sets))
    condition = compact(mask.sets)
    possible = np.where(condition == ZERO, ZERO, compact(chosen.sets))
    return pool.unite(possible, other.sets, condition if mask.moves else ZERO)


def numbered(dims: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(dims), dtype=np.int32).reshape(dims)


def _added_at(pool: Pool, sets: np.ndarray, places: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    """The sets of a sum of shape `dims`, in which each element goes to its flat place."""
    table = np.broadcast_to(sets, places.shape).reshape(1, places.size)
    return pool.route(table, np.arange(places.size), places, math.prod(dims)).reshape(dims)


def _gathered(pool: Pool, node: Node, table: TensorFacts, index: TensorFacts) -> np.ndarray:
    if index.value is not None:
        return np.asarray(gather.reference([table.sets, index.value], node.params))
    # An index that is not known reads the union along the axis.
    axis, batch = node.params.axis, node.params.batch
    united = pool.reduce(table.sets, [axis])
    return united.reshape(
        united.shape[:axis] + (1,) * (index.sets.ndim - batch) + united.shape[axis + 1 :]
    )


def _scattered(
    pool: Pool, node: Node, table: TensorFacts, index: TensorFacts, updates: TensorFacts
) -> np.ndarray:
    axis, batch, dims = node.params.axis, node.params.batch, table.sets.shape
    if index.value is None:
        spread = range(axis, axis + index.sets.ndim - batch)
        united = pool.reduce(updates.sets, spread).squeeze(tuple(spread))
        return pool.unite(table.sets, np.expand_dims(united, axis))
    if node.params.how == "set":
        return np.asarray(scatter.reference([table.sets, index.value, updates.sets], node.params))
    places = gather.reference([numbered(dims), index.value], GatherParams(axis, batch))
    return pool.unite(table.sets, _added_at(pool, updates.sets, np.asarray(places), dims))


def _contracted(pool: Pool, node: Node, x: TensorFacts, y: TensorFacts) -> np.ndarray:
    left, right, out = node.params
    # A side without the seed only says where the product is zero, which the other side shows too.
    from_left = x.moves or not (y.moves or compact(x.sets).all())
    sides = [_through(pool, x.sets, left, y.sets, right, out)] if from_left else []
    if y.moves or not from_left:
        sides.append(_through(pool, y.sets, right, x.sets, left, out))
    return pool.unite(*sides)


def _through(
    pool: Pool,
    sets: np.ndarray,
    own: Sequence[int],
    factor: np.ndarray,
    other: Sequence[int],
    out: Sequence[int],
) -> np.ndarray:
    """The sets of one operand of a contraction, as they pass the nonzero elements of the other."""
    size = dict(zip([*own, *other], sets.shape + factor.shape, strict=True))
    shared, summed = [a for a in own if a in other and a in out], [a for a in own if a not in out]
    rows, columns = [a for a in own if a not in other], [a for a in other if a not in own]

    def grouped(array: np.ndarray, labels: Sequence[int], *groups: Sequence[int]) -> np.ndarray:
        order = [labels.index(a) for group in groups for a in group]
        return array.transpose(order).reshape([math.prod(size[a] for a in g) for g in groups])

    if compact(factor).all():
        united = pool.reduce(sets, [own.index(a) for a in summed])
        united = united.reshape(united.shape + (1,) * len(columns))
        labels = [*own, *columns]
        united = united.transpose([labels.index(a) for a in (*out, *summed)])
        return united.reshape(united.shape[: len(out)])
    mask = grouped(factor, other, shared, summed, columns)
    (batch, inner, column), (batches, depth, width) = np.nonzero(mask), mask.shape
    table = grouped(sets, own, rows, [*shared, *summed])
    united = pool.route(table, batch * depth + inner, batch * width + column, batches * width)
    labels = [*rows, *shared, *columns]
    return united.reshape([size[a] for a in labels]).transpose([labels.index(a) for a in out])


def _accumulated(pool: Pool, sets: np.ndarray, axis: int) -> np.ndarray:
    running = np.moveaxis(sets, axis, 0).copy()
    for steps in doublings(len(running)):
        running[steps:] = pool.unite(running[steps:], running[:-steps])
    return np.moveaxis(pool.unite(running, np.full(running.shape, FREE)), 0, axis)


def _by_example(pool: Pool, node: Node, sets: Sequence[np.ndarray], rank: int) -> list[np.ndarray]:
    """For a primitive that is dense, but works on each position of its first `rank` axes alone."""
    parts = [pool.reduce(x, range(rank, x.ndim)) for x in sets]
    united = pool.unite(FREE, *(x.reshape(x.shape[:rank]) for x in parts))
    return [united.reshape(united.shape + (1,) * (len(y.dims) - rank)) for y in node.outputs]
