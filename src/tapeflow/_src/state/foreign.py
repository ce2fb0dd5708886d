"""Variables and modules that belong to another library, which is Keras.

That library's back end derives from these classes, or registers with them those of its classes
whose bases it cannot choose. Modules, checkpoints and `tf.func` then find the variables.
"""

import abc
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tapeflow._src.state.variables import Variable

Value = TypeVar("Value")


class ForeignVariable:
    """Keeps its value in a variable of ours. It calls `note_made` and `note_used`."""

    trainable: bool

    def _held_variable(self) -> Variable | None:
        """The variable, or None while it has no value yet."""
        raise NotImplementedError


class ForeignModule(abc.ABC):
    """Lists its variables itself. A checkpoint may neither replace nor watch its attributes."""

    @property
    @abc.abstractmethod
    def variables(self) -> Sequence[ForeignVariable]: ...


@functools.singledispatch
def saved_attributes(module: ForeignModule) -> Mapping[str, object]:
    """What a checkpoint searches for variables, by name."""
    return vars(module)


def own(value: Value) -> Value | Variable:
    """The variable behind a foreign one. Anything else stays as it is."""
    held = value._held_variable() if isinstance(value, ForeignVariable) else None
    return value if held is None else held


# A foreign module does not say when it gets a variable. But it has it by the time that the variable
# is first used, so that is when the modules for which a checkpoint has more values are searched.
_searches: dict[int, tuple[weakref.ref[ForeignModule], Callable[[ForeignModule], object]]] = {}
_news = threading.local()


def search_later(module: ForeignModule, search: Callable[[ForeignModule], object] | None) -> None:
    """Sets or removes the one function to call when a module may have new variables."""
    key = id(module)
    if search is None:
        _searches.pop(key, None)
    else:
        _searches[key] = weakref.ref(module, lambda _: _searches.pop(key, None)), search


def note_made() -> None:
    _news.made = bool(_searches)


def note_used() -> None:
    if _searches and getattr(_news, "made", False):
        _news.made = False
        for reference, search in list(_searches.values()):
            if (module := reference()) is not None:
                search(module)
