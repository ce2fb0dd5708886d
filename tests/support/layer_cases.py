"""Small uses of layers and optimizers that run on tapeflow and on TensorFlow alike.

Run this file with TensorFlow and tf_keras installed to record tests/support/layer_cases.json.
"""

import json
import os
from pathlib import Path

import numpy as np

RECORD = Path(__file__).parent / "layer_cases.json"


def draw(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def losses(v1, x):
    labels, weights = np.eye(4, dtype=np.float32)[[0, 3, 1]], np.float32([2, 0, 0.5])
    return [
        v1.losses.softmax_cross_entropy(labels, x, weights, 0.1, reduction=reduction)
        for reduction in sorted(v1.losses.Reduction.all())
    ]


def rnn(v1, cell, x, **kwargs):
    return v1.nn.dynamic_rnn(cell, x, [3, 0, 1], dtype=x.dtype, **kwargs)


# The shape of the input, and a function of (tf.compat.v1, input).
VERSION_1 = {
    "dense": ((2, 2, 3), lambda v1, x: v1.layers.dense(x, 2, "tanh")),
    "conv_same": ((1, 4, 5, 2), lambda v1, x: v1.layers.Conv2D(2, (2, 3), 2, "same")(x)),
    "conv_dilated": ((1, 5, 5, 1), lambda v1, x: v1.layers.Conv2D(2, 2, dilation_rate=2)(x)),
    "pool": ((1, 5, 3, 2), lambda v1, x: v1.layers.MaxPooling2D(2, 2, "same")(x)),
    "flatten": ((1, 2, 2, 3), lambda v1, x: v1.layers.flatten(x, data_format="channels_first")),
    "lstm": ((3, 3, 2), lambda v1, x: rnn(v1, v1.nn.rnn_cell.BasicLSTMCell(2), x)),
    "gru": ((3, 3, 2), lambda v1, x: rnn(v1, v1.nn.rnn_cell.GRUCell(2), x, time_major=True)),
    "losses": ((3, 4), losses),
}


def run_version_1(tf, name):
    """The outputs, and the gradients of their squares, by the name of each variable."""
    (shape, model), v1 = VERSION_1[name], tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, *shape[1:]], "x")
        outputs = tf.nest.flatten(model(v1, x))
        sources = [x, *v1.trainable_variables()]
        gradients = tf.gradients([y * y for y in outputs], sources)
        fetches = {source.name: g for source, g in zip(sources, gradients, strict=True)}
        fetches.update((f"output {i}", y) for i, y in enumerate(outputs))
        session.run([v.assign(draw(i, *v.shape)) for i, v in enumerate(sources[1:])])
        return session.run(fetches, {x: draw(9, *shape)})


# The shape of the input, a function from `layers` to a layer, and the layer's other arguments.
LAYERS = {
    "lstm_cell": ((2, 3), lambda layers: layers.LSTMCell(2), [[draw(7, 2, 2), draw(8, 2, 2)]]),
    "gru_cell": ((2, 3), lambda layers: layers.GRUCell(2), [[draw(7, 2, 2)]]),
    "batch_norm": ((3, 2, 2), lambda layers: layers.BatchNormalization(1, 0.5), [True]),
    "moving_norm": ((3, 2), lambda layers: layers.BatchNormalization(), [False]),
    "layer_norm": ((2, 2, 3), lambda layers: layers.LayerNormalization([1, 2]), []),
    "average": ((1, 3, 3, 2), lambda layers: layers.AveragePooling2D(2, padding="same"), []),
}


def run_layer(tf, layers, name):
    """The outputs of a call, and the weights after it."""
    shape, make, arguments = LAYERS[name]
    layer, x = make(layers), tf.constant(draw(9, *shape))
    arguments = tf.nest.map_structure(lambda a: tf.constant(a) if np.ndim(a) else a, arguments)
    layer(x, *arguments)
    layer.set_weights([draw(i, *w.shape) ** 2 for i, w in enumerate(layer.weights)])
    values = tf.nest.flatten([layer(x, *arguments), list(layer.weights)])
    return {str(i): value.numpy() for i, value in enumerate(values)}


OPTIMIZERS = {
    "sgd": lambda optimizers: optimizers.SGD(0.1, clipnorm=0.5),
    "momentum": lambda optimizers: optimizers.SGD(0.1, 0.9, clipvalue=0.5),
    "nesterov": lambda optimizers: optimizers.SGD(0.1, 0.9, True, global_clipnorm=0.5),
    "adam": lambda optimizers: optimizers.Adam(0.1),
    "amsgrad": lambda optimizers: optimizers.Adam(0.1, 0.8, 0.5, 1e-3, amsgrad=True),
    "adamw": lambda optimizers: optimizers.AdamW(0.1, 0.3),
}


def run_optimizer(tf, optimizers, name, wrap=lambda step: step):
    """Two variables after five steps."""
    optimizer = OPTIMIZERS[name](optimizers)
    w, b = tf.Variable(draw(0, 3)), tf.Variable(draw(1, 2))
    step = wrap(lambda gw, gb: optimizer.apply_gradients([(gw, w), (gb, b)]))
    for i in range(5):
        step(tf.constant(draw(10 + i, 3)), tf.constant(draw(20 + i, 2)))
    return {"w": w.numpy(), "b": b.numpy()}


def record():
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    results = {name: run_version_1(tf, name) for name in VERSION_1}
    results |= {name: run_layer(tf, tf.keras.layers, name) for name in LAYERS}
    results |= {name: run_optimizer(tf, tf.keras.optimizers, name) for name in OPTIMIZERS}

    def rounded(array):
        return np.round(np.float64(array), 6).tolist()

    lines = [f'"{name}": {json.dumps(found, default=rounded)}' for name, found in results.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
