"""Derivatives in what a traced py_function reads from its closure: right, or with a warning."""

import warnings

import pytest

import tapeflow as tf

W, X = tf.Variable(3.0, name="w"), tf.constant(2.0)
SCALAR = tf.TensorSpec([])


def closing(x):
    return tf.py_function(lambda x: x * W, [x], SCALAR) + W


def taped(f, source=W):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = f(X)
    return tape.gradient(y, source)


def accumulated(f):
    with tf.autodiff.ForwardAccumulator(W, 1.0) as accumulator:
        y = f(X)
    return accumulator.jvp(y)


def jacobian(f):
    with tf.GradientTape() as tape:
        y = f(X)
    return tape.jacobian(y, W)


DERIVATIVES = {
    "tape": taped,
    "accumulator": accumulated,
    "jacobian": jacobian,
    "gradients": lambda f: tf.gradients(f(X), W)[0],
    "inner function": lambda f: taped(tf.function(f)),
    "loop": lambda f: taped(lambda x: tf.foldl(lambda y, _: f(y), tf.ones([1]), x)),
}


@pytest.mark.filterwarnings("ignore:cannot vectorize")
@pytest.mark.parametrize("derivative", DERIVATIVES.values(), ids=DERIVATIVES)
def test_a_derivative_in_a_trace_warns_unless_the_variable_is_passed(derivative):
    with pytest.warns(RuntimeWarning, match="reads w:0 from its closure"):
        tf.function(lambda: derivative(closing))()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this derivative lacks")
        passing = lambda x: tf.py_function(tf.multiply, [x, W], SCALAR) + W  # noqa: E731
        assert tf.function(lambda: derivative(passing))() == 3


@pytest.mark.filterwarnings("ignore:cannot vectorize")
@pytest.mark.parametrize("transform", [tf.func.jacfwd, tf.func.laplacian])
def test_so_do_the_transforms_that_always_trace(transform):
    with pytest.warns(RuntimeWarning, match="reads w:0 from its closure"):
        transform(lambda w: closing(X) * w)(W)


def test_so_does_one_in_a_watched_tensor():
    with pytest.warns(RuntimeWarning, match="reads a watched tensor"):
        tf.function(lambda: taped(lambda x: tf.py_function(lambda: X * X, [], SCALAR) + x, X))()


def test_a_derivative_that_lacks_nothing_is_silent():
    with warnings.catch_warnings(action="error"):
        assert tf.function(lambda: taped(closing, X))() == 3
        assert tf.function(lambda: taped(lambda x: tf.stop_gradient(closing(x)) + W))() == 1
        assert taped(closing) == taped(tf.function(closing)) == 3
        assert accumulated(tf.function(closing)) == 3
