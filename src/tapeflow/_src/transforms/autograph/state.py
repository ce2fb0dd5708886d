"""The variables, attributes and items that a statement assigns, and tracing a block over them."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.deferred.pending import zeros_like
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import active_trace, recording
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.carries import Composite, Flat
from tapeflow._src.primitives.layout import zeros
from tapeflow._src.transforms.autograph.growth import ListWatcher, Retrace
from tapeflow._src.transforms.autograph.jumps import RESULT
from tapeflow._src.transforms.autograph.places import MISSING, Attribute, Place, variables_of
from tapeflow._src.util import nest

Values = dict[str, Any]
Result = TypeVar("Result")


class Statement(NamedTuple):
    """What the source says of an `if` or a loop. The functions are there to name variables."""

    assigns: Callable[[], object]
    fields: dict[str, Callable[[], Attribute]]  # Finds each attribute and item that it assigns.
    after: Sequence[str]  # Of the variables, those that are needed when it has ended,
    within: Sequence[str]  # when a step of the loop starts,
    shared: Sequence[str]  # and after the function has returned.
    reads: Callable[[], object]
    extends: dict[str, Callable[[], object]]  # Finds what it appends to, or applies `+=` to.
    own: Sequence[str]  # Of the variables that it reads, those that the function made itself.


def _found(finders: Mapping[str, Callable[[], Result]]) -> dict[str, Result]:
    found = {}
    for name, find in finders.items():
        # An object that does not exist yet is the block's own business.
        with contextlib.suppress(NameError, AttributeError, LookupError, TypeError):
            found[name] = find()
    return found


def run_traced(statement: Statement, stage: "Callable[[State], None]") -> None:
    """Calls stage(state), and again whenever that shows more of the lists that it appends to."""
    assigned = variables_of(statement.assigns) | _found(statement.fields)
    start = {name: place.get() for name, place in assigned.items()}
    roots = {name: place.get() for name, place in variables_of(statement.reads).items()}
    watcher = ListWatcher(roots | _found(statement.extends), statement.own)
    while True:
        try:
            stage(State(statement, assigned, watcher))
            break
        except Retrace:
            watcher.rewind()
            for name, value in start.items():
                assigned[name].set(value)
    for place in watcher.places:
        place.finish()


class State:
    """The places that a statement assigns and the lists that it appends to, by name."""

    def __init__(
        self, statement: Statement, assigned: dict[str, Attribute], watcher: ListWatcher
    ) -> None:
        self.lists = watcher
        self.places: dict[str, Place] = dict(assigned)
        self.places |= watcher.take_over(assigned, statement.extends.keys())
        self.local = set(variables_of(statement.assigns)) - {*statement.shared, *watcher.growing}
        outliving = self.places.keys() - self.local
        self.after, self.within = (
            outliving.union(statement.after),
            outliving.union(statement.within),
        )
        self.needed = sorted(self.after | self.within)

    def read(self) -> Values:
        self.lists.check()
        return {name: place.get() for name, place in self.places.items()}

    def write(self, values: Values) -> None:
        for name, value in values.items():
            self.places[name].set(value)

    def finish(self, values: Values) -> None:
        """Sets what is needed, and unsets the rest, which depends on what the graph will do."""
        self.write(dict.fromkeys(self.places, MISSING) | values)

    def outcome(self, block: Callable[[], object]) -> "Outcome":
        """Traces a block, and then puts every place back as it was."""
        before = self.read()
        try:
            return Outcome(lambda: (block(), self.read())[1])
        finally:
            self.write(before)


class Outcome:
    """A trace of a function that returns any values by name. It can be repeated in a branch."""

    def __init__(self, function: Callable[[], Values]) -> None:
        def run() -> list[Tensor]:
            self.values = function()
            found = (leaf for value in self.values.values() for leaf in nest.flatten(value))
            self._staged = {id(leaf): leaf for leaf in found if _is_staged(leaf)}
            self._flat = Flat(list(self._staged.values()))
            return self._flat.tensors()

        self._traced = trace_function(run, [])

    def repeat(self, leaves: Values) -> Values:
        """Stages the function again, and returns what some leaves of `values` are this time."""
        again = dict(zip(self._staged, self._flat.pack(self._traced()), strict=True))
        return {label: again.get(id(leaf), leaf) for label, leaf in leaves.items()}

    def stand_in(self, name: str) -> object:
        """A value like `values[name]`, for where the program will never look at it."""
        outputs = self._traced.graph.outputs[: sum(self._traced.present)]
        if not all(x.type.concrete for x in outputs):
            # Only the ops know their sizes. They are staged for that alone, and never run.
            with _without_effects():
                inputs = self._traced.captured_values()
                outputs = replay(self._traced.graph, inputs)[: len(outputs)]  # type: ignore[assignment]
        blanks = [zeros(x.type) if x.type.concrete else zeros_like(x) for x in outputs]
        found = dict(zip(self._staged, self._flat.pack(blanks), strict=True))
        return nest.map_structure(lambda leaf: found.get(id(leaf), leaf), self.values[name])


@contextlib.contextmanager
def _without_effects() -> Iterator[None]:
    trace = active_trace()
    before, trace.pure = trace.pure, True
    try:
        with recording(()):
            yield
    finally:
        trace.pure = before


def _is_staged(leaf: object) -> bool:
    if isinstance(leaf, Symbol):
        return bool(leaf.trace.open)
    return isinstance(leaf, Composite | IndexedSlices)


def can_vary(leaf: object) -> bool:
    """Whether a graph can compute a value of this kind."""
    kinds = (
        Tensor | VariableBase | Composite | numbers.Number | str | bytes | np.ndarray | np.generic
    )
    return isinstance(leaf, kinds | IndexedSlices)


def title(name: str) -> str:
    return "the return value" if name == RESULT else name


def labelled(name: str, value: object) -> tuple[Values, nest.Structure]:
    """The leaves of a value under names that messages can use, and its structure."""
    leaves, structure = nest.split(value)
    labels = (title(name) + "".join(f"[{key}]" for key in path) for path in structure.paths())
    return dict(zip(labels, leaves, strict=True)), structure


def described(value: object) -> str:
    if value is MISSING:
        return "undefined"
    return repr(nest.map_structure(lambda x: x.type if isinstance(x, Tensor) else x, value))
