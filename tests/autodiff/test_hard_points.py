"""Derivatives of the numeric ops at zeros, ties, edges and far out in the tails."""

import math

import numpy as np
import pytest
from scipy import special

import tapeflow as tf

INF = math.inf


def gradient(f):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x, unconnected_gradients="zero")

    return function


def along_ones(f):
    def function(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y, unconnected_gradients="zero")

    return function


def at(f, x):
    return f(tf.constant(x, tf.float64)).numpy()


def sech2(x):
    return math.cosh(x) ** -2


def logistic_slope(x):
    return sech2(x / 2) / 4


# A function of one number, a point, and its first and second derivatives there.
POINTS = {
    "square by pow": (lambda x: x**2, 0.0, 0, 2),
    "pow 1": (lambda x: x**1, 0.0, 1, 0),
    "pow 0": (lambda x: x**0, 0.0, 0, 0),
    "pow 2.5": (lambda x: x**2.5, 0.0, 0, 0),
    "pow of a negative": (lambda x: x ** tf.constant(3.0, x.dtype), -2.0, 12, -12),
    "exponent of zero": (lambda y: 0.0**y, 2.0, 0, 0),
    "tanh": (tf.tanh, 25.0, sech2(25), -2 * sech2(25)),
    "tanh at zero": (tf.tanh, 0.0, 1, 0),
    "tanh past overflow": (tf.tanh, -800.0, 0, 0),
    "sigmoid": (tf.sigmoid, 50.0, logistic_slope(50), -logistic_slope(50)),
    "softplus at zero": (tf.math.softplus, 0.0, 0.5, 0.25),
    "softplus past overflow": (tf.math.softplus, 800.0, 1, 0),
    "softsign": (tf.math.softsign, 1e12, (1e12 + 1) ** -2, -2 * (1e12 + 1) ** -3),
    "log_sigmoid": (tf.math.log_sigmoid, 50.0, math.exp(-50), -math.exp(-50)),
    "expm1": (tf.math.expm1, -50.0, math.exp(-50), math.exp(-50)),
    "asinh": (tf.asinh, 1e200, 1e-200, 0),
    "acosh": (tf.acosh, 1e200, 1e-200, 0),
    "atan2": (lambda y: tf.atan2(y, 1e-170), 0.0, 1e170, 0),
    "xlogy in x": (lambda x: tf.math.xlogy(x, 3.0), 0.0, math.log(3), 0),
    "xlogy in y": (lambda y: tf.math.xlogy(0.0, y), 0.0, 0, 0),
    "xlog1py in both": (lambda x: tf.math.xlog1py(x, x), 0.0, 0, 2),
    "xdivy": (lambda x: tf.math.xdivy(x, 4.0), 0.0, 0.25, 0),
    "multiply_no_nan": (lambda y: tf.math.multiply_no_nan(y + 3, y), 0.0, 3, 2),
    "divide_no_nan": (lambda y: tf.math.divide_no_nan(2.0, y), 0.0, 0, 0),
    "bessel_i0": (tf.math.bessel_i0, 0.0, 0, 0.5),
    "bessel_i1": (tf.math.bessel_i1, 0.0, 0.5, 0),
    "igamma 1": (lambda x: tf.math.igamma(1.0, x), 0.0, 1, -1),
    "igamma 2": (lambda x: tf.math.igamma(2.0, x), 0.0, 0, 1),
    "igamma in a": (lambda a: tf.math.igamma(a, 0.0), 2.0, 0, 0),
    "betainc at 0": (lambda x: tf.math.betainc(1.0, 2.0, x), 0.0, 2, -2),
    "betainc at 1": (lambda x: tf.math.betainc(2.0, 1.0, x), 1.0, 2, 2),
    "masked logsumexp": (lambda x: tf.reduce_logsumexp([x, -INF]), 1.0, 1, 0),
    "large logsumexp": (lambda x: tf.reduce_logsumexp([x, 1e4]), 1e4, 0.5, 0.25),
    "running logsumexp": (
        lambda x: tf.math.cumulative_logsumexp([-INF, x, 1e4])[-1],
        1e4,
        0.5,
        0.25,
    ),
    "cumprod": (lambda x: tf.math.cumprod([x, 3.0, x, 2.0])[-1], 0.0, 0, 12),
    "segment_prod": (
        lambda x: tf.math.unsorted_segment_prod([x, 5.0, 3.0, x], [1, 0, 1, 1], 2)[1],
        0.0,
        0,
        6,
    ),
    "empty segment": (lambda x: tf.math.unsorted_segment_mean([x], [0], 2)[1], 1.0, 0, 0),
    "variance": (lambda x: tf.math.reduce_variance([x, 1.0]), 1.0, 0, 0.5),
    "clip_by_norm": (lambda x: tf.clip_by_norm([x, x], 2.0)[0], 0.0, 1, 0),
    "clip_by_global_norm": (lambda x: tf.clip_by_global_norm([x, x], 2.0)[0][0], 0.0, 1, 0),
    "l2_normalize": (lambda x: tf.math.l2_normalize([x, x], epsilon=4.0)[0], 0.0, 0.5, 0),
}


