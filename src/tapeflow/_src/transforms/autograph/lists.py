"""Python lists to which a traced loop or branch has appended.

Such a list is changed in place, so that every name for it sees the items. One `Appended` stands for
them, and meanwhile the list's class is `TracedList`, so that no code mistakes that for one item.
Where their number is known while tracing and is small, the list gets real items and its own class.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinMethodType
from typing import Any, NoReturn, Self, SupportsIndex, TypeGuard

from tapeflow._src._native import current_trace, set_list_class
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation
from tapeflow._src.transforms.autograph import appended
from tapeflow._src.transforms.autograph.appended import Appended, Item, refuse


def is_open(value: object) -> "TypeGuard[TracedList]":
    """Whether a value is a list that holds an `Appended`."""
    return type(value) is TracedList


def held(items: Iterable[Item]) -> Iterable[Item]:
    """What a list really holds, with an `Appended` as one item. Other values stay as they are."""
    return list.copy(items) if is_open(items) else items


def refill(items: list[Item], contents: Iterable[Item]) -> list[Item]:
    """Gives a list other contents, and the class that goes with them."""
    list.__setitem__(items, slice(None), held(contents))
    cls = TracedList if Appended in map(type, list.copy(items)) else list
    if type(items) is not cls:
        set_list_class(items, cls)
    return items


def copy_of(contents: Iterable[Item]) -> list[Item]:
    return refill([], contents)


def extend(method: BuiltinMethodType, more: Iterable[Item]) -> None:
    """The `extend` of an ordinary list, which becomes a TracedList if it is given one."""
    method(held(more))
    if is_open(more) and isinstance(items := method.__self__, list):
        refill(items, list.copy(items))


def length(items: list[Item]) -> int | Tensor:
    return appended.length(list.copy(items))


def check_unchanged(items: list[Item], before: Sequence[Item]) -> None:
    now = list.copy(items)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        refuse("both loop over and change")


def _while_tracing(method: Callable[..., Any]) -> Callable[..., Any]:
    """A list that outlives its trace is an ordinary one again, with an item that cannot be used."""

    @functools.wraps(method)
    def call(items: list[Item], *args: object, **kwargs: object) -> object:
        if current_trace():
            return method(items, *args, **kwargs)
        set_list_class(items, list)
        return getattr(items, method.__name__)(*args, **kwargs)

    return call


def _refusing(name: str, action: str) -> Callable[..., Any]:
    def method(*args: object, **kwargs: object) -> NoReturn:
        refuse(action)

    method.__name__ = name
    return _while_tracing(method)


def _unrolling(name: str) -> Callable[..., Any]:
    def method(items: list[Item], *args: object) -> object:
        others = (list(x) if is_open(x) else x for x in args)
        return getattr(list(items), name)(*others)

    method.__name__ = name
    return _while_tracing(method)


class TracedList(list[Item]):
    """A list that answers for the items that the graph has, or says that it cannot."""

    __slots__ = ()

    @_while_tracing
    def __len__(self) -> int:
        count = length(self)
        if not isinstance(count, int):
            refuse("let code that AutoGraph does not convert take the length of")
        return count

    @_while_tracing
    def __iter__(self) -> Iterator[Item]:
        before = list.copy(self)
        items = appended.unrolled(before)

        def in_turn() -> Iterator[Item]:
            for item in items:
                yield item
                check_unchanged(self, before)

        return in_turn()

    @_while_tracing
    def __reversed__(self) -> Iterator[Item]:
        return reversed(list(self))

    @_while_tracing
    def __getitem__(self, key: int | Tensor | slice) -> Item:
        if not isinstance(key, slice):
            return appended.read(list.copy(self), key)
        if isinstance(count := length(self), int):
            return list(self)[key]
        return copy_of([appended.picked(list.copy(self), creation.range(count)[key])])

    def __add__(self, other: object) -> list[Item]:
        return copy_of([*held(self), *held(other)]) if isinstance(other, list) else NotImplemented

    def __radd__(self, other: object) -> list[Item]:
        return copy_of([*held(other), *held(self)]) if isinstance(other, list) else NotImplemented

    def __iadd__(self, other: Iterable[Item]) -> Self:  # type: ignore[override, misc]
        self.extend(other)
        return self

    def __mul__(self, times: SupportsIndex) -> list[Item]:
        return copy_of(list.copy(self) * times)

    __rmul__ = __mul__

    def extend(self, items: Iterable[Item]) -> None:
        list.extend(self, held(items))

    def copy(self) -> list[Item]:
        return copy_of(self)

    __copy__ = copy

    def clear(self) -> None:
        refill(self, ())

    def __tf_tensor__(self, dtype: DType | None = None, name: str | None = None) -> Tensor:
        return appended.stacked(list.copy(self))

    def __tf_flatten__(self) -> tuple[None, list[Item]]:
        return None, list.copy(self)

    @classmethod
    def __tf_unflatten__(cls, static: None, parts: Sequence[Item]) -> list[Item]:
        return copy_of(appended.rebuilt(parts))

    __contains__, count, index = map(_unrolling, ("__contains__", "count", "index"))
    __eq__, __ne__, __lt__ = map(_unrolling, ("__eq__", "__ne__", "__lt__"))
    __le__, __gt__, __ge__ = map(_unrolling, ("__le__", "__gt__", "__ge__"))
    __setitem__ = _refusing("__setitem__", "assign to an item of")
    __delitem__ = _refusing("__delitem__", "delete an item of")
    insert = _refusing("insert", "insert into")
    pop = _refusing("pop", "pop from")
    remove = _refusing("remove", "remove from")
    reverse = _refusing("reverse", "reverse")
    sort = _refusing("sort", "sort")
