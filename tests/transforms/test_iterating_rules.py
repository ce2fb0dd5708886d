"""Derivatives of custom gradients that iterate, bend or hold state."""

import warnings

import numpy as np
import pytest
from support.derivatives import grad
from support.wrappers import both_ways

import tapeflow as tf

RANDOM = np.random.default_rng(0)
HALF = RANDOM.normal(size=(4, 4))
SPD = HALF @ HALF.T + np.eye(4)
SKEW = np.eye(4) + 0.15 * HALF
B, V = RANDOM.normal(size=(2, 4))

WRAPPERS = {
    "eager": lambda f: f,
    "traced": tf.function,
    "unknown_size": lambda f: tf.function(f, input_signature=[tf.TensorSpec([None], tf.float64)]),
}
wrapped = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def close(actual, expected, rtol=1e-8):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=rtol, atol=rtol / 10, strict=True)


def conjugate_gradients(matrix, b, tolerance=1e-26):
    def step(x, r, p):
        q, before = tf.linalg.matvec(matrix, p), tf.reduce_sum(r * r)
        rate = before / tf.reduce_sum(p * q)
        r = r - rate * q
        return x + rate * p, r, r + tf.reduce_sum(r * r) / before * p

    start = tf.zeros_like(b), b, b
    return tf.while_loop(lambda x, r, p: tf.reduce_sum(r * r) > tolerance, step, start)[0]


def fixed_point(matrix, b, tolerance=1e-26):
    """It starts from b, so at zero its derivative is partial, rather than zero."""

    def residual(x):
        return b - tf.linalg.matvec(matrix, x)

    def unfinished(x):
        return tf.reduce_sum(residual(x) ** 2) > tolerance

    return tf.while_loop(unfinished, lambda x: [x + residual(x)], [b])[0]


def solver(method, matrix, **options):
    @tf.custom_gradient
    def solve(b):
        x = tf.stop_gradient(tf.linalg.matvec(np.linalg.inv(matrix), b))
        return x, lambda upstream: method(matrix.T, upstream, **options)

    return solve


def along(f, direction):
    return lambda x: tf.func.jvp(f, (x,), (direction,))[1]


@wrapped
@pytest.mark.parametrize(("method", "matrix"), [(conjugate_gradients, SPD), (fixed_point, SKEW)])
def test_forward_mode(wrap, method, matrix):
    close(wrap(along(solver(method, matrix), V))(tf.constant(B)), np.linalg.solve(matrix, V))


def test_forward_mode_from_outside_a_function_and_under_a_map():
    solve, inverse = solver(fixed_point, SKEW), np.linalg.inv(SKEW)
    close(tf.func.jacfwd(tf.function(solve))(B), inverse)
    mapped = along(lambda x: tf.vectorized_map(solve, x), np.stack([V, 0 * V, B]))
    close(mapped(np.stack([B, V, B])), np.stack([V, 0 * V, B]) @ inverse.T)


def test_a_loop_that_numpy_controls():
    def iterate(matrix, b):
        x = b
        while np.abs(np.asarray(b) - matrix @ np.asarray(x)).max() > 1e-13:
            x = x + b - tf.linalg.matvec(matrix, x)
        return x

    close(along(solver(iterate, SKEW), V)(B), np.linalg.solve(SKEW, V))


@wrapped
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_a_hessian_where_the_upstream_gradient_is_zero(wrap, mode):
    solve, inverse = solver(conjugate_gradients, SPD), np.linalg.inv(SPD)
    slope = grad(lambda b: tf.reduce_sum(solve(b) ** 2) / 2)
    second = along(slope, V) if mode == "forward" else grad(lambda b: slope(b) * V)
    close(wrap(second)(tf.zeros([4], tf.float64)), inverse.T @ inverse @ V)


def test_a_hessian_from_the_jacobian_of_an_eager_tape():
    solve, inverse, b = solver(fixed_point, SKEW), np.linalg.inv(SKEW), tf.zeros([4], tf.float64)
    with tf.GradientTape() as outer:
        outer.watch(b)
        with tf.GradientTape() as inner:
            inner.watch(b)
            loss = tf.reduce_sum(solve(b) ** 2) / 2
        slope = inner.jacobian(loss, b)
    close(outer.gradient(slope, b, V), inverse.T @ inverse @ V)


