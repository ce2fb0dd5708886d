"""A slice, a pad, a join or a gather of a matrix, as that matrix of operands that were moved."""

import graphlib
from collections.abc import Sequence

from tapeflow._src.compiler.blocking.excerpts import Excerpt, index
from tapeflow._src.compiler.blocking.marks import OUTPUT, Counts, Mark, Part, follow
from tapeflow._src.compiler.blocking.untangling.matrices import Matrices
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.sizes import replace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    equal,
    maximum,
    minimum,
    mul,
    quotient,
    sub,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import add, select

_MOST_NODES = 1000  # That are made again for one move. Each move in a row may double them.


def clipped(positions: Tensor, count: int) -> Tensor:
    return minimum(maximum(positions, 0), index(count - 1))


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return layout.reshape(vector, (*vector.dims, *[1] * (rank - axis - 1)))


def _ancestry(matrices: Matrices, root: Part, counts: Counts) -> dict[Part, list[Part]] | None:
    """The large parts that `root` is made of, with their operands. None if one needs them whole."""
    operands: dict[Part, list[Part]] = {}
    pending = [root]
    while pending:
        part = pending.pop()
        node = part.value.node
        if part in operands or not part.marks or not matrices.is_large(part.value):
            continue
        if node and node.primitive is not constant:
            followed = follow(node, OUTPUT, part, counts) if matrices.can_repeat(node) else None
            if not followed or followed.whole or len(operands) > _MOST_NODES:
                return None
            operands[part] = followed.parts[:OUTPUT]
            pending += operands[part]
    return operands


def remade(
    matrices: Matrices, x: Tensor, marks: tuple[Mark, ...], excerpt: Excerpt
) -> Tensor | None:
    """An excerpt of `x`, from those of the small values that it is made of."""
    assert isinstance(x, Symbol)
    root, values = Part(x, marks), dict[Part, Tensor]()
    if (operands := _ancestry(matrices, root, excerpt.counts)) is None:
        return None
    for part in graphlib.TopologicalSorter({root: [], **operands}).static_order():
        if part in operands and (node := part.value.node):
            values[part] = excerpt.again(node, part, [values[x] for x in operands[part]])
        else:
            values[part] = excerpt.taken(part)
    return values[root]


def moved(matrices: Matrices, x: Tensor, axis: int, positions: Tensor) -> Tensor | None:
    """Like a gather. An axis of one position is left to be broadcast."""
    if x.dims[axis] == 1:
        return x
    return remade(matrices, x, (Mark(0, axis, 1),), Excerpt({0: x.dims[axis]}, {0: positions}))


def progression(count: int, start: int, step: int) -> Tensor:
    return add(mul(iota(count, dtypes.int64), index(step)), index(start))


def _placed(
    matrices: Matrices,
    x: Tensor,
    axis: int,
    length: int,
    start: int,
    step: int,
    elsewhere: Tensor | complex,
) -> Tensor | None:
    """`x` from `start` on in an axis of that length."""
    offsets = sub(iota(length, dtypes.int64), index(start))
    positions = clipped(quotient(offsets, index(step)), x.dims[axis])
    inside = along(equal(mul(positions, index(step)), offsets), axis, len(x.dims))
    if (found := moved(matrices, x, axis, positions)) is None:
        return None
    return layout.broadcast(select(inside, found, elsewhere), replace(x.dims, axis, length))


def resized(matrices: Matrices, node: Node, x: Tensor) -> Tensor | None:
    """A slice or a pad, which is left to act along the axes that cannot be moved."""
    params, given = node.params, x
    starts, steps = list(params.starts), list(params.steps)
    for axis, (length, start, step) in enumerate(zip(*params[:3], strict=True)):
        if length == x.dims[axis] and step == 1:
            continue
        if node.primitive is layout.pad:
            found = _placed(matrices, x, axis, length, start, step, params.fill)
        else:
            found = moved(matrices, x, axis, progression(length, start, step))
        if found is not None:
            x, starts[axis], steps[axis] = found, 0, 1
    if x is given:
        return None
    if node.primitive is layout.pad:
        return layout.pad(x, params.dims, starts, steps, params.fill)
    return layout.slice(x, params.dims, starts, steps)


def joined(matrices: Matrices, node: Node, pieces: Sequence[Tensor]) -> Tensor | None:
    axis, start = node.params.axis, 0
    result: Tensor | None = constant(0, node.output.dtype)
    for piece in pieces:
        if result is not None and piece.dims[axis] != 0:
            result = _placed(matrices, piece, axis, node.output.dims[axis], start, 1, result)
        start += piece.dims[axis]
    return result
