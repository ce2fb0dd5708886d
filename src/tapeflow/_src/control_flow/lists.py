"""Reading and writing the item of a list at an int64 position."""

from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.control_flow.loop import run_loop
from tapeflow._src.control_flow.masks import by_example
from tapeflow._src.control_flow.stacks import COUNT, item_type, read_item
from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.host_lists import HostList, item_at
from tapeflow._src.ir.primitive import Invariant, Primitive, Tangents, given
from tapeflow._src.ir.types import Contents, Tensor, TensorType, batch_type, holds
from tapeflow._src.primitives.arithmetic import equal, sub
from tapeflow._src.primitives.elementwise import accumulate, add
from tapeflow._src.primitives.layout import as_batch, or_zeros, zeros
from tapeflow._src.primitives.lists import TypeParams, add_lists
from tapeflow._src.primitives.reductions import reduce_max, reduce_min
from tapeflow._src.util.errors import InvalidArgumentError

OUT_OF_RANGE = "an index is out of range for a TensorArray or list"


def checked_position(position: np.ndarray) -> int:
    if position < 0:
        raise InvalidArgumentError(OUT_OF_RANGE)
    return int(position)


def _over_positions(
    positions: Tensor, start: Tensor, visit: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Folds visit(state, position, examples at it) over the span of a batch of positions."""
    if not positions.type.size:
        return start
    first = reduce_min(positions, [0])
    count = add(sub(reduce_max(positions, [0]), first), 1)

    def step(state: list[Tensor], _: list[Tensor]) -> list[Tensor]:
        control, position, value = state
        return [control, add(position, 1), visit(value, position, equal(positions, position))]

    return run_loop(step, [count, first, start])[2]


class ListLength(Primitive[NoParams]):
    """One past the last position that was written."""

    name = "list_length"
    cheap, cacheable, differentiable = True, False, False

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        return COUNT

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> int:
        return len(arrays[0])

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Invariant:
        return Invariant(self.bind(*call.inputs))


class GetItem(Primitive[TypeParams]):
    """The item at a position, which is zeros if nothing was written there."""

    name = "get_item"
    cacheable, adds_in_place = False, True

    def __call__(self, items: Tensor, position: Tensor, item: TensorType | None = None) -> Tensor:
        """A mixed list has to be told the type of the `item`."""
        return self.bind(items, position, params=TypeParams(item or item_type(items.type)))

    def infer(self, types: Sequence[TensorType], params: TypeParams) -> TensorType:
        return params.type

    def reference(self, arrays: Sequence[np.ndarray], params: TypeParams) -> np.ndarray:
        return read_item(arrays[0], params.type, checked_position(arrays[1]))

    def jvp(self, call: Call[TypeParams], tangents: Tangents) -> Tensor:
        return self(given(tangents)[0], call.inputs[1], call.params.type)

    def vjp_onto(
        self, call: Call[TypeParams], cotangents: Tangents, wanted: Sequence[bool], totals: Tangents
    ) -> Tangents:
        items, position = call.inputs
        return [add_item(or_zeros(totals[0], items), position, given(cotangents)[0]), None]

    def batch(self, call: Call[TypeParams], batched: Sequence[bool], size: int) -> Tensor:
        (items, position), item = call.inputs, call.params.type
        if not batched[1]:
            return self(items, position, batch_type(item, size))
        if holds(items.type, Contents.MIXED):
            return NotImplemented

        def visit(found: Tensor, at: Tensor, active: Tensor) -> Tensor:
            return by_example(active, as_batch(self(items, at), batched[0], size), found)

        return _over_positions(position, zeros(batch_type(item, size)), visit)


class PutItem(Primitive[NoParams]):
    """The list with another item at a position, or given no item, with a hole there.

    The list is changed in place if nothing shares it.
    """

    name = "put_item"
    cacheable = False

    def __call__(self, items: Tensor, position: Tensor, *item: Tensor) -> Tensor:
        return self.bind(items, position, *item)

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        return types[0]

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        items, position = list(arrays[0]), checked_position(arrays[1])
        items += [None] * (position + 1 - len(items))
        items[position] = arrays[2] if len(arrays) > 2 else None
        return HostList.of(items)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        return self(or_zeros(tangents[0], call.inputs[0]), call.inputs[1], *given(tangents[2:]))

    def vjp(self, call: Call[NoParams], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        (cotangent,), (_, position, *item) = given(cotangents), call.inputs
        read = [get_item(cotangent, position, x.type) for x in item]
        return [self(cotangent, position), None, *read]

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Tensor:
        items, position, *item = call.inputs
        if batched[1] and holds(items.type, Contents.MIXED):
            return NotImplemented
        items = as_batch(items, batched[0], size)
        item = [as_batch(x, batched[2], size) for x in item]
        if not batched[1]:
            return self(items, position, *item)
        new = item[0] if item else zeros(item_type(items.type))

        def visit(written: Tensor, at: Tensor, active: Tensor) -> Tensor:
            return self(written, at, by_example(active, new, self._neutral(written, at)))

        return _over_positions(position, items, visit)

    def _neutral(self, items: Tensor, position: Tensor) -> Tensor:
        """What to write at a position so as to change nothing."""
        return get_item(items, position)


class AddItem(PutItem):
    """The list with something added to one item."""

    name = "add_item"

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> np.ndarray:
        items, position, item = arrays
        old = item_at(items, checked_position(position))
        total = item if old is None else add_lists.reference([old, item], params)
        return super().reference([items, position, total], params)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        items = or_zeros(tangents[0], call.inputs[0])
        return items if tangents[2] is None else self(items, call.inputs[1], tangents[2])

    def vjp(self, call: Call[NoParams], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        (cotangent,), (_, position, item) = given(cotangents), call.inputs
        return [cotangent, None, get_item(cotangent, position, item.type)]

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        items, position, item = inputs
        return put_item(items, position, accumulate(get_item(items, position, item.type), item))

    def _neutral(self, items: Tensor, position: Tensor) -> Tensor:
        return zeros(item_type(items.type))


list_length, get_item, put_item, add_item = ListLength(), GetItem(), PutItem(), AddItem()
