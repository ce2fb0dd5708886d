"""Masks over a batch whose examples take different paths.

An example that is not active still computes. It is given the inputs of a step that really happens,
so it cannot index out of range, loop forever, or put a NaN into a gradient.
"""

from collections.abc import Sequence

import numpy as np

from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.primitives.indexing import GatherParams, ScatterParams, gather, scatter
from tapeflow._src.primitives.layout import insert_axes, or_zeros, with_batch, zeros
from tapeflow._src.primitives.lists import Itemwise
from tapeflow._src.primitives.reductions import reduce_max, reduce_min


class _ByExample(Itemwise[NoParams]):
    """Its last operand has an element for each example, and the items start with its axes."""

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(*with_batch(call.inputs, batched, size))

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        return self.bind(*map(or_zeros, tangents, call.inputs[:-1]), call.inputs[-1])


class SelectItems(_ByExample):
    """Takes each example from the first list where a mask is true, and else from the second."""

    name = "select_items"

    def on_items(self, arrays: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        chosen, other, active = arrays
        return np.where(active.T, chosen.T, other.T).T

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        nothing = zeros(cotangent.type)
        lists = (cotangent, nothing) if index == 0 else (nothing, cotangent)
        return self.bind(*lists, call.inputs[-1])


class GatherItems(_ByExample):
    """Gives each example the values of the one that its index names."""

    name = "gather_items"

    def on_items(self, arrays: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        axis = arrays[1].ndim - 1
        return np.asarray(gather.reference(arrays, GatherParams(axis, axis)))

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        return scatter_items.bind(cotangent, call.inputs[-1])


class ScatterItems(_ByExample):
    """The adjoint of GatherItems."""

    name = "scatter_items"

    def on_items(self, arrays: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        (item, sources), axis = arrays, arrays[1].ndim - 1
        adding = ScatterParams("add", axis, axis)
        return np.asarray(scatter.reference([np.zeros_like(item), sources, item], adding))

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        return gather_items.bind(cotangent, call.inputs[-1])


select_items, gather_items, scatter_items = SelectItems(), GatherItems(), ScatterItems()


def any_active(active: Tensor) -> Tensor:
    return reduce_max(active, [0])


def by_example(active: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`chosen` for the active examples, and `other` for the rest."""
    if is_list(chosen.type):
        return select_items.bind(chosen, other, active)
    return select(insert_axes(active, range(len(active.dims), len(chosen.dims))), chosen, other)


def from_active(active: Tensor, values: Sequence[Tensor], batched: Sequence[bool]) -> list[Tensor]:
    """The values, in which each example that is not active has those of the first that is."""
    size = active.dims[0]
    examples = iota(size)
    sources = select(active, examples, reduce_min(select(active, examples, size - 1), [0]))

    def gathered(x: Tensor) -> Tensor:
        return gather_items.bind(x, sources) if is_list(x.type) else gather(x, sources)

    return [gathered(x) if has_axis else x for x, has_axis in zip(values, batched, strict=True)]
