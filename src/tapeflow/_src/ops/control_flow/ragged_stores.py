"""The stores of a TensorArray whose elements may differ in shape.

The elements are padded to the largest so far, and a second store holds their own shapes. While they
happen to agree, a loop that only writes keeps its shapes, and so runs natively.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from tapeflow._src.control_flow.loop import itemwise
from tapeflow._src.control_flow.stacks import is_opaque, item_type, stack_type
from tapeflow._src.deferred.pending import Pending, apply, defer
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.masks import boolean_mask
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.ops.control_flow.stores import Dense, Growing, merge_first_axes
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_or, equal, less
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.reductions import reduce_max

_SHAPE = TensorType(dtypes.int32, (UNKNOWN,))


def _cropped(x: Tensor, dims: Tensor) -> list[Tensor]:
    sizes = static_value(dims).tolist()  # type: ignore[union-attr]
    return [layout.slice(x, sizes, [0] * len(sizes))]


def _padded(x: Tensor, dims: Sequence[int]) -> Tensor:
    return layout.pad(x, dims, [0] * len(dims))


def _padded_item(items: Tensor, x: Tensor) -> Tensor:
    dims = item_type(items.type).dims
    return _padded(x, tuple(map(max, dims, x.dims))) if len(dims) == len(x.dims) else x


def _padded_items(items: Tensor, x: Tensor) -> Tensor:
    dims = item_type(items.type).dims
    if dims == x.dims or len(dims) != len(x.dims):  # The write will fill or refuse it.
        return items
    leading = () if is_opaque(items) else items.dims[:1]
    return itemwise(lambda item: _padded(item, (*leading, *x.dims)), items)


def _uniform(table: Tensor, shapes: Tensor) -> Tensor:
    if shapes.type.size:
        same = equal(shapes, constant(table.dims[1:], dtypes.int32))
        unwritten = equal(reduce_max(shapes, [1], keepdims=True), 0)
        check(bitwise_or(same, unwritten), "cannot stack elements whose shapes are ", shapes)
    return table


def _joined(table: Tensor, shapes: Tensor) -> Tensor:
    if not shapes.type.size:
        return merge_first_axes(table)
    return boolean_mask(table, less(iota(table.dims[1]), layout.narrow(shapes, 1, 0, 1)))


def _shape_of_each(table: Tensor) -> Tensor:
    count, *dims = table.dims
    return layout.broadcast(constant(dims, dtypes.int32), (count, len(dims)))


@dataclasses.dataclass
class Ragged:
    """Two stores of the class `inner`: padded elements, and shapes."""

    inner: ClassVar[Any]
    values: Any
    shapes: Any

    @classmethod
    def blank(cls, count: int | Tensor, element: TensorType) -> "Ragged":
        return cls(cls.inner.blank(count, element), cls.inner.blank(count, _SHAPE))

    @classmethod
    def of(cls, table: Tensor) -> "Ragged":
        shapes = apply(_shape_of_each, [table], stack_type(_SHAPE, UNKNOWN))
        return cls(cls.inner.of(table), cls.inner.of(shapes))

    @classmethod
    def from_parts(cls, parts: Sequence[Tensor], length: Any) -> "Ragged":
        half = len(parts) // 2
        return cls(*(cls.inner.from_parts(some, length) for some in (parts[:half], parts[half:])))

    @classmethod
    def part_types(cls, element: TensorType, length: Any) -> list[TensorType]:
        return [t for item in (element, _SHAPE) for t in cls.inner.part_types(item, length)]

    @property
    def length(self) -> Any:
        return self.values.length

    def parts(self) -> list[Tensor]:
        return [*self.values.parts(), *self.shapes.parts()]

    def element_dims(self) -> Any:
        return None

    def size(self) -> Any:
        return self.values.size()

    def read(self, index: int | Tensor, element: TensorType) -> Tensor:
        inputs = [self.values.read(index, element), self.shapes.read(index, _SHAPE)]
        return defer(Pending(_cropped, [element], [frozenset([0])], frozenset([1])), inputs)[0]

    def write(self, index: int | Tensor, x: Tensor) -> "Ragged":
        items, *rest = self.values.parts()
        dims = x.dims and (UNKNOWN,) * len(x.dims)
        element, length = TensorType(x.dtype, dims), None if is_opaque(items) else self.length
        padded = apply(_padded_item, [items, x], element)
        items = apply(_padded_items, [items, padded], stack_type(element, length))
        values = self.inner.from_parts([items, *rest], self.length)
        return type(self)(values.write(index, padded), self.shapes.write(index, shape(x)))

    def _tables(self, element: TensorType) -> list[Tensor]:
        return [self.values.stack(element), self.shapes.stack(_SHAPE)]

    def stack(self, element: TensorType) -> Tensor:
        return apply(_uniform, self._tables(element), stack_type(element, self.length))

    def concat(self, element: TensorType) -> Tensor:
        dims = element.dims and (UNKNOWN, *element.dims[1:])
        return apply(_joined, self._tables(element), TensorType(element.dtype, dims))


class RaggedDense(Ragged):
    inner = Dense


class RaggedGrowing(Ragged):
    inner = Growing
