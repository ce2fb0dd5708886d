"""Trigonometric and special functions, and Fourier transforms."""

import numpy as np
from scipy import special

from support.op_table import INVALID, Op, Sample, integers, positive, real, refused
from support.op_table.arithmetic import MISMATCHED, NO_INTEGERS, ONE, both

WIDE = [Sample(real(2, 3, low=-4, high=4))]
INSIDE = real(2, 3, low=-0.8, high=0.8)
OFF_THE_CUTS = real(3, low=0.2, high=0.7, dtype="complex128")
PRINCIPAL = [Sample(INSIDE), Sample(OFF_THE_CUTS)]
FRACTIONS = real(2, 3, low=0.1, high=0.9)
THROUGH_ZERO = [Sample(np.array([-2.0, 0.0, 0.7]))]
NO_SUCH_AXIS = [refused(real(3, 4), 2), refused(real(3, 4), [0, -3])]
SHAPES = [Sample(real(3, low=0.5, high=6), real(2, 3, low=0.3, high=9))]


def fourier(name, rank):
    """The four transforms over `rank` axes, and those with lengths that crop and pad."""
    axes, shape = tuple(range(-rank, 0)), (2, 2, 3, 4)[-rank - 1 :]
    signal = real(*shape, dtype="float64" if name == "rfft" else "complex128")
    samples = [Sample(signal)]
    too_few_axes = real(*shape[2:], dtype=signal.dtype)
    if "r" in name:
        samples.append(Sample(signal, [3, 2, 5][-rank:]))
        bad = [
            refused(too_few_axes, error="ValueError"),
            refused(signal, [2] * (rank + 1), error=INVALID if name == "rfft" else "ValueError"),
            refused(signal, [-2] * rank, error="ValueError"),
            refused(integers(*shape)),
        ]
    else:
        bad = [refused(too_few_axes), refused(real(*shape))]
    return Op(
        f"signal.{name}" + f"{rank}d" * (rank > 1),
        lambda x, lengths=None: getattr(np.fft, f"{name}n")(x, lengths, axes),
        samples,
        bad,
    )


OPS = [
    both("tan", np.tan, PRINCIPAL, NO_INTEGERS),
    both("sinh", np.sinh, ONE, NO_INTEGERS),
    both("cosh", np.cosh, ONE, NO_INTEGERS),
    both("asin", np.arcsin, PRINCIPAL, NO_INTEGERS),
    both("acos", np.arccos, PRINCIPAL, NO_INTEGERS),
    both("atan", np.arctan, PRINCIPAL, NO_INTEGERS),
    both("asinh", np.arcsinh, PRINCIPAL, NO_INTEGERS),
    both("acosh", np.arccosh, [Sample(real(3, low=1.2, high=4)), PRINCIPAL[1]], NO_INTEGERS),
    both("atanh", np.arctanh, PRINCIPAL, NO_INTEGERS),
    both("atan2", np.arctan2, [Sample(real(2, 3), real(3))], MISMATCHED),
    Op("math.nextafter", np.nextafter, [Sample(real(3), real(3))], MISMATCHED),
    Op("math.erf", special.erf, WIDE, NO_INTEGERS),
    Op("math.erfc", special.erfc, WIDE, NO_INTEGERS),
    Op("math.erfinv", special.erfinv, [Sample(INSIDE)], NO_INTEGERS),
    Op(
        "math.erfcinv",
        special.erfcinv,
        [Sample(FRACTIONS)],
        [refused(integers(2), error="TypeError")],
    ),
    Op("math.ndtri", special.ndtri, [Sample(FRACTIONS)], NO_INTEGERS),
    Op("math.log_sigmoid", special.log_expit, [*WIDE, *THROUGH_ZERO], NO_INTEGERS),
    Op("math.softplus", lambda x: np.log1p(np.exp(x)), THROUGH_ZERO, NO_INTEGERS, ["nn.softplus"]),
    Op("math.softsign", lambda x: x / (1 + abs(x)), WIDE, NO_INTEGERS, ["nn.softsign"]),
    Op("math.bessel_i0", special.i0, THROUGH_ZERO, NO_INTEGERS),
    Op("math.bessel_i1", special.i1, THROUGH_ZERO, NO_INTEGERS),
    Op("math.bessel_i0e", special.i0e, WIDE, NO_INTEGERS),
    Op("math.bessel_i1e", special.i1e, WIDE, NO_INTEGERS),
    Op("math.lgamma", special.gammaln, [Sample(np.array([-1.4, 0.5, 7.0]))], NO_INTEGERS),
    Op("math.digamma", special.psi, [Sample(np.array([-1.4, 0.5, 7.0]))], NO_INTEGERS),
    Op(
        "math.lbeta",
        lambda x: special.betaln(x[:, 0], x[:, 1]),
        [Sample(positive(3, 2))],
        [(Sample(positive()), INVALID)],
    ),
    Op(
        "math.polygamma",
        special.polygamma,
        [Sample([0.0, 1.0, 2.0], real(2, 3, low=1, high=3))],
        MISMATCHED,
    ),
    Op("math.zeta", special.zeta, [Sample([1.5, 2.0, 4.0], real(3, low=1, high=3))], MISMATCHED),
    Op("math.igamma", special.gammainc, SHAPES, MISMATCHED),
    Op("math.igammac", special.gammaincc, SHAPES, MISMATCHED),
    Op(
        "math.betainc",
        special.betainc,
        [Sample(2.5, 0.7, FRACTIONS)],
        [(Sample(positive(2), positive(3), positive(2)), INVALID)],
    ),
    *[fourier(name, rank) for name in ["fft", "ifft", "rfft", "irfft"] for rank in (1, 2, 3)],
    Op(
        "signal.fftshift",
        np.fft.fftshift,
        [Sample(real(3, 4)), Sample(integers(2, 5), -1)],
        NO_SUCH_AXIS,
    ),
    Op(
        "signal.ifftshift",
        np.fft.ifftshift,
        [Sample(real(3, 4)), Sample(integers(2, 5), [1])],
        NO_SUCH_AXIS,
    ),
]
