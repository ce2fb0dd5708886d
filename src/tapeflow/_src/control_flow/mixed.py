"""Making one tensor of the items of a mixed list, whose shapes only a run can tell.

One node finds the shape of the result, and the rest of the program is specialized for that. A
hole counts as zeros in the shape of the first item that was written.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tapeflow._src.control_flow.lists import checked_position, get_item
from tapeflow._src.deferred.pending import Pending, defer
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.host_lists import HostList, host_zeros, item_at
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.primitive import Invariant, Primitive, Tangents
from tapeflow._src.ir.types import Tensor, TensorType, batch_type
from tapeflow._src.primitives.layout import reshape, with_batch
from tapeflow._src.util.errors import ShapeError

Shape = tuple[int, ...]
How = Literal["read", "stack", "concat"]
_MAX_RANK = 64
_PADDED_SHAPE = TensorType(dtypes.int64, (_MAX_RANK + 1,))  # Sizes, and then -1 to the end.


def _shapes(items: np.ndarray, positions: range, batch_rank: int) -> list[Shape]:
    first = next((x.shape[batch_rank:] for x in items if x is not None), (0,))
    found = (item_at(items, position) for position in positions)
    return [first if x is None else x.shape[batch_rank:] for x in found]


def _joined_shape(shapes: list[Shape], how: How) -> Shape:
    if not shapes:
        return (0,)
    skipped = 1 if how == "concat" else 0
    if how == "concat" and () in shapes:
        raise ShapeError("cannot concatenate scalars; stack them")
    for shape in shapes:
        if shape[skipped:] != shapes[0][skipped:]:
            raise ShapeError(
                f"cannot {how} elements whose shapes are {list(shapes[0])} and {list(shape)}"
            )
    length = sum(shape[0] for shape in shapes) if how == "concat" else len(shapes)
    return length, *shapes[0][skipped:]


class ShapeParams(NamedTuple):
    how: How
    batch_rank: int  # How many axes of each item belong to batches.


class ResultShape(Primitive[ShapeParams]):
    """The shape of the item at a position, or that of the items before it once they are joined."""

    name = "result_shape"
    cacheable, differentiable = False, False

    def infer(self, types: Sequence[TensorType], params: ShapeParams) -> TensorType:
        return _PADDED_SHAPE

    def reference(self, arrays: Sequence[np.ndarray], params: ShapeParams) -> np.ndarray:
        items, position = arrays[0], checked_position(arrays[1])
        if params.how == "read":
            (shape,) = _shapes(items, range(position, position + 1), params.batch_rank)
        else:
            shape = _joined_shape(_shapes(items, range(position), params.batch_rank), params.how)
        return np.array([*shape, *[-1] * (_PADDED_SHAPE.size - len(shape))])

    def batch(self, call: Call[ShapeParams], batched: Sequence[bool], size: int) -> Invariant:
        if batched[1]:
            return NotImplemented
        params = call.params._replace(batch_rank=call.params.batch_rank + 1)
        return Invariant(self.bind(*call.inputs, params=params))


class FlatParams(NamedTuple):
    flat: TensorType  # Any batch axes, and then one axis for the elements of all the items.


class _Flat(Primitive[FlatParams]):
    """Takes values, a list that has the shapes of their items, and how many items there are."""

    cacheable = False

    def jvp(self, call: Call[FlatParams], tangents: Tangents) -> Tensor | None:
        if tangents[0] is None:
            return None
        return self.bind(tangents[0], *call.inputs[1:], params=call.params)

    def batch(self, call: Call[FlatParams], batched: Sequence[bool], size: int) -> Tensor:
        if batched[2]:
            return NotImplemented
        lists = with_batch(call.inputs[:2], batched[:2], size)
        return self.bind(
            *lists, call.inputs[2], params=FlatParams(batch_type(call.params.flat, size))
        )


class FlattenItems(_Flat):
    name = "flatten_items"

    def infer(self, types: Sequence[TensorType], params: FlatParams) -> TensorType:
        return params.flat

    def reference(self, arrays: Sequence[np.ndarray], params: FlatParams) -> np.ndarray:
        (items, like, count), batch = arrays, params.flat.dims[:-1]
        flat, start = host_zeros(params.flat), 0
        for position, size in enumerate(map(math.prod, _shapes(like, range(count), len(batch)))):
            if (item := item_at(items, position)) is not None:
                flat[..., start : start + size] = item.reshape(*batch, size)
            start += size
        return flat

    def transpose(self, call: Call[FlatParams], cotangent: Tensor, index: int) -> Tensor:
        return unflatten_items.bind(cotangent, *call.inputs[1:], params=call.params)


class UnflattenItems(_Flat):
    name = "unflatten_items"

    def infer(self, types: Sequence[TensorType], params: FlatParams) -> TensorType:
        return types[1]

    def reference(self, arrays: Sequence[np.ndarray], params: FlatParams) -> np.ndarray:
        (flat, like, count), batch = arrays, params.flat.dims[:-1]
        shapes = _shapes(like, range(count), len(batch))
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes], dtype=int), -1)
        return HostList.of(
            x.reshape((*batch, *shape)) for x, shape in zip(parts, shapes, strict=False)
        )

    def transpose(self, call: Call[FlatParams], cotangent: Tensor, index: int) -> Tensor:
        return flatten_items.bind(cotangent, *call.inputs[1:], params=call.params)


result_shape, flatten_items, unflatten_items = ResultShape(), FlattenItems(), UnflattenItems()


def from_mixed(items: Tensor, position: Tensor, how: How, result: TensorType) -> Tensor:
    """Reads the item at `position`, or joins those before it. `result` is what is known of that."""

    def with_known_shape(items: Tensor, position: Tensor, padded: Tensor) -> list[Tensor]:
        dims = tuple(size for size in np.asarray(static_value(padded)).tolist() if size >= 0)
        if how == "read":
            return [get_item(items, position, TensorType(items.dtype, dims))]
        params = FlatParams(TensorType(items.dtype, (math.prod(dims),)))
        return [reshape(flatten_items.bind(items, items, position, params=params), dims)]

    padded = result_shape.bind(items, position, params=ShapeParams(how, 0))
    depends = frozenset([0] if items.dtype.differentiable else [])
    pending = Pending(with_known_shape, [result], [depends], frozenset([2]), name=f"a list's {how}")
    return defer(pending, [items, position, padded])[0]
