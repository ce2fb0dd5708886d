"""Trigonometric and special functions."""

from typing import Any

from tapeflow.core.tensor import Tensor
from tapeflow.dispatch.convert import to_tensor, to_tensors
from tapeflow.dispatch.op import op
from tapeflow.ops.arithmetic import unary
from tapeflow.primitives import special, transcendental
from tapeflow.primitives.arithmetic import neg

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
