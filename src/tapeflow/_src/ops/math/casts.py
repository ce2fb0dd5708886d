"""Changes of dtype other than a plain cast, and the parts of complex numbers."""

from __future__ import annotations

import math

from tapeflow._src.dispatch.aliases import DTypeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import of_kind, unary, widen
from tapeflow._src.primitives import arithmetic, elementwise, layout
from tapeflow._src.primitives import complex as parts
from tapeflow._src.primitives.arithmetic import maximum, minimum, mul, shift_left, shift_right
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import INEXACT, NUMBERS, cast, select
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.special import atan2
from tapeflow._src.util.errors import DTypeError, ShapeError

conj = unary(
    "conj",
    lambda x: arithmetic.conj(of_kind(x, NUMBERS)),
    "Returns the complex conjugate of each element. Real numbers stay as they are.",
    NUMBERS,
)


@op("real", "imag")
def complex(real: TensorLike, imag: TensorLike, name: str | None = None) -> Tensor:
    """Makes complex numbers from their real and imaginary parts.

    Args:
        real: A float32 or float64 tensor.
        imag: A tensor of the same dtype, whose shape broadcasts with that of `real`.
        name: A name for the op.

    Returns:
        `real + imag * 1j`, which is complex64 for float32 parts and complex128 for float64 ones.

    Examples:
        >>> tf.complex([1.0, 2.0], 3.0).numpy().tolist()
        [(1+3j), (2+3j)]
    """
    return parts.make_complex(*to_tensors(real, imag))


@op("input")
def real(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the real part of each element. That of a real number is the number itself.

    Args:
        input: A tensor of numbers.
        name: A name for the op.

    Returns:
        A tensor with the shape of `input`. It is float32 for complex64, float64 for complex128, and
        otherwise has the dtype of `input`.
    """
    return parts.real(to_tensor(input))


@op("input")
def imag(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the imaginary part of each element. That of a real number is 0.

    Args:
        input: A tensor of numbers.
        name: A name for the op.

    Returns:
        A tensor with the shape of `input`. It is float32 for complex64, float64 for complex128, and
        otherwise has the dtype of `input`.
    """
    x = to_tensor(input)
    return parts.imag(x) if x.dtype.is_complex else layout.zeros(x.type)


@op("input")
def angle(input: TensorLike, name: str | None = None) -> Tensor:
    """Returns the angle of each element from the positive real axis, in [-pi, pi].

    A float gives pi if it is negative, and otherwise 0. The gradient at the origin is 0.

    Args:
        input: A tensor of floats or complex numbers.
        name: A name for the op.

    Returns:
        A tensor with the shape of `input`. It is float32 for complex64, float64 for complex128, and
        otherwise has the dtype of `input`.
    """
    x = of_kind(to_tensor(input), INEXACT)
    if x.dtype.is_complex:
        return atan2(parts.imag(x), parts.real(x))
    return select(arithmetic.less(x, 0), math.pi, layout.zeros(x.type))


def _saturate(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype.is_complex and dtype.is_complex:
        pair = (_saturate(part(x), dtype.real_dtype) for part in (parts.real, parts.imag))
        return parts.make_complex(*pair)
    x, target = parts.real(x), dtype.real_dtype
    if x.dtype.is_floating and target.is_integer:
        return cast(x, dtype)  # A cast from a float to an integer saturates by itself.
    exact = int if x.dtype.is_integer else float
    low, high, wide = exact(target.min), exact(target.max), widen(x)
    wide = maximum(wide, low) if exact(x.dtype.min) < low else wide
    return cast(minimum(wide, high) if exact(x.dtype.max) > high else wide, dtype)


@op("value")
def saturate_cast(value: TensorLike, dtype: DTypeLike, name: str | None = None) -> Tensor:
    """Casts to `dtype`, after moving what lies outside its range to the nearest end.

    Unlike `cast`, it never wraps an integer around or overflows to infinity.

    Args:
        value: A tensor of numbers.
        dtype: The numeric dtype of the result.
        name: A name for the op.

    Returns:
        A tensor of `dtype` with the shape of `value`.

    Examples:
        >>> tf.saturate_cast([-5, 300], tf.uint8).numpy().tolist()
        [0, 255]
    """
    return _saturate(to_tensor(value), dtypes.as_dtype(dtype))


def _unsigned(size: int) -> DType:
    return dtypes.as_dtype(f"uint{8 * size}")


def _shifts(whole: DType, piece: DType) -> Tensor:
    """Where each piece stands in a word, the least significant first."""
    return mul(iota(whole.size // piece.size, whole), 8 * piece.size)


def _words(x: Tensor, size: int) -> Tensor:
    """The bits of `x` as unsigned words of `size` bytes, along a new last axis."""
    x = layout.insert_axes(x, [len(x.dims)])
    if x.dtype.is_complex:
        x = layout.concat([parts.real(x), parts.imag(x)], len(x.dims) - 1)
    whole, piece = _unsigned(x.dtype.size), _unsigned(size)
    x = layout.insert_axes(elementwise.bitcast(x, whole), [len(x.dims)])
    pieces = cast(shift_right(x, _shifts(whole, piece)), piece)
    return layout.flatten_axes(pieces, len(x.dims) - 2, len(x.dims))


def _assemble(words: Tensor, dtype: DType, dims: sizes.Dims) -> Tensor:
    """A tensor of shape `dims` with the bits of `words`, which are no wider than its parts."""
    part, rank = dtype.real_dtype, len(dims)
    whole = _unsigned(part.size)
    shifts = _shifts(whole, words.dtype)
    words = layout.reshape(cast(words, whole), (*dims, dtype.size // part.size, *shifts.dims))
    x = elementwise.bitcast(reduce_sum(shift_left(words, shifts), [rank + 1]), part)
    if dtype.is_complex:
        x = parts.make_complex(layout.narrow(x, rank, 0, 1), layout.narrow(x, rank, 1, 1))
    return layout.reshape(x, dims)


@op("input")
def bitcast(input: TensorLike, type: DTypeLike, name: str | None = None) -> Tensor:
    """Reads the bytes of a tensor, in little-endian order, as another dtype. It has no gradient.

    Args:
        input: A tensor of numbers. If `type` is n times as wide, its last axis must have size n.
        type: The numeric dtype of the result.
        name: A name for the op.

    Returns:
        A tensor of `type`. It has the shape of `input` if the dtypes are equally wide. A narrower
        `type` adds a last axis for the pieces of each element, and a wider one uses up the last
        axis.

    Examples:
        >>> tf.bitcast(tf.constant(258, tf.int16), tf.uint8).numpy().tolist()
        [2, 1]
    """
    x, dtype = to_tensor(input), dtypes.as_dtype(type)
    if not (x.dtype.is_numeric and dtype.is_numeric):
        raise DTypeError(f"cannot read the bits of {x.dtype.name} as {dtype.name}")
    if x.dtype.size == dtype.size:
        return elementwise.stop_gradient(elementwise.bitcast(x, dtype))
    if x.dtype.size > dtype.size:
        dims = (*x.dims, x.dtype.size // dtype.size)
    elif x.dims and sizes.compatible(x.dims[-1], dtype.size // x.dtype.size):
        dims = x.dims[:-1]
    else:
        raise ShapeError(f"the last axis must hold exactly the {dtype.size} bytes of {dtype.name}")
    return _assemble(_words(x, min(x.dtype.real_dtype.size, dtype.real_dtype.size)), dtype, dims)
