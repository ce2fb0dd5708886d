"""Control dependencies that are asked for inside a loop, a branch or a function."""

import pytest

import tapeflow as tf

v1 = tf.compat.v1
CONSTRUCTS = {
    "cond": lambda step, n: tf.cond(n < 1, lambda: step(n), lambda: n),
    "loop": lambda step, n: tf.while_loop(lambda i: i < 3, lambda i: [step(i)], [n]),
    "nested": lambda step, n: tf.map_fn(
        lambda i: tf.cond(i < 1, lambda: step(i), lambda: i), n[None]
    ),
    "function": lambda step, n: tf.function(step)(n),
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_an_outer_operation_runs_once_with_the_construct_and_with_nothing_else(name):
    with tf.Graph().as_default(), v1.Session() as session:
        count, n = tf.Variable(0), v1.placeholder(tf.int32, [])
        bump = count.assign_add(1)

        def step(i):
            with tf.control_dependencies([bump, i + 2]):
                return i + 1

        out, other = CONSTRUCTS[name](step, n), n * 2
        session.run(count.initializer)
        session.run(other, {n: 0})
        assert session.run(count) == 0
        session.run(out, {n: 0})
        assert session.run(count) == 1
