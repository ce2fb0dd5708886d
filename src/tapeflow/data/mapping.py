"""The nodes that call the user's functions."""

import collections
import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Iterator

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.runtime.threads import available_cores
from tapeflow.data.functions import ElementFunction
from tapeflow.data.handles import handle_for, target_of
from tapeflow.data.layouts import Element
from tapeflow.data.nodes import (
    AUTOTUNE,
    Failure,
    Item,
    Node,
    Run,
    Transformation,
    at_least,
    attempt,
)
from tapeflow.data.sources import Elements, detached
from tapeflow.data.threads import Task, Workers

# With AUTOTUNE, a few calls are timed. One that is quicker than this costs less than handing it to
# another thread and back. The elements are the same either way.
_TRIAL_CALLS, _WORTH_A_THREAD = 4, 2e-4


def thread_count(value: IntLike | None, name: str = "num_parallel_calls") -> int:
    """How many threads a node is to have, which is 0 for none at all."""
    if value is None:
        return 0
    if operator.index(value) == AUTOTUNE:
        return max(2, available_cores())
    return at_least(1, value, name)


class _Calling(Transformation):
    def __init__(self, source: Node, function: ElementFunction) -> None:
        self.function = function.bound()
        super().__init__(source, self.function.seeds)

    def _results(self, run: Run) -> Iterator[tuple[Element, Element] | Failure]:
        """Each element, with the function's result for it."""
        call = self.function.caller(run)
        for item in self.source.items(run):
            if isinstance(item, Failure):
                yield item
            else:
                result = attempt(call, *item)
                yield result if isinstance(result, Failure) else (item, result)


class Map(_Calling):
    def __init__(self, source: Node, function: ElementFunction, calls: IntLike | None) -> None:
        super().__init__(source, function)
        self.cardinality, self._threads = source.cardinality, thread_count(calls)
        self._tunes = calls is not None and operator.index(calls) == AUTOTUNE
        if self.function.writes_variables:  # The order of its calls matters.
            self._threads = 0

    def _call(self, item: Item, extras: Element) -> Item:
        return item if isinstance(item, Failure) else attempt(self.function.run, *item, *extras)

    def _items(self, run: Run) -> Iterator[Item]:
        calls = zip(self.source.items(run), self.function.extras(run), strict=False)
        threads = self._threads
        if threads and self._tunes and not self.function.calls_python:
            for call in itertools.islice(calls, _TRIAL_CALLS):
                start = time.perf_counter()
                result = self._call(*call)
                if time.perf_counter() - start < _WORTH_A_THREAD:
                    threads = 0
                yield result
        if threads:
            tasks = (functools.partial(self._call, *call) for call in calls)
            yield from _in_order(tasks, run.workers(threads), 2 * threads)
        else:
            yield from itertools.starmap(self._call, calls)


def _in_order(calls: Iterable[Callable[[], Item]], workers: Workers, ahead: int) -> Iterator[Item]:
    tasks: collections.deque[Task[Item]] = collections.deque()
    try:
        for call in calls:
            tasks.append(workers.submit(call))
            if len(tasks) >= ahead:
                yield tasks.popleft().result()
        while tasks:
            yield tasks.popleft().result()
    finally:
        workers.stop()


class Filter(_Calling):
    """The elements for which a predicate holds. With `ends`, the first other one is the end."""

    def __init__(self, source: Node, predicate: ElementFunction, ends: bool) -> None:
        super().__init__(source, predicate)
        self._ends = ends

    def _items(self, run: Run) -> Iterator[Item]:
        for pair in self._results(run):
            if isinstance(pair, Failure):
                yield pair
            elif pair[1][0]:
                yield pair[0]
            elif self._ends:
                return


class Scan(_Calling):
    """Its function takes a state and an element, and gives the next state and an element."""

    def __init__(
        self, source: Node, function: ElementFunction, state: Element, gives_states: bool = False
    ) -> None:
        super().__init__(source, function)
        self._gives_states = gives_states
        self.cardinality, self.state = source.cardinality, tuple(map(detached, state))

    def _items(self, run: Run) -> Iterator[Item]:
        call, state = self.function.caller(run), self.state
        for item in self.source.items(run):
            result = item if isinstance(item, Failure) else attempt(call, *state, *item)
            if isinstance(result, Failure):
                yield result
            else:
                state = result[: len(state)]
                yield state if self._gives_states else result[len(state) :]


class FlatMap(_Calling):
    """The elements of the datasets that a function makes, one dataset after another."""

    def _passes(self, run: Run) -> Iterator[Iterator[Item]]:
        for pair in self._results(run):
            yield iter([pair]) if isinstance(pair, Failure) else run.open(target_of(pair[1][0]))

    def _items(self, run: Run) -> Iterator[Item]:
        for items in self._passes(run):
            yield from items


class Interleave(FlatMap):
    """Takes a block from each of several open datasets in turn."""

    def __init__(
        self,
        source: Node,
        function: ElementFunction,
        cycle_length: IntLike | None,
        block_length: IntLike | None,
        calls: IntLike | None,
    ) -> None:
        super().__init__(source, function)
        self._cycle = available_cores()
        if cycle_length is not None and operator.index(cycle_length) != AUTOTUNE:
            self._cycle = at_least(1, cycle_length, "cycle_length")
        self._block = 1 if block_length is None else at_least(1, block_length, "block_length")
        self._threads = min(thread_count(calls), self._cycle)

    def _items(self, run: Run) -> Iterator[Item]:
        workers = run.workers(self._threads)

        def next_block(items: Iterator[Item]) -> Callable[[], Iterable[Item]]:
            block = itertools.islice(items, self._block)
            return workers.submit(lambda: list(block)).result if self._threads else lambda: block

        try:
            passes = self._passes(run)
            turns = collections.deque(
                (items, next_block(items)) for items in itertools.islice(passes, self._cycle)
            )
            while turns:
                (items, block), count = turns.popleft(), 0
                for item in block():
                    count += 1
                    yield item
                following = items if count == self._block else next(passes, None)
                if following is not None:
                    turns.append((following, next_block(following)))
        finally:
            workers.stop()


class GroupByWindow(_Calling):
    """Collects elements by key, and gives those that `reduce` makes of each full group."""

    def __init__(
        self, source: Node, key: ElementFunction, reduce: ElementFunction, size: ElementFunction
    ) -> None:
        super().__init__(source, key)
        self._reduce, self._size = reduce.bound(), size.bound()
        self.seeds += (*self._reduce.seeds, *self._size.seeds)

    def _items(self, run: Run) -> Iterator[Item]:
        reduce, size_for = self._reduce.caller(run), self._size.caller(run)
        groups: dict[int, tuple[Element, int, list[Element]]] = {}

        def start(key: Element) -> None:
            groups[int(key[0])] = key, at_least(1, size_for(*key)[0], "the window size"), []

        def flush(number: int) -> Iterator[Item]:
            key, _, elements = groups.pop(number)
            result = attempt(reduce, *key, handle_for(Elements(elements)))
            return iter([result]) if isinstance(result, Failure) else run.open(target_of(result[0]))

        for pair in self._results(run):
            if isinstance(pair, Failure):
                yield pair
                continue
            element, key = pair
            if (number := int(key[0])) not in groups and (failure := attempt(start, key)):
                yield failure
                continue
            _, size, elements = groups[number]
            elements.append(element)
            if len(elements) == size:
                yield from flush(number)
        for number in sorted(groups):
            yield from flush(number)
