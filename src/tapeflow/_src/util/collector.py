"""Sparing Python's garbage collector the modules and graphs that are being built."""

import contextlib
import gc
from collections.abc import Iterator

# New objects between two collections. At Python's default of 700, the nodes of a large graph are
# walked again and again, although they all stay alive.
_PATIENT = 200_000


class fewer_collections:  # noqa: N801
    """Runs a block that makes many lasting objects. Garbage is still collected, in larger lots."""

    __slots__ = ("_before",)

    def __enter__(self) -> None:
        self._before = gc.get_threshold()
        if 0 < self._before[0] < _PATIENT:
            gc.set_threshold(_PATIENT, *self._before[1:])

    def __exit__(self, *_: object) -> None:
        # An inner block changed nothing, and a threshold that was set meanwhile stays.
        if self._before[0] != _PATIENT and gc.get_threshold() == (_PATIENT, *self._before[1:]):
            gc.set_threshold(*self._before)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Runs imports, whose objects last. They join the oldest generation without being walked."""
    with fewer_collections():
        yield
        if not gc.get_freeze_count():  # A program that froze objects wants them to stay so.
            gc.freeze()
            gc.unfreeze()
