"""Eigenvalues and singular values.

Where values repeat, their vectors are any basis of a subspace. The rules then follow that subspace
and do not rotate the basis in it. In the moving bases the matrix stays block-diagonal rather
than diagonal, and `divide_by_gaps` knows it, so functions of the subspaces are right to any order.
A derivative that depends on both a repeated value and its vectors lacks the part of the block that
is off the diagonal. The rules mark the two, so that such a result gets a warning.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Call, NoParams
from tapeflow._src.ir.primitive import NO_PARAMS, Arrays, Primitive, Tangents, given
from tapeflow._src.ir.sizes import is_unknown, some_size
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    bitwise_or,
    conj,
    div,
    less,
    less_equal,
    mul,
    mul_no_nan,
    neg,
    not_equal,
    sub,
)
from tapeflow._src.primitives.elementwise import add, cast, select, stop_gradient
from tapeflow._src.primitives.factors import with_complement
from tapeflow._src.primitives.markers import Marker, repeated_value, repeated_vector
from tapeflow._src.primitives.matrices import (
    MatrixPrimitive,
    adjoint,
    as_column,
    as_row,
    diagonal,
    dot,
    finite_only,
)
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.solvers import is_singular, log_determinant, solve_each


class DivideByGaps(Primitive[NoParams]):
    """Finds X in L X + X R = C, from (C, weights, L, R), where L and R are diagonal at this point.

    The weights are 1 / (L[i, i] + R[j, j]), or zero for elements of X that are to stay zero. They
    alone give the value. L and R only give the derivative, which need not be diagonal.
    """

    name = "divide_by_gaps"
    cheap = True

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        return types[0]

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        c, weights, *_ = arrays
        return mul_no_nan.reference([c, weights], params)

    def expand(self, inputs: Sequence[Tensor], params: NoParams) -> Tensor:
        c, weights, *_ = inputs
        return mul_no_nan(c, weights)

    def jvp(self, call: Call[NoParams], tangents: Tangents) -> Tensor | None:
        (dc, _, d_left, d_right), x = tangents, call.output
        terms = []
        if d_left is not None:
            terms.append(neg(dot(d_left, x)))
        if d_right is not None:
            terms.append(neg(dot(x, d_right)))
        if dc is not None:
            terms.append(dc)
        return self.bind(functools.reduce(add, terms), *call.inputs[1:]) if terms else None

    def transpose(self, call: Call[NoParams], cotangent: Tensor, index: int) -> Tensor:
        _, weights, left, right = call.inputs
        return self.bind(cotangent, conj(weights), adjoint(left), adjoint(right))

    def batch(self, call: Call[NoParams], batched: Sequence[bool], size: int) -> Tensor:
        return self.bind(*layout.with_batch(call.inputs, batched, size))


divide_by_gaps = DivideByGaps()


def epsilon(dtype: DType) -> float:
    """The spacing at 1 of the numbers in which LAPACK works for `dtype`."""
    return float(np.finfo(np.float64 if dtype.real_dtype.size == 8 else np.float32).eps)


def _noise(values: Tensor) -> Tensor:
    """The differences between values that are only rounding errors, for each matrix."""
    peak = reduce_max(absolute(values), [len(values.dims) - 1], keepdims=True)
    return as_column(mul(peak, 16 * epsilon(values.dtype)))


def _ties(values: Tensor) -> Tensor:
    """Where values[i] and values[j] are the same, for i other than j."""
    gaps = sub(as_row(values), as_column(values))
    close = less_equal(absolute(gaps), _noise(values))
    return bitwise_and(close, not_equal(matrices.offsets(gaps), 0))


def _vanishing(values: Tensor) -> Tensor:
    return layout.reshape(less_equal(as_row(values), _noise(values)), values.dims)


def _marked(tangent: Tensor, marker: Marker, at: Tensor) -> Tensor:
    return mul_no_nan(tangent, marker.factor(1, at, tangent.dtype))


class Spectrum:
    """Divides by differences and sums of eigenvalues or singular values, as their rules need to.

    `projected` is the matrix in the bases of its vectors. It is diagonal at this point, but its
    tangent is not, and higher derivatives depend on that.
    """

    def __init__(self, values: Tensor, projected: Tensor) -> None:
        self.values = cast(stop_gradient(values), projected.dtype)
        self.noise = _noise(self.values)
        self.gaps = sub(as_row(self.values), as_column(self.values))
        self.blocks = select(less(self.noise, absolute(self.gaps)), 0, projected)

    def _weights(self, gaps: Tensor, floor: Tensor) -> Tensor:
        return select(less(floor, absolute(gaps)), div(1, gaps), 0)

    def over_differences(self, c: Tensor) -> Tensor:
        """C[i, j] / (values[j] - values[i])."""
        weights = self._weights(self.gaps, self.noise)
        c = _marked(c, repeated_vector, _ties(self.values))
        return divide_by_gaps.bind(c, weights, neg(self.blocks), self.blocks)

    def over_sums(self, c: Tensor) -> Tensor:
        """C[i, j] / (values[j] + values[i])."""
        weights = self._weights(add(as_row(self.values), as_column(self.values)), self.noise)
        return divide_by_gaps.bind(c, weights, self.blocks, self.blocks)

    def over_values(self, c: Tensor, floor: Tensor | None = None) -> Tensor:
        """C[i, j] / values[j], where that value exceeds `floor`."""
        weights = self._weights(as_row(self.values), self.noise if floor is None else floor)
        nothing = layout.full((*c.dims[:-1], c.dims[-2]), 0, c.dtype)
        return divide_by_gaps.bind(c, weights, nothing, self.blocks)


class SpectralParams(NamedTuple):
    full: bool  # Whether bases are square, where the matrix is not.
    vectors: bool  # Whether the call gives the vectors after the values.


class Spectral(MatrixPrimitive[SpectralParams]):
    """Gives values and then vectors, which are left out of programs that do not use them."""

    may_warn = True

    def __call__(self, a: Tensor, full: bool = False) -> Sequence[Tensor]:
        return self.bind_all([a], SpectralParams(full, vectors=True))

    def repeated(self, a: Tensor, values: Tensor) -> Tensor:
        """Which values repeat. A matrix that is not square has more zeros than it lists."""
        tied = reduce_max(_ties(values), [len(values.dims)])
        return tied if a.dims[-2] == a.dims[-1] else bitwise_or(tied, _vanishing(values))

    def _value_tangent(self, call: Call[SpectralParams], tangent: Tensor) -> Tensor:
        return _marked(tangent, repeated_value, self.repeated(call.inputs[0], call.outputs[0]))

    def trimmed(
        self, inputs: Sequence[Tensor], params: SpectralParams, used: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        if any(used[1:]) or not params.vectors:
            return NotImplemented
        values = self.bind(*inputs, params=params._replace(vectors=False))
        return [values, *(None for _ in used[1:])]


class Eigh(Spectral):
    """Of the Hermitian matrix that has the operand's lower triangle. Values ascend."""

    name = "eigh"

    def results(self, types: Sequence[TensorType], params: SpectralParams) -> list[TensorType]:
        (a,) = types
        values = TensorType(a.dtype, a.dims[:-1])
        return [values, a] if params.vectors else [values]

    @finite_only
    def compute(self, stacks: Sequence[np.ndarray], params: SpectralParams) -> Arrays:
        (a,) = stacks
        return np.linalg.eigh(a) if params.vectors else np.linalg.eigvalsh(a)

    def jvp(self, call: Call[SpectralParams], tangents: Tangents) -> list[Tensor]:
        (tangent,), (values, v) = given(tangents), call.outputs

        def projected(x: Tensor) -> Tensor:
            half = sub(matrices.lower_part(x), mul(matrices.diagonal_part(x), 0.5))
            return dot(adjoint(v), add(half, adjoint(half)), v)

        change = projected(tangent)
        rotation = Spectrum(values, projected(call.inputs[0])).over_differences(change)
        return [self._value_tangent(call, matrices.real_part(diagonal(change))), dot(v, rotation)]


