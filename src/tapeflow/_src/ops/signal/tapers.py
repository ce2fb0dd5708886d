"""Window functions, which taper a frame towards its ends."""

from __future__ import annotations

import math
from collections.abc import Callable

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.sizes import is_unknown
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import to_scalar
from tapeflow._src.ops.math.special import bessel_i0e
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import absolute, maximum
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.transcendental import cos, exp, sqrt
from tapeflow._src.util.errors import ShapeError


def _taper(
    window_length: IntLike, dtype: DTypeLike, formula: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Evaluates formula(positions, length) in float64."""
    dtype, dims = dtypes.as_dtype(dtype), sizes.to_shape([window_length])
    if not dtype.is_floating:
        raise ShapeError(f"a window holds floats, not {dtype.name}")
    if is_unknown(dims[0]) or dims[0] <= 1:
        return layout.full(dims, 1, dtype)
    return cast(formula(iota(dims[0], dtypes.float64), dims[0]), dtype)


def _raised_cosine(window_length: IntLike, periodic: bool, dtype: DTypeLike, mean: float) -> Tensor:
    def formula(points: Tensor, length: int) -> Tensor:
        period = length - length % 2 if periodic else length - 1
        return mean - (1 - mean) * cos(points * (2 * math.pi) / period)

    return _taper(window_length, dtype, formula)


@op()
def hann_window(
    window_length: IntLike,
    periodic: bool = True,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Returns the Hann window, `0.5 - 0.5 cos(2 pi i / n)`.

    Args:
        window_length: The number of points. A window of one point is 1.
        periodic: Whether n is the length, which suits spectra, rather than one less, which makes
            the window symmetric. As in TensorFlow, one of odd length is always symmetric.
        dtype: A float dtype.
        name: A name for the op.

    Returns:
        A vector.

    Examples:
        >>> tf.signal.hann_window(4).numpy().tolist()
        [0.0, 0.5, 1.0, 0.5]
    """
    return _raised_cosine(window_length, periodic, dtype, 0.5)


@op()
def hamming_window(
    window_length: IntLike,
    periodic: bool = True,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Returns the Hamming window, `0.54 - 0.46 cos(2 pi i / n)`.

    Args:
        window_length: The number of points. A window of one point is 1.
        periodic: Whether n is the length, which suits spectra, rather than one less, which makes
            the window symmetric. As in TensorFlow, one of odd length is always symmetric.
        dtype: A float dtype.
        name: A name for the op.

    Returns:
        A vector.
    """
    return _raised_cosine(window_length, periodic, dtype, 0.54)


@op("beta")
def kaiser_window(
    window_length: IntLike,
    beta: TensorLike = 12.0,
    dtype: DTypeLike = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Returns the Kaiser window, `I0(beta sqrt(1 - t**2)) / I0(beta)` for t from -1 to 1.

    Args:
        window_length: The number of points. A window of one point is 1.
        beta: A scalar. The larger it is, the narrower the window. Gradients flow to it.
        dtype: A float dtype.
        name: A name for the op.

    Returns:
        A symmetric vector.
    """
    sharpness = absolute(
        cast(to_scalar(to_tensor(beta, hint=dtypes.float64), "beta"), dtypes.float64)
    )

    def formula(points: Tensor, length: int) -> Tensor:
        t = (2 * points - (length - 1)) / (length - 1)
        x = sharpness * sqrt(maximum(1 - t * t, 0))
        return exp(x - sharpness) * bessel_i0e(x) / bessel_i0e(sharpness)

    return _taper(window_length, dtype, formula)
