"""The native factorizations and solves, against the NumPy references in double precision."""

import cProfile
import pstats

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import target
from tapeflow._src.backends.cpu.instructions import HostCall
from tapeflow._src.backends.cpu.program import compile_program
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.graph import NO_PARAMS
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.primitive import as_list
from tapeflow._src.primitives import factors, solvers, spectra

la = tf.linalg
DTYPES = ["float32", "float64", "complex64", "complex128"]
# A count and an order: alone, in whole and partial groups of lanes, and cut into uneven blocks.
BATCHES = [(1, 1), (1, 5), (37, 1), (19, 3), (21, 6), (9, 17), (2, 32), (3, 33), (1, 150)]


def draw(dtype, *shape, seed=0):
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if "complex" in dtype else x).astype(dtype)


def positive(dtype, count, n):
    a = draw(dtype, count, n, n)
    return a @ a.conj().mT / n + np.eye(n, dtype=dtype)


def general(dtype, count, n):
    """Well conditioned, with a determinant near 1, and in need of pivoting."""
    return np.linalg.qr(draw(dtype, count, n, n))[0] + draw(dtype, count, n, n, seed=1) / (8 * n)


def with_junk(a, lower=True):
    return np.where(
        np.tri(a.shape[-1], dtype=bool) if lower else ~np.tri(a.shape[-1], k=-1, dtype=bool),
        a,
        np.nan,
    )


def native(primitive, params, arrays):
    tensors = list(map(tf.constant, arrays))
    graph = build(lambda *x: primitive.bind_all(x, params), [x.type for x in tensors])
    return list(map(to_numpy, compile_program(graph)(*tensors)))


def check(primitive, params, *arrays):
    wide = [x.astype(np.result_type(x, np.float64)) for x in arrays]
    expected = as_list(primitive.reference(wide, params))
    tolerance = 400 * np.finfo(arrays[0].dtype).eps
    for y, wanted in zip(native(primitive, params, arrays), expected, strict=True):
        if primitive is spectra.eig and y.ndim == 3:
            # NumPy and SciPy each bring a LAPACK, and versions differ in the signs of these.
            wanted = wanted * np.sign((y * wanted.conj()).real.sum(1, keepdims=True))
        scale = max(1, np.abs(wanted).max())
        np.testing.assert_allclose(y, wanted, 0, tolerance * scale, False, primitive.name)


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(HostCall, "__call__", lambda self, *_: pytest.fail(f"{self} ran in Python"))


def check_factors(dtype, count, n, width):
    a, spd = general(dtype, count, n), positive(dtype, count, n)
    factor, b = np.linalg.cholesky(spd), draw(dtype, count, n, width)
    check(factors.cholesky, NO_PARAMS, with_junk(spd))
    check(factors.cholesky_tangent, NO_PARAMS, factor, a)
    check(factors.cholesky_cotangent, NO_PARAMS, factor, with_junk(a))
    check(solvers.solve, NO_PARAMS, a, b)
    for lower in (True, False):
        for adjoint in (True, False):
            triangle = with_junk(spd + a / 4, lower)
            check(solvers.triangular_solve, solvers.TriangleParams(lower, adjoint), triangle, b)
    for primitive in (solvers.determinant, solvers.log_determinant, solvers.cofactors):
        check(primitive, NO_PARAMS, a)
    packed, order = native(factors.lu, NO_PARAMS, [a])
    lower = np.tril(packed, -1) + np.eye(n)
    permuted = np.take_along_axis(a, order[..., None], 1)
    np.testing.assert_allclose(lower @ np.triu(packed), permuted, 0, 400 * np.finfo(dtype).eps)
    assert np.abs(lower).max() <= (2**0.5 if "complex" in dtype else 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count, n", BATCHES)
def test_factors_and_solves(no_fallback, dtype, count, n):
    check_factors(dtype, count, n, width=1 + 3 * (n % 2))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("vector_bytes", [16, 32])
def test_narrower_vectors(no_fallback, dtype, vector_bytes):
    with target.overridden(target.like_host(vector_bytes, 16)):
        for count, n, width in [(11, 1, 1), (11, 3, 1), (11, 7, 5), (1, 70, 299)]:
            check_factors(dtype, count, n, width)
        check(factors.qr, factors.QRParams(True), draw(dtype, 11, 5, 3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 4, 4), (19, 5, 3), (19, 2, 6), (2, 40, 7), (2, 7, 40)]
)
def test_decompositions_keep_the_signs_and_the_order_of_the_reference(no_fallback, dtype, shape):
    a = draw(dtype, *shape)
    for full in (False, True):
        check(factors.qr, factors.QRParams(full), a)
        check(spectra.svd, spectra.SpectralParams(full, True), a)
    check(factors.qr, factors.QRParams(False), np.triu(a))
    check(spectra.svd, spectra.SpectralParams(False, False), a)
    square = draw(dtype, shape[0], shape[1], shape[1])
    for vectors in (False, True):
        check(spectra.eigh, spectra.SpectralParams(False, vectors), square)
        check(spectra.eig, spectra.SpectralParams(False, vectors), square)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 2, 9])
def test_tridiagonal_systems_that_need_pivoting(no_fallback, dtype, n):
    bands, b = draw(dtype, 5, 3, n), draw(dtype, 5, n, 2)
    check(solvers.tridiagonal_solve, solvers.TridiagonalParams(False), bands, b)


