"""The nodes that pass elements on as they are: ahead of time, from a cache, or checked."""

import collections
import functools
import operator
import warnings
from collections.abc import Iterator

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.util.errors import FailedPreconditionError
from tapeflow.data.layouts import Element
from tapeflow.data.nodes import (
    AUTOTUNE,
    INFINITE_CARDINALITY,
    Failure,
    Item,
    Node,
    Run,
    Transformation,
    at_least,
)
from tapeflow.data.options import Options
from tapeflow.data.sources import Range, Slices
from tapeflow.data.tables import Positions
from tapeflow.data.threads import Task

_TUNED_BUFFER = 4  # Elements. Enough to even out a reader and a source that vary in speed.
_LONGEST_BUFFER = 1 << 16  # A task waits for each place, even if the dataset is far shorter.


class Prefetch(Transformation):
    def __init__(self, source: Node, buffer_size: IntLike) -> None:
        super().__init__(source)
        self.cardinality, self._size = source.cardinality, _TUNED_BUFFER
        if operator.index(buffer_size) != AUTOTUNE:
            self._size = min(at_least(0, buffer_size, "buffer_size"), _LONGEST_BUFFER)

    def _items(self, run: Run) -> Iterator[Item]:
        workers, fetch = run.workers(1), functools.partial(next, self.source.items(run), None)
        try:
            tasks: collections.deque[Task[Item | None]] = collections.deque(
                workers.submit(fetch) for _ in range(self._size)
            )
            while True:
                tasks.append(workers.submit(fetch))
                if (item := tasks.popleft().result()) is None:
                    return
                yield item
        finally:
            workers.stop()


class Cache(Transformation):
    """Keeps the elements of the first pass that reaches the end without an error."""

    def __init__(self, source: Node) -> None:
        super().__init__(source)
        self.cardinality = source.cardinality
        self._elements: list[Element] | None = None

    def _items(self, run: Run) -> Iterator[Item]:
        if self._elements is not None:
            yield from self._elements
            return
        elements, is_whole = [], True
        for item in self.source.items(run):
            if isinstance(item, Failure):
                is_whole = False
            else:
                elements.append(item)
            yield item
        if is_whole and self._elements is None:
            self._elements = elements


def cache(source: Node) -> Node:
    return source if isinstance(source, Slices | Range) else Cache(source)


class WithOptions(Transformation):
    def __init__(self, source: Node, options: Options) -> None:
        super().__init__(source)
        self.options += (options,)
        self.columns, self.cardinality = source.columns, source.cardinality

    def _items(self, run: Run) -> Iterator[Item]:
        return self.source.items(run)

    def positions(self, run: Run) -> Iterator[Positions]:
        return self.source.positions(run)


class IgnoreErrors(Transformation):
    def __init__(self, source: Node, warns: bool) -> None:
        super().__init__(source)
        self._warns = warns

    def _items(self, run: Run) -> Iterator[Item]:
        for item in self.source.items(run):
            if not isinstance(item, Failure):
                yield item
            elif self._warns:
                warnings.warn(f"an element is left out: {item.error!r}", RuntimeWarning, 2)


class Unique(Transformation):
    def _items(self, run: Run) -> Iterator[Item]:
        seen = set()
        for item in self.source.items(run):
            if isinstance(item, Failure):
                yield item
            elif (key := (item[0].dims, *to_numpy(item[0]).ravel().tolist())) not in seen:
                seen.add(key)
                yield item


class AssertCardinality(Transformation):
    def __init__(self, source: Node, cardinality: IntLike) -> None:
        super().__init__(source)
        self.cardinality = at_least(INFINITE_CARDINALITY, cardinality, "expected_cardinality")

    def _items(self, run: Run) -> Iterator[Item]:
        count = 0
        for item in self.source.items(run):
            if count == self.cardinality:
                yield self._failure("more")
                return
            count += 1
            yield item
        if count != self.cardinality:
            yield self._failure(f"only {count}")

    def _failure(self, found: str) -> Failure:
        expected = "endless" if self.cardinality == INFINITE_CARDINALITY else self.cardinality
        message = f"the dataset was said to have {expected} elements, but has {found}"
        return Failure(FailedPreconditionError(message))
