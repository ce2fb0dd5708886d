"""The cheap test: one boolean for each place, which says whether it met a singular point."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tapeflow._src.control_flow.branch import branch, run_branch
from tapeflow._src.control_flow.loop import loop, run_loop
from tapeflow._src.ir.graph import Graph, Node, Symbol, all_nodes
from tapeflow._src.ir.interpreter import attributed_to, replay_node, static_value
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    absolute,
    bitwise_and,
    bitwise_or,
    div,
    equal,
    maximum,
    mul,
    relu,
)
from tapeflow._src.primitives.constants import constant, size_constant
from tapeflow._src.primitives.effects import Effect
from tapeflow._src.primitives.elementwise import Elementwise, Identity, add, cast
from tapeflow._src.primitives.markers import Marker
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.solvers import LogDeterminant
from tapeflow._src.primitives.spectra import Spectral
from tapeflow._src.primitives.ties import tie
from tapeflow._src.primitives.transcendental import exp, sqrt
from tapeflow._src.transforms.singular.sites import Place

_PROOF_DEPTH = 10  # Nodes. Enough to see that a variance plus epsilon is positive.
_VIEWS = (layout.reshape, layout.broadcast, layout.permute, layout.slice)


class Test(NamedTuple):
    """What one flag stands for."""

    place: Place
    op: str
    # 0 for a marker in a derivative. For an op that a recorder is to see, the lowest order at which
    # its derivative is singular.
    order: int


def calls_back(node: Node) -> bool:
    """Whether a node may run the user's Python, which must not happen a second time."""
    if node.graphs:
        return any(calls_back(n) for graph in node.graphs for n in graph.nodes)
    return node.effectful and not isinstance(node.primitive, Effect)


def marker_test(node: Node) -> Test | None:
    return _test(node, 0) if isinstance(node.primitive, Marker) else None


def op_test(node: Node) -> Test | None:
    primitive = node.primitive
    if not primitive.may_warn or isinstance(primitive, Marker):
        return None
    if isinstance(primitive, Spectral):
        return _test(node, 1)
    assert isinstance(primitive, Elementwise | LogDeterminant) and primitive.singularity
    return _test(node, primitive.singularity.order) if node.output.dtype.differentiable else None


def _test(node: Node, order: int) -> Test:
    return Test(Place.of(node), node.origin.op if node.origin else node.primitive.name, order)


def _least_sign(x: Tensor, depth: int = _PROOF_DEPTH) -> int:
    """1 if a real value is sure to be positive or NaN, 0 if it may also be zero, and else -1."""
    node = x.node if isinstance(x, Symbol) else None
    if not node or not depth or x.dtype.is_complex:
        return -1
    primitive = node.primitive
    if primitive is tie:
        return _least_sign(node.inputs[0], depth)
    if primitive is size_constant:
        return 1 if node.params.size > 0 else 0 if node.params.size == 0 else -1
    if primitive is constant:
        array = node.params.value.array
        return 1 if (array > 0).all() else 0 if (array >= 0).all() else -1
    if primitive in (exp, absolute, relu) or (primitive is mul and len(set(node.inputs)) == 1):
        return 0
    keeps_sign = primitive in (*_VIEWS, sqrt, add, maximum) or type(primitive) is Identity
    if not keeps_sign and primitive not in (mul, div, cast, reduce_sum):
        return -1
    signs = [_least_sign(operand, depth - 1) for operand in node.inputs]
    if primitive is maximum or (primitive is add and min(signs) >= 0):
        return max(signs)
    # A product or a narrower dtype may underflow, and a sum may be empty.
    return min(signs) if keeps_sign else min(*signs, 0)


def _never_holds(condition: Tensor) -> bool:
    """Whether a condition is false whatever the inputs are, so that it needs no test."""
    if (known := static_value(condition)) is not None:
        return not known.any()
    node = condition.node if isinstance(condition, Symbol) else None
    if node and node.primitive in (bitwise_and, *_VIEWS):
        return any(map(_never_holds, node.inputs))
    if node and node.primitive is equal:
        x, y = node.inputs
        return (known := static_value(y)) is not None and not known.any() and _least_sign(x) > 0
    return False


def _singular_points(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
    primitive = node.primitive
    if isinstance(primitive, Marker):
        return inputs[1]
    if isinstance(primitive, Spectral):
        return primitive.repeated(inputs[0], outputs[0])
    assert isinstance(primitive, Elementwise | LogDeterminant) and primitive.singularity
    return primitive.singularity.at(*inputs, *outputs)


class Flagger:
    """Stages a graph again, with a flag for each test that `choose` finds for its nodes."""

    def __init__(self, choose: Callable[[Node], Test | None]) -> None:
        self.choose = choose

    def tests(self, *graphs: Graph) -> list[Test]:
        found = (self.choose(node) for graph in graphs for node in all_nodes(graph))
        return list(dict.fromkeys(filter(None, found)))

    def run(
        self, graph: Graph, inputs: Sequence[Tensor], flags: dict[Test, Tensor]
    ) -> dict[Symbol, Tensor]:
        """Returns all the graph's values, and updates `flags`."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [values[x] for x in node.inputs]
            if node.primitive in (loop, branch) and (tests := self.tests(*node.graphs)):
                before = [flags[t] if t in flags else constant(False) for t in tests]
                rule = self._loop if node.primitive is loop else self._branch
                with attributed_to(node):
                    results, after = rule(node, operands, tests, before)
                values.update(zip(node.outputs, results, strict=True))
                flags.update(p for p in zip(tests, after, strict=True) if not _never_holds(p[1]))
                continue
            replay_node(node, values)
            if test := self.choose(node):
                with attributed_to(node):
                    at = _singular_points(node, operands, [values[y] for y in node.outputs])
                    if not _never_holds(at):
                        met = reduce_max(at, range(len(at.dims)))
                        flags[test] = bitwise_or(flags[test], met) if test in flags else met
        return values

    def _inner(
        self, graph: Graph, inputs: Sequence[Tensor], tests: list[Test], before: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        flags = dict(zip(tests, before, strict=True))
        values = self.run(graph, inputs, flags)
        return [values[y] for y in graph.outputs], [flags[test] for test in tests]

    def _branch(
        self, node: Node, inputs: Sequence[Tensor], tests: list[Test], before: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        def flagged(arm: Graph) -> list[Tensor]:
            outputs, after = self._inner(arm, inputs[1:], tests, before)
            return outputs + after

        results = run_branch(inputs[0], [functools.partial(flagged, arm) for arm in node.graphs])
        return results[: len(node.outputs)], results[len(node.outputs) :]

    def _loop(
        self, node: Node, inputs: Sequence[Tensor], tests: list[Test], before: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The flags are more carries. An effect in the body would keep the loop from XLA."""
        body, signature = node.params.body, node.params.signature
        carries, stacks, constants = signature.split(inputs)
        count, stop = len(carries), len(carries) + len(tests)

        def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            operands = state[:count] + slices + constants
            outputs, after = self._inner(body, operands, tests, state[count:])
            return outputs[:count] + after + outputs[count:]

        results = run_loop(step, carries + before, stacks, signature.length, signature.reverse)
        return results[:count] + results[stop:], results[count:stop]
