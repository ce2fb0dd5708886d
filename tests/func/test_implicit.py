"""`linear_solve`, `root` and `fixed_point`, against NumPy and finite differences."""

import functools
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import tapeflow as tf
from tapeflow import func
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.control_flow.loop import loop
from tapeflow._src.ir.graph import all_nodes
from tapeflow.func import ConvergenceError

RANDOM = np.random.default_rng(0)
SIZE = 4
MATRIX = RANDOM.normal(size=(SIZE, SIZE)) / 4
POINT, U, V, WEIGHTS = RANDOM.normal(size=(4, SIZE)) / 2
ZEROS = np.zeros(SIZE)
matvec = tf.linalg.matvec


def layer(x, p):
    return tf.tanh(matvec(MATRIX, x) * p + p)


def dense_solver(product, b):
    return tf.linalg.solve(func.jacfwd(product)(b), b[:, None])[:, 0]


def linear(p, **options):
    return func.linear_solve(lambda v: matvec(MATRIX, v) * p + 2 * v, tf.sin(p), **options)


def linear_reference(p):
    return np.linalg.solve(MATRIX * p[:, None] + 2 * np.eye(SIZE), np.sin(p))


def root(p, **options):
    return func.root(lambda x: layer(x, p) - x, ZEROS, **options)


def root_reference(p):
    x = ZEROS
    for _ in range(200):
        x = np.tanh(MATRIX @ x * p + p)
    return x


def slope(f, direction, step=1e-4):
    return lambda p: (f(p + step * direction) - f(p - step * direction)) / (2 * step)


def along(f, direction, mode):
    if mode == "f":
        return lambda p: func.jvp(f, (p,), (direction,))[1]
    return lambda p: tf.reduce_sum(func.grad(f)(p) * direction)


def weighted(f):
    return lambda p: tf.reduce_sum(f(p) ** 2 * WEIGHTS)


def check_gradient(ours, reference):
    value, gradient = func.value_and_grad(weighted(ours))(POINT)
    np.testing.assert_allclose(value, weighted(reference)(POINT), 1e-8)
    np.testing.assert_allclose(gradient.numpy() @ U, slope(weighted(reference), U)(POINT), 1e-6)


@pytest.mark.parametrize(
    ("ours", "reference", "modes"),
    [
        (linear, linear_reference, "ff"),
        (linear, linear_reference, "rr"),
        (root, root_reference, "fr"),
        (root, root_reference, "rf"),
    ],
)
def test_second_derivatives(ours, reference, modes):
    second = along(along(weighted(ours), U, modes[0]), V, modes[1])
    expected = slope(slope(weighted(reference), U), V)
    np.testing.assert_allclose(second(POINT), expected(POINT), 1e-5)


def test_a_fixed_point_and_its_gradient():
    check_gradient(lambda p: func.fixed_point(lambda x: layer(x, p), ZEROS), root_reference)


def test_a_slow_iteration_is_not_taken_for_one_that_has_arrived():
    found = func.fixed_point(lambda x: x + 1e-9 * (2 - x), np.float64(1), rtol=1e-6)
    np.testing.assert_allclose(found, 2, 1e-6)


def test_a_compiled_gradient_reaches_variables_at_unknown_sizes():
    scale = tf.Variable(np.float64(2))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float64)])
    def gradient(a):
        with tf.GradientTape() as tape:
            x = func.root(lambda x: x * x - scale * a, tf.ones_like(a))
        return tape.gradient(x, scale)

    a = np.array([1.0, 2, 3])
    np.testing.assert_allclose(gradient(a), np.sum(np.sqrt(a / 2) / 2), 1e-9)


def test_examples_share_a_parameter_and_each_has_its_own_tolerance():
    a, scale = np.array([1e-20, 4.0, 1e20]), tf.constant(np.float64(2))
    with tf.GradientTape() as tape:
        tape.watch(scale)
        x = func.vmap(lambda a: func.root(lambda x: x * x - scale * a, 3 * tf.sqrt(a)))(a)
        total = tf.reduce_sum(tf.math.log(x))
    np.testing.assert_allclose(x, np.sqrt(2 * a), 1e-9)
    np.testing.assert_allclose(tape.gradient(total, scale), 3 / 4, 1e-9)


