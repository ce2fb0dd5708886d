"""Matrix and tensor products."""

from __future__ import annotations

import operator
from collections.abc import Sequence, Sized

import numpy as np

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.sizes import (
    broadcast_dims,
    is_unknown,
    merge,
    merge_dims,
    to_axis,
    to_dims,
    to_size,
)
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout, matrices
from tapeflow._src.primitives.arithmetic import conj, mul, sub
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.util.errors import DTypeError, ShapeError


def _labelled(x: Tensor, batch: tuple[int, ...], matrix: str) -> tuple[Tensor, list[int | str]]:
    """An operand without the batch axes that it is broadcast along, and its labels."""
    first = len(batch) + 2 - len(x.dims)
    own = list(enumerate(x.dims[:-2], first))
    if is_unknown(*x.dims[:-2], *batch):
        kept = [(axis, batch[axis]) for axis, _ in own]
    else:
        kept = [(axis, n) for axis, n in own if n != 1 or batch[axis] == 1]
    return reshape(x, [*(n for _, n in kept), *x.dims[-2:]]), [*(axis for axis, _ in kept), *matrix]


def _widened(a: TensorLike, b: TensorLike, output_type: DTypeLike) -> list[Tensor]:
    operands, dtype = [to_tensor(a), to_tensor(b)], dtypes.as_dtype(output_type)
    for x in operands:
        if x.dtype.size > dtype.size or x.dtype.kind.replace("u", "i") != dtype.kind:
            raise DTypeError(f"a product of {x.dtype.name} cannot be given as {dtype.name}")
    return [cast(x, dtype) for x in operands]


@op("a", "b")
def matmul(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    output_type: DTypeLike | None = None,
    grad_a: bool = False,
    grad_b: bool = False,
    name: str | None = None,
) -> Tensor:
    """Multiplies the matrices in the last two axes. The other axes broadcast.

    This is what `a @ b` calls. Both operands need at least two axes; see `tf.linalg.matvec` for
    vectors.

    Args:
        a: Matrices of shape [..., m, k], after any transposition.
        b: Matrices of shape [..., k, n], after any transposition. They have the dtype of `a`,
            unless `output_type` is given.
        transpose_a: Whether to transpose the matrices of `a` first.
        transpose_b: Whether to transpose the matrices of `b` first.
        adjoint_a: Whether to conjugate and transpose `a` first. Excludes `transpose_a`.
        adjoint_b: Whether to conjugate and transpose `b` first. Excludes `transpose_b`.
        a_is_sparse: A hint, which is ignored.
        b_is_sparse: A hint, which is ignored.
        output_type: A dtype of the same kind and at least as wide to multiply in, such as int32 for
            int8 operands.
        grad_a: A hint, which is ignored.
        grad_b: A hint, which is ignored.
        name: A name for the operation.

    Returns:
        A tensor of shape [..., m, n], of `output_type` or else the operands' dtype.

    Examples:
        >>> tf.matmul([[1, 2]], [[3, 4]], transpose_b=True).numpy().tolist()
        [[11]]
    """
    a, b = to_tensors(a, b) if output_type is None else _widened(a, b, output_type)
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


@op("a", "b")
def matvec(
    a: TensorLike,
    b: TensorLike,
    transpose_a: bool = False,
    adjoint_a: bool = False,
    a_is_sparse: bool = False,
    b_is_sparse: bool = False,
    name: str | None = None,
) -> Tensor:
    """Multiplies the matrices of `a` by the vectors of `b`. The other axes broadcast.

    Args:
        a: Matrices of shape [..., m, k], after any transposition.
        b: Vectors of shape [..., k], of the same dtype.
        transpose_a: Whether to transpose the matrices of `a` first.
        adjoint_a: Whether to conjugate and transpose them first. Excludes `transpose_a`.
        a_is_sparse: A hint, which is ignored.
        b_is_sparse: A hint, which is ignored.
        name: A name for the operation.

    Returns:
        A tensor of shape [..., m].

    Examples:
        >>> tf.linalg.matvec([[1, 2], [3, 4]], [1, 10]).numpy().tolist()
        [21, 43]
    """
    a, b = to_tensors(a, b)
    product = matmul(a, matrices.as_column(b), transpose_a, adjoint_a=adjoint_a)
    return reshape(product, product.dims[:-1])


def _summed_axes(
    axes: IntLike | Sequence[IntLike | Sequence[IntLike]], ranks: list[int]
) -> list[list[int]]:
    if isinstance(axes, np.ndarray):
        axes = axes.tolist()  # One with no axes has a `__len__` too.
    if not isinstance(axes, Sized):
        if not 0 <= to_size(axes) <= min(ranks):
            raise ShapeError(f"cannot sum over {axes} axes")
        count = operator.index(axes)
        return [list(range(ranks[0] - count, ranks[0])), list(range(count))]
    if len(axes) != 2:
        raise ShapeError(f"axes must be a number or a pair, not {axes}")
    pair = [[to_axis(i, n) for i in to_dims(some)] for some, n in zip(axes, ranks, strict=True)]
    if len({len(x) for some in pair for x in (some, set(some))}) > 1:
        raise ShapeError(f"axes {axes} must name equally many distinct axes of each operand")
    return pair


@op("a", "b")
def tensordot(
    a: TensorLike,
    b: TensorLike,
    axes: IntLike | Sequence[IntLike | Sequence[IntLike]],
    name: str | None = None,
) -> Tensor:
    """Multiplies two tensors, and sums over pairs of their axes.

    Args:
        a: A numeric tensor.
        b: A tensor of the same dtype.
        axes: A number n, which pairs the last n axes of `a` with the first n of `b`; 0 gives the
            outer product. Or two lists of equal length, with the axes of `a` and their partners in
            `b`.
        name: A name for the operation.

    Returns:
        A tensor with the other axes of `a`, then the other axes of `b`.

    Examples:
        >>> tf.tensordot(tf.ones([2, 3]), tf.ones([4, 3]), [[1], [1]]).shape
        TensorShape([2, 4])
    """
    a, b = to_tensors(a, b)
    summed, partners = _summed_axes(axes, [len(a.dims), len(b.dims)])
    left, shared = range(len(a.dims)), dict(zip(partners, summed, strict=True))
    right = [shared.get(axis, len(left) + axis) for axis in range(len(b.dims))]
    return contract(a, b, left, right, [label for label in (*left, *right) if label not in summed])


@op("a", "b")
def cross(a: TensorLike, b: TensorLike, name: str | None = None) -> Tensor:
    """Returns the cross products of the vectors of length 3 in the last axis.

    Args:
        a: A tensor of shape [..., 3].
        b: A tensor of the same shape and dtype. The two do not broadcast.
        name: A name for the operation.

    Returns:
        A tensor of that shape and dtype.

    Examples:
        >>> tf.linalg.cross([1, 0, 0], [0, 1, 0]).numpy().tolist()
        [0, 0, 1]
    """
    a, b = to_tensors(a, b)
    if not merge_dims(a.dims, b.dims):
        raise ShapeError("the operands must have at least one axis")
    merge(a.dims[-1], 3, "the length of the vectors and 3")
    last = len(a.dims) - 1
    x, y = ([layout.narrow(v, last, i, 1) for i in range(3)] for v in (a, b))
    return layout.concat(
        [sub(mul(x[i - 2], y[i - 1]), mul(x[i - 1], y[i - 2])) for i in range(3)], last
    )
