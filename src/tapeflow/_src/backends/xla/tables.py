"""Lists as tensors of a fixed size, which is all that XLA has.

A list becomes its *parts*: its length, a flag for each position that has been written, and the
parts of its items, stacked in tables with room for some number of them. Holes are zeros. A graph
that finds a table too short fails a check and says how much room it needs, so that it can be
compiled and run again.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tapeflow._src.backends.xla.builder import FLAG
from tapeflow._src.control_flow.branch import branch, run_branch
from tapeflow._src.control_flow.lists import get_item, list_length, put_item
from tapeflow._src.control_flow.loop import loop, run_loop
from tapeflow._src.control_flow.masks import gather_items, scatter_items, select_items
from tapeflow._src.control_flow.stacks import COUNT
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node, Rules, Symbol, all_nodes
from tapeflow._src.ir.host_lists import HostList
from tapeflow._src.ir.interpreter import attributed_to, build, replay_node
from tapeflow._src.ir.types import Contents, ListType, Tensor, TensorType, batch_type, is_list
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    bitwise_or,
    equal,
    less_equal,
    maximum,
    minimum,
    mul,
    sub,
)
from tapeflow._src.primitives.constants import constant, iota
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import add, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.lists import add_lists, empty_list, repeat_items, sum_items
from tapeflow._src.primitives.reductions import reduce_sum

Parts = list[Tensor]  # A tensor is its own only part.
Capacities = Mapping[ListType, int]  # How many items the tables of each type of list hold.

_FIRST_BYTES = 1 << 24  # Of a table, until a run has shown how long it has to be.
_FIRST_LEAST, _FIRST_MOST, _FIRST_OF_LISTS = 4, 256, 16  # Items.


def is_tabular(value_type: TensorType) -> bool:
    """Whether a type is that of a list whose items, at every depth, are alike and not empty."""
    if not is_list(value_type) or value_type.contents is not Contents.UNIFORM:
        return False
    item = value_type.item
    return is_tabular(item) if is_list(item) else item.dtype.kind in "biufc" and item.size > 0


def has_rule(node: Node) -> bool:
    """Whether this is a primitive of lists that can be done on tables."""
    if node.primitive in _ON_TABLES:
        return is_list(node.output.type) and not is_list(node.output.type.item)
    return node.primitive in _RULES


def _has_lists(node: Node) -> bool:
    nodes = [node, *(inner for graph in node.graphs for inner in all_nodes(graph))]
    return any(is_list(x.type) for one in nodes for x in (*one.inputs, *one.outputs))


def first_capacities(graph: Graph) -> dict[ListType, int]:
    """A guess for each type of list in a graph. Most graphs have none."""
    found: dict[ListType, int] = {}
    for x in (*graph.inputs, *(y for node in all_nodes(graph) for y in node.outputs)):
        value_type = x.type
        while is_list(value_type):
            item = value_type.item
            if is_list(item):
                found[value_type] = _FIRST_OF_LISTS
            else:
                fitting = _FIRST_BYTES // (item.size * item.dtype.size)
                found[value_type] = min(max(fitting, _FIRST_LEAST), _FIRST_MOST)
            value_type = item
    return found


def grown(capacities: Capacities, needs: Iterable[tuple[ListType, int]]) -> dict[ListType, int]:
    """Capacities that meet the needs. They grow to powers of two, and so only a few times."""
    found = dict(capacities)
    for list_type, need in needs:
        if need > found[list_type]:
            found[list_type] = 2 ** math.ceil(math.log2(need))
    return found


def part_types(value_type: TensorType, capacities: Capacities) -> list[TensorType]:
    if not is_list(value_type):
        return [value_type]
    rows = [FLAG, *part_types(value_type.item, capacities)]
    return [COUNT, *(batch_type(row, capacities[value_type]) for row in rows)]


def lengths_in(value: np.ndarray, value_type: TensorType) -> Iterator[tuple[ListType, int]]:
    """The length of a list on the host, and of each list inside it."""
    if is_list(value_type):
        yield value_type, len(value)
        for item in value:
            if item is not None:
                yield from lengths_in(item, value_type.item)


def parts_of(value: np.ndarray, value_type: TensorType, capacities: Capacities) -> list[np.ndarray]:
    if not is_list(value_type):
        return [value]
    length, *tables = (np.zeros(t.dims, t.dtype.numpy) for t in part_types(value_type, capacities))
    for i, item in enumerate(value):
        if item is not None:
            rows = [np.array(True), *parts_of(item, value_type.item, capacities)]
            for table, row in zip(tables, rows, strict=True):
                table[i] = row
    return [np.array(len(value), length.dtype), *tables]


def from_parts(parts: Sequence[np.ndarray], value_type: TensorType) -> np.ndarray:
    if not is_list(value_type):
        return parts[0]
    length, written, *tables = parts
    return HostList.of(
        from_parts([table[i, ...] for table in tables], value_type.item) if written[i] else None
        for i in range(int(length))
    )


def _flat(values: Iterable[Parts]) -> list[Tensor]:
    return [part for parts in values for part in parts]


def _item_at(parts: Parts, position: Tensor) -> Parts:
    last = parts[1].dims[0] - 1
    inside, row = less_equal(position, last), minimum(position, last)
    items = [gather(table, row) for table in parts[2:]]
    return [select(inside, x, layout.zeros(x.type)) for x in items]


def _with_item(parts: Parts, position: Tensor, item: Parts | None) -> Parts:
    """A position beyond the tables spoils their last row, so the caller must ask for room."""
    length, *tables = parts
    if item is None:
        item = [layout.full(table.dims[1:], 0, table.dtype) for table in tables[1:]]
        rows = [constant(False), *item]
    else:
        rows = [constant(True), *item]
    at = minimum(position, tables[0].dims[0] - 1)
    written = [scatter(table, at, row, "set") for table, row in zip(tables, rows, strict=True)]
    return [maximum(length, add(position, 1)), *written]


def _joined(first: Parts, second: Parts, tables: Tensor) -> Parts:
    """A list that has the positions of two others, and `tables` for its innermost items."""
    pairs = zip(first[:-1], second[:-1], strict=True)
    return [*((bitwise_or if x.dtype.is_bool else maximum)(x, y) for x, y in pairs), tables]


def _select_rows(node: Node, chosen: Tensor, other: Tensor, active: Tensor) -> Tensor:
    ones = range(len(active.dims), len(chosen.dims))
    return select(layout.insert_axes(active, ones), chosen, other)


def _gather_rows(node: Node, table: Tensor, sources: Tensor) -> Tensor:
    axis = len(sources.dims) - 1
    return gather(table, sources, axis, axis)


def _scatter_rows(node: Node, table: Tensor, sources: Tensor) -> Tensor:
    axis = len(sources.dims) - 1
    return scatter(layout.zeros(table.type), sources, table, "add", axis, axis)


def _repeat_rows(node: Node, table: Tensor) -> Tensor:
    axis, size = node.params
    dims = *table.dims[:axis], size, *table.dims[axis:]
    return layout.broadcast(layout.insert_axes(table, [axis]), dims)


def _sum_rows(node: Node, table: Tensor) -> Tensor:
    return reduce_sum(table, [node.params.axis])


# What a primitive does to each item, done to a table whose positions are its last axis.
_ON_TABLES: dict[Rules, Callable[..., Tensor]] = {
    select_items: _select_rows,
    gather_items: _gather_rows,
    scatter_items: _scatter_rows,
    repeat_items: _repeat_rows,
    sum_items: _sum_rows,
}


class _Tabulator:
    """Stages graphs again, on the parts of their values."""

    def __init__(self, capacities: Capacities) -> None:
        self.capacities = capacities
        # The most room that each type of list has asked for. It goes through loops and branches.
        self.needs = layout.full((len(capacities),), 0, dtypes.int64)

    def run(self, graph: Graph, inputs: Sequence[Parts]) -> list[Parts]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [values[x] for x in node.inputs]
            if _has_lists(node):
                rule = (
                    _Tabulator.itemwise if node.primitive in _ON_TABLES else _RULES[node.primitive]
                )
                with attributed_to(node):
                    values.update(zip(node.outputs, rule(self, node, *operands), strict=True))
            else:
                plain = {x: values[x][0] for x in node.inputs}
                replay_node(node, plain)
                values.update((y, [plain[y]]) for y in node.outputs)
        return [values[y] for y in graph.outputs]

    def grouped(self, parts: Iterable[Tensor], values: Iterable[Symbol]) -> list[Parts]:
        rest = iter(parts)
        return [[next(rest) for _ in part_types(x.type, self.capacities)] for x in values]

    def _require(self, list_type: TensorType, length: Tensor, wanted: Tensor) -> None:
        """Fails unless `length` items fit, and then asks for room for `wanted`."""
        assert is_list(list_type)
        fits = less_equal(length, self.capacities[list_type])
        own = equal(iota(len(self.capacities)), list(self.capacities).index(list_type))
        self.needs = maximum(self.needs, select(own, select(fits, 0, wanted), 0))
        check(fits, "a list has outgrown its table")

    def _empty(self, list_type: TensorType) -> Parts:
        return list(map(layout.zeros, part_types(list_type, self.capacities)))

    def empty(self, node: Node) -> list[Parts]:
        return [self._empty(node.output.type)]

    def length(self, node: Node, items: Parts) -> list[Parts]:
        return [items[:1]]

    def get(self, node: Node, items: Parts, position: Parts) -> list[Parts]:
        return [_item_at(items, position[0])]

    def put(self, node: Node, items: Parts, position: Parts, *item: Parts) -> list[Parts]:
        length = add(position[0], 1)
        self._require(node.output.type, length, mul(length, 2))  # It is likely to grow further.
        return [_with_item(items, position[0], item[0] if item else None)]

    def add(self, node: Node, first: Parts, second: Parts) -> list[Parts]:
        return [_joined(first, second, add(first[-1], second[-1]))]

    def itemwise(self, node: Node, *operands: Parts) -> list[Parts]:
        lists, others = [x for x in operands if len(x) > 1], [x[0] for x in operands if len(x) == 1]
        tables = [layout.move_axis(x[-1], 0, len(x[-1].dims) - 1) for x in lists]
        table = _ON_TABLES[node.primitive](node, *tables, *others)
        table = layout.move_axis(table, len(table.dims) - 1, 0)
        length, *rows = _joined(lists[0], lists[-1], table)
        # The result may be of another type, which has its own capacity.
        self._require(node.output.type, length, length)
        types = part_types(node.output.type, self.capacities)[1:]
        kept = [layout.narrow(x, 0, 0, min(x.dims[0], types[0].dims[0])) for x in rows]
        pairs = zip(kept, types, strict=True)
        return [[length, *(layout.pad(x, t.dims, (0,) * len(t.dims)) for x, t in pairs)]]

    def branch(self, node: Node, index: Parts, *operands: Parts) -> list[Parts]:
        before = self.needs

        def arm(graph: Graph) -> list[Tensor]:
            self.needs = before
            return [*_flat(self.run(graph, operands)), self.needs]

        *parts, self.needs = run_branch(index[0], [functools.partial(arm, g) for g in node.graphs])
        return self.grouped(parts, node.outputs)

    def loop(self, node: Node, *operands: Parts) -> list[Parts]:
        """Stacks that are lists are read by position, or written as more carries."""
        body, signature = node.params
        carries, stacks, constants = signature.split(operands)
        carried, stacked = node.outputs[: signature.carries], node.outputs[signature.carries :]
        growing = [y for y in stacked if is_list(y.type)]

        def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            *parts, steps, self.needs = state
            position = sub(sub(carries[0][0], 1), steps) if signature.reverse else steps
            old, rest = self.grouped(parts, [*body.inputs[: len(carried)], *growing]), iter(slices)
            items = [_item_at(x, position) if len(x) > 1 else [next(rest)] for x in stacks]
            outputs = self.run(body, [*old[: len(carried)], *items, *constants])
            new, lists, rows = outputs[: len(carried)], iter(old[len(carried) :]), []
            for y, item in zip(stacked, outputs[len(carried) :], strict=True):
                if is_list(y.type):
                    new.append(_with_item(next(lists), position, item))
                else:
                    rows += item
            return [*_flat(new), add(steps, 1), self.needs, *rows]

        start = _flat([*carries, *(self._empty(y.type) for y in growing)])
        start += [constant(0, dtypes.int64), self.needs]
        tables = [x[0] for x in stacks if len(x) == 1]
        results = run_loop(step, start, tables, signature.length, signature.reverse)
        *parts, steps, self.needs = results[: len(start)]
        # The loop reads none of its own stacks, so it has run to its end, and knows what it needs.
        for list_type in dict.fromkeys(y.type for y in growing):
            self._require(list_type, steps, steps)
        found = dict(
            zip([*carried, *growing], self.grouped(parts, [*carried, *growing]), strict=True)
        )
        rows = iter(results[len(start) :])
        return [found[y] if y in found else [next(rows)] for y in node.outputs]


_RULES: dict[Rules, Callable[..., list[Parts]]] = {
    empty_list: _Tabulator.empty,
    list_length: _Tabulator.length,
    get_item: _Tabulator.get,
    put_item: _Tabulator.put,
    add_lists: _Tabulator.add,
    branch: _Tabulator.branch,
    loop: _Tabulator.loop,
}


def tabulated(graph: Graph, capacities: Capacities) -> Graph:
    """A graph from parts to parts. Its first result is the room that each type of list lacks."""

    def on_parts(*parts: Tensor) -> list[Tensor]:
        tabulator = _Tabulator(capacities)
        results = tabulator.run(graph, tabulator.grouped(parts, graph.inputs))
        return [tabulator.needs, *_flat(results)]

    types = [part for t in graph.input_types for part in part_types(t, capacities)]
    return build(on_parts, types, graph.options)
