"""Rows of differing lengths in Keras's models: as ragged tensors, and as masks."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import keras

ROWS = [[1, 2], [3], [4, 5, 6], [2]]


def embedding(**options):
    return keras.layers.Embedding(7, 1, weights=[np.arange(7.0)[:, None]], **options)


def test_ragged_rows_are_never_padded_and_keep_their_targets():
    pooling = keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding(), pooling])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x, means = tf.ragged.constant(ROWS), np.array([[np.mean(row)] for row in ROWS])
    np.testing.assert_allclose(model.predict(x, verbose=0), means)
    assert model.fit(x, means + 2, shuffle=True, verbose=0).history["loss"] == [4]


def test_predict_joins_ragged_results():
    model = keras.Sequential([keras.Input((None,), dtype="int32", ragged=True), embedding()])
    found = model.predict(tf.ragged.constant(ROWS), batch_size=2, verbose=0)
    assert found.to_list() == [[[token] for token in row] for row in ROWS]


def test_other_ops_refuse_a_ragged_tensor():
    with pytest.raises(ValueError, match="to_tensor"):
        keras.ops.sort(tf.ragged.constant(ROWS))


@pytest.mark.parametrize("dtype", [tf.float32, "float32"])
def test_a_cast_that_changes_nothing_keeps_the_mask(dtype):
    x = embedding(mask_zero=True)(np.array([[2, 4, 0]]))
    for other in x, tf.Variable(x), x.numpy(), x.numpy().tolist():
        tf.cast(other, dtype)  # Whatever this caches must not serve the next call.
        assert keras.layers.GlobalAveragePooling1D()(tf.cast(x, dtype)) == 3
