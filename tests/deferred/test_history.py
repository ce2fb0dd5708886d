"""Derivatives use what a callback gave, and never call it again."""

import gc
import weakref

import numpy as np
import pytest

import tapeflow as tf
from tests.support.wrappers import all_ways, both_ways

pytestmark = pytest.mark.filterwarnings("ignore:cannot vectorize")
X = np.array([0.5, -1.5])


def straight(step, x):
    return step(step(x))


def looped(step, x):
    for _ in tf.range(2):
        x = step(x)
    return x


def branched(step, x):
    return tf.cond(tf.reduce_sum(x) < 100, lambda: step(step(x)), lambda: x)


def mapped(step, x):
    return tf.map_fn(step, x)


def vectorized(step, x):
    return tf.vectorized_map(step, x)


def growing(step, x):
    def body(i, rows):
        return i + 1, tf.concat([rows, step(rows[-2:])], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None])]
    return tf.while_loop(lambda i, _: i < 2, body, [0, tf.reshape(x, [-1])], shapes)[1][-2:]


def nested(step, x):
    return looped(tf.function(lambda x: tf.cond(x[0] < 100, lambda: step(x), lambda: x)), x)


def recomputed(step, x):
    return tf.recompute_grad(lambda x: step(tf.recompute_grad(step)(x)))(x)


FORMS = [straight, looped, branched, mapped, vectorized, growing, nested, recomputed]


def gradient(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(f(x))
    return tape.gradient(y, x)


def forward(f, x):
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
        y = f(x)
    return accumulator.jvp(y)


def jacobian(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tf.reduce_sum(tape.jacobian(y, x), 0)


def jacfwd(f, x):
    return tf.reduce_sum(tf.func.jacfwd(f)(x), 0)


def second(f, x):
    return gradient(lambda x: gradient(f, x), x)


def forward_over_reverse(f, x):
    return forward(lambda x: gradient(f, x), x)


def reverse_over_forward(f, x):
    return gradient(lambda x: forward(f, x), x)


def laplacian(f, x):
    return tf.func.laplacian(f)(x)


ORDERS = {gradient: 1, forward: 1, jacobian: 1, jacfwd: 1}
ORDERS |= {second: 2, forward_over_reverse: 2, reverse_over_forward: 2, laplacian: 2}


def expected(form, order):
    """The derivative when the kth call multiplies its argument's cube by k."""
    scale, power = (np.array([1, 2]), 3) if form in (mapped, vectorized) else (2, 9)
    return scale * (power if order == 1 else power * (power - 1)) * X ** (power - order)


def counted_step(kind, calls):
    def factor(_):
        calls.append(None)
        return np.float64(len(calls))

    def step(x):
        if kind == "numpy":
            return x**3 * tf.reshape(tf.numpy_function(factor, [x], tf.float64), [])
        return tf.reshape(tf.py_function(lambda u: u**3 * factor(u), [x], tf.float64), tf.shape(x))

    return step


@pytest.mark.parametrize("kind", ["numpy", "py"])
@pytest.mark.parametrize("derivative", ORDERS)
@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_derivative_calls_back_once(form, derivative, kind):
    calls = []
    step = counted_step(kind, calls)
    found = tf.function(lambda x: derivative(lambda x: form(step, x), x))(X)
    np.testing.assert_allclose(found, expected(form, ORDERS[derivative]))
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["numpy", "py"])
@pytest.mark.parametrize("derivative", [gradient, forward, second])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("way", ["unknown size", "function inside", "eager"])
def test_other_ways_to_differentiate_call_back_once(way, form, derivative, kind):
    calls = []
    step = counted_step(kind, calls)

    def f(x):
        return form(step, x)

    if way == "unknown size":
        signature = [tf.TensorSpec([None], tf.float64)]
        found = tf.function(lambda x: derivative(f, x), input_signature=signature)(X)
    else:
        found = derivative(f if way == "eager" else tf.function(f), tf.constant(X))
    np.testing.assert_allclose(found, expected(form, ORDERS[derivative]))
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["numpy", "py"])
@pytest.mark.parametrize("form", [straight, looped, branched])
def test_gradients_in_a_graph_call_back_once(form, kind):
    calls = []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float64, [None])
        step = counted_step(kind, calls)
        (found,) = tf.gradients(tf.function(lambda x: form(step, x))(x), x)
        np.testing.assert_allclose(session.run(found, {x: X}), expected(form, 1))
    assert len(calls) == 2


