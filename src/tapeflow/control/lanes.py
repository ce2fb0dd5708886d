"""Masks over a batch whose examples, or lanes, take different paths.

A lane that is not active still computes. It is given the inputs of a step that really happens, so
it cannot index out of range, loop forever, or put a NaN into a gradient.
"""

from tapeflow.core.tensor import Tensor
from tapeflow.primitives.constants import iota
from tapeflow.primitives.elementwise import select
from tapeflow.primitives.layout import align_batch
from tapeflow.primitives.reductions import reduce_max, reduce_min


def any_lane(active: Tensor) -> Tensor:
    return reduce_max(active, [0])


def stand_ins(active: Tensor) -> Tensor:
    """The lane whose inputs each lane takes: its own if it is active, or else the first such."""
    size = active.dims[0]
    lanes = iota(size)
    return select(active, lanes, reduce_min(select(active, lanes, size - 1), [0]))


def by_lane(active: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return select(align_batch(active, len(chosen.dims) - 1), chosen, other)
