"""The entries of the native dispatch cache: all that it takes to repeat a call without Python."""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import optree

from tapeflow._src._native import Dispatcher, Executable, VariableBase
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.elementwise import cast, identity, redirect_gradient
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.primitives.layout import reshape
from tapeflow._src.runtime.devices import CPU
from tapeflow._src.util.cache import remember

SIGNATURE_LIMIT = 1024  # For each op or function.
# The executable, its captures, its writes, the template of its result, and the weak references
# that drop the entry. native/dispatch/cache_entries.cpp reads it.
Entry = tuple[Executable, tuple[Any, ...], tuple[Any, ...], Any, dict[int, weakref.ref]]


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
    if type(value) in (list, tuple, dict) or optree.is_namedtuple_instance(value):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return value is None or type(value) is int


def _template(traced: Traced) -> Any:
    """How to arrange the outputs: by a nest of their positions, or else by a function."""
    pack = dataclasses.replace(traced, captures=[], writes=[]).pack
    # A structure has a namespace when it holds containers that only Python can rebuild.
    if not traced.structure.namespace and _is_plain(positions := pack(itertools.count())):
        return positions
    return pack


def _updates_rows(node: Node) -> bool:
    """Whether native/tensor/rows.cpp can do what a node does."""
    if node.primitive is not scatter or node.params.axis or not node.inputs[2].type.size:
        return False
    dtype, how = node.output.dtype, node.params.how
    adds = how == "add" and dtype in (dtypes.float32, dtypes.float64)
    return adds or (how == "set" and dtype is not dtypes.string)


def _row_updates(value: Symbol, on_entry: Symbol) -> list[Node]:
    """The scatters that lead from a variable's old value to its new one, if nothing else does."""
    found = []
    while node := value.node:
        if _updates_rows(node):
            found.append(node)
        elif node.primitive not in (identity, redirect_gradient, reshape):
            return []
        value = node.inputs[0]
    return found[::-1] if value is on_entry else []


def _is_on_host(variable: VariableBase) -> bool:
    return variable._value is not None and variable._value._device is CPU


def _in_place(traced: Traced) -> tuple[Graph, list[tuple[VariableBase, bool | None]]]:
    """The graph and its writes, where one that changes some rows outputs only those.

    A write is (variable, None) for a value, or (variable, whether to add) for indices and rows.
    """
    graph, count = traced.graph, sum(traced.present)
    on_entry = dict(zip(map(id, traced.captures[::-1]), graph.inputs[::-1], strict=False))
    outputs, indices = graph.outputs[:count], set()
    writes: list[tuple[VariableBase, bool | None]] = []
    for variable, value in zip(traced.writes, graph.outputs[count:], strict=True):
        eligible = not graph.dynamic and _is_on_host(variable)
        nodes = _row_updates(value, on_entry[id(variable)]) if eligible else []
        for node in nodes:
            indices.add(len(outputs))
            outputs += node.inputs[1:]
            writes.append((variable, node.params.how == "add"))
        if not nodes:
            outputs.append(value)
            writes.append((variable, None))
    if not indices:
        return graph, writes

    def with_wide_indices(*inputs: Tensor) -> list[Tensor]:
        results = replay(graph.pruned(outputs), inputs)
        return [cast(y, dtypes.int64) if i in indices else y for i, y in enumerate(results)]

    return build(with_wide_indices, graph.input_types, graph.options), writes


def store(
    dispatcher: Dispatcher, signature: Hashable, traced: Traced, arguments: Iterable[object]
) -> Entry:
    """Caches a traced call for as long as the objects among its arguments live."""
    weak = weak_where_possible(arguments, forgetter(dispatcher.cache, signature))
    graph, writes = _in_place(traced)
    captures = tuple(weak.get(id(x), x) for x in traced.captures)
    targets = tuple((weak.get(id(variable), variable), adds) for variable, adds in writes)
    entry = Executable(graph), captures, targets, _template(traced), weak
    return remember(dispatcher.cache, signature, entry, SIGNATURE_LIMIT)
