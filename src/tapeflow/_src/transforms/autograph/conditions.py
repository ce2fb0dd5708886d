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
from tapeflow._src.transforms.autograph.copies import note_copy
from tapeflow._src.transforms.autograph.jumps import FLAG, RESULT, RETURNED
from tapeflow._src.transforms.autograph.outcomes import Outcome
from tapeflow._src.transforms.autograph.places import MISSING, same
from tapeflow._src.transforms.autograph.state import VALUE, State, Statement, run_traced
from tapeflow._src.transforms.autograph.values import (
    Values,
    agree,
    can_vary,
    described,
    labelled,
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
            if not same(x, y := right[label]):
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


def if_(test: object, then: Thunk, otherwise: Thunk, describe: Callable[[], Statement]) -> object:
    if not is_traced(test := as_condition(test)):
        return then() if test else otherwise()
    stage = functools.partial(stage_if, truth(test), then, otherwise)
    return run_traced(describe(), [then, otherwise], stage)


def choose(test: object, then: Thunk, otherwise: Thunk) -> object:
    return if_(test, then, otherwise, Statement)


def _may_differ_in_length(a: object, b: object) -> bool:
    if not (isinstance(a, list) and isinstance(b, list)):
        return False
    return lists.is_open(a) or lists.is_open(b) or len(a) != len(b)


def stage_if(test: bool | Tensor, then: Thunk, otherwise: Thunk, state: State) -> object:
    """Stages a choice between two blocks, and returns what the chosen one does."""
    start = {name: place.get() for name, place in state.places.items()}
    arms = state.outcome(then), state.outcome(otherwise)
    left, right = (arm.objects for arm in arms)
    settled = {name: value for name, value in left.items() if value is right[name]}
    pairs = {}
    for name in sorted({VALUE, *state.needed, *state.optional} - settled.keys()):
        a, b = arms[0].value(name), arms[1].value(name)
        if b is not MISSING and _is_unused(name, left, right, state):
            a = arms[1].stand_in(name)
        elif a is not MISSING and _is_unused(name, right, left, state):
            b = arms[0].stand_in(name)
        if name in state.needed and _may_differ_in_length(a, b):
            state.growth.check_rebound(name, start[name], [a, b])
        is_usable = name not in arms[0].stale | arms[1].stale
        is_one_sided = name in state.watcher.new_attributes and (a is MISSING or b is MISSING)
        is_needed = name in state.needed and not is_one_sided
        if name == VALUE or is_needed or (is_usable and agree(a, b)):
            pairs[name] = a, b
        else:
            settled[name] = state.undecided(name, [b, a] if right[name] is start[name] else [a, b])
    settled |= _merge(test, arms, pairs)
    state.finish({name: value for name, value in settled.items() if name != VALUE})
    for name in pairs:
        note_copy(title(name), settled[name], [left[name], right[name]])
        if name in start and not any(map(is_traced, pairs[name])):
            state.note_effect(name, left[name] if right[name] is start[name] else right[name])
    return settled[VALUE]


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


def result_of_loops(returned: object, result: Thunk) -> object:
    """What a function gives whose loops may return, and which has no `return` at its end."""
    if not is_traced(returned):
        return result() if returned else None
    if (value := result()) is not None:
        check(to_tensor(returned), "the function ended without reaching the `return` in its loop")
    return value


def holds(test: object, message: str) -> object:
    """The condition of an `assert`. A traced one is checked when the graph runs."""
    if not is_traced(test := as_condition(test)):
        return test
    check(to_tensor(truth(test)), message)
    return True
