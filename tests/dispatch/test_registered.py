"""Conversions that are registered for a class."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.dispatch import registered


@pytest.fixture
def box():
    class Box:
        def __init__(self, value):
            self.value = value

    before = list(registered.conversions)
    tf.register_tensor_conversion_function(Box, lambda x, dtype, name, as_ref: tf.identity(x.value))
    yield Box
    registered.conversions[:] = before


def test_ops_read_the_object_at_every_call_and_gradients_flow(box):
    class Subclass(box):
        pass

    item = Subclass(None)
    for size in (1, 2, 3):
        item.value = size
        assert tf.zeros([item]).shape == [size] and tf.add(item, 1) == size + 1
    v = tf.Variable(3.0)
    with tf.GradientTape() as tape:
        y = tf.function(lambda x: v * x)(box(v)) + tf.reduce_sum([box(v), 1.0])
    assert tape.gradient(y, v) == 7


def test_functions_are_tried_by_priority_until_one_answers(box):
    tf.register_tensor_conversion_function(box, lambda x, **_: tf.constant(-1), priority=200)
    tf.register_tensor_conversion_function(
        box, lambda x, **_: tf.constant(9) if x.value == 0 else NotImplemented, priority=0
    )
    assert [int(tf.convert_to_tensor(box(n))) for n in (0, 1)] == [9, 1]
    with pytest.raises(TypeError, match="float32"):
        tf.convert_to_tensor(box(1), tf.float32)


@pytest.mark.parametrize("cls", [int, list, object, np.ndarray, np.float32, tf.Variable, "Box"])
def test_built_in_conversions_cannot_be_replaced(cls):
    with pytest.raises(TypeError):
        tf.register_tensor_conversion_function(cls, lambda x, **_: tf.constant(0))