def test_a_nest_of_complex_and_real_parts_need_not_be_holomorphic():
    def solve(c):
        def f(x):
            return {"z": x["z"] * 2 + tf.math.conj(x["z"]) - c, "r": x["r"] - tf.abs(x["z"]) ** 2}

        return func.root(f, {"z": np.complex128(1), "r": np.float64(0)})["r"]

    value, gradient = func.value_and_grad(solve)(np.complex128(3 + 2j))  # z is 1 + 2j.
    np.testing.assert_allclose([value, gradient], [5, 2 / 3 + 4j], 1e-9)


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_complex_system_with_a_preconditioner(symmetric):
    random, scales = np.random.default_rng(1), np.logspace(0, 4, 80)
    noise = (random.normal(size=(80, 80)) + 1j * random.normal(size=(80, 80))) / 60
    core = np.diag(np.resize([1, -1], 80)) + noise + (noise.conj().T if symmetric else 0)
    matrix, b = core * np.sqrt(np.outer(scales, scales)), tf.constant(noise[0])
    with tf.GradientTape() as tape:
        tape.watch(b)
        x = func.linear_solve(
            lambda v: matvec(matrix, v),
            b,
            symmetric=symmetric,
            preconditioner=lambda v: v / (scales + 0j),
            maxiter=120,
        )
    np.testing.assert_allclose(x, np.linalg.solve(matrix, b), 1e-6)
    expected = np.linalg.solve(matrix.conj().T, np.ones(80))
    np.testing.assert_allclose(tape.gradient(x, b), expected, 1e-6)


@tf.function
def solve_dense(matrix, b):
    return func.linear_solve(lambda v: matvec(matrix, v), b)


@pytest.mark.parametrize(("of_matrix", "of_b"), [(1, 1e-30), (1e30, 1e30), (1e-30, 1), (1, 0)])
def test_a_system_on_which_residuals_stagnate_at_any_scale(of_matrix, of_b):
    shift, b = np.roll(np.eye(20), 1, 0) * of_matrix, np.eye(20)[0] * of_b
    found = solve_dense(shift.astype("f"), b.astype("f"))
    np.testing.assert_allclose(found, np.linalg.solve(shift, b), 1e-5)


@pytest.mark.parametrize(
    ("diagonal", "b", "message"),
    [
        (np.arange(20) > 0, 1, "relative residual is 0.224.*singular"),
        (1e-30, 1e30, "overflows float32"),
        (1e30, 1e-30, "underflows float32"),
        (np.nan, 1, "product with the matrix"),
        (1, np.inf, "right side"),
    ],
)
def test_a_linear_system_without_a_solution_says_why(diagonal, b, message):
    with pytest.raises(ConvergenceError, match=message):
        solve_dense((np.eye(20) * diagonal).astype("f"), np.full(20, b, "f"))


UNEVEN = np.where(np.arange(20) < 10, 1, 1e-9)
COUPLING = np.eye(20) + np.random.default_rng(2).normal(size=(20, 20)) / 10
WAVE = 2 + np.sin(np.arange(20))


@pytest.mark.parametrize(
    ("rows", "columns", "x"),
    [
        (UNEVEN, 1, WAVE),
        (UNEVEN, 1 / UNEVEN, WAVE * UNEVEN),
        (UNEVEN, 1, np.linalg.solve(COUPLING, np.eye(20)[-1])),
    ],
)
def test_linear_equations_on_very_different_scales(rows, columns, x):
    matrix = rows[:, None] * COUPLING * columns
    found = solve_dense(matrix.astype("f"), (matrix @ x).astype("f"))
    np.testing.assert_allclose(found * columns, x * columns, 1e-3, 1e-4)


