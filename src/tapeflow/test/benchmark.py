"""Benchmarks, and running a file of them or of tests."""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
import time
import unittest
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tapeflow._src.dispatch.aliases import Nest
from tapeflow._src.graph_mode.operation import Feeds, Fetch
from tapeflow._src.graph_mode.session import Session
from tapeflow.test.case import evaluate


class Benchmark:
    """A base for classes whose `benchmark...` methods `main` runs, given `--benchmarks=REGEX`.

    Examples:
        >>> class Sums(tf.test.Benchmark):
        ...     def benchmark_small(self):
        ...         self.report_benchmark(iters=10, wall_time=0.5)
        >>> Sums().benchmark_small()
        {"name": "Sums.benchmark_small", "iters": 10, "wall_time": 0.5}
    """

    evaluate = staticmethod(evaluate)

    def report_benchmark(
        self,
        iters: int | None = None,
        cpu_time: float | None = None,
        wall_time: float | None = None,
        throughput: float | None = None,
        extras: dict[str, object] | None = None,
        name: str | None = None,
        metrics: Sequence[Mapping[str, object]] | None = None,
    ) -> None:
        """Prints the figures that are given, as one line of JSON.

        Args:
            iters: The number of iterations.
            cpu_time: Processor time, in seconds.
            wall_time: Elapsed time, in seconds.
            throughput: Megabytes per second.
            extras: Further values by name.
            name: What follows the name of the class. By default, the running benchmark method.
            metrics: Further figures, each a dict such as `{"name": "loss", "value": 0.1}`.
        """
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
        sess: Session,
        op_or_tensor: Nest[Fetch],
        feed_dict: Feeds | None = None,
        burn_iters: int = 2,
        min_iters: int = 10,
        store_trace: bool = False,
        store_memory_usage: bool = True,
        name: str | None = None,
        extras: dict[str, object] | None = None,
        mbs: float = 0,
    ) -> dict[str, Any]:
        """Times `sess.run`, and reports the median.

        Args:
            sess: The session to run in.
            op_or_tensor: What to fetch.
            feed_dict: Values for placeholders.
            burn_iters: How many runs come first and are not counted. The first one compiles.
            min_iters: How many runs are timed.
            store_trace: Has no effect.
            store_memory_usage: Has no effect.
            name: The name to report under.
            extras: Further values to report.
            mbs: The megabytes that one run processes, for the throughput.

        Returns:
            A dict with "iters", "wall_time", "name", "extras" and "throughput".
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


def _plain(value: object) -> object:
    """What JSON shows for a value that it has no form for."""
    return value.__array__().tolist() if hasattr(value, "__array__") else str(value)


def _running_benchmark() -> str:
    """The outermost benchmark method among the callers."""
    frame = sys._getframe().f_back
    name = "benchmark"
    while frame:
        if frame.f_code.co_name.startswith("benchmark"):
            name = frame.f_code.co_name
        frame = frame.f_back
    return name


def _subclasses(base: type[Benchmark]) -> Iterator[type[Benchmark]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the main module's tests and exits, or runs benchmarks.

    Args:
        argv: The command line, by default `sys.argv`. `--benchmarks=REGEX` runs the methods of
            Benchmark classes whose `module.Class.method` matches, and `--benchmarks=all` every
            one. Without that flag, the arguments go to `unittest.main`.

    Raises:
        ValueError: If no benchmark matches.
    """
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
