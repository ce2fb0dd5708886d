"""The back end's core ops, random draws and recurrent loops, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.stats

import tapeflow as tf
from tapeflow import keras

ops = keras.ops
X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)


def with_unknown_sizes(function, x):
    return tf.function(function, [tf.TensorSpec([None] * x.ndim, x.dtype)])(x)


def test_python_numbers_lose_no_digits_and_arrays_are_cast():
    assert float(ops.convert_to_tensor(0.1, "float64")) == 0.1
    assert ops.convert_to_tensor([1.9, -1.9], "int32").numpy().tolist() == [1, -1]
    assert ops.convert_to_tensor([keras.Variable(1.0), 2]).numpy().tolist() == [1, 2]
    assert ops.convert_to_tensor(np.float64([0, 2]), "bool").numpy().tolist() == [False, True]


def test_a_scan_gives_rows_of_another_kind_than_its_carry():
    def scanned(x):
        return ops.scan(lambda total, row: (total + ops.sum(row), {"row": row > total}), 0.0, x)

    total, rows = with_unknown_sizes(scanned, X[0])
    before = np.cumsum(X[0].sum(1)) - X[0].sum(1)
    np.testing.assert_allclose(total, X[0].sum(), rtol=1e-5)
    assert np.array_equal(rows["row"], X[0] > before[:, None])


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_keeps_the_order_of_its_operands(reverse):
    matrices = X[0, :, :2, None] + X[1, :, None, :2]
    ordered = matrices[::-1] if reverse else matrices
    products = np.stack([np.linalg.multi_dot([np.eye(2), *ordered[: i + 1]]) for i in range(5)])
    found = ops.associative_scan(ops.matmul, matrices, reverse)
    np.testing.assert_allclose(found, products[::-1] if reverse else products, 1e-4, 1e-5)


def test_updates_of_parts():
    expected = X[0].copy()
    expected[3:, 1:] = 7
    found = with_unknown_sizes(lambda x: ops.slice_update(x, [4, 1], np.full([2, 2], 7.0)), X[0])
    assert np.array_equal(found, expected)
    scaled = ops.scatter_update(np.ones([3], "f"), [[2], [0], [2]], [2.0, 5.0, 3.0], "mul")
    assert scaled.numpy().tolist() == [5, 1, 6]


def test_a_layer_without_a_shape_rule_is_traced_for_one():
    class Twice(keras.layers.Layer):
        def call(self, x):
            return {"both": tf.concat([x, x], -1), "best": tf.argmax(x, -1)}

    outputs = Twice()(keras.Input((None, 3)))
    assert outputs["both"].shape == (None, None, 6) and outputs["best"].dtype == "int64"


@pytest.mark.parametrize("count", [1, 6, 1000])
def test_binomial_draws_have_the_right_distribution(count):
    draws = keras.random.binomial([4000], count, 0.3, seed=1).numpy()
    values = np.arange(count + 1)
    found = np.searchsorted(np.sort(draws), values, "right") / len(draws)
    assert np.abs(found - scipy.stats.binom.cdf(values, count, 0.3)).max() < 0.03


def test_dropout_draws_anew_in_each_call_of_a_trace():
    drop = tf.function(lambda x, layer=keras.layers.Dropout(0.25, seed=1): layer(x, training=True))  # noqa: B008
    first, second = (drop(tf.ones([4000])).numpy() for _ in range(2))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert abs(np.mean((first == 0) & (second == 0)) - 1 / 16) < 0.02


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_loops_for_keras_cells_agree_with_the_cells(kind):
    options = {"return_sequences": True, "go_backwards": True, "bias_initializer": "random_normal"}
    layer = getattr(keras.layers, kind)(2, **options)
    found = tf.function(layer)(X)
    states, expected = layer.get_initial_state(2), []
    for step in reversed(range(5)):
        output, states = layer.cell(X[:, step], states)
        expected.append(output)
    np.testing.assert_allclose(found, np.stack(expected, 1), atol=1e-5)


def test_integer_inputs_do_not_round_the_weights_of_a_recurrent_layer():
    layer, x = keras.layers.LSTM(2), np.int32(X * 2)
    np.testing.assert_allclose(layer(x), layer(np.float32(x)), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Layer 'rnn")
@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("zeros", [False, True])
def test_a_masked_step_keeps_the_state_and_repeats_or_zeroes_the_output(unroll, zeros):
    class Sum(keras.layers.Layer):
        state_size = 3

        def call(self, x, states):
            return -(states[0] + x), [states[0] + x]

    mask = np.array([[0, 1, 0, 1, 1], [1, 1, 0, 0, 0]], bool)
    layer = keras.layers.RNN(Sum(), True, True, unroll=unroll, zero_output_for_mask=zeros)
    outputs, state = tf.function(layer)(X, mask=mask)
    sums = np.cumsum(X * mask[..., None], 1)
    np.testing.assert_allclose(outputs, -sums * mask[..., None] if zeros else -sums, atol=1e-6)
    np.testing.assert_allclose(state, sums[:, -1], atol=1e-6)