@both_ways
def test_second_order_in_the_matrix(wrap):
    @tf.custom_gradient
    def solve(shift):
        matrix = SPD + shift * np.eye(4)
        x = tf.stop_gradient(conjugate_gradients(matrix, tf.constant(B)))
        return x, lambda upstream: -tf.reduce_sum(conjugate_gradients(matrix, upstream) * x)

    one, inverse = np.float64(1), np.linalg.inv(SPD + 0.5 * np.eye(4))
    second = wrap(along(along(solve, one), one))
    close(second(tf.constant(0.5, tf.float64)), 2 * inverse @ inverse @ inverse @ B, 1e-6)


def solve_for_matrix(matrix):
    @tf.custom_gradient
    def solve(matrix):
        x = tf.stop_gradient(conjugate_gradients(matrix, tf.constant(B)))
        return x, lambda upstream: -conjugate_gradients(matrix, upstream)[:, None] * x

    return tf.reduce_sum(solve(matrix) * V)


@both_ways
@pytest.mark.parametrize("modes", ["reverse twice", "forward over reverse", "forward twice"])
def test_steps_whose_derivative_in_the_matrix_has_not_converged_warn(wrap, modes):
    direction = HALF + HALF.T
    first = along(solve_for_matrix, direction)
    if modes != "forward twice":
        first = lambda a: tf.reduce_sum(grad(solve_for_matrix)(a) * direction)  # noqa: E731
    second = wrap(grad(first) if modes == "reverse twice" else along(first, direction))
    with warnings.catch_warnings(action="error"):
        found = second(tf.constant(SPD))
    if modes != "reverse twice":
        step = np.linalg.solve(SPD, direction)
        close(found, 2 * V @ step @ step @ np.linalg.solve(SPD, B), 1e-6)
    with pytest.warns(RuntimeWarning, match="has not converged"):
        second(tf.constant(np.diag([1.0, 1, 3, 3])))


