"""What `if`, conditional expressions and the logical operators do."""

import functools
from collections.abc import Callable
from typing import TypeGuard

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.deferred.pending import with_shape
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.branches import cond, predicate
from tapeflow._src.ops.control_flow.carries import StructureError, converted
from tapeflow._src.primitives.effects import check
from tapeflow._src.transforms.autograph import lists
from tapeflow._src.transforms.autograph.jumps import FLAG, RESULT, RETURNED
from tapeflow._src.transforms.autograph.places import MISSING
from tapeflow._src.transforms.autograph.state import (
    Outcome,
    State,
    Statement,
    Values,
    can_vary,
    described,
    labelled,
    run_traced,
    title,
)
from tapeflow._src.util import nest

Thunk = Callable[[], object]


def is_traced(value: object) -> TypeGuard[Symbol | VariableBase]:
    """Whether a value is only decided when the graph runs."""
    return isinstance(value, Symbol | VariableBase) and current_trace() is not None


def as_condition(value: object) -> object:
    """The value itself, except that a list whose length is traced is true if it has items."""
    return lists.length(value) > 0 if lists.is_open(value) else value


def truth(value: object) -> bool | Tensor:
    """A Python bool, or a scalar bool tensor if it is not decided yet."""
    value = as_condition(value)
    return with_shape(predicate(value), ()) if is_traced(value) else bool(value)


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | bytes) and a == b)


def _disagreement(name: str, a: object, b: object) -> StructureError:
    return StructureError(
        f"{title(name)} is {described(a)} in the true branch but {described(b)} in the false "
        "branch, and the condition is a tensor; give it the same kind of value in both"
    )


def _merge(
    test: bool | Tensor, arms: tuple[Outcome, Outcome], pairs: dict[str, tuple[object, object]]
) -> Values:
    """Stages the choice between two traced arms, and returns the chosen one of each pair."""
    varying: tuple[Values, Values] = {}, {}
    forms = {}
    for name, (a, b) in pairs.items():
        if a is b:
            continue
        (left, structure), (right, _) = labelled(name, a), labelled(name, b)
        if left.keys() != right.keys():
            raise _disagreement(name, a, b)
        forms[name] = left, structure
        for label, x in left.items():
            if not _same(x, y := right[label]):
                if not (can_vary(x) and can_vary(y)):
                    raise _disagreement(name, a, b)
                varying[0][label], varying[1][label] = x, y

    def branch(side: int) -> Values:
        leaves, others = arms[side].repeat(varying[side]), varying[1 - side]
        return {label: converted(leaf, others[label]) for label, leaf in leaves.items()}

    chosen = cond(test, lambda: branch(0), lambda: branch(1))
    results = {name: a for name, (a, _) in pairs.items()}
    for name, (leaves, structure) in forms.items():
        results[name] = structure.unflatten([chosen.get(k, leaf) for k, leaf in leaves.items()])
    return results


def _form(value: object) -> tuple[nest.Structure, list[object]]:
    leaves, structure = nest.split(value)
    return structure, [x.type if isinstance(x, Tensor) else type(x) for x in leaves]


def _is_unused(name: str, mine: Values, other: Values, state: State) -> bool:
    """Whether an arm's value cannot stand beside the other's, but the arm jumps past its uses."""
    if name not in state.local or name.startswith(FLAG):
        return False
    if name == RESULT:
        return mine[name] is MISSING
    if mine[name] is MISSING:
        flags = (value for key, value in mine.items() if key.startswith(FLAG))
        return any(flag is not False and flag is not MISSING for flag in flags)
    return mine.get(RETURNED) is True and _form(mine[name]) != _form(other[name])


def if_(test: object, then: Thunk, otherwise: Thunk, describe: Callable[[], Statement]) -> None:
    if is_traced(test := as_condition(test)):
        run_traced(describe(), functools.partial(_stage_if, truth(test), then, otherwise))
    else:
        (then if test else otherwise)()


def _stage_if(test: bool | Tensor, then: Thunk, otherwise: Thunk, state: State) -> None:
    start = state.read()
    arms = state.outcome(then), state.outcome(otherwise)
    left, right = (arm.values for arm in arms)
    pairs = {}
    for name in state.needed:
        a, b = left[name], right[name]
        if b is not MISSING and _is_unused(name, left, right, state):
            a = arms[1].stand_in(name)
        elif a is not MISSING and _is_unused(name, right, left, state):
            b = arms[0].stand_in(name)
        if isinstance(a, list) and isinstance(b, list) and len(a) != len(b):
            state.lists.check_rebound(name, start[name], [a, b])
        pairs[name] = a, b
    untouched = {name: value for name, value in left.items() if value is right[name]}
    state.finish(untouched | _merge(test, arms, pairs))


def choose(test: object, then: Thunk, otherwise: Thunk) -> object:
    if not is_traced(test := as_condition(test)):
        return then() if test else otherwise()
    test, name = truth(test), "the value"
    arms = Outcome(lambda: {name: then()}), Outcome(lambda: {name: otherwise()})
    return _merge(test, arms, {name: (arms[0].values[name], arms[1].values[name])})[name]


def _logical(first: object, second: Thunk, decides: bool) -> object:
    """`first` if its truth is `decides`, and otherwise `second()`, which runs only then."""
    if not is_traced(first := as_condition(first)):
        return first if bool(first) is decides else second()
    first = to_tensor(first)
    arms: list[Thunk] = [lambda: first, second]
    if first.dtype is dtypes.bool:
        arms = [lambda: decides, lambda: truth(second())]
    return choose(first, *(arms if decides else arms[::-1]))


def and_(first: object, second: Thunk) -> object:
    return _logical(first, second, False)


def or_(first: object, second: Thunk) -> object:
    return _logical(first, second, True)


def not_(value: object) -> object:
    if not is_traced(value := as_condition(value)):
        return not value
    return ~to_tensor(value) if value.type.dtype is dtypes.bool else ~to_tensor(truth(value))


def compare(left: object, *links: tuple[Callable[[object, object], object], Thunk]) -> object:
    """A chain of comparisons, given as pairs of an operator and the operand on its right."""
    (test, operand), rest = links[0], links[1:]
    right = operand()
    return and_(test(left, right), lambda: compare(right, *rest)) if rest else test(left, right)


def holds(test: object, message: str) -> object:
    """The condition of an `assert`. A traced one is checked when the graph runs."""
    if not is_traced(test := as_condition(test)):
        return test
    check(to_tensor(truth(test)), message)
    return True
