"""Complex numbers in kernels: accuracy, special values, sums and products."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.primitives.arithmetic import mul_no_nan

pytestmark = pytest.mark.usefixtures("forbid_references")

DTYPES = [np.complex64, np.complex128]
needs_wide_floats = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant <= 52, reason="needs a float wider than float64"
)


def paired(re, im, dtype):
    z = np.empty(np.broadcast(re, im).shape, dtype)
    z.real, z.imag = re, im
    return z


def scattered(dtype, seed=0):
    """Ordinary numbers, ones near the unit circle, and ones with parts of every magnitude."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    exponents = rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1, (2, 3000))
    parts = [rng.normal(size=(2, 1000)) * scale for scale in (1e-4, 1, 30)]
    angles = rng.uniform(-4, 4, 1000)
    parts += [np.exp(exponents) * rng.choice([-1, 1], (2, 3000)), [np.cos(angles), np.sin(angles)]]
    return paired(*np.concatenate(parts, 1), dtype)


def special(dtype):
    values = np.array([0.0, -0.0, 1, -1, 0.5, -4, np.inf, -np.inf, np.nan])
    return paired(values[:, None], values, dtype).ravel()


def assert_same_parts(got, want, signed_zeros=True):
    for a, b in ((got.real, want.real), (got.imag, want.imag)):
        np.testing.assert_allclose(a, b, rtol=20 * np.finfo(a.dtype).eps)
        if signed_zeros:
            np.testing.assert_array_equal(np.signbit(a[b == 0]), np.signbit(b[b == 0]))


def roundings(got, want):
    """The largest error in units of the dtype's epsilon, where the result is in its range."""
    info = np.finfo(got.dtype)
    size = np.abs(want)
    inside = size < info.max / 2
    return np.max(np.abs(got - want)[inside] / np.maximum(size[inside], info.tiny)) / info.eps


UNARY = {
    **{
        name: getattr(np, name)
        for name in ["sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "abs"]
    },
    "asin": np.arcsin,
    "acosh": np.arccosh,
}


@needs_wide_floats
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UNARY)
def test_each_part_of_a_function_is_accurate_and_keeps_its_cuts(name, dtype):
    z, edges = scattered(dtype), special(dtype)
    if name in ("asin", "acosh") and np.lib.NumpyVersion(np.__version__) < "2.3.0":
        edges = edges[~np.isnan(edges)]  # There these wheels differ from the C library.
    got = getattr(tf.math, name)(np.concatenate([z, edges])).numpy()
    with np.errstate(all="ignore"):
        want = UNARY[name](z.astype(np.clongdouble))
        for part in (np.real, np.imag):
            assert roundings(part(got[: len(z)]), part(want)) < 6
        assert_same_parts(got[len(z) :], UNARY[name](edges), signed_zeros=False)
        finite = np.isfinite(edges)
        assert_same_parts(got[len(z) :][finite], UNARY[name](edges[finite]))


@needs_wide_floats
@pytest.mark.parametrize("dtype", DTYPES)
def test_small_arguments_keep_their_digits(dtype):
    z = scattered(dtype)[:1000]
    wide = z.astype(np.clongdouble)
    terms = np.arange(1, 9)
    powers = wide[:, None] ** terms
    assert roundings(tf.math.expm1(z).numpy(), (powers / np.cumprod(terms)).sum(1)) < 4
    assert roundings(tf.math.log1p(z).numpy(), (powers / terms * -((-1) ** terms)).sum(1)) < 4


@needs_wide_floats
@pytest.mark.parametrize("dtype", DTYPES)
def test_division_neither_overflows_nor_underflows(dtype):
    z, w = scattered(dtype), scattered(dtype, 1)
    normal = np.minimum(abs(z), abs(w)) > np.finfo(dtype).tiny
    with np.errstate(all="ignore"):
        assert roundings((tf.constant(z) / w).numpy()[normal], (z / w.astype("G"))[normal]) < 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_on_special_values_matches_numpy(dtype):
    z, w = (grid.ravel() for grid in np.meshgrid(special(dtype), special(dtype)))

    def everything(z, w):
        return z + w, z - w, z * w, z / w, -z, z * (1 - 2j), z == w, z != w

    got = tf.function(lambda z, w: (*everything(z, w), mul_no_nan(z, w)))(z, w)
    with np.errstate(all="ignore"):
        want = *everything(z, w), np.where((z == 0) | (w == 0), 0, z * w)
    for a, b in zip(got, want, strict=True):
        assert_same_parts(a.numpy().astype(dtype), b.astype(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_powers_match_numpy(dtype):
    bases = np.array([0, 1j, -2, 1 + 1j, complex(-4, -0.0), 0.3 - 1.1j], dtype)[:, None]
    exponents = np.array([0, 1, 2, 5, -3, 64, 120, 0.5, -0.5, 1 + 2j], dtype)
    got = tf.pow(bases, exponents).numpy()
    with np.errstate(all="ignore"):
        want = (bases.astype(complex) ** exponents).astype(dtype)
    np.testing.assert_allclose(got, want, rtol=100 * np.finfo(dtype).eps)
    assert got[3, 3] == -4 - 4j  # A whole power is exact.


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_products_and_moves_match_numpy(dtype):
    rng = np.random.default_rng(0)
    z, w = (paired(*rng.normal(size=(2, 9, 9, 21)), dtype) for _ in range(2))
    picks = rng.integers(21, size=30)

    @tf.function
    def everything(z, w, picks):
        return [
            tf.einsum("bif,iof->bof", z, w),
            tf.matmul(z, w, adjoint_b=True),
            tf.matmul(tf.cast(tf.math.imag(z), z.dtype), w, adjoint_a=True),
            tf.einsum("bif,bf->bi", z, w[0]),
            tf.reduce_prod(z, 2),
            tf.cumsum(z, 1),
            tf.pad(tf.gather(z, picks, axis=2)[::2], [[0, 0], [0, 0], [1, 2]], constant_values=1j),
            tf.math.unsorted_segment_sum(tf.reshape(z, [-1])[:30], picks, 21),
        ]

    want = [
        np.einsum("bif,iof->bof", z, w),
        z @ w.conj().mT,
        z.imag.mT @ w,
        np.einsum("bif,bf->bi", z, w[0]),
        z.prod(2),
        z.cumsum(1),
        np.pad(z[::2, :, picks], [[0, 0], [0, 0], [1, 2]], constant_values=1j),
        z.ravel()[:30] @ np.eye(21)[picks],
    ]
    for a, b in zip(everything(z, w, picks), want, strict=True):
        np.testing.assert_allclose(a, b, atol=20 * np.finfo(dtype).eps * abs(b).max(), rtol=0)
