#!/usr/bin/env python3
"""Times the gradient of a long recurrence, beside `lax.scan` in JAX and `tf.scan` in TensorFlow.

    python recurrence.py --steps 1000 10000 --peers DIR

Each row is a process of its own. `memory` is how far the first calls raised its peak, beyond a
call of 10 steps. Linear growth shows as the same time and memory for each step in every row.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

# The environment of each contender under --peers (see peers.sh), or None for this Python.
CONTENDERS = {"tapeflow": None, "tapeflow-while": None, "jax": "jax", "tf": "tf", "tf-xla": "tf"}


def with_jax():
    import jax

    def loss(w, inputs):
        def step(state, u):
            state = jax.numpy.tanh(state @ w + u)
            return state, state

        states = jax.lax.scan(step, jax.numpy.zeros_like(inputs[0]), inputs)[1]
        return (states * states).mean()

    return jax.jit(jax.grad(loss)), jax.numpy.asarray


def with_tensorflow_api(tf, jit_compile, unbounded=False):
    def by_scan(w, inputs):
        states = tf.scan(lambda state, u: tf.tanh(state @ w + u), inputs, tf.zeros_like(inputs[0]))
        return tf.reduce_mean(states * states)

    def by_while(w, inputs):
        """Its predicate reads the state, so only a run decides the number of steps."""

        def step(i, state, total):
            state = tf.tanh(state @ w + inputs[i])
            return i + 1, state, total + tf.reduce_mean(state * state)

        start = 0, tf.zeros_like(inputs[0]), 0.0
        total = tf.while_loop(lambda i, _, t: (i < len(inputs)) & (t >= 0), step, start)[2]
        return total / len(inputs)

    @tf.function(jit_compile=jit_compile)
    def gradient(w, inputs):
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = (by_while if unbounded else by_scan)(w, inputs)
        return tape.gradient(loss, w)

    return gradient, tf.constant


def prepare(name):
    if name == "jax":
        return with_jax()
    if name.startswith("tapeflow"):
        import tapeflow

        return with_tensorflow_api(tapeflow, None, name.endswith("while"))
    import tensorflow

    return with_tensorflow_api(tensorflow, name.endswith("xla"))


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def work(args):
    gradient, tensor = prepare(args.worker)
    rng = np.random.default_rng(0)
    w = rng.standard_normal((args.width, args.width), np.float32) / (2 * args.width**0.5)
    data = rng.standard_normal((args.steps[0], args.batch, args.width), np.float32)
    w, short, inputs = tensor(w), tensor(data[:10]), tensor(data)
    np.asarray(gradient(w, short))
    before, times = peak_bytes(), []
    for _ in range(1 + args.repeats):
        start = time.perf_counter()
        result = np.asarray(gradient(w, inputs))
        times.append(time.perf_counter() - start)
    row = {"first": times[0], "steady": statistics.median(times[1:])}
    print(json.dumps(row | {"memory": peak_bytes() - before, "values": result.ravel().tolist()}))


def launch(args, name, steps):
    home = CONTENDERS[name]
    python = os.path.join(args.peers, home, "bin/python") if home else sys.executable
    if not os.path.exists(python):
        return None
    sizes = [f"--{key}={getattr(args, key)}" for key in ("batch", "width", "repeats")]
    command = [python, __file__, f"--worker={name}", f"--steps={steps}", *sizes]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def report(args):
    print(
        f"{'steps':>6} {'contender':<15} {'first s':>8} {'ms':>9} {'us/step':>8} {'memory MB':>10}"
    )
    for steps in args.steps:
        reference = None
        for name in args.contenders:
            if (row := launch(args, name, steps)) is None:
                print(f"{steps:>6} {name:<15} not installed")
                continue
            reference = np.array(row["values"]) if reference is None else reference
            if np.abs(row["values"] - reference).max() > 1e-3 * np.abs(reference).max():
                sys.exit(f"{name} disagrees with {args.contenders[0]} at {steps} steps")
            seconds = row["steady"]
            print(
                f"{steps:>6} {name:<15} {row['first']:>8.2f} {1e3 * seconds:>9.2f} "
                f"{1e6 * seconds / steps:>8.2f} {row['memory'] / 1e6:>10.1f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--peers", default=os.path.expanduser("~/.cache/tapeflow-peers"))
    parser.add_argument("--worker", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    work(args) if args.worker else report(args)


if __name__ == "__main__":
    main()
