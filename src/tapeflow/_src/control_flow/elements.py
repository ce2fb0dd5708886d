"""The elements of a stack, whichever form it turns out to have: a table, or any kind of list.

Each function waits until that is known. `element` is what is known of an element meanwhile.
"""

from collections.abc import Callable

from tapeflow._src.control_flow.lists import get_item
from tapeflow._src.control_flow.mixed import from_mixed
from tapeflow._src.control_flow.stacks import COUNT, item_type, least_type
from tapeflow._src.control_flow.staging import stage_loop, stage_map, with_item
from tapeflow._src.deferred.pending import Pending, apply, defer
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import argument_value
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import (
    Contents,
    ListType,
    Tensor,
    TensorType,
    batch_type,
    is_list,
    is_unwritten,
    unwritten,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import flatten_axes, zeros
from tapeflow._src.util.errors import ShapeError


def pending_type(element: TensorType) -> ListType:
    return ListType(element, Contents.PENDING)


def _is_mixed(stack: Tensor) -> bool:
    return is_list(stack.type) and stack.type.contents is Contents.MIXED


def _holding(stack: Tensor, element: TensorType) -> Tensor:
    """A stack that holds nothing yet as one of zeros of a concrete type. Others are left alone."""
    if not is_unwritten(stack.type):
        return stack
    room = stack.type.room
    return zeros(ListType(element) if room is None else batch_type(element, room))


def _static_count(count: Tensor) -> int:
    known = argument_value(count)
    return UNKNOWN if known is None else known.item()


def _with_count(function: Callable[[int], Tensor], count: Tensor, result: TensorType) -> Tensor:
    """Calls function(count as an int) once the count is known."""

    def counted(count: Tensor) -> list[Tensor]:
        return [function(_static_count(count))]

    return defer(Pending(counted, [result], [frozenset()], frozenset([0])), [count])[0]


def empty_list(element: TensorType) -> Tensor:
    return zeros(ListType(element) if element.concrete else unwritten(element.dtype))


def empty_table(element: TensorType, count: Tensor) -> Tensor:
    """A stack with room for `count` elements of one shape."""

    def make(room: int) -> Tensor:
        if room < 0:
            raise ShapeError(f"the size of a TensorArray must not be negative, not {room}")
        return zeros(
            batch_type(element, room) if element.concrete else unwritten(element.dtype, room)
        )

    return _with_count(make, count, pending_type(element))


def room(table: Tensor) -> Tensor:
    """The length of what `empty_table` made."""

    def length(table: Tensor) -> Tensor:
        size = table.type.room if is_list(table.type) else table.dims[0]
        return constant(size or 0, dtypes.int64)

    return apply(length, [table], COUNT)


def list_of_rows(table: Tensor) -> Tensor:
    def step(state: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
        control, items, position = state
        return [control, with_item(items, position, rows[0]), add(position, 1)]

    def unstack(table: Tensor) -> Tensor:
        start = [zeros(COUNT), empty_list(item_type(table.type)), zeros(COUNT)]
        return stage_loop(step, start, [table])[1]

    return apply(unstack, [table], pending_type(item_type(table.type)))


def read(stack: Tensor, position: Tensor, element: TensorType) -> Tensor:
    def read(stack: Tensor, position: Tensor) -> Tensor:
        if _is_mixed(stack):
            return from_mixed(stack, position, "read", element)
        stack = _holding(stack, least_type(element))
        return get_item(stack, position) if is_list(stack.type) else gather(stack, position)

    return apply(read, [stack, position], element)


def write(stack: Tensor, position: Tensor, x: Tensor, element: TensorType, uniform: bool) -> Tensor:
    """With `uniform`, an element of another shape than the others is an error."""

    def write(stack: Tensor, position: Tensor, x: Tensor) -> Tensor:
        stack = _holding(stack, x.type)
        if uniform and (have := item_type(stack.type)) is not x.type and have.concrete:
            raise ShapeError(
                f"cannot write {x.type} to a TensorArray of {have}: "
                "its elements must have one shape, unless it has infer_shape=False"
            )
        if is_list(stack.type):
            return with_item(stack, position, x)
        return scatter(stack, position, x, "set")

    return apply(write, [stack, position, x], pending_type(element))


def stack(items: Tensor, count: Tensor, element: TensorType) -> Tensor:
    """The first `count` elements as a table."""
    length = _static_count(count)
    result = batch_type(element, length)

    def of_list(items: Tensor, positions: Tensor) -> Tensor:
        return stage_map(lambda position: [get_item(items, position)], [positions])[0]

    def stack(items: Tensor, count: Tensor) -> Tensor:
        if _is_mixed(items):
            return from_mixed(items, count, "stack", result)
        items = _holding(items, least_type(element))
        if not is_list(items.type):
            return items
        positions = _with_count(
            lambda n: iota(n, dtypes.int64), count, TensorType(dtypes.int64, (length,))
        )
        return apply(of_list, [items, positions], batch_type(items.type.item, length))

    return apply(stack, [items, count], result)


def merge_first_axes(table: Tensor) -> Tensor:
    if len(table.dims) < 2 and table.dims != (0,):
        raise ShapeError("cannot concatenate scalars; stack them")
    return flatten_axes(table, 0, 2)


def concat(items: Tensor, count: Tensor, element: TensorType) -> Tensor:
    """The first `count` elements, joined along their first axis."""

    def merged_type(element: TensorType) -> TensorType:
        rows = _static_count(count) * element.dims[0] if element.dims else UNKNOWN
        return TensorType(element.dtype, (rows, *element.dims[1:]) if element.dims else None)

    def concat(items: Tensor, count: Tensor) -> Tensor:
        if _is_mixed(items):
            return from_mixed(items, count, "concat", merged_type(element))
        table = stack(items, count, element)
        return apply(merge_first_axes, [table], merged_type(item_type(table.type)))

    return apply(concat, [items, count], merged_type(element))
