"""From a user's functions of nests to the graphs of a `System`, which take one real vector."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tapeflow as tf
from tapeflow._src.autodiff.dependence import links
from tapeflow._src.deferred.pending import Pending, defer, with_shape
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.state import read_if_variable
from tapeflow._src.dispatch.tracing import Traced, trace_function
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import build, replay
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.util import nest
from tapeflow.func.implicit.systems import System, linear_solution, root_solution
from tapeflow.func.parameters import matching


class Unknowns:
    """The nest that a solver looks for, given by its guess or its right side."""

    def __init__(self, value: TensorNest, what: str) -> None:
        leaves, self.structure = nest.split(value)
        self.leaves = [to_tensor(leaf) for leaf in leaves]
        if not self.leaves:
            raise ValueError(f"{what} holds no tensor")
        for x in self.leaves:
            if not x.dtype.differentiable:
                raise TypeError(f"{what} must hold floats or complex numbers, not {x.type}")
        self.value = self.structure.unflatten(self.leaves)
        parts = [x.dtype.real_dtype for x in self.leaves]
        self.dtype = max(parts, key=lambda dtype: float(dtype.max))
        self.precision = max(float(dtype.info.eps) for dtype in parts)

    def conform(self, result: TensorNest, what: str) -> list[Tensor]:
        """The leaves of what a user's function returned, which must be a nest like this one."""
        found = matching(self.value, result, f"the results of {what}")
        return [with_shape(y, x.dims) for y, x in zip(found, self.leaves, strict=True)]

    def trace(self, function: Callable[..., Any], what: str, arguments: int = 1) -> Traced:
        """Traces a function from some such nests to another."""
        count = len(self.leaves)

        def call(*leaves: Tensor) -> list[Tensor]:
            groups = (leaves[i : i + count] for i in range(0, len(leaves), count))
            result = with_autograph(function)(*map(self.structure.unflatten, groups))
            return self.conform(result, what)

        traced = trace_function(call, [x.type for x in self.leaves] * arguments)
        if traced.writes:
            raise ValueError(
                f"{what} must be one fixed function, but it assigns a variable or draws random "
                "numbers; do that outside it, and call layers with training=False"
            )
        return traced

    def on_nests(self, traced: Traced) -> Callable[[TensorNest], Any]:
        """A trace of a function of one nest, as such a function again."""
        return lambda x: self.structure.unflatten(traced(*matching(self.value, x, "the arguments")))


def _joined(leaves: Sequence[Tensor]) -> Tensor:
    """One real vector. Complex numbers are pairs, so that a function need not be holomorphic."""
    wide = any(x.dtype.real_dtype is tf.float64 for x in leaves)
    parts = []
    for x in leaves:
        parts += [tf.math.real(x), tf.math.imag(x)] if x.dtype.is_complex else [x]
    flat = [layout.reshape(x, (x.type.size,)) for x in parts]
    return layout.concat([cast(x, tf.float64 if wide else tf.float32) for x in flat], 0)


def _parted(vector: Tensor, types: Sequence[TensorType]) -> list[Tensor]:
    leaves, start = [], 0
    for like in types:
        parts = []
        for _ in range(2 if like.dtype.is_complex else 1):
            part = layout.reshape(layout.narrow(vector, 0, start, like.size), like.dims)
            parts.append(cast(part, like.dtype.real_dtype))
            start += like.size
        leaves.append(tf.complex(parts[0], parts[1]) if like.dtype.is_complex else parts[0])
    return leaves


def _on_vectors(
    graph: Graph, picks: Sequence[int], leaves: Sequence[TensorType], types: Sequence[TensorType]
) -> Graph:
    """A user's graph as one of a system. `types` are those of the vector and of all operands."""
    count = (len(graph.inputs) - len(picks)) // len(leaves)

    def call(*inputs: Tensor) -> list[Tensor]:
        arguments = [x for vector in inputs[:count] for x in _parted(vector, leaves)]
        results = replay(graph, [*arguments, *(inputs[count + i] for i in picks)])
        return [_joined([with_shape(y, t.dims) for y, t in zip(results, leaves, strict=True)])]

    return build(call, [*[types[0]] * count, *types[1:]])


def stage(unknowns: Unknowns, traces: Mapping[str, Traced], describe: Callable[..., System]) -> Any:
    """Stages a solve. `describe` makes its system from graphs, under the names of `traces`."""
    captures = {id(x): x for traced in traces.values() for x in traced.captures}
    position = {key: i for i, key in enumerate(captures)}
    picks = {name: [position[id(x)] for x in traced.captures] for name, traced in traces.items()}
    graphs = {name: traced.graph for name, traced in traces.items()}
    count, structure = len(unknowns.leaves), unknowns.structure

    def solve(*inputs: Tensor) -> list[Tensor]:
        first, operands = _joined(inputs[:count]), inputs[count:]
        leaves, types = [x.type for x in inputs[:count]], [x.type for x in (first, *operands)]
        if first.dims[0] == 0:
            return list(inputs[:count])
        flat = {name: _on_vectors(graphs[name], picks[name], leaves, types) for name in graphs}
        parts = build(functools.partial(_parted, types=leaves), types[:1])
        system = describe(**flat, parts=parts, structure=structure)
        primitive = root_solution if system.nonlinear else linear_solution
        return _parted(primitive(first, operands, system), leaves)

    reached = {i for link in links(graphs["function"]) for i in link.depends if i >= count}
    depends = frozenset([*range(count), *(count + picks["function"][i - count] for i in reached)])
    has_barrier = any(graph.has_barrier for graph in graphs.values())
    pending = Pending(
        solve,
        [x.type for x in unknowns.leaves],
        [depends] * count,
        effectful=any(graph.effectful for graph in graphs.values()),
        barrier=has_barrier,
        eager_rule=has_barrier,
        name="a solve",
    )
    operands = [*unknowns.leaves, *map(read_if_variable, captures.values())]
    return structure.unflatten(defer(pending, operands))
