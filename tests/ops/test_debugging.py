"""Printing, assertions, calls back into Python, and the diagnosis of bad numbers."""

import inspect
import sys

import numpy as np
import pytest
from support.derivatives import grad

import tapeflow as tf

Invalid = tf.errors.InvalidArgumentError
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


def unknown_rank(f):
    return tf.function(f, input_signature=[tf.TensorSpec(None)])


all_ways = pytest.mark.parametrize("wrap", [lambda f: f, tf.function, unknown_rank])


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


def root(x):
    return tf.sqrt(x)


ROOT_LINE = f"sqrt at .*test_debugging.py:{inspect.getsourcelines(root)[1] + 1}"


def guarded(x):
    return tf.where(x > 0, root(x), 0.0)


class TestCheckNumerics:
    @pytest.fixture(autouse=True)
    def checking(self):
        grad(tf.sqrt)(tf.constant([1.0, 1.0]))  # Compiled, from another line, before the checks.
        tf.debugging.enable_check_numerics()
        yield
        tf.debugging.disable_check_numerics()

    @all_ways
    def test_names_the_line_of_a_forward_op(self, wrap):
        with pytest.raises(Invalid, match=f"{ROOT_LINE}.* NaN in 1 of 2"):
            wrap(lambda x: tf.exp(root(x - 1)))(tf.constant([0.0, 2.0]))

    @both_ways
    @pytest.mark.parametrize("inner", [lambda f: f, tf.function])
    def test_names_the_forward_line_for_a_gradient(self, wrap, inner):
        with pytest.raises(Invalid, match=f"{ROOT_LINE}.* Inf"):
            wrap(grad(inner(lambda x: tf.exp(root(x * 2)))))(tf.constant([0.0, 2.0]))

    def test_looks_inside_loops(self):
        @tf.function
        def f(x):
            return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, root(x - 1)), (0, x))

        with pytest.raises(Invalid, match=ROOT_LINE):
            f(tf.constant(2.0))

    @both_ways
    def test_warns_of_a_suppressed_product(self, wrap):
        with pytest.warns(RuntimeWarning, match=f"zero-factor.*{ROOT_LINE}"):
            assert wrap(grad(guarded))(tf.constant([0.0, 4.0])).numpy().tolist() == [0, 0.25]

    def test_lets_sound_code_pass_and_can_be_turned_off(self):
        x = tf.constant([[0.0, 200.0], [-200.0, 1.0]])
        assert np.isfinite(grad(tf.function(lambda x: tf.nn.softmax(x) * x))(x)).all()
        tf.debugging.disable_check_numerics()
        assert np.isnan(root(tf.constant([-1.0, 1.0]))[0])


@both_ways
def test_the_zero_factor_rule_can_be_switched_off_and_on(wrap):
    f, x = wrap(grad(guarded)), tf.constant(0.0)
    assert float(f(x)) == 0
    tf.autodiff.set_zero_factor_rule(False)
    try:
        assert np.isnan(f(x))
    finally:
        tf.autodiff.set_zero_factor_rule(True)
    assert float(f(x)) == 0


class TestExplain:
    @both_ways
    @pytest.mark.parametrize(
        ("f", "reason"),
        [
            (lambda x: 2 * tf.stop_gradient(x * x), "stop_gradient"),
            (lambda x: tf.function(lambda x: tf.stop_gradient(x) + 1)(x), "stop_gradient at .*py"),
            (lambda x: 2 * tf.floor(x), "floor.*no derivative"),
            (lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32), "cast.*integer dtype int32"),
            (lambda x: tf.cast(x, tf.int32), "target has the integer dtype"),
            (lambda x: tf.constant(1.0) * 2, "no recorded path"),
        ],
    )
    def test_after_the_gradient_was_none(self, wrap, f, reason):
        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = f(x)
            assert tape.gradient(y, x) is None
            said.append(tape.explain(y, x))

        said = []
        wrap(run)(tf.constant(1.5))
        with pytest.raises(ValueError, match=reason):
            raise ValueError(said[0])

    def test_sources_that_are_not_watched_or_are_connected(self):
        x, n, frozen, w = tf.ones([]), tf.constant(1), tf.Variable(1.0, False), tf.Variable(1.0)
        with tf.GradientTape() as tape:
            y = x * frozen * w
        assert "not watched" in tape.explain(y, x)
        assert "not trainable" in tape.explain(y, frozen)
        assert "integer dtype" in tape.explain(y, n)
        assert "is connected" in tape.explain(y, w)
