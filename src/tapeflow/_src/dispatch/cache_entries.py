"""The entries of the native dispatch cache: all that it takes to repeat a call without Python."""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tapeflow._src._native import Dispatcher, Template
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.dispatch.transactions import Transaction, plan_transaction
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.templates.guards import GuardedScope
from tapeflow._src.templates.instances import family_in, instantiate
from tapeflow._src.templates.log import names_of_sizes
from tapeflow._src.util import nest
from tapeflow._src.util.cache import remember

SIGNATURE_LIMIT = 1024  # For each op or function.
# The call, its captures, the variables that it writes, the arrangement of its result, and the
# weak references that drop the entry. native/dispatch/cache_entries.cpp reads it.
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


def _arrangement(traced: Traced) -> Any:
    """How to arrange the outputs: by a nest of their positions, or else by a function."""
    pack = dataclasses.replace(traced, captures=[], writes=[]).pack
    # A structure has a namespace when it holds containers that only Python can rebuild.
    if not traced.structure.namespace and _is_plain(positions := pack(itertools.count())):
        return positions
    return pack


def _entry(traced: Traced, weak: dict[int, weakref.ref]) -> Entry:
    transaction = plan_transaction(
        traced.graph, traced.captures, traced.writes, True, traced.varying
    )
    captures = tuple(weak.get(id(x), x) for x in traced.captures)
    written = tuple(weak.get(id(x), x) for x in traced.writes)
    return transaction, captures, written, _arrangement(traced), weak


def store(
    dispatcher: Dispatcher, signature: Hashable, traced: Traced, arguments: Iterable[object]
) -> Entry:
    """Caches a traced call for as long as the objects among its arguments live."""
    weak = weak_where_possible(arguments, forgetter(dispatcher.cache, signature))
    return remember(dispatcher.cache, signature, _entry(traced, weak), SIGNATURE_LIMIT)


class Family(NamedTuple):
    """A call without its sizes, and those sizes."""

    name: str
    signature: Hashable
    sizes: tuple[int, ...]
    names: list[str]  # Of the sizes, for users.

    @classmethod
    def of(
        cls, dispatcher: Dispatcher, values: tuple[object, ...], keywords: tuple[str, ...]
    ) -> "Family":
        types: list[TensorType] = []
        names: list[str] = []

        def note(found: Tensor | int, original: object) -> object:
            if isinstance(found, int):
                names.append(f"static size {len(names)}")
            else:
                types.append(found.type)
                names.extend(names_of_sizes(types, [len(types) - 1]))
            return original

        dispatcher.substitute(note, values, keywords, True)
        name = getattr(dispatcher.staged, "name", "an op")
        return cls(name, *dispatcher.family(values, keywords), names)


def store_for_family(
    dispatcher: Dispatcher,
    signature: Hashable,
    call: Family,
    trace: Callable[[Sequence[int]], tuple[Traced, Iterable[object]] | None],
) -> Entry | None:
    """Like `store`, by way of a template that serves other sizes too, if the call can have one.

    `trace` takes a size for each variable, and gives the traced call and its arguments.
    """
    cache, families, family = dispatcher.cache, dispatcher.templates, call.signature
    if not call.sizes:
        return None

    def work(variables: Sequence[int]) -> Entry | None:
        if (found := trace(variables)) is None:
            return None
        weak = weak_where_possible(found[1], lambda dead: _forget(cache, families, family, dead))
        return _entry(found[0], weak)

    scope = GuardedScope(call.sizes, call.names)
    templates = family_in(families, family, SIGNATURE_LIMIT)
    entry: Entry | None = instantiate(templates, scope, work, lambda: f"trace of {call.name}")
    return entry and remember(cache, signature, entry, SIGNATURE_LIMIT)


def _forget(
    cache: dict[Hashable, Entry],
    families: dict[Hashable, list[Template]],
    family: Hashable,
    dead: weakref.ref,
) -> None:
    """Drops the templates that were made for an object, and the entries that they gave."""
    families.pop(family, None)
    for signature, (*_, weak) in list(cache.items()):
        if any(reference is dead for reference in weak.values()):
            cache.pop(signature, None)
