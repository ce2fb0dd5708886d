"""What `while` and `for` do."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sized

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.deferred.pending import deferred
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.transforms.autograph import lists
from tapeflow._src.transforms.autograph.carrying import Carries
from tapeflow._src.transforms.autograph.conditions import (
    Thunk,
    and_,
    as_condition,
    if_,
    is_traced,
    not_,
    truth,
)
from tapeflow._src.transforms.autograph.datasets import Source
from tapeflow._src.transforms.autograph.state import State, Statement, run_traced
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError

Step = Callable[..., object]  # The body of a `for`, which takes an item.
_UNROLL_LIMIT = 1000  # Steps over a Python iterator of unknown length that a tensor may end.


def while_(test: Thunk, step: Thunk, stop: Thunk | None, describe: Callable[[], Statement]) -> None:
    def advance(_: Tensor | None = None) -> object:
        step()
        return and_(not_(stop()), test) if stop else test()

    goes_on, taken = test(), 0
    while not is_traced(goes_on := as_condition(goes_on)):
        if not goes_on:
            return
        goes_on, taken = advance(), taken + 1
    runs = truth(goes_on)

    def stage(state: State) -> None:
        Carries(state, advance, runs, taken).repeat(advance)

    run_traced(describe(), [test, step], stage, is_loop=True)


def for_(
    items: Iterable[object], step: Step, stop: Thunk | None, describe: Callable[[], Statement]
) -> None:
    if lists.is_open(items):
        _for_list(items, step, stop, describe)
        return
    if isinstance(items, Source) and current_trace():
        reader = items._reader()
        while_(reader._has_next, lambda: step(reader.get_next()), stop, describe)
        return
    if isinstance(items, Tensor | VariableBase) and current_trace():
        stage = functools.partial(_for_tensor, to_tensor(items), step, stop)
        run_traced(describe(), [step], stage, is_loop=True)
        return
    if isinstance(items, CompositeTensor) and current_trace():
        positions = creation.range(items._row_count(), dtype=dtypes.int64)
        for_(positions, lambda position: step(items._row(position)), stop, describe)
        return
    undecided = itertools.count()
    for item in items:
        if not stop or not is_traced(stop()):
            step(item)
        elif isinstance(items, Sized) or next(undecided) < _UNROLL_LIMIT:
            between = functools.partial(_between_steps, describe, stop)
            if_(stop(), lambda: None, functools.partial(step, item), between)
        else:
            raise OperatorNotAllowedInGraphError(
                "a tensor decides when this loop over a Python iterator ends, so tracing cannot "
                "know how far to go; use `while`, or loop over tf.range"
            )
        if stop and stop() is True:
            break


def _for_list(
    items: lists.TracedList, step: Step, stop: Thunk | None, describe: Callable[[], Statement]
) -> None:
    before = list.copy(items)

    def at_position(position: Tensor) -> None:
        step(items[position])
        lists.check_unchanged(items, before)

    for_(creation.range(lists.length(items)), at_position, stop, describe)


def _between_steps(describe: Callable[[], Statement], stop: Thunk) -> Statement:
    """A loop that Python drives, in which the next step needs the flag as well."""
    statement = describe()
    return statement._replace(within=[*statement.within, *stop.__code__.co_freevars], unread=())


def _for_tensor(items: Tensor, step: Step, stop: Thunk | None, state: State) -> None:
    if items.dims == ():
        raise TypeError("cannot loop over a scalar tensor; to count, use tf.range")
    if items.dims and items.dims[0] == 0:
        return
    counted = _range_of(items)
    length, item_at = counted or (shape(items, dtypes.int64)[0], items.__getitem__)
    carries = Carries(state, lambda count: step(item_at(count)), length > 0)

    def indexed(count: Tensor) -> object:
        step(item_at(count))
        return (count + 1 < length) & truth(not_(stop())) if stop else count + 1 < length

    if stop or counted or carries.limit is not None:
        carries.repeat(indexed)
    else:
        carries.sweep(step, items)


def _range_of(items: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """The length and the items of a `tf.range` of unknown length, which need not be made."""
    node = getattr(items, "node", None)
    if not node or node.primitive is not deferred or repr(node.params.pending) != "range":
        return None
    first, delta, length = node.inputs
    check(length >= 0, "range: delta must be nonzero, and lead from start toward limit")
    return length, lambda count: first + cast(count, first.dtype) * delta
