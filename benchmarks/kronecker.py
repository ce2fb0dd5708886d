#!/usr/bin/env python3
"""Times K-FAC's factors, influence scores and exact diagonals beside their specialist libraries.

    benchmarks/curvature_peers.sh
    python benchmarks/kronecker.py [--only REGEX] [--small]
    python benchmarks/kronecker.py --gpt2

Each contender runs in a process of its own, on the same numbers. `first` includes tracing and
compiling, `lead` is a contender's time over tapeflow's in later runs, and `differs` is the largest
gap between their results, relative to the largest element. An influence run is the whole job, from
the model to the scores.
"""

import argparse
import os
import re
import resource
import runpy
import sys
import time
from pathlib import Path

import numpy as np
from kronecker_work import CASES, CONTENDERS, problem
from workers import launch

TOLERANCE = 1e-2  # Where a factor's eigenvalues are close, rounding turns EK-FAC's eigenvectors.


def measure(case, contender, path, options):
    """Runs in the contender's own environment."""
    net, batch, batches, *queries = CASES[case][0]
    given = problem(net, 8, 2, 4) if options.small else problem(net, batch, batches, *queries)
    start = time.perf_counter()
    run, values = CONTENDERS[contender][1](given)
    result, times = run(), []
    first = time.perf_counter() - start
    while not times or sum(times) < options.seconds:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    np.savez(path, first=first, time=np.median(times), values=values(result))


def report(case, options):
    """Prints a case's rows, and returns whether the results agree."""
    names = CASES[case][1]
    ours, theirs = (launch(case, name, options.peers, CONTENDERS[name][0]) for name in names)
    gap = 0.0
    if theirs["values"].size:
        gap = np.abs(theirs["values"] - ours["values"]).max() / np.abs(ours["values"]).max()
        remark = f"lead {theirs['time'] / ours['time']:5.2f}   differs {gap:.0e}"
    else:
        remark = f"the diagonal costs {ours['time'] / theirs['time']:.1f} of these"
    for name, result, end in zip(names, (ours, theirs), ("", remark), strict=True):
        times = f"first {result['first']:6.2f} s   then {1e3 * result['time']:9.1f} ms"
        print(f"{case:22} {name:19} {times}   {end}".rstrip(), flush=True)
    return gap < TOLERANCE


def top_eigenvalue():
    """The peak memory of a process that finds the top Hessian eigenvalue of distilgpt2."""
    import tapeflow as tf

    gpt2 = runpy.run_path(str(Path(__file__).parents[1] / "examples/gpt2.py"))
    ids = gpt2["load_tokenizer"]().encode("The Eiffel Tower is in the city of Paris").ids

    def loss(weights, tokens):
        logits = gpt2["logits"](weights, tokens[:, :-1])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits))

    hessian = tf.curvature.Hessian(loss, gpt2["load_weights"](), [np.int32([ids[:9]])])
    start, value = time.perf_counter(), float(hessian.eigh(1)[0][0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"eigenvalue {value:.1f} in {time.perf_counter() - start:.0f} s and {peak / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to run")
    parser.add_argument("--peers", default=os.path.expanduser("~/.cache/tapeflow-peers"))
    parser.add_argument("--seconds", type=float, default=1, help="to time each contender for")
    parser.add_argument("--small", action="store_true", help="few examples, to see that all runs")
    parser.add_argument("--gpt2", action="store_true", help=top_eigenvalue.__doc__)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure, options)
    elif options.gpt2:
        top_eigenvalue()
    else:
        agreements = [report(case, options) for case in CASES if re.search(options.only, case)]
        if not all(agreements):
            sys.exit("tapeflow's results differ from a peer's")


if __name__ == "__main__":
    main()
