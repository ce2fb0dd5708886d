"""Batches whose shapes keep changing train as they do eagerly."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import keras

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps retracing", "ignore:.*support masking")

layers = keras.layers
SHAPES = [(4, 5), (4, 6), (4, 7), (4, 8), (4, 9), (4, 3), (3, 17), (1, 4), (5, 5), (4, 6), (2, 11)]


def recurrent(x):
    return layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)


def attention(x):
    return layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))


def convolution(x):
    x = layers.Conv1D(3, 3, strides=2, padding="same")(x)
    return layers.BatchNormalization()(x)


def at_each_step(x):
    """At a length of None, Keras would take the size of the batch for it."""
    return layers.TimeDistributed(layers.Dense(2))(x)


def model_with(middle, **options):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32")
    x = middle(layers.Embedding(7, 4, mask_zero=middle in (recurrent, attention))(tokens))
    model = keras.Model(tokens, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def batches():
    rng = np.random.default_rng(0)
    for rows, length in SHAPES:
        tokens = rng.integers(1, 7, (rows, length), np.int32)
        tokens[0, -2:] = 0
        yield tokens, rng.integers(3, size=rows)


def assert_trains_as_eagerly(model, middle):
    eager = model_with(middle, run_eagerly=True)
    options = {"steps_per_epoch": len(SHAPES), "shuffle": False, "verbose": 0}
    found, expected = (one.fit(batches(), **options).history for one in (model, eager))
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-5)
    assert found["accuracy"] == expected["accuracy"]
    for mine, theirs in zip(model.get_weights(), eager.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


def test_each_step_knows_its_sizes():
    assert_trains_as_eagerly(model_with(at_each_step), at_each_step)


def test_the_loss_of_each_output_weighs_batches_by_their_size():
    x = keras.Input((1,))
    model = keras.Model(x, {name: layers.Identity(name=name)(x) for name in "ab"})
    model.compile(loss={"a": "mse", "b": "mse"})
    for count in range(33, 40):
        x, y = np.float32(np.arange(count)[:, None] >= 32), np.zeros((count, 1))
        scores = model.evaluate(x, {"a": y, "b": y}, verbose=0, return_dict=True)
        assert scores["a_loss"] == pytest.approx(x.mean())


@pytest.mark.parametrize("middle", [recurrent, attention, convolution])
def test_a_step_may_ask_for_one_trace(middle):
    model, traces = model_with(middle, run_eagerly=True), []
    step = model.train_step
    model.train_step = tf.function(
        lambda data: traces.append(tuple(data[0].shape)) or step(data), reduce_retracing=True
    )
    assert_trains_as_eagerly(model, middle)
    assert list(dict.fromkeys(traces)) == [SHAPES[0], (4, None), (None, None)]
