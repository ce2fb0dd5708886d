"""What the primitives on batches of matrices share. A matrix is the last two axes of a tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.graph import Call, Params
from tapeflow._src.ir.primitive import Arrays, Batched, Primitive, Types, as_list
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import conj, equal, less_equal, mul, sub
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import INEXACT, add, cast, select
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.util.errors import DTypeError, ShapeError


class MatrixPrimitive(Primitive[Params]):
    """Its operands have one dtype and the same leading axes.

    `compute` is its reference. The CPU runs most of them natively, and turns to the reference for a
    matrix that is not regular, so that alone says how a call fails.
    """

    kinds = INEXACT
    square = True  # Whether the first operand has to be.

    def results(self, types: Sequence[TensorType], params: Params) -> Types:
        """The types of the results, for operands that have been checked."""
        return types[-1]

    def compute(self, stacks: Sequence[np.ndarray], params: Params) -> Arrays:
        """The results for arrays that have one leading axis, are not empty and suit LAPACK."""
        raise NotImplementedError

    def infer(self, types: Sequence[TensorType], params: Params) -> Types:
        dtype, dims = types[0].dtype, types[0].dims
        if dtype.kind not in self.kinds:
            raise DTypeError(f"{self.name} does not take {dtype.name}")
        for operand in types:
            check_matrix(operand)
        if self.square:
            types = (TensorType(dtype, square_dims(dims)), *types[1:])
        return self.results(types, params)

    def reference(self, arrays: Sequence[np.ndarray], params: Params) -> Arrays:
        leading = arrays[0].shape[:-2]
        if not all(x.size for x in arrays):
            types = [TensorType(dtypes.as_dtype(x.dtype), x.shape) for x in arrays]
            return [self.of_nothing(t.dims) for t in as_list(self.results(types, params))]
        stacks = [x.reshape(math.prod(leading), *x.shape[-2:]) for x in arrays]
        stacks = [x.astype(np.float32) if x.itemsize == 2 else x for x in stacks]
        results = as_list(self.compute(stacks, params))
        return [y.reshape(leading + y.shape[1:]) for y in results]

    def expand(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        """16-bit floats are factored in float32."""
        if inputs[0].dtype.size != 2:
            return NotImplemented
        types = as_list(self.results([x.type for x in inputs], params))
        wide = self.bind_all([cast(x, dtypes.float32) for x in inputs], params)
        return [cast(y, result.dtype) for y, result in zip(wide, types, strict=True)]

    def of_nothing(self, dims: Dims) -> np.ndarray:
        """A result for empty operands. Only a full orthogonal factor has any elements."""
        return np.broadcast_to(np.eye(dims[-1]), dims) if math.prod(dims) else np.zeros(dims)

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Batched:
        return self.bind_all(layout.with_batch(call.inputs, batched, size), call.params)


Owner = TypeVar("Owner", bound=MatrixPrimitive)
Compute = Callable[[Owner, Sequence[np.ndarray], Params], Arrays]


def finite_only(compute: Compute[Owner, Params]) -> Compute[Owner, Params]:
    """Gives NaN for matrices that are not finite, on which LAPACK may fail or never return."""

    @functools.wraps(compute)
    def screened(self: Owner, stacks: Sequence[np.ndarray], params: Params) -> Arrays:
        good = np.logical_and.reduce([np.isfinite(x).all((1, 2)) for x in stacks])
        if good.all():
            return compute(self, stacks, params)
        stacks = tuple(
            np.where(good[:, None, None], x, np.eye(*x.shape[1:], dtype=x.dtype)) for x in stacks
        )
        results = as_list(compute(self, stacks, params))
        for y in results:
            y[~good] = np.nan
        return results

    return screened


def check_matrix(x: Tensor | TensorType) -> None:
    if len(x.dims) < 2:
        raise ShapeError(f"a matrix must have at least two axes, but the shape is {list(x.dims)}")


def square_dims(dims: Dims) -> Dims:
    """The shape of matrices that have to be square."""
    n = sizes.merge(dims[-2], dims[-1], "the numbers of rows and columns")
    return (*dims[:-2], n, n)


def transposed(x: Tensor) -> Tensor:
    check_matrix(x)
    rank = len(x.dims)
    return layout.move_axis(x, rank - 1, rank - 2)


def adjoint(x: Tensor) -> Tensor:
    return conj(transposed(x))


def hermitian_part(x: Tensor) -> Tensor:
    return mul(add(x, adjoint(x)), 0.5)


def real_part(x: Tensor) -> Tensor:
    """The real part, in the dtype of `x`."""
    return cast(cast(x, x.dtype.real_dtype), x.dtype)


def dot(*factors: Tensor) -> Tensor:
    """The product of matrices that have the same leading axes."""
    batch = range(len(factors[0].dims) - 2)
    labels = [[*batch, *matrix] for matrix in ("mk", "kn", "mn")]
    return functools.reduce(lambda x, y: contract(x, y, *labels), factors)


def as_row(x: Tensor) -> Tensor:
    return layout.insert_axes(x, [len(x.dims) - 1])


def as_column(x: Tensor) -> Tensor:
    return layout.insert_axes(x, [len(x.dims)])


def rows(x: Tensor, start: int, count: int) -> Tensor:
    return layout.narrow(x, len(x.dims) - 2, start, count)


def columns(x: Tensor, start: int, count: int) -> Tensor:
    return layout.narrow(x, len(x.dims) - 1, start, count)


def offsets(x: Tensor) -> Tensor:
    """The diagonal on which each element of a matrix lies: its column minus its row."""
    return sub(iota(x.dims[-1]), as_column(iota(x.dims[-2])))


def lower_part(x: Tensor, top: int = 0) -> Tensor:
    return select(less_equal(offsets(x), top), x, 0)


def upper_part(x: Tensor, bottom: int = 0) -> Tensor:
    return select(less_equal(bottom, offsets(x)), x, 0)


def diagonal_part(x: Tensor) -> Tensor:
    return select(equal(offsets(x), 0), x, 0)


def identity_like(x: Tensor) -> Tensor:
    return layout.broadcast(cast(equal(offsets(x), 0), x.dtype), x.dims)


def diagonal(x: Tensor) -> Tensor:
    *leading, m, n = x.dims
    if m == n:  # Each row picks its own element, so the compiler can cut the matrix into blocks.
        rows = len(x.dims) - 1
        return gather(x, layout.broadcast(iota(n, dtypes.int64), x.dims[:-1]), rows, rows)
    flat = reshape(x, (*leading, m * n))
    starts, steps = (0,) * len(flat.dims), [1] * len(leading) + [n + 1]
    return layout.slice(flat, (*leading, min(m, n)), starts, steps)
