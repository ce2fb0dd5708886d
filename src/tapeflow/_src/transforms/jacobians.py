"""Jacobians: a backward pass, mapped over the rows of an identity matrix."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import compiled
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import Dims, compatible
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute, equal, invert, less, maximum, mul, sub
from tapeflow._src.primitives.complex import make_complex
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.transforms.holomorphy import is_complex_linear
from tapeflow._src.transforms.vectorized import Plan, map_at_once, map_in_turn
from tapeflow._src.util import nest
from tapeflow._src.util.errors import InvalidArgumentError, ShapeError

Backward = Callable[[Tensor], Any]  # From a cotangent of the target to a nest of gradients.

# Bytes of intermediate values. A Jacobian that would take more is computed in chunks of rows.
MEMORY_BUDGET = 1 << 30

_OBLIQUE = complex(math.cos(1), math.sin(1))  # A seed that rounds unlike 1 and i.
_NOISE_MARGIN = 1000  # One measure of the rounding may be far below another, by chance.

_Result = TypeVar("_Result")
_NOT_HOLOMORPHIC = (
    "a complex result is not holomorphic in a complex input, so no one matrix is its Jacobian; "
    "differentiate its real and imaginary parts apart, or in the two parts of the input"
)


class NotHolomorphicError(InvalidArgumentError, ValueError):
    """A Jacobian would leave out the derivatives of an imaginary part."""


def _positions(dims: Dims) -> Tensor:
    """The positions in a shape, in the smallest dtype that a known count allows."""
    count = math.prod(dims)
    return iota(count, dtypes.int64 if isinstance(count, int) and count >= 2**31 else dtypes.int32)


@op("target")
def row_numbers(target: TensorLike, shared_axes: int) -> Tensor:
    return _positions(to_tensor(target).dims[shared_axes:])


@op("row", "target")
def unit(row: TensorLike, target: TensorLike, shared_axes: int) -> Tensor:
    """The cotangent of one element of the target, which is the same along the shared axes."""
    y = to_tensor(target)
    dims = y.dims[shared_axes:]
    chosen = equal(to_tensor(row), layout.reshape(_positions(dims), dims))
    return layout.broadcast(cast(chosen, y.dtype), y.dims)


@op("rows", "target")
def _arranged(rows: TensorLike, target: TensorLike, shared_axes: int) -> Tensor:
    """Stacked rows in the shape of a Jacobian: the target's axes, and then the source's."""
    stacked, y = layout.move_axis(to_tensor(rows), 0, shared_axes), to_tensor(target)
    return layout.reshape(stacked, (*y.dims, *stacked.dims[shared_axes + 1 :]))


@op("target", "source")
def _with_same_batch(target: TensorLike, source: TensorLike) -> Tensor:
    y, x = to_tensor(target), to_tensor(source)
    if not y.dims or not x.dims or not compatible(y.dims[0], x.dims[0]):
        raise ShapeError(
            f"assertion failed: Need first dimension of output shape {list(y.dims)} "
            f"and input shape {list(x.dims)} to match"
        )
    return y


@op("along_real", "along_imaginary", "oblique")
def _complex_block(
    along_real: TensorLike, along_imaginary: TensorLike, oblique: TensorLike
) -> Tensor:
    """One block of a Jacobian, from the passes that were seeded with 1, i and `_OBLIQUE`."""
    a, b = to_tensor(along_real), to_tensor(along_imaginary)
    if not a.dtype.is_complex:
        part = dtypes.float64 if a.dtype is dtypes.float64 else dtypes.float32
        return make_complex(cast(a, part), cast(b, part))
    # The second pass adds nothing if the Cauchy-Riemann equations hold, to rounding.
    axes, eps = range(1, len(a.dims)), float(a.dtype.real_dtype.info.eps)
    error = reduce_max(absolute(sub(b, mul(a, 1j))), axes)
    # Each row is held to its own size, so that a large one hides no other. A row that cancels to
    # nothing is still allowed the rounding of the largest.
    sizes = maximum(reduce_max(absolute(a), axes), 0)
    allowed = maximum(mul(sizes, math.sqrt(eps)), mul(reduce_max(sizes, [0]), 100 * eps))
    # Where all terms cancel, the size says nothing of the rounding. The third pass measures that,
    # since it is a combination of the others whether or not the function is holomorphic.
    expected = add(mul(a, _OBLIQUE.real), mul(b, _OBLIQUE.imag))
    noise = reduce_max(absolute(sub(to_tensor(oblique), expected)), axes)
    allowed = maximum(allowed, mul(noise, _NOISE_MARGIN))
    check(invert(less(allowed, error)), _NOT_HOLOMORPHIC)
    return a


def compiled_jacobians(
    staged: Callable[[], _Result], batch: Iterable[object] | None = None
) -> _Result:
    """Like `compiled`. A function that has no Jacobian is a ValueError too, where that can be."""
    try:
        result: _Result = compiled(staged, batch)
    except InvalidArgumentError as error:
        if _NOT_HOLOMORPHIC not in str(error):
            raise
        raise NotHolomorphicError(_NOT_HOLOMORPHIC) from None
    return result


def _rows(
    backward: Backward, target: Tensor, shared_axes: int, use_pfor: bool, chunk: int | None
) -> Any:
    """The Jacobians, where the target and each source have `shared_axes` batch axes in common."""
    plan = Plan(chunk, MEMORY_BUDGET)

    def row(number: Tensor) -> list[Any]:
        seed = unit(number, target, shared_axes)
        along_real = backward(seed)
        # A proof spares the other passes.
        if not seed.dtype.is_complex or is_complex_linear(seed, active_trace().nodes):
            return [along_real]
        return [along_real, backward(seed * 1j), backward(seed * _OBLIQUE)]

    def block(rows: Tensor | None, *others: Tensor) -> Tensor | None:
        if rows is None:
            return None
        rows = _complex_block(rows, *others) if others else rows
        return _arranged(rows, target, shared_axes)

    def staged() -> Any:
        numbers = [row_numbers(target, shared_axes)]
        rows = map_at_once(row, numbers, plan) if use_pfor else map_in_turn(row, numbers)
        return nest.map_structure(block, *rows)

    return compiled_jacobians(staged)


def jacobian(backward: Backward, target: Tensor, use_pfor: bool, chunk: int | None) -> Any:
    """The Jacobian of `target` in each source, nested like the gradients that `backward` gives."""
    return _rows(backward, target, 0, use_pfor, chunk)


def batch_jacobian(
    backward: Backward, target: Tensor, source: Tensor, use_pfor: bool, chunk: int | None
) -> Any:
    """Like `jacobian`, where one backward pass serves every example of the first axis."""
    return _rows(backward, _with_same_batch(target, source), 1, use_pfor, chunk)
