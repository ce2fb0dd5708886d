"""How a derivative that is written, not derived, joins a computation.

The function itself runs as ordinary ops. Its results then pass through an identity that carries
the rule: a node that holds a graph in a trace, and a recorder's entry that calls Python eagerly.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src._native import Tape, current_recorders
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.deferred.pending import example_type
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.graph import Call, Graph
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.trace import recording
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.array.creation import ones_like, zeros_like
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.effects import barrier, check
from tapeflow._src.primitives.layout import with_batch
from tapeflow._src.primitives.reductions import sum_to

# From a cotangent for each result to a cotangent, or None, for each source.
Backward = Callable[[Sequence[Any]], Sequence[Any]]


def filled(cotangents: Sequence[Any], results: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(y) if c is None else c for c, y in zip(cotangents, results, strict=True)]


@op("share")
def _check_ignored(share: Any) -> Tensor:
    return check(
        equal(to_tensor(share), 0),
        "forward mode differentiates a custom gradient in its upstream gradient, but this one "
        "has no such derivative; it may call NumPy, or leave the upstream gradient out",
    )


def transposed(backward: Backward, results: Sequence[Tensor], tangents: Sequence[Any]) -> Any:
    """The tangents of the results, from the derivative of `backward` at a cotangent of zero."""
    tape, seeds = Tape(False), [zeros_like(y) for y in results]
    for seed in seeds:
        if seed.dtype.differentiable:
            tape.watch(seed)
    with recording((*current_recorders(), tape)):
        shares = backward(seeds)
    moved = [i for i, t in enumerate(tangents) if t is not None and shares[i] is not None]
    found = tape.gradient([shares[i] for i in moved], [tangents[i] for i in moved], seeds)
    # A share with no derivative may be a true zero, or the work of code that tapes cannot see.
    unseen = [i for i in moved if not tape.tracks(shares[i]) or all(t is None for t in found)]
    if unseen:
        shares = backward([ones_like(y) for y in results])
        for i in unseen:
            _check_ignored(shares[i])
    return [None if t is None else to_tensor(t) for t in found]


class MarkerParams(NamedTuple):
    graph: Graph | Exception
    results: int  # How many of the operands are passed on.


class _Marker(Primitive[MarkerParams]):
    """Returns its first `count` inputs, of any shape, and gives them another derivative."""

    cacheable = False

    def key(self, params: MarkerParams) -> Hashable:
        graph = params.graph
        return graph.structure if isinstance(graph, Graph) else graph, params.results

    def infer(self, types: Sequence[TensorType], params: MarkerParams) -> Any:
        return types[: params.results]

    def reference(self, arrays: Sequence[np.ndarray], params: MarkerParams) -> Any:
        return arrays[: params.results]

    def expand(self, inputs: Sequence[Tensor], params: MarkerParams) -> Any:
        return inputs[: params.results]


def _on_batch(
    graph: Graph,
    types: Sequence[TensorType],
    batched: Sequence[bool],
    size: int,
    finish: Callable[[list[Tensor]], list[Tensor]] = list,
) -> Graph:
    """The graph for inputs of `types`, which have a batch axis where `batched`, as outputs do."""

    def mapped(*inputs: Tensor) -> list[Tensor]:
        examples = [example_type(x) if b else x.type for x, b in zip(inputs, batched, strict=True)]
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

        def backward(cotangents: Sequence[Any]) -> list[Any]:
            shares = replay(graph, [*call.outputs, *rest, *filled(cotangents, call.outputs)])
            return [*shares, *[None] * (len(rest) - len(shares))]

        return backward

    def jvp(self, call: Call[MarkerParams], tangents: Sequence[Any]) -> Any:
        return transposed(self._backward(call), call.outputs, tangents[len(call.outputs) :])

    def vjp(
        self, call: Call[MarkerParams], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> Any:
        return [*[None] * len(cotangents), *self._backward(call)(cotangents)]

    def batch(self, call: Call[MarkerParams], batched: Sequence[bool], size: int) -> Any:
        graph, count = call.params.graph, call.params.results
        results, rest = with_batch(call.inputs[:count], batched[:count], size), call.inputs[count:]

        def summed(shares: list[Tensor]) -> list[Tensor]:
            """A source that all examples share gets the sum of their gradients."""
            return [sum_to(share, x.dims) for share, x in zip(shares, rest, strict=False)]

        if isinstance(graph, Graph):
            types = [x.type for x in (*results, *rest, *results)]
            flags = [*[True] * count, *batched[count:], *[True] * count]
            graph = _on_batch(graph, types, flags, size, summed)
        return list(self.bind_all([*results, *rest], MarkerParams(graph, count)))


class Recompute(_Marker):
    """Takes the outputs of `graph` and then its inputs, which are all that its gradient keeps."""

    name = "recompute_grad"

    def jvp(self, call: Call[MarkerParams], tangents: Sequence[Any]) -> Any:
        return tangents[: len(call.outputs)]

    def vjp(
        self, call: Call[MarkerParams], cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> Any:
        graph, count = call.params.graph, call.params.results
        assert isinstance(graph, Graph)
        first = next(c for c in cotangents if c is not None)
        inputs = [barrier(x, first) for x in call.inputs[count:]]
        return [*[None] * count, *pull_back(graph, inputs, None, cotangents, wanted[count:])]

    def batch(self, call: Call[MarkerParams], batched: Sequence[bool], size: int) -> Any:
        graph, count = call.params.graph, call.params.results
        results, rest = with_batch(call.inputs[:count], batched[:count], size), call.inputs[count:]
        assert isinstance(graph, Graph)
        graph = _on_batch(graph, [x.type for x in rest], batched[count:], size)
        return list(self.bind_all([*results, *rest], MarkerParams(graph, count)))


custom, recompute = Custom(), Recompute()
