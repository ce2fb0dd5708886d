"""The outermost call of converted code, which tells its own objects from those that outlive it.

A change to an object from outside is an effect of tracing: no later call repeats it. Where the
call has itself assigned a place of such an object, what it reads there is its own doing again.
"""

import functools
import threading
from collections.abc import Callable, Mapping

from tapeflow._src.transforms.autograph.places import Address, Attribute, found, variables_of


class _Call(threading.local):
    roots: tuple[object, ...] = ()  # The function and its arguments. Empty between calls.
    assigned: dict[Address, object] = {}  # The places that it has assigned, with their owners.


current = _Call()


def as_outermost(function: Callable[..., object]) -> Callable[..., object]:
    """The function, which notes its calls unless they are made inside another."""

    @functools.wraps(function, updated=())
    def call(*args: object, **kwargs: object) -> object:
        if current.roots:
            return function(*args, **kwargs)
        current.roots, current.assigned = (function, args, kwargs), {}
        try:
            return function(*args, **kwargs)
        finally:
            current.roots, current.assigned = (), {}

    return function if current.roots else call


def note_assigned(
    variables: Callable[[], object], fields: Mapping[str, Callable[[], Attribute]]
) -> None:
    if current.roots:
        for place in (*variables_of(variables).values(), *found(fields).values()):
            current.assigned[place.address] = place.owner
