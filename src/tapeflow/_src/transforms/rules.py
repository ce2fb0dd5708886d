"""How a derivative that is written, not derived, joins a computation.

The function itself runs as ordinary ops. Its results then pass through an identity that carries
the rule: a node that holds a graph in a trace, and a recorder's entry that calls Python eagerly.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.autodiff.dependence import links
from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.linearity import graph_is_linear
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.control_flow.bodies import without_effects
from tapeflow._src.deferred.pending import Function, Pending, defer, present, spread
from tapeflow._src.ir.graph import Call, Graph
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.primitive import Primitive, Tangents, given
from tapeflow._src.ir.trace import recording, user_line
from tapeflow._src.ir.types import Tensor, TensorType, example_type
from tapeflow._src.primitives.effects import barrier
from tapeflow._src.primitives.layout import with_batch
from tapeflow._src.primitives.reductions import sum_to
from tapeflow._src.transforms.probes import Backward, probes_like
from tapeflow._src.transforms.rule_checks import check_closure_derivative
from tapeflow._src.transforms.rule_derivatives import (
    filled,
    transpose_checked,
    transpose_linear,
    transpose_once,
    with_sound_derivatives,
)

_UNCHECKED = (
    "this higher derivative passes through a traced custom gradient that has a callback or assigns "
    "variables, which cannot be run again to check it. If the rule iterates to a tolerance or "
    "calls NumPy, the result may be wrong; take the derivative eagerly, or keep the upstream "
    "gradient out of callbacks and loops."
)


class MarkerParams(NamedTuple):
    graph: Graph | Exception
    results: int  # How many of the operands are passed on.
    cotangents: range = range(0)  # For an applied rule, which inputs of the graph are those.


class _Marker(Primitive[MarkerParams]):
    """Returns its first `results` inputs, of any shape, and gives them another derivative."""

    cacheable = False

    def key(self, params: MarkerParams) -> Hashable:
        graph = params.graph
        return graph.structure if isinstance(graph, Graph) else graph, *params[1:]

    def infer(self, types: Sequence[TensorType], params: MarkerParams) -> Sequence[TensorType]:
        return types[: params.results]

    def reference(self, arrays: Sequence[np.ndarray], params: MarkerParams) -> Sequence[np.ndarray]:
        return arrays[: params.results]

    def expand(self, inputs: Sequence[Tensor], params: MarkerParams) -> Sequence[Tensor]:
        return inputs[: params.results]


def _on_batch(
    graph: Graph,
    types: Sequence[TensorType],
    batched: Sequence[bool],
    size: int,
    finish: Callable[[list[Tensor]], list[Tensor]] = list,
) -> Graph:
    """The graph for a batch: the inputs that are `batched`, and all outputs, have a batch axis."""

    def mapped(*inputs: Tensor) -> list[Tensor]:
        examples = [
            example_type(x.type) if b else x.type for x, b in zip(inputs, batched, strict=True)
        ]
        exact = build(lambda *values: replay(graph, values), examples)
        return finish(with_batch(*vectorize(exact, inputs, batched, size), size))

    return build(mapped, types)


def _graph_of(params: MarkerParams) -> Graph:
    if isinstance(params.graph, Exception):
        raise params.graph
    return params.graph


def _as_function(graph: Graph, operands: Sequence[Tensor]) -> Backward:
    """A graph as a function of its last inputs, which are cotangents."""
    return lambda cotangents: replay(graph, [*operands, *given(cotangents)])


def _specialized(graph: Graph, inputs: Sequence[Tensor]) -> Graph:
    """The graph for the shapes that its inputs have now."""
    types = [x.type for x in inputs]
    return graph if types == graph.input_types else build(lambda *xs: replay(graph, xs), types)


def _around(values: Sequence[Tensor], span: range) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return values[: span.start], values[span.stop :]


def _later(
    function: Function, inputs: Sequence[Tensor], types: Sequence[TensorType]
) -> Sequence[Tensor]:
    """Calls a function once the shapes are known, since only then can a rule be proved linear."""
    moving = frozenset(i for i, x in enumerate(inputs) if x.dtype.differentiable)
    depends = [moving if t.dtype.differentiable else frozenset() for t in types]
    return defer(Pending(function, types, depends, name="a custom gradient"), inputs)


class Custom(_Marker):
    """Takes results, the sources that they have gradients in, and what else `graph` reads.

    The graph maps this node's outputs, its other inputs and the cotangents to a gradient for each
    source. In its place there may be the error that tracing it raised.
    """

    name = "custom_gradient"

    def has_eager_rule(self, params: MarkerParams) -> bool:
        return isinstance(params.graph, Graph) and params.graph.has_barrier

    def depends(self, call: Call[MarkerParams]) -> Sequence[Collection[int]]:
        graph, count = call.params.graph, call.params.results
        stop = count + len(graph.outputs) if isinstance(graph, Graph) else len(call.inputs)
        return [range(count, stop)] * count

    def jvp(self, call: Call[MarkerParams], tangents: Tangents) -> Tangents:
        graph, count = _graph_of(call.params), call.params.results
        operands = [*call.outputs, *call.inputs[count:]]
        tangents = tangents[count : count + len(graph.outputs)]
        if graph.has_barrier:
            return transpose_once(_as_function(graph, operands), call.outputs, tangents)
        moved = present(tangents)

        def transposed(*values: Tensor) -> Tangents:
            own, results = values[: len(operands)], values[:count]
            directions = spread(values[len(operands) :], moved, len(tangents))
            exact = _specialized(graph, [*own, *results])
            backward = _as_function(exact, own)
            if graph_is_linear(exact, [i >= len(own) for i in range(len(exact.inputs))]):
                return transpose_linear(backward, results, directions)
            quiet = _as_function(without_effects(exact), own)
            found = transpose_checked(backward, quiet, results, directions)
            point = [*own, *probes_like(results, negative=True)]
            marked = iter(_iterated(given(found), exact, point, range(len(own), len(point))))
            return [None if t is None else next(marked) for t in found]

        inputs = [*operands, *given(tangents)]
        if all(x.type.concrete for x in inputs):
            return transposed(*inputs)
        types = [y.type for y in call.outputs]
        found = _later(lambda *xs: filled(transposed(*xs), xs[:count]), inputs, types)
        return [t if t.dtype.differentiable else None for t in found]

    def vjp(
        self, call: Call[MarkerParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        count = call.params.results
        inputs = [*call.outputs, *call.inputs[count:], *filled(cotangents, call.outputs)]
        gradients = apply_rule(_graph_of(call.params), inputs, range(len(call.inputs), len(inputs)))
        return [*[None] * count, *gradients, *[None] * (len(wanted) - count - len(gradients))]

    def batch(self, call: Call[MarkerParams], batched: Sequence[bool], size: int) -> list[Tensor]:
        graph, count = call.params.graph, call.params.results
        results, rest = with_batch(call.inputs[:count], batched[:count], size), call.inputs[count:]

        def summed(gradients: list[Tensor]) -> list[Tensor]:
            """A source that all examples share gets the sum of their gradients."""
            return [sum_to(g, x.dims) for g, x in zip(gradients, rest, strict=False)]

        if isinstance(graph, Graph):
            types = [x.type for x in (*results, *rest, *results)]
            flags = [*[True] * count, *batched[count:], *[True] * count]
            graph = _on_batch(graph, types, flags, size, summed)
        return list(self.bind_all([*results, *rest], MarkerParams(graph, count)))


class _OfGraph(_Marker):
    """Takes the outputs of `graph`, and then its inputs."""

    def depends(self, call: Call[MarkerParams]) -> Sequence[Collection[int]]:
        count, rows = call.params.results, links(_graph_of(call.params))
        return [{i, *(count + k for k in link.depends)} for i, link in enumerate(rows)]

    def batch(self, call: Call[MarkerParams], batched: Sequence[bool], size: int) -> list[Tensor]:
        graph, count = _graph_of(call.params), call.params.results
        results, rest = with_batch(call.inputs[:count], batched[:count], size), call.inputs[count:]
        graph = _on_batch(graph, [x.type for x in rest], batched[count:], size)
        return list(self.bind_all([*results, *rest], call.params._replace(graph=graph)))


class Applied(_OfGraph):
    """Marks the gradients from a rule that may iterate, so that they have sound derivatives."""

    name = "applied_gradient"

    def _sound_graph(self, params: MarkerParams, types: Sequence[TensorType]) -> Graph:
        graph, span = without_effects(_graph_of(params)), params.cotangents

        def sound(*values: Tensor) -> Sequence[Tensor]:
            exact = _specialized(graph, values)
            if graph_is_linear(exact, [i in span for i in range(len(values))]):
                return replay(exact, values)
            before, after = _around(values, span)
            return with_sound_derivatives(
                lambda cotangents: replay(exact, [*before, *given(cotangents), *after]),
                values[span.start : span.stop],
            )

        return build(lambda *values: _later(sound, values, graph.output_types), types)

    def jvp(self, call: Call[MarkerParams], tangents: Tangents) -> Tangents:
        count = call.params.results
        if not given([tangents[count + i] for i in call.params.cotangents]):
            return tangents[:count]
        graph = self._sound_graph(call.params, [x.type for x in call.inputs[count:]])
        return push_forward(graph, call.inputs[count:], None, tangents[count:])

    def vjp(
        self, call: Call[MarkerParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        count = call.params.results
        if not any(wanted[count + i] for i in call.params.cotangents):
            return [*cotangents, *[None] * (len(wanted) - count)]
        graph = self._sound_graph(call.params, [x.type for x in call.inputs[count:]])
        found = pull_back(graph, call.inputs[count:], None, cotangents, wanted[count:])
        return [*[None] * count, *found]


class _Examining(_Marker):
    """Leaves derivatives as they are, but is told which of its other inputs they are taken in."""

    def examine(self, call: Call[MarkerParams], moving: Sequence[bool]) -> None:
        raise NotImplementedError

    def depends(self, call: Call[MarkerParams]) -> Sequence[Collection[int]]:
        count = call.params.results
        return [{i, *range(count, len(call.inputs))} for i in range(count)]

    def jvp(self, call: Call[MarkerParams], tangents: Tangents) -> Tangents:
        count = call.params.results
        self.examine(call, [t is not None for t in tangents[count:]])
        return tangents[:count]

    def vjp(
        self, call: Call[MarkerParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        count = call.params.results
        self.examine(call, wanted[count:])
        return [*cotangents, *[None] * (len(wanted) - count)]


class Iterated(_Examining, _OfGraph):
    """Marks what comes from a rule that may iterate, and checks its derivative in its closure."""

    name = "iterated_gradient"

    def examine(self, call: Call[MarkerParams], moving: Sequence[bool]) -> None:
        graph, span = without_effects(_graph_of(call.params)), call.params.cotangents
        closure = [i for i, moves in enumerate(moving) if moves and i not in span]

        def checked(*values: Tensor) -> list[Tensor]:
            exact, (before, after) = _specialized(graph, values), _around(values, span)
            if not graph_is_linear(exact, [i in span for i in range(len(values))]):
                check_closure_derivative(
                    lambda cotangents: replay(exact, [*before, *given(cotangents), *after]),
                    values[span.start : span.stop],
                    [values[i] for i in closure],
                )
            return []

        if closure:
            pending = Pending(checked, [], [], effectful=True, name="a custom gradient")
            with recording(()):
                defer(pending, call.inputs[call.params.results :])


class Unchecked(_Examining):
    """Takes the gradients and the cotangents of a rule that has a callback, and so runs only once.

    In place of a graph it holds the warning that its derivative in those is not known to be sound.
    """

    name = "unchecked_gradient"

    def examine(self, call: Call[MarkerParams], moving: Sequence[bool]) -> None:
        if any(moving):
            warnings.warn_explicit(str(call.params.graph), RuntimeWarning, *user_line())

    def batch(self, call: Call[MarkerParams], batched: Sequence[bool], size: int) -> list[Tensor]:
        count = call.params.results
        results = with_batch(call.inputs[:count], batched[:count], size)
        return list(self.bind_all([*results, *call.inputs[count:]], call.params))


def _iterated(
    results: Sequence[Tensor], graph: Graph, inputs: Sequence[Tensor], cotangents: range
) -> Sequence[Tensor]:
    params = MarkerParams(graph, len(results), cotangents)
    return iterated.bind_all([*results, *inputs], params) if results else results


def apply_rule(graph: Graph, inputs: Sequence[Tensor], cotangents: range) -> Sequence[Tensor]:
    """Stages a rule's graph, of whose inputs those at `cotangents` are the upstream gradients."""
    gradients = replay(graph, inputs)
    moving = [i in cotangents for i in range(len(inputs))]
    if not gradients or graph_is_linear(graph, moving):
        return gradients
    if graph.has_barrier:
        params = MarkerParams(RuntimeWarning(_UNCHECKED), len(gradients))
        return unchecked.bind_all([*gradients, *(inputs[i] for i in cotangents)], params)
    params = MarkerParams(graph, len(gradients), cotangents)
    return _iterated(applied.bind_all([*gradients, *inputs], params), graph, inputs, cotangents)


class Recompute(_OfGraph):
    """Keeps only the inputs of `graph` for its gradient."""

    name = "recompute_grad"

    def jvp(self, call: Call[MarkerParams], tangents: Tangents) -> Tangents:
        return tangents[: len(call.outputs)]

    def vjp(
        self, call: Call[MarkerParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        graph, count = _graph_of(call.params), call.params.results
        first = next(c for c in cotangents if c is not None)
        # The barriers keep the compiler from merging the second run with the first.
        inputs = [barrier(x, first) for x in call.inputs[count:]]
        return [*[None] * count, *pull_back(graph, inputs, None, cotangents, wanted[count:])]


custom, applied, recompute = Custom(), Applied(), Recompute()
iterated, unchecked = Iterated(), Unchecked()
