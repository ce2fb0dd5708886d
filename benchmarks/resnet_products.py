"""Times four ways to a Hessian-vector product of ResNet-50 in training, eagerly and traced."""

import argparse
import time

import numpy as np

import tapeflow as tf


def loss(model, images, labels):
    return tf.compat.v1.losses.softmax_cross_entropy(labels, model(images, training=True))


def gradient(model, *batch):
    with tf.GradientTape() as tape:
        value = loss(model, *batch)
    return tape.gradient(value, model.trainable_variables)


def forward_over_back(model, vector, *batch):
    with tf.autodiff.ForwardAccumulator(model.trainable_variables, vector) as accumulator:
        slopes = gradient(model, *batch)
    return accumulator.jvp(slopes)


def back_over_forward(model, vector, *batch):
    weights = model.trainable_variables
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(weights, vector) as accumulator:
        value = loss(model, *batch)
    return tape.gradient(accumulator.jvp(value), weights)


def back_over_back(model, vector, *batch):
    with tf.GradientTape() as tape:
        slopes = gradient(model, *batch)
    return tape.gradient(slopes, model.trainable_variables, output_gradients=vector)


def two_gradients(model, vector, *batch):
    """Forward mode made of reverse mode: the gradient of a backward pass in its cotangents."""
    slopes = list(gradient(model, *batch))
    cotangents = [tf.ones_like(slope) for slope in slopes]
    pulled = tf.gradients(slopes, list(model.trainable_variables), cotangents)
    return tf.gradients(pulled, cotangents, vector)


EAGER = (forward_over_back, back_over_forward, back_over_back)
WAYS = {f"eager_{way.__name__}": way for way in EAGER} | {
    f"traced_{way.__name__}": tf.function(way) for way in (*EAGER, two_gradients)
}


def problem(size, dtype, batch=2, classes=1000):
    """The arguments of each way: a model, a vector, images and labels."""
    tf.random.set_seed(0)
    model = tf.models.ResNet50(classes=classes, dtype=dtype)
    images = tf.random.normal([batch, size, size, 3], dtype=dtype)
    model.build(images.shape)
    vector = [tf.random.normal(w.shape, dtype=dtype) for w in model.trainable_variables]
    return model, vector, images, tf.one_hot(tf.range(batch), classes, dtype=dtype)


def distance(found, expected):
    """The norm of the difference between two lists of tensors, relative to that of the second."""
    pairs = [(np.asarray(x), np.asarray(y)) for x, y in zip(found, expected, strict=True)]
    errors, norms = zip(
        *((np.linalg.norm(x - y), np.linalg.norm(y)) for x, y in pairs), strict=True
    )
    return np.linalg.norm(errors) / np.linalg.norm(norms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the ways whose name contains this")
    parser.add_argument("--size", type=int, default=224, help="the side of the images")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    arguments, first = problem(options.size, options.dtype), None
    print(f"{'way':28}{'first call s':>13}{'best s':>9}{'distance from the first way':>30}")
    for name in (name for name in WAYS if options.only in name):
        times = []
        for _ in range(1 + options.repeats):
            start = time.perf_counter()
            product = WAYS[name](*arguments)
            times.append(time.perf_counter() - start)
        first = first or product
        print(
            f"{name:28}{times[0]:13.2f}{min(times):9.2f}{distance(product, first):30.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
