"""custom_gradient, grad_pass_through and recompute_grad, under every transform."""

import gc
import weakref

import numpy as np
import pytest
from support.derivatives import grad, jvp
from support.wrappers import both_ways

import tapeflow as tf
from tapeflow._src.compiler.pipeline import optimize
from tapeflow._src.ir.interpreter import build

X = np.array([0.5, -1.5, 2.0])
V = np.array([1.0, 2.0, -1.0])


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9, atol=1e-12, strict=True)


def by_jacobian(f):
    def derivative(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(f(x)) * np.array([0.25, 0.75])
        return tf.reduce_sum(tape.jacobian(y, x), 0)

    return derivative


WRAPPERS = {
    "eager": lambda f: f,
    "traced": tf.function,
    "unknown_size": lambda f: tf.function(f, input_signature=[tf.TensorSpec([None], tf.float64)]),
    "unknown_rank": lambda f: tf.function(f, input_signature=[tf.TensorSpec(None, tf.float64)]),
    "mapped": lambda f: lambda x: tf.vectorized_map(f, x),
}
wrapped = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@tf.custom_gradient
def cube(x):
    return tf.stop_gradient(x * x * x), lambda upstream: 3 * upstream * x * x


@tf.custom_gradient
def opaque_exp(x):
    y = tf.stop_gradient(tf.exp(x))
    return y, lambda upstream: upstream * y


@wrapped
@pytest.mark.parametrize("mode", [grad, jvp, by_jacobian])
def test_each_mode_follows_the_rule_inside_and_outside_a_transform(wrap, mode):
    close(mode(wrap(cube))(tf.constant(X)), 3 * X**2)
    close(wrap(mode(cube))(tf.constant(X)), 3 * X**2)


@wrapped
@pytest.mark.parametrize("outer", [grad, jvp])
@pytest.mark.parametrize("inner", [grad, jvp])
def test_second_order_follows_the_rule(wrap, outer, inner):
    f = wrap(lambda x: cube(x) + opaque_exp(x))
    close(outer(inner(f))(tf.constant(X)), 6 * X + np.exp(X))


@wrapped
def test_second_order_passes_through_values_that_the_rule_closes_over(wrap):
    @tf.custom_gradient
    def softplus(x):
        e = tf.exp(x)
        return tf.math.log(1 + e), lambda upstream: upstream * (1 - 1 / (1 + e))

    s = 1 / (1 + np.exp(-X))
    close(grad(grad(wrap(softplus)))(tf.constant(X)), s * (1 - s))


@wrapped
def test_a_nonlinear_rule_runs_as_written(wrap):
    @tf.custom_gradient
    def clipped(x):
        return x, lambda upstream: tf.minimum(upstream, 1.0)

    close(grad(lambda x: wrap(clipped)(x) * V + x)(tf.constant(X)), np.minimum(V, 1) + 1)


@wrapped
def test_variables_get_their_gradients_from_the_rule(wrap):
    w, frozen = tf.Variable(np.float64(2)), tf.Variable(np.float64(3), trainable=False)

    @tf.custom_gradient
    def f(x):
        def backward(upstream, variables=None):
            assert len(variables) == 1 and variables[0] is w
            return upstream * 5, [7 * tf.reduce_sum(upstream * x)]

        return x * w * frozen, backward

    x = tf.constant(X)
    with tf.autodiff.ForwardAccumulator(w, np.float64(1)) as accumulator, tf.GradientTape() as tape:
        tape.watch(x)
        y = wrap(f)(x)
    dx, dw = tape.gradient(y, [x, w])
    close(dx, np.full(3, 5.0))
    close(dw, 7 * X.sum())
    close(accumulator.jvp(y), 7 * X)


@both_ways
def test_nests_keywords_methods_and_missing_gradients(wrap):
    class Layer:
        @tf.custom_gradient
        def call(self, pair, count, scale=1.0):
            def backward(first, index, unused):
                return [scale * first + unused, None], None

            return {"a": pair[0] * pair[1], "b": count + 1, "c": pair[1]}, backward

    x, z = tf.constant(X), tf.constant(V)
    with tf.GradientTape() as tape:
        tape.watch([x, z])
        y = wrap(lambda x, z: Layer().call([x, z], tf.constant(1), scale=4.0))(x, z)
    dx, dz = tape.gradient(y["a"], [x, z])
    close(dx, np.full(3, 4.0))
    assert dz is None and int(y["b"]) == 2


def test_eager_rules_are_plain_python_and_run_once_for_each_gradient():
    seen = []

    @tf.custom_gradient
    def f(x):
        def backward(upstream):
            seen.append(upstream.numpy())
            return upstream.numpy() * np.cos(x.numpy())

        return np.sin(x.numpy()), backward

    f(tf.constant(X))
    close(grad(f)(tf.constant(X)), np.cos(X))
    assert len(seen) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="forward mode .* custom gradient"):
        jvp(f)(tf.constant(X))


def test_a_traced_rule_draws_fresh_noise():
    @tf.custom_gradient
    def noisy(x):
        return x, lambda upstream: upstream + tf.random.normal([3], dtype=tf.float64)

    g = tf.function(grad(noisy))
    assert not np.array_equal(g(tf.constant(X)), g(tf.constant(X)))


