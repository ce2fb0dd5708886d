"""The nodes that draw from several datasets."""

from collections.abc import Iterator

import numpy as np

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.types import Tensor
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
    attempt,
)
from tapeflow.data.tables import Column, Positions, Reader, width


class Zip(Node):
    """One element of each input at a time, until one of them ends."""

    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs)
        self._inputs = inputs
        sizes = [x.cardinality for x in inputs if x.cardinality != INFINITE_CARDINALITY]
        self.cardinality = min(sizes, default=INFINITE_CARDINALITY)  # An unknown one is the least.
        columns: list[Column] = []
        for node in inputs:
            if node.columns is None:
                return
            offset = width(columns) if columns else 0
            columns += [x._replace(source=x.source + offset) for x in node.columns]
        self.columns = columns

    def _items(self, run: Run) -> Iterator[Item]:
        for items in zip(*(node.items(run) for node in self._inputs), strict=False):
            element: Element = ()
            for item in items:
                if isinstance(item, Failure):
                    yield item  # In the place of all of them, so that the inputs stay in step.
                    break
                element += item
            else:
                yield element

    def positions(self, run: Run) -> Iterator[Positions]:
        readers = [Reader(node.positions(run)) for node in self._inputs]
        while count := min(reader.ready() for reader in readers):
            yield np.hstack([reader.read(count) for reader in readers])


class Concatenate(Node):
    def __init__(self, *inputs: Node) -> None:
        super().__init__(*inputs)
        # Flat, so that a long chain is no deep recursion.
        self._inputs: list[Node] = []
        for node in inputs:
            self._inputs += node._inputs if isinstance(node, Concatenate) else [node]
        sizes = [node.cardinality for node in inputs]
        if INFINITE_CARDINALITY in sizes:
            self.cardinality = INFINITE_CARDINALITY
        elif UNKNOWN_CARDINALITY not in sizes:
            self.cardinality = sum(sizes)

    def _items(self, run: Run) -> Iterator[Item]:
        for node in self._inputs:
            yield from node.items(run)


class Choose(Node):
    """The next element of whichever input a dataset of indices names."""

    def __init__(self, stop_on_empty: bool, choices: Node, *inputs: Node) -> None:
        super().__init__(choices, *inputs)
        self._stop_on_empty, self._choices, self._inputs = stop_on_empty, choices, inputs

    def _items(self, run: Run) -> Iterator[Item]:
        passes = {i: node.items(run) for i, node in enumerate(self._inputs)}
        for choice in self._choices.items(run):
            index = choice if isinstance(choice, Failure) else attempt(self._index, choice)
            if isinstance(index, Failure):
                yield index
            elif index in passes:
                if (item := next(passes[index], None)) is not None:
                    yield item
                    continue
                del passes[index]
                if self._stop_on_empty or not passes:
                    return

    def _index(self, choice: Element) -> int:
        if not 0 <= (index := int(choice[0])) < len(self._inputs):
            raise InvalidArgumentError(f"{index} names none of {len(self._inputs)} datasets")
        return index


class Sample(Node):
    """The next element of a random input. `weights` gives a vector for each draw."""

    def __init__(
        self, stop_on_empty: bool, key: IntLike, fixed: bool, weights: Node, *inputs: Node
    ) -> None:
        self._seed = Seed(key, fixed)
        super().__init__(weights, *inputs, seeds=[self._seed])
        self._stop_on_empty, self._weights, self._inputs = stop_on_empty, weights, inputs

    def _items(self, run: Run) -> Iterator[Item]:
        generator = run.generator(self._seed)
        passes = [node.items(run) for node in self._inputs]
        is_open = np.ones(len(passes), bool)
        for given in self._weights.items(run):
            weights = given if isinstance(given, Failure) else attempt(self._checked, given[0])
            if isinstance(weights, Failure):
                yield weights
                continue
            while True:
                bounds = np.cumsum(weights * is_open)
                if not bounds[-1]:
                    return
                index = int(bounds.searchsorted(generator.random() * bounds[-1], side="right"))
                if (item := next(passes[index], None)) is not None:
                    yield item
                    break
                if self._stop_on_empty:
                    return
                is_open[index] = False

    def _checked(self, tensor: Tensor) -> np.ndarray:
        weights = to_numpy(tensor).astype(np.float64)
        is_sound = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
        if weights.shape != (len(self._inputs),) or not is_sound:
            raise InvalidArgumentError(
                f"weights must be {len(self._inputs)} finite numbers that are not negative and "
                f"not all zero, but are {weights}"
            )
        return weights
