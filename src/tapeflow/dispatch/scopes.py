"""Asking whether code is being traced, stepping out of a trace, and prefixes for names."""

import contextlib
import threading

from tapeflow._native import current_frame
from tapeflow.core.frame import Frame, within


def executing_eagerly() -> bool:
    """Returns whether ops run at once, rather than being added to a graph."""
    return current_frame() is None


def inside_function() -> bool:
    """Returns whether the body of a function is being traced."""
    frame = current_frame()
    return frame is not None and not frame.lasting


def outermost_frame() -> Frame | None:
    """Where ops would go if no function were being traced. None means that they run at once."""
    frame: Frame | None = current_frame()
    while frame is not None and not frame.lasting:
        frame = frame.parent
    return frame


def init_scope() -> contextlib.AbstractContextManager[None]:
    """Runs a block outside all traced functions and tapes: once, while tracing."""
    return within(outermost_frame())


class _Names(threading.local):
    prefix = ""


_names = _Names()


def name_prefix() -> str:
    """What the open name scopes put before a name: "" or "outer/inner/"."""
    return _names.prefix


class name_scope:  # noqa: N801
    """Puts "name/" before the names of what a block creates.

    Scopes nest. A name that ends in "/" stands for the whole prefix, and "" for none.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise ValueError(f"the name of a scope must be a string, not {name!r}")
        self.name = name
        self._before: list[str] = []

    def __enter__(self) -> str:
        self._before.append(_names.prefix)
        whole = not self.name or self.name.endswith("/")
        _names.prefix = self.name if whole else f"{_names.prefix}{self.name}/"
        return _names.prefix

    def __exit__(self, *_: object) -> None:
        _names.prefix = self._before.pop()