class Eig(Spectral):
    """Values ascend in magnitude, and vectors have length 1."""

    name = "eig"

    def results(self, types: Sequence[TensorType], params: SpectralParams) -> list[TensorType]:
        (a,) = types
        dtype = dtypes.complex128 if a.dtype.real_dtype.size == 8 else dtypes.complex64
        values = TensorType(dtype, a.dims[:-1])
        return [values, TensorType(dtype, a.dims)] if params.vectors else [values]

    @finite_only
    def compute(self, stacks: Sequence[np.ndarray], params: SpectralParams) -> Arrays:
        (a,) = stacks
        values, v = np.linalg.eig(a) if params.vectors else (np.linalg.eigvals(a), a)
        order = np.lexsort((values.imag, np.abs(values)))
        values = np.take_along_axis(values, order, 1)
        return (values, np.take_along_axis(v, order[:, None], 2)) if params.vectors else values

    def jvp(self, call: Call[SpectralParams], tangents: Tangents) -> list[Tensor]:
        values, v = call.outputs
        # A defective matrix has too few vectors, and no derivative.
        defective = is_singular(log_determinant.bind_all([v], NO_PARAMS)[1])
        moved = (dot(cast(x, v.dtype), v) for x in (*call.inputs, *given(tangents)))
        projected, change = (solve_each(v, x, defective) for x in moved)
        dv = dot(v, Spectrum(values, projected).over_differences(change))
        stretch = reduce_sum(mul_no_nan(dv, conj(v)), [len(v.dims) - 2], keepdims=True)
        return [
            self._value_tangent(call, diagonal(change)),
            sub(dv, mul_no_nan(matrices.real_part(stretch), v)),
        ]


