"""Nodes that wait for sizes.

An op whose shapes are not all known stays one node, which holds the function that will stage it.
Its derivatives and its batched form are deferred nodes too, so no other rule meets an unknown
size. They recompute the op, and the compiler later merges that with the original.

Some shapes are only known once the function has run. Such a node is eager: it is never traced, and
its derivatives come from a history of the ops that it ran, which is its last output.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from tapeflow._src._native import Executable, Tape, current_hooks, current_recorders, current_trace
from tapeflow._src.autodiff.dependence import links
from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.batching.vectorize import current_fallback, vectorize
from tapeflow._src.deferred.barriers import barrier
from tapeflow._src.deferred.history import TICKET, History, history_of, ticket_for
from tapeflow._src.ir import sizes
from tapeflow._src.ir.arrays import to_numpy
from tapeflow._src.ir.graph import Call, Graph, Node
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.interpreter import argument_value, build, recompute, replay
from tapeflow._src.ir.primitive import Batched, Primitive, Tangents
from tapeflow._src.ir.trace import active_trace, recording
from tapeflow._src.ir.types import Tensor, TensorType, batch_type, example_type
from tapeflow._src.primitives.constants import Frozen
from tapeflow._src.primitives.elementwise import identity
from tapeflow._src.primitives.layout import as_batch, constant_of_sizes, zeros
from tapeflow._src.util.cache import remember

Function = Callable[..., Sequence[Tensor]]
_PROGRAM_LIMIT = 256
_Item = TypeVar("_Item")
# Derivatives, with None for zero, each beside the value whose shape it has.
_Derivatives = list[tuple[Tensor | None, Tensor]]
_Transform = Callable[[Graph | Function, Sequence[Tensor], Tangents], _Derivatives]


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
    eager: bool = False  # The function needs values: it is called at every run, outside any trace.
    quiet: Function | None = None  # An eager function without its effects, for recomputing.
    barrier: bool = False  # The function is a callback, or stages a graph that has one.
    eager_rule: bool = False  # Its backward pass has a callback, in a custom gradient.
    name: str = ""

    @functools.cached_property
    def has_history(self) -> bool:
        return self.eager and any(self.depends)

    @property
    def output_depends(self) -> list[frozenset[int]]:
        """Like `depends`, for the outputs of the node."""
        return [*self.depends, frozenset()] if self.has_history else list(self.depends)

    def run(self, inputs: Sequence[Tensor], effects: bool, saves: bool) -> Sequence[Tensor]:
        """The outputs of an eager node. Its history is left out, unless it `saves` that."""
        function = self.function if effects else self.quiet or self.function
        if not (saves and self.has_history):
            return function(*inputs)
        history = History(function, inputs)
        return [*history.results(), ticket_for(history)]

    def ready(self, inputs: Sequence[Tensor]) -> bool:
        if self.eager:
            return current_trace() is None
        shapes_known = all(x.type.concrete for x in inputs)
        return shapes_known and all(argument_value(inputs[i]) is not None for i in self.static)

    def graph(self, inputs: Sequence[Tensor], types: Sequence[TensorType] | None = None) -> Graph:
        """The function's graph once it is ready, with the static values built in."""
        fixed = {i: value for i in self.static if (value := argument_value(inputs[i])) is not None}
        origin = outer.origin if (outer := current_trace()) else None

        def call(*values: Tensor) -> Sequence[Tensor]:
            active_trace().origin = origin  # Or the op would take the line of the function's call.
            return self.function(
                *(
                    constant_of_sizes(fixed[i], x.dtype) if i in fixed else x
                    for i, x in enumerate(values)
                )
            )

        return build(call, types or [x.type for x in inputs])

    def __repr__(self) -> str:
        return self.name or getattr(self.function, "__name__", "function")


