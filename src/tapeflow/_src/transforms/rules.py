"""How a derivative that is written, not derived, joins a computation.

The function itself runs as ordinary ops. Its results then pass through an identity that carries
the rule: a node that holds a graph in a trace, and a recorder's entry that calls Python eagerly.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src._native import Tape, current_recorders
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.graph import Call, Graph
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.primitive import Primitive, Tangents
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor, TensorType, example_type
from tapeflow._src.ops.array.creation import ones_like, zeros_like
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.effects import barrier, check
from tapeflow._src.primitives.layout import with_batch
from tapeflow._src.primitives.reductions import sum_to

# From a cotangent for each result to a cotangent, or None, for each source.
Backward = Callable[[Tangents], Tangents]


def filled(cotangents: Tangents, results: Sequence[Tensor]) -> list[Tensor]:
    """The cotangents, with zeros in place of those that are None."""
    return [zeros_like(y) if c is None else c for c, y in zip(cotangents, results, strict=True)]


@op("gradient")
def _check_ignored(gradient: TensorLike) -> Tensor:
    return check(
        equal(to_tensor(gradient), 0),
        "forward mode differentiates a custom gradient in its upstream gradient, but this one "
        "has no such derivative; it may call NumPy, or leave the upstream gradient out",
    )


def transposed(backward: Backward, results: Sequence[Tensor], tangents: Tangents) -> Tangents:
    """The tangents of the results, given only the function that pulls cotangents back.

    `backward` is linear, so its own gradient, taken at cotangents of zero, is its transpose.
    """
    tape, seeds = Tape(False), [zeros_like(y) for y in results]
    for seed in seeds:
        if seed.dtype.differentiable:
            tape.watch(seed)
    with recording((*current_recorders(), tape)):
        gradients = backward(seeds)
    moved = {
        i: (gradient, tangent)
        for i, tangent in enumerate(tangents)
        if tangent is not None and (gradient := gradients[i]) is not None
    }
    found = tape.gradient([g for g, _ in moved.values()], [t for _, t in moved.values()], seeds)
    # A gradient that does not depend on the seeds may be a true zero, or the work of code that
    # tapes cannot see. Running the rule again on ones tells which.
    unconnected = all(t is None for t in found)
    unseen = [i for i, (gradient, _) in moved.items() if unconnected or not tape.tracks(gradient)]
    if unseen:
        gradients = backward([ones_like(y) for y in results])
        for i in unseen:
            if (gradient := gradients[i]) is not None:
                _check_ignored(gradient)
    return [None if t is None else to_tensor(t) for t in found]


class MarkerParams(NamedTuple):
    graph: Graph | Exception
    results: int  # How many of the operands are passed on.


class _Marker(Primitive[MarkerParams]):
    """Returns its first `results` inputs, of any shape, and gives them another derivative."""

    cacheable = False

    def key(self, params: MarkerParams) -> Hashable:
        graph = params.graph
        return graph.structure if isinstance(graph, Graph) else graph, params.results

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


class Custom(_Marker):
    """Takes results, the sources that they have gradients in, and what else `graph` reads.

    The graph maps this node's outputs, its other inputs and the cotangents to a gradient for each
    source. In its place there may be the error that tracing it raised.
    """

    name = "custom_gradient"

    def _backward(self, call: Call[MarkerParams]) -> Backward:
        graph, rest = call.params.graph, call.inputs[call.params.results :]
        if isinstance(graph, Exception):
            raise graph

        def backward(cotangents: Tangents) -> Tangents:
            gradients = replay(graph, [*call.outputs, *rest, *filled(cotangents, call.outputs)])
            return [*gradients, *[None] * (len(rest) - len(gradients))]

        return backward

    def jvp(self, call: Call[MarkerParams], tangents: Tangents) -> Tangents:
        return transposed(self._backward(call), call.outputs, tangents[len(call.outputs) :])

    def vjp(
        self, call: Call[MarkerParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        return [*[None] * len(cotangents), *self._backward(call)(cotangents)]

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


class Recompute(_Marker):
    """Takes the outputs of `graph` and then its inputs, which are all that its gradient keeps."""

    name = "recompute_grad"

    def jvp(self, call: Call[MarkerParams], tangents: Tangents) -> Tangents:
        return tangents[: len(call.outputs)]

    def vjp(
        self, call: Call[MarkerParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        graph, count = call.params.graph, call.params.results
        assert isinstance(graph, Graph)
        first = next(c for c in cotangents if c is not None)
        # The barriers keep the compiler from merging the second run with the first.
        inputs = [barrier(x, first) for x in call.inputs[count:]]
        return [*[None] * count, *pull_back(graph, inputs, None, cotangents, wanted[count:])]

    def batch(self, call: Call[MarkerParams], batched: Sequence[bool], size: int) -> list[Tensor]:
        graph, count = call.params.graph, call.params.results
        results, rest = with_batch(call.inputs[:count], batched[:count], size), call.inputs[count:]
        assert isinstance(graph, Graph)
        graph = _on_batch(graph, [x.type for x in rest], batched[count:], size)
        return list(self.bind_all([*results, *rest], MarkerParams(graph, count)))


custom, recompute = Custom(), Recompute()
