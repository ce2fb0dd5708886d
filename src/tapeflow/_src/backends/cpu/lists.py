"""Itemwise functions of uniform lists, as loops over their items. Mixed lists stay on the host."""

import functools
from collections.abc import Callable, Sequence

from tapeflow._src.control_flow.lists import list_length
from tapeflow._src.control_flow.loop import run_loop
from tapeflow._src.control_flow.masks import by_example, gather_items, scatter_items, select_items
from tapeflow._src.ir import sizes
from tapeflow._src.ir.graph import Node, NoParams, Rules, Symbol
from tapeflow._src.ir.types import Contents, Tensor, holds, is_list
from tapeflow._src.primitives.arithmetic import maximum
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.layout import broadcast, insert_axes, zeros
from tapeflow._src.primitives.lists import ItemAxisParams, add_lists, repeat_items, sum_items
from tapeflow._src.primitives.reductions import reduce_sum


def _repeat(params: ItemAxisParams, item: Tensor) -> Tensor:
    item = insert_axes(item, [params.axis])
    return broadcast(item, sizes.replace(item.dims, params.axis, params.size))


def _gather(_: NoParams, item: Tensor, sources: Tensor) -> Tensor:
    axis = len(sources.dims) - 1
    return gather(item, sources, axis, axis)


def _scatter(_: NoParams, item: Tensor, sources: Tensor) -> Tensor:
    axis = len(sources.dims) - 1
    return scatter(zeros(item.type), sources, item, "add", axis, axis)


# Each takes the parameters, and the operands with an item in place of each list.
_ON_ITEMS: dict[Rules, Callable[..., Tensor]] = {
    add_lists: lambda _, a, b: add(a, b),
    repeat_items: _repeat,
    sum_items: lambda params, item: reduce_sum(item, [params.axis]),
    select_items: lambda _, chosen, other, active: by_example(active, chosen, other),
    gather_items: _gather,
    scatter_items: _scatter,
}


def _itemwise(function: Callable[..., Tensor], operands: Sequence[Tensor]) -> Tensor:
    lists = [x for x in operands if is_list(x.type)]
    if not lists:
        return function(*operands)

    def step(state: list[Tensor], items: list[Tensor]) -> list[Tensor]:
        return [*state, _itemwise(function, [*items, *operands[len(lists) :]])]

    return run_loop(step, [functools.reduce(maximum, map(list_length.bind, lists))], lists)[1]


def is_itemwise(node: Node) -> bool:
    shapeless = Contents.MIXED, Contents.NOTHING
    return node.primitive in _ON_ITEMS and not any(holds(node.output.type, c) for c in shapeless)


def loop_over_items(node: Node, values: dict[Symbol, Tensor]) -> Tensor | None:
    if not is_itemwise(node):
        return None
    on_items = functools.partial(_ON_ITEMS[node.primitive], node.params)
    return _itemwise(on_items, [values[x] for x in node.inputs])
