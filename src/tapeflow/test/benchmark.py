"""Benchmarks, and running a file of them or of tests."""

import argparse
import json
import re
import statistics
import sys
import time
import unittest
from collections.abc import Iterator, Sequence
from typing import Any

from tapeflow.test.case import evaluate


class Benchmark:
    """A base for classes whose `benchmark...` methods `main` runs, given `--benchmarks=REGEX`."""

    evaluate = staticmethod(evaluate)

    def report_benchmark(
        self,
        iters: int | None = None,
        cpu_time: float | None = None,
        wall_time: float | None = None,
        throughput: float | None = None,
        extras: dict[str, Any] | None = None,
        name: str | None = None,
        metrics: list[dict[str, Any]] | None = None,
    ) -> None:
        """Prints the figures as a line of JSON, by default under the running benchmark's name."""
        if extras is not None and not isinstance(extras, dict):
            raise TypeError(f"extras must be a dict, not {type(extras).__name__}")
        figures = {
            "name": f"{type(self).__name__}.{name or _running_benchmark()}",
            "iters": iters,
            "cpu_time": cpu_time,
            "wall_time": wall_time,
            "throughput": throughput,
            "extras": extras,
            "metrics": metrics,
        }
        print(json.dumps({k: v for k, v in figures.items() if v is not None}, default=_plain))

    def run_op_benchmark(
        self,
        sess: Any,
        op_or_tensor: Any,
        feed_dict: Any = None,
        burn_iters: int = 2,
        min_iters: int = 10,
        store_trace: bool = False,
        store_memory_usage: bool = True,
        name: str | None = None,
        extras: dict[str, Any] | None = None,
        mbs: float = 0,
    ) -> dict[str, Any]:
        """Reports and returns the median time of `sess.run`, and the rate for `mbs` megabytes.

        No trace or memory use is recorded.
        """
        times = []
        for _ in range(burn_iters + min_iters):
            start = time.perf_counter()
            sess.run(op_or_tensor, feed_dict=feed_dict)
            times.append(time.perf_counter() - start)
        median = statistics.median(times[burn_iters:])
        figures: dict[str, Any] = {"iters": min_iters, "wall_time": median, "name": name}
        figures |= {"extras": extras or {}, "throughput": mbs / median}
        self.report_benchmark(**figures)
        return figures


def _plain(value: Any) -> Any:
    return value.__array__().tolist() if hasattr(value, "__array__") else str(value)


def _running_benchmark() -> str:
    """The outermost benchmark method among the callers."""
    frame: Any = sys._getframe()
    name = "benchmark"
    while frame := frame.f_back:
        if frame.f_code.co_name.startswith("benchmark"):
            name = frame.f_code.co_name
    return name


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the main module's tests and exits, or the benchmarks that `--benchmarks` matches."""
    program, *arguments = argv or sys.argv
    parser = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    parser.add_argument("--benchmarks", "--benchmark_filter")
    options, others = parser.parse_known_args(arguments)
    if options.benchmarks is None:
        unittest.main(argv=[program, *others])
        return
    pattern = "" if options.benchmarks == "all" else options.benchmarks
    chosen = [
        (cls, name)
        for cls in dict.fromkeys(_subclasses(Benchmark))
        for name in dir(cls)
        if name.startswith("benchmark")
        and re.search(pattern, f"{cls.__module__}.{cls.__name__}.{name}")
    ]
    if not chosen:
        raise ValueError(f"no benchmark matches {options.benchmarks!r}")
    for cls, name in chosen:
        getattr(cls(), name)()
