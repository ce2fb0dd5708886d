"""Arrays and lists that a traced statement changes in place, and which may have other names."""

import dataclasses
import sys
from collections.abc import Iterator
from types import FrameType

import numpy as np

from tapeflow._src.transforms.autograph.heap import Snapshot
from tapeflow._src.transforms.autograph.jumps import RUNTIME
from tapeflow._src.transforms.autograph.places import Attribute


@dataclasses.dataclass
class Copying:
    """The only place that holds an array. Each arm gets a copy to change, and a loop a tensor."""

    place: Attribute

    def get(self) -> object:
        return _copied(self.place.get())

    def set(self, value: object) -> None:
        self.place.set(_copied(value))


def _copied(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) else value


def converted_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if RUNTIME in frame.f_code.co_freevars:
            yield frame
        frame = frame.f_back


def _overlap(a: object, b: object) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    return a is b


def ways_to_reach(target: object) -> list[str]:
    """Expressions by which the functions that are running reach a list, or an array's memory."""
    # The blocks of a function have frames of their own, under its name and with its variables.
    variables = {
        (frame.f_code.co_qualname, name): value
        for frame in converted_frames()
        for name, value in frame.f_locals.items()
        if name != RUNTIME
    }
    names = {name for _, name in variables}
    reached = Snapshot((name, value) for (_, name), value in variables.items()).paths
    return [
        label
        for label, place, other in reached
        if _overlap(target, other) and not (place and label in names)
    ]
