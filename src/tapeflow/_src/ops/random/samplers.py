"""Distributions, as pure functions of a key."""

import functools
import math
import warnings

from tapeflow._src.dispatch.aliases import DTypeLike, IntLike, ShapeLike, TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.sizes import is_unknown, to_shape
from tapeflow._src.ir.trace import user_line
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.sorting import argsort
from tapeflow._src.ops.math.factories import of_kind
from tapeflow._src.ops.math.reductions import safe_peak
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_and,
    bitwise_or,
    div,
    equal,
    is_finite,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
    neg,
    remainder,
    shift_right,
    sign,
    sub,
)
from tapeflow._src.primitives.cumulative import cumsum, doublings
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import REALS, add, bitcast, cast, select, stop_gradient
from tapeflow._src.primitives.gamma import igamma_inverse
from tapeflow._src.primitives.indexing import gather
from tapeflow._src.primitives.quantiles import binomial_quantile, poisson_quantile
from tapeflow._src.primitives.random import random_bits, threefry
from tapeflow._src.primitives.reductions import reduce_max
from tapeflow._src.primitives.transcendental import cos, erf, exp, gaussian, log, log1p, sqrt
from tapeflow._src.util.errors import DTypeError, ShapeError

_FRACTION_BITS = {dtypes.float16: 10, dtypes.bfloat16: 7, dtypes.float32: 23, dtypes.float64: 52}


def _float_dtype(dtype: DTypeLike) -> DType:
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


def _located(unit: Tensor, mean: TensorLike, stddev: TensorLike, dtype: DType) -> Tensor:
    draws = add(mul(cast(unit, dtype), to_tensor(stddev, dtype)), to_tensor(mean, dtype))
    if not is_unknown(*draws.dims, *unit.dims) and math.prod(draws.dims) > math.prod(unit.dims):
        message = (
            "the parameters of this distribution have more elements than `shape`, so several "
            "elements of the result share one draw; give the shape of the whole result"
        )
        warnings.warn_explicit(message, RuntimeWarning, *user_line())
    return draws


