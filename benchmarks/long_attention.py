"""The time and peak memory of a Hessian-vector product through long causal attention.

The values are first checked, at a length that NumPy can hold, against a central difference of a
gradient that is written out by hand in float64.
"""

import argparse
import resource
import time

import numpy as np

import tapeflow as tf

HEADS, WIDTH, CHECKED_LENGTH = 8, 64, 600


def loss(q, k, v):
    steps = tf.range(q.shape[-2])
    scores = tf.matmul(q, k, transpose_b=True) / WIDTH**0.5
    weights = tf.nn.softmax(tf.where(steps[:, None] >= steps, scores, -1e30))
    return tf.reduce_sum(tf.tanh(weights @ v))


@tf.function
def hessian_times(inputs, vector):
    with tf.autodiff.ForwardAccumulator(inputs, vector) as accumulator:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            value = loss(*inputs)
        gradient = tape.gradient(value, inputs)
    return accumulator.jvp(gradient)


def plain_gradient(q, k, v):
    scores = np.where(np.tri(q.shape[-2], dtype=bool), q @ k.mT / WIDTH**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    d_output = 1 - np.tanh(weights @ v) ** 2
    d_weights = d_output @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) / WIDTH**0.5
    return np.stack([d_scores @ k, d_scores.mT @ q, weights.mT @ d_output])


def draws(length, seed):
    rng = np.random.default_rng(seed)
    return [tf.constant(rng.standard_normal((HEADS, length, WIDTH), np.float32)) for _ in range(3)]


def relative_error(step=1e-5):
    inputs, vector = draws(CHECKED_LENGTH, 0), draws(CHECKED_LENGTH, 1)
    x, direction = np.array(inputs, np.float64), np.array(vector, np.float64)
    ahead, behind = (plain_gradient(*(x + h * direction)) for h in (step, -step))
    expected = (ahead - behind) / (2 * step)
    found = np.array(hessian_times(inputs, vector))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16384)
    length = parser.parse_args().length
    print(f"relative error at {CHECKED_LENGTH} tokens: {relative_error():.1e}")
    inputs, vector = draws(length, 0), draws(length, 1)
    start = time.perf_counter()
    hessian_times(inputs, vector)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{length} tokens: {seconds:.1f} s with compiling, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()
