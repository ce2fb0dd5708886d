"""Opaque stacks as lists that grow: reading and writing the item at an int64 position."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapeflow._src.control_flow.loop import itemwise, run_loop
from tapeflow._src.control_flow.masks import by_lane
from tapeflow._src.control_flow.stacks import Items, TypeParams, empty_stack, item_type, read_item
from tapeflow._src.ir.graph import Call, NoParams, Symbol
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.arithmetic import equal, sub
from tapeflow._src.primitives.elementwise import accumulate, add
from tapeflow._src.primitives.layout import as_batch, or_zeros, zeros
from tapeflow._src.primitives.reductions import reduce_max, reduce_min
from tapeflow._src.util.errors import InvalidArgumentError

OUT_OF_RANGE = "a TensorArray index is out of range"


def _checked(position: Any) -> int:
    if position < 0:
        raise InvalidArgumentError(OUT_OF_RANGE)
    return int(position)


def _over_positions(positions: Tensor, start: Tensor, visit: Callable[..., Tensor]) -> Tensor:
    """Folds visit(state, position, lanes at it) over the span of a batch of positions."""
    if not positions.type.size:
        return start
    first = reduce_min(positions, [0])
    count = add(sub(reduce_max(positions, [0]), first), 1)

    def step(state: list[Tensor], _: Any) -> list[Tensor]:
        control, position, value = state
        return [control, add(position, 1), visit(value, position, equal(positions, position))]

    return run_loop(step, [count, first, start])[2]


class GetItem(Primitive[TypeParams]):
    """The item at a position, which is zeros if nothing was written there."""

    name = "get_item"
    cacheable = False

    def __call__(self, stack: Tensor, position: Tensor) -> Tensor:
        return self.bind(stack, position, params=TypeParams(stack.type))

    def infer(self, types: Sequence[TensorType], params: TypeParams) -> TensorType:
        stack, _ = types
        return item_type(stack)

    def reference(self, arrays: Sequence[np.ndarray], params: TypeParams) -> Any:
        stack, position = arrays
        return read_item(stack, params.type, _checked(position))

    def jvp(self, call: Call[TypeParams], tangents: Sequence[Any]) -> Tensor:
        return self(tangents[0], call.inputs[1])

    def transpose(self, call: Call[TypeParams], cotangent: Tensor, index: int) -> Tensor:
        return add_item(zeros(call.inputs[0].type), call.inputs[1], cotangent)

    def batch(self, call: Call[TypeParams], batched: Sequence[bool], size: int) -> Tensor:
        stack, position = call.inputs
        if not batched[1]:
            return self(stack, position)

        def visit(found: Tensor, at: Tensor, active: Tensor) -> Tensor:
            return by_lane(active, as_batch(self(stack, at), batched[0], size), found)

        return _over_positions(position, as_batch(zeros(call.output.type), False, size), visit)


class PutItem(Primitive[NoParams]):
    """The stack with another item at a position. It is changed in place if nothing shares it."""

    name = "put_item"
    cacheable = False

    def __call__(self, stack: Tensor, position: Tensor, item: Tensor) -> Tensor:
        return self.bind(stack, position, item)

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        stack, _, _ = types
        return stack

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Any:
        stack, position, item = arrays
        items, at = list(stack.item().arrays), _checked(position)
        items += [np.zeros_like(item)] * (at + 1 - len(items))
        items[at] = item
        return Items(items)

    def jvp(self, call: Call[NoParams], tangents: Sequence[Any]) -> Tensor:
        stack, position, item = call.inputs
        return self(or_zeros(tangents[0], stack), position, or_zeros(tangents[2], item))

    def vjp(
        self, call: Call[NoParams], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        (cotangent,), (_, position, item) = cotangents, call.inputs
        share = get_item(cotangent, position)
        return [self(cotangent, position, zeros(item.type)), None, share]

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Tensor:
        stack, item = (as_batch(call.inputs[i], batched[i], size) for i in (0, 2))
        if not batched[1]:
            return self(stack, call.inputs[1], item)

        def visit(written: Tensor, at: Tensor, active: Tensor) -> Tensor:
            return self._on_lanes(written, at, active, item)

        return _over_positions(call.inputs[1], stack, visit)

    def _on_lanes(self, stack: Tensor, position: Tensor, active: Tensor, item: Tensor) -> Tensor:
        return self(stack, position, by_lane(active, item, get_item(stack, position)))


class AddItem(PutItem):
    """The stack with something added to one item."""

    name = "add_item"

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Any:
        stack, position, item = arrays
        items, at = stack.item().arrays, _checked(position)
        return super().reference(
            [stack, position, items[at] + item if at < len(items) else item], params
        )

    def vjp(
        self, call: Call[NoParams], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> list[Any]:
        return [cotangents[0], None, get_item(cotangents[0], call.inputs[1])]

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        stack, position, item = inputs
        return put_item(stack, position, add(get_item(stack, position), item))

    def _on_lanes(self, stack: Tensor, position: Tensor, active: Tensor, item: Tensor) -> Tensor:
        return self(stack, position, by_lane(active, item, zeros(item.type)))


get_item, put_item, add_item = GetItem(), PutItem(), AddItem()


def add_stacks(a: Tensor, b: Tensor) -> Tensor:
    """Their sum. If one is a few items added to nothing, it costs only those items."""
    for total, sparse in ((a, b), (b, a)):
        if (items := _added_items(sparse)) is not None:
            return functools.reduce(lambda stack, entry: add_item(stack, *entry), items, total)
    return itemwise(accumulate, a, b)


def _added_items(stack: Any) -> list[list[Tensor]] | None:
    items = []
    while type(stack) is Symbol and stack.node and stack.node.primitive is add_item:
        stack, *entry = stack.node.inputs
        items.append(entry)
    is_empty = type(stack) is Symbol and stack.node and stack.node.primitive is empty_stack
    return items if is_empty else None
