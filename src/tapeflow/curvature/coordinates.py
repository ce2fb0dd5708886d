"""Parameters as real numbers. A complex element is two: its real part, then its imaginary part."""

from __future__ import annotations

from collections.abc import Sequence

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.state import read_if_variable
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.util.errors import ShapeError
from tapeflow.func.parameters import joined

Leaf = Tensor | VariableBase


def real_type(given: TensorType) -> TensorType:
    return TensorType(given.dtype.real_dtype, (*given.dims, 2)) if given.dtype.is_complex else given


def as_real(x: Leaf) -> Tensor:
    x = read_if_variable(x)
    return tf.stack([tf.math.real(x), tf.math.imag(x)], -1) if x.dtype.is_complex else x


def from_real(x: Tensor, dtype: tf.DType) -> Tensor:
    """The inverse of `as_real`, for a tensor that had this dtype."""
    return tf.complex(x[..., 0], x[..., 1]) if dtype.is_complex else x


def common_dtype(leaves: Sequence[Leaf]) -> tf.DType:
    dtypes = {x.type.dtype.real_dtype for x in leaves}
    if len(dtypes) > 1 or not dtypes <= {tf.float32, tf.float64}:
        names = sorted({x.type.dtype.name for x in leaves})
        raise TypeError(
            "the parameters must be all float32 or all float64, or the complex dtype that is made "
            f"of those, not {names}"
        )
    return dtypes.pop()


def flat(leaves: Sequence[Leaf]) -> Tensor:
    """One real vector."""
    vector: Tensor = joined([as_real(x) for x in leaves])
    return vector


def real_parts(vector: Tensor, types: Sequence[TensorType]) -> list[Tensor]:
    """Cuts the last axis into tensors of these real types."""
    parts, start, axis = [], 0, len(vector.dims) - 1
    for part in types:
        piece = layout.narrow(vector, axis, start, part.size)
        parts.append(layout.reshape(piece, (*vector.dims[:-1], *part.dims)))
        start += part.size
    return parts


@op("vector", "*like")
def unflat(vector: Tensor, like: Sequence[Leaf]) -> list[Tensor]:
    """The inverse of `flat`."""
    types = [real_type(x.type) for x in like]
    if not vector.shape.is_compatible_with([total := sum(part.size for part in types)]):
        raise ShapeError(f"expected a vector of {total} elements")
    parts = real_parts(vector, types)
    return [from_real(part, x.type.dtype) for part, x in zip(parts, like, strict=True)]
