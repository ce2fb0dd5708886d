"""recompute_grad: trading time for memory in the backward pass."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeVar

import numpy as np

from tapeflow._src._native import Tape, VariableBase, current_recorders, current_trace
from tapeflow._src.deferred.history import SavedCallbacks
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.primitive import Tangents
from tapeflow._src.ir.trace import recording, user_line, with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.array.creation import identity
from tapeflow._src.ops.array.shapes import stack
from tapeflow._src.primitives.arithmetic import absolute
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.transforms.accumulator import TangentRecorder
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.custom import record
from tapeflow._src.transforms.probes import precision
from tapeflow._src.transforms.rewinding import Bindings, Observer, StateWatcher, rewound
from tapeflow._src.transforms.rules import MarkerParams, recompute
from tapeflow._src.transforms.singular.recorders import examined_gradient
from tapeflow._src.util import nest

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_CHANGED = (
    "recompute_grad ran this function again and it computed something else, so its gradient is "
    "wrong; pass what has changed, such as an attribute or an item of a list, as an argument"
)


class _InputWatcher(StateWatcher):
    """Stands in for the tapes while a function runs, and notes the inputs that they track."""

    def __init__(self, tapes: Sequence[Tape]) -> None:
        super().__init__()
        self.tapes = tapes
        self.sources: dict[int, Source] = {}

    def watches(self, inputs: Sequence[Source]) -> bool:
        for x in inputs:
            if x.type.dtype.differentiable and any(tape.watches([x]) for tape in self.tapes):
                self.sources[x.serial] = x
        return super().watches(inputs)


class _Fingerprint:
    """Enough of a run to tell whether a second one computes the same from the same inputs."""

    def __init__(self, outputs: Sequence[Tensor], sources: Iterable[int]) -> None:
        self.sources, self.types = set(sources), [y.type for y in outputs]
        values = [y for y in outputs if y.dtype.differentiable]
        self.tolerance = math.sqrt(precision(values))
        with recording(()):
            self.sums = [_sums(y) for y in values]

    def matches(self, other: "_Fingerprint") -> bool:
        if not self.sources <= other.sources or self.types != other.types:
            return False
        pairs = [(a.numpy(), b.numpy()) for a, b in zip(self.sums, other.sums, strict=True)]
        with np.errstate(invalid="ignore"):
            return not any(abs(a - b).max() > self.tolerance * a[1] for a, b in pairs)


@op("value")
def _sums(value: TensorLike) -> Tensor:
    """The sum of the elements, and that of their sizes."""
    x = to_tensor(value)
    terms = [cast(part, dtypes.float64) for part in (x, absolute(x))]
    return stack([reduce_sum(part, range(len(x.dims))) for part in terms])


class _SerialWatcher(Observer):
    def __init__(self) -> None:
        self.serials: set[int] = set()

    def watches(self, inputs: Sequence[Source]) -> bool:
        self.serials.update(x.serial for x in inputs)
        return False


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
    query = [results[i] for i in given], list(given.values()), sources
    found = examined_gradient(tape, *query) if tape.inquiries() else tape.gradient(*query)
    return [None if g is None else to_tensor(g) for g in found]


def _call_eagerly(function: Callable[[], _Result], parts: Sequence[object]) -> _Result:
    """`parts` are the user's function and its arguments, whose closures may change meanwhile."""
    # A tape outside an accumulator differentiates the tangents too, so it has to see every op.
    recorders = current_recorders()
    accumulators = [i for i, r in enumerate(recorders) if isinstance(r, TangentRecorder)]
    innermost = recorders[accumulators[-1] + 1 :] if accumulators else recorders
    tapes = [r for r in innermost if type(r) is Tape]
    if not tapes:
        return function()

    def tensors(leaves: Sequence[object]) -> list[Tensor]:
        return [identity(y) for y in leaves if isinstance(y, Tensor | VariableBase)]

    watcher, bindings = _InputWatcher(tapes), Bindings(parts)
    callbacks = SavedCallbacks(lambda: [variable for variable, _ in watcher.state.values()])
    with recording((*(r for r in recorders if r not in tapes), watcher)), callbacks.saving():
        leaves, spec = nest.split(function())
        outputs = tensors(leaves)
    sources, state = list(watcher.sources.values()), list(watcher.state.values())

    bindings.forget_assigned()
    first, line = _Fingerprint(outputs, watcher.sources), user_line()

    def run_again() -> list[Tensor]:
        seen = _SerialWatcher()
        with recording((seen, *current_recorders())), callbacks.repeating(), bindings.restored():
            again = tensors(nest.flatten(function()))
        if not current_trace() and not first.matches(_Fingerprint(again, seen.serials)):
            warnings.warn_explicit(_CHANGED, RuntimeWarning, *line)
        return again

    def backward(cotangents: Tangents) -> Tangents:
        with rewound(state):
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
    variables, and tensors in its closure. The names in the closure keep the meanings that they had,
    so it may use the variable of a loop. If the second run differs for another reason, such as an
    attribute that has changed, there is a RuntimeWarning.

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
        # The caller may change its lists and dicts before the second run.
        leaves, spec = nest.split((args, kwargs))

        def function() -> _Result:
            args, kwargs = spec.unflatten(leaves)
            return with_autograph(f)(*args, **kwargs)

        if current_trace():
            return _call_in_trace(function)
        return _call_eagerly(function, [*leaves, f])

    return recomputed
