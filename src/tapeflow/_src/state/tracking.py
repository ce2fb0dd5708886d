"""Holders of variables, which can tell a checkpoint when they are given a new member."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

# Takes the name and value of a member that is about to be set, and returns the value to set.
Watcher = Callable[[str, Any], Any]

# By the holder's id, so that copies and pickles of a holder know nothing of this.
_watchers: dict[int, Watcher] = {}


def watch(holder: Any, watcher: Watcher | None) -> None:
    """Sets or removes the one watcher of a holder."""
    if watcher is None:
        _watchers.pop(id(holder), None)
        return
    if id(holder) not in _watchers:
        weakref.finalize(holder, _watchers.pop, id(holder), None)
    _watchers[id(holder)] = watcher


def _announce(holder: Any, name: Any, value: Any) -> Any:
    watcher = _watchers.get(id(holder))
    return watcher(str(name), value) if watcher else value


class Trackable:
    """An object whose attributes a checkpoint searches for variables."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _announce(self, name, value))


class WatchedList(list[Any]):
    """Takes the place of a list that is still to get variables which a checkpoint has."""

    def append(self, value: Any) -> None:
        super().append(_announce(self, len(self), value))

    def extend(self, values: Iterable[Any]) -> None:
        for value in list(values):
            self.append(value)

    def __iadd__(self, values: Iterable[Any]) -> "WatchedList":  # type: ignore[misc]
        self.extend(values)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        name = index + len(self) if isinstance(index, int) and index < 0 else index
        super().__setitem__(index, _announce(self, name, value))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


class WatchedDict(dict[Any, Any]):
    """Takes the place of a dict that is still to get variables which a checkpoint has."""

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _announce(self, key, value))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)
