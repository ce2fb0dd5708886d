"""A reshape that makes rows a little longer or shorter, as the relative shift of attention does.

Each new row draws on only a few old ones, so it is a gather within each of those.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tapeflow._src.compiler.blocking.excerpts import index
from tapeflow._src.compiler.blocking.seeds import FEW
from tapeflow._src.compiler.blocking.untangling.matrices import Matrices
from tapeflow._src.compiler.blocking.untangling.moves import along, clipped, moved
from tapeflow._src.compiler.passes.rewriting import Values
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.symbolic_sizes import quotient as ratio
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    less,
    less_equal,
    mul,
    sub,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import add, select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.templates.buckets import typical

_REACH = 2  # How many rows up or down a reshape may take an element.


class _Run(NamedTuple):
    """A matrix that is read in row-major order from an offset. Outside `span` it reads zeros."""

    source: Symbol
    rows: int
    width: int
    offset: int
    span: tuple[int, int]  # Of the positions in the result.


def _runs(result: Symbol, axis: int) -> Iterator[_Run]:
    """The values above some reshapes, slices and pads that an axis and the next are a run of."""
    outer, inner = math.prod(result.dims[:axis]), math.prod(result.dims[axis + 2 :])
    x, offset, first, last = result, 0, 0, result.dims[axis] * result.dims[axis + 1]
    while (node := x.node) and node.primitive in (layout.reshape, layout.slice, layout.pad):
        new, (x,) = x.dims, node.inputs
        if node.primitive is not layout.reshape:
            changed = [a for a, n in enumerate(new) if n != x.dims[a] or node.params.steps[a] != 1]
            if len(changed) != 1 or node.params.steps[a := changed[0]] != 1:
                return
            unit = ratio(math.prod(new[a + 1 :]), inner)
            if unit is None or math.prod(new[:a]) != outer or any(node.params[3:]):
                return
            offset += (1 if node.primitive is layout.slice else -1) * node.params.starts[a] * unit
            first, last = max(first, -offset), min(last, x.dims[a] * unit - offset)
        for a in range(len(x.dims) - 1):
            if (math.prod(x.dims[:a]), math.prod(x.dims[a + 2 :])) == (outer, inner):
                yield _Run(x, x.dims[a], x.dims[a + 1], offset, (first, last))


def _distances(run: _Run, rows: int, width: int) -> list[int]:
    """How many rows down a result of this shape may find its elements, unless that is far."""
    if min(map(typical, (rows, width, run.rows, run.width))) < FEW:  # Such as heads.
        return []
    drift = (rows - 1) * (width - run.width)
    low, high = run.offset + min(drift, 0), run.offset + max(drift, 0) + width
    if width == run.width or low < -_REACH * run.width or high > (_REACH + 1) * run.width:
        return []
    return [
        k for k in range(-_REACH, _REACH + 1) if low < (k + 1) * run.width and k * run.width < high
    ]


def _from_near_rows(
    matrices: Matrices, x: Tensor, run: _Run, dims: Dims, axis: int
) -> Tensor | None:
    (rows, width), after = dims[axis : axis + 2], (1,) * (len(dims) - axis - 2)
    x = layout.reshape(x, (*dims[:axis], run.rows, run.width, *dims[axis + 2 :]))
    down, across = iota(rows, dtypes.int64), iota(width, dtypes.int64)
    result = constant(0, x.dtype)
    for distance in _distances(run, rows, width):
        near = add(down, index(distance))
        if (source := moved(matrices, x, axis, clipped(near, run.rows))) is None:
            return None
        corner = mul(near, index(run.width))  # Of each row of the source, in row-major order.
        start = sub(add(mul(down, index(width)), index(run.offset)), corner)
        first, last = (
            clipped(sub(index(end + run.offset), corner), run.width + 1) for end in run.span
        )
        columns = add(along(start, 0, 2), across)
        inside = bitwise_and(
            less_equal(along(first, 0, 2), columns), less(columns, along(last, 0, 2))
        )
        columns = layout.broadcast(clipped(columns, run.width), dims[: axis + 2])
        picked = gather(source, columns, axis + 1, axis + 1)
        result = select(layout.reshape(inside, (rows, width, *after)), picked, result)
    return result


def rewrapped(matrices: Matrices, result: Symbol, values: Values) -> Tensor | None:
    for axis in range(len(result.dims) - 1):
        rows, width = result.dims[axis : axis + 2]
        if runs := [r for r in _runs(result, axis) if _distances(r, rows, width)]:
            return _from_near_rows(matrices, values[runs[-1].source], runs[-1], result.dims, axis)
    return None
