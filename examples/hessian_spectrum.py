"""The spectrum of the Hessian of a digit classifier, before and after training.

Training leaves a bulk near zero and a few outliers, about as many as there are classes.

    python examples/hessian_spectrum.py [FIGURE.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import tapeflow as tf


class Classifier(tf.Module):
    def __init__(self):
        generator = tf.random.Generator.from_seed(0)
        self.hidden = tf.Variable(generator.normal([64, 32], stddev=0.125))
        self.output = tf.Variable(generator.normal([32, 10], stddev=0.18))

    def __call__(self, images):
        return tf.tanh(images @ self.hidden) @ self.output


def loss(model, batch):
    images, labels = batch
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images)))


@tf.function
def step(model, batch):
    gradients = tf.func.grad(loss)(model, batch)
    for variable, gradient in zip(model.trainable_variables, gradients, strict=True):
        variable.assign_sub(0.5 * gradient)


def main(path="hessian_spectrum.png"):
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    batches = [(images[i : i + 600], labels[i : i + 600]) for i in range(0, len(images), 600)]
    model, axes = Classifier(), Figure(layout="tight").subplots()
    hessian = tf.curvature.Hessian(loss, model, batches)  # It follows the variables.

    hessian.density(steps=40, samples=2).plot(axes, width=0.02, label="at the start")
    for batch in 60 * batches:
        step(model, batch)
    density = hessian.density(steps=40, samples=2)
    density.plot(axes, width=0.02, label="trained")
    top = hessian.eigh(k=10)[0].numpy()
    trace = hessian.trace(samples=64)
    print(f"top eigenvalues: {top.round(2)}")
    print(f"trace: {trace.value:.1f} ± {trace.standard_error:.1f}")

    axes.plot(top, np.full(10, 1e-5), "k|", label="top ten, by eigh")
    axes.set(title="Hessian spectrum of a digit classifier", ylim=(3e-6, None))
    axes.legend()
    axes.figure.savefig(path)
    return top, density


if __name__ == "__main__":
    main(*sys.argv[1:])
