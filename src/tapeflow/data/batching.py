"""The nodes that join elements into batches and windows, and take batches apart."""

import itertools
from collections.abc import Iterator, Sequence

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.ir.types import Tensor
from tapeflow.data import stacking
from tapeflow.data.handles import handle_for
from tapeflow.data.layouts import Element, Layout
from tapeflow.data.nodes import (
    Failure,
    Item,
    Node,
    Run,
    Transformation,
    at_least,
    attempt,
    resized,
)
from tapeflow.data.sources import Elements
from tapeflow.data.tables import Reader


class _Grouping(Transformation):
    """Joins runs of elements, whose lengths are the `sizes` in turn."""

    def __init__(
        self, source: Node, sizes: Sequence[IntLike], drop_remainder: bool | Tensor
    ) -> None:
        super().__init__(source)
        self._sizes = [at_least(1, size, "batch_size") for size in sizes]
        self._drops = bool(drop_remainder)
        self.cardinality = resized(source.cardinality, self._count)

    def _count(self, elements: int) -> int:
        cycles, left = divmod(elements, sum(self._sizes))
        count = cycles * len(self._sizes)
        for size in self._sizes:
            if left >= size or (left > 0 and not self._drops):
                count += 1
            left -= size
        return count

    def _join(self, elements: Sequence[Element]) -> Element:
        raise NotImplementedError

    def _items(self, run: Run) -> Iterator[Item]:
        sizes = itertools.cycle(self._sizes)
        size = next(sizes)
        elements: list[Element] = []
        for item in self.source.items(run):
            if isinstance(item, Failure):
                elements = []  # As in TensorFlow, the batch fails as a whole.
                yield item
                continue
            elements.append(item)
            if len(elements) == size:
                yield attempt(self._join, elements)
                size, elements = next(sizes), []
        if elements and not self._drops:
            yield attempt(self._join, elements)


class Batch(_Grouping):
    """Stacks elements of one layout into those of another."""

    def __init__(
        self,
        source: Node,
        sizes: Sequence[IntLike],
        drop_remainder: bool | Tensor,
        layout: Layout,
        batched: Layout,
    ) -> None:
        super().__init__(source, sizes, drop_remainder)
        self._layout, self._batched = layout, batched

    def _join(self, elements: Sequence[Element]) -> Element:
        return stacking.stack(elements, self._layout, self._batched)

    def _items(self, run: Run) -> Iterator[Item]:
        columns = self.source.columns
        if columns is None or not self._batched.is_dense:
            yield from super()._items(run)
            return
        reader = Reader(self.source.positions(run))
        for size in itertools.cycle(self._sizes):
            positions = reader.read(size)
            if len(positions) < (size if self._drops else 1):
                return
            yield tuple([column.gathered(positions) for column in columns])


class PaddedBatch(_Grouping):
    """Each of the `shapes` has -1 for a size that is to be the largest in the batch."""

    def __init__(
        self,
        source: Node,
        size: IntLike,
        drop_remainder: bool | Tensor,
        shapes: Sequence[Tensor],
        fillers: Sequence[Tensor],
    ) -> None:
        super().__init__(source, [size], drop_remainder)
        self._shapes, self._fillers = [x.numpy().tolist() for x in shapes], fillers

    def _join(self, elements: Sequence[Element]) -> Element:
        columns = zip(*elements, strict=True)
        return tuple(map(stacking.padded, columns, self._shapes, self._fillers))


class Unbatch(Transformation):
    """`length` is that of every batch, if that is known."""

    def __init__(self, source: Node, layout: Layout, length: int | None) -> None:
        super().__init__(source)
        self._layout = layout
        if length is not None:
            self.cardinality = resized(source.cardinality, lambda n: n * length)

    def _items(self, run: Run) -> Iterator[Item]:
        for item in self.source.items(run):
            rows = (
                item if isinstance(item, Failure) else attempt(stacking.unstack, item, self._layout)
            )
            if isinstance(rows, Failure):
                yield rows
            else:
                yield from rows


class Window(Transformation):
    """Gives a dataset for each leaf of its input's elements."""

    def __init__(
        self,
        source: Node,
        size: IntLike,
        shift: IntLike,
        stride: IntLike,
        drop_remainder: bool | Tensor,
        layout: Layout,
    ) -> None:
        super().__init__(source)
        self._shift, self._stride = at_least(1, shift, "shift"), at_least(1, stride, "stride")
        self._reach = (at_least(1, size, "size") - 1) * self._stride + 1
        self._least = self._reach if drop_remainder else 1
        pairs = zip(layout.spans, layout.specs, strict=True)
        self._spans = [span for span, spec in pairs if spec is not None]
        self.cardinality = resized(
            source.cardinality, lambda n: len(range(0, n - self._least + 1, self._shift))
        )

    def _items(self, run: Run) -> Iterator[Item]:
        buffer: list[Element] = []
        skipped = 0  # How many elements lie between this window and the next.
        for item in self.source.items(run):
            if isinstance(item, Failure):
                yield item
            elif skipped:
                skipped -= 1
            else:
                buffer.append(item)
                if len(buffer) == self._reach:
                    yield self._window(buffer)
                    buffer, skipped = buffer[self._shift :], max(0, self._shift - self._reach)
        while len(buffer) >= self._least:
            yield self._window(buffer)
            buffer = buffer[self._shift :]

    def _window(self, buffer: Sequence[Element]) -> Element:
        picked = buffer[:: self._stride]
        return tuple(handle_for(Elements([x[span] for x in picked])) for span in self._spans)
