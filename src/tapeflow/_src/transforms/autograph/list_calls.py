"""Calls in converted code that take a list whose length only the graph knows, or write to one."""

import functools
import warnings
from collections.abc import Sequence

from tapeflow._src._native import current_trace
from tapeflow._src.ir.trace import user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.shapes import concat, stack
from tapeflow._src.ops.control_flow.tensor_array import TensorArray
from tapeflow._src.ops.math.arithmetic import accumulate_n, add_n
from tapeflow._src.transforms.autograph import appended, lists
from tapeflow._src.transforms.autograph.appended import Item
from tapeflow._src.transforms.autograph.overloads import OVERLOADS, Function
from tapeflow._src.util import nest


def _stack(values: list[Item], axis: int = 0, name: str | None = None) -> Tensor:
    return appended.moved(appended.stacked(list.copy(values)), 0, axis)


def _concat(values: list[Item], axis: int, name: str | None = None) -> Tensor:
    return appended.concatenated(list.copy(values), axis)


def _add_n(inputs: list[Item], *hints: object, **named_hints: object) -> Tensor:
    return appended.summed(list.copy(inputs))


def _sum(items: list[Item], /, start: Item = 0) -> Tensor:
    return start + appended.summed(list.copy(items))


def _leaves(structure: list[Item], expand_composites: bool = False) -> Sequence[Item]:
    return nest.leaves_by_key(list(structure), expand_composites)


def _call(function: Function, on_list: Function, /, *args: object, **kwargs: object) -> object:
    is_for_list = any(map(lists.is_open, args[:1] or kwargs.values()))
    return (on_list if is_for_list else function)(*args, **kwargs)


_ON_LISTS: list[tuple[Function, Function]] = [
    (stack, _stack),
    (concat, _concat),
    (add_n, _add_n),
    (accumulate_n, _add_n),
    (nest.leaves_by_key, _leaves),
    (sum, _sum),
    (len, lists.length),
    (bool, lambda items: lists.length(items) > 0),
    (list, lists.copy_of),
    (tuple, lists.copy_of),
    (reversed, lambda items: items[::-1]),
]
# What converted code calls in place of a function, by its id.
REPLACEMENTS = OVERLOADS | {
    id(function): functools.partial(_call, OVERLOADS.get(id(function), function), on_list)
    for function, on_list in _ON_LISTS
}


def dropped(result: object) -> None:
    """Takes the result of a call that is a whole statement."""
    if isinstance(result, TensorArray) and current_trace():
        message = (
            "this write is lost, because in a trace it leaves the TensorArray as it was; "
            "go on with the array that it returns: array = array.write(i, x)"
        )
        warnings.warn_explicit(message, RuntimeWarning, *user_line())
