"""Trigonometric and special functions."""

from __future__ import annotations

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor, to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.math.factories import in_float32, unary
from tapeflow._src.primitives import gamma, special, transcendental
from tapeflow._src.primitives.arithmetic import neg, sub
from tapeflow._src.primitives.elementwise import FLOATS, INEXACT
from tapeflow._src.primitives.reductions import reduce_sum

tan = unary("tan", special.tan, "Returns the tangent of x, which is in radians.", INEXACT)
sinh = unary("sinh", special.sinh, "Returns the hyperbolic sine of x.", INEXACT)
cosh = unary("cosh", special.cosh, "Returns the hyperbolic cosine of x.", INEXACT)
asin = unary(
    "asin",
    special.asin,
    "Returns the angle in [-pi/2, pi/2] whose sine is x. A float outside [-1, 1] gives NaN.",
    INEXACT,
)
acos = unary(
    "acos",
    special.acos,
    "Returns the angle in [0, pi] whose cosine is x. A float outside [-1, 1] gives NaN.",
    INEXACT,
    example="""
    >>> tf.acos([1.0, -1.0, 2.0]).numpy().tolist()
    [0.0, 3.14159..., nan]
    """,
)
atan = unary(
    "atan", special.atan, "Returns the angle in [-pi/2, pi/2] whose tangent is x.", INEXACT
)
asinh = unary("asinh", special.asinh, "Returns the inverse of sinh.", INEXACT)
acosh = unary(
    "acosh",
    special.acosh,
    "Returns the inverse of cosh that is not negative. A float below 1 gives NaN.",
    INEXACT,
)
atanh = unary(
    "atanh",
    special.atanh,
    "Returns the inverse of tanh. It is infinite at -1 and 1, and NaN for floats beyond.",
    INEXACT,
)
erf = unary(
    "erf",
    transcendental.erf,
    "Returns the error function: 2 / sqrt(pi) times the integral of exp(-t**2) from 0 to x.",
    FLOATS,
)
erfc = unary("erfc", special.erfc, "Returns 1 - erf(x), accurately for large x.", FLOATS)
erfinv = unary(
    "erfinv",
    special.erfinv,
    "Returns the inverse of erf. It is infinite at -1 and 1, and NaN beyond.",
    FLOATS,
)
erfcinv = unary(
    "erfcinv",
    special.erfcinv,
    "Returns the inverse of erfc. It is infinite at 0 and 2, and NaN beyond.",
    FLOATS,
)
ndtri = unary(
    "ndtri",
    special.ndtri,
    """Returns the value below which a standard normal variable falls with probability x.

    It is infinite at 0 and 1, and NaN beyond.
    """,
    FLOATS,
    example="""
    >>> tf.math.ndtri([0.5, 0.975]).numpy().tolist()
    [0.0, 1.9599...]
    """,
)