@both_ways
@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda u: (u, u), ValueError, "expected to return 1 gradients"),
        (lambda u: u[:2], ValueError, "does not fit"),
        (lambda u: tf.cast(u, tf.float32), TypeError, "float64"),
        (lambda u: 1 // 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_faulty_rule_fails_only_when_it_is_needed(wrap, rule, error, message):
    f, x = wrap(tf.custom_gradient(lambda x: (2 * x, rule))), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    close(y, 2 * X)
    with pytest.raises(error, match=message):
        tape.gradient(y, x)


def test_a_function_that_uses_variables_needs_a_rule_that_takes_them():
    w = tf.Variable(X, name="weight")
    with pytest.raises(TypeError, match="'variables'.*weight"):
        tf.custom_gradient(lambda x: (x * w, lambda upstream: upstream))(tf.constant(X))
    with pytest.raises(TypeError, match="result and a gradient function"):
        tf.custom_gradient(lambda x: x)(tf.constant(X))


@both_ways
def test_what_a_rule_closes_over_is_freed(wrap):
    class Settings:
        slope = 2.0

    def run():
        settings = Settings()
        f = tf.custom_gradient(lambda x: (x, lambda upstream: settings.slope * upstream))
        close(wrap(grad(f))(tf.constant(X)), np.full(3, 2.0))
        return weakref.ref(settings)

    reference = run()
    gc.collect()
    assert reference() is None


@both_ways
def test_grad_pass_through_an_assignment(wrap):
    v = tf.Variable(np.zeros(3))
    close(
        wrap(grad(lambda x: tf.grad_pass_through(v.assign)(x * x) * V))(tf.constant(X)), 2 * X * V
    )
    close(v, X * X)


@pytest.mark.parametrize("f", [cube, tf.recompute_grad(lambda x: tf.sin(x) * x)])
def test_inside_a_branch_inside_a_loop(f):
    def step(i, y):
        return i + 1, tf.cond(i > 0, lambda: f(y), lambda: y / 2)

    looped = tf.function(lambda x: tf.while_loop(lambda i, y: i < 3, step, (0, x))[1])
    tf.debugging.check_gradients(looped, [X], order=1)


class TestRecompute:
    @wrapped
    @pytest.mark.parametrize("outer", [grad, jvp])
    @pytest.mark.parametrize("inner", [grad, jvp])
    def test_second_order(self, wrap, outer, inner):
        f = wrap(tf.recompute_grad(lambda x: tf.exp(x) * x))
        close(outer(inner(f))(tf.constant(X)), (X + 2) * np.exp(X))

    @both_ways
    def test_gradients_reach_variables_and_the_closure(self, wrap):
        w = tf.Variable(V)

        def gradients(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                square = x * x
                y = tf.recompute_grad(lambda a, *, b: a * b * square * w)(x, b=x)
            return tape.gradient(y, [x, w])

        dx, dw = wrap(gradients)(tf.constant(X))
        close(dx, 4 * X**3 * V)
        close(dw, X**4)

    @wrapped
    @pytest.mark.parametrize("ask", ["gradient", "jacobian"])
    def test_draws_are_repeated(self, wrap, ask):
        f = tf.recompute_grad(lambda x: x * tf.random.normal(tf.shape(x), dtype=tf.float64))
        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = wrap(f)(x)
        slopes = np.asarray(getattr(tape, ask)(y, x))
        close(np.diag(slopes) if slopes.ndim == 2 else slopes, np.asarray(y) / X)
        assert not np.array_equal(wrap(f)(x), y)

    @both_ways
    def test_assignments_happen_once(self, wrap):
        calls = tf.Variable(np.float64(0), trainable=False)
        f = tf.recompute_grad(lambda x: x * calls.assign_add(1))
        close(wrap(grad(f))(tf.constant(X)), np.ones(3))
        assert calls.numpy() == 1

    @pytest.mark.parametrize(("wrap", "runs"), [(lambda f: f, 1), (tf.recompute_grad, 2)])
    def test_the_compiler_does_not_merge_the_two_runs(self, wrap, runs):
        slope = grad(lambda x: tf.square(wrap(tf.exp)(x)))
        graph = optimize(build(lambda x: [slope(x)], [tf.constant(X).type]))
        assert [node.primitive.name for node in graph.nodes].count("exp") == runs

    def test_an_eager_tape_keeps_no_intermediate(self):
        x, inner = tf.constant(X), []

        def f(x):
            e = tf.exp(x)
            inner.append(weakref.ref(e))
            return e * e

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.recompute_grad(f)(x)
        assert inner[0]() is None
        close(tape.gradient(y, x), 2 * np.exp(2 * X))
        assert len(inner) == 2


def test_a_tangent_gains_the_shape_that_is_set_on_its_tensor():
    @tf.function
    def slope(x):
        with tf.autodiff.ForwardAccumulator(x, V) as accumulator:
            y = tf.py_function(tf.sin, [x], tf.float64)
            y.set_shape([3])
            z = y * y
        assert accumulator.jvp(y).shape == [3]
        return accumulator.jvp(z)

    close(slope(X), np.sin(2 * X) * V)
