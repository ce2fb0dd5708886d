"""Finding the op that made a bad number, and the rule that hides one."""

import inspect

import numpy as np
import pytest
from support.derivatives import grad
from support.wrappers import all_ways, both_ways

import tapeflow as tf

Invalid = tf.errors.InvalidArgumentError


def root(x):
    return tf.sqrt(x)


ROOT_LINE = f"sqrt at .*test_check_numerics.py:{inspect.getsourcelines(root)[1] + 1}"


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