def test_a_small_equation_without_a_solution_is_not_overlooked():
    matrix = np.diag(UNEVEN)
    matrix[-1] = matrix[-2]
    with pytest.raises(ConvergenceError, match="relative residual"):
        solve_dense(matrix.astype("f"), (UNEVEN * WAVE).astype("f"))


def test_a_root_of_many_equations_on_very_different_scales():
    def total(drive):
        def f(x):
            return UNEVEN**2 * (matvec(COUPLING, x) + x**3 - drive)

        return tf.reduce_sum(func.root(f, np.ones(20)))

    value, gradient = func.value_and_grad(total)(COUPLING @ WAVE + WAVE**3)
    np.testing.assert_allclose(value, WAVE.sum(), 1e-9)
    expected = np.linalg.inv(COUPLING + np.diag(3 * WAVE**2)).sum(0)
    np.testing.assert_allclose(gradient, expected, 1e-7)


def test_a_matvec_that_is_not_linear_is_refused():
    with pytest.raises(ConvergenceError, match="not linear"):
        func.linear_solve(lambda v: v + 1e-2, 1.0, symmetric=True)


@tf.function
def scaled_root(scale, level, guess):
    return func.root(lambda x: scale * (tf.exp(x) - level), guess)


@pytest.mark.parametrize(
    ("scale", "level", "guess"),
    [(1e-30, 2, 0), (1e30, 2, 0), (1, 2, 50), (1, 2, -5), (1, 2, np.log(2)), (1, 1, 1), (1, 1, 0)],
)
def test_the_tolerance_of_a_root_owes_nothing_to_the_scale_or_the_guess(scale, level, guess):
    found = scaled_root(*(np.float64(x) for x in (scale, level, guess)))
    np.testing.assert_allclose(found, np.log(level), 1e-9, 1e-15)


def test_equations_of_very_different_scales_and_a_poor_guess():
    solve = tf.function(lambda x: func.root(lambda x: (x * x - [2, 25]) * [1e9, 1], x))
    for guess in (1.0, 1e10):
        np.testing.assert_allclose(solve(tf.fill([2], guess)), [2**0.5, 5], 1e-6)


def test_a_short_step_on_a_steep_slope_is_no_arrival():
    solve = tf.function(lambda x: func.root(lambda x: tf.math.log(x - 1), x))
    np.testing.assert_allclose(solve(np.float64(1 + 1e-10)), 2, 1e-9)
    with pytest.raises(ConvergenceError, match="the answer of the solver"):
        func.root(lambda x: 1 / (x - 1), np.float64(1 + 1e-10), solver=lambda f, guess: guess)


def test_a_short_step_that_overshoots_is_not_taken_for_rounding():
    with pytest.raises(ConvergenceError):
        func.root(lambda x: tf.sin(x) + 2, 1e5)


def test_a_singular_jacobian_keeps_what_the_iteration_conserves():
    chain = np.abs(MATRIX) / np.abs(MATRIX).sum(0)
    found = func.fixed_point(lambda x: matvec(chain, x), np.ones(SIZE))
    np.testing.assert_allclose(found, np.linalg.matrix_power(chain, 200).sum(1), 1e-8)


def test_a_residual_that_only_tends_to_zero_is_no_root():
    with pytest.raises(ConvergenceError, match="100 steps were too few") as caught:
        scaled_root(*np.array([1.0, 0, 0]))
    error = pickle.loads(pickle.dumps(caught.value))
    np.testing.assert_allclose([error.result, np.log(error.residual)], -100)
    assert error.examples == []


def test_an_error_names_the_examples():
    levels = np.array([[1.0, 2, -3], [-1, 4, 5]])
    with pytest.raises(ConvergenceError, match=r"examples \(0, 2\), \(1, 0\)") as caught:
        func.vmap(func.vmap(lambda a: func.root(lambda x: x * x - a, np.float64(1))))(levels)
    assert caught.value.residual == pytest.approx(3)
    np.testing.assert_allclose(caught.value.result[1, 1], 2)


