"""Per-example gradients, a batch Jacobian and a Hessian eigenvalue of one small convnet."""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import trange

import tapeflow as tf

BATCH, CLIP, RATE, MOMENTUM = 64, 2.0, 0.08, 0.9
TRAINING_IMAGES = 1400


class ConvNet(tf.Module):
    def __init__(self, rng):
        super().__init__()
        shapes = [(3, 3, 1, 16), (3, 3, 16, 32), (128, 10)]
        scaled = [rng.normal(size=s) * np.sqrt(2 / np.prod(s[:-1])) for s in shapes]
        self.kernels = [tf.Variable(values, dtype=tf.float32) for values in scaled]
        self.biases = [tf.Variable(tf.zeros(shape[-1])) for shape in shapes]

    def __call__(self, x):
        for kernel, bias in zip(self.kernels[:2], self.biases[:2], strict=True):
            x = tf.nn.max_pool2d(
                tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + bias), 2, 2, "VALID"
            )
        return tf.reshape(x, [-1, 128]) @ self.kernels[2] + self.biases[2]

    def gradient(self, images, labels):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self(images))
            loss = tf.reduce_mean(losses)
        return tape.gradient(loss, self.trainable_variables)

    def clipped_gradient(self, example):
        image, label = example
        return tf.clip_by_global_norm(self.gradient(image[None], label[None]), CLIP)[0]

    @tf.function
    def mean_clipped_gradient(self, images, labels):
        per_example = tf.vectorized_map(self.clipped_gradient, (images, labels))
        return [tf.reduce_mean(gradients, axis=0) for gradients in per_example]

    @tf.function
    def saliency(self, images):
        """How each logit of each image moves with each of its pixels."""
        with tf.GradientTape() as tape:
            tape.watch(images)
            logits = self(images)
        return tape.batch_jacobian(logits, images)

    @tf.function
    def hessian_times(self, vector, images, labels):
        with tf.autodiff.ForwardAccumulator(self.trainable_variables, vector) as accumulator:
            gradient = self.gradient(images, labels)
        return accumulator.jvp(gradient)


def train(model, images, labels, rng, steps):
    variables = model.trainable_variables
    velocities = [tf.Variable(tf.zeros_like(v)) for v in variables]

    @tf.function
    def step(x, y):
        gradients = model.mean_clipped_gradient(x, y)
        for variable, velocity, g in zip(variables, velocities, gradients, strict=True):
            variable.assign_sub(RATE * velocity.assign(MOMENTUM * velocity + g))

    for _ in trange(steps, desc="training on clipped gradients"):
        batch = rng.choice(len(images), BATCH, replace=False)
        step(images[batch], labels[batch])


def power_iteration(model, images, labels, rng, rounds=30):
    """Successive estimates of the Hessian eigenvalue of largest magnitude."""
    vector = [tf.constant(rng.normal(size=v.shape), tf.float32) for v in model.trainable_variables]
    for _ in range(rounds):
        length = tf.linalg.global_norm(vector)
        unit = [v / length for v in vector]
        vector = model.hessian_times(unit, images, labels)
        yield float(sum(tf.reduce_sum(u * v) for u, v in zip(unit, vector, strict=True)))


def compare_with_a_loop(model, images, labels):
    def loop(images, labels):
        rows = [model.clipped_gradient(example) for example in zip(images, labels, strict=True)]
        return [tf.add_n(column) / len(rows) for column in zip(*rows, strict=True)]

    results, seconds = [], []
    for run in (model.mean_clipped_gradient, loop):
        results.append(run(images, labels))  # The first call compiles.
        start = time.perf_counter()
        for _ in range(10):
            run(images, labels)
        seconds.append((time.perf_counter() - start) / 10)
    for vectorized, looped in zip(*results, strict=True):
        np.testing.assert_allclose(vectorized, looped, atol=1e-5)
    times = "vectorized {:.2f} ms, plain loop {:.2f} ms".format(*(1e3 * s for s in seconds))
    print(f"{len(images)} clipped gradients: {times}")


def draw(path, images, saliency, estimates):
    figure = Figure(figsize=(12, 3), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[8, 3])
    left.suptitle("Test digits, and the slope of the predicted logit in each pixel")
    for (above, below), image, slopes in zip(left.subplots(2, 8).T, images, saliency, strict=True):
        above.imshow(image, cmap="gray_r")
        below.imshow(slopes, cmap="RdBu_r", vmin=-abs(slopes).max(), vmax=abs(slopes).max())
        above.set_axis_off()
        below.set_axis_off()
    axes = right.subplots()
    axes.plot(range(1, len(estimates) + 1), estimates, marker=".")
    axes.set(title="Top Hessian eigenvalue", xlabel="Hessian-vector products")
    figure.savefig(path, dpi=110)
    print(f"figure saved to {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--figure", type=Path, default=Path(__file__).with_suffix(".png"))
    args = parser.parse_args()

    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.target))
    images, labels = (digits.images[order, ..., None] / 16).astype(np.float32), digits.target[order]
    (x, x_test), (y, y_test) = (np.split(data, [TRAINING_IMAGES]) for data in (images, labels))

    model = ConvNet(rng)
    train(model, x, y, rng, args.steps)
    predicted = tf.argmax(model(x_test), axis=1).numpy()
    print(f"test accuracy: {np.mean(predicted == y_test):.1%}")
    compare_with_a_loop(model, tf.constant(x[:BATCH]), tf.constant(y[:BATCH]))

    jacobian = model.saliency(x_test[:8]).numpy()
    print(f"batch Jacobian of the logits in the pixels: shape {jacobian.shape}")
    estimates = list(power_iteration(model, x, y, rng))
    print(f"top Hessian eigenvalue of the training loss: {estimates[-1]:.4g}")
    draw(args.figure, x_test[:8, ..., 0], jacobian[range(8), predicted[:8], ..., 0], estimates)


if __name__ == "__main__":
    main()
