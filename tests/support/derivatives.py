"""Taking derivatives, and checking every order and mode against central differences."""

import numpy as np

import tapeflow as tf
from support import op_table
from support.comparisons import assert_close


def directions(like, seed):
    rng = np.random.default_rng(seed)
    return [op_table.Draw(np.shape(x), dtype=np.asarray(x).dtype.name).array(rng) for x in like]


def inner(xs, ys):
    return sum(np.vdot(np.asarray(x), np.asarray(y)).real for x, y in zip(xs, ys, strict=True))


def grad(f):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return gradient


def jvp(f):
    def derivative(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    return derivative


def forward(f, tangents):
    def derivative(xs):
        with tf.autodiff.ForwardAccumulator(xs, tangents) as accumulator:
            ys = f(xs)
        return accumulator.jvp(ys, unconnected_gradients="zero")

    return derivative


def reverse(f, cotangents):
    def derivative(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = f(xs)
        return [tf.convert_to_tensor(g) for g in tape.gradient(ys, xs, cotangents, "zero")]

    return derivative


def check_derivatives(f, arrays, order, step=1e-5):
    """Compares both modes with central differences, and then the derivatives of each in turn."""
    xs, tangents = [tf.constant(x) for x in arrays], directions(arrays, order)
    ahead, behind = (
        f([tf.constant(x + h * t) for x, t in zip(arrays, tangents, strict=True)])
        for h in (step, -step)
    )
    slopes = [
        (np.asarray(a) - np.asarray(b)) / (2 * step) for a, b in zip(ahead, behind, strict=True)
    ]
    assert any(slope.size for slope in slopes), "the function has no result to differentiate"
    cotangents = directions(slopes, 10 + order)
    jvp, vjp = forward(f, tangents), reverse(f, cotangents)
    assert_close(jvp(xs), slopes, 1e-6)
    gradients = vjp(xs)
    assert [(g.dtype, g.shape) for g in gradients] == [(x.dtype, x.shape) for x in xs]
    assert_close(inner(gradients, tangents), inner(cotangents, slopes), 1e-6)
    if order > 1:
        check_derivatives(jvp, arrays, order - 1, step)
        check_derivatives(vjp, arrays, order - 1, step)
