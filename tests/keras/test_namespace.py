"""`tf.keras` starts Keras on our back end, or says why it cannot."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tapeflow as tf


def failure(code, **variables):
    command = [sys.executable, "-c", f"import sys, types, tapeflow as tf\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    return done.stderr.splitlines()[-1] if done.returncode else None


def test_every_form_of_import_gives_keras_own_modules():
    code = """
assert "keras" not in sys.modules and "keras" not in dir(tf)
from tapeflow.keras.layers import Dense
import tapeflow.keras.applications.mobilenet_v2 as mobilenet
from tapeflow.losses import Huber
import keras
assert keras.backend.backend() == "tapeflow" and "tensorflow" not in sys.modules
assert Dense is keras.layers.Dense and Huber is tf.keras.losses.Huber
assert mobilenet is keras.applications.mobilenet_v2
assert all(m.__name__.startswith("keras") for n, m in sys.modules.items() if "tapeflow.keras" in n)
"""
    assert failure(code, KERAS_BACKEND="tensorflow") is None


def test_the_short_names_are_those_of_tensorflow():
    assert tf.losses is tf.keras.losses and tf.metrics is tf.keras.metrics
    assert tf.initializers is tf.keras.initializers
    assert tf.losses.MSE is tf.losses.mse and tf.keras.preprocessing.sequence.pad_sequences


def test_keras_on_another_back_end_is_named():
    code = """
backend = types.SimpleNamespace(backend=lambda: "jax")
sys.modules["keras"] = types.SimpleNamespace(backend=backend)
tf.losses
"""
    assert "already imported on its jax back end" in failure(code)


@pytest.mark.parametrize("answer", ["raise metadata.PackageNotFoundError", "return '3.9.2'"])
def test_a_missing_or_old_keras_says_what_to_install(answer):
    code = f"""
from importlib import metadata
def version(name): {answer}
metadata.version = version
tf.keras
"""
    assert "pip install 'tapeflow[keras]'" in failure(code)


def test_an_optimizer_that_only_keras_has_is_pointed_to():
    with pytest.raises(AttributeError, match=r"tf\.keras\.optimizers"):
        tf.optimizers.RMSprop()


def test_one_seed_decides_keras_our_random_ops_and_datasets():
    def draws(seed):
        tf.keras.utils.set_random_seed(seed)
        order = tf.data.Dataset.range(20).shuffle(20).batch(20).get_single_element()
        return [
            x.numpy().tolist() for x in (tf.keras.random.normal([2]), tf.random.normal([2]), order)
        ]

    assert draws(1) == draws(1)
    assert all(a != b for a, b in zip(draws(1), draws(2), strict=True))


def test_the_old_functions_keep_their_own_defaults_and_edges():
    old, x = tf.keras.backend, np.array([[-1, 4, 9], [1, 0, -4]], np.float32)
    variable = tf.Variable(0.0)
    old.set_value(variable, 2)
    for found, expected in [
        (old.sqrt(x), [[0, 2, 3], [1, 0, 0]]),
        (old.mean(x > 0, axis=-1), [2 / 3, 1 / 3]),
        (old.argmax(x), [2, 0]),
        (old.clip(x, None, 1), np.minimum(x, 1)),
        (old.clip(x, 2, 1), np.full_like(x, 2)),
        (old.concatenate([x, x]), np.hstack([x, x])),
        (old.batch_flatten(old.expand_dims(x)), x),
        (old.dot(x, old.transpose(x)), x @ x.T),
        (old.get_value(variable), 2),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_the_old_crossentropies_take_their_output_as_it_is():
    old, z, y = tf.keras.backend, np.float32([[2, -1, 0.5]]), np.float32([[0, 1, 0]])
    p, head = 1 / (1 + np.exp(-z)), tf.keras.activations.sigmoid(z)
    rows = np.tile(z, (2, 2, 1))
    loss = np.log(np.exp(z).sum()) - z[0]
    for found, expected in [
        (old.categorical_crossentropy(y, head), [-np.log(p[0, 1] / p.sum())]),
        (old.binary_crossentropy(y, head, from_logits=True), np.log1p(np.exp(p)) - y * p),
        (old.binary_crossentropy([1], tf.keras.activations.sigmoid([-30.0])), [-np.log(2e-7)]),
        (old.sparse_categorical_crossentropy([1], head), [-np.log(p[0, 1] / p.sum())]),
        (
            old.sparse_categorical_crossentropy([0, -1, 2, 1], rows, True, ignore_class=-1),
            [[loss[0], 0], [loss[2], loss[1]]],
        ),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_images_from_a_directory_stay_with_their_labels(tmp_path):
    for level in range(6):
        folder = tmp_path / ["even", "odd"][level % 2]
        folder.mkdir(exist_ok=True)
        Image.new("L", (4, 3), level).save(folder / f"{level}.png")
    parts = tf.keras.utils.image_dataset_from_directory(
        tmp_path, image_size=2, validation_split=0.34, subset="both", seed=0, verbose=False
    )
    (x, y), (held_x, held_y) = (part.get_single_element() for part in parts)
    assert parts[0].class_names == ["even", "odd"] and x.shape == [4, 2, 2, 3]
    levels = np.rint(np.concatenate([x, held_x])[:, 0, 0, 0])
    assert sorted(levels) == list(range(6))
    assert np.array_equal(levels % 2, np.concatenate([y, held_y]))
    with pytest.raises(ValueError, match="color_mode"):
        tf.keras.utils.image_dataset_from_directory(tmp_path, color_mode="cmyk")


def test_each_window_of_a_series_has_the_target_of_its_first_step():
    series, make = np.arange(12), tf.keras.utils.timeseries_dataset_from_array
    x, y = make(series, -series, 3, 3, 2, start_index=1).get_single_element()
    assert x.numpy().tolist() == [[1, 3, 5], [4, 6, 8], [7, 9, 11]]
    assert y.numpy().tolist() == [-1, -4, -7]
    with pytest.raises(ValueError, match="positive"):
        make(series, None, 0)
