"""Jacobians: a backward pass, mapped over the rows of an identity matrix."""

import math
from collections.abc import Callable
from typing import Any

from tapeflow.core import dtypes, nest
from tapeflow.core.errors import ShapeError
from tapeflow.core.sizes import compatible
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.dispatch.tracing import compiled
from tapeflow.primitives import layout
from tapeflow.primitives.arithmetic import equal
from tapeflow.primitives.constants import iota
from tapeflow.primitives.elementwise import cast
from tapeflow.transforms.vectorized import map_at_once, map_in_turn

Backward = Callable[[Tensor], Any]  # From a cotangent of the target to a nest of gradients.


@op("target")
def _basis(target: Any, shared_axes: int) -> Tensor:
    """One cotangent for each element of the target, which is the same along the shared axes."""
    y = to_tensor(target)
    dims = y.dims[shared_axes:]
    count = math.prod(dims)
    positions = iota(count, dtypes.int32 if count < 2**31 else dtypes.int64)
    rows = layout.reshape(positions, (count, *[1] * len(y.dims)))
    unit = cast(equal(rows, layout.reshape(positions, dims)), y.dtype)
    return layout.broadcast(unit, (count, *y.dims))


@op("rows", "target")
def _arranged(rows: Any, target: Any, shared_axes: int) -> Tensor:
    rows, target = layout.move_axis(to_tensor(rows), 0, shared_axes), to_tensor(target)
    return layout.reshape(rows, (*target.dims, *rows.dims[shared_axes + 1 :]))


@op("target", "source")
def _with_same_batch(target: Any, source: Any) -> Tensor:
    y, x = to_tensor(target), to_tensor(source)
    if not y.dims or not x.dims or not compatible(y.dims[0], x.dims[0]):
        raise ShapeError(
            f"assertion failed: Need first dimension of output shape {list(y.dims)} "
            f"and input shape {list(x.dims)} to match"
        )
    return y


def _rows(backward: Backward, target: Tensor, shared_axes: int, use_pfor: bool, chunk: Any) -> Any:
    if chunk is not None and chunk < 1:
        raise ValueError(f"parallel_iterations must be None or positive, not {chunk}")

    def staged() -> Any:
        mapper = map_at_once if use_pfor else map_in_turn
        rows = mapper(backward, [_basis(target, shared_axes)])
        return nest.map_structure(
            lambda r: r if r is None else _arranged(r, target, shared_axes), rows
        )

    return compiled(staged)


def jacobian(backward: Backward, target: Tensor, use_pfor: bool, chunk: int | None) -> Any:
    return _rows(backward, target, 0, use_pfor, chunk)


def batch_jacobian(
    backward: Backward, target: Tensor, source: Tensor, use_pfor: bool, chunk: int | None
) -> Any:
    return _rows(backward, _with_same_batch(target, source), 1, use_pfor, chunk)
