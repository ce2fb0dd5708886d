"""The state of an iterator: how far it has read."""

import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence

from tapeflow._src._native import current_recorders
from tapeflow._src.ir.trace import recording
from tapeflow._src.util.errors import FailedPreconditionError
from tapeflow.data.layouts import Element
from tapeflow.data.nodes import Failure, Item, Node, Run


class Cursor:
    """One pass through a node, which threads may share. Dropping it stops its own threads."""

    def __init__(self, node: Node) -> None:
        self._node, self._lock = node, threading.RLock()
        self._start([seed.draw() for seed in node.seeds], 0)

    def _start(self, entropy: Sequence[int], count: int) -> None:
        run = Run(dict(zip(self._node.seeds, entropy, strict=True)))
        self._entropy, self._count = entropy, count
        self._items: Iterator[Item] = itertools.islice(self._node.items(run), count, None)
        self._ahead: Item | None = None  # What `has_next` has fetched.
        self._interrupted = False
        self._close = weakref.finalize(self, run.close)

    @property
    def position(self) -> list[int]:
        """How many elements have been read, and then what decides the pass's random choices."""
        return [self._count, *self._entropy]

    def move_to(self, position: Sequence[int]) -> None:
        """Starts again. The next read first goes through the elements before `position`."""
        with self._lock:
            self._close()
            self._start(position[1:], position[0])

    def has_next(self) -> bool:
        with self._lock:
            if self._ahead is None:
                self._ahead = self._fetch()
            return self._ahead is not None

    def take(self) -> Element | None:
        """The next element, or None at the end."""
        with self._lock:
            item, self._ahead = self._fetch() if self._ahead is None else self._ahead, None
            self._count += item is not None
        if not isinstance(item, Failure):
            return item
        try:
            raise item.error
        finally:
            del item  # Or else the traceback and this frame would keep each other alive.

    def _fetch(self) -> Item | None:
        if current_recorders():
            with recording(()):
                return self._fetch()
        if self._interrupted:  # Its generators are finished, which would pass for the end.
            raise FailedPreconditionError("this iterator was interrupted; make a new one")
        try:
            return next(self._items, None)
        except BaseException:
            self._interrupted = True
            self._close()
            raise
