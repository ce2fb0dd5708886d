"""Masks over a batch whose examples, or lanes, take different paths.

A lane that is not active still computes. It is given the inputs of a step that really happens, so
it cannot index out of range, loop forever, or put a NaN into a gradient.
"""

from collections.abc import Sequence

from tapeflow._src.control_flow.loop import itemwise
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.layout import align_batch
from tapeflow._src.primitives.reductions import reduce_max, reduce_min


def any_lane(active: Tensor) -> Tensor:
    return reduce_max(active, [0])


def by_lane(active: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return itemwise(lambda a, b: select(align_batch(active, len(a.dims) - 1), a, b), chosen, other)


def from_active_lanes(active: Tensor, values: Sequence[Tensor], batched: Sequence[bool]) -> list:
    """The values, in which each lane that is not active has those of the first that is."""
    size = active.dims[0]
    lanes = iota(size)
    sources = select(active, lanes, reduce_min(select(active, lanes, size - 1), [0]))
    pairs = zip(values, batched, strict=True)
    return [itemwise(lambda item: gather(item, sources), x) if b else x for x, b in pairs]
