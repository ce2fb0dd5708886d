"""The time of a first call, which traces and compiles, for three large programs.

Each first call runs in a process of its own. Adam and the RNN start from an empty disk cache. The
language model is timed in a second process, which finds the cache that the first one left.

A first call also runs the program, on memory that the system has yet to map. The column
"preparing" leaves that out: it is the CPU time outside the system, less that of a later call.

    python benchmarks/compiling.py
    python benchmarks/compiling.py --against ../other/.venv/bin/python
"""

import argparse
import hashlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

import tapeflow as tf

RANDOM = np.random.default_rng(0)


def normal(*shape, scale=0.05):
    return RANDOM.standard_normal(shape, np.float32) * np.float32(scale)


def adam(share):
    """One step on 1,000 variables, of ten shapes."""
    shapes = [(16 * (i % 5 + 1), 32)[: 1 + i % 2] for i in range(round(1000 * share))]
    variables = [tf.Variable(normal(*shape)) for shape in shapes]
    gradients = [tf.constant(normal(*shape)) for shape in shapes]
    optimizer = tf.optimizers.Adam()

    @tf.function
    def step(gradients):
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    return lambda: step(gradients) or variables


def rnn(share):
    """The gradient of a recurrent network that is unrolled for 2,000 steps."""
    steps = round(2000 * share)
    weights = [tf.Variable(normal(*shape)) for shape in [(32, 64), (64, 64), (64,)]]
    inputs = tf.constant(normal(steps, 16, 32, scale=1))

    @tf.function
    def gradient(inputs):
        with tf.GradientTape() as tape:
            state = tf.zeros([16, 64])
            for t in range(steps):
                state = tf.tanh(inputs[t] @ weights[0] + state @ weights[1] + weights[2])
            loss = tf.reduce_sum(state * state)
        return tape.gradient(loss, weights)

    return lambda: gradient(inputs)


def layer_norm(x, gain, bias):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5) * gain + bias


def block(x, weights):
    batch, length, width = x.shape
    parts = tf.split(layer_norm(x, *weights[:2]) @ weights[2] + weights[3], 3, axis=-1)
    q, k, v = (tf.transpose(tf.reshape(p, [batch, length, -1, 64]), [0, 2, 1, 3]) for p in parts)
    later = tf.range(length)[:, None] < tf.range(length)
    scores = tf.where(later, -1e9, tf.matmul(q, k, transpose_b=True) / 8)
    mixed = tf.reshape(tf.transpose(tf.nn.softmax(scores) @ v, [0, 2, 1, 3]), x.shape)
    x = x + mixed @ weights[4] + weights[5]
    hidden = tf.nn.gelu(layer_norm(x, *weights[6:8]) @ weights[8] + weights[9], approximate=True)
    return x + hidden @ weights[10] + weights[11]


def distilgpt2(share):
    """A training step with Adam on 32 tokens, for a model of that layout with random weights."""
    width, vocabulary, length = 768, round(50257 * share), 32

    def norm():
        return [normal(width) + 1, normal(width)]

    def dense(inputs, outputs):
        return [normal(inputs, outputs, scale=0.02), normal(outputs)]

    arrays = [normal(vocabulary, width), normal(1024, width), *norm()]
    for _ in range(max(1, round(6 * share))):
        arrays += norm() + dense(width, 3 * width) + dense(width, width)
        arrays += norm() + dense(width, 4 * width) + dense(4 * width, width)
    weights = list(map(tf.Variable, arrays))
    text = tf.constant(RANDOM.integers(vocabulary, size=(1, length + 1)))
    optimizer = tf.optimizers.Adam(1e-4)
    optimizer.build(weights)

    @tf.function
    def step(text):
        with tf.GradientTape() as tape:
            x = tf.gather(weights[0], text[:, :-1]) + weights[1][:length]
            for start in range(4, len(weights), 12):
                x = block(x, weights[start : start + 12])
            logits = tf.matmul(layer_norm(x, *weights[2:4]), weights[0], transpose_b=True)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(text[:, 1:], logits)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    return lambda: [step(text)]


WORKLOADS = {workload.__name__: workload for workload in (adam, rnn, distilgpt2)}
WARM = {"distilgpt2"}


def user_time():
    return resource.getrusage(resource.RUSAGE_SELF).ru_utime


def measure(name, share, clock):
    """Prints the seconds of the first call, of preparing and of a later call, and a hash."""
    call, times, own = WORKLOADS[name](share), [], []
    for _ in range(3):
        start, own_start = clock(), user_time()
        results = call()
        times.append(clock() - start)
        own.append(user_time() - own_start)
    digest = hashlib.sha256(b"".join(x.numpy().tobytes() for x in results)).hexdigest()[:8]
    print(json.dumps([times[0], own[0] - min(own[1:]), min(times[1:]), digest]))


def in_new_process(python, name, options):
    with tempfile.TemporaryDirectory() as cache:
        command = [python, __file__, name, "--measure", f"--share={options.share}"]
        environment = os.environ | {"TAPEFLOW_CACHE_DIR": cache}
        if options.cpu_time:
            command.append("--cpu-time")
        for _ in range(2 if options.warm or name in WARM else 1):
            output = subprocess.check_output(command, env=environment)
    return json.loads(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(WORKLOADS)}")
    parser.add_argument("--against", help="the Python of another checkout, to time that too")
    parser.add_argument("--share", type=float, default=1, help="a fraction of the full sizes")
    parser.add_argument("--rounds", type=int, default=1, help="take the best of this many")
    parser.add_argument("--warm", action="store_true", help="give each workload a warm cache")
    parser.add_argument("--cpu-time", action="store_true", help="one thread, for a busy machine")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    if options.measure:
        if options.cpu_time:
            tf.config.threading.set_intra_op_parallelism_threads(1)
        clock = time.process_time if options.cpu_time else time.perf_counter
        measure(options.names[0], options.share, clock)
        return
    pythons = {"this": sys.executable} | ({"other": options.against} if options.against else {})
    columns = "".join(f"{title:>12}" for title in ("first call", "preparing", "later call"))
    print(f"{'workload':12}{'checkout':10}{columns}  results")
    for name in options.names or WORKLOADS:
        rounds = [
            [in_new_process(python, name, options) for python in pythons.values()]
            for _ in range(options.rounds)
        ]
        best = [list(map(min, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
        for label, (first, preparing, later, digest) in zip(pythons, best, strict=True):
            times = f"{first:10.2f} s{preparing:10.2f} s{later * 1e3:9.1f} ms"
            print(f"{name:12}{label:10}{times}  {digest}", flush=True)
        if options.against:
            ratios = "".join(f"{best[0][i] / best[1][i]:10.2f}  " for i in range(3))
            print(f"{name:12}{'ratio':10}{ratios}", flush=True)


if __name__ == "__main__":
    main()
