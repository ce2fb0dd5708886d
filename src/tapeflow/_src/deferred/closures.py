"""The tensors and variables that Python code reads without being given them.

A trace cannot know which those are for a callback, so the derivatives that it stages leave them
out. Each run notes them instead, and warns if a derivative was to be taken in one.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from tapeflow._src._native import VariableBase, current_recorders, current_trace
from tapeflow._src.deferred.barriers import running_call
from tapeflow._src.deferred.pending import DeferredParams, Pending, deferred, pending_of
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.protocols import Recorder
from tapeflow._src.ir.trace import Trace, recording, user_line
from tapeflow._src.ir.types import Tensor, TensorType

_Source = Tensor | VariableBase


class Observer(Recorder):
    """A recorder that only looks at the inputs of calls: its `watches` always answers False."""

    def record(self, *call: object) -> None:
        raise AssertionError("an observer watches nothing, so it is given nothing to record")

    def record_rule(self, *call: object) -> None:
        self.record(*call)


class ClosureWatcher(Observer):
    """Notes the differentiable operands that are older than it is, other than `arguments`.

    It must be the outermost recorder, since one that watches a call spares the others the question.
    """

    def __init__(self, arguments: Iterable[Tensor]) -> None:
        self.found: dict[int, _Source] = {}  # By serial number.
        self._arguments = {x.serial for x in arguments}
        self._start = Symbol(TensorType(dtypes.bool, ()), None).serial  # Serials only grow.

    def watches(self, inputs: Sequence[_Source]) -> bool:
        for x in inputs:
            is_outside = x.serial < self._start and x.serial not in self._arguments
            if is_outside and x.type.dtype.differentiable:
                self.found[x.serial] = x
        return False


def call_noting_closure(
    callback: Callable[..., Sequence[Tensor]], label: str, *inputs: Tensor
) -> Sequence[Tensor]:
    """Runs a callback, and tells the running call what else it read."""
    call, watcher = running_call(), ClosureWatcher(inputs)
    with recording((watcher, *current_recorders())):
        results = callback(*inputs)
    if call is not None:
        call.closed_over.update(dict.fromkeys(watcher.found, label))
    return results


def check_closures(targets: Iterable[_Source], sources: Iterable[_Source]) -> None:
    """Has the current trace warn, when it runs, if a callback hides a part of this derivative."""
    traces = [trace for trace in _open_traces() if trace.barrier is not None]
    if not traces:
        return
    # A symbol in a callback's closure is an error when it runs.
    names = {
        x.serial: x.name if isinstance(x, VariableBase) else "a watched tensor"
        for x in sources
        if type(x) is not Symbol
    }
    if not names or not _follows_callback(targets):
        return
    line = user_line()

    def check() -> list[Tensor]:
        call = running_call()
        for serial in names.keys() & call.closed_over.keys() if call else ():
            assert call is not None
            message = (
                f"this derivative lacks whatever passes through {call.closed_over[serial]}, which "
                f"reads {names.pop(serial)} from its closure; a traced tf.py_function has "
                "derivatives only in `inp`, so pass it there"
            )
            warnings.warn_explicit(message, RuntimeWarning, *line)
        return []

    # Right after a callback, it does not split the program again.
    trace, pending = traces[0], Pending(check, [], [], effectful=True, eager=True)
    assert trace.barrier is not None
    trace.add(deferred, (), DeferredParams(pending))
    trace.nodes.insert(trace.nodes.index(trace.barrier) + 1, trace.nodes.pop())


def _open_traces() -> Iterator[Trace]:
    trace = current_trace()
    while trace is not None:
        yield trace
        trace = trace.parent


def _follows_callback(targets: Iterable[_Source]) -> bool:
    """Whether a derivative of the targets reaches the result of a callback."""
    pending, seen = list(targets), set()
    while pending:
        x = pending.pop()
        if type(x) is not Symbol or not x.node or x in seen or not x.dtype.differentiable:
            continue
        seen.add(x)
        node = x.node
        if (waiting := pending_of(node)) and waiting.barrier:
            return True
        operands = x.trace.sources.get(node, node.inputs) if x.trace.open else node.inputs
        position = next(i for i, y in enumerate(node.outputs) if y is x)
        pending += [operands[i] for i in node.primitive.depends(node)[position]]
    return False
