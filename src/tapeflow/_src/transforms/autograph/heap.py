"""A snapshot of the Python objects that some code can reach, to tell later what it has changed.

The search goes through closures, the globals that functions name, containers, and the attributes
of the user's objects and classes. Of a library's objects it only asks what they will call.
"""

import array
import collections
import functools
import gc
import itertools
import operator
import pickle
import random
import types
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.tracking import Trackable
from tapeflow._src.transforms.autograph.appended import Appended
from tapeflow._src.transforms.autograph.jumps import RUNTIME
from tapeflow._src.transforms.autograph.libraries import is_foreign
from tapeflow._src.transforms.autograph.lists import held
from tapeflow._src.transforms.autograph.places import MISSING, Address, Attribute, Item, same
from tapeflow._src.transforms.autograph.source import nested_code
from tapeflow._src.util.nest import Composite

# A longer container is data: a change of its own items is seen, but not one inside them.
_SEARCH_LIMIT = 4096
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, Tensor, Symbol])
# The classes of libraries whose attributes are only what the user put there.
_RECORDS = (
    Trackable,
    types.SimpleNamespace,
    collections.UserDict,
    collections.UserList,
    collections.ChainMap,
)
_PICKLED = bytearray, array.array, random.Random, np.random.Generator, np.random.RandomState
Labelled = tuple[str, object]  # A value, and an expression for it that messages can use.


class Change(NamedTuple):
    label: str
    owner: object
    place: Attribute | None  # None if the owner has changed as a whole.
    old: object
    new: object

    @property
    def address(self) -> Address:
        return self.place.address if self.place else (id(self.owner), MISSING)

    @property
    def is_traced(self) -> bool:
        """Whether the new value holds something that only the graph has."""
        return Snapshot([("", self.new)]).has_traced_values()


class _Members:
    """The items or attributes of one object."""

    def __init__(self, label: str, owner: Any) -> None:
        self.label, self.owner = label, owner
        self.before = self.read()

    def read(self) -> Mapping[Any, object]:
        return dict(dict.items(self.owner))

    def place(self, key: Hashable) -> Attribute:
        return Item(self.owner, key)

    def label_of(self, key: Hashable) -> str:
        return f"{self.label}[{key!r}]"

    def changes(self) -> Iterator[Change]:
        before, now = self.before, self.read()
        if _identical(before, now) and _identical(before.values(), now.values()):
            return
        for key in {**before, **now}:
            old, new = before.get(key, MISSING), now.get(key, MISSING)
            if not same(old, new):
                yield Change(self.label_of(key), self.owner, self.place(key), old, new)


class _Sequence(_Members):
    def read(self) -> dict[int, object]:
        return dict(enumerate(list(held(self.owner))))

    def changes(self) -> Iterator[Change]:
        items = list(held(self.owner))
        if len(items) == len(self.before):
            yield from super().changes()
        else:
            yield Change(self.label, self.owner, None, [*self.before.values()], items)


class _Attributes(_Members):
    """Those in an object's dict and in its slots."""

    def read(self) -> dict[str, object]:
        found = dict(getattr(self.owner, "__dict__", ())) if _has_dict(self.owner) else {}
        for cls in type(self.owner).__mro__:
            if "__slots__" in vars(cls):
                slots = (k for k, x in vars(cls).items() if type(x) is types.MemberDescriptorType)
                found |= {key: self.place(key).get() for key in slots}
        return {key: x for key, x in found.items() if not key.startswith("__")}

    def place(self, key: Hashable) -> Attribute:
        return Attribute(self.owner, key)

    def label_of(self, key: Hashable) -> str:
        return f"{self.label}.{key}"


class _Variable(_Members):
    """A cell, or one global."""

    def __init__(self, label: str, place: Attribute) -> None:
        self._place = place
        super().__init__(label, place.owner)

    def read(self) -> dict[Hashable, object]:
        return {self._place.key: self._place.get()}

    def place(self, key: Hashable) -> Attribute:
        return self._place

    def label_of(self, key: Hashable) -> str:
        return self.label


class _Whole:
    """An object that has no places, such as a set or an iterator."""

    def __init__(self, label: str, owner: object, summary: Callable[[Any], object]) -> None:
        self.label, self.owner, self._summary = label, owner, summary
        self._before = summary(owner)

    def changes(self) -> Iterator[Change]:
        if (now := self._summary(self.owner)) != self._before:
            yield Change(self.label, self.owner, None, self._before, now)


def _identical(a: Iterable[object], b: Iterable[object]) -> bool:
    return all(itertools.starmap(operator.is_, itertools.zip_longest(a, b, fillvalue=MISSING)))


def _has_dict(value: object) -> bool:
    return type(value).__dictoffset__ != 0


def _position(iterator: Iterator[object]) -> object:
    """What changes when one of Python's own iterators advances."""
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, list(map(id, frame.f_locals.values())))
    return repr(iterator) if type(iterator) is itertools.count else operator.length_hint(iterator)


def _is_foreign(value: type | types.FunctionType) -> bool:
    home = value.__module__ if isinstance(value, type) else value.__globals__.get("__name__")
    return is_foreign(str(home))


