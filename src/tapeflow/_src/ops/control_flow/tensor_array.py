"""TensorArray."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

from tapeflow._src._native import current_trace
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.convert import ConversionError, to_tensor
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.shapes import TensorShape, dims_of
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array import shapes
from tapeflow._src.ops.array.indexing import gather
from tapeflow._src.ops.control_flow.carries import Composite
from tapeflow._src.ops.control_flow.loops import sweep
from tapeflow._src.ops.control_flow.ragged_stores import Ragged, RaggedDense, RaggedGrowing
from tapeflow._src.ops.control_flow.stores import Dense, Growing, Listed
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.util import nest
from tapeflow._src.util.errors import DTypeError, ShapeError


def _integer(value: Any, what: str) -> int | Tensor:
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
    """A list of tensors that can be written and read at run-time positions, also in a traced loop.

    Always go on with the array that `write` returns. An element that was never written reads as
    zeros. With `dynamic_size`, a write past the end grows the array. Elements may differ in size
    if `infer_shape` is false. Reading never clears one, so `clear_after_read` is only a hint.
    """

    def __init__(
        self,
        dtype: Any,
        size: Any = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        handle: Any = None,
        flow: Any = None,
        infer_shape: bool = True,
        element_shape: Any = None,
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
        self._store: Any = (
            Listed([None] * count, self.dynamic_size)
            if isinstance(count, int)
            else self._kind.blank(count, self._element)
        )

    @property
    def element_shape(self) -> TensorShape:
        return TensorShape(self._dims)

    @property
    def _element(self) -> TensorType:
        return TensorType(self.dtype, self._dims)

    @property
    def _kind(self) -> Any:
        if self._infers_shape or self._element.concrete:
            return Growing if self.dynamic_size else Dense
        return RaggedGrowing if self.dynamic_size else RaggedDense

    def _packed(self) -> Any:
        """The store in a form that takes run-time positions."""
        if not isinstance(self._store, Listed):
            return self._store
        written = {i: x for i, x in enumerate(self._store.items) if x is not None}
        if written and not issubclass(self._kind, Ragged):
            return self._kind.of(self._store.stack(self._element))
        blank = self._kind.blank(self._store.size(), self._element)
        return functools.reduce(lambda store, entry: store.write(*entry), written.items(), blank)

    def _store_for(self, index: int | Tensor) -> Any:
        if not isinstance(index, int):
            return self._packed()
        if current_trace() is None and not isinstance(self._store, Listed):  # A function's result.
            self._store = Listed(self._unpacked(), self.dynamic_size)
        return self._store

    def _unpacked(self) -> list[Any]:
        if isinstance(self._store, Ragged):
            return [self._store.read(i, self._element) for i in range(int(self.size()))]
        return [None] * int(self.size()) if self._dims is None else list(self.stack())

    def _changed(self, store: Any, dims: Any) -> "TensorArray":
        # Eagerly, as in TensorFlow, the array itself changes.
        array = copy.copy(self) if current_trace() or not isinstance(store, Listed) else self
        array._store, array._dims = store, dims
        return array

    def _converted(self, value: Any) -> Tensor:
        try:
            return to_tensor(value, self.dtype)
        except ConversionError as error:
            raise ConversionError(f"cannot write to this TensorArray: {error}") from None

    def _dims_with(self, dims: Any) -> Any:
        try:
            merged = sizes.merge_dims(self._dims, dims)
        except ShapeError as error:
            raise ShapeError(f"the elements of a TensorArray must agree, but {error}") from None
        return merged if self._infers_shape else self._dims

    def size(self, name: str | None = None) -> Tensor:
        """Returns the number of elements."""
        return cast(to_tensor(self._store.size()), dtypes.int32)

    def read(self, index: Any, name: str | None = None) -> Tensor:
        """Returns one element."""
        index = _integer(index, "index")
        return self._store_for(index).read(index, self._element)  # type: ignore[no-any-return]

    def write(self, index: Any, value: Any, name: str | None = None) -> "TensorArray":
        """Returns the array with `value` at `index`."""
        index, x = _integer(index, "index"), self._converted(value)
        dims = self._dims_with(x.dims)
        return self._changed(self._store_for(index).write(index, with_shape(x, dims)), dims)

    def stack(self, name: str | None = None) -> Tensor:
        """Returns the elements joined along a new first axis."""
        return self._store.stack(self._element)  # type: ignore[no-any-return]

    def gather(self, indices: Any, name: str | None = None) -> Tensor:
        """Returns the elements at a vector of positions, stacked."""
        return gather(self.stack(), to_tensor(indices, hint=dtypes.int32))

    def concat(self, name: str | None = None) -> Tensor:
        """Returns the elements joined along their first axis."""
        return self._store.concat(self._element)  # type: ignore[no-any-return]

    def unstack(self, value: Any, name: str | None = None) -> "TensorArray":
        """Returns the array of the slices of `value` along its first axis."""
        x = self._converted(value)
        if x.dims == ():
            raise ShapeError("cannot unstack a scalar into a TensorArray")
        count, room = (x.dims or [UNKNOWN])[0], self._store.length
        if not self.dynamic_size and UNKNOWN not in (count, room) and count > room:
            raise ShapeError(f"cannot unstack {count} slices into a TensorArray of size {room}")
        store = self._kind.of(x) if current_trace() else Listed(list(x), self.dynamic_size)
        return self._changed(store, self._dims_with(x.dims and x.dims[1:]))

    def scatter(self, indices: Any, value: Any, name: str | None = None) -> "TensorArray":
        """Returns the array with the slices of `value` at a vector of positions."""
        pairs = to_tensor(indices, hint=dtypes.int32), self._converted(value)
        return sweep(lambda array, pair: (array.write(*pair), ()), self, pairs)[0]  # type: ignore[no-any-return]

    def split(self, value: Any, lengths: Any, name: str | None = None) -> "TensorArray":
        """Returns the array of the pieces of `value` that have `lengths` along its first axis."""
        pieces = shapes.split(self._converted(value), lengths)
        dims = functools.reduce(sizes.common_dims, [x.dims for x in pieces])
        return self._changed(Listed(list(pieces), self.dynamic_size), self._dims_with(dims))

    def identity(self) -> "TensorArray":
        """Returns an array with the same elements."""
        return self

    def close(self, name: str | None = None) -> None:
        """Does nothing: an array's memory is freed when nothing refers to it."""

    def parts(self) -> list[Tensor]:
        return self._packed().parts()  # type: ignore[no-any-return]

    def part_types(self) -> list[TensorType]:
        return self._kind.part_types(self._element, self._store.length)  # type: ignore[no-any-return]

    def with_parts(self, parts: Sequence[Tensor]) -> "TensorArray":
        store = self._kind.from_parts(parts, self._store.length)
        return self._changed(store, self._dims_with(store.element_dims()))

    def __repr__(self) -> str:
        return f"<tf.TensorArray dtype={self.dtype.name} element_shape={self.element_shape}>"


def _take_apart(array: TensorArray) -> tuple[Any, Any]:
    # An eager argument is taken apart again inside the trace, and must stay eager there.
    items = array._store.items if isinstance(array._store, Listed) else ()
    traced = any(type(x) is Symbol for x in items)
    with contextlib.nullcontext() if traced or not current_trace() else eagerly():
        store = array._packed()
    return store.parts(), (
        array.dtype,
        array.dynamic_size,
        array._infers_shape,
        array._dims,
        store.length,
    )


def _put_together(static: Any, parts: Sequence[Any]) -> TensorArray:
    dtype, grows, infers_shape, dims, length = static
    array = TensorArray(dtype, 0, grows, infer_shape=infers_shape, element_shape=dims)
    array._store = array._kind.from_parts(parts, length)
    return array


nest.register_composite(TensorArray, _take_apart, _put_together)
