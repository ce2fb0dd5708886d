"""Derivatives of what operators compute, against differences of dense NumPy results."""

import warnings

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import curvature, func

RNG = np.random.default_rng(0)
SIZE = 24  # Too large for the dense path of eigh.
X = RNG.normal(size=(40, SIZE)) * np.linspace(0.3, 1.5, SIZE)
MIX = RNG.normal(size=(SIZE, SIZE))
# The parameters, the right side, the damping, and a factor that the loss closes over.
POINT = np.concatenate([RNG.normal(size=SIZE) / 4, RNG.normal(size=SIZE), [0.5, 1.3]])
U, V = RNG.normal(size=(2, len(POINT)))


def quartic(w, x):
    return tf.reduce_mean(tf.linalg.matvec(x, w) ** 4)


def dense_quartic(w, x):
    return 12 * (x.T * (x @ w) ** 2) @ x / len(x)


def eigenvectors_term(vectors, xp):
    """A function of two eigenvectors that does not depend on their signs."""
    return xp(vectors * (MIX @ vectors) * np.array([1.0, -2.0]))


def ours(method):
    def f(z):
        w, b, damping, factor = z[:SIZE], z[SIZE:-2], z[-2], z[-1]
        operator = curvature.Hessian(lambda w, x: factor * quartic(w, x), w, [X[:20], X[20:]])
        results = {
            "product": lambda: (operator @ b) * b,
            "dense": lambda: operator.dense() * MIX,
            "diagonal": lambda: operator.diagonal() * b,
            "trace": operator.trace,
            "solve": lambda: operator.solve(b, damping, rtol=1e-12) * MIX[0],
            "values": lambda: operator.eigh(2, tol=1e-11)[0] * np.array([1.0, -2.0]),
            "top": lambda: eigenvectors_term(operator.eigh(2, tol=1e-11)[1], tf.reduce_sum),
            "bottom": lambda: eigenvectors_term(operator.eigh(2, "SA", 1e-11)[1], tf.reduce_sum),
        }
        return tf.reduce_sum(results[method]())

    return f


def reference(method, z):
    w, b, damping, factor = z[:SIZE], z[SIZE:-2], z[-2], z[-1]
    matrix = factor * dense_quartic(w, X)
    values, vectors = np.linalg.eigh(matrix)
    return {
        "product": b @ matrix @ b,
        "dense": np.sum(matrix * MIX),
        "diagonal": np.diag(matrix) @ b,
        "trace": np.trace(matrix),
        "solve": np.linalg.solve(matrix + damping * np.eye(SIZE), b) @ MIX[0],
        "values": values[-1] - 2 * values[-2],
        "top": eigenvectors_term(vectors[:, :-3:-1], np.sum),
        "bottom": eigenvectors_term(vectors[:, :2], np.sum),
    }[method]