def test_any_number_of_threads_gives_the_same_bits(no_fallback):
    spd, threading = positive("float32", 1, 420), tf.config.threading
    calls = [
        (factors.cholesky, [spd]),
        (factors.cholesky_cotangent, [np.linalg.cholesky(spd), spd]),
        (solvers.solve, [general("float32", 1, 420), spd]),
        (solvers.solve, [general("float32", 999, 6), draw("float32", 999, 6, 6)]),
    ]
    before = threading.get_intra_op_parallelism_threads()
    try:
        for primitive, arrays in calls:
            threading.set_intra_op_parallelism_threads(1)
            alone = native(primitive, NO_PARAMS, arrays)
            threading.set_intra_op_parallelism_threads(3)
            np.testing.assert_array_equal(native(primitive, NO_PARAMS, arrays), alone)
            check(primitive, NO_PARAMS, *arrays)
    finally:
        threading.set_intra_op_parallelism_threads(before)


@pytest.mark.parametrize("count, n", [(1, 3), (20, 3), (2, 40)])
def test_one_bad_matrix_fails_as_in_the_reference(count, n):
    a = positive("float32", count, n)
    a[-1, 1] = a[-1, :, 1] = 0
    for op in (la.inv, la.lu):
        with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
            op(a)
    assert la.det(a)[-1] == 0 and la.slogdet(a)[1][-1] == -np.inf
    for bad in (0, -1, np.nan):
        a[-1, 1, 1] = bad
        factor = la.cholesky(a).numpy()
        assert np.isnan(factor[-1, -1, -1]) and np.isfinite(factor[:-1]).all()


def test_a_pivot_that_single_precision_loses_is_found_in_double():
    a = np.array([[3, 1], [1, 1 / 3]], np.float32)
    np.testing.assert_allclose(la.inv(a), np.linalg.inv(a.astype(float)), rtol=1e-6)
    np.testing.assert_allclose(la.cholesky(a), np.linalg.cholesky(a.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("dtype, scale", [("float32", 1e30), ("float64", 1e300)])
def test_partial_products_and_squares_may_leave_the_range(dtype, scale):
    a = np.diag(np.array([scale, scale, 1 / scale, 1 / scale, -2], dtype))
    np.testing.assert_allclose(la.det(a), -2, rtol=1e-5)
    np.testing.assert_allclose(la.slogdet(a), [-1, np.log(2)], atol=1e-5)
    for factor in (scale, 1 / scale):
        b = draw(dtype, 3, 3)
        np.testing.assert_allclose(la.qr(b * factor).q, np.linalg.qr(b)[0], atol=1e-5)


def test_a_compiled_gradient_calls_no_python():
    @tf.function
    def gradient(a):
        with tf.GradientTape() as tape:
            tape.watch(a)
            y = la.logdet(a) + la.det(a)
        return tape.gradient(y, a)

    a = positive("float64", 1, 3)[0]
    tensor = tf.constant(a)
    np.testing.assert_allclose(gradient(tensor), (1 + np.linalg.det(a)) * np.linalg.inv(a))
    with cProfile.Profile() as profile:
        gradient(tensor)
    assert not [place for place in pstats.Stats(profile).stats if "tapeflow" in place[0]]


def likelihood_gradient(a, y):
    with tf.GradientTape() as tape:
        tape.watch(a)
        fit = tf.math.real(tf.reduce_sum(y * la.solve(a, y)) + la.slogdet(a)[1][0] + la.det(a)[1])
    return fit, tape.gradient(fit, a)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_solves_and_determinants_share_one_factorization(no_fallback, dtype):
    a, y = general(dtype, 2, 40), draw(dtype, 2, 40, 3)
    with tf.profiler.Profile() as profile:
        fit, gradient = tf.function(likelihood_gradient)(tf.constant(a), tf.constant(y))
    names = [row.kernel.name.split()[0] for row in profile.rows() for _ in range(row.calls)]
    assert names.count("eliminate") == 1 and not {"solve", "log_determinant"} & set(names)
    inverse, det = np.linalg.inv(a), np.linalg.det(a)
    slopes = (np.reshape([1, det[1]], (2, 1, 1)) * inverse - inverse @ y @ y.mT @ inverse).mT
    tolerance = 1000 * np.finfo(dtype).eps
    expected = np.sum(y * (inverse @ y)) + np.log(abs(det[0])) + det[1]
    np.testing.assert_allclose(fit, expected.real, tolerance)
    np.testing.assert_allclose(gradient, slopes.conj(), 0, tolerance)


def test_a_shared_factorization_fails_as_its_readers_would():
    @tf.function
    def gradient(a):
        with tf.GradientTape() as tape:
            tape.watch(a)
            y = la.slogdet(a)[1]
        return y, tape.gradient(y, a)

    a = general("float32", 2, 40)
    a[1, 3] = 0
    y, slopes = gradient(tf.constant(a))
    np.testing.assert_allclose(slopes[0], np.linalg.inv(a[0]).T, atol=1e-5)
    assert y[1] == -np.inf and np.isnan(slopes[1]).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="solve: .* not invertible"):
        tf.function(lambda a: la.solve(a, a) + la.inv(a, adjoint=True))(a)
