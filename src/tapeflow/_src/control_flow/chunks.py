"""Vectorizing a graph over one chunk of a batch at a time, to bound its memory."""

import itertools
from collections.abc import Sequence

from tapeflow._src.batching.vectorize import dependents, vectorize
from tapeflow._src.control_flow.stacks import item_type, stack_type
from tapeflow._src.control_flow.staging import stage_map
from tapeflow._src.deferred.pending import apply, repeated
from tapeflow._src.ir.graph import Graph, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.layout import concat, flatten_axes, narrow, reshape


def _peak_bytes(graph: Graph, varying: set[Symbol]) -> int:
    """The most that the `varying` values take at once. Those between cheap nodes are fused away."""
    costly = [node for node in graph.nodes if not node.primitive.cheap]
    stored = {x for node in costly for x in (*node.inputs, *node.outputs)} & varying
    stored -= {*graph.inputs, *graph.outputs}
    live: set[Symbol] = set()
    peak = 0
    for node in reversed(graph.nodes):
        live.update(stored.intersection(node.inputs))
        inner = [
            _peak_bytes(g, dependents(g, g.inputs))
            for g in node.graphs
            if not varying.isdisjoint(node.inputs)
        ]
        peak = max(peak, sum(max(x.type.bytes, 0) for x in live) + max(inner, default=0))
        live.difference_update(node.outputs)
    return peak


def rows_within(budget: int, graph: Graph, batched: Sequence[bool]) -> int:
    """How many examples can be computed at once with `budget` bytes for intermediate values."""
    varying = dependents(graph, itertools.compress(graph.inputs, batched))
    return max(budget // max(_peak_bytes(graph, varying), 1), 1)


def vectorize_in_chunks(
    graph: Graph, inputs: Sequence[Tensor], batched: Sequence[bool], size: int, chunk: int
) -> list[Tensor]:
    """Like `vectorize`, for at most `chunk` examples at once. Every output has the batch axis."""

    def compute(count: int, *parts: Tensor) -> list[Tensor]:
        rest = iter(parts)
        values = [next(rest) if flag else x for x, flag in zip(inputs, batched, strict=True)]
        outputs, found = vectorize(graph, values, batched, count)
        return [repeated(y, count) if not f else y for y, f in zip(outputs, found, strict=True)]

    batches = list(itertools.compress(inputs, batched))
    if chunk >= size:
        return compute(size, *batches)
    steps, left = divmod(size, chunk)
    whole = [reshape(narrow(x, 0, 0, size - left), (steps, chunk, *x.dims[1:])) for x in batches]
    chunks = stage_map(lambda *parts: compute(chunk, *parts), whole)
    last = compute(left, *(narrow(x, 0, size - left, left) for x in batches)) if left else []
    return [_joined(size, y, *last[i : i + 1]) for i, y in enumerate(chunks)]


def _joined(size: int, chunks: Tensor, *last: Tensor) -> Tensor:
    def join(chunks: Tensor, *last: Tensor) -> Tensor:
        return concat([flatten_axes(chunks, 0, 2), *last], 0)

    return apply(join, [chunks, *last], stack_type(item_type(item_type(chunks.type)), size))
