"""A call that fails changes no variable, and its draws are not made again."""

import contextlib

import pytest

import tapeflow as tf


def once(draw):
    return draw()


def in_a_loop(draw):
    return tf.while_loop(lambda i, _: i < 3, lambda i, _: (i + 1, draw()), (0, draw()))[1]


@pytest.mark.parametrize("source", ["global", "generator"])
@pytest.mark.parametrize("form", [once, in_a_loop])
@pytest.mark.parametrize("way", ["function", "asynchronous", "session"])
def test_a_failed_call_does_not_repeat_its_draws(way, form, source):
    count = tf.Variable(0)
    sampler = tf.random if source == "global" else tf.random.Generator.from_seed(1)

    def attempt():
        x = form(lambda: sampler.uniform([], dtype=tf.float64))
        count.assign_add(1)
        return tf.gather([x], tf.cast(x < 0.5, tf.int32))  # Out of range half of the time.

    call = compiled = tf.function(attempt)
    tf.random.set_seed(0)
    if way == "session":
        with tf.Graph().as_default():
            tf.random.set_seed(0)
            result, session = compiled(), tf.compat.v1.Session()
        call = lambda: session.run(result)  # noqa: E731
    scope = tf.experimental.async_scope if way == "asynchronous" else contextlib.nullcontext
    seen = []
    for _ in range(60):
        with contextlib.suppress(tf.errors.InvalidArgumentError), scope():
            seen.append(float(call()))
    assert 15 < len(set(seen)) == len(seen) == int(count) < 45


@pytest.mark.parametrize("form", [once, in_a_loop])
def test_a_call_that_succeeds_leaves_the_state_that_eager_code_does(form):
    first, second = (tf.random.Generator.from_seed(1) for _ in range(2))
    compiled = tf.function(lambda: form(lambda: first.uniform([], 0, 1000, tf.int32)))
    for _ in range(2):
        assert compiled() == form(lambda: second.uniform([], 0, 1000, tf.int32))
    assert first.state.numpy().tolist() == second.state.numpy().tolist()


def test_variables_that_are_made_while_tracing_have_draws_of_their_own():
    made = []

    def draw():
        return tf.random.normal([], dtype=tf.float64)

    @tf.function
    def f():
        if not made:
            made.extend(tf.Variable(draw if i % 2 else draw()) for i in range(5))
        return draw()

    assert len({float(x) for x in [f(), f(), *made]}) == 7


def test_a_variable_may_start_from_what_a_callback_gives():
    made = []

    @tf.function
    def f():
        if not made:
            made.append(tf.Variable(tf.py_function(lambda: [3.0, 4.0], [], tf.float32) * 2))
        return made[0] + 0

    assert f().numpy().tolist() == [6, 8]
