"""Cases of the kinds that users of derivative and curvature tools report.

Expected values come from closed forms, NumPy, SciPy, or float64 central differences
of a NumPy function. The `tf` fixture is the module under test.
"""

import contextlib
import math
import warnings

import numpy as np
import pytest
import scipy.special
import scipy.stats


def f64(tf, value):
    return tf.constant(np.asarray(value, dtype=np.float64))


def draw(seed, *shape):
    return np.random.RandomState(seed).uniform(-1.0, 1.0, size=shape)


def check(actual, expected, rtol=1e-7, atol=1e-9):
    assert actual is not None, "got None instead of a value"
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def right_or_loud(compute, expected, rtol=1e-6, atol=1e-7):
    """Passes on the right value, a NaN, a warning or a refusal; fails on a quiet wrong number."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            actual = np.asarray(compute())
        except (TypeError, ValueError, LookupError, NotImplementedError):
            return
    if np.isfinite(actual).all() and not any(w.category is RuntimeWarning for w in caught):
        check(actual, expected, rtol, atol)


def extension(tf, name):
    """tapeflow.func or tapeflow.curvature, which TensorFlow does not have."""
    if not hasattr(tf, name):
        pytest.skip(f"no {name} in {tf.__name__}")
    return getattr(tf, name)


def grad(tf, f):
    """The reverse-mode gradient of sum(f), as a dense tensor."""

    def gradient_of_f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        g = tape.gradient(y, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return tf.convert_to_tensor(g)

    return gradient_of_f


def jacobian(tf, f):
    """The reverse-mode Jacobian of f."""

    def jacobian_of_f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.jacobian(y, x)

    return jacobian_of_f


def hessian(tf, f):
    return jacobian(tf, grad(tf, f))


def numeric_jacobian(f, x, step=1e-3):
    """Fourth-order central differences of a NumPy function; output axes first."""
    x = np.asarray(x, dtype=np.float64)
    columns = []
    for unit in np.eye(x.size):
        d = step * unit.reshape(x.shape)
        near, far = f(x + d) - f(x - d), f(x + 2 * d) - f(x - 2 * d)
        columns.append((8 * near - far) / (12 * step))
    return np.stack(columns, axis=-1).reshape(np.shape(columns[0]) + x.shape)


def numeric_hessian(f, x):
    return numeric_jacobian(lambda z: numeric_jacobian(f, z), x)


def test_half_precision_clipping_keeps_a_large_finite_gradient(tf):
    """A norm of 500 fits in float16 although its square does not."""
    func, x = extension(tf, "func"), np.array([[300.0, 400.0], [0.3, -0.4]], np.float16)
    found = func.clipped_gradient(lambda w, e: tf.reduce_sum(w * e), np.ones(2, np.float16), x, 1.0)
    check(found, [0.45, 0.2], rtol=1e-2)


def test_clipping_bounds_the_effect_of_an_example_whose_gradient_overflows(tf):
    """Adding one example moves the clipped sum by no more than the limit, whatever it holds."""
    func, w = extension(tf, "func"), np.array([1.0, 0.5], np.float32)
    x = np.array([[0.1, 0.2], [-0.3, 0.4], [90.0, 10.0]], np.float32)

    def total(batch):
        def loss(w, e):
            return tf.exp(tf.reduce_sum(w * e))

        return np.asarray(func.clipped_gradient(loss, w, batch, 1.0, batch_size=1))

    assert np.linalg.norm(total(x) - total(x[:2])) <= 1.0 + 1e-5


def test_an_infinite_clipping_limit_gives_the_plain_mean_gradient(tf):
    """The usual way to switch clipping off for a baseline run."""
    func, x = extension(tf, "func"), draw(0, 5, 3)
    found = func.clipped_gradient(lambda w, e: tf.reduce_sum(w * e), np.ones(3), x, math.inf)
    check(found, x.mean(0))


def test_example_norms_of_a_ranking_loss_on_nearly_equal_pairs(tf):
    """The two halves of a pair's gradient almost cancel; the norm is that of what is left."""
    func, w = extension(tf, "func"), (draw(0, 128, 128) / 11).astype(np.float32)
    first = draw(1, 32, 1, 128)
    pairs = np.concatenate([first, first + 2e-4 * draw(2, 32, 1, 128)], 1).astype(np.float32)
    signs = np.array([[1.0], [-1.0]], np.float32)

    def loss(w, pair):
        return tf.reduce_sum(tf.tanh(pair @ w) * signs)

    x = pairs.astype(np.float64)
    g = np.einsum("bti,bto->bio", x, signs / np.cosh(x @ w) ** 2)
    expected = np.sqrt((g**2).sum((1, 2)))
    stored = np.asarray(func.per_example_gradients(loss, w, pairs), np.float64)
    check(np.sqrt((stored**2).sum((1, 2))), expected, rtol=1e-2)  # float32 is enough for this.
    for i in range(8):
        assert np.linalg.norm(func.clipped_gradient(loss, w, pairs[i : i + 1], 1e-3)) <= 1.01e-3
    check(func.per_example_norms(loss, w, pairs), expected, rtol=1e-2)


