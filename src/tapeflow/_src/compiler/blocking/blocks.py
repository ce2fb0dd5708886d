"""Computing one block of a stage: its nodes again, on smaller tensors."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from tapeflow._src.compiler.blocking.excerpts import Excerpt, index
from tapeflow._src.compiler.blocking.marks import Label, Mark, Part
from tapeflow._src.compiler.blocking.stages import Stage
from tapeflow._src.compiler.passes.matching import checked_indices
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.sizes import replace
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import bitwise_and, less, less_equal, mul, quotient, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import Elementwise, add, cast, select
from tapeflow._src.primitives.reductions import Reduction


def total_dtype(result: Part, stage: Stage) -> DType:
    """That of an exit's blocks. Where they are still to be added up, it is at least float32."""
    dtype, cutting = result.value.dtype, stage.cutting
    complete = result.labels.issuperset([cutting.row, *cutting.chain.batch])
    return dtypes.float32 if dtype.is_floating and dtype.size < 4 and not complete else dtype


@dataclasses.dataclass
class Block:
    """Where a block lies along each label."""

    stage: Stage
    starts: Mapping[Label, Tensor]
    extents: Mapping[Label, int]
    # Store the pairwise values with their rows innermost. A vector then holds several rows, and
    # each product with one can read the long operand where it lies, with no packing.
    rows_last: bool

    @functools.cached_property
    def _excerpt(self) -> Excerpt:
        positions = {a: add(iota(n, dtypes.int64), self.starts[a]) for a, n in self.extents.items()}
        return Excerpt(self.stage.cutting.chain.counts, positions)

    def compute(self, inputs: Mapping[Part, Tensor]) -> list[Tensor]:
        """The blocks of the exits, from those of the inputs in any shape."""
        values = {part: layout.reshape(x, self._excerpt.dims(part)) for part, x in inputs.items()}
        trace, exits = active_trace(), set(self.stage.exits)
        for part, operands in self.stage.computed.items():
            node, blocks = part.value.node, [values[x] for x in operands]
            assert node
            trace.origin = node.origin
            if part in exits and (dtype := total_dtype(part, self.stage)) is not part.value.dtype:
                blocks = [cast(x, dtype) if x.dtype.is_floating else x for x in blocks]
            values[part] = self._again(node, part, blocks)
        return [values[part] for part in self.stage.exits]

    def _again(self, node: Node, part: Part, blocks: Sequence[Tensor]) -> Tensor:
        primitive, params = node.primitive, node.params
        if rows := self.stage.indexed_rows(part):
            count = self.stage.cutting.chain.counts[rows.label]
            return _indexed(node, blocks, rows, count, self.starts[rows.label])
        if isinstance(primitive, Reduction) and (
            order := self._order(self.stage.computed[part][0])
        ):
            axes = sorted(order.index(axis) for axis in params.axes)
            kept = [axis for axis in order if axis not in params.axes]
            return _unpermuted(primitive(layout.permute(blocks[0], order), axes), kept)
        if primitive is contract and (order := self._order(part)):
            out = [params.out[axis] for axis in order]
            return _unpermuted(
                contract(blocks[0], blocks[1], params.left, params.right, out), order
            )
        if isinstance(primitive, Elementwise) and (order := self._order(part)):
            turned = [_aligned(x, order) for x in blocks]
            return _unpermuted(primitive.bind(*turned, params=params), order)
        return self._excerpt.again(node, part, blocks)

    def _order(self, part: Part) -> list[int]:
        """The order in which to store a part's axes, or nothing to leave it as it is."""
        cutting = self.stage.cutting
        if not self.rows_last or not cutting.chain.is_pairwise(part):
            return []
        (row,) = (mark.axis for mark in part.marks if mark.label == cutting.row)
        return sorted(range(len(part.value.dims)), key=lambda axis: axis == row)


def _indexed(node: Node, blocks: Sequence[Tensor], rows: Mark, count: int, start: Tensor) -> Tensor:
    """A gather or a scatter at those of its places that lie in a block. The others read 0."""
    (table, indices, *updates), axis, batch = blocks, node.params.axis, node.params.batch
    size, length = node.inputs[0].dims[axis], table.dims[axis]
    # Where the rows are only a factor of the axis, the block has a stretch of each of its periods.
    period = count * rows.unit
    stretch = length // (size // period)
    places = checked_indices(indices, size)
    before = index(0) if period == size else quotient(places, index(period))
    offsets = sub(places, add(mul(before, index(period)), mul(start, index(rows.unit))))
    inside = bitwise_and(less_equal(0, offsets), less(offsets, index(stretch)))
    places = add(mul(before, index(stretch)), offsets)
    if updates:  # The others go to a spare place.
        spare = layout.pad(table, replace(table.dims, axis, length + 1), (0,) * len(table.dims))
        places = select(inside, places, index(length))
        return layout.narrow(
            node.primitive.bind(spare, places, *updates, params=node.params), axis, 0, length
        )
    picked = node.primitive.bind(table, select(inside, places, 0), params=node.params)
    between, after = (1,) * (axis - batch), (1,) * (len(table.dims) - axis - 1)
    dims = (*indices.dims[:batch], *between, *indices.dims[batch:], *after)
    return select(layout.reshape(inside, dims), picked, 0)


def _aligned(x: Tensor, order: Sequence[int]) -> Tensor:
    dims = (*[1] * (len(order) - len(x.dims)), *x.dims)
    return layout.permute(layout.reshape(x, dims), order) if x.dims else x


def _unpermuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return layout.permute(x, sorted(range(len(order)), key=order.__getitem__))
