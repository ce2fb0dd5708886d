"""Stand-ins for lists and dicts, which report the members that are added to them.

Python's containers cannot be watched, so one that still lacks saved variables is replaced in its
holder by a stand-in. That passes every call on to the original, and then looks for changes. Since
the original stays the truth, it may be of any class, and other references to it stay valid.
"""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any, SupportsIndex, TypeAlias

Container: TypeAlias = MutableMapping[Any, Any] | MutableSequence[Any]
Members: TypeAlias = dict[Any, Any]  # By key or by position.
# Takes the new members, and whether they came behind the stand-in's back. Returns what to store.
Watcher = Callable[[Members, bool], Members]

# Python looks for these on the class, so `__getattribute__` never sees them.
_SPECIAL_METHODS = """
add bool call contains delattr delitem eq ge getitem gt iadd imul ior iter le len lt mul ne or radd
repr reversed rmul ror setattr setitem str
""".split()  # noqa: SIM905


def _members(container: Container) -> Members:
    return dict(container.items() if isinstance(container, Mapping) else enumerate(container))


def _refill(container: Container, members: Members) -> None:
    container.clear()
    if isinstance(container, MutableMapping):
        for key, value in members.items():
            container[key] = value
    else:
        container.extend(members.values())


class _Link:
    """What a stand-in knows of its original."""

    def __init__(self, original: Container) -> None:
        self.original = original
        self.watcher: Watcher | None = None
        self.seen: Members = {}
        self.calls = 0  # How many calls of the original's methods are under way.

    def changes(self) -> Members | None:
        """The members that are new at their places, or None if the original is as it was seen."""
        now, seen = _members(self.original), self.seen
        if list(now) == list(seen) and all(map(operator.is_, now.values(), seen.values())):
            return None
        stayed = {id(value) for key, value in now.items() if seen.get(key) is value}
        return {key: value for key, value in now.items() if id(value) not in stayed}


class StandIn:
    """The base of stand-ins. Each is a list or a dict too, for code that reads those directly."""

    _link: _Link

    def __new__(cls, *args: Any) -> Any:
        # Code that rebuilds a container by calling its class gets a plain one.
        return dict(*args) if issubclass(cls, dict) else list(*args)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_link", "__reduce_ex__"):
            return object.__getattribute__(self, name)
        original = self._link.original
        value = getattr(original, name)
        is_method = getattr(value, "__self__", None) is original
        return functools.partial(_call, self, value) if is_method else value

    def __copy__(self) -> Container:
        return copy.copy(self._link.original)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        _report_changes(self, late=True)
        return operator.getitem, ((self._link.original,), 0)


def _call(stand_in: StandIn, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of the original. If a member that it adds is refused, the call is undone."""
    link = stand_in._link
    _report_changes(stand_in, late=not link.calls)
    link.calls += 1
    try:
        result = method(*(link.original if x is stand_in else x for x in args), **kwargs)
    finally:
        link.calls -= 1
    try:
        replacements = _report_changes(stand_in, late=False)
    except BaseException:
        _refill(link.original, link.seen)
        raise
    if result is link.original and link.watcher:
        return stand_in
    return replacements.get(id(result), result)  # `setdefault` returns the member that it added.


def _report_changes(stand_in: StandIn, late: bool) -> dict[int, Any]:
    """Tells the watcher of new members. Returns what took their places, by their ids."""
    link = stand_in._link
    changes = link.changes()
    if changes is None:
        return {}
    seen, link.seen = link.seen, _members(link.original)  # The watcher may come by here again.
    try:
        stored = link.watcher(changes, late) if link.watcher else {}
    except BaseException:
        link.seen = seen
        raise
    for key, value in stored.items():
        if value is not changes[key]:
            link.original[key] = value
    _mirror(stand_in)
    return {id(changes[key]): value for key, value in stored.items()}


def _mirror(stand_in: StandIn) -> None:
    """Copies the original's members to the stand-in's own storage."""
    seen = stand_in._link.seen = _members(stand_in._link.original)
    storage: Any = stand_in
    if issubclass(type(stand_in), dict):
        dict.clear(storage)
        dict.update(storage, seen)
    else:
        list.__setitem__(storage, slice(None), seen.values())


def _passing_on(name: str) -> Callable[..., Any]:
    def method(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, getattr(self._link.original, name), *args, **kwargs)

    return method


@functools.lru_cache(128)
def _stand_in_class(kind: type) -> type:
    offered = set(dir(kind)).intersection(f"__{name}__" for name in _SPECIAL_METHODS)
    base = dict if issubclass(kind, Mapping) else list
    return type(kind.__name__, (StandIn, base), {name: _passing_on(name) for name in offered})


def stand_in_for(container: Container | StandIn) -> StandIn:
    """A stand-in that has no watcher yet, or the container itself if it is a stand-in."""
    if isinstance(container, StandIn):
        return container
    base: Any = dict if isinstance(container, Mapping) else list
    stand_in: StandIn = base.__new__(_stand_in_class(container.__class__))
    object.__setattr__(stand_in, "_link", _Link(container))
    _mirror(stand_in)
    return stand_in


def watch(stand_in: StandIn, watcher: Watcher | None) -> None:
    """Sets or removes the one watcher of a stand-in, whose present members are not reported."""
    stand_in._link.watcher = watcher
    _mirror(stand_in)


def original_of(value: Any) -> Any:
    """What a stand-in stands for. Any other value is returned as it is."""
    return value._link.original if isinstance(value, StandIn) else value


def substituted(value: Any, substitute: Callable[[Any], Any]) -> Any:
    """Applies `substitute` to a value or, if that is a tuple of any class, to the items in it."""
    if not isinstance(value, tuple):
        return substitute(value)
    items = [substituted(item, substitute) for item in value]
    if all(map(operator.is_, items, value)):
        return value
    rebuilt = tuple.__new__(type(value), items)
    if attributes := getattr(value, "__dict__", None):
        vars(rebuilt).update(attributes)
    return rebuilt


def substitute_members(container: Container, substitute: Callable[[Any], Any]) -> None:
    """Replaces each member of a container by what `substituted` makes of it."""
    for key, value in _members(container).items():
        if (other := substituted(value, substitute)) is not value:
            container[key] = other


def released(value: Any) -> Any:
    """The original of a stand-in, with the originals put back into it too."""
    if isinstance(value, StandIn) and value._link.watcher:
        value._link.watcher = None
        substitute_members(value._link.original, released)
    return original_of(value)
