"""Sizes and counts never wrap, and indices are never cut."""

import numpy as np
import pytest

import tapeflow as tf

COUNTS = {
    "shape": lambda x, dtype: tf.shape(x, dtype),
    "size": lambda x, dtype: tf.size(x, dtype),
    "bincount": lambda x, dtype: tf.math.bincount(x, dtype=dtype),
    "count_nonzero": lambda x, dtype: tf.math.count_nonzero(x + 1, dtype=dtype),
    "histogram": lambda x, dtype: tf.histogram_fixed_width(x, [0, 1], 1, dtype),
    "confusion_matrix": lambda x, dtype: tf.math.confusion_matrix(x, x, dtype=dtype),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", COUNTS)
def test_a_count_fits_or_is_refused(name, traced):
    def count(x):
        return COUNTS[name](x, tf.int8)

    if traced:
        count = tf.function(count, input_signature=[tf.TensorSpec([None], tf.int32)])
    assert count(np.zeros(127, np.int32)).numpy().item() == 127
    with pytest.raises(tf.errors.InvalidArgumentError, match="int8 cannot hold"):
        count(np.zeros(128, np.int32))


@pytest.mark.parametrize("name", ["bincount", "histogram", "confusion_matrix"])
def test_a_float_count_does_not_stall(name):
    assert COUNTS[name](np.zeros(4096, np.int32), tf.float16).numpy().item() == 4096


def test_a_size_may_be_rounded_to_a_float():
    assert float(tf.size(tf.zeros([4096]), tf.float16)) == 4096


def test_many_elements_may_have_small_counts():
    assert tf.math.bincount(np.arange(300) % 3, dtype=tf.int8).numpy().tolist() == [100] * 3
    assert tf.math.bincount([0] * 256, dtype=tf.int8, binary_output=True).numpy().tolist() == [1]


@pytest.mark.parametrize(
    "use",
    [
        tf.math.bincount,
        lambda x: tf.math.confusion_matrix(x, [0, 1]),
        lambda x: tf.math.confusion_matrix([0, 1], x),
        lambda x: tf.dynamic_stitch([x], [[10, 20]]),
    ],
)
def test_float_indices_must_be_whole(use):
    np.testing.assert_array_equal(use([1.0, 0.0]), use([1, 0]))
    for bad in 1.5, -0.5, np.nan:
        with pytest.raises(tf.errors.InvalidArgumentError, match="whole"):
            use([bad, 0.0])


def test_the_forms_of_batch_dims():
    table, picks = [[1, 2], [3, 4]], [[1], [0]]
    assert tf.gather(table, [1], axis=1, batch_dims=None).numpy().tolist() == [[2], [4]]
    assert tf.gather_nd(table, picks, batch_dims=tf.constant([1])).numpy().tolist() == [2, 3]
    # TensorFlow ignores batch_dims for an axis of 0, and refuses it for the same axis from the end.
    assert tf.gather(table, picks, axis=0, batch_dims=1).numpy().tolist() == [[[3, 4]], [[1, 2]]]
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.gather(table, picks, axis=-2, batch_dims=1)