@both_ways
@pytest.mark.parametrize("order", [1, 2])
def test_a_rule_that_takes_no_step_for_ordinary_gradients_is_refused(wrap, order):
    solve = solver(conjugate_gradients, SPD, tolerance=100.0)
    f = solve if order == 1 else grad(lambda b: tf.reduce_sum(solve(b) ** 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="tighten its tolerance"):
        wrap(along(f, V))(tf.constant(B))


def test_a_rule_that_is_rightly_zero_is_not():
    f = tf.custom_gradient(lambda x: (x * x / 2, lambda u: tf.clip_by_value(u * x, -1, 1)))
    close(along(f, V)(0 * B), 0 * V)


@pytest.mark.parametrize("is_on_the_side", [False, True])
def test_a_traced_rule_with_a_callback_warns_at_second_order(is_on_the_side):
    def rule(upstream):
        if is_on_the_side:
            tf.py_function(lambda u: None, [upstream], [])
            return upstream
        return tf.py_function(tf.identity, [upstream], tf.TensorSpec([4], tf.float64))

    slope = grad(lambda x: tf.custom_gradient(lambda x: (x, rule))(x) ** 2 / 2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        close(tf.function(slope)(tf.constant(B)), B)
        assert not caught
        close(tf.function(grad(slope))(tf.constant(B)), np.ones(4))
    assert ["cannot be run again" in str(x.message) for x in caught] == (
        [] if is_on_the_side else [True]
    )


def test_forward_mode_inside_a_py_function():
    solve = solver(conjugate_gradients, SPD)
    f = tf.function(lambda b: tf.py_function(solve, [b], tf.TensorSpec([4], tf.float64)))
    close(tf.function(along(f, V))(tf.constant(B)), np.linalg.solve(SPD, V))


def test_a_solver_whose_steps_have_a_derivative_that_does_not_converge():
    matrix, v = np.diag(np.geomspace(1, 1e6, 24)), np.random.default_rng(1).normal(size=24)
    solve = solver(conjugate_gradients, matrix, tolerance=1e-20)
    close(tf.function(along(solve, v))(tf.constant(v)), v / matrix.diagonal(), 1e-7)


@both_ways
@pytest.mark.parametrize("limit", [1e-3, 0.99, 2.0])
@pytest.mark.parametrize("size", [1, 4])
def test_a_rule_that_clips_has_the_slope_that_it_has_at_zero(wrap, limit, size):
    f = tf.custom_gradient(lambda x: (3 * x, lambda u: tf.clip_by_value(3 * u, -limit, limit)))
    close(wrap(along(f, V[:size]))(tf.constant(B[:size])), 3 * V[:size])


@both_ways
def test_a_rule_that_clips_is_differentiated_as_written_at_second_order(wrap):
    f = tf.custom_gradient(lambda x: (x, lambda u: tf.clip_by_value(u, -1, 1)))
    second = grad(grad(lambda x: f(x) ** 2 / 2))
    close(wrap(second)(tf.constant(np.array([0, 0.5, 3]))), np.array([1.0, 1, 0]))


@both_ways
def test_noise_in_a_rule_does_not_reach_the_tangent(wrap):
    f = tf.custom_gradient(lambda x: (x, lambda u: 2 * u + tf.random.normal([4], dtype=tf.float64)))
    close(wrap(along(f, V))(tf.constant(B)), 2 * V)


@both_ways
def test_a_part_of_a_linear_rule_that_tapes_cannot_see(wrap):
    f = tf.custom_gradient(lambda x: (x, lambda u: u + tf.stop_gradient(u[::-1] * B)))
    close(wrap(along(f, V))(tf.constant(B)), V + (V * B)[::-1])


@both_ways
@pytest.mark.parametrize(
    "rule", [lambda u: u**3, tf.sign, lambda u: conjugate_gradients(SPD, u, tolerance=1.0)]
)
def test_a_rule_that_has_no_transpose_is_refused(wrap, rule):
    with pytest.raises(tf.errors.InvalidArgumentError, match="may not be linear"):
        wrap(along(tf.custom_gradient(lambda x: (x, rule)), V))(tf.constant(B))


@pytest.mark.parametrize("around", [tf.function, lambda f: lambda x: tf.vectorized_map(f, x)])
def test_so_is_one_whose_node_a_trace_repeats(around):
    f = around(tf.custom_gradient(lambda x: (x, lambda u: u**3)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="may not be linear"):
        tf.function(along(f, V))(tf.constant(B))


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.complex64])
def test_other_dtypes(dtype):
    factor = tf.constant(2 + 1j if dtype.is_complex else 2, dtype)

    def rule(u):
        return tf.cond(tf.reduce_max(tf.abs(u)) > 0, lambda: tf.math.conj(factor) * u, lambda: u)

    v = tf.cast(V, dtype)
    close(along(tf.custom_gradient(lambda x: (factor * x, rule)), v)(v), factor * v, 1e-2)


def test_a_linear_rule_runs_once_and_adds_no_control_flow():
    calls = []
    f = tf.custom_gradient(lambda x: (x * x / 2, lambda u: calls.append(None) or u * x))
    close(along(f, V)(B), B * V)
    close(along(grad(lambda x: f(x) ** 2), V)(B), 3 * B**2 * V)
    assert len(calls) == 3  # The last line takes both a tangent and a gradient through it.
    graph = tf.function(along(f, V)).get_concrete_function(tf.constant(B)).graph
    assert not any(node.graphs for node in graph.nodes)


def in_loop(f):
    return lambda x: tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, f(y)), (0, x))[1]


PLACES = {
    "plain": (lambda f: f, 1),
    "function": (tf.function, 1),
    "twice": (lambda f: tf.function(lambda x: f(f(x))), 2),
    "unknown_size": (WRAPPERS["unknown_size"], 1),
    "loop": (lambda f: tf.function(in_loop(f)), 2),
    "loop_of_unknown_size": (lambda f: WRAPPERS["unknown_size"](in_loop(f)), 2),
    "branch": (lambda f: tf.function(lambda x: tf.cond(x[0] < 99, lambda: f(x), lambda: x)), 1),
    "map": (lambda f: lambda x: tf.vectorized_map(f, x), 1),
}


@both_ways
@pytest.mark.parametrize("place", PLACES)
def test_a_rule_reads_variables_when_it_runs(wrap, place):
    scale, (around, uses) = tf.Variable(np.float64(2), trainable=False), PLACES[place]
    f = around(tf.custom_gradient(lambda x: (x * scale, lambda upstream: upstream * scale)))

    @wrap
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        scale.assign_add(5)
        return y, tape.gradient(y, x)

    for before in (2.0, 7.0):
        y, slope = run(tf.constant(B))
        close(y, B * before**uses)
        close(slope, np.full(4, (before + 5) ** uses))


def test_tf_gradients_reads_variables_when_it_runs():
    scale = tf.Variable(2.0, trainable=False)

    @tf.function
    def slope(x):
        y = tf.custom_gradient(lambda x: (x, lambda upstream: upstream * scale))(x)
        scale.assign(7.0)
        return tf.gradients(y, x)[0]

    assert slope(tf.constant(1.0)) == 7