def slope(f, z, direction, step=1e-4):
    near, far = (f(z + h * direction) - f(z - h * direction) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@pytest.mark.parametrize(
    "method", ["product", "dense", "diagonal", "trace", "solve", "values", "top", "bottom"]
)
def test_first_derivatives_in_both_modes(method):
    expected = slope(lambda z: reference(method, z), POINT, U)
    np.testing.assert_allclose(func.grad(ours(method))(POINT).numpy() @ U, expected, 1e-6)
    np.testing.assert_allclose(func.jvp(ours(method), (POINT,), (U,))[1], expected, 1e-6)


@pytest.mark.parametrize(
    ("method", "outer"),
    [("trace", "reverse"), ("solve", "forward"), ("values", "reverse"), ("top", "forward")],
)
def test_second_derivatives(method, outer):
    def first(z):
        return tf.reduce_sum(func.grad(ours(method))(z) * U)

    expected = slope(lambda y: slope(lambda z: reference(method, z), y, U), POINT, V)
    if outer == "forward":
        found = func.jvp(first, (POINT,), (V,))[1]
    else:
        found = func.grad(first)(POINT).numpy() @ V
    np.testing.assert_allclose(found, expected, 1e-5)


@pytest.mark.parametrize("method", ["product", "trace", "solve", "values"])
def test_traced_and_vectorized(method):
    points = np.stack([POINT, POINT + U / 50])
    values, gradients = func.vmap(func.value_and_grad(ours(method)))(points)
    np.testing.assert_allclose(values, [reference(method, z) for z in points], 1e-8)
    expected = [slope(lambda z: reference(method, z), z, U) for z in points]
    np.testing.assert_allclose(gradients.numpy() @ U, expected, 1e-6)


def test_the_jacobian_of_a_solution_is_the_inverse():
    operator = curvature.Hessian(quartic, POINT[:SIZE], [X])
    expected = np.linalg.inv(dense_quartic(POINT[:SIZE], X) + np.eye(SIZE))
    for jacobian in (func.jacrev, func.jacfwd):
        found = jacobian(lambda b: operator.solve(b, 1.0))(MIX[0])
        np.testing.assert_allclose(found, expected, atol=1e-7)


def test_a_compiled_solve_follows_variables_and_raises_when_it_runs():
    w = tf.Variable(POINT[:SIZE])
    operator = curvature.Hessian(quartic, w, [X])
    step = tf.function(operator.solve)
    expected = np.linalg.solve(dense_quartic(POINT[:SIZE], X), MIX[0])
    np.testing.assert_allclose(step(MIX[0]), expected, 1e-5)
    w.assign(np.zeros(SIZE))
    with pytest.raises(curvature.ConvergenceError, match="singular"):
        step(MIX[0])


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_later_tape_reaches_the_parameters_and_the_data(wrap):
    w, parts = tf.constant(POINT[:SIZE]), [tf.constant(x) for x in np.split(X, [15, 30])]
    operator = curvature.Hessian(quartic, w, parts)
    with tf.GradientTape() as tape:
        tape.watch([w, parts])
        trace = wrap(operator.trace)()
    of_w, of_parts = tape.gradient(trace, [w, parts])
    z, lengths = X @ POINT[:SIZE], np.sum(X * X, 1)
    np.testing.assert_allclose(of_w, 24 * (z * lengths) @ X / 40)
    expected = 24 * (np.outer(z * lengths, POINT[:SIZE]) + z[:, None] ** 2 * X) / 40
    np.testing.assert_allclose(np.concatenate(of_parts), expected)


def test_estimates_and_the_other_matrices_have_derivatives():
    def f(w):
        def model(w, x):
            return tf.tanh(tf.linalg.matvec(x, w))

        gauss_newton = curvature.GaussNewton(model, lambda y, x: tf.reduce_mean(y**4), w, [X])
        fisher = curvature.EmpiricalFisher(quartic, w, [X])
        kernel = curvature.ntk(model, w, X[:4], batch_size=2)
        return sum(gauss_newton.trace(samples=4)) + fisher.eigh()[0][0] + tf.reduce_sum(kernel)

    w, direction = POINT[:SIZE], U[:SIZE]
    expected = (f(w + 1e-6 * direction) - f(w - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(func.grad(f)(w).numpy() @ direction, expected, 1e-7)


def diagonal_operator(scales):
    ones = np.ones(scales.shape[0])
    return curvature.Hessian(lambda w, _: tf.reduce_sum(scales * w * w) / 2, ones, [np.zeros(1)])


@pytest.mark.parametrize("size", [5, 30])
def test_repeated_eigenvalues_are_right_or_warn(size):
    scales = np.r_[3.0, 2.0, 2.0, np.linspace(0, 1, size - 3)]

    def gradient(k, weights):
        return func.grad(lambda s: tf.reduce_sum(diagonal_operator(s).eigh(k)[0] * weights))(scales)

    np.testing.assert_allclose(gradient(3, [5, 1, 1]), np.r_[5, 1, 1, [0] * (size - 3)], atol=1e-7)
    np.testing.assert_allclose(gradient(2, [1, 0]), np.eye(size)[0], atol=1e-7)
    for k, weights in [(3, [0, 1, 0]), (2, [1, 1])]:
        with pytest.warns(RuntimeWarning, match="repeated"):
            gradient(k, weights)
    with pytest.warns(RuntimeWarning, match="repeated"):
        func.grad(lambda s: diagonal_operator(s).eigh(3)[1][1, 1])(scales)
    with pytest.warns(RuntimeWarning, match="repeated"):
        func.jvp(lambda s: diagonal_operator(s).eigh(2)[0], (scales,), (scales**2,))


def test_what_has_no_derivative_says_so():
    scales = tf.Variable([1.0, 2.0], dtype=tf.float64)
    operator = diagonal_operator(scales)
    with tf.GradientTape():
        with pytest.warns(RuntimeWarning, match=r"density\(\).*no derivative"):
            operator.density()
        with pytest.warns(RuntimeWarning, match="as_linear_operator.*no derivative"):
            operator.as_linear_operator() @ np.ones(2)
    with pytest.raises(TypeError, match="cannot be traced"):
        tf.function(operator.density)()
