#!/usr/bin/env python3
"""What a clipped gradient costs, in plain gradients of the same batch.

    python benchmarks/clipping.py [--only REGEX] [--lengths 1 32 1024] [--tokens 2048]

Each batch has about the same number of tokens, in examples of one length. For the convolutions a
token is a pixel. Times are medians of alternate calls in one process. Memory is the peak of a
process of its own, beyond what it held before it made the model.
"""

import argparse
import json
import math
import os
import re
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

import tapeflow as tf

WIDTH, HEADS, WORDS = 256, 4, 8192


def dense(weights, x):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        x += tf.nn.gelu(x @ up) @ down
    return tf.reduce_sum(x * x)


def convolution(weights, x):
    side = 1 << int(math.log2(x.shape[1])) // 2
    x = tf.reshape(x, [x.shape[0], side, -1, WIDTH])
    for filters in weights:
        x = tf.nn.relu(tf.nn.conv2d(x, filters, 1, "SAME"))
    return tf.reduce_sum(x * x)


def attention(weights, x):
    for qkv, projection in zip(weights[::2], weights[1::2], strict=True):
        q, k, v = (tf.reshape(y, [*x.shape[:2], HEADS, -1]) for y in tf.split(x @ qkv, 3, -1))
        scores = tf.nn.softmax(tf.einsum("bihd,bjhd->bhij", q, k) / 8)
        x += tf.reshape(tf.einsum("bhij,bjhd->bihd", scores, v), x.shape) @ projection
    return tf.reduce_sum(x * x)


def tied(weights, tokens):
    table, mixing = weights
    logits = tf.matmul(tf.tanh(tf.gather(table, tokens) @ mixing), table, transpose_b=True)
    return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, ::-1], logits))


# By name: the summed loss of a batch, and the shapes of its weights.
MODELS = {
    "dense": (dense, 3 * [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]),
    "convolution": (convolution, 3 * [(3, 3, WIDTH, WIDTH)]),
    "attention": (attention, 3 * [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH)]),
    "tied": (tied, [(WORDS, WIDTH), (WIDTH, WIDTH)]),
}


def gradients(name, length, tokens):
    """The plain gradient and the clipped one, as functions of nothing."""
    rng, (loss, shapes) = np.random.default_rng(0), MODELS[name]
    weights = [tf.constant(rng.standard_normal(s, "f") / math.prod(s[:-1]) ** 0.5) for s in shapes]
    size = max(2, tokens // length), length
    data = rng.integers(WORDS, size=size) if loss is tied else rng.random((*size, WIDTH), "f")
    batch, plain = tf.constant(data), tf.function(tf.func.grad(loss))

    @tf.function
    def clipped(weights, batch):
        return tf.func.clipped_gradient(lambda w, x: loss(w, x[None]), weights, batch, 1.0)

    return {"plain": lambda: plain(weights, batch), "clipped": lambda: clipped(weights, batch)}


def peak_mb():
    unit = 1 << 20 if sys.platform == "darwin" else 1 << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def measure(name, length, options):
    """Runs in a process of its own. The memory is that of the kind of gradient that comes first."""
    tf.function(tf.tanh)(tf.ones([2]))  # Loads the compiler.
    before = peak_mb()
    runs = gradients(name, length, options.tokens)
    runs[options.first]()
    row = {"memory": peak_mb() - before}
    if options.first == "clipped":
        runs["plain"]()
        clock = time.process_time if options.processor_time else time.perf_counter
        times = {kind: [] for kind in runs}
        for _ in range(options.rounds):
            for kind, run in runs.items():
                start = clock()
                run()
                times[kind].append(clock() - start)
        row |= {kind: statistics.median(spans) for kind, spans in times.items()}
    print(json.dumps(row))


def launch(name, length, first):
    command = [sys.executable, *sys.argv, "--only", name, "--lengths", str(length)]
    # With a disk cache, only some of the processes would load the compiler, and be charged for it.
    env = os.environ | {"TAPEFLOW_CACHE_DIR": ""}
    return json.loads(subprocess.check_output([*command, "--first", first], env=env))


def report(options):
    print(f"{'model':12}{'length':>7}{'plain ms':>10}{'time':>7}{'plain MB':>10}{'memory':>8}")
    for name in filter(re.compile(options.only).search, MODELS):
        for length in options.lengths:
            plain, clipped = (launch(name, length, first) for first in ("plain", "clipped"))
            times = f"{1e3 * clipped['plain']:10.1f}{clipped['clipped'] / clipped['plain']:7.2f}"
            memory = f"{plain['memory']:10.0f}{clipped['memory'] / plain['memory']:8.2f}"
            print(f"{name:12}{length:7}{times}{memory}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="a pattern for the names of the models")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 8, 32, 128, 1024])
    parser.add_argument("--tokens", type=int, default=2048, help="in a batch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--processor-time", action="store_true", help="one thread, if it is busy")
    parser.add_argument("--first", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.processor_time:
        tf.config.threading.set_intra_op_parallelism_threads(1)
    if options.first:
        measure(options.only, options.lengths[0], options)
    else:
        report(options)


if __name__ == "__main__":
    main()
