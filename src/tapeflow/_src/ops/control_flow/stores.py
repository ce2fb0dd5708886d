"""The two ways in which a TensorArray holds its elements."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from tapeflow._src._native import current_trace
from tapeflow._src.control_flow import elements
from tapeflow._src.control_flow.stacks import COUNT, least_type, stack_type
from tapeflow._src.control_flow.staging import stack_items
from tapeflow._src.deferred.pending import zeros_like
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.primitive import given
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Contents, Tensor, TensorType, holds, is_unwritten
from tapeflow._src.ops.array.shapes import concat, shape, stack
from tapeflow._src.primitives.arithmetic import less, maximum
from tapeflow._src.primitives.elementwise import add, select
from tapeflow._src.primitives.layout import zeros
from tapeflow._src.primitives.ties import anchor_for, tie
from tapeflow._src.util.errors import InvalidArgumentError, OutOfRangeError


class PositionError(OutOfRangeError, InvalidArgumentError):
    """TensorFlow raises the first base class eagerly, and the second from a graph."""


@dataclasses.dataclass
class Listed:
    """A Python list, with None where nothing was written. Positions must be known."""

    items: list[Tensor | None]
    grows: bool
    # In a trace, it stands for all that was written. What is never read has a gradient of zeros.
    anchor: Tensor | None = None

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
        return zeros(least_type(element)) if like is None else zeros_like(like)

    def _filled(self, element: TensorType) -> list[Tensor]:
        missing = functools.cache(lambda: self._zeros(element))
        return [missing() if x is None else x for x in self.items]

    def read(self, index: int, element: TensorType) -> Tensor:
        self._check(index, self.length)
        found = self.items[index]
        x = self._zeros(element) if found is None else found
        return x if self.anchor is None else tie(x, self.anchor)

    def write(self, index: int, x: Tensor) -> "Listed":
        self._check(index, math.inf if self.grows else self.length)
        items = list(self.items) if current_trace() else self.items
        items += [None] * (index + 1 - len(items))
        items[index] = x
        if current_trace() is None or not x.dtype.differentiable:
            return Listed(items, self.grows)
        return Listed(items, self.grows, anchor_for(given([self.anchor, x])))

    def stack(self, element: TensorType) -> Tensor:
        return stack(self._filled(element)) if self.items else stack_items([], element)

    def concat(self, element: TensorType) -> Tensor:
        if not self.items:
            return elements.merge_first_axes(self.stack(element))
        return concat(self._filled(element), 0)


@dataclasses.dataclass(frozen=True)
class Packing:
    """What decides the tensors that a packed store is made of."""

    grows: bool
    uniform: bool  # Whether the elements must have one shape.

    @property
    def is_table(self) -> bool:
        return self.uniform and not self.grows


@dataclasses.dataclass(frozen=True)
class Packed:
    """A stack of the IR, which takes run-time positions and passes through loops and branches."""

    packing: Packing
    items: Tensor
    count: Tensor | None  # A table knows its own length.
    length: int  # The size, or UNKNOWN.

    @classmethod
    def empty(cls, packing: Packing, size: int | Tensor, element: TensorType) -> "Packed":
        count = to_tensor(size, dtypes.int64)
        length = size if isinstance(size, int) and not packing.grows else UNKNOWN
        if packing.is_table:
            return cls(packing, elements.empty_table(element, count), None, length)
        return cls(packing, elements.empty_list(element), count, length)

    @classmethod
    def of_rows(cls, packing: Packing, table: Tensor) -> "Packed":
        length = table.dims[0] if table.dims and not packing.grows else UNKNOWN
        if packing.is_table:
            return cls(packing, table, None, length)
        return cls(packing, elements.list_of_rows(table), shape(table, dtypes.int64)[0], length)

    @classmethod
    def from_parts(cls, packing: Packing, parts: Sequence[Tensor], length: int) -> "Packed":
        return cls(packing, parts[0], None if packing.is_table else parts[1], length)

    def parts(self) -> list[Tensor]:
        return [self.items] if self.count is None else [self.items, self.count]

    def size(self) -> int | Tensor:
        if self.length is not UNKNOWN:
            return self.length
        return elements.room(self.items) if self.count is None else self.count

    def unpacked(self, element: TensorType) -> list[Tensor | None]:
        """The elements of an eager store, by ops that recorders see."""
        count = int(self.size())
        if is_unwritten(self.items.type):
            return [None] * count
        if holds(self.items.type, Contents.MIXED):
            return [self.read(index, element) for index in range(count)]
        return list(self.stack(element))

    def _inside(self, position: Tensor) -> Tensor:
        """A list reads as zeros past its end, but refuses a negative position."""
        return position if self.count is None else select(less(position, self.count), position, -1)

    def read(self, index: int | Tensor, element: TensorType) -> Tensor:
        return elements.read(self.items, self._inside(to_tensor(index, dtypes.int64)), element)

    def write(self, index: int | Tensor, x: Tensor, element: TensorType) -> "Packed":
        position, count = to_tensor(index, dtypes.int64), self.count
        if self.packing.grows:
            count = maximum(self.size(), add(position, 1))
        else:
            position = self._inside(position)
        items = elements.write(self.items, position, x, element, self.packing.uniform)
        return dataclasses.replace(self, items=items, count=count)

    def append(self, x: Tensor, element: TensorType) -> "Packed":
        """Unlike a write at the size, it leaves a count that follows from the number of steps."""
        assert self.count is not None
        items = elements.write(self.items, self.count, x, element, uniform=False)
        return dataclasses.replace(self, items=items, count=add(self.count, 1))

    def stack(self, element: TensorType) -> Tensor:
        return elements.stack(self.items, to_tensor(self.size(), dtypes.int64), element)

    def concat(self, element: TensorType) -> Tensor:
        return elements.concat(self.items, to_tensor(self.size(), dtypes.int64), element)


def part_types(packing: Packing, element: TensorType, length: int) -> list[TensorType]:
    """Types that cover the parts of a packed store, whatever is written to it."""
    if not element.concrete or (packing.is_table and length is UNKNOWN):
        items: TensorType = elements.pending_type(element)
    else:
        items = stack_type(element, length if packing.is_table else None)
    return [items] if packing.is_table else [items, COUNT]


class PickledTable:
    """The store of an array that a function returned, as pickles from 7871f42 have it."""

    table: Tensor

    def items(self) -> list[Tensor | None]:
        return list(self.table)


class PickledRagged:
    """Likewise for elements of different shapes, which were padded to one."""

    values: PickledTable
    shapes: PickledTable

    def items(self) -> list[Tensor | None]:
        pairs = zip(self.values.table, self.shapes.table.numpy(), strict=True)
        return [padded[tuple(map(slice, dims))] for padded, dims in pairs]
