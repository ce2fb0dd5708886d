"""Stacks: the values that a loop reads or leaves at each step.

When the number of steps is known while tracing, a stack is dense: a tensor with one more axis.
Otherwise it is opaque: a list of buffers, whose type has a dtype of its own and the shape of one
item. An opaque stack reads as zeros past its end, so the empty one is a zero of any length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src.deferred.pending import apply, batch_type
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import Invariant, Primitive
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor, TensorType

COUNT = TensorType(dtypes.int64, ())


class StackDType(DType):
    """The dtype of opaque stacks whose items have the dtype `item`."""

    def __init__(self, item: DType) -> None:
        super().__init__(f"stack<{item.name}>", "O", 0, "")
        _native.DType.__init__(self, 0, "", item.differentiable)
        self.item, self.numpy = item, np.dtype(object)

    def zeros(self, dims: Dims) -> Tensor:
        return empty_stack.bind(params=TypeParams(TensorType(self, dims)))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        from tapeflow._src.control_flow.lists import (
            add_stacks,  # Loops are in turn defined over stacks.
        )

        return apply(add_stacks, [a, b], a.type)

    def itemwise(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        from tapeflow._src.control_flow.loop import itemwise

        return itemwise(function, stack)


_stack_dtype = functools.cache(StackDType)


def is_opaque(value: Tensor | TensorType) -> bool:
    return isinstance(value.dtype, StackDType)


def stack_type(item: TensorType, length: Any) -> TensorType:
    """The type of `length` items, where None is a length that only a run decides."""
    if length is None or is_opaque(item):
        return TensorType(_stack_dtype(item.dtype), item.dims)
    return batch_type(item, length)


def item_type(stack: TensorType) -> TensorType:
    if isinstance(stack.dtype, StackDType):
        return TensorType(stack.dtype.item, stack.dims)
    return TensorType(stack.dtype, None if stack.dims is None else stack.dims[1:])


class Items:
    """An opaque stack as NumPy references see it, inside an array of one object."""

    def __init__(self, arrays: Sequence[Any] = ()) -> None:
        self.arrays = arrays


def read_item(array: Any, stack: TensorType, position: int) -> Any:
    """The reference for one step's slice of a stack."""
    if not is_opaque(stack):
        return array[position, ...]
    arrays, item = array.item().arrays, item_type(stack)
    if position < len(arrays):
        return arrays[position]
    return np.asarray(Items()) if is_opaque(item) else np.zeros(item.dims, item.dtype.numpy)


def join_items(arrays: Sequence[Any], stack: TensorType) -> Any:
    """The reference for a finished stack."""
    if is_opaque(stack):
        return Items(arrays)
    return np.stack(arrays) if arrays else np.zeros(stack.dims, stack.dtype.numpy)


class TypeParams(NamedTuple):
    type: TensorType


class EmptyStack(Primitive[TypeParams]):
    name = "empty_stack"
    cheap, cacheable = True, False

    def infer(self, types: Sequence[TensorType], params: TypeParams) -> TensorType:
        return params.type

    def reference(self, arrays: Sequence[np.ndarray], params: TypeParams) -> Any:
        return Items()


class StackLength(Primitive[NoParams]):
    name = "stack_length"
    cheap, cacheable, differentiable = True, False, False

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        return COUNT

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Any:
        (stack,) = arrays
        return len(stack.item().arrays)

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Invariant:
        return Invariant(self.bind(*call.inputs))


empty_stack, stack_length = EmptyStack(), StackLength()
