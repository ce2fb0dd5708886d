"""The places that a statement can assign: variables, attributes and items."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from tapeflow._src.ir.types import Tensor

MISSING = object()  # The value of a place that has none.
Address = tuple[int, Hashable]  # The id of a place's owner, and its key.


def same(a: object, b: object) -> bool:
    """Whether no program can tell two values apart, except by their ids."""
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)


class Place(Protocol):
    def get(self) -> Any: ...

    def set(self, value: Any, /) -> None: ...


@dataclasses.dataclass
class Attribute:
    """An attribute of an object. A variable is the attribute `cell_contents` of its cell."""

    owner: Any
    key: Any

    @property
    def address(self) -> Address:
        # A key that cannot be hashed, such as a tensor, is an index and not the name of a member.
        is_name = isinstance(self.key, Hashable) and not isinstance(self.key, Tensor)
        return id(self.owner), self.key if is_name else id(self.key)

    def _read(self) -> object:
        return getattr(self.owner, self.key)

    def _write(self, value: object) -> None:
        setattr(self.owner, self.key, value)

    def _delete(self) -> None:
        delattr(self.owner, self.key)

    def get(self) -> Any:
        try:
            return self._read()
        except (AttributeError, LookupError, ValueError):
            return MISSING

    def set(self, value: object) -> None:
        if value is self.get():
            return
        if value is MISSING:
            self._delete()
        else:
            self._write(value)


class Item(Attribute):
    """An item of a list or a dict, such as a global variable."""

    def _read(self) -> object:
        return self.owner[self.key]

    def _write(self, value: object) -> None:
        self.owner[self.key] = value

    def _delete(self) -> None:
        del self.owner[self.key]


def found(finders: Mapping[str, Callable[[], Attribute]]) -> dict[str, Attribute]:
    """The attributes and items that some functions find, of the objects that exist."""
    places = {}
    for name, find in finders.items():
        with contextlib.suppress(NameError, AttributeError, LookupError, TypeError):
            places[name] = find()
    return places


def variables_of(function: Callable[[], object]) -> dict[str, Attribute]:
    """The variables that a function names. It is never called."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    places = {name: Attribute(cell, "cell_contents") for name, cell in cells}
    return places | {name: Item(function.__globals__, name) for name in code.co_names}
