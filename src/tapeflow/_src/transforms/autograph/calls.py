"""The outermost call of converted code, which tells its own objects from those that outlive it.

A change to an object from outside is an effect of tracing: no later call repeats it. Where the
call has itself assigned a place of such an object, what it reads there is its own doing again.
"""

import functools
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.autograph.places import (
    MISSING,
    Address,
    Attribute,
    Item,
    found,
    variables_of,
)


class Copy(Protocol):
    """A container that stands for another, as long as the trace that made it lasts."""

    pair: tuple[object, object]
    trace: Trace

    def spread_changes(self) -> None: ...


class _Call(threading.local):
    roots: tuple[object, ...] = ()  # The function and its arguments. Empty between calls.
    assigned: dict[Address, object] = {}  # The places that it has assigned, with their owners.
    copies: list[Copy] = []
    maybe_missing: list[object] = []  # What stands in attributes that a tensor may leave unset.
    # Places of outside objects, the tensors that they hold for now, and what to leave in them.
    effects: list[tuple[Attribute, object, object]] = []
    appended: dict[int, object] = {}  # The lists that converted code has appended to, by id.
    reported: dict[Address, object] = {}  # The places that have had a warning, with their owners.

    def reset(self, roots: tuple[object, ...]) -> None:
        self.roots, self.assigned, self.appended, self.reported = roots, {}, {}, {}
        self.copies, self.maybe_missing, self.effects = [], [], []


current = _Call()


def as_outermost(function: Callable[..., object]) -> Callable[..., object]:
    """The function, which notes its calls unless they are made inside another."""

    @functools.wraps(function, updated=())
    def call(*args: object, **kwargs: object) -> object:
        if current.roots:
            return function(*args, **kwargs)
        current.reset((function, args, kwargs))
        try:
            result = function(*args, **kwargs)
            spread_changes()
            return result
        finally:
            for place, carried, value in current.effects:
                if place.get() is carried:
                    place.set(value)
            current.reset(())

    return function if current.roots else call


def note_effect(place: Attribute, value: object) -> None:
    """If the place still holds what it does now when the call ends, `value` replaces that."""
    if current.roots and isinstance(place.get(), Tensor):
        current.effects.append((place, place.get(), value))


def spread_changes() -> None:
    """Called before converted code uses a container, in case it has changed a copy of that."""
    if current.copies:
        current.copies = [copy for copy in current.copies if copy.trace.open]
        for copy in current.copies:
            copy.spread_changes()


def note_assigned(
    variables: Callable[[], object], fields: Mapping[str, Callable[[], Attribute]]
) -> None:
    spread_changes()
    if current.roots:
        for place in (*variables_of(variables).values(), *found(fields).values()):
            _note(place)


def _note(place: Attribute) -> None:
    current.assigned[place.address] = place.owner


def note_appended(owner: object) -> None:
    if current.roots and isinstance(owner, list):
        current.appended[id(owner)] = owner


def was_emptied(owner: object) -> bool:
    """Whether the call has cleared a dict, so that whatever it holds is the call's own doing."""
    return Item(owner, MISSING).address in current.assigned


def _set_attribute(owner: object, name: str, value: object, /) -> None:
    setattr(owner, name, value)
    _note(Attribute(owner, name))


def _update(owner: dict[Any, object], /, *args: Any, **kwargs: object) -> None:
    items = dict(*args, **kwargs)
    owner.update(items)
    for key in items:
        _note(Item(owner, key))


def assigning(function: Callable[..., object]) -> Callable[..., object]:
    """`setattr`, or a dict's `update` or `clear`, made to note what it assigns. Others stay."""
    if not current.roots or type(function) is not types.BuiltinFunctionType:
        return function
    if function is setattr:
        return _set_attribute
    owner = function.__self__
    if isinstance(owner, dict) and function == owner.clear:
        _note(Item(owner, MISSING))
    elif isinstance(owner, dict) and function == owner.update:
        return functools.partial(_update, owner)
    return function


def subscripted(value: object) -> object:
    """What converted code subscripts passes through here, so that it reads no outdated item."""
    spread_changes()
    return value
