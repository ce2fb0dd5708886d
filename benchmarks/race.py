#!/usr/bin/env python3
"""Times tapeflow beside TensorFlow, JAX and PyTorch on the same work, and compares results.

    python race.py batched --only 'lstm' --peers DIR

DIR holds one virtual environment per peer, named tf, jax and torch (see peers.sh); tapeflow is
taken from the Python that runs this script, and so are the peers if DIR is empty. `lead` is the
best peer's time over tapeflow's. gpu.py runs this with `--device`.
"""

import argparse
import functools
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import changing  # noqa: F401 (Each of these four adds its group.)
import field  # noqa: F401
import models  # noqa: F401
import numpy as np
import overheads  # noqa: F401
from contenders import CONTENDERS, Absent
from workloads import GROUPS

ENVIRONMENTS = {"tensorflow": "tf", "jax": "jax", "torch": "torch"}
FIELD = {
    "eager": "tapeflow,tf,jax,torch",
    "batched": "tapeflow,tf,tf-xla,jax,torch,torch-compile",
    "large": "tapeflow,tf,jax,torch",
    "overheads": "tapeflow,tf,jax,torch",
    "models": "tapeflow,tf,jax,torch",
    "field": "tapeflow,tf,jax,torch",
    "changing": "tapeflow,tf,jax,torch",
}
# Each of these workloads gets a process of its own, so that the peak memory is its own.
OWN_PROCESS = ("large", "models", "field", "changing")
# In deep networks, rounding differences flip some ReLUs.
TOLERANCE = {"resnet50": 0.1, "fc_batch_jacobian": 0.02}
TF32_TOLERANCE = 0.03  # Each factor is then rounded by up to 1 part in 2,000.
# A contender that runs away fails alone, instead of taking the machine with it.
MEMORY_CAP = 12 << 30


def leaves(tree):
    if isinstance(tree, (list, tuple)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [np.asarray(tree.detach().cpu() if hasattr(tree, "detach") else tree)]


def sample(result):
    """Up to 512 seeded entries of each output."""
    rng = np.random.default_rng(0)
    picked = (
        x[np.unravel_index(rng.integers(x.size, size=512), x.shape)] if x.ndim else x
        for x in leaves(result)
    )
    return np.concatenate([np.ravel(x) for x in picked]).tolist()


def timed(c, run, calls, wait_for_each=True):
    start = time.perf_counter()
    for _ in range(calls - 1):
        c.wait(run()) if wait_for_each else run()
    c.wait(run())
    return (time.perf_counter() - start) / calls


def nudged(tree):
    if isinstance(tree, (list, tuple)):
        return [nudged(branch) for branch in tree]
    return tree * 0.9 if "float" in str(tree.dtype) else tree


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_new_sizes(c, run):
    """The mean over sizes that are each met once, after some others from the whole range."""
    for call in range(1, 50, 3):
        c.wait(run.at(call)())
    steady = statistics.fmean(timed(c, run.at(call), 1) for call in range(2, 50) if call % 3 != 1)
    return steady, sample(c.wait(run.at(50)()))


def measure(c, run, seconds):
    start = time.perf_counter()
    result = c.wait(run())
    first = time.perf_counter() - start
    values = sample(result)
    del result

    if hasattr(run, "at"):
        steady, later = measure_new_sizes(c, run)
        return {"first": first, "steady": steady, "peak_mb": peak_mb(), "values": values + later}

    once = min(timed(c, run, 1) for _ in range(2))
    calls = max(1, int(seconds / 7 / once))
    # Waiting after each tiny call would time the wait.
    steady = statistics.median(
        timed(c, run, calls, once > 1e-4) for _ in range(7 if once < seconds else 3)
    )
    peak = peak_mb()

    # Check the warm path on new inputs too: a compiler that bakes them in returns a constant.
    if isinstance(run, functools.partial):
        run = functools.partial(run.func, *nudged(run.args))
    start = time.perf_counter()
    result = c.wait(run())
    if time.perf_counter() - start > 10 * steady + 0.1:
        return {"error": "recompiles for new input values"}
    return {"first": first, "steady": steady, "peak_mb": peak, "values": values + sample(result)}


def work(args):
    if args.device != "GPU":  # CUDA reserves far more addresses than it uses.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    c = CONTENDERS[args.worker][1](args.group)
    if args.device != "CPU":
        c.move_to(args.device, args.tf32)
    for name in args.names:
        try:
            run = GROUPS[args.group][name](c, lambda size: max(2, round(size * args.scale)))
            row = measure(c, run, args.seconds)
            # A workload that draws random numbers is compared where they have no effect.
            if hasattr(run, "repeatable") and "values" in row:
                row["values"] = sample(c.wait(run.repeatable()))
        except Absent:
            row = {"absent": True}
        except Exception as error:
            row = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:120]}
        print("ROW", json.dumps({"name": name, **row}), flush=True)


