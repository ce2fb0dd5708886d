"""The nodes that pick, repeat and reorder elements, and never look into them."""

import collections
import itertools
import operator
from collections.abc import Iterator

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.util.errors import InvalidArgumentError
from tapeflow.data.layouts import Element
from tapeflow.data.nodes import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Failure,
    Item,
    Node,
    Run,
    Seed,
    Transformation,
    at_least,
    resized,
)
from tapeflow.data.tables import Positions, Reader

_DRAWS_AT_ONCE = 256


class Take(Transformation):
    """The first elements, or all of them for a negative count."""

    def __init__(self, source: Node, count: IntLike) -> None:
        super().__init__(source)
        count, size = operator.index(count), source.cardinality
        self._count = None if count < 0 else count
        self.columns, self.cardinality = source.columns, size
        if count == 0 or (count > 0 and size == INFINITE_CARDINALITY):
            self.cardinality = count
        elif count > 0:
            self.cardinality = resized(size, lambda n: min(n, count))

    def _items(self, run: Run) -> Iterator[Item]:
        if self._count == 0:
            return
        taken = 0
        for item in self.source.items(run):
            yield item
            taken += not isinstance(item, Failure)
            if taken == self._count:
                return

    def positions(self, run: Run) -> Iterator[Positions]:
        return Reader(self.source.positions(run)).chunks(self._count)


class Stride(Transformation):
    """Every `step`th element, from the one at `first`."""

    def __init__(self, source: Node, first: int, step: int) -> None:
        super().__init__(source)
        self._first, self._step, self.columns = first, step, source.columns
        self.cardinality = resized(source.cardinality, lambda n: len(range(first, n, step)))

    def _items(self, run: Run) -> Iterator[Item]:
        ahead = self._first
        for item in self.source.items(run):
            if isinstance(item, Failure):
                yield item
            elif ahead:
                ahead -= 1
            else:
                yield item
                ahead = self._step - 1

    def positions(self, run: Run) -> Iterator[Positions]:
        ahead = self._first
        for chunk in self.source.positions(run):
            yield chunk[ahead :: self._step]
            ahead -= len(chunk)
            ahead = ahead if ahead >= 0 else ahead % self._step


def skip(source: Node, count: IntLike) -> Node:
    count = operator.index(count)
    return Take(source, 0) if count < 0 else Stride(source, count, 1)


def shard(source: Node, num_shards: IntLike, index: IntLike) -> Node:
    count, index = at_least(1, num_shards, "num_shards"), operator.index(index)
    if not 0 <= index < count:
        raise InvalidArgumentError(f"index must be from 0 to {count - 1}, not {index}")
    return Stride(source, index, count)


class Repeat(Transformation):
    """Several passes, or endless ones for a negative count. Those end if one is empty."""

    def __init__(self, source: Node, count: IntLike) -> None:
        super().__init__(source)
        self._count, self.columns = operator.index(count), source.columns
        if self._count == 0 or source.cardinality == 0:
            self.cardinality = 0
        elif self._count < 0:
            self.cardinality = INFINITE_CARDINALITY
        else:
            self.cardinality = resized(source.cardinality, lambda n: n * self._count)

    def _passes(self) -> Iterator[int]:
        return itertools.count() if self._count < 0 else iter(range(self._count))

    def _items(self, run: Run) -> Iterator[Item]:
        for _ in self._passes():
            items = self.source.items(run)
            if (first := next(items, None)) is not None:
                yield first
                yield from items
            elif self._count < 0:
                return

    def positions(self, run: Run) -> Iterator[Positions]:
        if self.cardinality != 0:
            for _ in self._passes():
                yield from self.source.positions(run)


class Shuffle(Transformation):
    """Each new element takes a random slot of a full buffer, whose old element is given out.

    Both ways of running make the same draws, so two datasets with one seed stay in step.
    """

    def __init__(self, source: Node, buffer_size: IntLike, key: IntLike, fixed: bool) -> None:
        self._seed = Seed(key, fixed)
        super().__init__(source, [self._seed])
        self.columns, self.cardinality = source.columns, source.cardinality
        self._size = None  # The buffer holds everything.
        if operator.index(buffer_size) != UNKNOWN_CARDINALITY:
            self._size = at_least(1, buffer_size, "buffer_size")
        elif source.cardinality == INFINITE_CARDINALITY:
            raise InvalidArgumentError("no buffer holds all of an infinite dataset")

    def _items(self, run: Run) -> Iterator[Item]:
        picker, mixer = run.generator(self._seed).spawn(2)
        buffer: list[Element] = []
        slots: collections.deque[int] = collections.deque()
        for item in self.source.items(run):
            if isinstance(item, Failure):
                yield item
            elif len(buffer) != self._size:
                buffer.append(item)
            else:
                if not slots:
                    slots.extend(_slots(picker, len(buffer), _DRAWS_AT_ONCE).tolist())
                slot = slots.popleft()
                leaving, buffer[slot] = buffer[slot], item
                yield leaving
        rest = collections.deque(buffer[i] for i in mixer.permutation(len(buffer)).tolist())
        buffer.clear()
        while rest:  # Lets go of each element as it is read.
            yield rest.popleft()

    def positions(self, run: Run) -> Iterator[Positions]:
        picker, mixer = run.generator(self._seed).spawn(2)
        reader = Reader(self.source.positions(run))
        buffer = reader.read(self._size)
        for chunk in reader.chunks():
            yield _exchange(buffer, _slots(picker, len(buffer), len(chunk)), chunk)
        yield buffer[mixer.permutation(len(buffer))]


def _slots(generator: np.random.Generator, size: int, count: int) -> np.ndarray:
    """Unlike those of `integers`, these draws do not depend on how many are made at once."""
    return (generator.random(count) * size).astype(np.int64)


def _exchange(buffer: Positions, slots: np.ndarray, arriving: Positions) -> Positions:
    """Puts each arriving row into its slot, as if in turn. Returns the rows that they push out."""
    order = np.argsort(slots, kind="stable")
    again = slots[order[1:]] == slots[order[:-1]]
    leaving = buffer[slots]
    leaving[order[1:][again]] = arriving[order[:-1][again]]
    last = order[np.append(~again, True)]
    buffer[slots[last]] = arriving[last]
    return leaving
