"""Reads a checkpoint that TensorFlow 2.22 wrote, by names and by objects."""

from pathlib import Path

import numpy as np


def run(tf):
    path = tf.train.latest_checkpoint(str(Path(__file__).with_suffix("")))
    model = tf.Module()
    model.layers = [tf.Module(), tf.Module()]
    for layer, shape in zip(model.layers, [(3, 4), (4, 2)], strict=True):
        layer.kernel = tf.Variable(tf.zeros(shape))
    step = tf.Variable(0, dtype=tf.int64)
    tf.train.Checkpoint(model=model, step=step).restore(path).assert_consumed()
    reader = tf.train.load_checkpoint(path)
    return {
        "product": (model.layers[0].kernel @ model.layers[1].kernel).numpy(),
        "step": step.numpy(),
        "by_name": reader.get_tensor("model/layers/1/kernel/.ATTRIBUTES/VARIABLE_VALUE"),
        "count": np.int64(len(tf.train.list_variables(path))),
    }
