"""Statistics of per-example gradients on hard values, and what clipping guarantees."""

import math
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf
from tapeflow import func


def draw(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def linear(w, x):
    return tf.reduce_sum(w * x)


def bilinear(w, example):
    return tf.reduce_sum((example[0] @ w) * example[1])


def factors(tokens, dtype=np.float32):
    """Weights and a batch that are large enough for the gradients not to be stored."""
    batch = tuple(draw(6, tokens, 64, seed=seed, dtype=dtype) for seed in (1, 2))
    return np.zeros((64, 64), dtype), batch


def gradients(x, y):
    return np.einsum("bti,bto->bio", x.astype(float), y.astype(float))


def clipped_mean(g, limit):
    return np.tensordot(limit / np.maximum(np.hypot.reduce(g, (1, 2)), limit), g, 1) / len(g)


SCALES = [
    (np.float16, 60.0),
    (np.float16, 1e-4),
    (np.float32, 1e30),
    (np.float32, 1e-30),
    (np.float64, 1e200),
    (np.float64, 1e-200),
]


@pytest.mark.parametrize(("dtype", "scale"), SCALES)
def test_norms_survive_squares_that_leave_the_range(dtype, scale):
    x = (np.array([[3, 4], [0, 0]]) * scale).astype(dtype)
    norms = func.per_example_norms(linear, np.ones(2, dtype), x)
    assert norms.dtype == dtype
    assert_allclose(norms, [5 * scale, 0], rtol=2e-3)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize(("dtype", "scale"), SCALES)
def test_huge_and_tiny_gradients_are_scaled_to_the_limit(dtype, scale, tokens):
    w, (x, y) = factors(tokens, dtype)
    x, limit = x * dtype(scale), min(scale, 1 / scale) * (100 if dtype is np.float16 else 1)
    found = func.clipped_gradient(bilinear, w, (x, y), limit)
    g = gradients(x, y)
    expected = (
        np.tensordot(np.minimum(1, limit / np.hypot.reduce(g, (1, 2), dtype=np.longdouble)), g, 1)
        / 6
    )
    expected = expected.astype(float)
    assert_allclose(found, expected, atol=5e-3 * abs(expected).max(), rtol=0)


@pytest.mark.parametrize("limit", [1.0, math.inf])
@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_gradient_that_is_not_finite_adds_nothing(bad, tokens, limit):
    w, (x, y) = factors(tokens)
    expected = clipped_mean(gradients(x[1:], y[1:]), min(limit, 1e9))
    x[0, 0, 0] = y[0, 0, 0] = bad
    found = func.clipped_gradient(bilinear, w, (x, y), limit, batch_size=5)
    assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("examples", [1, 6])
def test_terms_that_cancel_neither_pass_the_limit_nor_swamp_the_others(examples):
    w, (x, y) = factors(2)
    x[0], y[0] = 1e4 * x[0, 0], 1e4 * y[0, 0] * np.array([[1], [-1]])
    total = func.clipped_gradient(bilinear, w, (x[:examples], y[:examples]), 0.1, batch_size=1)
    others = 5 * clipped_mean(gradients(x[1:], y[1:]), 0.1) if examples > 1 else 0
    assert np.linalg.norm(total.numpy() - others) <= 0.1 * (1 + 1e-5)


@pytest.mark.parametrize(("dtype", "spread"), [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize("width", [3, 64])
def test_variance_where_the_examples_mostly_agree(dtype, spread, width):
    x, y = (1 + spread * draw(32, 1, width, seed=seed, dtype=dtype) for seed in (1, 2))
    found = func.per_example_variance(bilinear, np.zeros((width, width), dtype), (x, y))
    assert_allclose(found, gradients(x, y).var(0), rtol=1e-2)


def test_only_assignments_that_are_the_same_for_all_examples_are_kept():
    seen, drawn, flagged, calls = (tf.Variable(0.0) for _ in range(4))

    def loss(w, x):
        seen.assign_add(x[0])
        drawn.assign(tf.random.normal([]))
        if x[0] > -100:
            flagged.assign(1.0)
        calls.assign_add(1.0)
        return linear(w, x)

    for call in (func.clipped_gradient, tf.function(func.clipped_gradient)):
        call(loss, tf.ones(2), tf.constant(draw(4, 2)), 1.0)
    assert [float(v) for v in (seen, drawn, flagged, calls)] == [0, 0, 0, 2]


def test_batch_normalization_records_nothing():
    model = tf.layers.Sequential([tf.layers.BatchNormalization()])
    model.build([None, 2])
    before = [v.numpy() for v in model.variables]
    func.clipped_gradient(lambda m, x: linear(m(x, training=True), x), model, draw(4, 5, 2), 1.0)
    assert_array_equal([v.numpy() for v in model.variables], before)


@pytest.mark.parametrize("source", ["global", "generator"])
def test_each_example_and_each_call_has_its_own_draws(source):
    normal = (tf.random if source == "global" else tf.random.Generator.from_seed(0)).normal
    last = tf.Variable(0.0)

    def loss(w, x):
        noise = normal([])
        last.assign(noise)
        return noise * linear(w, x)

    draws = [func.clipped_gradient(loss, tf.ones(4), tf.eye(4), math.inf) for _ in range(2)]
    assert len(np.unique(draws)) == 8


def test_clipping_at_an_unknown_batch_size_which_may_be_zero():
    w, (x, y) = factors(2)
    spec = tf.TensorSpec([None, 2, 64])
    step = tf.function(lambda *b: func.clipped_gradient(bilinear, w, b, 1.0), [spec, spec])
    assert_allclose(step(x, y), clipped_mean(gradients(x, y), 1.0), atol=1e-6)
    assert_array_equal(step(x[:0], y[:0]), w)


def test_complex_gradients_are_clipped_by_their_modulus():
    x = np.array([[3j, 4], [np.nan, 0]], np.complex64)
    found = func.clipped_gradient(lambda w, x: tf.math.real(linear(w, x)), x[0], x, 1.0)
    assert_allclose(found, [-0.3j, 0.4], rtol=1e-6)


def test_a_limit_in_a_tensor_is_checked():
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_norm"):
        func.clipped_gradient(linear, tf.ones(2), draw(3, 2), tf.constant(-1.0))


@pytest.mark.parametrize(
    "statistic",
    [
        func.per_example_norms,
        func.per_example_variance,
        lambda *args: func.clipped_gradient(*args, 1.5),
    ],
)
def test_statistics_have_derivatives_and_can_be_mapped(statistic):
    x, direction = (draw(5, 3, seed=seed, dtype=float) for seed in (1, 2))

    def f(x):
        return tf.reduce_sum(tf.sin(statistic(linear, np.ones(3), x)))

    def slope(x):
        return tf.reduce_sum(func.grad(f)(x) * direction)

    step = 1e-6 * direction
    assert_allclose(slope(x), (f(x + step) - f(x - step)) / 2e-6, rtol=1e-6)
    curvature = tf.reduce_sum(func.grad(slope)(x) * direction)
    assert_allclose(curvature, (slope(x + step) - slope(x - step)) / 2e-6, rtol=1e-5)
    assert_allclose(func.vmap(f)(np.stack([x, direction])), [f(x), f(direction)])


def test_a_norm_beyond_float16_warns():
    def norms(value):
        w, x = tf.ones([4], tf.float16), tf.fill([1, 4], np.float16(value))
        return tf.func.per_example_norms(lambda w, x: tf.reduce_sum(w * x), w, x).numpy().tolist()

    with warnings.catch_warnings(action="error"):
        assert norms(16384) == [32768]
    with pytest.warns(RuntimeWarning, match="too large for the dtype"):
        assert norms(40000) == [np.inf]


def test_the_variance_of_complex_gradients():
    x = np.random.default_rng(0).normal(size=(5, 3, 2)) @ [1, 1j]
    found = tf.func.per_example_variance(lambda w, x: tf.math.real(tf.reduce_sum(w * x)), x[0], x)
    np.testing.assert_allclose(found, x.conj().var(0), strict=True)
