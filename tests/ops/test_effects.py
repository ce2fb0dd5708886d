"""Printing, assertions and calls back into Python."""

import sys

import numpy as np
import pytest
from support.derivatives import grad
from support.wrappers import all_ways, both_ways

import tapeflow as tf

Invalid = tf.errors.InvalidArgumentError


class TestPrint:
    @all_ways
    def test_prints_values_in_order_at_every_call(self, wrap, capsys):
        def f(x):
            tf.print("x is", x, {"twice": 2 * x[0]}, "{}", output_stream=sys.stdout)
            tf.print(tf.range(10), x[1], sep="|", end="!", summarize=2)

        f = wrap(f)
        f(tf.constant([1.0, 2.5]))
        f(tf.constant([3.0, 4 / 3]))
        captured = capsys.readouterr()
        assert captured.out == "x is [1 2.5] {'twice': 2} {}\nx is [3 1.33333337] {'twice': 6} {}\n"
        assert captured.err == "[0 1 ... 8 9]|2.5![0 1 ... 8 9]|1.33333337!"

    def test_a_gradient_does_not_print_again(self, capsys):
        @tf.function
        def f(x):
            tf.print("once")
            return tf.sin(x) * x

        grad(grad(f))(tf.constant(1.0))
        assert capsys.readouterr().err == "once\n"

    def test_appends_to_a_file(self, tmp_path):
        for value in (1, 2):
            tf.print(tf.constant([[value], [0]]), output_stream=f"file://{tmp_path}/log")
        assert (tmp_path / "log").read_text() == "[[1]\n [0]]\n[[2]\n [0]]\n"
        with pytest.raises(ValueError, match="output_stream"):
            tf.print(1, output_stream="nowhere")


@all_ways
@pytest.mark.parametrize(
    ("assertion", "good", "bad"),
    [
        (lambda x, **m: tf.debugging.assert_equal(x, 1, **m), 1, 2),
        (lambda x, **m: tf.debugging.assert_greater(x, 0.5, **m), 1, 0.5),
        (lambda x, **m: tf.debugging.assert_greater_equal(x, 0.5, **m), 0.5, 0),
        (lambda x, **m: tf.debugging.assert_less(x, 2, **m), 1, 2),
        (lambda x, **m: tf.debugging.assert_less_equal(x, 2, **m), 2, 3),
        (lambda x, **m: tf.debugging.assert_near(x, 1, **m), 1 + 1e-6, 1.001),
        (lambda x, **m: tf.debugging.assert_near(x, 1, atol=0.1, **m), 1.05, 1.2),
        (tf.debugging.assert_positive, 1, 0),
        (tf.debugging.assert_non_negative, 0, np.nan),
        (tf.debugging.assert_all_finite, 0, np.inf),
        (tf.debugging.check_numerics, 0, np.nan),
        (lambda x, message: tf.Assert(x[1] > 0, [message, x]), 1, -1),
    ],
)
def test_assertions_run_though_nothing_uses_them(wrap, assertion, good, bad):
    def f(x):
        assertion(x, message="the {cause}")
        return x

    f = wrap(f)
    f(tf.constant([1.0, good]))
    with pytest.raises(Invalid, match="the {cause}"):
        f(tf.constant([1.0, bad]))


@all_ways
def test_assert_rank(wrap):
    f = wrap(lambda x: tf.debugging.assert_rank(x, 1, "the cause"))
    f(tf.ones([2]))
    with pytest.raises(ValueError, match="the cause"):
        f(tf.ones([2, 2]))


def test_an_assertion_sees_every_example_of_a_map():
    def f(x):
        tf.debugging.assert_positive(x)
        return x

    tf.vectorized_map(f, tf.constant([1.0, 2.0]))
    with pytest.raises(Invalid, match="-2"):
        tf.vectorized_map(f, tf.constant([1.0, -2.0]))