def _integers(bits: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if low.dims or high.dims:
        raise ShapeError("the limits of integers must be scalars")
    if 0 not in bits.dims:
        check(less(low, high), "minval ", low, " must be below maxval ", high)
    # Unsigned arithmetic wraps, so the span is right even where it overflows the dtype.
    span = maximum(sub(cast(high, bits.dtype), cast(low, bits.dtype)), 1)
    return add(cast(remainder(bits, span), low.dtype), low)


@op("key", "minval", "maxval", sizes=["shape"])
def uniform(
    key: Tensor,
    shape: ShapeLike,
    minval: TensorLike | None,
    maxval: TensorLike | None,
    dtype: DTypeLike,
    name: str | None = None,
) -> Tensor:
    """Integers with no limits at all cover their whole dtype."""
    dtype, bits = dtypes.as_dtype(dtype), random_bits(to_tensor(key), to_shape(shape))
    if dtype.is_integer and maxval is None:
        if minval is not None:
            raise ShapeError("integers need a maxval")
        return cast(bits, dtype)
    low = to_tensor(0 if minval is None else minval, dtype)
    high = to_tensor(1 if maxval is None else maxval, dtype)
    if dtype.is_integer:
        return _integers(bits, low, high)
    draws = _located(_fraction(bits, _float_dtype(dtype)), low, sub(high, low), dtype)
    if minval is None and maxval is None:
        return draws
    # Draws that round up to the upper limit go to the lower one, which rounding leaves as short.
    return select(bitwise_and(less_equal(high, draws), less(low, high)), low, draws)


@op("key", "mean", "stddev", sizes=["shape"])
def normal(
    key: Tensor,
    shape: ShapeLike,
    mean: TensorLike,
    stddev: TensorLike,
    dtype: DTypeLike,
    name: str | None = None,
) -> Tensor:
    """The Box-Muller transform."""
    dtype = _float_dtype(dtype)
    working, bits = _working(dtype), random_bits(to_tensor(key), to_shape(shape))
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


@op("key", "mean", "stddev", sizes=["shape"])
def truncated_normal(
    key: Tensor,
    shape: ShapeLike,
    mean: TensorLike,
    stddev: TensorLike,
    dtype: DTypeLike,
    name: str | None = None,
) -> Tensor:
    """The inverse of the distribution function, which unlike rejection needs no loop."""
    dtype = _float_dtype(dtype)
    fraction = _open_fraction(random_bits(to_tensor(key), to_shape(shape)), _working(dtype))
    mass = mul(sub(fraction, 0.5), 2 * math.erf(math.sqrt(2)))
    return _located(mul(_central_erfinv(mass), math.sqrt(2)), mean, stddev, dtype)


@op("key", "logits")
def categorical(
    key: Tensor, logits: TensorLike, num_samples: IntLike, dtype: DTypeLike, name: str | None = None
) -> Tensor:
    """A binary search of the running sum of the probabilities."""
    x, dtype = cast(of_kind(to_tensor(logits), REALS), dtypes.float64), dtypes.as_dtype(dtype)
    if len(x.dims) != 2 or x.dims[1] == 0:
        raise ShapeError("logits must be a matrix with a column for each class")
    if not dtype.is_integer:
        raise ShapeError(f"classes must be integers, not {dtype.name}")
    classes, dims = int(x.dims[1]), to_shape((x.dims[0], num_samples))
    # Classes with a logit of +inf divide all the probability among them.
    certain = equal(x, math.inf)
    x = select(is_finite(x), stop_gradient(x), -math.inf)
    x = select(certain, 0, select(reduce_max(certain, [1], keepdims=True), -math.inf, x))
    running = cumsum(exp(sub(x, layout.insert_axes(safe_peak(x, (1,)), [1]))), 1)
    fraction = _fraction(random_bits(to_tensor(key), dims), dtypes.float64)
    total = layout.narrow(running, 1, classes - 1, 1)
    target = mul(fraction, total)
    found = layout.full(dims, 0, dtypes.int64)
    for step in reversed(doublings(classes)):
        further = minimum(add(found, step), classes - 1)
        found = select(less_equal(gather(running, sub(further, 1), 1, 1), target), further, found)
    # A row that allows no class gets one that is out of range, which no lookup will take.
    return cast(select(equal(total, 0), classes, found), dtype)


def _quantiles(key: Tensor, shape: ShapeLike, leading: bool, *parameters: Tensor) -> Tensor:
    """Probabilities to draw with, in a shape that `shape` is all of, or the `leading` part of."""
    dims, own = (
        to_shape(shape),
        functools.reduce(sizes.broadcast_dims, [x.dims for x in parameters]),
    )
    bits = random_bits(to_tensor(key), dims + own if leading else dims)
    layout.broadcast.infer([TensorType(bits.dtype, own)], layout.ShapeParams(bits.dims))
    return _open_fraction(bits, dtypes.float64)


def _as_counts(draws: Tensor, dtype: DTypeLike, *complaint: object) -> Tensor:
    """Bad parameters give NaN, which is an error where the dtype cannot show it."""
    dtype = dtypes.as_dtype(dtype)
    if not dtype.is_floating:
        check(equal(draws, draws), *complaint)
    return cast(draws, dtype)


def _parameter(value: TensorLike) -> Tensor:
    return cast(of_kind(to_tensor(value, hint=dtypes.float64), REALS), dtypes.float64)


@op("key", "alpha", "beta")
def gamma(
    key: Tensor,
    shape: ShapeLike,
    alpha: TensorLike,
    beta: TensorLike | None,
    dtype: DTypeLike,
    leading: bool,
    name: str | None = None,
) -> Tensor:
    """The inverse of the distribution function, which is differentiable in its parameters."""
    dtype = _float_dtype(dtype)
    alpha, beta = _parameter(alpha), _parameter(1 if beta is None else beta)
    draws = div(igamma_inverse(alpha, _quantiles(key, shape, leading, alpha, beta)), beta)
    # A small alpha gives draws that round to 0, whose logarithm would be infinite.
    return maximum(cast(draws, dtype), dtype.info.tiny)


@op("key", "lam")
def poisson(
    key: Tensor,
    shape: ShapeLike,
    lam: TensorLike,
    dtype: DTypeLike,
    leading: bool,
    name: str | None = None,
) -> Tensor:
    rate = _parameter(lam)
    counts = poisson_quantile(_quantiles(key, shape, leading, rate), rate)
    return _as_counts(counts, dtype, "a Poisson rate must be finite and not negative: ", rate)


@op("key", "counts", "probs")
def binomial(
    key: Tensor,
    shape: ShapeLike,
    counts: TensorLike,
    probs: TensorLike,
    dtype: DTypeLike,
    name: str | None = None,
) -> Tensor:
    counts, probs = _parameter(counts), _parameter(probs)
    successes = binomial_quantile(_quantiles(key, shape, False, counts, probs), counts, probs)
    complaint = "binomial needs whole counts and probabilities in [0, 1], not "
    return _as_counts(successes, dtype, complaint, counts, " and ", probs)


@op("key", "value")
def shuffle(key: Tensor, value: TensorLike, name: str | None = None) -> Tensor:
    x = to_tensor(value)
    return gather(x, argsort(random_bits(to_tensor(key), x.dims[:1]))) if x.dims else x
