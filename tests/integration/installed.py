"""What a package must be able to do with only its required dependencies."""

import importlib.util
import pathlib
import pkgutil
import tempfile

import numpy as np

import tapeflow as tf
from tapeflow._src.exports.table import KERAS_MODULES

for module in pkgutil.iter_modules(tf.__path__):
    if f"tapeflow.{module.name}" not in KERAS_MODULES:
        importlib.import_module(f"tapeflow.{module.name}")
assert importlib.util.find_spec("keras_tapeflow.src")
assert (pathlib.Path(tf.__file__).parent / "py.typed").exists()

rng = np.random.default_rng(0)
x, v = rng.normal(size=(2, 40, 5))
truth = rng.normal(size=(5, 1))
w = tf.Variable(np.zeros((5, 1)))


def loss(rows):
    return tf.reduce_mean(tf.square(rows @ w - rows @ truth))


@tf.function
def train(rows):
    for _ in tf.range(500):
        with tf.GradientTape() as tape:
            value = loss(rows)
        w.assign_sub(0.2 * tape.gradient(value, w))


train(tf.constant(x))
np.testing.assert_allclose(w.numpy(), truth, atol=1e-8)

with tf.autodiff.ForwardAccumulator(w, tf.constant(truth)) as accumulator:
    with tf.GradientTape() as tape:
        value = loss(tf.constant(x))
    gradient = tape.gradient(value, w)
np.testing.assert_allclose(accumulator.jvp(gradient), 2 * x.T @ x @ truth / len(x))

norms = tf.vectorized_map(tf.norm, tf.constant(v))
np.testing.assert_allclose(norms, np.linalg.norm(v, axis=1))
np.testing.assert_allclose(tf.linalg.solve(x.T @ x, x.T @ x @ truth), truth)

with tempfile.TemporaryDirectory() as folder:
    restored = tf.Variable(np.zeros((5, 1)))
    path = tf.train.Checkpoint(w=w).save(pathlib.Path(folder, "weights"))
    tf.train.Checkpoint(w=restored).restore(path).assert_consumed()
    np.testing.assert_array_equal(restored.numpy(), w.numpy())
print("tapeflow works from", pathlib.Path(tf.__file__).parent)
