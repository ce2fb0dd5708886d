#!/usr/bin/env python3
"""Measures what `import tapeflow` costs beside `import numpy`, and the machine's FMA peak.

The peak is what the race's GFLOP/s are a share of.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

from tapeflow._src.backends.cpu.target import host
from tapeflow._src.runtime.threads import available_cores

IMPORT = """
from time import perf_counter, thread_time
wall, cpu = perf_counter(), thread_time()
import {}
print(perf_counter() - wall, thread_time() - cpu)
"""
STEPS = 20_000_000  # Of the FMA loop, which then runs for about a tenth of a second.


def import_seconds(module):
    """The wall time and the importing thread's processor time, in a fresh process."""
    # An installed package has its bytecode on disk.
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    output = subprocess.check_output([sys.executable, "-c", IMPORT.format(module)], env=env)
    return [float(figure) for figure in output.split()]


def report_imports(repeats):
    import_seconds("tapeflow")
    # In turns, so that a change in the machine's load meets both alike.
    runs = [import_seconds("tapeflow") + import_seconds("numpy") for _ in range(repeats)]
    medians = [1e3 * statistics.median(column) for column in zip(*runs, strict=True)]
    for clock, ours, numpy in zip(("wall", "processor"), medians[:2], medians[2:], strict=True):
        times = f"tapeflow {ours:.0f} ms, numpy {numpy:.0f} ms"
        print(f"import, {clock} time: {times}, ratio {ours / numpy:.2f}")


def fma_loop(lanes, chains):
    """LLVM IR for independent chains of float32 multiply-adds, which touch no memory."""
    vector, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    square = f"{vector} %x, {vector} %x"

    def each(line):
        return "\n".join(map(line, range(chains)))

    return f"""
    declare {vector} {fma}({vector}, {vector}, {vector})
    define void @loop(i64 %steps, ptr %data) {{
    entry:
      %x = load volatile {vector}, ptr %data, align 4
      {each(lambda i: f"%first{i} = load volatile {vector}, ptr %data, align 4")}
      br label %body
    body:
      %step = phi i64 [%steps, %entry], [%left, %body]
      {each(lambda i: f"%sum{i} = phi {vector} [%first{i}, %entry], [%next{i}, %body]")}
      {each(lambda i: f"%next{i} = call {vector} {fma}({square}, {vector} %sum{i})")}
      %left = sub i64 %step, 1
      %done = icmp eq i64 %left, 0
      br i1 %done, label %exit, label %body
    exit:
      {each(lambda i: f"store volatile {vector} %next{i}, ptr %data, align 4")}
      ret void
    }}"""


def report_peak(repeats):
    target, cores = host(), available_cores()
    # Enough chains to hide the latency of every FMA unit, and few enough to stay in registers.
    lanes, chains = target.vector_bytes // 4, target.registers * 3 // 4
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(fma_loop(lanes, chains)), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)
    loop = signature(engine.get_function_address("loop"))  # Runs without Python's lock.

    def seconds(pool):
        data = [(ctypes.c_float * lanes)(*[1.0] * lanes) for _ in range(cores)]
        start = time.perf_counter()
        list(pool.map(loop, [STEPS] * cores, data))
        return time.perf_counter() - start

    with ThreadPoolExecutor(cores) as pool:
        best = min(seconds(pool) for _ in range(repeats))
    peak = 2 * lanes * chains * STEPS * cores / best / 1e9
    print(f"FMA peak: {peak:.0f} GFLOP/s in float32, {cores} {target.cpu} cores, {lanes} lanes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)
    repeats = parser.parse_args().repeats
    report_imports(repeats)
    report_peak(repeats)


if __name__ == "__main__":
    main()