def test_a_rule_sees_the_weights_of_a_functional_call():
    class Scale(tf.Module):
        def __call__(self, x):
            def rule(upstream, variables):
                return upstream * self.w, [upstream * x]

            return tf.custom_gradient(lambda x: (x * self.w, rule))(x)

    model = Scale()
    model.w = tf.Variable(2.0)
    assert tf.func.grad(lambda x: tf.func.functional_call(model, [5.0], x))(1.0) == 5


@both_ways
@pytest.mark.parametrize("place", [place for place in PLACES if place != "map"])
def test_the_assignments_of_a_rule_are_kept(wrap, place):
    count, (around, uses) = tf.Variable(np.float64(0), trainable=False), PLACES[place]
    f = around(tf.custom_gradient(lambda x: (x, lambda upstream: upstream * count.assign_add(1))))

    @wrap
    def run(x):
        count.assign(10)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x), count + 0

    slope, after = run(tf.constant(B))
    close(slope, np.full(4, 11.0 if uses == 1 else 11.0 * 12))
    assert after == count == 10 + uses
    f(tf.constant(B))
    assert count == 10 + uses


def test_a_rule_that_is_run_again_assigns_as_if_it_ran_once():
    count, last = (tf.Variable(np.float64(0), trainable=False) for _ in range(2))

    def rule(upstream):
        count.assign_add(1)
        last.assign(tf.norm(upstream))
        return upstream

    f = tf.custom_gradient(lambda x: (x, rule))
    x = tf.Variable(B)
    with tf.GradientTape():
        grad(lambda x: f(x) ** 2 / 2)(x + 0)
    assert count == 1
    close(last, np.linalg.norm(B))


@both_ways
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "cut", [tf.stop_gradient, tf.floor, tf.zeros_like, tf.function(lambda w: (w, tf.round(w))[1])]
)
def test_a_rule_that_no_derivative_reaches_is_not_called(wrap, compiled, cut):
    def loss(w):
        opaque = tf.custom_gradient(lambda x: (x + 0 * w, lambda upstream: 1 // 0))
        return w * (tf.function(opaque) if compiled else opaque)(cut(w) + 1)

    w = tf.constant(3.0)
    assert wrap(grad(loss))(w) == wrap(along(loss, 1.0))(w) == cut(w) + 1


def test_an_eager_tape_runs_nothing_behind_stop_gradient():
    w = tf.Variable(tf.ones([3]))
    both = tf.function(lambda w: (w * w, tf.stop_gradient(w)))

    def kernels(depth):
        with tf.GradientTape() as tape:
            square, target = both(w)
            for _ in range(depth):
                target = tf.sin(target)
            loss = square * target
        with tf.profiler.Profile() as profile:
            tape.gradient(loss, w)
        return sum(row.calls for row in profile.rows())

    assert 0 < kernels(0) == kernels(5)


class TestRecomputedClosures:
    @pytest.mark.parametrize("indirect", [False, True])
    def test_the_variable_of_a_loop(self, indirect):
        x, weights, calls = tf.constant(1.0), [tf.Variable(2.0), tf.Variable(3.0)], 0
        with tf.GradientTape() as tape:
            tape.watch(x)
            h = x
            for power, w in enumerate(weights, 1):

                def layer(u):
                    nonlocal calls
                    calls += 1
                    return u * w**power  # noqa: B023

                h = tf.recompute_grad((lambda u: layer(u)) if indirect else layer)(h)
        assert list(map(float, tape.gradient(h, [x, *weights]))) == [18, 9, 12]
        assert calls == 4 and w is weights[1]

    def test_a_global_loop_variable(self):
        names = {"tf": tf, "h": (x := tf.Variable(1.0))}
        with tf.GradientTape() as tape:
            exec("for k in (2, 5): h = tf.recompute_grad(lambda u: u * k)(h)", names)
        assert tape.gradient(names["h"], x) == 10 and names["k"] == 5

    @pytest.mark.parametrize("values", [(2.0, 3.0), (tf.Variable(1.0), tf.Variable(1.0))])
    def test_any_other_change_is_reported(self, values):
        x, box = tf.Variable(1.0), [values[0]]
        with tf.GradientTape() as tape:
            y = tf.recompute_grad(lambda u: u * box[0])(x)
        box[0] = values[1]
        with pytest.warns(RuntimeWarning, match="computed something else"):
            tape.gradient(y, x)
