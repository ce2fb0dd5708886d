"""The entries of the native dispatch cache: all that it takes to repeat a call without Python."""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from tapeflow._src._native import Dispatcher
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.dispatch.transactions import Transaction, plan_transaction
from tapeflow._src.ir.types import Tensor
from tapeflow._src.util import nest
from tapeflow._src.util.cache import remember

SIGNATURE_LIMIT = 1024  # For each op or function.
# The call, its captures, the variables that it writes, the template of its result, and the weak
# references that drop the entry. native/dispatch/cache_entries.cpp reads it.
Entry = tuple[Transaction, tuple[Any, ...], tuple[Any, ...], Any, dict[int, weakref.ref]]


def weak_where_possible(
    values: Iterable[object], on_death: Callable[[weakref.ref], object] | None = None
) -> dict[int, weakref.ref]:
    """A weak reference, by id, to each of the values that is an object rather than data."""
    found = {}
    for value in values:
        owner = value.__self__ if inspect.ismethod(value) else value
        by_identity = type(owner).__eq__ is object.__eq__ or type(owner).__hash__ is None
        if by_identity and type(owner).__weakrefoffset__ and not isinstance(owner, Tensor | set):
            found[id(owner)] = weakref.ref(owner, on_death)
    return found


def forgetter(table: dict[Any, Any], key: Hashable) -> Callable[[weakref.ref], object]:
    """A callback for a weak reference, which drops an item."""
    return lambda _: table.pop(key, None)


def _is_plain(value: Any) -> bool:
    """Whether native code can rebuild the containers of a nest."""
    if type(value) in (list, tuple, dict) or nest.is_named_tuple(value):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return value is None or type(value) is int


def _template(traced: Traced) -> Any:
    """How to arrange the outputs: by a nest of their positions, or else by a function."""
    pack = dataclasses.replace(traced, captures=[], writes=[]).pack
    # A structure has a namespace when it holds containers that only Python can rebuild.
    if not traced.structure.namespace and _is_plain(positions := pack(itertools.count())):
        return positions
    return pack


def store(
    dispatcher: Dispatcher, signature: Hashable, traced: Traced, arguments: Iterable[object]
) -> Entry:
    """Caches a traced call for as long as the objects among its arguments live."""
    weak = weak_where_possible(arguments, forgetter(dispatcher.cache, signature))
    transaction = plan_transaction(traced.graph, traced.captures, traced.writes, in_place=True)
    captures = tuple(weak.get(id(x), x) for x in traced.captures)
    written = tuple(weak.get(id(x), x) for x in traced.writes)
    entry = transaction, captures, written, _template(traced), weak
    return remember(dispatcher.cache, signature, entry, SIGNATURE_LIMIT)