def test_an_iteration_that_diverges_raises():
    with pytest.raises(ConvergenceError, match="does not settle"):
        func.fixed_point(lambda x: 2 * x + 1, 1.0)


def test_the_solve_of_a_derivative_is_checked_too():
    slopes = func.vmap(func.grad(lambda a: func.root(lambda x: x**3 - a, a)))
    with pytest.raises(ConvergenceError, match="derivative of root .* for example 1:.*singular"):
        slopes(np.array([1.0, 0.0]))


def test_a_solver_of_the_user_may_be_any_python():
    def by_scipy(f, guess):
        return scipy.optimize.fsolve(lambda x: f(tf.constant(x)).numpy(), guess, xtol=1e-12)

    check_gradient(functools.partial(root, solver=by_scipy), root_reference)
    with pytest.raises(ConvergenceError, match="the answer of the solver"):
        root(POINT, solver=lambda f, guess: by_scipy(f, guess) + 1e-5)


def test_the_steps_of_a_traced_solver_are_not_differentiated():
    def repeat(f, guess):
        x = tf.while_loop(lambda x: True, lambda x: [f(x)], [guess], maximum_iterations=100)[0]
        return tf.stop_gradient(x) + 0 * x

    solve = tf.function(lambda p: func.fixed_point(lambda x: layer(x, p), ZEROS, solver=repeat))
    check_gradient(solve, root_reference)


def test_a_linear_solver_of_the_user():
    check_gradient(functools.partial(root, linear_solver=dense_solver), root_reference)


def test_a_linear_solver_may_call_scipy():
    def by_scipy(product, b):
        return tf.numpy_function(scipy.linalg.solve, [func.jacfwd(product)(b), b], b.dtype)

    check_gradient(functools.partial(linear, solver=by_scipy), linear_reference)


def test_a_solver_that_ignores_the_adjoint_is_caught():
    inverse = np.linalg.inv(MATRIX)
    solve = functools.partial(
        func.linear_solve, lambda v: matvec(MATRIX, v), solver=lambda _, b: matvec(inverse, b)
    )
    with pytest.raises(ConvergenceError, match="derivative of linear_solve.*adjoint"):
        func.grad(weighted(solve))(POINT)
    both = functools.partial(solve, adjoint_solver=lambda _, b: matvec(inverse.T, b))
    check_gradient(both, lambda b: inverse @ b)


def test_a_gradient_keeps_none_of_the_steps():
    gradient = tf.function(func.grad(weighted(root)))
    graph = optimize(gradient.get_concrete_function(POINT).graph)
    loops = [node for node in all_nodes(graph) if node.primitive is loop]
    assert loops and all(len(node.outputs) == node.params.signature.carries for node in loops)


def test_bad_input():
    count = tf.Variable(0.0)
    for error, message, call in [
        (TypeError, "floats or complex", lambda: func.root(tf.abs, 1)),
        (ValueError, "holds no tensor", lambda: func.root(tf.abs, [])),
        (ValueError, "results of f differ", lambda: func.root(lambda x: x[:2], POINT)),
        (ValueError, "results of f differ", lambda: func.fixed_point(lambda x: [x, x], POINT)),
        (TypeError, "results of matvec", lambda: func.linear_solve(tf.abs, np.complex64(1))),
        (ValueError, "one fixed", lambda: func.root(lambda x: x + tf.random.normal([]), 1.0)),
        (ValueError, "one fixed", lambda: func.root(lambda x: x + count.assign_add(1), 1.0)),
        (
            ValueError,
            "call Python",
            lambda: func.root(lambda x: tf.py_function(abs, [x], x.dtype), 1.0),
        ),
        (ValueError, "rtol", lambda: func.root(tf.sin, 1.0, rtol=-1)),
        (ValueError, "maxiter", lambda: func.linear_solve(tf.negative, 1.0, maxiter=0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert count.numpy() == 0
