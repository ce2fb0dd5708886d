"""Matrix and tensor products."""

from typing import Any

from tapeflow.core.errors import ShapeError
from tapeflow.core.sizes import broadcast_dims
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensors
from tapeflow.dispatch.op import op
from tapeflow.primitives.arithmetic import conj
from tapeflow.primitives.contraction import contract
from tapeflow.primitives.layout import reshape


def _labelled(x: Tensor, batch: tuple[int, ...], matrix: str) -> tuple[Tensor, list[Any]]:
    """An operand without the batch axes that it is broadcast along, and its labels."""
    first = len(batch) + 2 - len(x.dims)
    kept = [(axis, n) for axis, n in enumerate(x.dims[:-2], first) if n != 1 or batch[axis] == 1]
    return reshape(x, [*(n for _, n in kept), *x.dims[-2:]]), [*(axis for axis, _ in kept), *matrix]


@op("a", "b")
def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """Multiplies the matrices in the last two axes. The other axes broadcast."""
    a, b = to_tensors(a, b)
    if min(len(a.dims), len(b.dims)) < 2:
        raise ShapeError("both operands must have at least two axes")
    if (transpose_a and adjoint_a) or (transpose_b and adjoint_b):
        raise ShapeError("an operand may be transposed or adjoint, but not both")
    batch = broadcast_dims(a.dims[:-2], b.dims[:-2])
    a, left = _labelled(
        conj(a) if adjoint_a else a, batch, "km" if transpose_a or adjoint_a else "mk"
    )
    b, right = _labelled(
        conj(b) if adjoint_b else b, batch, "nk" if transpose_b or adjoint_b else "kn"
    )
    return contract(a, b, left, right, [*range(len(batch)), "m", "n"])