class Snapshot:
    """What can be reached from `roots`, without going through the places in `skipped`."""

    def __init__(self, roots: Iterable[Labelled], skipped: Container[Address] = ()) -> None:
        self.objects: dict[int, object] = {}  # Keeps them alive, so that ids stay distinct.
        self.globals: list[Labelled] = []  # The values of the globals, and the classes.
        self.namespaces: set[int] = set()  # The ids of the dicts that hold globals.
        # Each way to reach an array or a list.
        self.paths: list[tuple[str, Attribute | None, object]] = []
        self._watched: list[_Members | _Whole] = []
        self._skipped = skipped
        self._variables: set[Address] = set()
        self._pending: collections.deque[Labelled] = collections.deque()
        for label, value in roots:
            self._reach(label, value)
        while self._pending:  # Breadth first, which gives the shortest labels.
            self._search(*self._pending.popleft())

    def changes(self) -> list[Change]:
        return [change for watched in self._watched for change in watched.changes()]

    def items_before(self, items: list[object]) -> list[object]:
        """What a list that was reached held at the time."""
        found = (x for x in self._watched if x.owner is items and isinstance(x, _Sequence))
        return list(next(found).before.values())

    def has_traced_values(self) -> bool:
        kinds = map(type, self.objects.values())
        return any(issubclass(kind, Symbol | Composite | Appended) for kind in kinds)

    def _reach(self, label: str, value: object, place: Attribute | None = None) -> None:
        if issubclass(type(value), np.ndarray | list):
            self.paths.append((label, place, value))
        if id(value) not in self.objects and value is not MISSING:
            self.objects[id(value)] = value
            if type(value) not in _ATOMS:
                self._pending.append((label, value))

    def _watch(self, members: _Members) -> None:
        self._watched.append(members)
        self.objects[id(members.owner)] = members.owner
        if len(members.before) <= _SEARCH_LIMIT:
            for key, value in members.before.items():
                if (id(members.owner), key) not in self._skipped:
                    self._reach(members.label_of(key), value, members.place(key))

    def _watch_variable(self, name: str, place: Attribute) -> None:
        if place.address not in self._variables:
            self._variables.add(place.address)
            self._watch(_Variable(name, place))

    def _search(self, label: str, value: Any) -> None:
        kind = type(value)  # Unlike `isinstance`, this runs no code of a proxy's.
        if kind is types.FunctionType:
            self._search_function(label, value)
        elif issubclass(kind, type):
            if not _is_foreign(value):
                if "<locals>" not in value.__qualname__:
                    self.globals.append((label, value))
                self._watch(_Attributes(value.__name__, value))
                self._reach_all(label, value.__bases__)
                self._reach_all(label, list(vars(value).values()))
        elif not issubclass(kind, VariableBase | types.ModuleType):
            self._search_container(label, value)
            if issubclass(kind, _RECORDS) or not _is_foreign(kind):
                self._watch(_Attributes(label, value))
                self._reach(label, kind)
            else:
                self._reach_all(label, _callees(value))

    def _reach_all(self, label: str, values: Iterable[object]) -> None:
        for value in values:
            self._reach(label, value)

    def _search_container(self, label: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self._watch(_Members(label, value))
        elif issubclass(kind, list | collections.deque):
            self._watch(_Sequence(label, value))
        elif issubclass(kind, tuple) and len(value) <= _SEARCH_LIMIT:
            for position, item in enumerate(value):
                self._reach(f"{label}[{position}]", item)
        elif issubclass(kind, set):
            self._watched.append(_Whole(label, value, frozenset))
        elif kind in _PICKLED:
            self._watched.append(_Whole(label, value, pickle.dumps))
        elif kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator):
            self._watched.append(_Whole(label, value, _position))
            inner = gc.get_referents(value)  # Such as what a `zip` or a generator draws from.
            self._reach_all(label, (x for x in inner if issubclass(type(x), Iterator | tuple)))

    def _search_function(self, label: str, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        places = {k: Attribute(cell, "cell_contents") for k, cell in cells.items() if k != RUNTIME}
        if _is_foreign(function):
            # A wrapper: what it calls is the user's, but its lists and dicts are its own.
            values = (place.get() for place in places.values())
            self._reach_all(label, (x for x in values if callable(x) or type(x) is tuple))
            return
        for name, place in places.items():
            self._watch_variable(name, place)
        self._watch(_Attributes(label, function))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self._reach_all(f"a default of {function.__name__}", defaults)
        names = sorted({name for inner in nested_code(code) for name in inner.co_names})
        self._search_globals("", function.__globals__, names, set())

    def _search_globals(
        self, prefix: str, namespace: dict[str, object], names: list[str], seen: set[int]
    ) -> None:
        """Code that names a module of the user's may name that module's globals too."""
        seen.add(id(namespace))
        self.namespaces.add(id(namespace))
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            if type(value) is not types.ModuleType:
                self._watch_variable(prefix + name, Item(namespace, name))
                self.globals.append((prefix + name, value))
            elif not is_foreign(value.__name__) and id(vars(value)) not in seen:
                self._search_globals(f"{prefix}{name}.", vars(value), names, seen)


def _callees(value: object) -> list[object]:
    """What a callable object of a library passes its calls on to."""
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if callable(value) and _has_dict(value):
        return [x for x in list(vars(value).values()) if callable(x)]
    return []
