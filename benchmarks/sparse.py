#!/usr/bin/env python3
"""Times sparse Jacobians and Hessians beside asdex, in float64.

    benchmarks/curvature_peers.sh
    python benchmarks/sparse.py [--only REGEX] [--small] [--scaling]

To prepare is to go from the Python function to its first result: detecting, colouring and
compiling. To evaluate is any later call. Each contender runs in a process of its own, after a tiny
problem has loaded its libraries, and with no cache on disk. `lead` is asdex's time over tapeflow's,
and `differs` the largest gap between their matrices, relative to the largest entry.
"""

import argparse
import os
import re
import statistics
import sys
import time

import numpy as np
import scipy.sparse
from workers import launch

TOLERANCE = 1e-12


def bratu(xp, n):
    """The 5-point stencil of a nonlinear PDE on an n by n grid."""

    def residual(x):
        u = xp.reshape(x, (n, n))
        p = xp.pad(u, [[1, 1], [1, 1]])
        laplacian = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u
        return xp.reshape(laplacian * (n + 1) ** 2 + 6 * xp.exp(u), (-1,))

    return "jacobian", residual, n * n


def brusselator(xp, n):
    """Two species that react and diffuse on a periodic n by n grid."""

    def diffusion(u):
        return sum(xp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u

    def rate(x):
        u, v = xp.reshape(x[: n * n], (n, n)), xp.reshape(x[n * n :], (n, n))
        du = 1 + u * u * v - 4.4 * u + 10 * diffusion(u)
        dv = 3.4 * u - u * u * v + 10 * diffusion(v)
        return xp.reshape(xp.stack([du, dv]), (-1,))

    return "jacobian", rate, 2 * n * n


def rosenbrock(xp, n):
    def value(x):
        return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return "hessian", value, n * n


def springs(xp, n):
    """The energy of a triangular mesh, whose edges are lists of indices."""
    nodes = np.arange(n * n).reshape(n, n)
    pairs = [
        (nodes[1:], nodes[:-1]),
        (nodes[:, 1:], nodes[:, :-1]),
        (nodes[1:, 1:], nodes[:-1, :-1]),
    ]
    heads, tails = (np.concatenate([pair[end].ravel() for pair in pairs]) for end in (0, 1))

    def energy(x):
        stretch = xp.take(x, heads) - xp.take(x, tails)
        return xp.sum(xp.sqrt(1 + stretch * stretch))

    return "hessian", energy, n * n


CASES = {"bratu": (bratu, 300), "brusselator": (brusselator, 128)}
CASES |= {"rosenbrock": (rosenbrock, 300), "springs": (springs, 200)}


class Tapeflow:
    def __init__(self):
        import tapeflow as tf

        self.tf, self.sum, self.take = tf, tf.reduce_sum, tf.gather

    def __getattr__(self, name):
        return getattr(self.tf, name)

    def prepare(self, kind, f, x):
        tf, x = self.tf, self.tf.constant(x)
        compiled = tf.function(getattr(tf.func, f"sparse_{kind}")(f))
        return lambda: compiled(x)

    def matrix(self, result):
        return self.tf.sparse.to_scipy(result)


class Asdex:
    def __init__(self):
        import asdex
        import jax

        jax.config.update("jax_enable_x64", True)
        self.asdex, self.jax = asdex, jax

    def __getattr__(self, name):
        return getattr(self.jax.numpy, name)

    def take(self, x, indices):
        return x[indices]

    def prepare(self, kind, f, x):
        x = self.jax.numpy.asarray(x)
        sparse = getattr(self.asdex, kind)(f, x)
        # The values alone, since the indices never change and XLA would copy them.
        compiled = self.jax.jit(lambda x: sparse(x).data)
        self.whole = lambda: self.jax.jit(sparse)(x)
        return lambda: compiled(x).block_until_ready()

    def matrix(self, values):
        whole = self.whole()
        return scipy.sparse.coo_array((values, np.asarray(whole.indices).T), whole.shape)


def measure(case, contender, options, path):
    """Runs in the contender's own environment."""
    clock = time.process_time if options.processor_time else time.perf_counter
    library, (make, n) = {"tapeflow": Tapeflow, "asdex": Asdex}[contender](), CASES[case]
    for side in (4, n // 4 if options.small else n):
        kind, f, size = make(library, side)
        x = np.random.default_rng(0).uniform(0, 1, size)
        start = clock()
        run = library.prepare(kind, f, x)
        result = run()
        preparing = clock() - start
    times = []
    while len(times) < 5 or sum(times) < options.seconds:
        start = clock()
        run()
        times.append(clock() - start)
    matrix = library.matrix(result)
    timings = [preparing, statistics.median(times)]
    np.savez(path, times=timings, data=matrix.data, coords=matrix.coords, shape=matrix.shape)


def times_and_matrix(case, contender, options):
    os.environ["TAPEFLOW_CACHE_DIR"] = ""
    saved = launch(case, contender, options.peers, "" if contender == "tapeflow" else contender)
    entries = saved["data"], tuple(saved["coords"])
    return saved["times"], scipy.sparse.csr_array(entries, tuple(saved["shape"]))


def report(case, options):
    """Prints a case's rows, and returns whether the two agree."""
    ours, matrix = times_and_matrix(case, "tapeflow", options)
    theirs, other = times_and_matrix(case, "asdex", options)
    gap = abs(matrix - other).max() / abs(matrix).max()
    for stage, a, b in zip(("prepare", "evaluate"), ours, theirs, strict=True):
        times = f"{1e3 * a:10.3f} {1e3 * b:10.3f} {b / a:6.1f}"
        print(f"{case:12} {matrix.shape[1]:8} {stage:9} {times} {gap:8.0e}", flush=True)
    return gap < TOLERANCE


def scaling(options):
    """Prints the time to detect and colour the stencil, as it grows."""
    clock, tf = time.process_time if options.processor_time else time.perf_counter, Tapeflow()
    for n in (4, 125, 250, 500, 1000):
        x, start = tf.zeros([n * n], tf.float64), clock()
        pattern = tf.func.sparse_jacobian(bratu(tf, n)[1]).pattern(x)
        if n > 4:
            print(f"{n * n:8} unknowns {clock() - start:7.3f} s {pattern.num_colors} colours")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="the cases to run")
    parser.add_argument("--small", action="store_true", help="a sixteenth of the unknowns")
    parser.add_argument("--scaling", action="store_true", help=scaling.__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="of evaluations, for each")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    peers = os.environ.get("PEERS", os.path.expanduser("~/.cache/tapeflow-peers"))
    parser.add_argument("--peers", default=peers)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        case, contender, path = options.measure
        return measure(case, contender, options, path)
    if options.scaling:
        return scaling(options)
    print(f"{'case':12} unknowns {'stage':9} tapeflow ms  asdex ms   lead  differs")
    agreed = [report(case, options) for case in CASES if re.search(options.only, case)]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
