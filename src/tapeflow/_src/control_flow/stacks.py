"""Stacks: the values that a loop reads or leaves at each step, and the elements of a TensorArray.

A stack is a list. Where its length is known while tracing and its items agree, it is kept as a
table instead: a tensor with one more axis, which kernels and XLA can work on.
"""

from collections.abc import Sequence

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.host_lists import HostList, host_zeros, item_at
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import (
    ListType,
    Tensor,
    TensorType,
    batch_type,
    example_type,
    is_list,
    is_unwritten,
    joined_type,
)
from tapeflow._src.primitives.layout import zeros
from tapeflow._src.primitives.lists import TypeParams

COUNT = TensorType(dtypes.int64, ())


def stack_type(item: TensorType, length: int | None) -> TensorType:
    """The type of `length` items, where None is a length that only a run decides."""
    return ListType(item) if length is None or is_list(item) else batch_type(item, length)


def item_type(stack: TensorType) -> TensorType:
    return stack.item if is_list(stack) else example_type(stack)


def least_type(element: TensorType) -> TensorType:
    """The type of an element where there is none to tell its shape: unknown sizes count as 0."""
    return TensorType(element.dtype, tuple(0 if n is UNKNOWN else n for n in element.dims or ()))


def read_item(stack: np.ndarray, item: TensorType, position: int) -> np.ndarray:
    """The reference for one step's slice of a stack."""
    if not isinstance(stack, HostList):
        return stack[position, ...]
    found = item_at(stack, position)
    return host_zeros(item) if found is None else found


def join_items(items: Sequence[np.ndarray], stack: TensorType) -> np.ndarray:
    """The reference for a finished stack."""
    if is_list(stack):
        return HostList.of(items)
    return np.stack(items) if items else host_zeros(stack)


def _fitting(value: np.ndarray | None, value_type: TensorType) -> np.ndarray | None:
    """The value, with holes for the items that the type does not allow."""
    if value is None or isinstance(value, HostList) != is_list(value_type):
        return None
    if is_unwritten(value_type):
        return HostList.of()
    if is_list(value_type):
        return HostList.of(_fitting(item, value_type.item) for item in value)
    return value if value_type.dims in (None, value.shape) else None


class ConvertList(Primitive[TypeParams]):
    """The same items under another type. Only a cotangent is ever given a narrower one."""

    name = "convert_list"
    linear, cacheable = True, False

    def infer(self, types: Sequence[TensorType], params: TypeParams) -> TensorType:
        return params.type

    def reference(self, arrays: Sequence[np.ndarray], params: TypeParams) -> np.ndarray | None:
        return _fitting(arrays[0], params.type)

    def transpose(self, call: Call[TypeParams], cotangent: Tensor, index: int) -> Tensor:
        return self.bind(cotangent, params=TypeParams(call.inputs[0].type))

    def batch(self, call: Call[TypeParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(call.inputs[0], params=TypeParams(batch_type(call.params.type, size)))


convert_list = ConvertList()


def widened(x: Tensor, like: TensorType) -> Tensor:
    """A stack in a type that holds values of the type `like` too. Other values are left alone."""
    wide = joined_type(x.type, like)
    if wide is None or wide is x.type:
        return x
    return zeros(wide) if is_unwritten(x.type) else convert_list.bind(x, params=TypeParams(wide))
