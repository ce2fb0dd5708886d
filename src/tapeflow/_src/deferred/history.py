"""Saving an eager call, so that its derivatives need not make it again."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tapeflow._src._native import Executable, VariableBase, current_recorders, store
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.graph import Origin
from tapeflow._src.ir.primitive import NO_PARAMS, Tangents, executable_for
from tapeflow._src.ir.protocols import Recorder
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.elementwise import identity

TICKET = TensorType(dtypes.string, ())  # The type of a history, as a value in a graph.
_Inputs = Sequence[Tensor | VariableBase]
_Function = Callable[..., Sequence[Tensor]]


def _copies(values: Sequence[Tensor]) -> list[Tensor]:
    """The same values as tensors that recorders can tell apart from them."""
    return [identity(x) if x.dtype.differentiable else x for x in values]


class History(Recorder):
    """One call of a function, with the ops in it that derivatives pass through.

    Calling it with inputs of the same values runs nothing: the present recorders are shown the
    saved ops. So it stands in for the function under derivatives of any mode and order. With
    `closure`, those may also be taken in the other tensors and variables that the function uses.
    """

    def __init__(
        self, function: _Function, inputs: Sequence[Tensor], closure: bool = False
    ) -> None:
        self._inputs, self._closure = _copies(inputs), closure
        self._tracked = {x.serial for x in self._inputs if x.dtype.differentiable}
        # The inputs of each op, and what shows it to a recorder.
        self._ops: list[tuple[_Inputs, Callable[[Recorder], None]]] = []
        with recording((*current_recorders(), self)):
            self._outputs = function(*self._inputs)

    def results(self) -> list[Tensor]:
        return _copies(self._outputs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        recorders = current_recorders()
        for given, own in zip(inputs, self._inputs, strict=True):
            for recorder in recorders:
                if own.dtype.differentiable and recorder.watches([given]):
                    same = executable_for(identity, [given], NO_PARAMS)
                    recorder.record(same, [given], [own], None)
        for operands, show in self._ops:
            for recorder in recorders:
                if recorder.watches(operands):
                    show(recorder)
        return self.results()

    def watches(self, inputs: _Inputs) -> bool:
        return self._closure or any(x.serial in self._tracked for x in inputs)

    def record(
        self,
        executable: Executable,
        inputs: _Inputs,
        outputs: Sequence[Tensor],
        origin: Origin | None,
    ) -> None:
        self._add(inputs, outputs, lambda other: other.record(executable, inputs, outputs, origin))

    def record_rule(
        self, backward: Callable[..., Tangents], inputs: _Inputs, outputs: Sequence[Tensor]
    ) -> None:
        self._add(inputs, outputs, lambda other: other.record_rule(backward, inputs, outputs))

    def _add(
        self, inputs: _Inputs, outputs: Sequence[Tensor], show: Callable[[Recorder], None]
    ) -> None:
        self._ops.append((inputs, show))
        self._tracked.update(y.serial for y in outputs if y.dtype.differentiable)


class _Ticket(bytes):
    """A string that carries a history, which so passes through programs and lives as they say."""

    history: History

    def __bytes__(self) -> bytes:
        return self  # Tensors copy their strings with `bytes`.


def ticket_for(history: History) -> Tensor:
    ticket, array = _Ticket(b"history"), np.empty((), object)
    ticket.history, array[()] = history, ticket
    return from_numpy(array)


def history_of(ticket: Tensor) -> History:
    found: _Ticket = to_numpy(ticket).item()
    return found.history


# Takes a callback and its inputs, and gives its results.
_caller: contextvars.ContextVar[_Function | None] = contextvars.ContextVar("caller", default=None)


@contextlib.contextmanager
def _calling_through(caller: _Function | None) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def call_once(callback: _Function, *inputs: Tensor) -> Sequence[Tensor]:
    """Runs a callback, unless this is a second run of code whose first run has saved it."""
    caller = _caller.get()
    if caller is None:
        return callback(*inputs)
    with _calling_through(None):
        return caller(callback, *inputs)


class SavedCallbacks:
    """The callbacks of eager code that will run again for its gradient.

    `variables` gives those that the code has read so far. In a later run, each callback is skipped,
    and they get the values that it left them with.
    """

    def __init__(self, variables: Callable[[], Iterable[VariableBase]]) -> None:
        self._variables = variables
        self._calls: list[tuple[History, list[tuple[VariableBase, Tensor]]]] = []

    def saving(self) -> contextlib.AbstractContextManager[None]:
        outer = _caller.get()

        def save(callback: _Function, *inputs: Tensor) -> Sequence[Tensor]:
            function = functools.partial(outer, callback) if outer else callback
            history = History(function, inputs, closure=True)
            after = [(v, v._value) for v in self._variables() if v._value is not None]
            self._calls.append((history, after))
            return history.results()

        return _calling_through(save)

    def repeating(self) -> contextlib.AbstractContextManager[None]:
        calls = iter(self._calls)

        def repeat(callback: _Function, *inputs: Tensor) -> Sequence[Tensor]:
            if (saved := next(calls, None)) is None:
                raise RuntimeError("a recomputed function has more callbacks than in its first run")
            history, after = saved
            for variable, value in after:
                if variable._value is not value:
                    store(variable, value)
            return history(*inputs)

        return _calling_through(repeat)
