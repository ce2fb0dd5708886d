"""Looks for crashes, hangs and wrong results: `python -m fuzz.run --seconds 1200`, in tests/.

Each seed is one trial. Trials run in child processes under a cap on memory, between guard pages.
"""

import argparse
import ast
import dataclasses
import faulthandler
import functools
import importlib
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time
import traceback
import warnings

MEMORY_CAP = 4 << 30
TRIAL_SECONDS = 20  # Of processor time, so that a busy machine raises no alarm.
BATCH = 600  # Trials to a process.


def random_program(seed):
    """A random graph must give what the NumPy oracle does, at any vector width."""
    from support.random_programs import LARGE, RandomProgram

    from tapeflow._src.backends.cpu import target
    from tapeflow._src.backends.cpu.program import compile_program
    from tapeflow._src.ir.graph import Options

    rng = random.Random(seed)
    program = RandomProgram(seed, *rng.choice([(), (), (LARGE, 40_000, 8), (LARGE, 300_000, 8)]))
    options = Options(specialize=rng.random() < 0.5, optimize=rng.random() < 0.8)
    width, registers = rng.choice([(16, 16), (16, 32), (32, 16), (64, 32)])
    caches = rng.choice([{}, {"core_cache": 8 << 10, "shared_cache": 32 << 10}])
    machine = target.like_host(width, registers, **caches)

    def run():
        with target.overridden(machine):
            program.check(compile_program(dataclasses.replace(program.graph, options=options)))

    return f"{options}, vectors of {width} bytes", run


def bad_arguments(seed):
    """An op with spoiled arguments must work or refuse."""
    from fuzz.random_calls import RandomCall

    call = RandomCall(seed)
    return str(call), call.check


def from_module(name, seed):
    """The `trial` of one of the modules here, which names its own inputs if it fails."""
    module = importlib.import_module(f"fuzz.{name}")
    return name, functools.partial(module.trial, seed)


MODULES = [
    "rewrites",
    "clipping",
    "python_programs",
    "state",
    "spectra",
    "sparsity",
    "checkpoints",
    "op_sizes",
    "program_sizes",
    "pairwise",
]
TRIALS = {"programs": random_program, "arguments": bad_arguments}
TRIALS |= {name: functools.partial(from_module, name) for name in MODULES}


def work(kind, seeds, deadline):
    """Runs in the child. Names each trial before it starts, in case it never ends."""
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("ignore")
    for seed in itertools.takewhile(lambda _: time.time() < deadline, seeds):
        signal.setitimer(signal.ITIMER_PROF, TRIAL_SECONDS)
        print(f"start {seed}", flush=True)
        description, run = TRIALS[kind](seed)
        print(f"about {description!r}", flush=True)
        try:
            run()
        except Exception:
            print(f"fault {traceback.format_exc(-3)[-1200:]!r}", flush=True)


def supervise(kind, seeds, deadline):
    """Runs one child. Returns the first seed that it did not reach, and what went wrong."""
    guard = "before" if seeds.start // BATCH % 3 == 2 else "after"
    settings = {"TAPEFLOW_GUARD": guard, "TAPEFLOW_VERIFY": "1", "TAPEFLOW_CACHE_DIR": ""}
    settings["PYTHONPATH"] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    command = [sys.executable, "-m", "fuzz.run", kind, "--child", f"--seed={seeds.start}"]
    command += [f"--trials={len(seeds)}", f"--seconds={deadline - time.time()}"]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    seed, description, faults = seeds.start, "", []
    for word, _, rest in (line.partition(" ") for line in child.stdout.splitlines()):
        if word == "start":
            seed, description = int(rest), ""
        elif word == "about":
            description = ast.literal_eval(rest)
        elif word == "fault":
            faults.append(f"{kind} --seed={seed}: {description}\n{ast.literal_eval(rest)}")
    if child.returncode:
        ending = f"ended with status {child.returncode}\n{child.stderr[:1500]}"
        faults.append(f"{kind} --seed={seed}: {description}\n{ending}")
    return seed + 1, faults


def fuzz(kind, first, trials, seconds):
    """Prints each fault, and returns how many there were."""
    deadline, seed, found = time.time() + seconds, first, 0
    while seed < first + trials and time.time() < deadline:
        stop = min(first + trials, (seed // BATCH + 1) * BATCH)
        seed, faults = supervise(kind, range(seed, stop), deadline)
        found += len(faults)
        print(*faults, sep="\n", end="\n" * bool(faults), flush=True)
    print(f"{kind}: {found} faults in {seed - first} trials from --seed={first}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", choices=TRIALS, help="by default, all in turn")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    parser.add_argument("--trials", type=int, default=10**9, help="at most so many of each kind")
    parser.add_argument("--child", action="store_true", help="run here, as under a debugger")
    args = parser.parse_args()
    if args.child:
        seeds = range(args.seed, args.seed + args.trials)
        return work(args.kind, seeds, time.time() + args.seconds)
    kinds = [args.kind] if args.kind else list(TRIALS)
    return sum(fuzz(kind, args.seed, args.trials, args.seconds / len(kinds)) for kind in kinds) > 0


if __name__ == "__main__":
    sys.exit(main())
