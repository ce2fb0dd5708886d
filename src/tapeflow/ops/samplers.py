"""Distributions, as pure functions of a key."""

import math
from typing import Any

from tapeflow.core import dtypes
from tapeflow.core.dtypes import DType
from tapeflow.core.errors import DTypeError, ShapeError
from tapeflow.core.sizes import UNKNOWN, Dims, to_dims
from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor
from tapeflow.dispatch.op import op
from tapeflow.primitives.arithmetic import (
    bitwise_or,
    div,
    less,
    mul,
    neg,
    remainder,
    shift_right,
    sign,
    sub,
)
from tapeflow.primitives.checks import checked
from tapeflow.primitives.elementwise import add, bitcast, cast
from tapeflow.primitives.random import random_bits, threefry
from tapeflow.primitives.transcendental import cos, erf, gaussian, log, log1p, sqrt

_FRACTION_BITS = {dtypes.float16: 10, dtypes.bfloat16: 7, dtypes.float32: 23, dtypes.float64: 52}
_EMPTY_RANGE = "minval must be below maxval"


def _dims(shape: Any) -> Dims:
    dims = to_dims(shape)
    if any(size is not UNKNOWN and size < 0 for size in dims):
        raise ShapeError(f"sizes must not be negative, but are {list(dims)}")
    return dims


def _float_dtype(dtype: Any) -> DType:
    found = dtypes.as_dtype(dtype)
    if not found.is_floating:
        raise DTypeError(f"this distribution has no samples of dtype {found.name}")
    return found


def _working(dtype: DType) -> DType:
    return dtype if dtype is dtypes.float64 else dtypes.float32


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """Floats in [0, 1) that `dtype` holds exactly, in its working precision.

    Random bits under the exponent of 1.0 make a float in [1, 2), with no conversion.
    """
    working = _working(dtype)
    word = dtypes.uint64 if working is dtypes.float64 else dtypes.uint32
    width, places = 8 * word.size, _FRACTION_BITS[working]
    digits = shift_right(cast(bits, word), width - _FRACTION_BITS[dtype])
    if dtype is not working:
        digits = mul(digits, 1 << (places - _FRACTION_BITS[dtype]))
    one = ((1 << (width - places - 2)) - 1) << places
    return sub(bitcast(bitwise_or(digits, one), working), 1)


def _open_fraction(bits: Tensor, dtype: DType) -> Tensor:
    """Floats in (0, 1), of dtype float32 or float64."""
    return add(_fraction(bits, dtype), 0.5 ** (_FRACTION_BITS[dtype] + 1))


def _located(unit: Tensor, mean: Any, stddev: Any, dtype: DType) -> Tensor:
    return add(mul(cast(unit, dtype), to_tensor(stddev, dtype)), to_tensor(mean, dtype))


@op("key")
def _full_range(key: Any, shape: Any, dtype: DType, name: str | None = None) -> Tensor:
    if not dtype.is_integer:
        raise DTypeError(f"only integers can be drawn without limits, not {dtype.name}")
    return cast(random_bits(to_tensor(key), _dims(shape)), dtype)


@op("key", "minval", "maxval")
def _uniform(
    key: Any, shape: Any, minval: Any, maxval: Any, dtype: DType, ordered: bool, name: Any = None
) -> Tensor:
    bits = random_bits(to_tensor(key), _dims(shape))
    low, high = to_tensor(minval, dtype), to_tensor(maxval, dtype)
    if not dtype.is_integer:
        return _located(_fraction(bits, _float_dtype(dtype)), low, sub(high, low), dtype)
    if low.dims or high.dims:
        raise ShapeError("the limits of integers must be scalars")
    if not ordered:
        low = checked(low, less(low, high), _EMPTY_RANGE)
    # Unsigned arithmetic wraps, so the span is right even where it overflows `dtype`.
    span = sub(cast(high, bits.dtype), cast(low, bits.dtype))
    return add(cast(remainder(bits, span), dtype), low)


def uniform(key: Tensor, shape: Any, minval: Any, maxval: Any, dtype: Any, name: Any) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    if dtype.is_integer and maxval is None:
        if minval is not None:
            raise ValueError("uniform: integers need a maxval")
        return _full_range(key, shape, dtype, name=name)
    low, high = 0 if minval is None else minval, 1 if maxval is None else maxval
    ordered = (
        dtype.is_integer and type(low) is type(high) is int and dtype.min <= low < high <= dtype.max
    )
    return _uniform(key, shape, low, high, dtype, ordered, name=name)


@op("key", "mean", "stddev")
def normal(key: Any, shape: Any, mean: Any, stddev: Any, dtype: Any, name: Any = None) -> Tensor:
    """The Box-Muller transform."""
    dtype = _float_dtype(dtype)
    working, bits = _working(dtype), random_bits(to_tensor(key), _dims(shape))
    more = threefry(bits, 0) if working is dtypes.float64 else shift_right(bits, 32)
    radius = sqrt(mul(log(_open_fraction(bits, working)), -2))
    unit = mul(radius, cos(mul(_open_fraction(more, working), math.pi)))
    return _located(unit, mean, stddev, dtype)


def _central_erfinv(y: Tensor) -> Tensor:
    """erfinv away from -1 and 1: Winitzki's estimate, refined by Halley's method."""
    depth = div(log1p(neg(mul(y, y))), -0.147)
    middle = sub(2 / (math.pi * 0.147), mul(depth, 0.147 / 2))
    x = mul(sign(y), sqrt(div(depth, add(sqrt(add(mul(middle, middle), depth)), middle))))
    for _ in range(y.dtype.size // 4):
        step = div(sub(erf(x), y), gaussian(x))
        x = sub(x, div(step, add(mul(step, x), 1)))
    return x


@op("key", "mean", "stddev")
def truncated_normal(
    key: Any, shape: Any, mean: Any, stddev: Any, dtype: Any, name: Any = None
) -> Tensor:
    """The inverse of the distribution function, which unlike rejection needs no loop."""
    dtype = _float_dtype(dtype)
    fraction = _open_fraction(random_bits(to_tensor(key), _dims(shape)), _working(dtype))
    mass = mul(sub(fraction, 0.5), 2 * math.erf(math.sqrt(2)))
    return _located(mul(_central_erfinv(mass), math.sqrt(2)), mean, stddev, dtype)
