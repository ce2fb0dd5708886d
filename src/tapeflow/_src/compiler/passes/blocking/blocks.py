"""Computing one block of a stage: its nodes again, on smaller tensors."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from tapeflow._src.compiler.passes.blocking.marks import Label, Part
from tapeflow._src.compiler.passes.blocking.stages import Stage
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.constants import iota, size_constant
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import Elementwise, add, cast
from tapeflow._src.primitives.reductions import Reduction


def index(value: int) -> Tensor:
    return size_constant(value, dtypes.int64)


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

    def compute(self, inputs: Mapping[Part, Tensor]) -> list[Tensor]:
        """The blocks of the exits, from those of the inputs in any shape."""
        values = {part: layout.reshape(x, self.dims(part)) for part, x in inputs.items()}
        trace, exits = active_trace(), set(self.stage.exits)
        for part, operands in self.stage.computed.items():
            node, blocks = part.value.node, [values[x] for x in operands]
            assert node
            trace.origin = node.origin
            if part in exits and (dtype := total_dtype(part, self.stage)) is not part.value.dtype:
                blocks = [cast(x, dtype) for x in blocks]
            values[part] = self._again(node, part, blocks)
        return [values[part] for part in self.stage.exits]

    def dims(self, part: Part) -> tuple[int, ...]:
        return part.dims(self.stage.cutting.chain.counts, self.extents)

    def _again(self, node: Node, part: Part, blocks: Sequence[Tensor]) -> Tensor:
        primitive, params = node.primitive, node.params
        if primitive is iota:
            return self._positions(part)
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
        if "dims" in primitive.size_fields:
            params = params._replace(dims=self.dims(part))
        return primitive.bind(*blocks, params=params)

    def _order(self, part: Part) -> list[int]:
        """The order in which to store a part's axes, or nothing to leave it as it is."""
        cutting = self.stage.cutting
        if not self.rows_last or not cutting.chain.is_pairwise(part):
            return []
        (row,) = (mark.axis for mark in part.marks if mark.label == cutting.row)
        return sorted(range(len(part.value.dims)), key=lambda axis: axis == row)

    def _positions(self, part: Part) -> Tensor:
        """The block of an iota, such as the counters of random draws."""
        factors, stride = part.factors(self.stage.cutting.chain.counts), 1
        terms: list[Tensor] = []
        for place, (label, size) in enumerate(reversed(factors)):
            along = iota(size if label is None else self.extents[label], dtypes.int64)
            along = along if label is None else add(along, self.starts[label])
            terms.append(layout.reshape(mul(along, index(stride)), (*along.dims, *[1] * place)))
            stride *= size
        positions = cast(functools.reduce(add, terms), part.value.dtype)
        return layout.reshape(positions, self.dims(part))


def _aligned(x: Tensor, order: Sequence[int]) -> Tensor:
    dims = (*[1] * (len(order) - len(x.dims)), *x.dims)
    return layout.permute(layout.reshape(x, dims), order) if x.dims else x


def _unpermuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return layout.permute(x, sorted(range(len(order)), key=order.__getitem__))
