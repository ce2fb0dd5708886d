"""What `for` and Python's built-in functions do with the datasets and iterators of `tf.data`."""

import builtins
from collections.abc import Callable
from typing import Any, Self

from tapeflow._src.dispatch.aliases import IntLike
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.branches import cond

Function = Callable[..., object]


class Source:
    """A source of elements whose number only a run of the graph knows."""

    def _reader(self) -> "Reader":
        """What a loop over it takes the elements from."""
        raise NotImplementedError


class Reader(Source):
    """An iterator. Its methods stage callbacks."""

    def _reader(self) -> Self:
        return self

    def _has_next(self) -> Tensor:
        """Whether an element is left. That is kept for `get_next`."""
        raise NotImplementedError

    def get_next(self) -> Any:
        raise NotImplementedError


class Collection(Source):
    """A dataset."""

    def _length(self) -> int | Tensor:
        raise NotImplementedError

    def _zipped(self, *others: "Collection") -> "Collection":
        raise NotImplementedError

    def enumerate(self, start: IntLike = 0) -> "Collection":
        raise NotImplementedError

    def map(self, map_func: Function) -> "Collection":
        raise NotImplementedError

    def filter(self, predicate: Function) -> "Collection":
        raise NotImplementedError


def _next(reader: Reader, /, *default: object) -> object:
    if not default:
        return reader.get_next()
    return cond(reader._has_next(), reader.get_next, lambda: default[0])


def _map(function: Function, first: Collection, /, *others: Collection) -> Collection:
    return first._zipped(*others).map(function)


def _filter(predicate: Function, items: Collection, /) -> Collection:
    return items._zipped().filter(predicate).map(lambda element: element)


# Each built-in function, with its overload, and the position and class of what that is for.
_OVERLOADS: list[tuple[Function, Function, int, type]] = [
    (builtins.enumerate, lambda items, start=0: items.enumerate(start), 0, Collection),
    (builtins.filter, _filter, 1, Collection),
    (builtins.len, lambda items: items._length(), 0, Collection),
    (builtins.map, _map, 1, Collection),
    (builtins.next, _next, 0, Reader),
    (builtins.zip, lambda first, *others, strict=False: first._zipped(*others), 0, Collection),
]


def with_overloads(replacements: dict[int, Function]) -> dict[int, Function]:
    """Extends a table of what converted code calls in place of functions, by their ids."""

    def overloaded(otherwise: Function, overload: Function, at: int, kind: type) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            applies = len(args) > at and isinstance(args[at], kind)
            return (overload if applies else otherwise)(*args, **kwargs)

        return call

    return replacements | {
        id(builtin): overloaded(replacements.get(id(builtin), builtin), overload, at, kind)
        for builtin, overload, at, kind in _OVERLOADS
    }
