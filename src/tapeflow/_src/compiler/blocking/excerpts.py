"""Computing a value at only some of the positions along its labels."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from tapeflow._src.compiler.blocking.marks import Counts, Label, Part
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Node
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.constants import iota, size_constant
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import gather


def index(value: int) -> Tensor:
    return size_constant(value, dtypes.int64)


@dataclasses.dataclass
class Excerpt:
    counts: Counts
    positions: Mapping[Label, Tensor]  # A vector of int64 for each label.

    def dims(self, part: Part) -> Dims:
        return part.dims(self.counts, {label: x.dims[0] for label, x in self.positions.items()})

    def taken(self, part: Part) -> Tensor:
        """The excerpt of a value that exists whole."""
        if not part.marks:
            return part.value
        factors = part.factors(self.counts)
        x = layout.reshape(part.value, [size for _, size in factors])
        for axis, (label, _) in enumerate(factors):
            x = x if label is None else gather(x, self.positions[label], axis)
        return layout.reshape(x, self.dims(part))

    def again(self, node: Node, part: Part, operands: Sequence[Tensor]) -> Tensor:
        """The excerpt of a node's result, from those of its operands."""
        if node.primitive is iota:
            return self._of_iota(part)
        resized = "dims" in node.primitive.size_fields
        params = node.params._replace(dims=self.dims(part)) if resized else node.params
        return node.primitive.bind(*operands, params=params)

    def _of_iota(self, part: Part) -> Tensor:
        """Such as the counters of random draws."""
        terms: list[Tensor] = []
        stride = 1
        for place, (label, size) in enumerate(reversed(part.factors(self.counts))):
            along = iota(size, dtypes.int64) if label is None else self.positions[label]
            terms.append(layout.reshape(mul(along, index(stride)), (*along.dims, *[1] * place)))
            stride *= size
        positions = cast(functools.reduce(add, terms), part.value.dtype)
        return layout.reshape(positions, self.dims(part))
