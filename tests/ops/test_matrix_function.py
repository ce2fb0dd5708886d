"""`matrix_function`, against matrix products, `expm` and exact divided differences."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg

import tapeflow as tf

matrix_function = tf.linalg.matrix_function
rng = np.random.default_rng(0)
BASIS = np.linalg.qr(rng.normal(size=(4, 4)))[0]
E, W = (x + x.T for x in rng.normal(size=(2, 4, 4)))
GAPS = [0, 1e-16, 1e-13, 1e-10, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.3]


def with_values(*values):
    return BASIS @ np.diag(values) @ BASIS.T


def along(f, order):
    """The derivative of some order along E, by forward mode."""
    for _ in range(order):
        f = (
            lambda g: (
                lambda a: tf.func.jvp(
                    g, (a,), (tf.broadcast_to(tf.constant(E, a.dtype), a.shape),)
                )[1]
            )
        )(f)
    return f


def exponential_along(a, order):
    """The same for the exponential, from the corner of a block matrix."""
    blocks = np.kron(np.eye(order + 1), a) + np.kron(np.eye(order + 1, k=1), E)
    return scipy.linalg.expm(blocks)[:4, -4:] * np.prod(np.arange(1, order + 1))


@pytest.mark.parametrize(
    "order, dtype, error", [(1, "f8", 1e-10), (2, "f8", 1e-7), (3, "f8", 1e-5), (2, "f4", 2e-3)]
)
def test_derivatives_are_accurate_at_every_gap(order, dtype, error):
    # Near 0, the function's own values do not show how much it rounds.
    stack = np.stack(
        [with_values(c, c + gap, c + 3 * gap, top) for gap in GAPS for c, top in [(0, 0), (1, -2)]]
    )
    f = along(lambda a: matrix_function(a, lambda x: tf.exp(x) - 1), order)
    for found, a in zip(tf.function(f)(stack.astype(dtype)).numpy(), stack, strict=True):
        expected = exponential_along(a, order)
        assert np.abs(found - expected).max() < error * np.abs(expected).max()


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("name", ["relu", "step", "inverse"])
def test_kinks_jumps_and_poles_between_eigenvalues_at_any_scale(name, scale):
    f, exact, slope = {
        "relu": (tf.nn.relu, lambda x: max(x, 0), lambda x: x > 0),
        "step": (lambda x: tf.cast(x > 0, x.dtype), lambda x: int(x > 0), lambda x: 0),
        "inverse": (lambda x: 1 / x, lambda x: 1 / x, lambda x: -1 / x**2),
    }[name]
    values = scale * np.array([-0.001, 0.001, 1, 1])
    points = list(map(Fraction, values))
    table = [
        [slope(a) if a == b else (exact(a) - exact(b)) / (a - b) for a in points] for b in points
    ]
    found = along(lambda a: matrix_function(a, f), 1)(tf.constant(np.diag(values)))
    np.testing.assert_allclose(found, np.array(table, float) * E, rtol=1e-12)


def test_derivatives_reach_the_closure_in_any_mix_of_modes():
    def ours(a, t):
        return tf.reduce_sum(W * matrix_function(a, lambda x: x * x + t * x**6))

    def plain(a, t):
        h = (a + tf.transpose(a)) / 2
        return tf.reduce_sum(W * (h @ h + t * h @ h @ h @ h @ h @ h))

    # At t = 0 a short rule is exact for the function, but not for its derivative in t.
    point = tf.constant(with_values(1, 1, 1, -1)), tf.constant(0.0, tf.float64)
    found, expected = (tf.function(tf.func.hessian(f, (0, 1)))(*point) for f in (ours, plain))
    for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)


def test_complex_matrices_and_results_under_a_tape_and_a_map():
    h = with_values(2, 2, -1, 0) + 0j
    h = (u := scipy.linalg.expm(1j * W)) @ h @ u.conj().T
    a, times = tf.Variable(h), tf.Variable([0.5, 2.0], dtype=tf.float64)

    def gradients(evolve):
        with tf.GradientTape() as tape:
            y = tf.func.vmap(evolve)(times)
            loss = tf.reduce_sum(tf.math.real(y * (W + 1j * np.triu(E))))
        return y, *tape.gradient(loss, [a, times])

    found = gradients(lambda t: matrix_function(a, lambda x: tf.exp(tf.complex(0 * x, t * x))))
    expected = gradients(
        lambda t: tf.linalg.expm(tf.complex(0 * t, t / 2) * (a + tf.linalg.adjoint(a)))
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_unknown_sizes_and_matrices_that_are_not_finite():
    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.float64)])
    def slope(a):
        return tf.func.grad(lambda b: tf.linalg.trace(matrix_function(b, tf.math.log)))(a)

    for a in (with_values(1, 1, 2, 3), 2 * np.eye(3)):
        np.testing.assert_allclose(slope(a), np.linalg.inv(a), atol=1e-12)
    assert np.isnan(slope(np.full((3, 3), np.nan))).all()


def test_bad_input_is_named():
    counter = tf.Variable(0.0)
    with pytest.raises(ValueError, match="rows and columns"):
        matrix_function(tf.ones([2, 3]), tf.exp)
    with pytest.raises(TypeError, match="not int32"):
        matrix_function([[1]], tf.exp)
    with pytest.raises(ValueError, match="must return a scalar"):
        matrix_function(tf.eye(2), lambda x: x * tf.ones([2]))
    with pytest.raises(ValueError, match="must not assign"):
        matrix_function(tf.eye(2), counter.assign_add)


def test_the_warning_about_repeated_eigenvalues_points_to_it():
    def corner(a):
        values, v = tf.linalg.eigh(a)
        return ((v * tf.exp(values)) @ tf.transpose(v))[0, 1]

    with pytest.warns(RuntimeWarning, match="matrix_function"):
        tf.func.grad(corner)(tf.eye(2))
