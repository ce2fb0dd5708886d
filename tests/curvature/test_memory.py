"""Operators within a memory budget, and on complex parameters."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import curvature

SIZE = 400
SPECTRUM = np.r_[5.0, 5.0, 3.0, -6.0, np.linspace(-1, 1, SIZE - 4)]


def diagonal_hessian(vectors):
    """An operator whose budget is that of so many vectors."""
    return curvature.Hessian(
        lambda w, scales: tf.reduce_sum(scales * w * w) / 2,
        np.ones(SIZE),
        [SPECTRUM[None]],
        memory=vectors * SIZE * 8,
    )


@pytest.fixture(scope="module")
def tight():
    return diagonal_hessian(17)


@pytest.mark.parametrize(("which", "expected"), [("LA", [5, 5, 3]), ("LM", [-6, 5]), ("SA", [-6])])
def test_eigh_needs_no_room_for_a_basis(tight, which, expected):
    values, vectors = map(np.asarray, tight.eigh(len(expected), which))
    np.testing.assert_allclose(values, expected)
    np.testing.assert_allclose(SPECTRUM[:, None] * vectors, vectors * values, atol=1e-7)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(expected)), atol=1e-9)


def test_density_needs_no_room_for_a_basis(tight):
    density = tight.density(steps=40, samples=1)
    for power in (1, 2, 5):  # Signs weigh the eigenvalues of a diagonal matrix equally.
        np.testing.assert_allclose(density.weights @ density.nodes**power, np.mean(SPECTRUM**power))


def test_a_job_that_cannot_fit_says_what_it_needs(tight):
    for job in (tight.dense, lambda: tight.eigh(20), lambda: tight.solve(np.ones((SIZE, 2)))):
        with pytest.raises(tf.errors.ResourceExhaustedError, match=r"needs about \d.*is 54.4 kB"):
            job()
    with pytest.raises(tf.errors.ResourceExhaustedError, match="KFAC needs about"):
        curvature.KFAC(
            lambda w, x: x @ w,
            lambda y, x: tf.reduce_mean(y * y),
            np.ones((SIZE, 1)),
            [SPECTRUM[None]],
            memory=1e6,
        )


def test_any_number_of_vectors_share_one_pass():
    class Loader:
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield np.array([[1.0, 2.0]])

    loader = Loader()
    hessian = curvature.Hessian(lambda w, x: tf.reduce_sum(x * w * w), np.ones(2), loader)
    before, block = loader.passes, np.arange(140.0).reshape(2, 70)
    np.testing.assert_allclose(hessian @ block, [[2], [4]] * block)
    assert loader.passes == before + 1


def test_a_complex_element_is_two_real_ones():
    rng = np.random.default_rng(0)
    x, w, v = (rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in [(4, 2), 2, 2])

    def model(w, x):
        return tf.reduce_sum(x * w, 1)

    def loss(y, x):  # It is not the real part of anything holomorphic or Hermitian.
        return tf.reduce_mean(tf.math.real(y) ** 2 + 2 * tf.math.imag(y) ** 2) / 2

    real, imaginary = (np.stack(p, 2).reshape(4, 4) for p in [(x.real, -x.imag), (x.imag, x.real)])
    dense = (real.T @ real + 2 * imaginary.T @ imaginary) / 4
    hessian = curvature.Hessian(lambda w, x: loss(model(w, x), x), w, [x])
    np.testing.assert_allclose(hessian.dense(), dense)
    np.testing.assert_allclose(hessian @ v, (dense @ v.view(float)).view(complex))
    np.testing.assert_allclose(curvature.KFAC(model, loss, w, [x]).diagonal(), np.diag(dense))
    np.testing.assert_allclose(curvature.ntk_trace(model, w, x), np.sum(np.abs(x) ** 2))