@both_ways
def test_check_numerics_checks_the_gradient_too(wrap):
    f = wrap(grad(lambda x: tf.sqrt(tf.debugging.check_numerics(x, "here"))))
    assert float(f(tf.constant(4.0))) == 0.25
    with pytest.raises(Invalid, match="in a gradient. here"):
        f(tf.constant(0.0))


class TestCallbacks:
    @all_ways
    def test_numpy_function_gives_results_of_any_shape(self, wrap):
        def positives(x):
            assert type(x) is np.ndarray
            return x[x > 0], np.int64((x > 0).sum())

        def f(x):
            kept, count = tf.numpy_function(positives, [x], [tf.float32, tf.int64])
            return tf.reduce_sum(kept) / tf.cast(count, tf.float32)

        f = wrap(f)
        assert [float(f(tf.constant(x))) for x in ([1.0, -2, 3], [5.0, -1, -1])] == [2, 5]

    @both_ways
    def test_a_call_without_results_still_runs(self, wrap):
        seen = []
        f = wrap(lambda x: tf.numpy_function(seen.append, [x], []))
        f(tf.constant(b"a"))
        f(tf.constant(b"b"))
        assert seen == [b"a", b"b"]

    @both_ways
    def test_py_function_is_differentiable_and_numpy_function_is_not(self, wrap):
        @tf.py_function(Tout=tf.float32)
        def power(x):
            return x**3 if x > 0 else -x

        x = tf.constant(2.0)
        assert float(grad(wrap(power))(x)) == 12
        assert float(wrap(grad(grad(power)))(x + 1)) == 18
        assert grad(wrap(lambda x: tf.numpy_function(np.sin, [x], tf.float32)))(x) is None

    @both_ways
    def test_results_must_match_their_declaration(self, wrap):
        with pytest.raises(Invalid, match="float64.*Tout says int32"):
            wrap(lambda: tf.numpy_function(lambda: np.zeros(2), [], tf.int32))()
        with pytest.raises(Invalid, match="2 values, but Tout lists 1"):
            wrap(lambda: tf.py_function(lambda: (1, 2), [], [tf.int32]))()

    def test_a_map_falls_back_to_a_loop_with_one_warning(self):
        def f(row):
            return tf.reshape(tf.numpy_function(np.cumsum, [row], tf.float64), [2])

        with pytest.warns(RuntimeWarning, match="cumsum") as caught:
            result = tf.vectorized_map(f, np.array([[1.0, 2], [3, 4]]))
        assert len(caught) == 1 and result.numpy().tolist() == [[1, 3], [3, 7]]


@pytest.mark.parametrize("known", [True, False])
def test_assert_shapes_ties_sizes_together(known):
    def fitting(x, w):
        tf.debugging.assert_shapes([(x, (..., "D")), (w, ("D", 2)), (1.0, ())], message="Layer")

    specs = [tf.TensorSpec([None] * rank) for rank in (3, 2)]
    run = fitting if known else tf.function(fitting, specs)
    run(tf.ones([4, 5, 3]), tf.ones([3, 2]))
    for shape in ([5, 2], [3, 3]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Layer"):
            run(tf.ones([4, 5, 3]), tf.ones(shape))


def test_assertions_of_dtypes_and_of_negative_numbers():
    tf.debugging.assert_type([1.0], tf.float32)
    tf.debugging.assert_non_positive([-1, 0])
    with pytest.raises(TypeError, match="float64"):
        tf.debugging.assert_type(tf.ones([]), tf.float64)
    with pytest.raises(tf.errors.InvalidArgumentError, match="x < 0"):
        tf.debugging.assert_negative([-1, 0])


def test_comparisons_of_ragged_tensors_can_be_asserted():
    rows = tf.ragged.constant([[1, 2], [], [3]])
    tf.assert_equal(rows, rows)
    with pytest.raises(tf.errors.InvalidArgumentError, match="x < y"):
        tf.assert_less(rows, 3)
