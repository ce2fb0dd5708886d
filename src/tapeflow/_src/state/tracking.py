"""Holders of variables, which can tell a checkpoint when they are given a new member."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self, SupportsIndex, TypeVar

# Takes the name and value of a member that is about to be set, and returns the value to set.
Watcher = Callable[[str, Any], Any]
Value = TypeVar("Value")

# By the holder's id, and not in an attribute, so that copies and pickles of it have no watcher.
_watchers: dict[int, Watcher] = {}


def watch(holder: object, watcher: Watcher | None) -> None:
    """Sets or removes the one watcher of a holder."""
    if watcher is None:
        _watchers.pop(id(holder), None)
        return
    if id(holder) not in _watchers:
        weakref.finalize(holder, _watchers.pop, id(holder), None)
    _watchers[id(holder)] = watcher


def _announce(holder: object, name: Hashable, value: Value) -> Value:
    """Tells the holder's watcher of a new member, and returns the value to store."""
    watcher = _watchers.get(id(holder))
    return watcher(str(name), value) if watcher else value


class Trackable:
    """An object whose attributes a checkpoint searches for variables."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, _announce(self, name, value))


class WatchedList(list[Value]):
    """Replaces a list that lacks some saved variables, to restore them when they are added."""

    def append(self, value: Value) -> None:
        super().append(_announce(self, len(self), value))

    def extend(self, values: Iterable[Value]) -> None:
        for value in list(values):
            self.append(value)

    def __iadd__(self, values: Iterable[Value]) -> Self:  # type: ignore[misc, override]
        self.extend(values)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        name = index + len(self) if isinstance(index, int) and index < 0 else index
        super().__setitem__(index, _announce(self, name, value))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (list(self),)


class WatchedDict(dict[Hashable, Any]):
    """Replaces a dict that lacks some saved variables, to restore them when they are added."""

    def __setitem__(self, key: Hashable, value: object) -> None:
        super().__setitem__(key, _announce(self, key, value))

    def setdefault(self, key: Hashable, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return dict, (dict(self),)
