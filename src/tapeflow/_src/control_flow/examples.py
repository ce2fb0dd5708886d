"""The loop that the vectorizer falls back to, which runs one example after another.

A batch of lists is one list of batches. For the loop it is turned into a list with one list for
each example, and such results are turned back.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.control_flow import elements
from tapeflow._src.control_flow.stacks import item_type
from tapeflow._src.control_flow.staging import stage_map
from tapeflow._src.deferred.pending import apply
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.host_lists import HostList, item_at
from tapeflow._src.ir.types import (
    ListType,
    Tensor,
    TensorType,
    batch_type,
    example_type,
    is_list,
    with_axis,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.lists import AlongItemAxis, ItemAxisParams
from tapeflow._src.util.errors import ShapeError


def _example(batch: np.ndarray | None, axis: int, index: int) -> np.ndarray | None:
    if isinstance(batch, HostList):
        return HostList.of(_example(item, axis, index) for item in batch)
    return None if batch is None else np.moveaxis(batch, axis, 0)[index, ...]


def _batch(examples: Sequence[np.ndarray | None], axis: int) -> np.ndarray | None:
    like = next((x for x in examples if x is not None), None)
    if isinstance(like, HostList):
        columns = itertools.zip_longest(*(() if x is None else x for x in examples))
        return HostList.of(_batch(column, axis) for column in columns)
    if like is None:
        return None
    if any(x is not None and x.shape != like.shape for x in examples):
        raise ShapeError("the examples of a map have lists whose items differ in shape")
    return np.stack([np.zeros_like(like) if x is None else x for x in examples], axis)


class SplitExamples(AlongItemAxis):
    """A list of `size` lists, each with one position along `axis` of every item."""

    name = "split_examples"
    linear, cacheable = True, False

    def infer(self, types: Sequence[TensorType], params: ItemAxisParams) -> TensorType:
        return ListType(with_axis(types[0], params.axis))

    def reference(self, arrays: Sequence[np.ndarray], params: ItemAxisParams) -> np.ndarray:
        return HostList.of(_example(arrays[0], params.axis, i) for i in range(params.size))

    def transpose(self, call: Call[ItemAxisParams], cotangent: Tensor, index: int) -> Tensor:
        return join_examples.bind(cotangent, params=call.params)


class JoinExamples(AlongItemAxis):
    """The inverse and the adjoint of SplitExamples."""

    name = "join_examples"
    linear, cacheable = True, False

    def infer(self, types: Sequence[TensorType], params: ItemAxisParams) -> TensorType:
        return with_axis(item_type(types[0]), params.axis, params.size)

    def reference(self, arrays: Sequence[np.ndarray], params: ItemAxisParams) -> np.ndarray:
        joined = _batch([item_at(arrays[0], i) for i in range(params.size)], params.axis)
        return HostList.of() if joined is None else joined

    def transpose(self, call: Call[ItemAxisParams], cotangent: Tensor, index: int) -> Tensor:
        return split_examples.bind(cotangent, params=call.params)


split_examples, join_examples = SplitExamples(), JoinExamples()


def _split(batch: Tensor, size: int) -> Tensor:
    def split(batch: Tensor) -> Tensor:
        return split_examples(batch, 0, size) if is_list(batch.type) else batch

    return apply(split, [batch], ListType(example_type(batch.type)))


def _joined(examples: Tensor, size: int) -> Tensor:
    def join(examples: Tensor) -> Tensor:
        if is_list(item := item_type(examples.type)):
            return join_examples(examples, 0, size)
        return elements.stack(examples, constant(size, dtypes.int64), item)

    return apply(join, [examples], batch_type(item_type(examples.type), size))


def map_examples(
    function: Callable[..., Sequence[Tensor]], batches: Sequence[Tensor], size: int
) -> list[Tensor]:
    """Stages function(*example) for each example of the batches, and batches its results."""
    lists = {i: _split(x, size) for i, x in enumerate(batches) if is_list(x.type)}
    tables = [x for i, x in enumerate(batches) if i not in lists]

    def step(index: Tensor, *rows: Tensor) -> Sequence[Tensor]:
        rest = iter(rows)
        example = [
            elements.read(lists[i], index, example_type(x.type)) if i in lists else next(rest)
            for i, x in enumerate(batches)
        ]
        return function(*example)

    results = stage_map(step, [iota(size, dtypes.int64), *tables])
    return [_joined(y, size) if is_list(y.type) else y for y in results]
