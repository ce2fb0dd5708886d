"""Ops give every term of a derivative, and keep the damage from a bad input where it is."""

import numpy as np
import pytest
from scipy import special, stats

import tapeflow as tf


def differences(f, x, step=1e-3):
    """The Jacobian of a NumPy function by central differences of fourth order."""
    shifts = step * np.eye(len(x))
    near, far = (np.array([f(x + n * d) - f(x - n * d) for d in shifts]) for n in (1, 2))
    return (8 * near - far) / (12 * step)


@pytest.mark.parametrize(
    ("ours", "reference", "point"),
    [
        (tf.math.betainc, special.betainc, [2.5, 0.7, 0.4]),
        (tf.math.betainc, special.betainc, [30.0, 80.0, 0.33]),
        (tf.math.igamma, special.gammainc, [2.5, 3.0]),
        (tf.math.zeta, special.zeta, [1.5, 0.8]),
        (tf.math.zeta, special.zeta, [4.0, 30.0]),
    ],
)
def test_special_functions_have_two_derivatives_in_every_argument(ours, reference, point):
    def f(p):
        return ours(*tf.unstack(p))

    def slopes(p):
        return differences(lambda q: reference(*q), p, 2e-4)

    point = np.array(point)
    np.testing.assert_allclose(tf.func.grad(f)(point), slopes(point), 1e-7)
    np.testing.assert_allclose(tf.func.hessian(f)(point), differences(slopes, point, 5e-4), 2e-5)


def test_student_distribution_function_in_its_degrees_of_freedom():
    def cdf(n):
        return 1 - tf.math.betainc(n / 2, np.float64(0.5), n / (n + 1.7**2)) / 2

    expected = differences(lambda n: stats.t.cdf(1.7, n[0]), np.array([4.0]))
    np.testing.assert_allclose(tf.func.grad(cdf)(tf.constant(4, tf.float64)), expected[0], 1e-8)


def test_a_third_derivative_in_a_shape_parameter_is_refused():
    grad = tf.func.grad
    with pytest.raises(LookupError, match="only two derivatives"):
        grad(grad(grad(lambda a: tf.math.betainc(a, 2.0, 0.3))))(1.5)


def test_the_slope_of_a_remainder_in_its_divisor_is_the_true_quotient():
    x, y = np.float64(1), tf.constant(0.1, tf.float64)
    assert tf.func.grad(lambda y: x % y)(y) == -(1 // 0.1) == -9


WALKERS = np.array([[[2.0, 1], [0, 3]], [[1, 2], [2, 4]], [[1, -1], [4, 2]]])


def test_a_singular_matrix_spoils_only_its_own_slogdet_gradient():
    found = tf.func.grad(lambda a: tf.reduce_sum(tf.linalg.slogdet(a)[1]))(WALKERS).numpy()
    np.testing.assert_allclose(found[::2], np.linalg.inv(WALKERS[::2]).mT, atol=1e-15)
    assert np.isnan(found[1]).all()


def test_a_singular_matrix_that_is_left_out_spoils_no_second_derivative():
    def kept(scale):
        return tf.reduce_sum(tf.linalg.slogdet(scale * WALKERS)[1][::2])

    np.testing.assert_allclose(tf.func.hessian(kept)(tf.constant(2, tf.float64)), -1)


def test_a_determinant_made_from_its_logarithm_warns_at_a_singular_matrix():
    with pytest.warns(RuntimeWarning, match="singular point"):
        tf.func.grad(lambda a: tf.exp(tf.linalg.slogdet(a)[1]))(WALKERS[1])


def test_a_defective_matrix_spoils_only_its_own_eigenvalue_gradient():
    a = np.stack([np.diag([1.0, 2, 3]), np.eye(3, k=1)])
    found = tf.func.grad(lambda a: tf.math.real(tf.reduce_sum(tf.linalg.eigvals(a) ** 2)))(a)
    np.testing.assert_allclose(found[0], 2 * a[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_row_of_nothing_but_minus_infinity(dtype):
    x = np.array([[0, -np.inf], [-np.inf, -np.inf]], dtype)
    assert tf.nn.softmax(x).numpy().tolist() == [[1, 0], [0, 0]]
    np.testing.assert_array_equal(tf.nn.log_softmax(x), x)
    labels = np.array([[1, 0], [0, 0]], dtype)
    assert tf.nn.softmax_cross_entropy_with_logits(labels, x).numpy().tolist() == [0, 0]
    sparse = tf.nn.sparse_softmax_cross_entropy_with_logits([0, 0], x)
    assert sparse.numpy().tolist() == [0, np.inf]
    assert not tf.func.hessian(lambda x: tf.reduce_sum(tf.nn.softmax(x) ** 2))(x).numpy().any()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.poisson([2], -1.0, tf.int32),
        lambda: tf.random.Generator.from_seed(0).binomial([2], 5.0, 1.5),
        lambda: tf.nn.dropout(tf.ones([3]), tf.constant(1.5)),
        lambda: tf.nn.dropout(tf.ones([3]), tf.Variable(-0.1)),
    ],
)
def test_a_parameter_that_is_out_of_range_is_refused(draw):
    with pytest.raises(tf.errors.InvalidArgumentError):
        draw()


def test_categorical_with_infinite_logits():
    logits = [[0, np.inf, 5, np.inf], [-np.inf] * 4]
    certain, impossible = tf.random.stateless_categorical(logits, 50, [1, 2]).numpy()
    assert set(certain) == {1, 3} and set(impossible) == {4}


def test_uniform_draws_stay_below_a_limit_that_they_would_round_to():
    draws = tf.random.stateless_uniform([2000], [1, 2], 1000, 1001, tf.float16).numpy()
    assert set(draws) == {1000, 1000.5} and abs((draws == 1000).mean() - 0.5) < 0.05


def test_tensordot_takes_its_count_as_an_array():
    assert tf.tensordot([1, 2], [3, 4], np.array(1)) == 11


def test_a_constant_initializer_keeps_its_partitioning_in_its_config():
    config = tf.constant_initializer(1, support_partition=True).get_config()
    assert tf.constant_initializer.from_config(config).support_partition
