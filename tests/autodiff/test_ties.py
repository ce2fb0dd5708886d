"""Where a derivative is zeros, and where it is None. Both follow TensorFlow."""

import numpy as np
import pytest
from support.wrappers import both_ways

import tapeflow as tf
from tapeflow._src.compiler.pipeline import optimize

X = np.array([-1.5, 2.0, 0.5, 7.0], np.float32)
KINKED = {
    "relu": tf.nn.relu,
    "relu6": tf.nn.relu6,
    "leaky_relu": tf.nn.leaky_relu,
    "abs": tf.abs,
    "max_pool": lambda x: tf.nn.max_pool1d(x[None, :, None], 2, 2, "VALID"),
}
UNTIED = {
    "linear": lambda x: 2 * x,
    "maximum": lambda x: tf.maximum(x, 0),
    "clip": lambda x: tf.clip_by_value(x, 0, 1),
    "reduce_max": tf.reduce_max,
}


def taped(f):
    def gradient(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            y = f(*args)
        found = tape.gradient(y, args)
        return found[0] if len(args) == 1 else found

    return gradient


def forward(f):
    def tangent(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = 2 * f(x)
        return accumulator.jvp(y)

    return tangent


def staged(f):
    return tf.function(lambda x: tf.gradients(f(x), x)[0])


def is_zeros(found, like):
    return found is not None and np.array_equal(found, np.zeros_like(like))


@both_ways
@pytest.mark.parametrize("outer", [taped, forward, staged])
@pytest.mark.parametrize("name", [*KINKED, *UNTIED])
def test_second_derivatives(wrap, outer, name):
    found = wrap(outer(taped((KINKED | UNTIED)[name])))(tf.constant(X))
    assert is_zeros(found, X) if name in KINKED else found is None


INSIDE = {
    "eager": lambda f: f,
    "function": tf.function,
    "unknown_size": lambda f: tf.function(f, input_signature=[tf.TensorSpec([None])]),
    "map": lambda f: lambda x: tf.vectorized_map(f, x),
    "map_of_unknown_size": lambda f: INSIDE["unknown_size"](INSIDE["map"](f)),
    "loop": lambda f: tf.function(lambda x: tf.map_fn(f, x)),
    "branch": lambda f: tf.function(lambda x: tf.cond(x[0] < 0, lambda: f(x), lambda: x)),
    "recomputed": tf.recompute_grad,
}


@both_ways
@pytest.mark.parametrize("inside", INSIDE)
def test_a_gradient_penalty_reaches_the_bias(wrap, inside):
    w, b, unused = tf.Variable(2.0), tf.Variable(0.25), tf.Variable(1.0)
    critic = INSIDE[inside](lambda x: tf.nn.relu(x * w + b))

    def gradients(x):
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(taped(critic)(x) ** 2) + tf.stop_gradient(unused)
        return tape.gradient(penalty, [w, b, unused])

    dw, db, none = wrap(gradients)(tf.constant(X))
    assert dw == 12 and is_zeros(db, 0.0) and none is None


@both_ways
def test_the_zeros_are_connected_in_turn(wrap):
    w = tf.Variable(2.0)

    def gradient(x):
        with tf.GradientTape() as tape:
            third = taped(taped(taped(lambda x: tf.nn.relu(w * x))))(x)
        return third, tape.gradient(third, w)

    third, dw = wrap(gradient)(tf.constant(X))
    assert is_zeros(third, X) and is_zeros(dw, 0.0)


def test_a_jacobian_is_zeros_too():
    x = tf.Variable(X)
    with tf.GradientTape() as tape:
        slope = taped(tf.nn.relu)(x)
    assert is_zeros(tape.jacobian(slope, x), np.eye(4))


def looped(body):
    return lambda a, r: tf.while_loop(lambda t, _: t < 5, body, (a, r))[0]


UNREAD = {
    "element": lambda a, r: tf.TensorArray(tf.float32, 2).write(0, a).write(1, r).read(0),
    "stopped": looped(lambda t, r: (t + tf.stop_gradient(r), tf.stop_gradient(r))),
    "unchanged": looped(lambda t, r: (t + 1, r)),
    "captured": lambda a, r: looped(lambda t, u: (t + tf.stop_gradient(r), u))(a, 0.0),
    "other_result": lambda a, r: tf.cond(a > 0, lambda: (a + 1, r + 1), lambda: (a, r))[0],
}


@pytest.mark.parametrize("name", UNREAD)
@pytest.mark.parametrize(
    "ask",
    [
        lambda f: tf.function(taped(f)),
        lambda f: taped(tf.function(f)),
        lambda f: tf.function(lambda *args: tf.gradients(f(*args), list(args))),
    ],
    ids=["tape_inside", "tape_outside", "gradients"],
)
def test_what_enters_traced_control_flow_has_a_gradient(name, ask):
    da, dr = ask(UNREAD[name])(tf.constant(1.0), tf.constant(2.0))
    assert da == 1 and is_zeros(dr, 0.0)


def test_stop_gradient_in_a_branch_still_gives_none():
    f = tf.function(lambda a, r: tf.cond(a > 0, lambda: a + tf.stop_gradient(r), lambda: a))
    assert taped(f)(tf.constant(1.0), tf.constant(2.0))[1] is None


def test_ties_leave_nothing_in_a_compiled_hessian():
    def nodes(activation):
        matrix = np.outer(X, X) + np.eye(4, dtype=np.float32)
        hessian = tf.func.hessian(lambda x: x @ tf.transpose(activation(x @ matrix)))
        graph = tf.function(hessian).get_concrete_function(tf.constant([X])).graph
        return [node.primitive.name for node in optimize(graph).nodes]

    tied, untied = nodes(tf.nn.relu), nodes(lambda x: tf.maximum(x, 0))
    assert "tie" not in tied and 0 < tied.count("contract") == untied.count("contract")


def test_watched_variables_come_in_order_of_creation():
    first, second = tf.Variable(1.0), tf.Variable(2.0)
    with tf.GradientTape() as tape:
        second * 3 + first
    assert list(map(float, tape.watched_variables())) == [1, 2]
