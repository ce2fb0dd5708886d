"""The namespace `tf.autograph`."""

import pytest

import tapeflow as tf
from tapeflow.autograph.experimental import do_not_convert, set_loop_options


def magnitude(x):
    return x if x > 0 else -x


@pytest.mark.parametrize("decorate", [do_not_convert, do_not_convert()])
def test_do_not_convert_reaches_the_functions_that_are_called(decorate):
    assert tf.function(lambda x: magnitude(x))(tf.constant(-2)) == 2
    plain = decorate(lambda x: magnitude(x))
    assert plain(-2) == 2
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(plain)(tf.constant(-2))


def test_a_shape_invariant_lets_a_tensor_grow():
    @tf.function
    def squares(n):
        found = tf.zeros([0], tf.int32)
        for i in tf.range(n):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(found, tf.TensorShape([None]))]
            )
            if i == 1:
                continue
            found = tf.concat([found, [i * i]], 0)
        return found

    assert squares(tf.constant(4)).numpy().tolist() == [0, 4, 9]


def doubled_while(xs, limit):
    x = xs[0]
    while x < 100:
        set_loop_options(maximum_iterations=limit)
        x *= 2
    return x


def doubled_for(xs, limit):
    x = xs[0]
    for _ in xs:
        set_loop_options(maximum_iterations=limit, parallel_iterations=1)
        x *= 2
    return x


def doubled_until_break(xs, limit):
    x = xs[0]
    while True:
        set_loop_options(maximum_iterations=limit)
        x *= 2
        if x >= 100:
            break
    return x


@pytest.mark.parametrize("loop", [doubled_while, doubled_for, doubled_until_break])
def test_maximum_iterations_ends_a_traced_loop_only(loop):
    xs, compiled = tf.ones([7]), tf.function(loop)
    assert [float(compiled(xs, tf.constant(n))) for n in (1, 3, 50)] == [2, 8, 128]
    assert loop(xs, 3) == 128


def test_options_that_no_loop_would_get_are_refused():
    with pytest.raises(ValueError, match="start of a loop"):
        tf.function(lambda: set_loop_options(maximum_iterations=1))()


def test_to_code_and_verbosity_show_the_conversion(capsys):
    def positive_part(x):
        return x if x > 0 else 0 * x

    code = tf.autograph.to_code(compiled := tf.function(positive_part))
    assert code.startswith("def positive_part(x)") and " if " not in code
    tf.autograph.set_verbosity(1, alsologtostdout=True)
    try:
        compiled(tf.constant(1))
    finally:
        tf.autograph.set_verbosity(0)
    assert "positive_part in" in capsys.readouterr().out