@pytest.mark.parametrize("name", POINTS)
def test_two_derivatives_in_every_mix_of_modes(name):
    f, x, first, second = POINTS[name]
    for inner in (gradient, along_ones):
        np.testing.assert_allclose(at(inner(f), x), first, 1e-11)
        for outer in (gradient, along_ones):
            np.testing.assert_allclose(at(outer(inner(f)), x), second, 1e-11, 1e-300)
    np.testing.assert_allclose(at(tf.function(gradient(gradient(f))), x), second, 1e-11, 1e-300)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (tf.abs, [0.0], [0]),
        (lambda x: tf.maximum(x[0], x[1]), [1.0, 1.0], [1, 0]),
        (lambda x: tf.clip_by_value(x, 0, 1), [0.0, 1.0, 2.0], [1, 1, 0]),
        (tf.reduce_max, [1.0, 0.0, 1.0], [0.5, 0, 0.5]),
        (lambda x: tf.math.segment_min(x, [0, 0]), [1.0, 1.0], [0.5, 0.5]),
        (tf.math.reduce_std, [2.0, 2.0], [0, 0]),
        (tf.math.reduce_euclidean_norm, [0.0, 0.0], [0, 0]),
        (lambda x: tf.atan2(x[0], x[1]), [0.0, 0.0], [0, 0]),
        (lambda x: tf.abs(tf.complex(x[0], x[1])), [0.0, 0.0], [0, 0]),
        (tf.reduce_logsumexp, [-INF, -INF], [0, 0]),
    ],
)
def test_conventions_at_kinks_and_ties(f, x, expected):
    np.testing.assert_array_equal(at(gradient(f), x), expected)


def test_igamma_slope_in_its_shape_matches_the_series():
    a, x = np.array([0.05, 0.5, 3.0, 40.0, 40.0]), np.array([0.3, 1e-3, 5.0, 38.0, 5.0])
    n = a + np.arange(300)[:, None]
    terms = np.exp(n * np.log(x) - x - special.gammaln(n + 1)) * (np.log(x) - special.psi(n + 1))
    np.testing.assert_allclose(at(gradient(lambda a: tf.math.igamma(a, x)), a), terms.sum(0), 1e-9)


def test_a_complex_gradient_is_the_conjugate_of_the_derivative():
    z = tf.constant(1 + 2j)
    assert complex(gradient(tf.square)(z)) == 2 - 4j
    assert complex(gradient(lambda z: tf.abs(z) ** 2)(z)) == pytest.approx(2 + 4j)


def test_clipping_and_scaling_keep_gradients_of_lookups_sparse():
    rows = tf.IndexedSlices(tf.constant([[3.0], [4.0]]), tf.constant([7, 2]), tf.constant([9, 1]))
    (clipped, nothing), norm = tf.clip_by_global_norm([rows, None], 2.5)
    assert (nothing, float(norm)) == (None, 5)
    for result in [
        clipped,
        tf.clip_by_norm(rows, 2.5),
        tf.clip_by_value(t=rows, clip_value_min=0, clip_value_max=[[1.5], [2]]),
        tf.scalar_mul(0.5, rows),
    ]:
        assert result.indices is rows.indices
        assert result.values.numpy().tolist() == [[1.5], [2]]


def test_an_infinite_global_norm_spoils_every_result():
    clipped, _ = tf.clip_by_global_norm([[INF], [1.0]], 1.0)
    assert np.isnan(clipped).all()


@pytest.mark.parametrize(
    "f",
    [
        tf.nn.softmax,
        tf.nn.log_softmax,
        lambda z: tf.reduce_logsumexp(z, 1),
        lambda z: tf.reduce_logsumexp(tf.RaggedTensor.from_row_lengths(z[0], [2]), 1),
        lambda z: tf.nn.sparse_softmax_cross_entropy_with_logits([0], z),
        lambda z: tf.nn.softmax_cross_entropy_with_logits([[1.0, 0.0]], z),
        lambda z: tf.nn.ctc_loss([[1]], z[None], [1], [1], blank_index=0),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_logit_of_nan_shows_in_the_derivatives(f, wrap):
    z = tf.constant([[math.nan, 1.0]])
    assert np.isnan(wrap(gradient(f))(z)).any() and np.isnan(wrap(along_ones(f))(z)).any()
