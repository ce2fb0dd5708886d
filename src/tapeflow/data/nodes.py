"""The stages of a pipeline, and the state of one pass through it.

A node never changes what it stands for, and makes a new Python iterator for each pass. An error
travels down the pipeline as a `Failure` in the place of an element, because a generator that raises
is finished, and a reader may well go on after a bad element.
"""

from __future__ import annotations

import collections
import hashlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ParamSpec, TypeAlias, TypeVar

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.util.errors import InvalidArgumentError
from tapeflow.data.layouts import Element
from tapeflow.data.options import Options
from tapeflow.data.tables import Column, Positions, rows
from tapeflow.data.threads import Workers

AUTOTUNE = -1
INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class Failure:
    """An error, which is raised when the reader gets this far."""

    def __init__(self, error: Exception) -> None:
        if isinstance(error, StopIteration):  # The reader would take it for the end.
            cause, error = error, RuntimeError("a dataset's function raised StopIteration")
            error.__cause__ = cause
        self.error = error


Item: TypeAlias = Element | Failure


def attempt(
    function: Callable[_Parameters, _Result], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> _Result | Failure:
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return Failure(error)


def at_least(least: int, value: IntLike, name: str) -> int:
    if (number := operator.index(value)) < least:
        raise InvalidArgumentError(f"{name} must be at least {least}, not {number}")
    return number


def _mixed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest())


class Seed:
    """One source of randomness in a pipeline. Unless it is `fixed`, each pass draws anew."""

    def __init__(self, key: IntLike, fixed: bool = False) -> None:
        self._key, self.fixed = operator.index(key), fixed
        self._iterators = itertools.count()

    def draw(self) -> int:
        return _mixed(self._key, 0 if self.fixed else next(self._iterators))


class Run:
    """What the nodes under one iterator share: their randomness, and their threads.

    All seeds are drawn at the start. So what a pass gives depends neither on how far earlier
    iterators read ahead, nor on the timing of threads, and `entropy` is enough to repeat it.
    """

    def __init__(self, entropy: dict[Seed, int], parent: Run | None = None) -> None:
        self.entropy = entropy
        self._passes: collections.Counter[Seed] = collections.Counter()
        self._workers: list[weakref.ref[Workers]] = parent._workers if parent else []

    def _draw(self, seed: Seed) -> int:
        if not seed.fixed:
            self._passes[seed] += 1
        return _mixed(self.entropy[seed], self._passes[seed])

    def generator(self, seed: Seed) -> np.random.Generator:
        """The random numbers for a node's next pass."""
        return np.random.default_rng(self._draw(seed))

    def open(self, node: Node) -> Iterator[Item]:
        """A pass through a dataset that was itself an element."""
        entropy = {x: self._draw(x) if x in self.entropy else x.draw() for x in node.seeds}
        return node.items(Run(entropy, self))

    def workers(self, limit: int) -> Workers:
        workers = Workers(limit)
        self._workers.append(weakref.ref(workers, self._workers.remove))
        return workers

    def close(self) -> None:
        for reference in list(self._workers):
            if (workers := reference()) is not None:
                workers.stop()


class Node:
    """A source, or a transformation of other nodes.

    One that only picks rows of arrays has `columns`, and works on many `positions` at a time.
    """

    cardinality = UNKNOWN_CARDINALITY
    columns: Sequence[Column] | None = None

    def __init__(self, *inputs: Node, seeds: Iterable[Seed] = ()) -> None:
        inherited = (seed for node in inputs for seed in node.seeds)
        self.seeds: tuple[Seed, ...] = tuple(dict.fromkeys([*inherited, *seeds]))
        self.options: tuple[Options, ...] = tuple(x for node in inputs for x in node.options)

    def items(self, run: Run) -> Iterator[Item]:
        """Starts a pass."""
        if self.columns is None:
            return self._items(run)
        return rows(self.columns, self.positions(run))

    def _items(self, run: Run) -> Iterator[Item]:
        raise NotImplementedError

    def positions(self, run: Run) -> Iterator[Positions]:
        """Starts a pass through a node that has `columns`."""
        raise NotImplementedError


class Transformation(Node):
    """A node with one input."""

    def __init__(self, source: Node, seeds: Iterable[Seed] = ()) -> None:
        super().__init__(source, seeds=seeds)
        self.source = source


def resized(cardinality: int, resize: Callable[[int], int]) -> int:
    """Applies a rule for finite sizes. An infinite or unknown one stays what it is."""
    return cardinality if cardinality < 0 else resize(cardinality)
