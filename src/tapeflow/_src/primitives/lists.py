"""What makes lists a vector space that can be batched: zero, sum, and an axis for each item.

`zeros`, `accumulate` and `as_batch` turn to these when they are given lists, so the transforms
need to know nothing of lists. Reading and writing items is in control_flow/lists.py.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir.graph import Call, NoParams, Params
from tapeflow._src.ir.host_lists import HostList
from tapeflow._src.ir.primitive import Primitive, Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType, is_unwritten, with_axis


class TypeParams(NamedTuple):
    type: TensorType  # That of the result.


class EmptyList(Primitive[TypeParams]):
    name = "empty_list"
    cheap, cacheable = True, False

    def __call__(self, list_type: TensorType) -> Tensor:
        return self.bind(params=TypeParams(list_type))

    def infer(self, types: Sequence[TensorType], params: TypeParams) -> TensorType:
        return params.type

    def reference(self, arrays: Sequence[np.ndarray], params: TypeParams) -> np.ndarray:
        return HostList.of()


class Itemwise(Primitive[Params]):
    """A linear function that is applied at each position of some lists.

    Operands that are not lists serve every position. Where one list has a hole and another does
    not, the hole stands for zeros of the other's shape.
    """

    linear, cacheable = True, False

    def on_items(self, arrays: Sequence[np.ndarray], params: Params) -> np.ndarray:
        """The reference for one position."""
        raise NotImplementedError

    def infer(self, types: Sequence[TensorType], params: Params) -> TensorType:
        return types[0]

    def reference(self, arrays: Sequence[np.ndarray], params: Params) -> np.ndarray:
        lists = [x for x in arrays if isinstance(x, HostList)]
        if not lists:
            return np.asarray(self.on_items(arrays, params), arrays[0].dtype)

        def at_position(*items: np.ndarray | None) -> np.ndarray | None:
            like = next((x for x in items if x is not None), None)
            if like is None:
                return None
            zeros = HostList.of() if isinstance(like, HostList) else np.zeros_like(like)
            filled = [zeros if x is None else x for x in items]
            return self.reference([*filled, *arrays[len(lists) :]], params)

        return HostList.of(itertools.starmap(at_position, itertools.zip_longest(*lists)))


class AddLists(Itemwise[NoParams]):
    name = "add_lists"

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return a if is_unwritten(a.type) else self.bind(a, b)

    def on_items(self, arrays: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        return arrays[0] + arrays[1]

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        first, *second = given(tangents)
        return self(first, *second) if second else first

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        return cotangent

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Tensor:
        pairs = zip(call.inputs, batched, strict=True)
        return self(*(x if has_axis else repeat_items(x, 0, size) for x, has_axis in pairs))


class ItemAxisParams(NamedTuple):
    axis: int  # An axis of each item.
    size: int


class AlongItemAxis(Primitive[ItemAxisParams]):
    """A primitive that gives each item of one list an axis, or takes one away."""

    def __call__(self, items: Tensor, axis: int, size: int) -> Tensor:
        return self.bind(items, params=ItemAxisParams(axis, size))

    def batch(self, call: Call[ItemAxisParams], batched: Sequence[bool], size: int) -> Tensor:
        return self(call.inputs[0], call.params.axis + 1, call.params.size)


class RepeatItems(AlongItemAxis, Itemwise[ItemAxisParams]):
    name = "repeat_items"

    def infer(self, types: Sequence[TensorType], params: ItemAxisParams) -> TensorType:
        return with_axis(types[0], params.axis, params.size)

    def on_items(self, arrays: Sequence[np.ndarray], params: ItemAxisParams) -> np.ndarray:
        return np.expand_dims(arrays[0], params.axis).repeat(params.size, params.axis)

    def transpose(self, call: Call[ItemAxisParams], cotangent: Tensor, index: int) -> Tensor:
        return sum_items.bind(cotangent, params=call.params)


class SumItems(AlongItemAxis, Itemwise[ItemAxisParams]):
    name = "sum_items"

    def infer(self, types: Sequence[TensorType], params: ItemAxisParams) -> TensorType:
        return with_axis(types[0], params.axis)

    def on_items(self, arrays: Sequence[np.ndarray], params: ItemAxisParams) -> np.ndarray:
        return arrays[0].sum(params.axis)

    def transpose(self, call: Call[ItemAxisParams], cotangent: Tensor, index: int) -> Tensor:
        return repeat_items.bind(cotangent, params=call.params)


empty_list, add_lists = EmptyList(), AddLists()
repeat_items, sum_items = RepeatItems(), SumItems()