@op("y", "x")
def atan2(y: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """Returns the angle of the point (x, y) from the positive x axis, in [-pi, pi].

    The gradient at the origin is 0.

    Args:
        y: The second coordinate: a tensor of floats.
        x: The first coordinate, with the dtype of `y` and a shape that broadcasts with it.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.

    Examples:
        >>> tf.atan2([0.0, 1.0], [-1.0, 0.0]).numpy().tolist()
        [3.14159..., 1.57079...]
    """
    return special.atan2(*to_tensors(y, x))


@op("x1", "x2")
def nextafter(x1: TensorLike, x2: TensorLike, name: str | None = None) -> Tensor:
    """Returns the float that comes right after x1 on the way to x2.

    The gradient passes to `x1` unchanged.

    Args:
        x1: A tensor of floats.
        x2: The values to step toward, with the dtype of `x1` and a shape that broadcasts with it.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.
    """
    return special.nextafter(*to_tensors(x1, x2))


log_sigmoid = unary(
    "log_sigmoid",
    lambda x: neg(transcendental.softplus(neg(x))),
    "Returns log(sigmoid(x)), accurately in both tails.",
    FLOATS,
)


@op("features")
def softplus(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns log(1 + exp(features)), a smooth form of relu, accurately in both tails.

    Args:
        features: A tensor of floats.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `features`.
    """
    return transcendental.softplus(to_tensor(features))


@op("features")
def softsign(features: TensorLike, name: str | None = None) -> Tensor:
    """Returns features / (1 + |features|), which lies between -1 and 1.

    Args:
        features: A tensor of floats.
        name: A name for the op.

    Returns:
        A tensor with the shape and dtype of `features`.
    """
    return transcendental.softsign(to_tensor(features))


bessel_i0 = unary(
    "bessel_i0",
    special.bessel(0, False),
    "Returns I0(x), the modified Bessel function of the first kind and order 0.",
    FLOATS,
)
bessel_i1 = unary(
    "bessel_i1",
    special.bessel(1, False),
    "Returns I1(x), the modified Bessel function of the first kind and order 1.",
    FLOATS,
)
bessel_i0e = unary(
    "bessel_i0e",
    special.bessel(0, True),
    "Returns exp(-|x|) * bessel_i0(x), which does not overflow for large x.",
    FLOATS,
    example="""
    >>> float(tf.math.bessel_i0(1000.0)), float(tf.math.bessel_i0e(1000.0))
    (inf, 0.0126...)
    """,
)
bessel_i1e = unary(
    "bessel_i1e",
    special.bessel(1, True),
    "Returns exp(-|x|) * bessel_i1(x), which does not overflow for large x.",
    FLOATS,
)
lgamma = unary(
    "lgamma",
    gamma.lgamma,
    "Returns log(|gamma(x)|), which is infinite at 0 and the negative integers.",
    FLOATS,
    example="""
    >>> round(float(tf.exp(tf.math.lgamma(5.0))))  # The factorial of 4.
    24
    """,
)
digamma = unary("digamma", gamma.digamma, "Returns the derivative of lgamma at x.", FLOATS)


@in_float32
def _lbeta(x: Tensor) -> Tensor:
    last = [to_axis(-1, len(x.dims))]
    return sub(reduce_sum(gamma.lgamma(x), last), gamma.lgamma(reduce_sum(x, last)))


lbeta = unary(
    "lbeta",
    _lbeta,
    """Returns the logarithm of the multivariate beta function of each vector along the last axis.

    That is `sum(lgamma(x)) - lgamma(sum(x))`.
    """,
    FLOATS,
    returns="A tensor with the dtype of `x`, and its shape without the last axis.",
)


@op("a", "x")
def polygamma(a: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """Returns the derivative of order `a` of digamma at x. It is differentiable in `x` only.

    Args:
        a: The order: a tensor of floats. One that is negative or not whole gives NaN.
        x: The points, with the dtype of `a` and a shape that broadcasts with it.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.
    """
    return gamma.polygamma(*to_tensors(a, x))


@op("x", "q")
def zeta(x: TensorLike, q: TensorLike, name: str | None = None) -> Tensor:
    """Returns the Hurwitz zeta function, the sum of (q + n)**-x over n = 0, 1, 2...

    Unlike in TensorFlow, it is differentiable in `x` as well as `q`.

    Args:
        x: The exponent: a tensor of floats. The result is infinite at 1, and NaN below.
        q: The offset, with the dtype of `x` and a shape that broadcasts with it.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.
    """
    return gamma.zeta(*to_tensors(x, q))


@op("a", "x")
def igamma(a: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """Returns P(a, x), the regularized lower incomplete gamma function.

    It is the probability that a gamma variable of shape `a` and scale 1 is below `x`. It has two
    derivatives in `a`, which are computed numerically, and any number in `x`.

    Args:
        a: The shape parameter: a tensor of floats. One that is not positive gives NaN.
        x: The upper limit, with the dtype of `a` and a shape that broadcasts with it. A negative
            one gives NaN.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.

    Examples:
        >>> float(tf.math.igamma(1.0, 1.0))  # 1 - exp(-1)
        0.6321...
    """
    return gamma.igamma(*to_tensors(a, x))


@op("a", "x")
def igammac(a: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """Returns Q(a, x) = 1 - igamma(a, x), accurately for large x.

    It has two derivatives in `a`, which are computed numerically, and any number in `x`.

    Args:
        a: The shape parameter: a tensor of floats. One that is not positive gives NaN.
        x: The lower limit, with the dtype of `a` and a shape that broadcasts with it. A negative
            one gives NaN.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.
    """
    return gamma.igammac(*to_tensors(a, x))


@op("a", "b", "x")
def betainc(a: TensorLike, b: TensorLike, x: TensorLike, name: str | None = None) -> Tensor:
    """Returns the regularized incomplete beta function.

    It is the probability that a beta(a, b) variable is below `x`. Unlike in TensorFlow, it has two
    derivatives in `a` and `b`, found numerically. The three operands share a dtype, and broadcast.

    Args:
        a: The first shape parameter: a tensor of positive floats.
        b: The second shape parameter, also positive.
        x: The upper limit. One outside [0, 1] gives NaN.
        name: A name for the op.

    Returns:
        A tensor with the dtype of the operands and the shape that they broadcast to.
    """
    return gamma.betainc(*to_tensors(a, b, x))
