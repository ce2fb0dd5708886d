"""What `while` and `for` do."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sized

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.deferred.pending import deferred
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array import creation
from tapeflow._src.ops.array.shapes import shape
from tapeflow._src.ops.control_flow.carries import StructureError, converted
from tapeflow._src.ops.control_flow.loops import sweep, while_loop
from tapeflow._src.primitives.effects import check
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.transforms.autograph import lists
from tapeflow._src.transforms.autograph.conditions import (
    Thunk,
    and_,
    as_condition,
    if_,
    is_traced,
    not_,
    truth,
)
from tapeflow._src.transforms.autograph.jumps import RESULT
from tapeflow._src.transforms.autograph.places import MISSING
from tapeflow._src.transforms.autograph.state import (
    State,
    Statement,
    Values,
    can_vary,
    described,
    labelled,
    run_traced,
    title,
)
from tapeflow._src.util.errors import OperatorNotAllowedInGraphError

Step = Callable[..., object]  # The body of a `for`, which takes an item.
_UNROLL_LIMIT = 1000  # Steps over a Python iterator of unknown length that a tensor may end.


class _Carries:
    """The values that a traced loop hands from step to step, as a dict of leaves by label."""

    def __init__(self, state: State, trial: Thunk, runs: bool | Tensor) -> None:
        """`trial` stages one step, and `runs` says whether there will be any."""
        self.state, values = state, state.read()
        self.before = {name: values[name] for name in state.needed}
        self._flatten()
        unread = {name for name, x in self.before.items() if x is None} - state.within
        if new := [name for name, x in self.before.items() if x is MISSING or name in unread]:
            self._discover(new, trial, runs)

    def _flatten(self) -> None:
        self.forms = {name: labelled(name, value) for name, value in self.before.items()}
        leaves = (pair for found, _ in self.forms.values() for pair in found.items())
        self.start = {label: converted(leaf) for label, leaf in leaves if can_vary(leaf)}

    def _discover(self, names: list[str], trial: Thunk, runs: bool | Tensor) -> None:
        """Learns from one more trace of the step what the values are that it is first to give."""
        self.enter(self.start)
        outcome = self.state.outcome(trial)
        for name in names:
            if outcome.values[name] is self.before[name]:
                continue
            self.before[name] = outcome.stand_in(name)
            if name != RESULT and name in self.state.after:
                check(to_tensor(runs), f"{name} is assigned only in a loop that made no step")
        self._flatten()

    def _values(self, carried: Values) -> Values:
        return {
            name: structure.unflatten([carried.get(label, x) for label, x in leaves.items()])
            for name, (leaves, structure) in self.forms.items()
        }

    def enter(self, carried: Values) -> None:
        self.state.write(self._values(carried))

    def leave(self) -> Values:
        """The leaves after a step, of which only those that can vary may have changed."""
        values = self.state.read()
        carried: Values = {}
        for name, (old, _) in self.forms.items():
            new = labelled(name, values[name])[0]
            if new.keys() != old.keys() or not all(
                can_vary(x) if label in self.start else x is old[label] for label, x in new.items()
            ):
                self.state.lists.check_rebound(name, self.before[name], [values[name]])
                raise StructureError(
                    f"{title(name)} is {described(self.before[name])} before a step of a loop over "
                    f"tensors but {described(values[name])} after it; start it as the kind of "
                    "value that it ends as, and append only tensors to a list"
                )
            carried |= new
        return {label: carried[label] for label in self.start}

    def finish(self, carried: Values) -> None:
        self.state.finish(self._values(carried))

    def repeat(self, goes_on: bool | Tensor, step: Callable[[Tensor], object]) -> None:
        """Stages step(count), which returns whether to go on, for as long as that holds."""

        def body(_: Tensor, count: Tensor, carried: Values) -> tuple[bool | Tensor, Tensor, Values]:
            self.enter(carried)
            return truth(step(count)), count + 1, self.leave()

        start = goes_on, to_tensor(0, dtypes.int64), self.start
        self.finish(while_loop(lambda goes_on, *_: goes_on, body, start)[2])


def while_(test: Thunk, step: Thunk, stop: Thunk | None, describe: Callable[[], Statement]) -> None:
    def advance(_: Tensor | None = None) -> object:
        step()
        return and_(not_(stop()), test) if stop else test()

    goes_on = test()
    while not is_traced(goes_on := as_condition(goes_on)):
        if not goes_on:
            return
        goes_on = advance()
    runs = truth(goes_on)
    run_traced(describe(), lambda state: _Carries(state, advance, runs).repeat(runs, advance))


def for_(
    items: Iterable[object], step: Step, stop: Thunk | None, describe: Callable[[], Statement]
) -> None:
    if lists.is_open(items):
        run = tuple(items)
        positions = creation.range(lists.length(run))
        for_(positions, lambda position: step(lists.read(run, position)), stop, describe)
        return
    if isinstance(items, Tensor | VariableBase) and current_trace():
        run_traced(describe(), functools.partial(_for_tensor, to_tensor(items), step, stop))
        return
    undecided = itertools.count()
    for item in items:
        if not stop or not is_traced(stop()):
            step(item)
        elif isinstance(items, Sized) or next(undecided) < _UNROLL_LIMIT:
            if_(stop(), lambda: None, lambda: step(item), lambda: _between_steps(describe(), stop))  # noqa: B023
        else:
            raise OperatorNotAllowedInGraphError(
                "a tensor decides when this loop over a Python iterator ends, so tracing cannot "
                "know how far to go; use `while`, or loop over tf.range"
            )
        if stop and stop() is True:
            break


def _between_steps(statement: Statement, stop: Thunk) -> Statement:
    """A loop that Python drives, in which the next step needs the flag as well."""
    return statement._replace(within=[*statement.within, *stop.__code__.co_freevars])


def _for_tensor(items: Tensor, step: Step, stop: Thunk | None, state: State) -> None:
    if items.dims == ():
        raise TypeError("cannot loop over a scalar tensor; to count, use tf.range")
    if items.dims and items.dims[0] == 0:
        return
    counted = _range_of(items)
    length, item_at = counted or (shape(items, dtypes.int64)[0], items.__getitem__)
    runs = length > 0
    carries = _Carries(state, lambda: step(item_at(to_tensor(0, dtypes.int64))), runs)

    def indexed(count: Tensor) -> object:
        step(item_at(count))
        return (count + 1 < length) & truth(not_(stop())) if stop else count + 1 < length

    def swept(carried: Values, item: Tensor) -> tuple[Values, tuple[()]]:
        carries.enter(carried)
        step(item)
        return carries.leave(), ()

    if stop or counted:
        carries.repeat(runs, indexed)
    else:
        carries.finish(sweep(swept, carries.start, items)[0])


def _range_of(items: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
    """The length and the items of a `tf.range` of unknown length, which need not be made."""
    node = getattr(items, "node", None)
    if not node or node.primitive is not deferred or repr(node.params.pending) != "range":
        return None
    first, delta, length = node.inputs
    check(length >= 0, "range: delta must be nonzero, and lead from start toward limit")
    return length, lambda count: first + cast(count, first.dtype) * delta
