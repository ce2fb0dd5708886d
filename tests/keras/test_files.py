"""Saved models and checkpoints. Those in `files/` were written by TensorFlow: see record.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import keras

RECORD = runpy.run_path(str(Path(__file__).with_name("record.py")))
FILES, TOKENS, TARGETS = RECORD["FILES"], RECORD["TOKENS"], RECORD["TARGETS"]
pytestmark = pytest.mark.filterwarnings("ignore:Layer 'gru")


def from_keras_file(folder):
    return keras.models.load_model(FILES / "mixed.keras")


def saved_again(folder):
    from_keras_file(folder).save(folder / "again.keras")
    return keras.models.load_model(folder / "again.keras")


def from_checkpoint(folder):
    model = RECORD["mixed_model"](keras)
    tf.train.Checkpoint(model=model).read(FILES / "mixed").assert_existing_objects_matched()
    return model


@pytest.mark.parametrize("load", [saved_again, from_checkpoint])
def test_training_goes_on_as_it_does_in_tensorflow(load, tmp_path):
    model, expected = load(tmp_path), np.load(FILES / "mixed.npz")
    np.testing.assert_allclose(model.predict_on_batch(TOKENS), expected["before"], atol=1e-5)
    np.testing.assert_allclose(model.train_on_batch(TOKENS, TARGETS), expected["loss"], 1e-4)
    np.testing.assert_allclose(model.predict_on_batch(TOKENS), expected["after"], atol=1e-4)


class Stack(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [keras.Sequential([keras.layers.Dense(2), keras.layers.Dense(2)])]

    def call(self, x):
        return self.blocks[0](x)


def trainer(wrap):
    model, optimizer = Stack(), keras.optimizers.Adam(0.1)

    @wrap
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones([1, 2])) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step, tf.train.Checkpoint(model=model, optimizer=optimizer)


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["traced", "eager"])
def test_a_checkpoint_waits_for_layers_and_slots_that_are_built_later(wrap, tmp_path):
    step, checkpoint = trainer(wrap)
    step(), step()
    path = checkpoint.save(tmp_path / "run")
    expected = [step(), step(), step()]
    step, checkpoint = trainer(wrap)
    status = checkpoint.restore(path)
    np.testing.assert_allclose([step(), step(), step()], expected, rtol=1e-5)
    status.assert_consumed()


def test_a_model_may_be_the_root_and_a_module_may_gain_a_layer(tmp_path):
    saved, x = Stack(), tf.ones([1, 2])
    expected = saved(x)
    root, holder, module = Stack(), tf.Module(), tf.Module()
    tf.train.Checkpoint(root).read(tf.train.Checkpoint(saved).write(tmp_path / "root"))
    holder.net = saved
    tf.train.Checkpoint(module).read(tf.train.Checkpoint(holder).write(tmp_path / "held"))
    module.net = Stack()
    assert np.array_equal(root(x), expected) and np.array_equal(module.net(x), expected)
