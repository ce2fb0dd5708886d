"""The places that a traced statement changes, and tracing a block over them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.transforms.autograph import calls
from tapeflow._src.transforms.autograph.changes import Watcher
from tapeflow._src.transforms.autograph.directives import LoopOptions
from tapeflow._src.transforms.autograph.growth import Retrace
from tapeflow._src.transforms.autograph.heap import Snapshot
from tapeflow._src.transforms.autograph.outcomes import Outcome
from tapeflow._src.transforms.autograph.places import MISSING, Attribute, found, variables_of
from tapeflow._src.transforms.autograph.values import Values, is_python_scalar, out_of_scope

Result = TypeVar("Result")
VALUE = "the value"  # What a block returns has this name among its values.


class Statement(NamedTuple):
    """What the source says of an `if` or a loop. It says nothing of an expression."""

    assigns: Callable[[], object] = lambda: None  # It is only there to name variables.
    fields: Mapping[str, Callable[[], Attribute]] = {}  # Finds each attribute and item assigned.
    after: Sequence[str] = ()  # Of the variables, those that are needed when it has ended,
    within: Sequence[str] = ()  # when a step of the loop starts,
    shared: Sequence[str] = ()  # and after the function has returned,
    captured: Sequence[str] = ()  # and those that a closure might read at any time.
    extends: Sequence[str] = ()  # What it appends to, or applies `+=` to.
    unread: Sequence[str] = ()  # The function's variables that no later code reads.
    options: Callable[[], LoopOptions] = LoopOptions  # Evaluates a loop's `set_loop_options`.


def run_traced(
    statement: Statement,
    blocks: Sequence[object],
    stage: "Callable[[State], Result]",
    is_loop: bool = False,
) -> Result:
    """Calls stage(state), and again whenever that shows more of what the blocks change."""
    assigned = variables_of(statement.assigns) | found(statement.fields)
    watcher = Watcher(blocks, assigned, statement.unread, is_loop)
    while True:
        try:
            result = stage(State(statement, watcher))
            break
        except Retrace:
            watcher.rewind()
    watcher.finish()
    return result


class State:
    """The places that a statement changes and the lists that it appends to, by name.

    Those in `needed` must be carried. Those in `optional` are carried where their values allow it,
    and otherwise are left with a value that cannot be used.
    """

    def __init__(self, statement: Statement, watcher: Watcher) -> None:
        self.watcher, self.growth = watcher, watcher.growth
        self.options = statement.options()
        growing = self.growth.take_over(watcher.assigned, statement.extends)
        self.extended = statement.extends
        self.places = watcher.places | growing
        variables = variables_of(statement.assigns).keys() & self.places.keys()
        self.local = variables - {*statement.shared, *growing}
        optional = watcher.optional - growing.keys()
        outliving = self.places.keys() - self.local - optional
        self.after = outliving | variables.intersection(statement.after)
        self.within = outliving | variables.intersection(statement.within)
        self.needed = self.after | self.within
        self.optional = (optional | variables.intersection(statement.captured)) - self.needed
        self.within |= self.needed.intersection(statement.captured)

    def read(self) -> Values:
        self.watcher.check()
        return {name: place.get() for name, place in self.places.items()}

    def write(self, values: Values) -> None:
        for name, value in values.items():
            self.places[name].set(value)

    def finish(self, values: Values) -> None:
        """Sets what is needed, and unsets the rest, which depends on what the graph will do."""
        self.write(dict.fromkeys(self.places, MISSING) | values)

    def undecided(self, name: str, values: Sequence[object]) -> object:
        """What to leave in an optional place that could have any of `values`."""
        if name in self.local:
            return MISSING
        traced = Snapshot((name, value) for value in values).has_traced_values()
        if name in self.watcher.lasting and not traced:
            return values[-1]
        unusable = out_of_scope(f"that does not always leave {name} the same kind of value")
        may_be_missing = any(x is MISSING for x in (self.watcher.start.get(name), *values))
        if may_be_missing and name not in self.watcher.lasting and calls.current.roots:
            calls.current.maybe_missing.append(unusable)
        return unusable

    def note_effect(self, name: str, value: object) -> None:
        """Has a place that outlives the call end up with the Python value that tracing gave it."""
        if name in self.watcher.lasting and is_python_scalar(value):
            calls.note_effect(self.watcher.assigned[name], value)

    def outcome(
        self,
        block: Callable[..., object],
        arguments: Sequence[Tensor] = (),
        types: Sequence[TensorType] = (),
    ) -> Outcome:
        """Traces a block, and then puts every place back as it was."""
        before = {name: place.get() for name, place in self.places.items()}

        def run(*inputs: Tensor) -> Values:
            self.watcher.undo_side_effects()
            return {VALUE: block(*inputs)} | self.read()

        try:
            return Outcome(run, arguments, types)
        finally:
            self.write(before)
