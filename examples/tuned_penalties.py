"""Tunes the weight decay of a logistic regression, by the gradient of its validation loss.

Training is a root of the training loss's gradient, so the validation loss has a derivative in the
penalty, at the cost of one linear solve. That cost is the same for a penalty on each feature, where
no grid could search. Only the first 5 of the 40 features bear on the labels.

    python examples/tuned_penalties.py [FIGURE.png]
"""

import sys

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure

import tapeflow as tf

FEATURES, USEFUL = 40, 5


def draw(rng, count):
    x = rng.normal(size=(count, FEATURES))
    return x, (x[:, :USEFUL].sum(1) > rng.logistic(size=count) / 2).astype(float)


def loss(weights, data):
    logits = tf.linalg.matvec(data[0], weights)
    return tf.reduce_mean(tf.nn.softplus(logits) - data[1] * logits)


def train(log_penalties, data):
    def objective(weights):
        return loss(weights, data) + tf.reduce_sum(tf.exp(log_penalties) * weights**2)

    return tf.func.root(tf.func.grad(objective), np.zeros(FEATURES))


def tune(value_and_gradient, start):
    """The best logarithms of the penalties that 15 steps of L-BFGS find, and the points tried."""
    tried = []

    def evaluate(point):
        tried.append((point.copy(), *value_and_gradient(point)))
        return tried[-1][1:]

    bounds, options = [(-10, 4)] * len(start), {"maxiter": 15, "gtol": 1e-6}
    fit = scipy.optimize.minimize(evaluate, start, jac=True, bounds=bounds, options=options)
    return fit.x, tried


def main(path="tuned_penalties.png"):
    rng = np.random.default_rng(0)
    training, validation, test = (draw(rng, count) for count in (120, 1000, 1000))

    @tf.function
    def compiled(log_penalties):
        with tf.GradientTape() as tape:
            tape.watch(log_penalties)
            weights = train(log_penalties, training)
            value = loss(weights, validation)
        return value, tape.gradient(value, log_penalties), loss(weights, test)

    def per_feature(point):
        value, gradient, _ = compiled(tf.constant(point))
        return float(value), gradient.numpy()

    def shared(point):
        value, gradient = per_feature(np.full(FEATURES, point[0]))
        return value, gradient.sum(keepdims=True)

    best, tried = tune(shared, np.zeros(1))
    one = np.full(FEATURES, best[0])
    each, _ = tune(per_feature, one)
    grid = np.linspace(-10, 0, 41)
    curve = [shared([point])[0] for point in grid]
    losses = {
        "grid": min(curve),
        "one penalty": shared(best)[0],
        "test, one penalty": float(compiled(tf.constant(one))[2]),
        "test, one for each feature": float(compiled(tf.constant(each))[2]),
    }
    for name, value in losses.items():
        print(f"{name:28}{value:.4f}")

    figure = Figure((9, 3.8), layout="tight")
    left, right = figure.subplots(1, 2)
    left.plot(grid, curve, label="a grid of 41 trainings")
    for (point,), value, (slope,) in tried:
        left.plot([point - 0.5, point + 0.5], [value - slope / 2, value + slope / 2], "C1")
    points, values, _ = zip(*tried, strict=True)
    left.plot(points, values, "C1o", label="L-BFGS, with each gradient")
    left.set(xlabel="log of the penalty", ylabel="validation loss", title="one penalty")
    left.legend()
    for name, part in {"useful": slice(USEFUL), "noise": slice(USEFUL, None)}.items():
        right.plot(np.arange(FEATURES)[part], each[part], "o", label=name)
    right.axhline(best[0], color="gray", linestyle="--", label="one for all")
    right.set(xlabel="feature", ylabel="log of the penalty", title="one for each feature")
    right.set_ylim(-11, 7)
    right.legend(loc="upper center", ncols=3, fontsize="small")
    figure.savefig(path)
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
