"""Running Python a second time, on what it saw the first time."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from tapeflow._src._native import Hold, VariableBase, current_recorders
from tapeflow._src.deferred.closures import Observer
from tapeflow._src.dispatch.state import read_variable, write_variable
from tapeflow._src.ir.trace import PACKAGE, recording
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.aliases import Source

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


class StateWatcher(Observer):
    """Notes the first value of each variable and random stream that is read."""

    def __init__(self) -> None:
        self.state: dict[int, tuple[VariableBase, Tensor]] = {}

    def watches(self, inputs: Sequence[Source]) -> bool:
        for x in inputs:
            if isinstance(x, VariableBase) and x._value is not None:
                self.state.setdefault(x.serial, (x, x._value))
        return False


@contextlib.contextmanager
def rewound(state: Iterable[tuple[VariableBase, Tensor]]) -> Iterator[None]:
    """Runs a block with the values that variables and random streams once had."""
    changed = [(variable, old) for variable, old in state if variable._value is not old]
    # Another thread must not draw from a stream, or update a variable, while it is rewound.
    with Hold(*(variable for variable, _ in changed)):
        with recording(()):
            present = [(variable, read_variable(variable)) for variable, _ in changed]
        try:
            for variable, value in changed:
                write_variable(variable, value)
            yield
        finally:
            for variable, value in present:
                write_variable(variable, value)


class Repeatable(Generic[_Argument, _Result]):
    """A function whose later calls see the variables and draws of its first, and advance none."""

    def __init__(self, function: Callable[[_Argument], _Result]) -> None:
        self._function, self._watcher = function, StateWatcher()
        self.has_repeated = False

    def first(self, argument: _Argument) -> _Result:
        # Outermost, since a recorder that watches a call spares the later ones the question.
        with recording((self._watcher, *current_recorders())):
            return self._function(argument)

    def again(self, argument: _Argument) -> _Result:
        self.has_repeated = True
        with rewound(self._watcher.state.values()):
            return self._function(argument)


_UNBOUND = object()


class _Global(NamedTuple):
    namespace: dict[str, object]
    name: str


_Place = types.CellType | _Global  # Where a free name of a function is kept.


def _get(place: _Place) -> object:
    if isinstance(place, _Global):
        return place.namespace.get(place.name, _UNBOUND)
    try:
        return place.cell_contents
    except ValueError:
        return _UNBOUND


def _set(place: _Place, value: object) -> None:
    if not isinstance(place, _Global):
        place.cell_contents = value
        if value is _UNBOUND:
            del place.cell_contents
    elif value is _UNBOUND:
        place.namespace.pop(place.name, None)
    else:
        place.namespace[place.name] = value


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _places(roots: Iterable[object]) -> Iterator[_Place]:
    """The free names of the functions among `roots`, and of the functions that those name."""
    pending, seen = list(roots), set()
    home = None  # Globals are only followed in the module of the first function of the user's.
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            pending += [*value.args, *value.keywords.values(), value.func]
        elif isinstance(value, types.MethodType):
            pending.append(value.__func__)
        elif type(value) is types.FunctionType:
            found: list[_Place] = list(value.__closure__ or ())
            if home is None and not value.__code__.co_filename.startswith(PACKAGE):
                home = value.__globals__
            if value.__globals__ is home:
                found += [_Global(home, name) for name in _names(value.__code__) if name in home]
            pending += map(_get, found)
            yield from found


class Bindings:
    """What the free names of some functions mean now, such as the variable of a loop."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._values = [(place, _get(place)) for place in _places(roots)]

    def forget_assigned(self) -> None:
        """Leaves out the names that have changed since. The functions assign those themselves."""
        self._values = [(place, value) for place, value in self._values if _get(place) is value]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Runs a block in which the names have their old meanings."""
        changed = [
            (place, old, now) for place, old in self._values if (now := _get(place)) is not old
        ]
        try:
            for place, old, _ in changed:
                _set(place, old)
            yield
        finally:
            for place, _, now in changed:
                _set(place, now)