def defer(pending: Pending, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Calls the function now if it can be, and otherwise stages a node that will."""
    if pending.ready(inputs):
        return pending.function(*inputs)
    if pending.barrier and not pending.eager:
        pending = _made_eager(pending)
    return deferred.bind_all(inputs, DeferredParams(pending))[: len(pending.types)]


def _made_eager(pending: Pending) -> Pending:
    """The same node, compiled when it runs, so that it has a history and is never recomputed."""
    programs: dict[Hashable, Executable] = {}

    def function(*values: Tensor) -> Sequence[Tensor]:
        fixed = [Frozen(to_numpy(values[i])) for i in pending.static]
        key = *(x.type for x in values), *fixed
        if (program := programs.get(key)) is None:
            program = remember(programs, key, Executable(pending.graph(values)), _PROGRAM_LIMIT)
        return program(*values)

    return dataclasses.replace(pending, function=function, static=frozenset(), eager=True)


def spread(values: Sequence[_Item], positions: Sequence[int], count: int) -> list[_Item | None]:
    """A list of `count` items, with `values` at `positions` and None elsewhere."""
    found = dict(zip(positions, values, strict=True))
    return [found.get(i) for i in range(count)]


def present(values: Sequence[object]) -> list[int]:
    return [i for i, value in enumerate(values) if value is not None]


def apply(function: Callable[..., Tensor], inputs: Sequence[Tensor], result: TensorType) -> Tensor:
    """Calls a function that is written for known shapes, now or when they are known."""
    depends = frozenset(i for i, x in enumerate(inputs) if x.dtype.differentiable)
    depends = depends if result.dtype.differentiable else frozenset()
    pending = Pending(lambda *xs: [function(*xs)], [result], [depends], name=function.__name__)
    return defer(pending, inputs)[0]


def zeros_like(x: Tensor) -> Tensor:
    """Zeros of a shape that may not be known yet."""
    return defer(Pending(lambda like: [zeros(like.type)], [x.type], [frozenset()]), [x])[0]


def repeated(x: Tensor, size: int) -> Tensor:
    """A batch of `size` copies of a value whose shape may not be known yet."""
    return apply(lambda y: as_batch(y, False, size), [x], batch_type(x.type, size))


def with_shape(x: Tensor, dims: sizes.Dims | None) -> Tensor:
    """`x` with what `dims` adds to its static shape. That is checked once the shape is known."""
    merged = TensorType(x.dtype, sizes.merge_dims(x.dims, dims))
    if dims is None or merged is x.type:
        return x
    check = Pending(lambda y: [with_shape(y, dims)], [merged], [frozenset([0])], reentrant=True)
    return deferred.bind(x, params=DeferredParams(check))


def _taped(
    function: Callable[..., Tangents],
    inputs: Sequence[Tensor],
    cotangents: Tangents,
    wanted: Sequence[bool],
) -> _Derivatives:
    """Pairs of the cotangent of each input and that input, from an eager call under a tape."""
    tape = Tape(False)
    # Fresh tensors, since one that is passed twice has a cotangent in each place.
    inputs = [identity(x) if w else x for x, w in zip(inputs, wanted, strict=True)]
    for x in itertools.compress(inputs, wanted):
        tape.watch(x)
    with recording((*current_recorders(), tape)):
        outputs = function(*inputs)
    seeded = [
        (y, c) for y, c in zip(outputs, cotangents, strict=False) if y is not None and c is not None
    ]
    found = tape.gradient([y for y, _ in seeded], [c for _, c in seeded], inputs)
    dense = [current_hooks().densify(g) if isinstance(g, IndexedSlices) else g for g in found]
    return list(zip(dense, inputs, strict=True))


def _taped_twice(function: Function, inputs: Sequence[Tensor], tangents: Tangents) -> _Derivatives:
    """Pairs of the tangent of each output and that output. A backward pass is linear in its
    cotangents, and its own backward pass is the jvp."""
    moved = [t is not None for t in tangents]

    def backward(*cotangents: Tensor) -> Tangents:
        given = [c if c.dtype.differentiable else None for c in cotangents]
        return [share for share, _ in _taped(function, inputs, given, moved)]

    seeds = [zeros(y.type) for y in function(*inputs)]
    return _taped(backward, seeds, tangents, [c.dtype.differentiable for c in seeds])


def _derivative(
    call: Call, linear: Tangents, like: dict[int, Tensor], transform: _Transform
) -> dict[int, Tensor]:
    """Defers transform(what, inputs, linear), and keeps its results at the positions in `like`.

    `what` is the node's graph, or its history if it is eager.
    """
    pending, count, given = call.params.pending, len(call.inputs), present(linear)
    slots, positions = len(linear), list(like)

    def derive(what: Graph | Function, *values: Tensor) -> list[Tensor]:
        pairs = transform(what, values[:count], spread(values[count:], given, slots))
        return [zeros_like(x) if d is None else d for d, x in map(pairs.__getitem__, positions)]

    def function(*values: Tensor) -> Sequence[Tensor]:
        if pending.eager:
            return derive(history_of(values[-1]), *values[:-1])
        # Derived in a trace of its own, where the caller's recorders do not see the working.
        derived = functools.partial(derive, pending.graph(values[:count]))
        return replay(build(derived, [x.type for x in values]), values)

    inputs = [*call.inputs, *(t for t in linear if t is not None)]
    used = frozenset().union(*pending.depends, range(count, len(inputs)))
    if pending.has_history:
        inputs.append(call.outputs[-1])
    types, depends = [x.type for x in like.values()], [used] * len(like)
    name = f"the derivative of {pending}"
    derived = Pending(function, types, depends, pending.static, eager=pending.eager, name=name)
    if pending.eager_rule:
        derived = dataclasses.replace(derived, effectful=True, barrier=True, eager_rule=True)
    return dict(zip(like, defer(derived, inputs) if like else (), strict=True))


class DeferredParams(NamedTuple):
    pending: Pending


class Deferred(Primitive[DeferredParams]):
    name = "deferred"
    dynamic, cacheable = True, False

    def infer(self, types: Sequence[TensorType], params: DeferredParams) -> Sequence[TensorType]:
        pending = params.pending
        return [*pending.types, TICKET] if pending.has_history else pending.types

    def has_effects(self, params: DeferredParams) -> bool:
        return params.pending.effectful

    def is_barrier(self, params: DeferredParams) -> bool:
        return params.pending.barrier

    def runs_per_example(self, params: DeferredParams) -> bool:
        return params.pending.barrier

    def has_eager_rule(self, params: DeferredParams) -> bool:
        return params.pending.eager_rule

    def bind_all(self, inputs: Sequence[Tensor], params: DeferredParams) -> Sequence[Tensor]:
        if not params.pending.barrier:
            return super().bind_all(inputs, params)
        with barrier():
            return super().bind_all(inputs, params)

    def depends(self, call: Call[DeferredParams]) -> Sequence[frozenset[int]]:
        return call.params.pending.output_depends

    def describe(self, params: DeferredParams) -> str:
        return repr(params.pending)

    def rebind(self, inputs: Sequence[Tensor], params: DeferredParams) -> Sequence[Tensor]:
        pending = params.pending
        if pending.eager and current_trace():
            return self.bind_all(inputs, params)
        if pending.eager:
            return pending.run(inputs, effects=True, saves=True)
        return pending.function(*inputs) if pending.reentrant else defer(pending, inputs)

    def jvp(self, call: Call[DeferredParams], tangents: Tangents) -> Tangents:
        def transform(
            graph: Graph | Function, inputs: Sequence[Tensor], linear: Tangents
        ) -> _Derivatives:
            if not isinstance(graph, Graph):
                return _taped_twice(graph, inputs, linear)
            outputs = list(map(recompute(graph, inputs, None).__getitem__, graph.outputs))
            return list(zip(push_forward(graph, inputs, outputs, linear), outputs, strict=True))

        moved, depends = present(tangents), call.params.pending.output_depends
        like = {i: y for i, y in enumerate(call.outputs) if not depends[i].isdisjoint(moved)}
        found = _derivative(call, tangents, like, transform)
        return [found.get(i) for i in range(len(call.outputs))]

    def vjp(
        self, call: Call[DeferredParams], cotangents: Tangents, wanted: Sequence[bool]
    ) -> Tangents:
        def transform(
            graph: Graph | Function, inputs: Sequence[Tensor], linear: Tangents
        ) -> _Derivatives:
            if not isinstance(graph, Graph):
                return _taped(graph, inputs, linear, wanted)
            return list(zip(pull_back(graph, inputs, None, linear, wanted), inputs, strict=True))

        depends = call.params.pending.output_depends
        reached = frozenset().union(*(depends[i] for i in present(cotangents)))
        like = {i: x for i, x in enumerate(call.inputs) if wanted[i] and i in reached}
        found = _derivative(call, cotangents, like, transform)
        return [found.get(i) for i in range(len(call.inputs))]

    def batch(self, call: Call[DeferredParams], batched: Sequence[bool], size: int) -> Batched:
        pending, fallback = call.params.pending, current_fallback()
        if pending.eager or any(batched[i] for i in pending.static):
            return NotImplemented

        def function(*values: Tensor) -> list[Tensor]:
            types = [
                example_type(x.type) if b else x.type for x, b in zip(values, batched, strict=True)
            ]
            with fallback.applied():
                results = vectorize(pending.graph(values, types), values, batched, size)
            return [
                y if has_axis else repeated(y, size) for y, has_axis in zip(*results, strict=True)
            ]

        types = [batch_type(t, size) for t in pending.types]
        changed = dataclasses.replace(pending, function=function, types=types, reentrant=False)
        return list(defer(changed, call.inputs))


deferred = Deferred()


def pending_of(node: Node) -> Pending | None:
    """What a node is waiting to do, if it is a deferred one."""
    return node.params.pending if node.primitive is deferred else None


def dependencies(graph: Graph) -> list[frozenset[int]]:
    """For each output of a graph, the inputs that it has derivatives in."""
    return [link.depends for link in links(graph)]
