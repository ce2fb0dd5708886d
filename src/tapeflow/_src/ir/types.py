"""The types of values in a graph: tensors, and lists of them."""

import enum
import weakref
from collections.abc import Iterable
from typing import TypeGuard

from tapeflow._src._native import OpaqueType, Tensor, TensorType
from tapeflow._src.ir import sizes
from tapeflow._src.ir.dtypes import DType

__all__ = ["Tensor", "TensorType"]


class Contents(enum.Enum):
    """What is known of the items of a list."""

    NOTHING = enum.auto()  # None has been written. Such a list converts to any other.
    UNIFORM = enum.auto()  # All have the type `item`.
    MIXED = enum.auto()  # They differ in shape, so reading one has to wait for a run.
    PENDING = enum.auto()  # It depends on sizes that are not known yet. All fit `item`.


_interned: "weakref.WeakValueDictionary[object, ListType]" = weakref.WeakValueDictionary()


class ListType(OpaqueType):
    """A list of tensors of one dtype, or of such lists. Its length is no part of its type.

    Each item carries its own shape. A position that was never written is a hole, which reads as
    zeros, so the empty list is a zero of any length and lists can be tangents and cotangents. A
    batch of lists is one list, in which each item has the batch axis.

    A list of a fixed length whose items agree is kept as a table: a tensor with one more axis. So a
    pending list may turn out to be a table, and a list that holds nothing has the `room` of the
    table that its first item will make of it, if any.
    """

    item: TensorType
    contents: Contents
    room: int | None

    def __new__(
        cls, item: TensorType, contents: Contents | None = None, room: int | None = None
    ) -> "ListType":
        """By default the list is uniform, or pending if `item` is not concrete."""
        contents = contents or (Contents.UNIFORM if item.concrete else Contents.PENDING)
        if contents in (Contents.NOTHING, Contents.MIXED):
            item = TensorType(item.dtype, None)
        made = super().__new__(cls, item.dtype, contents is not Contents.PENDING)
        made.item, made.contents, made.room = item, contents, room
        return _interned.setdefault((item, contents, room), made)

    def __repr__(self) -> str:
        if self.contents is Contents.NOTHING:
            return f"list<no {self.dtype.name}{'' if self.room is None else f' of {self.room}'}>"
        return f"list<{'mixed ' if self.contents is Contents.MIXED else ''}{self.item!r}>"


def unwritten(dtype: DType, room: int | None = None) -> ListType:
    return ListType(TensorType(dtype, None), Contents.NOTHING, room)


def is_list(value_type: TensorType) -> TypeGuard[ListType]:
    return type(value_type) is ListType


def holds(value_type: TensorType, contents: Contents) -> bool:
    """Whether a type is that of a list with such contents, at any depth."""
    return is_list(value_type) and (
        value_type.contents is contents or holds(value_type.item, contents)
    )


def is_unwritten(value_type: TensorType) -> TypeGuard[ListType]:
    return is_list(value_type) and value_type.contents is Contents.NOTHING


def with_axis(example: TensorType, axis: int, *size: int) -> TensorType:
    """The type with an axis of `size` inserted, or with no size, removed. Lists pass that on."""
    if is_list(example):
        return ListType(with_axis(example.item, axis, *size), example.contents, example.room)
    if example.dims is None:
        return example
    rest = example.dims[axis:] if size else example.dims[axis + 1 :]
    return TensorType(example.dtype, (*example.dims[:axis], *size, *rest))


def batch_type(example: TensorType, size: int) -> TensorType:
    return with_axis(example, 0, size)


def example_type(batch: TensorType) -> TensorType:
    return with_axis(batch, 0)


def relate_types(left: Iterable[TensorType], right: Iterable[TensorType]) -> None:
    """Compares the symbolic sizes of types that stand for the same values."""
    for a, b in zip(left, right, strict=False):
        if is_list(a) and is_list(b):
            relate_types([a.item], [b.item])
        elif a.dims is not None and b.dims is not None:
            sizes.all_equal(a.dims, b.dims)


def joined_type(a: TensorType, b: TensorType) -> TensorType | None:
    """The concrete type that values of both types convert to, if there is one."""
    if not (a.concrete and b.concrete and a.dtype is b.dtype):
        return None
    if a is b:
        return a
    for empty, other in ((a, b), (b, a)):
        if is_unwritten(empty) and not is_unwritten(other):
            room = None if is_list(other) or not other.dims else other.dims[0]
            return other if room == empty.room else None
    if not (is_list(a) and is_list(b)) or is_unwritten(a):
        return None
    item = joined_type(a.item, b.item)
    if item is None and (is_list(a.item) or is_list(b.item)):
        return None
    return ListType(a.item, Contents.MIXED) if item is None else ListType(item)


def common_type(a: TensorType, b: TensorType) -> TensorType:
    """The most exact type that says nothing false of either, which have one dtype."""
    if a is b:
        return a
    if not (is_list(a) or is_list(b)):
        return TensorType(a.dtype, sizes.common_dims(a.dims, b.dims))
    items = [t.item if is_list(t) else example_type(t) for t in (a, b) if not is_unwritten(t)]
    item = common_type(items[0], items[-1]) if items else TensorType(a.dtype, None)
    return ListType(item, Contents.PENDING)
