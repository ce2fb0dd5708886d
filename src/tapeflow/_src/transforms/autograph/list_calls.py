"""Calls that are given a list to which a traced loop or branch has appended."""

import types
from collections.abc import Callable, Sequence

from tapeflow._src._native import Dispatcher
from tapeflow._src.dispatch.convert import convert_to_tensor, to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.sizes import to_axis
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.shapes import concat, stack
from tapeflow._src.ops.math.arithmetic import accumulate_n, add_n
from tapeflow._src.primitives.layout import move_axis
from tapeflow._src.transforms.autograph import lists
from tapeflow._src.transforms.autograph.lists import Item
from tapeflow._src.transforms.autograph.overloads import OVERLOADS, Function


@op("table")
def _with_first_axis_at(table: Tensor, axis: int) -> Tensor:
    table = to_tensor(table)
    return move_axis(table, 0, to_axis(axis, len(table.dims)))


def _stack(values: Sequence[Item], axis: int = 0, name: str | None = None) -> Tensor:
    table = lists.stacked(values)
    return table if isinstance(axis, int) and axis == 0 else _with_first_axis_at(table, axis)


def _concat(values: Sequence[Item], axis: int, name: str | None = None) -> Tensor:
    return lists.concatenated(values, axis)


def _add_n(inputs: Sequence[Item], *hints: object, **named_hints: object) -> Tensor:
    return lists.summed(inputs)


def _sum(items: Sequence[Item], /, start: Item = 0) -> Tensor:
    return start + lists.summed(items)


def _with_arguments(change: Callable[[Sequence[Item]], object], function: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        def changed(x: object) -> object:
            return change(x) if lists.is_open(x) else x

        return function(*map(changed, args), **{k: changed(x) for k, x in kwargs.items()})

    return call


_OWN_FORMS: dict[int, Function] = {
    id(stack): _stack,
    id(concat): _concat,
    id(add_n): _add_n,
    id(accumulate_n): _add_n,
    id(sum): _sum,
    id(len): lists.length,
    id(bool): lambda items: lists.length(items) > 0,
    id(convert_to_tensor): _with_arguments(lists.stacked, convert_to_tensor),
    **{
        id(function): _with_arguments(lists.unrolled, OVERLOADS.get(id(function), function))
        for function in (zip, enumerate, reversed, map, filter, iter, max, min, sorted, any, all)
    },
}


def taking_lists(function: Function) -> Function | None:
    """What to call in place of `function`, if it could be given such a list and misread it."""
    if isinstance(function, types.BuiltinMethodType) and lists.is_open(function.__self__):
        if function.__name__ not in ("append", "extend", "copy", "clear"):
            lists.refuse(f"call {function.__name__}() of")
        return None
    own_form = _OWN_FORMS.get(id(function))
    if own_form is None and type(function) is not Dispatcher:
        return None

    def call(*args: object, **kwargs: object) -> object:
        if not any(map(lists.is_open, (*args, *kwargs.values()))):
            return OVERLOADS.get(id(function), function)(*args, **kwargs)
        # Any other op takes a list as the tensor that it converts to.
        return (own_form or _with_arguments(lists.stacked, function))(*args, **kwargs)

    return call
