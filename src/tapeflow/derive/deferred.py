"""Nodes that wait for sizes.

An op whose shapes are not all known stays one node, which holds the function that will stage it.
Its derivatives and its batched form are deferred nodes too, so no other rule meets an unknown
size. They recompute the op, and the compiler later merges that with the original.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow.core.errors import UnimplementedError
from tapeflow.core.graph import Call, Graph
from tapeflow.core.primitive import Primitive
from tapeflow.core.replay import build, recompute, replay, static_value
from tapeflow.core.tensor import Tensor, TensorType
from tapeflow.derive.batch import vectorize
from tapeflow.derive.forward import push_forward
from tapeflow.derive.reverse import pull_back
from tapeflow.primitives.constants import constant
from tapeflow.primitives.layout import with_batch, zeros

Function = Callable[..., Sequence[Tensor]]


@dataclasses.dataclass(frozen=True, eq=False)
class Pending:
    """What a deferred node will do, and what is known of it meanwhile."""

    function: Function  # From input tensors to output tensors. It captures none and has no state.
    types: Sequence[TensorType]
    depends: Sequence[frozenset[int]]  # For each output, the inputs it has derivatives in.
    static: frozenset[int] = frozenset()  # The inputs whose values decide shapes.
    effectful: bool = False
    # The function may be called at any time: if it must wait, it defers itself, with better types.
    reentrant: bool = False

    def ready(self, inputs: Sequence[Tensor]) -> bool:
        shapes_known = all(x.type.concrete for x in inputs)
        return shapes_known and all(static_value(inputs[i]) is not None for i in self.static)

    def graph(self, inputs: Sequence[Tensor], types: Sequence[TensorType] | None = None) -> Graph:
        """The function's graph once it is ready, with the static values built in."""
        fixed = {i: static_value(inputs[i]) for i in self.static}

        def call(*values: Tensor) -> Sequence[Tensor]:
            return self.function(
                *(constant(fixed[i]) if i in fixed else x for i, x in enumerate(values))
            )

        return build(call, types or [x.type for x in inputs])

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")


def defer(pending: Pending, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Calls the function now if it can be, and otherwise stages a node that will."""
    if pending.ready(inputs):
        return pending.function(*inputs)
    return deferred.bind_all(inputs, {"pending": pending})


def _spread(values: Sequence[Any], positions: Sequence[int], count: int) -> list[Any]:
    found = dict(zip(positions, values, strict=True))
    return [found.get(i) for i in range(count)]


def _present(values: Sequence[Any]) -> list[int]:
    return [i for i, value in enumerate(values) if value is not None]


def zeros_like(x: Tensor) -> Tensor:
    """Zeros of a shape that may not be known yet."""
    return defer(Pending(lambda like: [zeros(like.type)], [x.type], [frozenset()]), [x])[0]


def _derivative(
    call: Call, linear: Sequence[Any], like: dict[int, Tensor], transform: Callable[..., Any]
) -> dict[int, Tensor]:
    """Defers transform(graph, inputs, linear), and keeps its results at the positions in `like`."""
    pending, count, given = call.params["pending"], len(call.inputs), _present(linear)
    slots, positions = len(linear), list(like)

    def function(*values: Tensor) -> Sequence[Tensor]:
        graph = pending.graph(values[:count])

        def derive(*fresh: Tensor) -> list[Tensor]:
            pairs = transform(graph, fresh[:count], _spread(fresh[count:], given, slots))
            return [
                zeros_like(pairs[i][1]) if pairs[i][0] is None else pairs[i][0] for i in positions
            ]

        # Derived in a trace of its own, where the caller's recorders do not see the working.
        return replay(build(derive, [x.type for x in values]), values)

    inputs = [*call.inputs, *(linear[i] for i in given)]
    used = frozenset().union(*pending.depends, range(count, len(inputs)))
    derived = Pending(function, [x.type for x in like.values()], [used] * len(like), pending.static)
    return dict(zip(like, defer(derived, inputs) if like else (), strict=True))


class Deferred(Primitive):
    name = "deferred"
    dynamic, cacheable = True, False

    def infer(self, *types: TensorType, pending: Pending) -> Any:
        return pending.types

    def has_effects(self, *, pending: Pending) -> bool:
        return pending.effectful

    def rebind(self, inputs: Sequence[Any], params: dict[str, Any]) -> Sequence[Tensor]:
        pending: Pending = params["pending"]
        return pending.function(*inputs) if pending.reentrant else defer(pending, inputs)

    def jvp(self, call: Call, tangents: Sequence[Any]) -> list[Any]:
        def transform(graph: Graph, inputs: Any, linear: Any) -> list[Any]:
            outputs = list(map(recompute(graph, inputs, None).__getitem__, graph.outputs))
            return list(zip(push_forward(graph, inputs, outputs, linear), outputs, strict=True))

        moved, depends = _present(tangents), call.params["pending"].depends
        like = {i: y for i, y in enumerate(call.outputs) if not depends[i].isdisjoint(moved)}
        found = _derivative(call, tangents, like, transform)
        return [found.get(i) for i in range(len(call.outputs))]

    def vjp(self, call: Call, cotangents: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        def transform(graph: Graph, inputs: Any, linear: Any) -> list[Any]:
            return list(zip(pull_back(graph, inputs, None, linear, wanted), inputs, strict=True))

        depends = call.params["pending"].depends
        reached = frozenset().union(*(depends[i] for i in _present(cotangents)))
        like = {i: x for i, x in enumerate(call.inputs) if wanted[i] and i in reached}
        found = _derivative(call, cotangents, like, transform)
        return [found.get(i) for i in range(len(call.inputs))]

    def batch(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        pending = call.params["pending"]
        if any(batched[i] for i in pending.static):
            raise UnimplementedError(f"cannot vectorize {pending}: its shape varies by example")

        def function(*values: Tensor) -> list[Tensor]:
            types = [example_type(x) if b else x.type for x, b in zip(values, batched, strict=True)]
            return with_batch(*vectorize(pending.graph(values, types), values, batched, size), size)

        types = [batch_type(t, size) for t in pending.types]
        changed = dataclasses.replace(pending, function=function, types=types, reentrant=False)
        return list(defer(changed, call.inputs))


deferred = Deferred()


def example_type(batch: Tensor) -> TensorType:
    return TensorType(batch.dtype, None if batch.dims is None else batch.dims[1:])


def batch_type(example: TensorType, size: Any) -> TensorType:
    return TensorType(example.dtype, None if example.dims is None else (size, *example.dims))


def dependencies(graph: Graph) -> list[frozenset[int]]:
    """For each output of a graph, the inputs that it has derivatives in."""
    nothing: frozenset[int] = frozenset()
    found = {x: frozenset([i]) for i, x in enumerate(graph.inputs) if x.dtype.differentiable}
    for node in graph.nodes:
        if not node.primitive.differentiable:
            continue
        sources = [found.get(x, nothing) for x in node.inputs]
        for i, output in enumerate(node.outputs):
            used = (
                node.params["pending"].depends[i]
                if node.primitive is deferred
                else range(len(sources))
            )
            if output.dtype.differentiable:
                found[output] = nothing.union(*(sources[k] for k in used))
    return [found.get(x, nothing) for x in graph.outputs]