class SVD(Spectral):
    """Descending values s, then U and V, such that the operand is U diag(s) adjoint(V)."""

    name = "svd"
    square = False

    def results(self, types: Sequence[TensorType], params: SpectralParams) -> list[TensorType]:
        (a,) = types
        *leading, m, n = a.dims
        k = some_size(m, n) if is_unknown(m, n) else min(m, n)
        values = TensorType(a.dtype.real_dtype, (*leading, k))
        if not params.vectors:
            return [values]
        u = TensorType(a.dtype, (*leading, m, m if params.full else k))
        v = TensorType(a.dtype, (*leading, n, n if params.full else k))
        return [values, u, v]

    @finite_only
    def compute(self, stacks: Sequence[np.ndarray], params: SpectralParams) -> Arrays:
        (a,) = stacks
        if not params.vectors:
            return np.linalg.svdvals(a)
        u, values, vh = np.linalg.svd(a, params.full)
        return values, u, vh.conj().mT

    def jvp(self, call: Call[SpectralParams], tangents: Tangents) -> list[Tensor]:
        (a,), (da,), (values, *bases) = call.inputs, given(tangents), call.outputs
        u, v = (matrices.columns(basis, 0, values.dims[-1]) for basis in bases)
        spectrum, change = Spectrum(values, dot(adjoint(u), a, v)), dot(adjoint(u), da, v)
        # Only the rotation that U and V make together is singular at a repeated value.
        even = matrices.hermitian_part(change)
        together, apart = spectrum.over_differences(even), spectrum.over_sums(sub(change, even))
        du, dv = dot(u, add(together, apart)), dot(v, sub(together, apart))

        def leaving(outside: Tensor) -> Tensor:
            """How vectors turn out of the space that they span."""
            marked = _marked(outside, repeated_vector, as_row(_vanishing(values)))
            return spectrum.over_values(marked)

        if a.dims[-2] > a.dims[-1]:
            du = add(du, leaving(sub(dot(da, v), dot(u, change))))
        elif a.dims[-2] < a.dims[-1]:
            dv = add(dv, leaving(sub(dot(adjoint(da), u), dot(v, adjoint(change)))))
        return [
            self._value_tangent(call, cast(diagonal(change), values.dtype)),
            *map(with_complement, bases, (du, dv)),
        ]


eigh, eig, svd = Eigh(), Eig(), SVD()
