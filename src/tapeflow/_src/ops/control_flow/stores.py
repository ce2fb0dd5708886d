"""The ways in which a TensorArray holds its elements.

Until its first write, an array may not know their shape. It is then blank: its elements have the
shape [0], and a loop or branch that writes to it gives it the right one.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.control_flow.lists import get_item, put_item
from tapeflow._src.control_flow.stacks import COUNT, item_type, stack_type
from tapeflow._src.control_flow.staging import stack_items, stage_loop, stage_map
from tapeflow._src.deferred.pending import apply, zeros_like
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.shapes import concat, shape, stack
from tapeflow._src.primitives.arithmetic import less, maximum
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import add, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import flatten_axes, zeros
from tapeflow._src.util.errors import InvalidArgumentError, OutOfRangeError, ShapeError

_BLANK = (0,)


class PositionError(OutOfRangeError, InvalidArgumentError):
    """TensorFlow raises the first base class eagerly, and the second from a graph."""


def _count(value: int | Tensor) -> Tensor:
    return to_tensor(value, dtypes.int64)


def _blank_type(element: TensorType) -> TensorType:
    return element if element.concrete else TensorType(element.dtype, _BLANK)


def _unwritten(element: TensorType) -> TensorType:
    """The type of an element of an array to which nothing was written."""
    dims = tuple(0 if size is UNKNOWN else size for size in element.dims or ())
    return TensorType(element.dtype, dims)


def _written_dims(items: TensorType) -> Any:
    """What the type of a store says of its elements."""
    dims = item_type(items).dims
    return None if dims in (_BLANK, (UNKNOWN,)) else dims


def _accepting(items: Tensor, x: Tensor, length: int | None) -> Tensor:
    """`items`, or zeros in its place if it is blank, ready for the element `x`."""
    have = item_type(items.type)
    if have.dims not in (x.dims, _BLANK):
        raise ShapeError(
            f"cannot write {x.type} to a TensorArray of {have}: "
            "its elements must have one shape, or one rank if it has infer_shape=False"
        )
    return items if have is x.type else zeros(stack_type(x.type, length))


def _readable(items: Tensor, element: TensorType, length: int | None) -> Tensor:
    blank = item_type(items.type).dims == _BLANK
    return zeros(stack_type(_unwritten(element), length)) if blank else items


@op("x")
def merge_first_axes(x: Any) -> Tensor:
    x = to_tensor(x)
    if len(x.dims) < 2 and x.dims != (0,):
        raise ShapeError("cannot concatenate the scalars of a TensorArray; use stack()")
    return flatten_axes(x, 0, 2)


class _Stacking:
    def concat(self: Any, element: TensorType) -> Tensor:
        return merge_first_axes(self.stack(element))


@dataclasses.dataclass
class Listed:
    """A Python list, with None where nothing was written. Positions must be known."""

    items: list[Any]
    grows: bool

    @property
    def length(self) -> int:
        return len(self.items)

    def size(self) -> int:
        return len(self.items)

    def _check(self, index: int, limit: float) -> None:
        if not 0 <= index < limit:
            raise PositionError(f"index {index} is outside a TensorArray of size {self.length}")

    def _zeros(self, element: TensorType) -> Tensor:
        like = next((x for x in self.items if x is not None), None)
        return zeros(_unwritten(element)) if like is None else zeros_like(like)

    def filled(self, element: TensorType) -> list[Tensor]:
        missing = self._zeros(element) if any(x is None for x in self.items) else None
        return [missing if x is None else x for x in self.items]  # type: ignore[misc]

    def read(self, index: int, element: TensorType) -> Tensor:
        self._check(index, self.length)
        return self._zeros(element) if self.items[index] is None else self.items[index]

    def write(self, index: int, x: Tensor) -> "Listed":
        self._check(index, math.inf if self.grows else self.length)
        items = list(self.items) if current_trace() else self.items
        items += [None] * (index + 1 - len(items))
        items[index] = x
        return Listed(items, self.grows)

    def stack(self, element: TensorType) -> Tensor:
        return stack(self.filled(element)) if self.items else stack_items([], element)

    def concat(self, element: TensorType) -> Tensor:
        if not self.items:
            return merge_first_axes(self.stack(element))
        return concat(self.filled(element), 0)


@op()
def _dense_zeros(count: Any, dtype: Any, dims: Any) -> Tensor:
    return zeros(TensorType(dtype, (count, *dims)))


@dataclasses.dataclass
class Dense(_Stacking):
    """One tensor with the elements along its first axis, which is written in place."""

    table: Tensor
    length: Any

    @classmethod
    def blank(cls, count: int | Tensor, element: TensorType) -> "Dense":
        return cls.of(_dense_zeros(count, element.dtype, _blank_type(element).dims))

    @classmethod
    def of(cls, table: Tensor) -> "Dense":
        return cls.from_parts([table], UNKNOWN)

    @classmethod
    def from_parts(cls, parts: Sequence[Tensor], length: Any) -> "Dense":
        dims = parts[0].dims if isinstance(parts[0], Tensor) else None  # It may be a spec.
        return cls(parts[0], dims[0] if dims else length)

    @staticmethod
    def part_types(element: TensorType, length: Any) -> list[TensorType]:
        return [
            stack_type(element, length) if element.concrete else TensorType(element.dtype, None)
        ]

    def parts(self) -> list[Tensor]:
        return [self.table]

    def element_dims(self) -> Any:
        return _written_dims(self.table.type)

    def size(self) -> int | Tensor:
        return shape(self.table)[0] if self.length is UNKNOWN else self.length

    def read(self, index: int | Tensor, element: TensorType) -> Tensor:
        return apply(
            lambda table, i: gather(table, i), [self.stack(element), _count(index)], element
        )

    def write(self, index: int | Tensor, x: Tensor) -> "Dense":
        def write(table: Tensor, position: Tensor, x: Tensor) -> Tensor:
            return scatter(_accepting(table, x, table.dims[0]), position, x, "set")

        table = apply(write, [self.table, _count(index), x], stack_type(x.type, self.length))
        return Dense(table, self.length)

    def stack(self, element: TensorType) -> Tensor:
        result = stack_type(element, self.length)
        return apply(lambda table: _readable(table, element, table.dims[0]), [self.table], result)


@dataclasses.dataclass
class Growing(_Stacking):
    """An opaque stack and its size, so that a loop's types stay the same while it grows."""

    items: Tensor
    count: Tensor
    length: Any = UNKNOWN

    @classmethod
    def blank(cls, count: int | Tensor, element: TensorType) -> "Growing":
        return cls(zeros(stack_type(_blank_type(element), None)), _count(count))

    @classmethod
    def of(cls, table: Tensor) -> "Growing":
        def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            return [state[0], put_item(state[1], state[2], slices[0]), add(state[2], 1)]

        def unstack(table: Tensor) -> Tensor:
            start = [zeros(COUNT), zeros(stack_type(item_type(table.type), None)), zeros(COUNT)]
            return stage_loop(step, start, [table])[1]

        items = apply(unstack, [table], stack_type(item_type(table.type), None))
        return cls(items, shape(table, dtypes.int64)[0])

    @classmethod
    def from_parts(cls, parts: Sequence[Tensor], length: Any) -> "Growing":
        return cls(*parts)

    @staticmethod
    def part_types(element: TensorType, length: Any) -> list[TensorType]:
        known = element if element.concrete else TensorType(element.dtype, None)
        return [stack_type(known, None), COUNT]

    def parts(self) -> list[Tensor]:
        return [self.items, self.count]

    def element_dims(self) -> Any:
        return _written_dims(self.items.type)

    def size(self) -> Tensor:
        return self.count

    def read(self, index: int | Tensor, element: TensorType) -> Tensor:
        def read(items: Tensor, position: Tensor) -> Tensor:
            return get_item(_readable(items, element, None), position)

        position = _count(index)
        return apply(read, [self.items, select(less(position, self.count), position, -1)], element)

    def write(self, index: int | Tensor, x: Tensor) -> "Growing":
        def write(items: Tensor, position: Tensor, x: Tensor) -> Tensor:
            return put_item(_accepting(items, x, None), position, x)

        position = _count(index)
        items = apply(write, [self.items, position, x], stack_type(x.type, None))
        return Growing(items, maximum(self.count, add(position, 1)))

    def stack(self, element: TensorType) -> Tensor:
        def pack(items: Tensor, positions: Tensor) -> Tensor:
            items = _readable(items, element, None)
            return stage_map(lambda position: [get_item(items, position)], [positions])[0]

        return apply(pack, [self.items, _positions(self.count)], stack_type(element, UNKNOWN))


@op()
def _positions(count: Any) -> Tensor:
    return iota(count, dtypes.int64)
