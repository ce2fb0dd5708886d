"""Batches whose shapes keep changing share a trace, and train as they do eagerly."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import keras

layers = keras.layers
SHAPES = [(4, 5), (4, 6), (4, 7), (4, 8), (4, 9), (4, 3), (3, 17), (1, 4), (5, 5), (4, 6), (2, 11)]


def recurrent(x):
    return layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)


def attention(x):
    return layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))


def convolution(x):
    x = layers.Conv1D(3, 3, strides=2, padding="same")(layers.Lambda(lambda x: 1 * x)(x))
    return layers.BatchNormalization()(x)


def flattened(x):
    """Only works on sizes that are known."""
    return layers.Lambda(lambda x: x / x.shape[1], output_shape=(None, 4))(x)


def model_with(middle, **options):
    """Also returns a list that gets the shape of the batch in each trace."""
    keras.utils.set_random_seed(0)
    tokens, traces = keras.Input((None,), dtype="int32"), []
    x = middle(layers.Embedding(7, 4, mask_zero=middle in (recurrent, attention))(tokens))
    model = keras.Model(tokens, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    step = model.train_step
    model.train_step = lambda data: traces.append(tuple(data[0].shape)) or step(data)
    return model, traces


def batches():
    rng = np.random.default_rng(0)
    for rows, length in SHAPES:
        tokens = rng.integers(1, 7, (rows, length), np.int32)
        tokens[0, -2:] = 0
        yield tokens, rng.integers(3, size=rows)


def assert_trains_as_eagerly(middle):
    (model, traces), (eager, _) = model_with(middle), model_with(middle, run_eagerly=True)
    options = {"steps_per_epoch": len(SHAPES), "shuffle": False, "verbose": 0}
    found, expected = (one.fit(batches(), **options).history for one in (model, eager))
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-5)
    assert found["accuracy"] == expected["accuracy"]
    for mine, theirs in zip(model.get_weights(), eager.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)
    for x, _ in batches():
        np.testing.assert_allclose(model.predict_on_batch(x), eager(x), atol=1e-5)
    return list(dict.fromkeys(traces))


@pytest.mark.parametrize("middle", [recurrent, attention, convolution])
@pytest.mark.filterwarnings("error:.*keeps retracing")
def test_later_shapes_share_a_trace(middle):
    assert assert_trains_as_eagerly(middle) == [*SHAPES[:4], (4, None), (None, None)]


def test_a_model_that_needs_its_sizes_is_traced_for_each_and_told_why():
    with pytest.warns(RuntimeWarning, match="keeps retracing.*with unknown ones it raised"):
        traces = assert_trains_as_eagerly(flattened)
    assert traces == [*SHAPES[:4], (4, None), *SHAPES[4:9], SHAPES[10]]


def test_a_bad_batch_does_not_end_the_sharing():
    model, traces = model_with(convolution)
    first, *_ = data = list(batches())
    for batch in data[:4]:
        model.train_on_batch(*batch)
    with pytest.raises(ValueError, match="shape"):
        model.train_on_batch(first[0][..., None, None], first[1])
    model.train_on_batch(*data[4])
    assert traces[-1] == (4, None)


def test_sparse_batches_of_many_sizes_share_a_trace():
    model = keras.Sequential([keras.Input((6,), sparse=True), layers.Dense(2)])
    traces, step = [], model.predict_step
    model.predict_step = lambda data: traces.append(None) or step(data)
    kernel, bias = model.get_weights()
    for rows in range(2, 14):
        x = np.eye(rows, 6, dtype=np.float32)
        found = model.predict_on_batch(tf.sparse.from_dense(x))
        np.testing.assert_allclose(found, x @ kernel + bias, atol=1e-6)
    assert len(traces) <= 6
