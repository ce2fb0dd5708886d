#!/usr/bin/env python3
"""Times clipped gradients, curvature, roots and jets beside their specialist libraries.

    benchmarks/curvature_peers.sh
    python benchmarks/curvature.py [--only REGEX] [--small]

Each contender runs in a process of its own, on the same numbers. `lead` is a contender's time over
tapeflow's, and `differs` the largest gap between their results, relative to the largest element.
"""

import argparse
import os
import re
import statistics
import sys
import time

import curvature_work
import implicit_work
import numpy as np
from workers import WorkerError, launch

CASES = curvature_work.CASES | implicit_work.CASES
CONTENDERS = curvature_work.CONTENDERS | implicit_work.CONTENDERS
TOLERANCE = 5e-3  # Rounding flips a few ReLUs and pooling windows.


def measure(case, contender, small, seconds, path):
    """Runs in the contender's own environment."""
    work = CONTENDERS[contender][1](CASES[case][0](small))
    values, run = work if isinstance(work, tuple) else (work(), work)
    run()
    times = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    flat = np.concatenate([np.ravel(part) for part in values])
    np.savez(path, time=statistics.median(times), values=flat)


def report(case, options):
    """Prints a case's rows, and returns whether all that ran agree with tapeflow."""
    ours, agree = None, True
    for name in CASES[case][1]:
        row = f"{case:20} {name:26}"
        try:
            result = launch(case, name, options.peers, CONTENDERS[name][0])
        except WorkerError as error:
            print(row, error, flush=True)
            if ours is None:
                return False
            continue
        ours = ours or result
        row += f"{1e3 * result['time']:10.2f} ms"
        if name.endswith("plain"):
            row += f"   clipping costs {ours['time'] / result['time']:.2f} of these"
        elif result is not ours:
            gap = np.abs(result["values"] - ours["values"]).max() / np.abs(ours["values"]).max()
            row += f"   lead {result['time'] / ours['time']:5.2f}   differs {gap:.0e}"
            agree &= bool(gap < TOLERANCE)
        print(row, flush=True)
    return agree


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to run")
    parser.add_argument("--peers", default=os.path.expanduser("~/.cache/tapeflow-peers"))
    parser.add_argument("--seconds", type=float, default=2, help="to time each contender for")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that all runs")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        case, contender, path = options.measure
        measure(case, contender, options.small, options.seconds, path)
    elif not all([report(case, options) for case in CASES if re.search(options.only, case)]):  # noqa: C419
        sys.exit("tapeflow failed, or its results differ from a peer's")


if __name__ == "__main__":
    main()
