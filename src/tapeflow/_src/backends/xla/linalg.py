"""Rules for factorizations and solves. They fail, or give NaN, where the references do."""

import math
from collections.abc import Sequence

from tapeflow._src.backends.xla.builder import Builder, Value
from tapeflow._src.backends.xla.layout import take
from tapeflow._src.backends.xla.routines import Routines, adjoint
from tapeflow._src.ir.graph import NoParams
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    div,
    equal,
    is_finite,
    less,
    mul,
    not_equal,
    sub,
)
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import cast, select
from tapeflow._src.primitives.factors import QRParams
from tapeflow._src.primitives.matrices import diagonal_part, dot, lower_part
from tapeflow._src.primitives.reductions import reduce_min, reduce_prod, reduce_sum
from tapeflow._src.primitives.solvers import TriangleParams, triangular_solve
from tapeflow._src.primitives.spectra import SpectralParams
from tapeflow._src.primitives.transcendental import exp, log


def _stacked(b: Builder, x: Value) -> Value:
    return b.reshape(x, (math.prod(x.dims[:-2]), *x.dims[-2:]))


def _as_results(b: Builder, *stacks: Value) -> list[Value]:
    """Gives stacks the leading axes of the node's results."""
    return [b.reshape(x, y.dims) for x, y in zip(stacks, b.node.outputs, strict=True)]


def _corner(b: Builder, x: Value, rows: int, columns: int) -> Value:
    dims = x.dims[0], rows, columns
    return b.op("slice", [x], dims, start_indices=[0] * 3, limit_indices=dims, strides=[1] * 3)


def _nan_unless(good: Tensor, x: Tensor) -> Tensor:
    return select(layout.insert_axes(good, range(1, len(x.dims))), x, math.nan)


def _screened(a: Tensor) -> list[Tensor]:
    """Zeros in place of the matrices that are not finite, on which a routine might never return."""
    finite = reduce_min(is_finite(a), [1, 2])
    return [select(layout.insert_axes(finite, [1, 2]), a, 0), finite]


def _signed_pivots(packed: Tensor, swaps: Tensor) -> Tensor:
    """The numbers whose product is the determinant."""
    pivots, stays = (
        matrices.diagonal(packed),
        equal(sub(swaps, 1), iota(swaps.dims[1], swaps.dtype)),
    )
    return select(stays, pivots, mul(pivots, -1))


def _sign_and_logarithm(packed: Tensor, swaps: Tensor) -> list[Tensor]:
    pivots = _signed_pivots(packed, swaps)
    sizes = absolute(pivots)
    regular = reduce_min(not_equal(sizes, 0), [1])
    sign = reduce_prod(div(pivots, cast(sizes, pivots.dtype)), [1])
    logarithm = select(regular, reduce_sum(log(sizes), [1]), -math.inf)
    return [select(regular, sign, 0), cast(logarithm, pivots.dtype)]


def _determinant(packed: Tensor, swaps: Tensor) -> list[Tensor]:
    """The product is the more accurate, unless it leaves the range on its way."""
    product = reduce_prod(_signed_pivots(packed, swaps), [1])
    sign, logarithm = _sign_and_logarithm(packed, swaps)
    size = absolute(product)
    in_range = bitwise_and(less(0, size), is_finite(size))
    magnitude = cast(exp(cast(logarithm, size.dtype)), sign.dtype)
    return [select(in_range, product, mul(sign, magnitude))]


def _divided(factor: Tensor, rhs: Tensor, adjoint: bool) -> Tensor:
    """inverse(A) B adjoint(inverse(A)) for the Hermitian part of B, where A is L or its adjoint."""
    x = matrices.hermitian_part(rhs)
    for _ in range(2):
        x = matrices.adjoint(triangular_solve.apply(factor, x, TriangleParams(True, adjoint)))
    return x


def _lower_half(x: Tensor) -> Tensor:
    return sub(lower_part(x), mul(diagonal_part(x), 0.5))


def _cholesky_tangent(factor: Tensor, rhs: Tensor) -> list[Tensor]:
    return [dot(factor, _lower_half(_divided(factor, rhs, adjoint=False)))]


def _cholesky_cotangent(factor: Tensor, rhs: Tensor) -> list[Tensor]:
    half = _lower_half(dot(matrices.adjoint(factor), lower_part(rhs)))
    return [_divided(factor, half, adjoint=True)]


