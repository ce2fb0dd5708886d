"""IndexedSlices as values of loops and branches, against the same code run eagerly."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tapeflow as tf

ROWS = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)


def slices(rows, shape=(4, 2), dtype=tf.int32):
    return tf.IndexedSlices(rows, tf.range(1, 1 + rows.shape[0], dtype=dtype), shape)


def same_form(flag, rows):
    return tf.cond(flag, lambda: slices(rows), lambda: slices(-rows))


def no_dense_shape(flag, rows):
    return tf.cond(flag, lambda: slices(rows, None), lambda: slices(rows[:1], None, tf.int64))


def other_dense_shapes(flag, rows):
    return tf.cond(flag, lambda: slices(rows), lambda: slices(rows, (5, 2)))


def scaled_in_a_loop(flag, rows):
    found = slices(rows, None)
    for _ in tf.range(2 * tf.cast(flag, tf.int32)):
        found = tf.IndexedSlices(found.values * rows, found.indices)
    return found


def growing_in_a_loop(flag, rows):
    def body(i, found):
        values, indices = tf.concat([found.values, rows], 0), tf.concat([found.indices, [i, 0]], 0)
        return i + 1, tf.IndexedSlices(values, indices, found.dense_shape)

    return tf.while_loop(lambda i, _: flag & (i < 2), body, (0, slices(rows)))[1]


@pytest.mark.parametrize(
    "f", [same_form, no_dense_shape, other_dense_shapes, scaled_in_a_loop, growing_in_a_loop]
)
def test_slices_stay_slices(f):
    def parts(flag, rows):
        with tf.GradientTape() as tape:
            tape.watch(rows)
            found = f(flag, rows)
        shape = [] if found.dense_shape is None else found.dense_shape
        return found.values, found.indices, shape, tape.gradient(found.values, rows)

    traced = tf.function(parts)
    for flag in map(tf.constant, (False, True)):
        for pair in zip(traced(flag, ROWS), parts(flag, tf.constant(ROWS)), strict=True):
            assert_array_equal(*pair)


def used_as_a_tensor(flag, rows):
    return (2 * same_form(flag, rows) + 1)[1:]


def beside_a_tensor(flag, rows):
    first = tf.cond(flag, lambda: slices(rows), lambda: tf.ones([4, 2]))
    return first * tf.cond(flag, lambda: tf.ones([4, 2]), lambda: slices(rows))


def dense_after_a_step(flag, rows):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x + 1), (0, slices(rows)))[1]


def sparse_after_a_step(flag, rows):
    return tf.foldl(lambda _, row: slices(row[None]), rows, tf.ones([4, 2]))


def stacked(flag, rows):
    return tf.map_fn(lambda row: slices(row[None]), rows)


def scanned(flag, rows):
    return tf.scan(lambda total, _: -total, rows, slices(rows))


@pytest.mark.parametrize(
    "f",
    [used_as_a_tensor, beside_a_tensor, dense_after_a_step, sparse_after_a_step, stacked, scanned],
)
def test_slices_serve_as_the_tensor_that_they_stand_for(f):
    traced = tf.function(f)
    assert traced.get_concrete_function(tf.constant(True), ROWS).output_shapes.is_fully_defined()
    for flag in map(tf.constant, (False, True)):
        assert_array_equal(traced(flag, ROWS), f(flag, tf.constant(ROWS)), strict=True)
