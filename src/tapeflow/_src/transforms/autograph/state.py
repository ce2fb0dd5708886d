"""The variables, attributes and items that a statement assigns, and tracing a block over them."""

import contextlib
import dataclasses
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.deferred.pending import zeros_like
from tapeflow._src.dispatch.convert import converters
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.control_flow.carries import Composite, Flat
from tapeflow._src.primitives.layout import zeros
from tapeflow._src.transforms.autograph.jumps import RESULT
from tapeflow._src.util import nest

MISSING: Any = object()  # The value of a place that has none.
Values = dict[str, Any]


@dataclasses.dataclass
class Attribute:
    """A place that holds a value. A variable is the attribute `cell_contents` of its cell."""

    owner: Any
    key: Any
    access = getattr, setattr, delattr

    def get(self) -> Any:
        try:
            return self.access[0](self.owner, self.key)  # type: ignore[call-arg]
        except (AttributeError, LookupError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if value is MISSING:
            self.access[2](self.owner, self.key)
        else:
            self.access[1](self.owner, self.key, value)


class Item(Attribute):
    access = operator.getitem, operator.setitem, operator.delitem  # type: ignore[assignment]


class State:
    """The places that a statement assigns, by name.

    `variables` is a function that is never called, and only names them. `fields` finds each
    attribute and item. Of the variables, those in `after` are needed when the statement has ended,
    those in `within` when a step of the loop starts, and those in `shared` outlive the function.
    """

    def __init__(
        self,
        variables: Any,
        fields: dict[str, Callable[[], Attribute]],
        after: Sequence[str],
        within: Sequence[str],
        shared: Sequence[str],
    ) -> None:
        code = variables.__code__
        cells = zip(code.co_freevars, variables.__closure__ or (), strict=True)
        self.places = {name: Attribute(cell, "cell_contents") for name, cell in cells}
        self.places |= {name: Item(variables.__globals__, name) for name in code.co_names}
        self.local = self.places.keys() - shared
        for name, find in fields.items():
            # An object that does not exist yet is the block's own business.
            with contextlib.suppress(NameError, AttributeError, LookupError, TypeError):
                self.places[name] = find()
        outliving = self.places.keys() - self.local
        self.after, self.within = outliving.union(after), outliving.union(within)
        self.needed = sorted(self.after | self.within)

    def read(self) -> Values:
        return {name: place.get() for name, place in self.places.items()}

    def write(self, values: Values) -> None:
        for name, value in values.items():
            self.places[name].set(value)

    def finish(self, values: Values) -> None:
        """Sets what is needed, and unsets the rest, which depends on what the graph will do."""
        self.write(dict.fromkeys(self.places, MISSING) | values)

    def outcome(self, block: Callable[[], Any]) -> "Outcome":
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

    def stand_in(self, name: str) -> Any:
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
    trace = current_trace()
    before, trace.pure = trace.pure, True
    try:
        with recording(()):
            yield
    finally:
        trace.pure = before


def _is_staged(leaf: Any) -> bool:
    if isinstance(leaf, Symbol):
        return bool(leaf.trace.open)
    return isinstance(leaf, Composite) or type(leaf) in converters


def can_vary(leaf: Any) -> bool:
    """Whether a graph can compute a value of this kind."""
    kinds = (
        Tensor | VariableBase | Composite | numbers.Number | str | bytes | np.ndarray | np.generic
    )
    return isinstance(leaf, kinds) or type(leaf) in converters


def title(name: str) -> str:
    return "the return value" if name == RESULT else name


def labelled(name: str, value: Any) -> tuple[Values, nest.Structure]:
    """The leaves of a value under names that messages can use, and its structure."""
    leaves, structure = nest.split(value)
    labels = (title(name) + "".join(f"[{key}]" for key in path) for path in structure.paths())
    return dict(zip(labels, leaves, strict=True)), structure


def described(value: Any) -> str:
    if value is MISSING:
        return "undefined"
    return repr(nest.map_structure(lambda x: x.type if isinstance(x, Tensor) else x, value))
