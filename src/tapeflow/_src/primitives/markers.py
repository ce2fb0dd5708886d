"""Primitives that change no value, but tell transforms/singular/ where a derivative is in doubt.

They are pruned along with the work that they mark, and the compiler expands them away.
"""

from collections.abc import Sequence

import numpy as np

from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import Arrays, Tangents
from tapeflow._src.ir.sizes import broadcast_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import ANY, Elementwise, Identity, Select, select
from tapeflow._src.primitives.layout import broadcast


class Marker(Elementwise[NoParams]):
    """Takes (value, at) and gives the value, which stands for an infinity where `at` is true."""

    def __init__(self, name: str) -> None:
        super().__init__(name, np.asarray, ANY, lambda tangent, *_: tangent, None)
        self.may_warn = True

    def factor(self, value: float, at: Tensor, dtype: DType) -> Tensor:
        """A marked constant, by which a rule multiplies a tangent."""
        return self.bind(constant(value, dtype), at)

    def result_dtype(self, operands: Sequence[DType], params: NoParams) -> DType:
        return operands[0]

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        value, at = arrays
        return np.broadcast_to(value, broadcast_dims(value.shape, at.shape))

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor | None:
        return tangents[0]

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        value, at = inputs
        return broadcast(value, broadcast_dims(value.dims, at.dims))


class Bypass(Select):
    """A selection that steps around a singular point. Its zeros do not count as a mask."""

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        return select(*inputs)


pole = Marker("pole")  # On a slope that is infinite.
# On the tangents of an eigenvalue or singular value that repeats, and of its vectors.
repeated_value, repeated_vector = Marker("repeated_value"), Marker("repeated_vector")
bypass = Bypass("bypass", np.where, ANY, *select.partials)
# A factor whose zeros count as a mask, since the function is constant where they stand.
exact = Identity("exact", np.asarray, ANY, lambda tangent, *_: tangent)
