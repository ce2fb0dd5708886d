#!/usr/bin/env python3
"""Times the same work on 1 rank and on more, and the collective that joins them.

    python scaling.py --ranks 1 2

Each rank has one thread, so that more ranks mean more cores. Each time is the best of 7, on the
slowest rank. `all_reduce` gives the latency and the bandwidth of the manual's cost model.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np

import tapeflow as tf
from tapeflow import distribute

WIDTHS, BATCH = (256, 512, 512, 64), 4096


def workloads():
    rng = np.random.default_rng(0)

    def draw(*shape):
        return tf.constant(rng.normal(size=shape) / shape[0] ** 0.5, tf.float32)

    weights = [tf.Variable(draw(*pair)) for pair in itertools.pairwise(WIDTHS)]
    vectors, batch = [draw(*w.shape) for w in weights], draw(BATCH, WIDTHS[0])
    scalar, large = tf.constant(1.0), draw(1 << 20)

    def network(x):
        for w in weights:
            x = tf.tanh(tf.matmul(x, w))
        return x

    def loss(x):
        return tf.reduce_sum(network(x) ** 2)

    return {
        "gradient": lambda: distribute.value_and_gradient(loss, weights, batch),
        "Hessian-vector product": lambda: distribute.hessian_vector_product(
            loss, weights, vectors, batch
        ),
        "Jacobian": lambda: distribute.jacobian(network, batch[:8]),
        "all_reduce, 4 bytes": lambda: distribute.all_reduce(scalar),
        "all_reduce, 4 MiB": lambda: distribute.all_reduce(large),
    }


def best_time(run):
    times = []
    for _ in range(8):  # The first call compiles.
        distribute.all_reduce(0)
        begin = time.perf_counter()
        run()
        times.append(float(distribute.all_reduce(time.perf_counter() - begin, "max")))
    return min(times)


def measure():
    tf.config.threading.set_intra_op_parallelism_threads(1)
    times = {name: best_time(tf.function(run)) for name, run in workloads().items()}
    if distribute.rank() == 0:
        print(json.dumps(times))


def compare(counts):
    folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=folders) or sys.exit("pip install 'tapeflow[mpi]'")
    commands = [[mpiexec, "-n", str(n), sys.executable, __file__, "--measure"] for n in counts]
    results = [json.loads(subprocess.check_output(command)) for command in commands]
    print(f"{'ms on ranks':24}" + "".join(f"{n:10}" for n in counts) + "  speed-up")
    for name in results[0]:
        row = [result[name] for result in results]
        gain = "" if name.startswith("all_reduce") else f"{row[0] / row[-1]:10.2f}"
        print(f"{name:24}" + "".join(f"{1e3 * t:10.3f}" for t in row) + gain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--measure", action="store_true", help="run as one rank of a job")
    arguments = parser.parse_args()
    measure() if arguments.measure else compare(arguments.ranks)
