"""Sparing Python's garbage collector the graphs that are being built."""

import gc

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
