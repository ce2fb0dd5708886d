"""Trigonometric and special functions."""

from typing import Any

from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.arithmetic import in_float32, unary
from tapeflow._src.primitives import gamma, special, transcendental
from tapeflow._src.primitives.arithmetic import neg, sub
from tapeflow._src.primitives.reductions import reduce_sum

tan = unary("tan", special.tan, "Returns the tangent of x.")
sinh = unary("sinh", special.sinh, "Returns the hyperbolic sine of x.")
cosh = unary("cosh", special.cosh, "Returns the hyperbolic cosine of x.")
asin = unary("asin", special.asin, "Returns the angle in [-pi/2, pi/2] whose sine is x.")
acos = unary("acos", special.acos, "Returns the angle in [0, pi] whose cosine is x.")
atan = unary("atan", special.atan, "Returns the angle in [-pi/2, pi/2] whose tangent is x.")
asinh = unary("asinh", special.asinh, "Returns the inverse of sinh.")
acosh = unary("acosh", special.acosh, "Returns the inverse of cosh that is not negative.")
atanh = unary("atanh", special.atanh, "Returns the inverse of tanh.")
erf = unary("erf", transcendental.erf, "Returns the error function of x.")
erfc = unary("erfc", special.erfc, "Returns 1 - erf(x), accurately for large x.")
erfinv = unary("erfinv", special.erfinv, "Returns the inverse of erf.")
erfcinv = unary("erfcinv", special.erfcinv, "Returns the inverse of erfc.")
ndtri = unary("ndtri", special.ndtri, "Returns the quantile x of the standard normal distribution.")


@op("y", "x")
def atan2(y: Any, x: Any, name: str | None = None) -> Tensor:
    """Returns the angle of the point (x, y), in [-pi, pi]. Its gradient at the origin is 0."""
    return special.atan2(*to_tensors(y, x))


@op("x1", "x2")
def nextafter(x1: Any, x2: Any, name: str | None = None) -> Tensor:
    """Returns the float that comes after x1 on the way to x2."""
    return special.nextafter(*to_tensors(x1, x2))


log_sigmoid = unary(
    "log_sigmoid",
    lambda x: neg(transcendental.softplus(neg(x))),
    "Returns log(sigmoid(x)), accurately in both tails.",
)


@op("features")
def softplus(features: Any, name: str | None = None) -> Tensor:
    """Returns log(1 + exp(features)), accurately in both tails."""
    return transcendental.softplus(to_tensor(features))


@op("features")
def softsign(features: Any, name: str | None = None) -> Tensor:
    """Returns features / (1 + |features|)."""
    return transcendental.softsign(to_tensor(features))


bessel_i0 = unary("bessel_i0", special.bessel(0, False), "Returns the modified Bessel function I0.")
bessel_i1 = unary("bessel_i1", special.bessel(1, False), "Returns the modified Bessel function I1.")
bessel_i0e = unary("bessel_i0e", special.bessel(0, True), "Returns exp(-|x|) * bessel_i0(x).")
bessel_i1e = unary("bessel_i1e", special.bessel(1, True), "Returns exp(-|x|) * bessel_i1(x).")
lgamma = unary("lgamma", gamma.lgamma, "Returns the logarithm of the gamma function's magnitude.")
digamma = unary("digamma", gamma.digamma, "Returns the derivative of lgamma.")


@in_float32
def _lbeta(x: Tensor) -> Tensor:
    last = [to_axis(-1, len(x.dims))]
    return sub(reduce_sum(gamma.lgamma(x), last), gamma.lgamma(reduce_sum(x, last)))


lbeta = unary("lbeta", _lbeta, "Returns sum(lgamma(x)) - lgamma(sum(x)), over the last axis.")


@op("a", "x")
def polygamma(a: Any, x: Any, name: str | None = None) -> Tensor:
    """Returns derivative number `a` of digamma at x. It is differentiable in x only."""
    return gamma.polygamma(*to_tensors(a, x))


@op("x", "q")
def zeta(x: Any, q: Any, name: str | None = None) -> Tensor:
    """Returns the sum of (q + n)**-x over n = 0, 1, 2... It is differentiable in q only."""
    return gamma.zeta(*to_tensors(x, q))


@op("a", "x")
def igamma(a: Any, x: Any, name: str | None = None) -> Tensor:
    """Returns the probability that a gamma variable of shape `a` and scale 1 is below x."""
    return gamma.igamma(*to_tensors(a, x))


@op("a", "x")
def igammac(a: Any, x: Any, name: str | None = None) -> Tensor:
    """Returns 1 - igamma(a, x), accurately for large x."""
    return gamma.igammac(*to_tensors(a, x))


@op("a", "b", "x")
def betainc(a: Any, b: Any, x: Any, name: str | None = None) -> Tensor:
    """Returns the probability that a beta(a, b) variable is below x, differentiably in x only."""
    return gamma.betainc(*to_tensors(a, b, x))
