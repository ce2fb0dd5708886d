"""Differentially private training (DP-SGD) of a small network on scikit-learn's digits.

python examples/private_digits.py [FIGURE.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import tapeflow as tf

BATCH, STEPS, RATE, MAX_NORM = 256, 200, 1.0, 1.0


def logits(params, images):
    w1, b1, w2, b2 = params
    return tf.tanh(images @ w1 + b1) @ w2 + b2


def loss(params, example):
    image, label = example
    scores = logits(params, image[None])[0]
    return tf.nn.sparse_softmax_cross_entropy_with_logits(label, scores)


@tf.function
def step(params, batch, noise, generator):
    gradient = tf.func.clipped_gradient(loss, params, batch, MAX_NORM, noise, generator)
    return [p - RATE * g for p, g in zip(params, gradient, strict=True)]


def train(noise, data, held_out):
    """Returns the accuracy on held-out digits after every tenth step."""
    # Seeds make the example repeatable. Real privacy needs noise that nobody can predict.
    generator, rng = tf.random.Generator.from_seed(0), np.random.default_rng(0)
    params = [generator.normal(shape, stddev=0.1) for shape in [(64, 32), (32,), (32, 10), (10,)]]
    accuracies = []
    for number in range(1, STEPS + 1):
        rows = rng.choice(len(data[0]), BATCH, replace=False)
        params = step(params, (data[0][rows], data[1][rows]), tf.constant(noise), generator)
        if number % 10 == 0:
            accuracies.append(np.mean(np.argmax(logits(params, held_out[0]), 1) == held_out[1]))
    return accuracies


def main(path="private_digits.png"):
    images, labels = load_digits(return_X_y=True)
    images = (images / 8 - 1).astype(np.float32)
    data, held_out = (images[:1400], labels[:1400]), (images[1400:], labels[1400:])
    curves = {noise: train(noise, data, held_out) for noise in (0.0, 2.0, 8.0)}
    axes = Figure(layout="tight").subplots()
    for noise, curve in curves.items():
        print(f"noise multiplier {noise}: accuracy {curve[-1]:.1%}")
        axes.plot(range(10, STEPS + 1, 10), curve, label=f"noise multiplier {noise}")
    axes.set(xlabel="step", ylabel="held-out accuracy", title="Private training on digits")
    axes.legend()
    axes.figure.savefig(path)
    return {noise: curve[-1] for noise, curve in curves.items()}


if __name__ == "__main__":
    main(*sys.argv[1:])
