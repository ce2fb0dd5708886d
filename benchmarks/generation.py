"""Generates tokens eagerly with a cache that grows, twice. Only the first pass meets new shapes.

The model has distilgpt2's layout and random weights. Nothing of it runs before the first pass, so
that also loads LLVM. Each round is a new process, and the last line has the medians.
"""

import argparse
import multiprocessing
import statistics
import time

import numpy as np

import tapeflow as tf

HEAD = 64


def weights(width, layers, vocabulary):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return tf.constant(0.02 * rng.standard_normal(shape, np.float32))

    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    blocks = [[normal(*shape) for shape in sizes] for _ in range(layers)]
    return normal(vocabulary, width), normal(1024, width), blocks


def normalized(x):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def block(x, w, cache):
    """One token through one layer. The cache has the keys and values of the earlier ones."""
    q, k, v = (tf.reshape(y, [-1, 1, HEAD]) for y in tf.split(normalized(x) @ w[0], 3, -1))
    if cache:
        k, v = tf.concat([cache[0], k], 1), tf.concat([cache[1], v], 1)
    attended = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * HEAD**-0.5) @ v
    x += tf.reshape(attended, [1, -1]) @ w[1]
    return x + tf.nn.gelu(normalized(x) @ w[2]) @ w[3], (k, v)


def generate(model, count):
    words, positions, blocks = model
    tokens, caches = [0], [None] * len(blocks)
    for position in range(count):
        x = (words[tokens[-1]] + positions[position])[None]
        for i, w in enumerate(blocks):
            x, caches[i] = block(x, w, caches[i])
        tokens.append(int(tf.argmax(tf.matmul(normalized(x), words, transpose_b=True)[0])))
    return tokens


def two_passes(args):
    model, seconds, texts = weights(args.width, args.layers, args.vocabulary), [], []
    for _ in range(2):
        start = time.perf_counter()
        texts.append(generate(model, args.tokens))
        seconds.append(time.perf_counter() - start)
    assert texts[0] == texts[1]
    return *seconds, seconds[0] / seconds[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--vocabulary", type=int, default=50257)
    parser.add_argument("--rounds", type=int, default=11)
    args, rounds, line = parser.parse_args(), [], "first {:.3f} s, second {:.3f} s: {:.2f}"
    for _ in range(args.rounds):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            rounds.append(process.apply(two_passes, [args]))
        print(line.format(*rounds[-1]), flush=True)
    print("medians:", line.format(*map(statistics.median, zip(*rounds, strict=True))))


if __name__ == "__main__":
    main()