@pytest.mark.parametrize("shape", [None, []])
def test_each_example_has_the_gradient_of_its_own_call(shape):
    calls = []

    def f(x):
        scaled = lambda u: calls.append(None) or u * u * len(calls)  # noqa: E731
        return tf.py_function(scaled, [x], tf.TensorSpec(shape, tf.float64))

    found = tf.vectorized_map(lambda x: gradient(f, x), tf.constant(X))
    assert (found.numpy().tolist(), len(calls)) == ([1, -6], 2)


@all_ways
def test_the_gradient_of_a_py_function_has_the_draws_and_values_of_its_call(wrap):
    scale = tf.Variable(3.0, trainable=False)

    def noisy(u):
        y = tf.nn.dropout(tf.gather(u, tf.range(64)), 0.5) * scale
        scale.assign_add(1.0)
        return y

    @wrap
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.py_function(noisy, [x], tf.float32)
        return y, tf.convert_to_tensor(tape.gradient(y, x))

    y, found = f(tf.ones([64]))
    np.testing.assert_array_equal(found, y)
    assert (set(y.numpy()), float(scale)) == ({0, 6}, 4)


@both_ways
def test_recomputation_skips_a_callback_but_not_its_draws(wrap):
    calls = []

    def block(x):
        x = tf.nn.dropout(x, 0.5)
        tf.numpy_function(lambda: calls.append(tf.random.normal([])), [], [])
        return tf.nn.dropout(x, 0.5)

    @wrap
    def f(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.recompute_grad(block)(x)
        return y, tape.gradient(y, x)

    np.testing.assert_array_equal(*f(tf.ones([64])))
    assert len(calls) == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_custom_gradient_in_numpy_runs_each_function_once(form):
    calls = []

    def in_numpy(name, function, *inputs):
        counted = lambda *arrays: calls.append(name) or function(*arrays)  # noqa: E731
        return tf.reshape(tf.numpy_function(counted, inputs, tf.float64), tf.shape(inputs[0]))

    @tf.custom_gradient
    def step(x):
        y = in_numpy("forward", lambda x: x**3, x)
        return y, lambda upstream: in_numpy("backward", lambda u, x: 3 * u * x * x, upstream, x)

    found = tf.function(lambda x: gradient(lambda x: form(step, x), x))(X)
    np.testing.assert_allclose(found, 3 * X**2 if form in (mapped, vectorized) else 9 * X**8)
    assert calls.count("forward") == 2
    assert calls.count("backward") == 2


@pytest.mark.parametrize("form", [straight, looped, branched, mapped, vectorized, nested])
def test_a_callback_in_the_gradient_of_a_body_that_has_none(form):
    calls = []

    def tripled(upstream):
        calls.append(None)
        return 3 * upstream

    def rule(upstream):
        return tf.numpy_function(tripled, [upstream], tf.float64)

    step = tf.custom_gradient(lambda x: (x + 1, rule))
    found = tf.function(lambda x: gradient(lambda x: form(step, x), x))(X)
    assert (set(found.numpy()), len(calls)) == ({3 if form in (mapped, vectorized) else 9}, 2)


def test_a_history_is_freed_when_its_call_ends():
    made = []

    def square(u):
        made.append(weakref.ref(y := u * u))
        return y + 1

    f = tf.function(lambda x: gradient(lambda x: tf.py_function(square, [x], tf.float32), x))
    gc.disable()
    try:
        assert float(f(tf.constant(3.0))) == 6 and made[0]() is None
    finally:
        gc.enable()
