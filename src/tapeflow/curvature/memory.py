"""How much memory a computation may take, and how much a graph needs."""

from __future__ import annotations

import functools
import numbers
import os

from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import identity
from tapeflow._src.primitives.ties import tie
from tapeflow._src.primitives.windows import windows
from tapeflow._src.runtime.cgroups import memory_limit
from tapeflow._src.util.errors import ResourceExhaustedError

DEFAULT_BUDGET = 4 << 30
_VIEWS = (identity, tie, windows, layout.reshape, layout.permute, layout.broadcast, layout.slice)


@functools.cache
def _machine_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, memory_limit() or physical)


def _in_words(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} bytes"


class Budget:
    """The bytes that a job may take beside its parameters and data.

    A user's budget is a limit. The default one only sizes blocks: a job that needs more at its
    smallest may take up to the machine's memory.
    """

    def __init__(self, memory: float | None) -> None:
        if memory is None:
            self.limit, self._source = _machine_bytes(), "the machine has"
        elif isinstance(memory, numbers.Real) and 1 <= memory < float("inf"):
            self.limit, self._source = int(memory), "its memory budget is"
        else:
            raise ValueError(f"memory must be None or a positive number of bytes, not {memory!r}")
        self.target = min(DEFAULT_BUDGET, self.limit // 2) if memory is None else self.limit

    def require(self, job: str, need: int, advice: str = "use smaller batches") -> None:
        if need > self.limit:
            raise ResourceExhaustedError(
                f"{job} needs about {_in_words(need)}, but {self._source} "
                f"{_in_words(self.limit)}; {advice}, or give it more memory"
            )

    def count(self, job: str, fixed: int, each: int, most: int) -> int:
        """How many items of `each` bytes to take at once: from one to `most`."""
        self.require(job, fixed + each)
        return max(1, min(most, (self.target - fixed) // max(each, 1)))


def _stored(graph: Graph) -> set[Symbol]:
    """The values that are likely to get a buffer. The compiler fuses the others away."""
    needed, stored = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if node.primitive in _VIEWS:
            if node.output in needed:
                needed.add(node.inputs[0])
        elif not node.primitive.cheap:
            needed.update(node.inputs)
            stored.update(node.outputs)
        else:
            stored.update(needed.intersection(node.outputs))
    return stored


def _inner_bytes(node: Node) -> int:
    return max(map(peak_bytes, node.graphs), default=0)


def peak_bytes(graph: Graph) -> int:
    """An estimate of the most that a graph's values take at once, with its results."""
    stored = _stored(graph)
    sources: dict[Symbol, frozenset[Symbol]] = {}  # The buffers from which each value is read.
    born, last_read = {}, {}
    for position, node in enumerate(graph.nodes):
        inputs = node.inputs[:1] if node.primitive is tie else node.inputs
        read = frozenset[Symbol]().union(*(sources.get(x, ()) for x in inputs))
        last_read.update(dict.fromkeys(read, position))
        for y in node.outputs:
            sources[y] = frozenset([y]) if y in stored else read
            if y in stored:
                born[y] = position
    for y in graph.outputs:
        last_read.update(dict.fromkeys(sources.get(y, ()), len(graph.nodes)))
    changes = [0] * (len(graph.nodes) + 2)
    for x, position in born.items():
        size = max(x.type.bytes, 0) if x.type.concrete else 0
        changes[position] += size
        changes[last_read.get(x, position) + 1] -= size
    live = peak = 0
    for node, change in zip(graph.nodes, changes, strict=False):
        live += change
        peak = max(peak, live + _inner_bytes(node))
    return peak


def total_bytes(graph: Graph) -> int:
    """An estimate of what a graph's values take if all are kept, as for a backward pass."""
    own = sum(max(x.type.bytes, 0) for x in _stored(graph) if x.type.concrete)
    return own + sum(total_bytes(inner) for node in graph.nodes for inner in node.graphs)
