"""Loops of unknown length on XLA, whose lists are tables that grow."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.stablehlo import on_xla

import tapeflow as tf
from tapeflow._src.backends.xla import tables

pytest.importorskip("jaxlib", reason="needs the xla extra")


@pytest.fixture(autouse=True)
def short_tables(monkeypatch):
    monkeypatch.setattr(tables, "_FIRST_MOST", 4)
    monkeypatch.setattr(tables, "_FIRST_OF_LISTS", 2)


def first_power_from_100(x):
    return tf.while_loop(lambda y: y < 100, lambda y: [y * x], [x])[0]


def test_a_table_grows_to_the_length_of_its_loop():
    slope = tf.function(tf.func.grad(first_power_from_100), backend="xla")
    for x, power in ((10.0, 2), (3.0, 5), (1.1, 49), (200.0, 1), (3.0, 5)):
        assert_allclose(slope(tf.constant(x, tf.float64)), power * x ** (power - 1))


def test_second_derivatives_of_examples_that_stop_apart():
    x, powers = np.array([10.0, 200.0, 4.0]), np.array([2, 1, 4])
    curvature = tf.func.grad(tf.func.grad(first_power_from_100))
    found = on_xla(lambda x: tf.vectorized_map(curvature, x), x)
    assert_allclose(found, powers * (powers - 1) * x ** (powers - 2.0))


def test_a_loop_inside_a_loop_and_a_branch():
    def total(x):
        def step(total, scale):
            return total + tf.cond(scale > 0, lambda: first_power_from_100(x * scale), lambda: x)

        return tf.foldl(step, np.array([1.0, -1.0, 4.0]), x * 0)

    assert_allclose(on_xla(tf.func.grad(total), np.array(3.0)), 5 * 3**4 + 1 + 2 * 12 * 4)


def test_a_tensor_array_that_grows_leaves_the_module_with_its_holes():
    @tf.function(backend="xla")
    def squares(count, stride):
        found = tf.TensorArray(tf.int32, 0, dynamic_size=True)
        for i in tf.range(count):
            found = found.write(i * stride, i * i + 1)
        return found.stack()

    assert squares(tf.constant(4), tf.constant(2)).numpy().tolist() == [1, 0, 2, 0, 5, 0, 10]
    with pytest.raises(tf.errors.InvalidArgumentError):
        squares(tf.constant(2), tf.constant(-1))


def test_saved_values_pass_from_a_call_to_its_backward_pass():
    power, x = tf.function(first_power_from_100, backend="xla"), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = power(x)
    assert (float(y), float(tape.gradient(y, x))) == (128, 7 * 64)


def test_a_call_that_outgrows_its_table_updates_variables_once():
    with tf.device("XLA_CPU:0"):
        x = tf.Variable(2.0)
    tf.function(lambda: x.assign_add(tf.func.grad(first_power_from_100)(x.read_value())))()
    assert float(x) == 2 + 7 * 64
