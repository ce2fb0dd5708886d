"""The values that a traced loop hands from step to step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.interpreter import static_value
from tapeflow._src.ir.shapes import TensorShape, TensorSpec, dims_of
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.carries import Flat, StructureError, converted
from tapeflow._src.ops.control_flow.loops import iteration_limit, sweep, while_loop
from tapeflow._src.primitives.effects import check
from tapeflow._src.transforms.autograph import lists, uncarried
from tapeflow._src.transforms.autograph.conditions import stage_if, truth
from tapeflow._src.transforms.autograph.copies import note_copy
from tapeflow._src.transforms.autograph.growth import Retrace
from tapeflow._src.transforms.autograph.heap import Change
from tapeflow._src.transforms.autograph.jumps import RESULT
from tapeflow._src.transforms.autograph.outcomes import Outcome
from tapeflow._src.transforms.autograph.places import MISSING
from tapeflow._src.transforms.autograph.state import State
from tapeflow._src.transforms.autograph.values import (
    Values,
    agree,
    can_vary,
    described,
    is_absent,
    is_python_scalar,
    is_stale,
    labelled,
    title,
)
from tapeflow._src.util import nest

Step = Callable[[Tensor], object]
_FIRST = "whether the step is the first"  # The label of a carry.


class Carries:
    """Stages a loop over a statement's places, whose leaves it carries in a dict by label.

    `trial` stages the step of a given number, and `runs` says whether there will be any. `taken`
    counts the steps that Python made before the loop came to depend on a tensor.
    """

    def __init__(self, state: State, trial: Step, runs: bool | Tensor, taken: int = 0) -> None:
        self.state, self._trial, self._runs = state, trial, to_tensor(runs)
        self.limit = iteration_limit(state.options.maximum_iterations)
        if self.limit is not None:
            self.limit -= taken
            self._runs &= self.limit > 0
        self._initial = {name: place.get() for name, place in state.places.items()}
        self._before = {name: self._initial[name] for name in sorted(state.needed)}
        for name, value in self._before.items():
            if lists.is_open(value):  # Its items cannot be carried one by one.
                state.growth.check_rebound(name, value, [value])
        self._dims: dict[str, Dims | None] = {}  # Of the leaves whose first shapes need not last.
        self._first: Values = {}  # What the first step is to see in place of stand-ins.
        self._left: Values = {}  # What the loop leaves in optional places, whatever it carries.
        self._last: Values = {}  # What the traced step left.
        self._flatten()
        self._discover()
        self._compare_steps()
        self._declare_shapes()

    def _flatten(self) -> None:
        self._forms = {name: labelled(name, value) for name, value in self._before.items()}
        leaves = (pair for found, _ in self._forms.values() for pair in found.items())
        self._start = {label: converted(leaf) for label, leaf in leaves if can_vary(leaf)}
        if self._first:
            self._start[_FIRST] = to_tensor(True)

    # Values that the loop is first to give.

    def _is_unset(self, name: str) -> bool:
        value, state = self._initial[name], self.state
        if name in state.local:
            return value is MISSING or (value is None and name not in state.within)
        return is_absent(value)

    def _try_step(self, given: Values) -> Outcome:
        """A trace of a step that knows nothing of the carries' values, but for those `given`."""
        start = Flat([to_tensor(0, dtypes.int64), self._start])

        def step(*tensors: Tensor) -> None:
            count, carried = start.pack(tensors)
            self._enter(self._values(carried) | given)
            self._trial(count)

        types = [t for form in start.forms for t in form.types()]
        return self.state.outcome(step, start.tensors(), types)

    def _discover(self) -> None:
        """Learns from more traces of the step what the values are that have no type to start."""
        state, initial = self.state, self._initial
        # Carried as a tensor, an array would hide that `+=` changes it under its other names too.
        if arrays := {
            k: x for k, x in initial.items() if k in state.extended and type(x) is np.ndarray
        }:
            self._try_step(arrays)
        names = [name for name in self._before if self._is_unset(name) or name == RESULT]
        if not names and not state.optional:
            return
        outcome = self._try_step({})
        found: Values = {}
        for name in names + sorted(state.optional):
            old, new = initial[name], outcome.value(name)
            if name in state.optional and outcome.objects[name] is old:
                self._left[name] = old
            elif (
                name in state.optional
                and not is_stale(old)
                and name not in outcome.stale
                and agree(old, new)
            ):
                found[name] = _typed_like(old, new)
            elif outcome.objects[name] is not old:
                self._widen(name, new)
                found[name] = (
                    old if name == RESULT and not is_absent(old) else outcome.stand_in(name)
                )
                if name not in state.local or (name in state.optional and old is not MISSING):
                    self._first[name] = old
        self._settle(found, outcome)

    def _settle(self, found: Values, outcome: Outcome) -> None:
        """Decides which of the values that a trial has `found` are carried."""
        state = self.state
        # A step may ask whether a place has a value yet, as `totals.get(key, 0)` does.
        later = {name: found[name] for name in self._first}
        is_observed = bool(later) and not outcome.does_the_same(
            self._try_step(later), outcome.objects
        )
        always_runs = bool(static_value(self._runs))
        for name, value in found.items():
            is_constant = name in later and not is_observed and is_python_scalar(value)
            lazy = None if is_observed else self._first_value(name, outcome)
            if lazy and not always_runs:
                uncarried.warn(lazy, "give it its value before the loop")
            if lazy or (is_constant and always_runs):
                # Every step leaves this same value, such as a size, so it need not be a tensor.
                self._left[name] = value
                self._before.pop(name, None)
                continue
            if name not in state.optional:
                if name != RESULT and name in state.after:
                    check(self._runs, f"{name} is assigned only in a loop that made no step")
            elif name in self._first or self._initial[name] is MISSING:
                is_usable = name not in outcome.stale and all(map(can_vary, nest.flatten(value)))
                if not (always_runs and is_usable):
                    self._left[name] = state.undecided(name, [outcome.value(name)])
                if not (is_usable and (always_runs or name in self._first and is_observed)):
                    if is_observed and name in self._first:
                        self._refuse(name, self._initial[name], outcome.value(name))
                    continue
            self._before[name] = value
        if not is_observed:
            self._first = {}
        state.needed |= self._first.keys()
        self._flatten()

    def _first_value(self, name: str, outcome: Outcome) -> Change | None:
        """The change by which a step gives a Python value to a place that has none yet."""
        change = None if name in self.state.optional else self.state.watcher.lazy.get(name)
        return None if not change or change._replace(new=outcome.value(name)).is_traced else change

    def _compare_steps(self) -> None:
        """A step may make changes that are not carried, if the next step does the same anyway."""
        changes = self.state.watcher.uncarried
        if not changes.can_compare_steps:
            return

        def agree(between: Callable[[], None]) -> bool:
            first = self._try_step({})
            between()
            return first.does_the_same(self._try_step({}), self.state.needed)

        changes.compare_steps(agree)
        if self._first:  # Then both traces were of a first step.
            changes.doubt_all()

    def _widen(self, name: str, value: object) -> None:
        """Lets the leaves of a place have the shapes of those of `value`, and any they had."""
        for label, leaf in labelled(name, value)[0].items():
            if isinstance(leaf, Tensor):
                old = self._start.get(label, leaf)
                self._dims[label] = sizes.common_dims(
                    leaf.dims, old.dims if isinstance(old, Tensor) else None
                )

    def _declare_shapes(self) -> None:
        """Gives the shapes of `set_loop_options` to the carries that start as those tensors."""
        carried = {k: x for leaves, _ in self._forms.values() for k, x in leaves.items()}
        for value, shapes in self.state.options.shape_invariants or ():
            given: list[Any] = nest.flatten(shapes) if nest.is_nested(value) else [shapes]
            for leaf, shape in zip(nest.flatten(value), given, strict=True):
                dims = dims_of(shape.shape if isinstance(shape, TensorSpec) else shape)
                self._dims.update((label, dims) for label, x in carried.items() if x is leaf)

    # Steps.

    def _values(self, carried: Values) -> Values:
        return {
            name: structure.unflatten([carried.get(label, x) for label, x in leaves.items()])
            for name, (leaves, structure) in self._forms.items()
        }

    def _enter(self, values: Values) -> None:
        self.state.write(values)
        self._note_copies(values)

    def _note_copies(self, values: Values) -> None:
        for name, value in values.items():
            note_copy(title(name), value, [self._initial[name], self._last.get(name)])

    def _step(self, carried: Values, block: Callable[[], object]) -> tuple[object, Values]:
        """Stages a step. Returns what the block does, and the next carries."""
        state, entered = self.state, self._values(carried)
        state.watcher.undo_side_effects()
        self._enter({name: self._initial[name] for name in state.optional} | entered)

        def first_step() -> object:
            state.write(self._first)
            return block()

        result = stage_if(carried[_FIRST], first_step, block, state) if self._first else block()
        values, after = state.read(), {_FIRST: False}
        self._last = values
        for name in self._forms:
            leaves = self._checked_leaves(name, values[name])
            is_same_object = values[name] is entered[name] and not can_vary(values[name])
            if (
                is_same_object
                and not is_absent(self._initial[name])
                and any(x is not carried.get(k, x) for k, x in leaves.items())
            ):
                # As `totals |= ...` does, the step changed a container that may have other names.
                state.watcher.release(name)
                raise Retrace
            after |= leaves
        return result, {label: after[label] for label in self._start}

    def _checked_leaves(self, name: str, value: object) -> Values:
        """The leaves after a step, of which only those that can vary may have changed."""
        old, new = self._forms[name][0], labelled(name, value)[0]
        if new.keys() != old.keys() or not all(
            can_vary(x) if label in self._start else x is old[label] for label, x in new.items()
        ):
            self.state.growth.check_rebound(name, self._before[name], [value])
            self._refuse(name, self._before[name], value)
        return new

    def _refuse(self, name: str, before: object, after: object) -> None:
        raise StructureError(
            f"{title(name)} is {described(before)} before a step of a loop over tensors but "
            f"{described(after)} after it; start it as the kind of value that it ends as, and "
            "append only tensors to a list"
        )

    def _invariants(self) -> dict[str, TensorShape | None]:
        return {k: TensorShape(self._dims[k]) if k in self._dims else None for k in self._start}

    def _finish(self, carried: Values) -> None:
        values = self._values(carried) | self._left
        self.state.finish(values)
        self._note_copies(values)
        for name, value in self._last.items():
            self.state.note_effect(name, value)

    def repeat(self, step: Step) -> None:
        """Stages step(count), which returns whether to go on, for as long as that holds."""

        def body(_: Tensor, count: Tensor, carried: Values) -> tuple[object, Tensor, Values]:
            goes_on, after = self._step(carried, lambda: truth(step(count)))
            return goes_on, count + 1, after

        start = self._runs, to_tensor(0, dtypes.int64), self._start
        invariants = None, None, self._invariants()
        last = while_loop(
            lambda goes_on, *_: goes_on, body, start, invariants, maximum_iterations=self.limit
        )
        self._finish(last[2])

    def sweep(self, step: Step, items: Tensor) -> None:
        """Stages step(item) for each item along the first axis."""

        def body(carried: Values, item: Tensor) -> tuple[Values, tuple[()]]:
            return self._step(carried, lambda: step(item))[1], ()

        self._finish(sweep(body, self._start, items, invariants=self._invariants())[0])


def _typed_like(value: object, like: object) -> object:
    """A nest whose Python numbers have the dtypes of the tensors in another."""
    (leaves, structure), others = nest.split(value), nest.flatten(like)
    pairs = zip(leaves, others, strict=True)
    return structure.unflatten([converted(x, y) if isinstance(y, Tensor) else x for x, y in pairs])
