"""The one product primitive, behind matmul, einsum, convolution and all their derivatives."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Call
from tapeflow._src.ir.primitive import Arrays, Primitive, Tangents
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.arithmetic import conj
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.util.errors import DTypeError, ShapeError

Labels = tuple[int, ...]


class ContractParams(NamedTuple):
    left: Labels
    right: Labels
    out: Labels


class Contract(Primitive[ContractParams]):
    """A two-operand einsum. Every axis has a label, and labels that `out` lacks are summed.

    A label stands at most once in a tensor, and in at least two of the three.
    """

    name = "contract"

    def __call__(
        self,
        x: Tensor,
        y: Tensor,
        left: Sequence[Hashable],
        right: Sequence[Hashable],
        out: Sequence[Hashable],
    ) -> Tensor:
        """Labels may be any hashable values; they are numbered in order of first use."""
        number = {label: i for i, label in enumerate(dict.fromkeys([*left, *right]))}
        left, right, out = (tuple([number[a] for a in labels]) for labels in (left, right, out))
        return self.bind(x, y, params=ContractParams(left, right, out))

    def infer(self, types: Sequence[TensorType], params: ContractParams) -> TensorType:
        x, y = types
        left, right = params.left, params.right
        if x.dtype is not y.dtype or not x.dtype.is_numeric:
            raise DTypeError(f"cannot multiply {x.dtype.name} by {y.dtype.name}")
        if len(left) != len(x.dims) or len(right) != len(y.dims):
            raise ShapeError(f"operands must have ranks {len(left)} and {len(right)}")
        assert set(left) ^ set(right) <= set(params.out), "a label stands in one tensor only"
        size = dict(zip(left, x.dims, strict=True))
        for label, n in zip(right, y.dims, strict=True):
            size[label] = sizes.merge(size.get(label, n), n, "the sizes that are multiplied")
        return TensorType(x.dtype, tuple([size[label] for label in params.out]))

    def reference(self, arrays: Sequence[np.ndarray], params: ContractParams) -> Arrays:
        x, y = arrays
        if dtypes.as_dtype(x.dtype).is_floating:
            x, y = x.astype(np.float64), y.astype(np.float64)
        large = x.size * y.size > 1 << 16  # Only then does NumPy's search for a BLAS call pay.
        return np.einsum(x, params.left, y, params.right, params.out, optimize=large)

    def jvp(self, call: Call[ContractParams], tangents: Tangents) -> Tensor:
        (x, y), (dx, dy) = call.inputs, tangents
        terms = []
        if dx is not None:
            terms.append(self.bind(dx, y, params=call.params))
        if dy is not None:
            terms.append(self.bind(x, dy, params=call.params))
        return functools.reduce(add, terms)

    def transpose(self, call: Call[ContractParams], cotangent: Tensor, index: int) -> Tensor:
        (x, y), labels = call.inputs, call.params
        if index == 0:
            return self(cotangent, conj(y), labels.out, labels.right, labels.left)
        return self(conj(x), cotangent, labels.left, labels.out, labels.right)

    def batch(self, call: Call[ContractParams], batched: Sequence[bool], size: int) -> Tensor:
        pairs = zip((call.params.left, call.params.right), batched, strict=True)
        left, right = (("batch", *labels) if has else labels for labels, has in pairs)
        return self(call.inputs[0], call.inputs[1], left, right, ("batch", *call.params.out))


class WideningContract(Contract):
    """Sums the products of 16-bit floats in float32. Only a back end makes it, as its last step."""

    differentiable = False

    def infer(self, types: Sequence[TensorType], params: ContractParams) -> TensorType:
        return TensorType(dtypes.float32, super().infer(types, params).dims)


contract, widening_contract = Contract(), WideningContract()
