"""TensorArray."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src._native import current_trace
from tapeflow._src.control_flow.stacks import item_type
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import ConversionError, to_tensor
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.shapes import TensorShape, dims_of
from tapeflow._src.ir.sizes import UNKNOWN, Dims
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType, common_type, is_unwritten
from tapeflow._src.ops.array import shapes
from tapeflow._src.ops.array.indexing import gather
from tapeflow._src.ops.control_flow.forms import Composite, Form, Leaf
from tapeflow._src.ops.control_flow.loops import sweep
from tapeflow._src.ops.control_flow.stores import (
    Listed,
    Packed,
    Packing,
    PickledRagged,
    PickledTable,
    part_types,
)
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.util.errors import DTypeError, ShapeError


def _integer(value: TensorLike, what: str) -> int | Tensor:
    """A scalar index or size: a Python int if it is known, or else an int64 tensor."""
    if type(value) is int:
        return value
    x = to_tensor(value)
    if not x.dtype.is_integer:
        raise DTypeError(f"the {what} of a TensorArray must be an integer, not {x.type}")
    if x.dims:
        raise ShapeError(f"the {what} of a TensorArray must be a scalar, not {x.type}")
    known = static_value(x)
    return cast(with_shape(x, ()), dtypes.int64) if known is None else int(known)


class TensorArray(Composite):
    """A list of tensors that is written and read at run-time positions, also in a traced loop.

    Always go on with the array that a method returns: eagerly the array itself changes, but in a
    trace it does not. An element that was never written reads as zeros. A read or a write costs the
    size of one element, in the gradient too.

    Args:
        dtype: The dtype of the elements.
        size: The number of elements, an integer scalar.
        dynamic_size: Whether a write past the end grows the array.
        clear_after_read: Ignored: reading never clears an element.
        tensor_array_name: Ignored.
        handle: Must be None.
        flow: Must be None.
        infer_shape: Whether all elements must have the shape of the first that is written.
        element_shape: What is known of the shape of every element. A traced loop needs it to read
            the array before its first write.
        colocate_with_first_write_call: Ignored.
        name: Ignored.

    Examples:
        >>> array = tf.TensorArray(tf.int32, size=0, dynamic_size=True)
        >>> array = array.write(0, [1, 2]).write(2, [5, 6])
        >>> array.stack().numpy().tolist()
        [[1, 2], [0, 0], [5, 6]]
        >>> array.concat().numpy().tolist()
        [1, 2, 0, 0, 5, 6]
    """

    # Tells an array that was written at an unknown rank from one that was never written.
    _has_unknown_rank = False

    def __init__(
        self,
        dtype: DTypeLike,
        size: TensorLike | None = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        handle: None = None,
        flow: None = None,
        infer_shape: bool = True,
        element_shape: ShapeLike | None = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
    ) -> None:
        if handle is not None or flow is not None or size is None:
            raise ValueError("a TensorArray is made from a size, not from a handle or a flow")
        self.dtype, self.dynamic_size = dtypes.as_dtype(dtype), bool(dynamic_size)
        self._infers_shape, self._dims = infer_shape, dims_of(element_shape)
        count = _integer(size, "size")
        if isinstance(count, int) and count < 0:
            raise ShapeError(f"the size of a TensorArray must not be negative, not {count}")
        self._store: Listed | Packed = (
            Listed([None] * count, self.dynamic_size)
            if isinstance(count, int)
            else Packed.empty(self._packing, count, self._element)
        )

    @property
    def element_shape(self) -> TensorShape:
        """What is known of the shape of every element."""
        return TensorShape(self._dims)

    @property
    def _element(self) -> TensorType:
        return TensorType(self.dtype, self._dims)

    @property
    def _length(self) -> int:
        """The size that the array keeps through loops and branches, or UNKNOWN."""
        return UNKNOWN if self.dynamic_size else self._store.length

    @property
    def _packing(self) -> Packing:
        return Packing(self.dynamic_size, uniform=self._infers_shape or self._element.concrete)

    def _packed(self) -> Packed:
        """The store in a form that takes run-time positions."""
        store, element = self._store, self._element
        if isinstance(store, Packed):
            return store
        written = {i: x for i, x in enumerate(store.items) if x is not None}
        if written and self._packing.uniform:
            return Packed.of_rows(self._packing, store.stack(element))
        packed = Packed.empty(self._packing, store.size(), element)
        for index, x in written.items():
            packed = packed.write(index, x, element)
        return packed

    def _listed(self) -> Listed | None:
        """The store as a Python list, if it is one or its elements are at hand."""
        if isinstance(self._store, Packed) and current_trace() is None:  # A function's result.
            self._store = Listed(self._store.unpacked(self._element), self.dynamic_size)
        return self._store if isinstance(self._store, Listed) else None

    def _changed(self, store: Listed | Packed, dims: Dims | None) -> TensorArray:
        # Eagerly, as in TensorFlow, the array itself changes.
        array = copy.copy(self) if current_trace() or not isinstance(store, Listed) else self
        array._store, array._dims, array._has_unknown_rank = store, dims, dims is None
        return array

    def _converted(self, value: TensorLike) -> Tensor:
        try:
            return to_tensor(value, self.dtype)
        except ConversionError as error:
            raise ConversionError(f"cannot write to this TensorArray: {error}") from None

    def _dims_with(self, dims: Dims | None) -> Dims | None:
        try:
            merged = sizes.merge_dims(self._dims, dims)
        except ShapeError as error:
            raise ShapeError(f"the elements of a TensorArray must agree, but {error}") from None
        return merged if self._infers_shape else self._dims

    def size(self, name: str | None = None) -> Tensor:
        """Counts the elements, written or not.

        Args:
            name: Ignored.

        Returns:
            An int32 scalar.
        """
        return cast(to_tensor(self._store.size()), dtypes.int32)

    def read(self, index: TensorLike, name: str | None = None) -> Tensor:
        """Reads one element.

        Args:
            index: Its position, an integer scalar that is not negative.
            name: Ignored.

        Returns:
            The element, or zeros if it was never written.

        Raises:
            InvalidArgumentError: If `index` is out of range.
        """
        index = _integer(index, "index")
        if isinstance(index, int) and (listed := self._listed()):
            return listed.read(index, self._element)
        return self._packed().read(index, self._element)

    def write(self, index: TensorLike, value: TensorLike, name: str | None = None) -> TensorArray:
        """Writes one element, in place of any that was there.

        Args:
            index: Its position, an integer scalar. It may lie past the end with `dynamic_size`.
            value: A tensor of the array's dtype, or what converts to one.
            name: Ignored.

        Returns:
            The array to go on with.

        Raises:
            InvalidArgumentError: If `index` is out of range, or the shape does not fit.
        """
        index, x = _integer(index, "index"), self._converted(value)
        dims = self._dims_with(x.dims)
        x = with_shape(x, dims)
        if isinstance(index, int) and (listed := self._listed()):
            return self._changed(listed.write(index, x), dims)
        return self._changed(self._packed().write(index, x, TensorType(self.dtype, dims)), dims)

    def stack(self, name: str | None = None) -> Tensor:
        """Joins the elements, which must have one shape, along a new first axis.

        Args:
            name: Ignored.

        Returns:
            A tensor of shape `[size, *element_shape]`.
        """
        return self._store.stack(self._element)

    def gather(self, indices: TensorLike, name: str | None = None) -> Tensor:
        """Stacks the elements at some positions. All the elements must have one shape.

        Args:
            indices: A vector of positions.
            name: Ignored.

        Returns:
            A tensor of shape `[len(indices), *element_shape]`.
        """
        return gather(self.stack(), to_tensor(indices, hint=dtypes.int32))

    def concat(self, name: str | None = None) -> Tensor:
        """Joins the elements along their first axis, in which they may differ.

        Args:
            name: Ignored.

        Returns:
            A tensor of the rank of the elements.
        """
        return self._store.concat(self._element)

    def unstack(self, value: TensorLike, name: str | None = None) -> TensorArray:
        """Replaces the elements by the slices of a tensor along its first axis.

        Args:
            value: A tensor with no more slices than the array has room for, unless that can grow.
            name: Ignored.

        Returns:
            The array to go on with, which has one element for each slice.
        """
        x = self._converted(value)
        if x.dims == ():
            raise ShapeError("cannot unstack a scalar into a TensorArray")
        count, room = (x.dims or [UNKNOWN])[0], self._store.length
        if not self.dynamic_size and UNKNOWN not in (count, room) and count > room:
            raise ShapeError(f"cannot unstack {count} slices into a TensorArray of size {room}")
        store = (
            Packed.of_rows(self._packing, x)
            if current_trace()
            else Listed(list(x), self.dynamic_size)
        )
        return self._changed(store, self._dims_with(x.dims and x.dims[1:]))

    def scatter(
        self, indices: TensorLike, value: TensorLike, name: str | None = None
    ) -> TensorArray:
        """Writes the slices of a tensor at some positions. Of repeated positions, the last wins.

        Args:
            indices: A vector of positions.
            value: A tensor with one slice for each position.
            name: Ignored.

        Returns:
            The array to go on with.
        """
        pairs = to_tensor(indices, hint=dtypes.int32), self._converted(value)
        return sweep(lambda array, pair: (array.write(*pair), ()), self, pairs)[0]

    def split(
        self, value: TensorLike, lengths: Sequence[int] | Tensor, name: str | None = None
    ) -> TensorArray:
        """Replaces the elements by pieces of a tensor, which undoes `concat`.

        Args:
            value: The tensor to cut along its first axis.
            lengths: The first size of each piece.
            name: Ignored.

        Returns:
            The array to go on with, which has one element for each piece.

        Examples:
            >>> array = tf.TensorArray(tf.int32, 2, infer_shape=False).split([1, 2, 3], [1, 2])
            >>> array.read(1).numpy().tolist()
            [2, 3]
        """
        pieces = shapes.split(self._converted(value), lengths)
        dims = functools.reduce(sizes.common_dims, [x.dims for x in pieces])
        return self._changed(Listed(list(pieces), self.dynamic_size), self._dims_with(dims))

    def identity(self) -> TensorArray:
        """Returns the array itself: effects keep their order without its help."""
        return self

    def close(self, name: str | None = None) -> None:
        """Does nothing: an array's memory is freed when nothing refers to it.

        Args:
            name: Ignored.
        """

    # The Python lists that traced loops append to are kept in arrays too.

    @classmethod
    def _for_appending(cls, element: TensorType) -> TensorArray:
        array = cls(element.dtype, 0, dynamic_size=True, infer_shape=False)
        return array._loosened(element)

    def _loosened(self, element: TensorType) -> TensorArray:
        """The same array, which promises no more of its elements than that they fit `element`."""
        array = copy.copy(self)
        array._dims = element.dims
        return array

    def _appended(self, value: TensorLike) -> TensorArray:
        x = self._converted(value)
        element = common_type(self._element, x.type)
        return self._changed(self._packed().append(x, element), element.dims)

    def _count(self) -> Tensor:
        return to_tensor(self._store.size(), dtypes.int64)

    def _tensors(self) -> list[Tensor]:
        store = self._store
        return (
            store.parts()
            if isinstance(store, Packed)
            else [x for x in store.items if x is not None]
        )

    def _carried_form(self) -> _ArrayForm:
        return _ArrayForm(self._layout, self._has_unknown_rank)

    @property
    def _layout(self) -> _Layout:
        return _Layout(self.dtype, self.dynamic_size, self._infers_shape, self._dims, self._length)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_store": self._listed() or self._store}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if isinstance(store := state["_store"], PickledTable | PickledRagged):
            self._store = Listed(store.items(), self.dynamic_size)

    def __copy__(self) -> TensorArray:
        array = object.__new__(TensorArray)
        vars(array).update(vars(self))
        return array

    def __repr__(self) -> str:
        return f"<tf.TensorArray dtype={self.dtype.name} element_shape={self.element_shape}>"

    def _take_apart(self) -> tuple[list[Tensor], _Layout]:
        # An eager argument is taken apart again inside the trace, and must stay eager there.
        items = self._store.items if isinstance(self._store, Listed) else ()
        traced = any(type(x) is Symbol for x in items)
        with contextlib.nullcontext() if traced or not current_trace() else eagerly():
            parts = self._packed().parts()
        return parts, self._layout

    @classmethod
    def _put_together(cls, static: _Layout, parts: Sequence[Tensor]) -> TensorArray:
        array = cls(static.dtype, 0, static.grows, infer_shape=static.infers_shape)
        array._dims = static.dims
        array._has_unknown_rank = static.dims is None and not is_unwritten(parts[0].type)
        array._store = Packed.from_parts(array._packing, parts, static.length)
        return array


class _Layout(NamedTuple):
    """All that a TensorArray is, apart from its tensors."""

    dtype: DType
    grows: bool
    infers_shape: bool
    dims: Dims | None
    length: int


@dataclasses.dataclass(frozen=True)
class _ArrayForm:
    """How a TensorArray passes through a loop or a branch."""

    layout: _Layout
    has_unknown_rank: bool

    @property
    def _element(self) -> TensorType:
        return TensorType(self.layout.dtype, self.layout.dims)

    @property
    def _packing(self) -> Packing:
        return Packing(self.layout.grows, self.layout.infers_shape or self._element.concrete)

    @property
    def _is_blank(self) -> bool:
        """Whether the array has no elements yet, and will take the shape of its first."""
        return self.layout.infers_shape and self.layout.dims is None and not self.has_unknown_rank

    def types(self) -> list[TensorType]:
        return part_types(self._packing, self._element, self.layout.length)

    def parts(self, leaf: Leaf) -> list[Tensor]:
        assert isinstance(leaf, TensorArray)
        packed = leaf._packed()
        if packed.packing.is_table and not self._packing.is_table:
            packed = Packed.of_rows(self._packing, packed.stack(leaf._element))
        return packed.parts()

    def whole(self, parts: Sequence[Tensor]) -> TensorArray:
        array = TensorArray._put_together(self.layout, parts)
        array._has_unknown_rank = self.has_unknown_rank
        if self.layout.infers_shape:
            array._dims = array._dims_with(item_type(parts[0].type).dims)
        return array

    def joined(self, other: Form) -> Form | None:
        if not isinstance(other, _ArrayForm):
            return None
        a, b = self.layout, other.layout
        shapes = [form.layout.dims for form in (self, other) if not form._is_blank]
        dims = functools.reduce(sizes.common_dims, shapes) if shapes else None
        length = a.length if a.length == b.length else UNKNOWN
        layout = _Layout(
            a.dtype, a.grows or b.grows, a.infers_shape and b.infers_shape, dims, length
        )
        return _ArrayForm(layout, bool(shapes) and dims is None)

    def holds(self, other: Form) -> bool:
        joined = self.joined(other)
        if not isinstance(joined, _ArrayForm):
            return False
        dims = None if self._is_blank else joined.layout.dims
        return joined.layout._replace(dims=dims) == self.layout and joined._packing == self._packing
