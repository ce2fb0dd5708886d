"""A private Keras `fit`, against DP-SGD written in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapeflow as tf
from tapeflow import keras, privacy

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
Y = np.float32(X[:, :1] > 0)
START = np.float32([[0.5], [-0.25], [1.0]])


def linear(*before, optimizer=None, kind=keras.Sequential):
    model = kind([keras.Input((3,)), *before, keras.layers.Dense(1, use_bias=False)])
    model.layers[-1].set_weights([START])
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    return model


def private(*before, **options):
    model = linear(*before)
    settings = {"delta": 1e-3, "noise_multiplier": 8.0} | options
    return model, privacy.make_private(model, 1.0, **settings)


def test_without_noise_it_descends_along_the_clipped_gradients():
    model = linear(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)))
    privacy.make_private(model, 0.7, delta=1e-3, noise_multiplier=0, chunk_size=3)
    history = model.fit(X, Y, 8, epochs=2, class_weight={0: 1, 1: 2}, verbose=0)
    w = START[:, 0]
    for _ in range(2):
        gradients = 2 * (1 + Y) * (X @ w[:, None] - Y) * X
        w = w - 0.1 * np.minimum(1, 0.7 / np.linalg.norm(gradients, axis=1)) @ gradients / 8
    assert_allclose(model.get_weights()[0][:, 0], w, 1e-5)
    assert history.history == {"epsilon": [np.inf] * 2}


def test_every_step_is_noised_and_divided_by_the_expected_size():
    """With gradients of 0, only noise moves the weights. A tenth of these batches are empty."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3000, use_bias=False)])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    accountant = privacy.make_private(model, 3.0, delta=1e-3, noise_multiplier=5.0)
    (before,) = model.get_weights()
    history = model.fit(0 * X, np.zeros((8, 3000)), 2, epochs=2, steps_per_epoch=20, verbose=0)
    assert np.std(model.get_weights()[0] - before) == pytest.approx(15 / 2 * 40**0.5, rel=0.05)
    assert accountant.history == [(5.0, 0.25, 40)] and int(model.optimizer.iterations) == 40
    assert history.history == {"epsilon": [privacy.epsilon(5.0, 0.25, n, 1e-3) for n in (20, 40)]}


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise InterruptedError


def test_a_budget_holds_across_an_interruption(tmp_path):
    options = {"epochs": 2, "batch_size": 8, "verbose": 0, "validation_data": (X, Y)}
    model, _ = private(epsilon=0.5, noise_multiplier=None)
    with pytest.raises(InterruptedError):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        model.fit(X, Y, callbacks=[backup, Interrupt()], **options)
    model, accountant = private(epsilon=0.5, noise_multiplier=None)
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    logs = model.fit(X, Y, callbacks=[backup], **options).history
    assert sorted(logs) == ["epsilon", "val_loss", "val_mae"]
    assert accountant.steps == 2 and 0.498 < logs["epsilon"][-1] <= 0.5
    with pytest.raises(ValueError, match="epsilon is already"):
        model.fit(X, Y, **options)


def test_files_keep_the_steps_and_a_seeded_run_goes_on_with_new_noise(tmp_path):
    def moved(model):
        before = model.get_weights()[0]
        model.fit(0 * X, Y, 8, verbose=0)
        return model.get_weights()[0] - before

    model, accountant = private(keras.layers.Dropout(0.5), seed=1)
    first = moved(model)
    model.save(tmp_path / "model.keras")
    prefix = tf.train.Checkpoint(model=model).save(tmp_path / "run")
    second = moved(model)
    model.load_weights(tmp_path / "model.keras")
    assert accountant.steps == 2 and not np.allclose(first, second)

    resumed, accountant = private(keras.layers.Dropout(0.5), seed=1)
    tf.train.Checkpoint(model=resumed).restore(prefix)
    assert_allclose(moved(resumed), second, 1e-5)
    assert accountant.steps == 2


@pytest.mark.parametrize("way", ["weights", "model", "checkpoint"])
@pytest.mark.parametrize("own_accountant", [False, True])
def test_steps_that_were_loaded_before_make_private_still_count(tmp_path, way, own_accountant):
    model, accountant = private()
    accountant.step(8.0, 0.5, 3)
    loaded = linear()
    if way == "checkpoint":
        tf.train.Checkpoint(model=loaded).restore(
            tf.train.Checkpoint(model=model).save(tmp_path / "run")
        )
    else:
        model.save(path := tmp_path / "model.keras")
        loaded.load_weights(path)
        loaded = keras.models.load_model(path, compile=False) if way == "model" else loaded
    given = privacy.Accountant()
    given.step(2.0, 0.5)
    options = {"accountant": given} if own_accountant else {}
    found = privacy.make_private(loaded, 1.0, delta=1e-3, epsilon=1.0, **options)
    assert found.steps == 3 + own_accountant and (8.0, 0.5, 3) in found.history


def test_steps_that_no_accountant_knows_are_refused():
    model, _ = private()
    model.optimizer.iterations.assign(1)
    with pytest.raises(ValueError, match="taken 1 steps, but the accountant knows of 0"):
        model.fit(X, Y)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def test_what_would_make_epsilon_false_is_refused():
    model, accountant = private()
    for data in tf.data.Dataset.from_tensor_slices((X, Y)).batch(4), ((X, Y) for _ in range(2)):
        with pytest.raises(TypeError, match="needs its data as arrays"):
            model.fit(data, shuffle=False)
    with pytest.raises(ValueError, match="validation_split"):
        model.fit(X, Y, validation_split=0.25)
    with pytest.raises(TypeError, match="train_on_batch"):
        model.train_on_batch(X, Y)
    assert accountant.steps == 0
    with pytest.raises(ValueError, match="mixes the examples"):
        private(keras.layers.BatchNormalization())[0].fit(X, Y)
    model = linear(kind=OwnStep)
    privacy.make_private(model, 1.0, delta=1e-3, epsilon=1.0)
    with pytest.raises(TypeError, match="train_step"):
        model.fit(X, Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": np.inf}, "max_norm"),
        ({"delta": 1.0}, "delta"),
        ({"accountant": "rdp"}, "accountant"),
        ({"noise_multiplier": 1.0}, "either epsilon or noise_multiplier"),
        ({"model": tf.Module()}, "must be a Keras model"),
    ],
)
def test_bad_arguments(options, message):
    given = {"model": linear(), "max_norm": 1.0, "delta": 1e-3, "epsilon": 1.0} | options
    with pytest.raises((TypeError, ValueError), match=message):
        privacy.make_private(**given)
