"""Rearrangements of a parameter, and the matrices that a graph makes of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import cast, identity
from tapeflow._src.primitives.ties import tie


class _Reshape(NamedTuple):
    before: Dims
    after: Dims

    def apply(self, x: Tensor) -> Tensor:
        return layout.reshape(x, (x.dims[0], *self.after))

    def adjoint(self, x: Tensor) -> Tensor:
        return layout.reshape(x, (x.dims[0], *self.before))


class _Permute(NamedTuple):
    order: tuple[int, ...]

    def apply(self, x: Tensor) -> Tensor:
        return layout.permute(x, [0, *(axis + 1 for axis in self.order)])

    def adjoint(self, x: Tensor) -> Tensor:
        return layout.permute(x, [0, *(self.order.index(i) + 1 for i in range(len(self.order)))])


class _Slice(NamedTuple):
    before: Dims
    after: Dims
    starts: Dims
    steps: Dims

    def apply(self, x: Tensor) -> Tensor:
        return layout.slice(x, (x.dims[0], *self.after), (0, *self.starts), (1, *self.steps))

    def adjoint(self, x: Tensor) -> Tensor:
        return layout.pad(x, (x.dims[0], *self.before), (0, *self.starts), (1, *self.steps))


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Some elements of a parameter, each at most once, in some arrangement.

    NumPy does the arithmetic of strides: `elements` is the same view of `whole`, an array with a
    byte for each element of the parameter. It is hardly ever touched, and so takes no memory.
    """

    parameter: int
    whole: np.ndarray
    elements: np.ndarray
    steps: tuple[_Reshape | _Permute | _Slice, ...] = ()

    @classmethod
    def of(cls, parameter: int, dims: Dims) -> View:
        whole = np.zeros(dims, np.uint8)
        return cls(parameter, whole, whole)

    def _then(self, step: _Reshape | _Permute | _Slice, elements: np.ndarray) -> View:
        return View(self.parameter, self.whole, elements, (*self.steps, step))

    def permuted(self, order: Sequence[int]) -> View:
        return self._then(_Permute(tuple(order)), self.elements.transpose(order))

    def after(self, node: Node) -> View | None:
        """The output of a node whose first input is this view, if that is a view too."""
        primitive, params, dims = node.primitive, node.params, self.elements.shape
        if primitive in (identity, tie) or (primitive is cast and node.output.dtype.is_floating):
            return self
        if primitive is layout.permute:
            return self.permuted(params.order)
        if primitive is layout.slice and min(params.steps) > 0:
            region = zip(params.starts, params.dims, params.steps, strict=True)
            index = tuple(slice(start, start + n * step, step) for start, n, step in region)
            step = _Slice(dims, params.dims, params.starts, params.steps)
            return self._then(step, self.elements[index])
        if primitive is layout.reshape:
            try:
                elements = self.elements.reshape(params.dims, copy=False)
            except ValueError:  # No strides describe it.
                return None
            return self._then(_Reshape(dims, params.dims), elements)
        return None


def _walk(sizes: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """The sizes and strides of the fewest axes that visit the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


class Block:
    """A view as a stack of matrices, of shape [groups, inputs, outputs]."""

    def __init__(
        self, view: View, groups: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        """Takes the axes of the view that make up each of the three."""
        sizes, strides = view.elements.shape, view.elements.strides
        roles = groups, inputs, outputs
        self.view, self.parameter = view.permuted([*groups, *inputs, *outputs]), view.parameter
        self.dims = tuple(math.prod(sizes[axis] for axis in role) for role in roles)
        self.size = math.prod(self.dims)
        start = view.parameter, view.elements.ctypes.data - view.whole.ctypes.data
        walks = [_walk([sizes[a] for a in role], [strides[a] for a in role]) for role in roles]
        # Equal for blocks that hold the same elements in the same places.
        self.key: Hashable = start, *walks
        self.transposed_key: Hashable = start, walks[0], walks[2], walks[1]

    def take(self, parameters: Tensor) -> Tensor:
        """The block of each of a stack of values of the parameter."""
        for step in self.view.steps:
            parameters = step.apply(parameters)
        return layout.reshape(parameters, (parameters.dims[0], *self.dims))

    def place(self, blocks: Tensor) -> Tensor:
        """The adjoint of `take`: values of the parameter that are zero outside the block."""
        blocks = layout.reshape(blocks, (blocks.dims[0], *self.view.elements.shape))
        for step in reversed(self.view.steps):
            blocks = step.adjoint(blocks)
        return blocks


def is_partition(blocks: Sequence[Block]) -> bool:
    """Whether blocks of one parameter hold each of its elements exactly once."""
    size = blocks[0].view.whole.size
    if sum(block.size for block in blocks) != size:
        return False
    if len(blocks) == 1:
        return True
    covered = np.zeros(size, bool)
    for view in (block.view for block in blocks):
        start = view.elements.ctypes.data - view.whole.ctypes.data
        np.ndarray(view.elements.shape, bool, covered, start, view.elements.strides)[...] = True
    return bool(covered.all())
