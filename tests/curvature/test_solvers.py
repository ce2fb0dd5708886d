"""The solvers on matrices that defeat a plain Krylov method."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import curvature

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


class Counted:
    """One batch, and the number of passes over it."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([np.zeros(1)])


def with_spectrum(values, dtype=np.float64, batches=None):
    scales = np.asarray(values, dtype)
    return curvature.Hessian(
        lambda w, _: tf.reduce_sum(scales * w * w) / 2,
        np.zeros_like(scales),
        batches or [np.zeros(1)],
    )


@DTYPES
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_eigh_finds_copies_and_zeros_at_any_scale(dtype, scale):
    operator = with_spectrum(np.r_[0, 0, 0, np.linspace(1, 2, 90), 3, 3, 3, 3] * scale, dtype)
    for which, expected in [("LA", [3, 3, 3, 3, 2]), ("SA", [0, 0, 0, 1]), ("LM", [3, 3])]:
        values, vectors = map(np.asarray, operator.eigh(len(expected), which))
        np.testing.assert_allclose(values / scale, expected, atol=1e-5)
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(expected)), atol=1e-6)


@pytest.mark.parametrize("value", [0.0, -2.0])
def test_eigh_of_a_multiple_of_the_identity(value):
    for which in ("LA", "SA", "LM"):
        np.testing.assert_allclose(with_spectrum([value] * 40).eigh(3, which)[0], [value] * 3)


def test_eigh_of_softmax_regression_whose_eigenvalues_repeat():
    x = np.random.default_rng(0).normal(size=(200, 20)) * np.r_[np.linspace(0.2, 1, 19), 3]

    def loss(w, x):
        return tf.reduce_mean(tf.reduce_logsumexp(x @ w, 1))

    top = np.linalg.eigvalsh(x.T @ x / 200)[::-1] / 10
    values = curvature.Hessian(loss, np.zeros((20, 10)), [x]).eigh(11)[0]
    np.testing.assert_allclose(values, [top[0]] * 9 + [top[1]] * 2)


def test_an_easy_spectrum_takes_few_products():
    batches = Counted()
    operator = with_spectrum(1 / np.arange(1, 2001), np.float32, batches)
    batches.passes = 0
    np.testing.assert_allclose(operator.eigh()[0], [1], 1e-6)
    assert batches.passes <= 21  # One cycle of a basis of 20 vectors.


@pytest.mark.parametrize("size", [8, 40])
def test_a_matrix_that_is_not_symmetric_is_noticed(size):
    matrix = np.random.default_rng(0).normal(size=(size, size))

    @tf.custom_gradient
    def skewed(w):
        return tf.reduce_sum(w), lambda upstream: upstream * tf.linalg.matvec(matrix, w)

    operator = curvature.Hessian(lambda w, _: skewed(w), np.ones(size), [np.zeros(1)])
    for compute in (operator.eigh, operator.density):
        with pytest.raises(curvature.ConvergenceError):
            compute()


@DTYPES
def test_solve_at_any_scale(dtype):
    for of_matrix, of_b in [(1, 1e-25), (1e-30, 1e-30), (1e30, 1e30), (1e-30, 1), (1e30, 1)]:
        values = np.linspace(0.1, 1, 50) * of_matrix
        x = with_spectrum(values, dtype).solve(np.full(50, of_b, dtype))
        np.testing.assert_allclose(x, of_b / values, 1e-2)


def test_the_columns_of_a_block_share_their_passes():
    values, batches = np.linspace(1, 2, 50), Counted()
    operator, b = with_spectrum(values, batches=batches), np.cos(np.arange(50.0))
    passes = []
    for block in (b[:, None], b[:, None] * np.arange(1, 9)):
        batches.passes = 0
        np.testing.assert_allclose(operator.solve(block), block / values[:, None], 1e-5)
        passes.append(batches.passes)
    assert passes[0] == passes[1]


def test_solve_with_an_indefinite_matrix():
    values = np.r_[-np.arange(1.0, 9), np.arange(1.0, 9)]  # The first curvature is exactly 0.
    operator = with_spectrum(values)
    np.testing.assert_allclose(operator.solve(np.ones(16)), 1 / values)
    with pytest.raises(curvature.ConvergenceError, match="indefinite"):
        operator.solve(np.r_[np.ones(8), np.full(8, 0.1)], maxiter=3)


@DTYPES
def test_solve_with_a_singular_matrix(dtype):
    values = np.r_[np.zeros(10), np.linspace(1, 2, 40)]
    operator = with_spectrum(values, dtype)
    np.testing.assert_allclose(operator.solve(values.astype(dtype)), values > 0, atol=1e-2)
    with pytest.raises(curvature.ConvergenceError, match="singular") as caught:
        operator.solve(np.ones(50, dtype))
    assert caught.value.residual == pytest.approx(np.sqrt(10 / 50), rel=0.05)


@pytest.mark.parametrize(("scale", "fault"), [(1e-30, "overflows"), (1e30, "underflows")])
def test_a_solution_that_is_out_of_range_is_refused(scale, fault):
    with pytest.raises(curvature.ConvergenceError, match=f"{fault} float32"):
        with_spectrum([scale, 2 * scale], np.float32).solve(np.full(2, 1 / scale, np.float32))


def test_the_blame_for_nan_goes_where_it_belongs():
    operator = with_spectrum([1, 2])
    with pytest.raises(FloatingPointError, match="right side"):
        operator.solve(np.array([1, np.nan]))
    with pytest.raises(FloatingPointError, match="damping"):
        operator.solve(np.ones(2), np.inf)
    broken = curvature.Hessian(lambda w, _: tf.reduce_sum(w**1.5), -np.ones(2), [np.zeros(1)])
    for compute in (broken.eigh, broken.trace, broken.dense, lambda: broken.solve(np.ones(2))):
        with pytest.raises(FloatingPointError, match="product with the Hessian"):
            compute()


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_a_small_standard_error_is_accurate_at_any_scale(scale):
    matrix = np.array([[1, 1e-10], [1e-10, 1]]) * scale
    operator = curvature.Hessian(
        lambda w, _: tf.reduce_sum(w * tf.linalg.matvec(matrix, w)) / 2, np.ones(2), [np.zeros(1)]
    )
    np.testing.assert_allclose(operator.trace(400).standard_error, 2e-10 * scale / 20, 0.02)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_density_at_any_scale(scale):
    density = with_spectrum(np.array([1, 1, 1, -2]) * scale, np.float32).density(samples=1)
    moments = [density.weights @ (density.nodes / scale) ** n for n in range(4)]
    np.testing.assert_allclose(moments, [1, 0.25, 1.75, -1.25], 1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_preconditioner_saves_iterations(wrap):
    values, b = np.logspace(-6, 0, 50), np.ones((50, 2))
    operator = with_spectrum(values)
    with pytest.raises(curvature.ConvergenceError, match="too few"):
        operator.solve(b, maxiter=12)

    def solve(rough):
        return operator.solve(b, maxiter=12, preconditioner=lambda x: x / rough[:, None])

    rough = tf.constant(values * np.linspace(1, 1.5, 50))
    np.testing.assert_allclose(wrap(solve)(rough), b / values[:, None], 1e-6)
