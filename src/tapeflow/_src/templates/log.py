"""Telling a profile what was compiled, and why no earlier work would do."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.symbolic_sizes import LARGEST, Evaluation, spell, variables_in
from tapeflow._src.ir.trace import user_line
from tapeflow._src.ir.types import TensorType
from tapeflow._src.templates.guards import GuardedScope

FIRST_CALL = "first call with these dtypes, ranks and static arguments"
_MOST_NAMES = 3


@dataclasses.dataclass(frozen=True)
class Compilation:
    """One piece of work that a call needed before it could run.

    Attributes:
        name: What was made: the trace of an op, a derivative or a program.
        source: The line of the user's code that needed it.
        seconds: How long that took.
        reason: Why nothing made earlier would do, such as the guard that the sizes failed.
    """

    name: str
    source: str
    seconds: float
    reason: str

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:10.3f}  {self.name}  {self.source}: {self.reason}"


listeners: list[Callable[[Compilation], None]] = []


class logged:  # noqa: N801
    """Times a block. Its name and reason are worked out afterwards, if anyone is listening."""

    def __init__(self, name: Callable[[], str], reason: Callable[[], str]) -> None:
        self.name, self.reason = name, reason

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if listeners and error is None:
            seconds, (file, line) = time.perf_counter() - self.start, user_line()
            for listener in list(listeners):
                listener(Compilation(self.name(), f"{file}:{line}", seconds, self.reason()))


def ops_in(graph: Graph) -> str:
    """Names a graph by its last ops."""
    names = list(dict.fromkeys(node.origin.op for node in reversed(graph.nodes) if node.origin))
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return (", ".join(names[:_MOST_NAMES]) or "a copy") + more


def _failures(scope: GuardedScope, sizes: Sequence[int]) -> Iterator[str]:
    """Describes each guard of a scope that the sizes fail."""
    name, value = scope.name, Evaluation(sizes)
    for i, (low, high) in enumerate(scope.ranges):
        if not low <= sizes[i] <= high:
            between = f"{name(i)} >= {low}" if high == LARGEST else f"{low} <= {name(i)} <= {high}"
            yield f"{f'{name(i)} == {low}' if low == high else between}, but it is {sizes[i]}"
    for size, relation in scope.guards:
        with contextlib.suppress(ZeroDivisionError):  # Then an earlier guard has failed.
            if not relation.holds(value(size)):
                values = (f"{name(i)} is {sizes[i]}" for i in sorted(variables_in(size)))
                yield f"{spell(size, name)} {relation.value} 0, but {' and '.join(values)}"


def why_none_fits(scopes: Sequence[GuardedScope], sizes: Sequence[int]) -> str:
    """The first guard to fail, of the template that came closest."""
    failures = min((list(_failures(scope, sizes)) for scope in scopes), key=len, default=None)
    if failures is None:
        return FIRST_CALL
    return f"a guard failed: {failures[0]}" if failures else "the sizes overflow"


def names_of_sizes(types: Sequence[TensorType], positions: Iterable[int]) -> list[str]:
    """A name for each size above 1 of the inputs at these positions."""
    axes = ((i, axis, n) for i in positions for axis, n in enumerate(types[i].dims or ()))
    return [f"inputs[{i}].shape[{axis}]" for i, axis, n in axes if n > 1]
