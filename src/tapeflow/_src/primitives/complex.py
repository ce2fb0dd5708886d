"""Putting complex numbers together and taking them apart."""

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import broadcast_dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import FLOATS, Elementwise, cast
from tapeflow._src.util.errors import DTypeError


def complex_dtype(part: DType) -> DType:
    """The dtype whose real and imaginary parts have dtype `part`."""
    if part not in (dtypes.float32, dtypes.float64):
        raise DTypeError(f"no complex dtype has {part.name} parts")
    return dtypes.complex64 if part is dtypes.float32 else dtypes.complex128


def real(x: Tensor) -> Tensor:
    return cast(x, x.dtype.real_dtype)


def _pair(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # x + 1j * y would turn an infinite part into a NaN.
    result = np.empty(broadcast_dims(x.shape, y.shape), np.result_type(x, np.complex64))
    result.real, result.imag = x, y
    return result


imag: Elementwise = Elementwise(
    "imag",
    np.imag,
    "c",
    lambda t, *_: imag(t),
    result=lambda dtype: dtype.real_dtype,
    adjoints=[lambda c, _: make_complex(0, c)],
)
make_complex: Elementwise = Elementwise(
    "complex",
    _pair,
    FLOATS,
    lambda t, *_: make_complex(t, 0),
    lambda t, *_: make_complex(0, t),
    result=complex_dtype,
    adjoints=[lambda c, *_: real(c), lambda c, *_: imag(c)],
)