def test_gradient_variance_when_the_examples_mostly_agree(tf):
    """Far from the optimum the mean gradient dwarfs its spread, which is still measurable."""
    func, y = extension(tf, "func"), (2000 + draw(0, 64, 3)).astype(np.float32)

    def loss(b, e):
        return tf.reduce_sum((b - e) ** 2) / 2

    check(func.per_example_variance(loss, np.zeros(3, np.float32), y), y.astype(float).var(0), 1e-2)


def test_a_private_gradient_leaves_no_unclipped_statistics_in_the_model(tf):
    """Either the call is refused, or the moving mean does not record the examples."""
    func, x = extension(tf, "func"), draw(0, 4, 5, 2)
    x[3] += 1000.0
    model = tf.layers.Sequential([tf.layers.BatchNormalization(dtype=tf.float64)])
    model.build([None, 2])
    before = [v.numpy() for v in model.variables]

    def loss(m, e):
        return tf.reduce_sum(tf.sin(m(e, training=True)))

    generator = tf.random.Generator.from_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.suppress(ValueError):
            func.clipped_gradient(loss, model, x, 1.0, 1.0, generator)
    check([v.numpy() for v in model.variables], before)


def test_curvature_over_a_reshuffling_loader_is_one_matrix_or_refused(tf):
    """With batch statistics in the loss, each shuffle gives another Hessian."""
    curvature, x, random = extension(tf, "curvature"), draw(0, 12, 3), np.random.RandomState(0)

    class Loader:
        def __iter__(self):
            return iter(np.split(random.permutation(x), 3))

    def loss(w, batch):
        z = batch @ w
        return tf.reduce_mean((z - tf.reduce_mean(z, 0)) ** 2)

    try:
        operator = curvature.Hessian(loss, draw(1, 3, 1), Loader())
        first, second = operator @ np.ones(3), operator @ np.ones(3)
    except ValueError:
        return
    check(first, second)


def test_smallest_eigenvalues_of_a_hessian_with_dead_inputs(tf):
    """A feature that is always 0 gives an eigenvalue of exactly 0."""
    curvature, x = extension(tf, "curvature"), draw(0, 200, 40)
    x[:, [3, 17]] = 0

    def loss(w, b):
        return tf.reduce_mean((b @ w - 1) ** 2)

    values, _ = curvature.Hessian(loss, np.zeros((40, 1)), [x]).eigh(1, which="SA")
    check(values, np.linalg.eigvalsh(x.T @ x / 100)[:1], 1e-5, 1e-6)


def test_top_eigenvalues_of_a_regression_with_several_outputs_repeat(tf):
    """Each eigenvalue of the inputs' second moment occurs once for each output."""
    curvature, x = extension(tf, "curvature"), draw(0, 300, 80).astype(np.float32)

    def loss(w, b):
        return tf.reduce_mean(tf.reduce_sum((b @ w - 1) ** 2, 1)) / 2

    values, _ = curvature.Hessian(loss, np.zeros((80, 5), np.float32), [x]).eigh(5)
    check(values, np.full(5, np.linalg.eigvalsh(x.T.astype(float) @ x / 300)[-1]), rtol=1e-3)


def test_curvature_of_a_matern_kernel_at_zero_distance(tf):
    """The 5/2 kernel is 1 - 5 r^2 / 6 + O(r^4)."""

    def kernel(d):
        r = math.sqrt(5) * tf.sqrt(tf.reduce_sum(d * d))
        return (1 + r + r * r / 3) * tf.exp(-r)

    right_or_loud(lambda: hessian(tf, kernel)(f64(tf, np.zeros(3))), -5 / 3 * np.eye(3))


