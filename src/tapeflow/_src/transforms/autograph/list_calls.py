"""Calls in converted code that take a list whose length only the graph knows, or write to one."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.trace import user_line
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.shapes import concat, shape, stack
from tapeflow._src.ops.control_flow.tensor_array import TensorArray
from tapeflow._src.ops.math.arithmetic import accumulate_n, add_n, minimum
from tapeflow._src.primitives.effects import check
from tapeflow._src.transforms.autograph import appended, datasets, lists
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


def _column(items: object) -> tuple[Tensor, Callable[[Tensor], Item]]:
    """The length of a list or a tensor, and the function that reads it at a traced position."""
    if lists.is_open(items):
        return to_tensor(lists.length(items)), items.__getitem__
    if not isinstance(items, Tensor | VariableBase | np.ndarray | list | tuple | range):
        appended.refuse(f"zip a {type(items).__name__} with")
    table = to_tensor(list(items) if isinstance(items, range) else items)
    return shape(table)[0], table.__getitem__


def _zip(*columns: Iterable[Item], strict: bool = False) -> Iterable[Item]:
    if all(isinstance(lists.length(x), int) for x in columns if lists.is_open(x)):
        return zip(*columns, strict=strict)
    lengths, readers = zip(*map(_column, columns), strict=True)
    for length in lengths[1:] if strict else ():
        check(length == lengths[0], "zip: the lengths ", lengths[0], " and ", length, " differ")
    return lists.copy_of([appended.zipped(functools.reduce(minimum, lengths), readers)])


def _enumerate(iterable: lists.TracedList, start: int = 0) -> Iterable[Item]:
    if isinstance(count := lists.length(iterable), int):
        return enumerate(iterable, start)
    return lists.copy_of([appended.zipped(count, [lambda i: i + start, iterable.__getitem__])])


def _call(function: Function, on_list: Function, /, *args: object, **kwargs: object) -> object:
    operands = args if on_list is _zip else args[:1] or kwargs.values()
    is_for_list = any(map(lists.is_open, operands))
    return (on_list if is_for_list else function)(*args, **kwargs)


_ON_LISTS: list[tuple[Function, Function]] = [
    (stack, _stack),
    (concat, _concat),
    (add_n, _add_n),
    (accumulate_n, _add_n),
    (nest.leaves_by_key, _leaves),
    (sum, _sum),
    (len, lists.length),
    (zip, _zip),
    (enumerate, _enumerate),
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
REPLACEMENTS = datasets.with_overloads(REPLACEMENTS)


def dropped(result: object) -> None:
    """Takes the result of a call that is a whole statement."""
    if isinstance(result, TensorArray) and current_trace():
        message = (
            "this write is lost, because in a trace it leaves the TensorArray as it was; "
            "go on with the array that it returns: array = array.write(i, x)"
        )
        warnings.warn_explicit(message, RuntimeWarning, *user_line())