class Factorizations:
    """The rules, for one library of routines."""

    def __init__(self, routines: Routines) -> None:
        self.routines = routines

    def write_cholesky(self, b: Builder, _: NoParams, a: Value) -> list[Value]:
        def finished(factor: Tensor, status: Tensor) -> list[Tensor]:
            return [lower_part(_nan_unless(equal(status, 0), factor))]

        return _as_results(b, *b.inline(finished, *self.routines.cholesky(b, _stacked(b, a))))

    def write_cholesky_tangent(self, b: Builder, _: NoParams, *operands: Value) -> list[Value]:
        return b.inline(_cholesky_tangent, *operands)

    def write_cholesky_cotangent(self, b: Builder, _: NoParams, *operands: Value) -> list[Value]:
        return b.inline(_cholesky_cotangent, *operands)

    def write_triangular_solve(
        self, b: Builder, params: TriangleParams, a: Value, rhs: Value
    ) -> list[Value]:
        a, rhs = _stacked(b, a), _stacked(b, rhs)
        return _as_results(
            b, self.routines.triangular_solve(b, a, rhs, params.lower, params.adjoint)
        )

    def _regular_lu(self, b: Builder, a: Value) -> tuple[Value, Value]:
        packed, swaps, status = self.routines.lu(b, _stacked(b, a))
        b.fail_where(b.compare("NE", status, 0))
        return packed, self.routines.row_order(b, swaps)

    def write_lu(self, b: Builder, _: NoParams, a: Value) -> list[Value]:
        return _as_results(b, *self._regular_lu(b, a))

    def write_solve(self, b: Builder, _: NoParams, a: Value, rhs: Value) -> list[Value]:
        packed, order = self._regular_lu(b, a)
        x = take(b, _stacked(b, rhs), order, axis=1, batch=1)
        x = self.routines.triangular_solve(b, packed, x, lower=True, adjoint=False, unit=True)
        x = self.routines.triangular_solve(b, packed, x, lower=False, adjoint=False)
        return _as_results(b, x)

    def write_determinant(self, b: Builder, _: NoParams, a: Value) -> list[Value]:
        packed, swaps, _status = self.routines.lu(b, _stacked(b, a))
        return _as_results(b, *b.inline(_determinant, packed, swaps))

    def write_log_determinant(self, b: Builder, _: NoParams, a: Value) -> list[Value]:
        packed, swaps, _status = self.routines.lu(b, _stacked(b, a))
        return _as_results(b, *b.inline(_sign_and_logarithm, packed, swaps))

    def write_qr(self, b: Builder, _: QRParams, a: Value) -> list[Value]:
        packed, scales = self.routines.reflections(b, _stacked(b, a))
        (count, m, n), k = packed.dims, b.node.outputs[0].dims[-1]

        def separated(packed: Tensor) -> list[Tensor]:
            vectors = layout.pad(matrices.columns(packed, 0, min(n, k)), (count, m, k), (0, 0, 0))
            return [vectors, matrices.upper_part(matrices.rows(packed, 0, k))]

        vectors, r = b.inline(separated, packed)
        return _as_results(b, self.routines.product_of_reflections(b, vectors, scales), r)

    def _spectral_results(
        self, b: Builder, finite: Value, status: Value, results: Sequence[Value]
    ) -> list[Value]:
        def finished(finite: Tensor, *results: Tensor) -> list[Tensor]:
            pairs = zip(results, b.node.outputs, strict=False)
            return [_nan_unless(finite, cast(x, y.dtype)) for x, y in pairs]

        b.fail_where(b.compare("NE", status, 0))  # It did not converge.
        return _as_results(b, *b.inline(finished, finite, *results))

    def write_eigh(self, b: Builder, params: SpectralParams, a: Value) -> list[Value]:
        a, finite = b.inline(_screened, _stacked(b, a))
        vectors, values, status = self.routines.eigh(b, a, params.vectors)
        return self._spectral_results(b, finite, status, [values, vectors])

    def write_svd(self, b: Builder, params: SpectralParams, a: Value) -> list[Value]:
        a, finite = b.inline(_screened, _stacked(b, a))
        is_wide, full = a.dims[1] < a.dims[2], params.full and params.vectors
        tall = adjoint(b, a) if is_wide else a
        values, u, v, status = self.routines.svd(b, tall, params.vectors, full)
        if not full:
            u = _corner(b, u, *tall.dims[1:])
        bases = (v, u) if is_wide else (u, v)
        return self._spectral_results(b, finite, status, [values, *bases])
