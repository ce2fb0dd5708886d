"""The classes of elementwise primitives, whose operands broadcast as in NumPy."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Call, NoParams, Params
from tapeflow._src.ir.primitive import Arrays, Primitive, Tangents, given
from tapeflow._src.ir.types import Contents, Tensor, TensorType, holds, is_list
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.layout import align_batch, with_batch
from tapeflow._src.primitives.lists import add_lists
from tapeflow._src.util.errors import DTypeError

# The dtypes that a primitive accepts, as DType.kind letters.
ANY = "biufcS"
NUMBERS = "iufc"
REALS = "iuf"
INEXACT = "fc"
FLOATS = "f"
INTEGERS = "iu"
BITS = "biu"
Operand = Tensor | complex | bytes  # A Python value takes the dtype of the tensors beside it.
Rule = Callable[..., Tensor]  # A partial derivative or its adjoint.


class Singularity(NamedTuple):
    """Where an elementwise function is not smooth, for the tests of transforms/singular/."""

    at: Callable[..., Tensor]  # From the operands and the result, to a condition.
    order: int = 1  # That of the first derivative which may be infinite there.


class Elementwise(Primitive[Params]):
    """An elementwise primitive, given by a NumPy function and a partial derivative per operand.

    A partial takes (tangent, *operands, result) and returns that operand's term of the result's
    tangent. With none at all, the primitive is piecewise constant. `libm` names a C function that
    kernels may call for it.
    """

    cheap = True

    def __init__(
        self,
        name: str,
        function: Callable[..., Arrays],
        kinds: str,
        *partials: Rule | None,
        result: Callable[[DType], DType] | None = None,
        adjoints: Sequence[Rule] = (),
        libm: str | None = None,
        singularity: Singularity | None = None,
    ) -> None:
        self.singularity, self.may_warn = singularity, singularity is not None
        self.name, self.function, self.kinds, self.libm = name, function, kinds, libm
        self.partials: Sequence[Rule | None] = partials
        self.adjoints, self.result = adjoints, result
        self.differentiable = bool(partials)

    def __call__(self, *operands: Operand) -> Tensor:
        return self.bind(*_as_tensors(operands))

    def result_dtype(self, operands: Sequence[DType], params: Params) -> DType:
        dtype = operands[0]
        for other in operands:
            if other is not dtype:
                raise DTypeError(f"operands must have one dtype, not {dtype.name} and {other.name}")
        if dtype.kind not in self.kinds:
            raise DTypeError(f"{self.name} does not take {dtype.name}")
        return self.result(dtype) if self.result else dtype

    def infer(self, types: Sequence[TensorType], params: Params) -> TensorType:
        dtype = self.result_dtype([t.dtype for t in types], params)
        return TensorType(dtype, functools.reduce(sizes.broadcast_dims, [t.dims for t in types]))

    def reference(self, arrays: Sequence[np.ndarray], params: Params) -> Arrays:
        # NumPy lacks many loops for 16-bit floats, and kernels compute those in float32 too.
        narrow = arrays[-1].dtype.name in ("float16", "bfloat16")
        return self.function(*(x.astype(np.float32) if narrow else x for x in arrays))

    def depends(self, call: Call[Params]) -> Sequence[Collection[int]]:
        return [[i for i, partial in enumerate(self.partials) if partial]]

    def jvp(self, call: Call[Params], tangents: Tangents) -> Tensor | None:
        terms = [
            partial(tangent, *call.inputs, call.output)
            for partial, tangent in zip(self.partials, tangents, strict=True)
            if partial and tangent is not None
        ]
        return functools.reduce(add, terms) if terms else None

    def transpose(self, call: Call[Params], cotangent: Tensor, index: int) -> Tensor:
        if not self.adjoints:
            return super().transpose(call, cotangent, index)
        return self.adjoints[index](cotangent, *call.inputs)

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Tensor:
        rank = len(call.output.dims)
        pairs = zip(call.inputs, batched, strict=True)
        return self.bind(*[align_batch(x, rank) if b else x for x, b in pairs], params=call.params)


def _as_tensors(operands: Sequence[Operand]) -> list[Tensor]:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if len(tensors) == len(operands):
        return tensors
    dtype = tensors[0].dtype
    return [x if isinstance(x, Tensor) else constant(x, dtype) for x in operands]


def _same(tangent: Tensor, *_: Tensor) -> Tensor:
    return tangent


add: Elementwise = Elementwise("add", np.add, NUMBERS + "S", _same, _same, adjoints=(_same, _same))


class Select(Elementwise[NoParams]):
    def __call__(self, *operands: Operand) -> Tensor:
        """Takes a condition and two branches, which have a dtype of their own."""
        return self.bind(*_as_tensors(operands[:1]), *_as_tensors(operands[1:]))

    def result_dtype(self, operands: Sequence[DType], params: NoParams) -> DType:
        if operands[0] is not dtypes.bool:
            raise DTypeError(f"a condition must be bool, not {operands[0].name}")
        return super().result_dtype(operands[1:], params)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor:
        return self(call.inputs[0], *(0 if t is None else t for t in tangents[1:]))

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        return self(call.inputs[0], *((cotangent, 0) if index == 1 else (0, cotangent)))


class CastParams(NamedTuple):
    dtype: DType


class Cast(Elementwise[CastParams]):
    """Floats saturate when they become integers, NaN becomes 0, and imaginary parts are dropped."""

    # The one elementwise primitive whose call takes a parameter.
    def __call__(self, x: Tensor, dtype: DType) -> Tensor:  # type: ignore[override]
        return x if x.dtype is dtype else self.bind(x, params=CastParams(dtype))

    def result_dtype(self, operands: Sequence[DType], params: CastParams) -> DType:
        dtype = params.dtype
        if dtypes.string in (operands[0], dtype):
            raise DTypeError(f"cannot cast {operands[0].name} to {dtype.name}")
        return dtype

    def reference(self, arrays: Sequence[np.ndarray], params: CastParams) -> Arrays:
        (x,) = arrays
        dtype = params.dtype
        if not dtype.is_complex and not dtype.is_bool:
            x = x.real
        if not dtype.is_integer or x.dtype.kind in "biu":
            return x.astype(dtype.numpy)
        x = np.nan_to_num(x.astype(np.float64))
        inside = np.where((x > dtype.min) & (x < dtype.max), x, 0).astype(dtype.numpy)
        return np.where(x <= dtype.min, dtype.min, np.where(x >= dtype.max, dtype.max, inside))

    def jvp(self, call: Call[CastParams], tangents: Tangents) -> Tensor:
        (tangent,) = given(tangents)
        return self(tangent, call.output.dtype)

    def transpose(self, call: Call[CastParams], cotangent: Tensor, index: int) -> Tensor:
        return self(cotangent, call.inputs[0].dtype)


class Bitcast(Cast):
    """Reads the same bits as another dtype of the same size."""

    def result_dtype(self, operands: Sequence[DType], params: CastParams) -> DType:
        dtype = super().result_dtype(operands, params)
        if dtype.size != operands[0].size or dtype.is_bool:
            raise DTypeError(f"cannot read the bits of {operands[0].name} as {dtype.name}")
        return dtype

    def reference(self, arrays: Sequence[np.ndarray], params: CastParams) -> Arrays:
        (x,) = arrays
        return x.view(params.dtype.numpy)


class Identity(Elementwise[NoParams]):
    """Returns its first operand, with the derivative of its last. Takes unknown shapes."""

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        return types[0]

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        return arrays[0]

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor | None:
        return tangents[-1]

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Tensor:
        if not all(batched) and holds(call.output.type, Contents.PENDING):
            return NotImplemented  # It may yet be a table, which gets its batch axis another way.
        return self.bind(*with_batch(call.inputs, batched, size))

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        return inputs[0]


class Accumulate(Identity):
    """Adds two cotangents of one tensor. Unlike `add`, it needs to know nothing of their shape."""

    def __call__(self, *operands: Operand) -> Tensor:
        a, b = _as_tensors(operands)
        return (
            add_lists(a, b)
            if is_list(a.type) and a.type.concrete and b.type.concrete
            else self.bind(a, b)
        )

    def rebind(self, inputs: Sequence[Tensor], params: NoParams) -> Sequence[Tensor]:
        return [self(*inputs)]

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        return arrays[0] + arrays[1]

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor | None:
        return functools.reduce(self, given(tangents))

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        return add(*inputs)


select: Select = Select("select", np.where, ANY, None, _same, _same)
cast = Cast("cast", np.asarray, ANY, _same)
bitcast = Bitcast("bitcast", np.asarray, ANY)
identity = Identity("identity", np.asarray, ANY, _same, adjoints=[_same])
stop_gradient = Identity("stop_gradient", np.asarray, ANY)
# The value of one tensor, whose gradient goes to another: a variable that is read after a write.
redirect_gradient = Identity("redirect_gradient", np.asarray, ANY, None, _same)
accumulate = Accumulate("accumulate", np.add, NUMBERS, _same, _same, adjoints=(_same, _same))
