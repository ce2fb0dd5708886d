"""Timing each kernel of the programs that run."""

import collections
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

import tapeflow._src._native as _native
from tapeflow._src.backends.cpu.instructions import Instruction
from tapeflow._src.ir.graph import Node, Options
from tapeflow._src.ir.types import TensorType
from tapeflow._src.runtime.backend import forget_programs
from tapeflow._src.templates.log import Compilation, listeners
from tapeflow._src.templates.patterns import Later

if TYPE_CHECKING:
    from tapeflow._src.backends.cpu.launches import Launch
    from tapeflow._src.compiler.schedule.steps import Opaque

_END = -1  # The label of the mark after a kernel.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One step of a program.

    Attributes:
        name: The last primitive in it, and the type of its result.
        source: The op and the line of the user's code that it came from.
        flops: The arithmetic operations in one run.
        bytes: The total size of the buffers that one run reads and writes.
    """

    name: str
    source: str
    flops: int
    bytes: int


@dataclasses.dataclass
class Row:
    """All the runs of a kernel.

    Attributes:
        kernel: What ran.
        calls: How many times it ran.
        seconds: The total time of those runs.
    """

    kernel: Kernel
    calls: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        per_nanosecond = self.calls / max(self.seconds * 1e9, 1)
        rates = (
            f"{self.kernel.flops * per_nanosecond:8.1f} {self.kernel.bytes * per_nanosecond:7.1f}"
        )
        what = f"{self.kernel.name}  {self.kernel.source}"
        return f"{self.seconds * 1e3:10.3f} {self.calls:6} {rates}  {what}"


class Profile:
    """Records every CPU kernel that runs inside its `with` block.

    Programs are compiled again on entry and after exit, so a profile costs nothing at other times.
    `compilations` lists what was compiled in the block, and why. Work on XLA's devices is not
    recorded. Read the results after the block has ended. Only one profile can record at a time.

    Raises:
        RuntimeError: On entry, if another profile is recording.

    Examples:
        >>> x = tf.ones([64, 64])
        >>> with tf.profiler.Profile() as profile:
        ...     for _ in range(3):
        ...         y = x @ x
        >>> [(row.calls, row.kernel.flops) for row in profile.rows()]
        [(3, 524288)]
    """

    active: "Profile | None" = None

    def __init__(self) -> None:
        self._labels: dict[Kernel, int] = {}
        self._compilations: list[Compilation] = []
        self._marks = np.zeros((0, 3), np.int64)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle of the first release has no compilations."""
        vars(self).update({"_compilations": []} | state)

    def __enter__(self) -> "Profile":
        if Profile.active:
            raise RuntimeError("another profile is already recording")
        Profile.active = self
        listeners.append(self._compilations.append)
        forget_programs()
        _native.take_marks()
        return self

    def __exit__(self, *_: object) -> None:
        Profile.active = None
        listeners.remove(self._compilations.append)
        forget_programs()
        self._marks = np.frombuffer(_native.take_marks(), np.int64).reshape(-1, 3)

    def _around(
        self, instruction: Instruction, node: Node, flops: int, size: int, symbolic: bool
    ) -> list[Instruction]:
        types = [x.type for x in node.outputs[:2]]
        details = node.primitive.name, types, str(node.origin or ""), flops, size
        label = Later(self._label, *details) if symbolic else self._label(*details)
        return [("mark", label), instruction, ("mark", _END)]

    def _label(
        self, name: str, types: Sequence[TensorType], source: str, flops: int, size: int
    ) -> int:
        kernel = Kernel(f"{name} {' '.join(map(str, types))}", source, flops, size)
        return self._labels.setdefault(kernel, len(self._labels))

    def _spans(self) -> Iterator[tuple[Kernel, int, int, int]]:
        """(kernel, thread, start, duration) in nanoseconds. A loop's span holds its body's."""
        kernels, started = list(self._labels), collections.defaultdict(list)
        for label, thread, time in self._marks.tolist():
            if label != _END:
                started[thread].append((label, time))
            elif started[thread]:
                label, start = started[thread].pop()
                yield kernels[label], thread, start, time - start

    def rows(self) -> list[Row]:
        """Totals the runs of each kernel.

        The row of a loop includes the time of its body, whose kernels have rows too.

        Returns:
            One row for each kernel, slowest first. A row has `calls`, `seconds` and `kernel`, which
            has `name`, `source` (the user's op and line), and the `flops` and `bytes` of one run.
        """
        found: dict[Kernel, Row] = {}
        for kernel, _, _, duration in self._spans():
            row = found.setdefault(kernel, Row(kernel))
            row.calls += 1
            row.seconds += duration / 1e9
        return sorted(found.values(), key=lambda row: -row.seconds)

    def compilations(self) -> list[Compilation]:
        """Lists the traces, derivatives and programs that calls in the block had to wait for.

        The first run of each program is among them, since entering the block drops all programs.

        Returns:
            One item for each, in order, with `name`, `source` (the user's line), `seconds` and
            `reason`. Where earlier work was for other sizes, the reason is the guard that failed.

        Examples:
            >>> with tf.profiler.Profile() as profile:
            ...     for rows in (20, 50, 70):
            ...         y = tf.tanh(tf.constant(np.zeros((rows, 3))))
            >>> profile.compilations()[-1].reason
            'a guard failed: 16 <= inputs[0].shape[0] <= 63, but it is 70'
        """
        return list(self._compilations)

    def table(self, limit: int | None = 20) -> str:
        """Formats the slowest kernels, and then the slowest compilations, as a table.

        Args:
            limit: The most of each to list, or None for all.

        Returns:
            A header, and a line for each kernel with its total milliseconds, calls, GFLOP/s, GB/s,
            name and source. Compilations follow under a header of their own, if there were any.
        """
        header = f"{'ms':>10} {'calls':>6} {'GFLOP/s':>8} {'GB/s':>7}  kernel and source"
        lines = [header, *map(str, self.rows()[:limit])]
        if slowest := sorted(self._compilations, key=lambda one: -one.seconds)[:limit]:
            lines += ["", f"{'ms':>10}  compilation, source and reason", *map(str, slowest)]
        return "\n".join(lines)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace in the JSON format that Perfetto and Chrome open.

        Each run of a kernel is one event, on the thread that ran it.

        Args:
            path: The file to write. One that exists is replaced.
        """
        events = [
            {"name": kernel.name, "ph": "X", "pid": os.getpid(), "tid": thread % 2**31}
            | {"ts": start / 1e3, "dur": duration / 1e3, "args": dataclasses.asdict(kernel)}
            for kernel, thread, start, duration in self._spans()
        ]
        with open(path, "w") as file:
            json.dump({"traceEvents": events}, file)


def marked(
    instruction: Instruction, step: "Launch | Opaque", options: Options, flops: int = 0
) -> list[Instruction]:
    """A step's instruction, between marks if a profile is recording."""
    if not Profile.active:
        return [instruction]
    size = sum(buffer.bytes for buffer in {*step.reads, *step.writes})
    return Profile.active._around(instruction, step.node, flops, size, options.symbolic)
