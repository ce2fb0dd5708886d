"""Affine accesses: where each point of a kernel's domain falls in a row-major tensor.

A domain is only a count of points. An access cuts it into nested runs of its own, so a reshape
costs nothing, and two accesses can share a kernel whenever their cuts nest.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.symbolic_sizes import quotient
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.windows import Window, windows
from tapeflow._src.templates.buckets import by_nesting

VIEWS = frozenset([layout.reshape, layout.broadcast, layout.permute, layout.slice, windows])

# A long program asks about a few shapes again and again. These answers never rest on a guard.
_memoized = functools.lru_cache(4096)
Runs = tuple[tuple[int, int], ...]


class Access(NamedTuple):
    offset: int
    runs: Runs  # (extent, stride), outermost first, as few as possible.

    @property
    def cuts(self) -> frozenset[int]:
        """The number of points inside each run and the ones nested in it."""
        return _cuts_of_runs(self.runs)

    @property
    def size(self) -> int:
        """The number of points in its domain."""
        return math.prod(extent for extent, _ in self.runs)

    def strides(self, extents: Sequence[int]) -> tuple[int, ...]:
        """The stride along each axis of a domain that has at least this access's cuts."""
        return _strides(self.runs, tuple(extents))


@_memoized
def _cuts_of_runs(runs: Runs) -> frozenset[int]:
    return cuts_of([extent for extent, _ in runs])


@_memoized
def _strides(runs: Runs, extents: tuple[int, ...]) -> tuple[int, ...]:
    found, rest = [], list(runs)
    for extent in reversed(extents):
        length, stride = rest.pop()
        found.append(stride)
        if length != extent:
            rest.append((length // extent, stride * extent))
    return tuple(found[::-1])


def access(offset: int, runs: Iterable[tuple[int, int]]) -> Access:
    merged: list[tuple[int, int]] = []
    for extent, stride in runs:
        if extent == 1:
            continue
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return Access(offset, tuple(merged))


def row_major(dims: Sequence[int]) -> list[int]:
    strides, step = [], 1
    for size in reversed(dims):
        strides.append(step)
        step *= size
    return strides[::-1]


@_memoized
def in_order(size: int) -> Access:
    return Access(0, () if size == 1 else ((size, 1),))


def cuts_of(extents: Sequence[int]) -> frozenset[int]:
    return frozenset(itertools.accumulate(reversed(extents), operator.mul, initial=1))


@_memoized
def nest(cuts: frozenset[int]) -> bool:
    return all(quotient(b, a) is not None for a, b in itertools.pairwise(by_nesting(cuts)))


@_memoized
def extents_of(cuts: frozenset[int]) -> tuple[int, ...]:
    pairs = itertools.pairwise(by_nesting(cuts | {1}))
    return tuple(outer // inner for inner, outer in pairs)[::-1]


def placement(
    dims: Sequence[int], starts: Sequence[int], steps: Sequence[int]
) -> tuple[int, list[int]]:
    """The offset and strides of a region of a row-major tensor."""
    strides = row_major(dims)
    offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return offset, [step * stride for step, stride in zip(steps, strides, strict=True)]


def window_strides(dims: Sequence[int], window: Window) -> list[int]:
    strides = row_major(dims)
    spatial = strides[window.axis : window.stop]
    moves = [
        s * k
        for steps in (window.strides, window.dilations)
        for s, k in zip(spatial, steps, strict=True)
    ]
    return [*strides[: window.axis], *moves, *strides[window.stop :]]


def broadcast_strides(dims: Sequence[int], rank: int) -> list[int]:
    own = [0 if size == 1 else s for size, s in zip(dims, row_major(dims), strict=True)]
    return [0] * (rank - len(dims)) + own


def view_of(node: Node) -> tuple[int, list[int]]:
    """The offset and strides at which a view finds its elements in its input."""
    dims, params = node.inputs[0].dims, node.params
    if node.primitive is layout.reshape:
        return 0, row_major(params.dims)
    if node.primitive is layout.broadcast:
        return 0, broadcast_strides(dims, len(params.dims))
    if node.primitive is layout.permute:
        strides = row_major(dims)
        return 0, [strides[axis] for axis in params.order]
    if node.primitive is windows:
        return 0, window_strides(dims, params.window)
    return placement(dims, params.starts, params.steps)


def through(
    outer: Access, dims: Sequence[int], offset: int, strides: Sequence[int]
) -> Access | None:
    """Follows an access to a tensor of shape `dims` on into the storage that it is a view of.

    Gives None if the result is not affine, as for a reshape that cuts across a transposed axis.
    """
    view = access(offset, zip(dims, strides, strict=True)).runs
    sizes = [size for size, _ in view]
    units = row_major(sizes)
    # The lowest and highest index reached so far along each axis of the view.
    low = [outer.offset // unit % size for unit, size in zip(units, sizes, strict=True)]
    high = list(low)
    offset += sum(index * stride for index, (_, stride) in zip(low, view, strict=True))
    runs, pending = [], list(outer.runs)
    while pending:
        extent, stride = pending.pop()
        if stride == 0:
            runs.append((extent, 0))
            continue
        axis = next(i for i, unit in enumerate(units) if quotient(stride, unit) is not None)
        step = stride // units[axis]
        if abs(step) * (extent - 1) >= sizes[axis]:
            fits = sizes[axis] // abs(step)
            if fits in (0, 1) or quotient(extent, fits) is None:
                return None
            pending.append((extent // fits, stride * fits))
            extent = fits
        (high if step > 0 else low)[axis] += step * (extent - 1)
        if low[axis] < 0 or high[axis] >= sizes[axis]:
            return None
        runs.append((extent, step * view[axis][1]))
    return access(offset, reversed(runs))