def launch(args, contender, names):
    package = CONTENDERS[contender][0]
    python = (
        os.path.join(args.peers, ENVIRONMENTS[package], "bin/python")
        if args.peers and package in ENVIRONMENTS
        else sys.executable
    )
    command = [python, __file__, args.group, "--worker", contender, "--names", *names]
    command += ["--scale", str(args.scale), "--seconds", str(args.seconds)]
    command += ["--device", args.device, "--tf32" if args.tf32 else "--no-tf32"]
    # These two pin OpenBLAS to an older processor's kernels.
    env = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    with (
        tempfile.TemporaryDirectory() as cache
    ):  # First calls are timed without a warm compile cache.
        env |= {
            "TAPEFLOW_CACHE_DIR": cache,
            "TORCHINDUCTOR_CACHE_DIR": cache,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        try:
            done = subprocess.run(
                command, capture_output=True, env=env, timeout=args.timeout * len(names)
            )
            output, why = (
                done.stdout,
                (done.stderr.decode().strip().splitlines() or ["died"])[-1][:120],
            )
        except subprocess.TimeoutExpired as late:
            output, why = late.stdout or b"", "timed out"
    rows = [
        json.loads(line[4:]) for line in output.decode().splitlines() if line.startswith("ROW ")
    ]
    return {name: {"error": why} for name in names} | {row["name"]: row for row in rows}


def distance(mine, theirs):
    if mine.shape != theirs.shape:
        return np.inf
    return np.linalg.norm(mine - theirs) / (np.linalg.norm(theirs) or 1.0)


def mark_disagreement(name, rows, tf32):
    """Fails each contender whose values no other framework confirms."""
    tolerance = next((t for prefix, t in TOLERANCE.items() if name.startswith(prefix)), 2e-3)
    tolerance = max(tolerance, TF32_TOLERANCE) if tf32 else tolerance
    values = {
        who: np.array(row.pop("values"), float) for who, row in rows.items() if "values" in row
    }
    for who, mine in values.items():
        others = [v for other, v in values.items() if CONTENDERS[other][0] != CONTENDERS[who][0]]
        errors = [distance(mine, v) for v in others]
        if errors and not min(errors) < tolerance:
            rows[who]["error"] = f"values differ by {min(errors):.2g}"


def duration(seconds):
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def finished(rows):
    return {who: row for who, row in rows.items() if "steady" in row and "error" not in row}


def lead_of(rows):
    """The best peer's time over tapeflow's, or 0 if either is missing."""
    times = {who: row["steady"] for who, row in finished(rows).items()}
    ours = times.pop("tapeflow", None)
    return min(times.values()) / ours if ours and times else 0.0


def report(name, rows, own_process):
    good, lead = finished(rows), lead_of(rows)
    print(f"{name}: lead {lead:.2f}x")
    for who, row in rows.items():
        figures = row.get("error", f"{'absent':>9}")
        if who in good:
            figures = f"{duration(row['steady']):>9}   first call {duration(row['first']):>9}"
        memory = f"   peak {row['peak_mb']:.0f} MB" if own_process and who in good else ""
        print(f"    {who:<14}{figures}{memory}", flush=True)
    return lead


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--only", default="", help="regular expression over workload names")
    parser.add_argument("--contenders", help=f"of {', '.join(CONTENDERS)}")
    parser.add_argument(
        "--peers", default=os.environ.get("PEERS", os.path.expanduser("~/.cache/tapeflow-peers"))
    )
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiplies batch sizes and widths"
    )
    parser.add_argument("--seconds", type=float, default=0.7, help="timing budget per workload")
    parser.add_argument(
        "--timeout", type=float, default=400, help="seconds per workload and contender"
    )
    parser.add_argument(
        "--lead", type=float, help="exit 1 unless the geometric mean of the leads reaches this"
    )
    parser.add_argument("--device", choices=["CPU", "XLA_CPU", "GPU"], default="CPU")
    parser.add_argument(
        "--tf32",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="lets every contender use TensorFloat-32 on a GPU",
    )
    parser.add_argument("--json", help="also write the figures to this file")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--names", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args)

    names = [name for name in GROUPS[args.group] if re.search(args.only, name)]
    table, leads = {}, []
    for together in [[name] for name in names] if args.group in OWN_PROCESS else [names]:
        runs = {
            who: launch(args, who, together)
            for who in (args.contenders or FIELD[args.group]).split(",")
        }
        for name in together:
            table[name] = {who: rows[name] for who, rows in runs.items()}
            mark_disagreement(name, table[name], args.tf32)
            leads.append(report(name, table[name], len(together) == 1))
    if args.json:
        with open(args.json, "w") as file:
            json.dump(table, file, indent=1)
    mean = statistics.geometric_mean(leads) if leads and all(leads) else 0.0
    print(f"{args.group}: geometric mean lead {mean:.2f}x, smallest {min(leads, default=0):.2f}x")
    sys.exit(args.lead is not None and mean < args.lead)


if __name__ == "__main__":
    main()
