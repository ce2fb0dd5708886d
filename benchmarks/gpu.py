#!/usr/bin/env python3
"""Runs the device tests on a GPU, and races tapeflow there against JAX and PyTorch.

    python benchmarks/gpu.py [PART ...] [--device XLA_CPU] [--scale 0.1] [--list]

It installs nothing and needs no network. This Python must have tapeflow, a CUDA plugin and pytest,
and for the races JAX and PyTorch. Each part is stopped before it has taken ten minutes. A race
fails if a contender does, or if their values differ. Its figures are also written to --out.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from race import GROUPS

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570  # For each part.
SECONDS_FOR_A_CONTENDER = 150  # On each workload, so that a slow one leaves time for the others.
OP_SHARDS = 3
WORKLOADS_IN_A_PART = 4
CONTENDERS = "tapeflow,jax,torch"

TESTS = {
    "devices": ["tests/runtime/test_devices.py", "tests/runtime/test_device_calls.py"],
    "programs": [
        *sorted(map(str, ROOT.glob("tests/backends/test_xla*.py"))),
        "tests/fuzz/test_clipping.py::test_trial_on_xla",
        "tests/fuzz/test_rewrites.py::test_trial_on_xla",
        "--deselect=tests/backends/test_xla.py::test_op_table",
    ],
    **{
        f"ops-{i}": ["tests/backends/test_xla.py::test_op_table", f"--shard={i}/{OP_SHARDS}"]
        for i in range(1, OP_SHARDS + 1)
    },
}


def race_parts():
    """For each part, the workloads that it takes from each group."""
    parts = {"clipping": {}}
    for group in ("batched", "field", "large"):
        if clipped := [name for name in GROUPS[group] if "clipped" in name]:
            parts["clipping"][group] = clipped
        rest = [name for name in GROUPS[group] if name not in clipped]
        # Compiling a ResNet, with a search for each convolution, takes minutes.
        count = 2 if group == "large" else WORKLOADS_IN_A_PART
        for number, start in enumerate(range(0, len(rest), count), 1):
            parts[f"{group}-{number}"] = {group: rest[start : start + count]}
    return parts


RACES = race_parts()


def run(command, deadline, **variables):
    """Whether a command succeeds in time. A late one is ended, with all that it has started."""
    job = subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, start_new_session=True)
    try:
        return job.wait(max(0, deadline - time.monotonic())) == 0
    except subprocess.TimeoutExpired:
        print(f"\nstopped after {SECONDS} seconds", flush=True)
        return False
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()


def run_tests(args, part, deadline):
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "support.on_device"]
    command += [f"--device={args.device}", *TESTS[part]]
    if args.only:
        command += ["-k", args.only]
    if args.workers > 1 and importlib.util.find_spec("xdist"):
        command.append(f"--numprocesses={args.workers}")
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    return run(command, deadline, PYTHONPATH=os.pathsep.join(paths))


def run_races(args, part, deadline):
    passed = True
    for group, names in RACES[part].items():
        if not (names := [name for name in names if args.only in name]):
            continue
        figures = args.out / f"{part}-{group}.json"
        command = [sys.executable, "benchmarks/race.py", group, f"--only=^({'|'.join(names)})$"]
        command += [f"--contenders={args.contenders}", f"--peers={args.peers}"]
        command += [f"--device={args.device}", f"--scale={args.scale}", f"--json={figures}"]
        command += [f"--seconds={args.seconds}", "--tf32" if args.tf32 else "--no-tf32"]
        if not run([*command, f"--timeout={SECONDS_FOR_A_CONTENDER}"], deadline):
            return False
        table = json.loads(figures.read_text())
        passed &= not any("error" in row for rows in table.values() for row in rows.values())
    return passed


def report_setup(device):
    """Prints the versions at hand, and exits unless tapeflow can compute on the device."""
    prefixes = ("tapeflow", "jax", "torch", "nvidia-cu")
    found = {f"{d.name} {d.version}" for d in importlib.metadata.distributions()}
    print(", ".join(sorted(name for name in found if name.startswith(prefixes))), flush=True)
    trial = f"import tapeflow as tf\nwith tf.device('{device}:0'): print((tf.ones(2) + 1).device)"
    if not run([sys.executable, "-c", trial], time.monotonic() + SECONDS):
        sys.exit(f"{sys.executable} cannot run tapeflow on {device}:0")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them by default")
    parser.add_argument("--list", action="store_true", help="shows the parts, and runs none")
    parser.add_argument("--device", choices=["GPU", "XLA_CPU"], default="GPU")
    parser.add_argument("--only", default="", help="text in the names of tests and workloads")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count()), help="for tests")
    parser.add_argument("--contenders", default=CONTENDERS)
    parser.add_argument("--peers", default="", help="as for race.py; by default this Python")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies sizes in the races")
    parser.add_argument("--seconds", type=float, default=0.7, help="timing budget per workload")
    parser.add_argument("--tf32", action="store_true", help="lets all contenders use it")
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default=ROOT / "build/gpu")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in TESTS | RACES]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(TESTS | RACES)}")
    return args


def main():
    args = parse_arguments()
    if args.list:
        for part in TESTS | RACES:
            names = [name for names in RACES.get(part, {}).values() for name in names]
            print(f"{part:<12}{' '.join(names) or 'tests'}")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `run` ends its job.
    report_setup(args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    for part in args.parts or TESTS | RACES:
        print(f"\n== {part} ==", flush=True)
        start = time.monotonic()
        passed = (run_tests if part in TESTS else run_races)(args, part, start + SECONDS)
        outcomes[part] = passed, time.monotonic() - start
    print()
    for part, (passed, seconds) in outcomes.items():
        print(f"{part:<12}{'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    sys.exit(not all(passed for passed, _ in outcomes.values()))


if __name__ == "__main__":
    main()
