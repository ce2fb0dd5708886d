"""Broadcasting nested rows against each other, and against dense tensors.

As for dense tensors, shapes line up at their last axes, and a uniform axis of size 1 stretches.
Any other axis must agree in the length of each row.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import UNKNOWN, merge
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import runs
from tapeflow._src.ops.array.runs import Extent, rank_of, take
from tapeflow._src.ops.ragged.nested import Nested, Partition, check_same_rows, expand_dims
from tapeflow._src.primitives import layout


def aligned(operands: Sequence[Nested]) -> tuple[list[Tensor], tuple[Partition, ...]]:
    """Flat values for each operand that broadcast as dense tensors, and the result's partitions."""
    ragged = [x for x in operands if x.partitions]
    first = ragged[0]
    if all(_is_alike(x, first) or _fits_an_item(x, first) for x in operands):
        return [x.flat for x in operands], first.partitions
    rank = max(x.rank for x in operands)
    uniforms = [tuple(p.uniform for p in x.partitions) for x in operands]
    splits = [p.splits for x in operands for p in x.partitions]
    flats, found = _aligned([x.flat for x in operands], splits, uniforms)
    lengths = (_uniform_length(operands, axis - rank) for axis in range(1, len(found) + 1))
    return flats, tuple(map(Partition, found, lengths))


def _is_alike(x: Nested, other: Nested) -> bool:
    """Whether the two are cut by the very same tensors."""
    if x.depth != other.depth or x.flat.ndim != other.flat.ndim:
        return False
    return all(a.splits is b.splits for a, b in zip(x.partitions, other.partitions, strict=True))


def _fits_an_item(x: Nested, other: Nested) -> bool:
    """Whether a dense tensor meets only the dense axes of the other operand."""
    return not x.partitions and (x.flat.dims == () or x.rank < rank_of(other.flat))


def _uniform_length(operands: Sequence[Nested], axis: int) -> int | None:
    """The static size of an axis of the result, counted from the end."""
    sizes = [x.shape[axis] for x in operands if x.rank >= -axis]
    return None if None in sizes else runs.known(next((size for size in sizes if size != 1), 1))


@dataclasses.dataclass
class _Operand:
    x: Nested
    # For each item of the result at the present level, the operand's item. None if they are equal.
    sources: Tensor | None = None

    def rows(self, level: int) -> Partition:
        """The operand's rows at a level, as they are repeated in the result."""
        own = self.x.partitions[level]
        if self.sources is None:
            return own
        return Partition.of_lengths(take(own.lengths, self.sources), own.uniform)


@op("*flats", "*splits")
def _aligned(
    flats: Sequence[Tensor], splits: Sequence[Tensor], uniforms: Sequence[Sequence[int | None]]
) -> tuple[list[Tensor], list[Tensor]]:
    """One op, so that it waits until it is known which sizes are 1."""
    rest = iter(splits)
    given = [
        Nested(flat, tuple(Partition(next(rest), n) for n in lengths))
        for flat, lengths in zip(flats, uniforms, strict=True)
    ]
    rank = max(x.rank for x in given)
    depth = max(x.depth + rank - x.rank for x in given if x.partitions)
    operands = [_Operand(_with_rank(x, rank).deepened(depth)) for x in given]
    count = UNKNOWN if any(x.x.shape[0] is None for x in operands) else 1
    for size in (x.x.shape[0] for x in operands):
        if size not in (None, 1):
            count = size if count == 1 else merge(count, size, "the numbers of rows")
    for operand in operands:
        if operand.x.shape[0] == 1 and count != 1:
            operand.sources = layout.full([count], 0, runs.INDEX)
    found = [_descend(operands, level) for level in range(depth)]
    return [x.x.flat if x.sources is None else take(x.x.flat, x.sources) for x in operands], found


def _with_rank(x: Nested, rank: int) -> Nested:
    for _ in range(rank - x.rank):
        x = expand_dims(x, 0)
    return x


def _descend(operands: Sequence[_Operand], level: int) -> Tensor:
    """Finds the result's splits at a level, and moves the operands on to the next."""
    firm = [x for x in operands if x.x.partitions[level].uniform != 1]
    leader = min(firm or operands, key=lambda x: x.sources is not None)
    rows = leader.rows(level)
    if not firm:
        return rows.splits
    total: Extent = leader.x.items(level + 1) if leader.sources is None else rows.total
    ids = runs.run_ids(rows.splits, total)
    for operand in operands:
        own, sources = operand.x.partitions[level], operand.sources
        if own.uniform == 1:
            operand.sources = ids if sources is None else take(sources, ids)
            continue
        if operand is not leader:
            check_same_rows(rows.splits, operand.rows(level).splits)
        if sources is not None:
            operand.sources = runs.laid_from(rows.splits, take(own.splits, sources), total)
    return rows.splits
