"""recompute_grad: trading time for memory in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tapeflow._src._native import Tape, VariableBase, current_recorders, current_trace
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.state import read_variable, write_variable
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import recording, with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.transforms.custom import record
from tapeflow._src.transforms.rules import MarkerParams, recompute
from tapeflow._src.util import nest


class _InputWatcher:
    """Stands in for tapes, and notes what a function reads that they track, and all its state."""

    def __init__(self, tapes: Sequence[Tape]) -> None:
        self.tapes = tapes
        self.sources: dict[int, Any] = {}
        self.state: dict[int, tuple[VariableBase, Any]] = {}

    def watches(self, inputs: Sequence[Any]) -> bool:
        for x in inputs:
            if isinstance(x, VariableBase):
                self.state.setdefault(x.serial, (x, x._value))
            if x.type.dtype.differentiable and any(tape.watches([x]) for tape in self.tapes):
                self.sources[x.serial] = x
        return False


@contextlib.contextmanager
def _rewound(state: Sequence[tuple[VariableBase, Tensor]]) -> Iterator[None]:
    """Runs a block with the values that variables and random streams once had."""
    changed = [(variable, old) for variable, old in state if variable._value is not old]
    with recording(()):
        present = [(variable, read_variable(variable)) for variable, _ in changed]
    try:
        for variable, value in changed:
            write_variable(variable, value)
        yield
    finally:
        for variable, value in present:
            write_variable(variable, value)


def rerun_backward(
    run: Callable[[], Sequence[Tensor]], sources: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """The gradients of a function's results, by running it under a tape of its own."""
    tape = Tape(False)
    for x in sources:
        if x.type.dtype.differentiable:
            tape.watch(x)
    with recording((*current_recorders(), tape)):
        results = run()
    given = [i for i, c in enumerate(cotangents) if c is not None and c.dtype.differentiable]
    found = tape.gradient([results[i] for i in given], [cotangents[i] for i in given], sources)
    return [None if g is None else to_tensor(g) for g in found]


def _call_eagerly(function: Callable[[], Any]) -> Any:
    # A tape outside an accumulator differentiates the tangents too, so it has to see every op.
    recorders = current_recorders()
    seeing = max((i + 1 for i, r in enumerate(recorders) if hasattr(r, "by_serial")), default=0)
    tapes = [r for r in recorders[seeing:] if type(r) is Tape]
    if not tapes:
        return function()

    def tensors(leaves: list[Any]) -> list[Tensor]:
        return [identity(y) for y in leaves if isinstance(y, Tensor | VariableBase)]

    watcher = _InputWatcher(tapes)
    with recording((*(r for r in recorders if r not in tapes), watcher)):
        leaves, spec = nest.split(function())
        outputs = tensors(leaves)
    sources, state = list(watcher.sources.values()), list(watcher.state.values())

    def backward(cotangents: Sequence[Any]) -> list[Any]:
        with _rewound(state):
            return rerun_backward(lambda: tensors(nest.flatten(function())), sources, cotangents)

    record(tapes, backward, sources, outputs)
    rest = iter(outputs)
    return spec.unflatten(
        [next(rest) if isinstance(y, Tensor | VariableBase) else y for y in leaves]
    )


def _call_in_trace(function: Callable[[], Any]) -> Any:
    traced = trace_function(function, [])
    inputs, count = traced.captured_values(), sum(traced.present)
    outputs = replay(traced.graph, inputs)
    params = MarkerParams(traced.graph.pruned(traced.graph.outputs[:count]), count)
    marked = recompute.bind_all([*outputs[:count], *inputs], params) if count else ()
    return traced.finish([*marked, *outputs[count:]])


def recompute_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function like `f` that keeps only its inputs, and runs again for its gradient.

    The second run sees the same random draws and the same values of variables, and its
    assignments are dropped. Gradients reach arguments, variables and tensors in its closure.
    """

    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        call = _call_in_trace if current_trace() else _call_eagerly
        # The caller may change its lists and dicts before the second run.
        leaves, spec = nest.split((args, kwargs))

        def function() -> Any:
            args, kwargs = spec.unflatten(leaves)
            return with_autograph(f)(*args, **kwargs)

        return call(function)

    return recomputed
