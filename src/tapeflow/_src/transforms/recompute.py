"""recompute_grad: trading time for memory in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

from tapeflow._src._native import Hold, Tape, VariableBase, current_recorders, current_trace
from tapeflow._src.deferred.history import SavedCallbacks
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.state import read_variable, write_variable
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.trace import recording, with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.transforms.accumulator import TangentRecorder
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.custom import Observer, record
from tapeflow._src.transforms.rules import MarkerParams, recompute
from tapeflow._src.util import nest

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


class _InputWatcher(Observer):
    """Stands in for the tapes while a function runs, and records nothing.

    It notes the inputs that those tapes track, and the first value of each variable that is read.
    """

    def __init__(self, tapes: Sequence[Tape]) -> None:
        self.tapes = tapes
        self.sources: dict[int, Source] = {}
        self.state: dict[int, tuple[VariableBase, Tensor]] = {}

    def watches(self, inputs: Sequence[Source]) -> bool:
        for x in inputs:
            if isinstance(x, VariableBase) and x._value is not None:
                self.state.setdefault(x.serial, (x, x._value))
            if x.type.dtype.differentiable and any(tape.watches([x]) for tape in self.tapes):
                self.sources[x.serial] = x
        return False


@contextlib.contextmanager
def _rewound(state: Sequence[tuple[VariableBase, Tensor]]) -> Iterator[None]:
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


def rerun_backward(
    run: Callable[[], Sequence[Tensor]], sources: Sequence[Source], cotangents: Tangents
) -> Tangents:
    """The gradients of a function's results, by running it under a tape of its own."""
    tape = Tape(False)
    for x in sources:
        if x.type.dtype.differentiable:
            tape.watch(x)
    with recording((*current_recorders(), tape)):
        results = run()
    given = {i: c for i, c in enumerate(cotangents) if c is not None and c.dtype.differentiable}
    found = tape.gradient([results[i] for i in given], list(given.values()), sources)
    return [None if g is None else to_tensor(g) for g in found]


def _call_eagerly(function: Callable[[], _Result]) -> _Result:
    # A tape outside an accumulator differentiates the tangents too, so it has to see every op.
    recorders = current_recorders()
    accumulators = [i for i, r in enumerate(recorders) if isinstance(r, TangentRecorder)]
    innermost = recorders[accumulators[-1] + 1 :] if accumulators else recorders
    tapes = [r for r in innermost if type(r) is Tape]
    if not tapes:
        return function()

    def tensors(leaves: Sequence[object]) -> list[Tensor]:
        return [identity(y) for y in leaves if isinstance(y, Tensor | VariableBase)]

    watcher = _InputWatcher(tapes)
    callbacks = SavedCallbacks(lambda: [variable for variable, _ in watcher.state.values()])
    with recording((*(r for r in recorders if r not in tapes), watcher)), callbacks.saving():
        leaves, spec = nest.split(function())
        outputs = tensors(leaves)
    sources, state = list(watcher.sources.values()), list(watcher.state.values())

    def run_again() -> list[Tensor]:
        with callbacks.repeating():
            return tensors(nest.flatten(function()))

    def backward(cotangents: Tangents) -> Tangents:
        with _rewound(state):
            return rerun_backward(run_again, sources, cotangents)

    record(tapes, backward, sources, outputs)
    rest = iter(outputs)
    return spec.unflatten(
        [next(rest) if isinstance(y, Tensor | VariableBase) else y for y in leaves]
    )


def _call_in_trace(function: Callable[[], _Result]) -> _Result:
    traced = trace_function(function, [])
    inputs, count = traced.captured_values(), sum(traced.present)
    outputs = replay(traced.graph, inputs)
    if traced.graph.has_barrier:  # A callback runs only once, so its values have to be kept.
        return traced.finish(outputs)
    params = MarkerParams(traced.graph.pruned(traced.graph.outputs[:count]), count)
    marked = recompute.bind_all([*outputs[:count], *inputs], params) if count else ()
    return traced.finish([*marked, *outputs[count:]])


def recompute_grad(f: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Makes a function keep only its inputs, and run a second time for its gradient.

    That saves the memory of its intermediate values. The second run sees the same random draws and
    the same values of variables, and its assignments are dropped. Gradients reach arguments,
    variables, and tensors in its closure.

    Args:
        f: A function that returns a tensor or a nest of them.

    Returns:
        A function with the same parameters, results and gradients.

    Examples:
        >>> block = tf.recompute_grad(lambda x: tf.square(tf.square(x)))
        >>> x = tf.Variable(2.0)
        >>> with tf.GradientTape() as tape:
        ...     y = block(x)
        >>> float(tape.gradient(y, x))
        32.0
    """

    @functools.wraps(f, updated=())
    def recomputed(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        call = _call_in_trace if current_trace() else _call_eagerly
        # The caller may change its lists and dicts before the second run.
        leaves, spec = nest.split((args, kwargs))

        def function() -> _Result:
            args, kwargs = spec.unflatten(leaves)
            return with_autograph(f)(*args, **kwargs)

        return call(function)

    return recomputed