def test_curvature_of_a_probability_whose_amplitude_is_zero(tf):
    """The squared modulus of a complex number is smooth through 0."""

    def probability(t):
        return tf.abs(tf.complex(tf.sin(t), 2 * t)) ** 2

    right_or_loud(lambda: grad(tf, grad(tf, probability))(f64(tf, 0.0)), 10.0)


def test_stiffness_from_principal_stretches_in_the_undeformed_state(tf):
    """A symmetric function of eigenvalues is smooth where they meet."""

    def energy(f):
        return tf.reduce_sum(tf.linalg.eigvalsh(tf.matmul(f, f, transpose_a=True)) ** 1.5)

    expected = numeric_hessian(lambda f: np.sum(np.linalg.eigvalsh(f.T @ f) ** 1.5), np.eye(2))
    right_or_loud(lambda: hessian(tf, energy)(f64(tf, np.eye(2))), expected)


def test_gradient_of_a_whitening_matrix_at_an_isotropic_covariance(tf):
    """An inverse square root made from eigh has a derivative at the identity."""
    weights = draw(0, 3, 3)

    def f(a):
        values, vectors = tf.linalg.eigh((a + tf.transpose(a)) / 2)
        return tf.reduce_sum(weights * ((vectors * values**-0.5) @ tf.transpose(vectors)))

    right_or_loud(lambda: grad(tf, f)(f64(tf, np.eye(3))), -(weights + weights.T) / 4)


def test_student_distribution_function_in_its_degrees_of_freedom(tf):
    """The parameter enters betainc twice; leaving one path out gives a quiet wrong slope."""

    def cdf(n):
        return 1 - tf.math.betainc(n / 2, f64(tf, 0.5), n / (n + 1.7**2)) / 2

    expected = numeric_jacobian(lambda n: scipy.stats.t.cdf(1.7, n), 4.0)
    right_or_loud(lambda: grad(tf, cdf)(f64(tf, 4.0)), expected)


def test_appending_to_a_list_in_a_loop_over_a_tensor_range(tf):
    """What runs eagerly should run traced."""

    def states(x):
        found = []
        for _ in tf.range(3):
            x = x * x
            found.append(x)
        return tf.stack(found)

    check(tf.function(states)(f64(tf, 1.5)), 1.5 ** np.array([2, 4, 8]))


def test_reverse_jacobian_of_a_complex_result_of_real_inputs(tf):
    """Both modes must give the same matrix, or say that they cannot."""
    func, x = extension(tf, "func"), np.array([0.3, -1.1])

    def phase(x):
        return tf.exp(tf.complex(tf.zeros_like(x), x))

    check(func.jacfwd(phase)(x), np.diag(1j * np.exp(1j * x)))
    right_or_loud(lambda: func.jacrev(phase)(x), np.diag(1j * np.exp(1j * x)))


def test_one_singular_walker_does_not_stop_the_gradients_of_the_others(tf):
    """The value is -inf for that matrix alone, and so should the damage be."""
    a = draw(0, 3, 2, 2)
    a[1] = [[1.0, 2.0], [2.0, 4.0]]
    found = tf.vectorized_map(grad(tf, lambda m: tf.linalg.slogdet(m)[1]), f64(tf, a))
    check(np.asarray(found)[[0, 2]], np.linalg.inv(a[[0, 2]]).transpose(0, 2, 1))


def test_a_fully_masked_attention_row_that_the_loss_ignores(tf):
    """The loss is finite and smooth, so its gradient in the shared weights is too."""
    x, w = draw(0, 3, 2), draw(1, 2, 2)
    bias = np.array([[0, -np.inf, -np.inf], [0, 0, -np.inf], [-np.inf] * 3])

    def loss(w):
        h = x @ w
        out = tf.nn.softmax(tf.matmul(h, h, transpose_b=True) + bias) @ h
        return tf.reduce_sum(out[:2] ** 2)

    def plain(w):
        h = x @ w
        return np.sum((scipy.special.softmax((h @ h.T + bias)[:2], 1) @ h) ** 2)

    check(loss(f64(tf, w)), plain(w))
    check(grad(tf, loss)(f64(tf, w)), numeric_jacobian(plain, w))


def test_second_input_derivative_of_a_relu_network_is_zero_and_not_none(tf):
    w, v, x = f64(tf, draw(0, 1, 5)), f64(tf, draw(1, 5, 1)), f64(tf, draw(2, 3, 1))
    with tf.GradientTape() as outer:
        outer.watch(x)
        slope = grad(tf, lambda x: tf.nn.relu(x @ w) @ v)(x)
    check(outer.gradient(slope, x), np.zeros((3, 1)))
