"""The branch primitive. Its derivatives are branches too. Its batching rule is in batching.py."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.vjp import with_residuals
from tapeflow._src.control_flow.bodies import Closure, Control, flagged, pick, pull_back_onto
from tapeflow._src.deferred.pending import present, spread
from tapeflow._src.ir.graph import Call, Graph, Symbol
from tapeflow._src.ir.interpreter import build, interpret, replay
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.layout import or_zeros, zeros

Arm = Callable[[], Sequence[Tensor]]


class BranchParams(NamedTuple):
    arms: Sequence[Graph]  # They all take and return the same types.


class Branch(Control[BranchParams]):
    """Runs one of its graphs on its other operands, by an int32 index that is in range."""

    name = "branch"

    def graphs(self, params: BranchParams) -> Sequence[Graph]:
        return params.arms

    def with_graphs(self, params: BranchParams, graphs: Sequence[Graph]) -> BranchParams:
        return BranchParams(graphs)

    def key(self, params: BranchParams) -> Hashable:
        return tuple(arm.structure for arm in params.arms)

    def infer(self, types: Sequence[TensorType], params: BranchParams) -> list[TensorType]:
        return params.arms[0].output_types

    def reference(self, arrays: Sequence[np.ndarray], params: BranchParams) -> list[Any]:
        index, *operands = arrays
        return interpret(params.arms[int(index)], operands)

    def jvp(self, call: Call[BranchParams], tangents: Sequence[Any]) -> list[Any]:
        def derive(arm: Graph) -> list[Any]:
            return push_forward(arm, call.inputs[1:], call.outputs, tangents[1:])

        return _derivative(call, derive, call.outputs)

    def vjp_onto(
        self, call: Call[BranchParams], cotangents: Any, wanted: Any, totals: Any
    ) -> list[Any]:
        def derive(arm: Graph) -> list[Any]:
            inputs = call.inputs[1:]
            return pull_back_onto(arm, inputs, call.outputs, cotangents, wanted[1:], totals[1:])

        return [None, *_derivative(call, derive, call.inputs[1:])]

    def with_residuals(self, params: BranchParams) -> BranchParams:
        """Every arm returns its own residuals, and zeros for those of the others."""
        count, arms = len(params.arms[0].outputs), list(map(with_residuals, params.arms))

        def padded(arm: Graph, *inputs: Tensor) -> list[Tensor]:
            outputs = replay(arm, inputs)
            results = outputs[:count]
            for other in arms:
                results += (
                    outputs[count:] if other is arm else map(zeros, other.output_types[count:])
                )
            return results

        if all(len(arm.outputs) == count for arm in arms):
            return params
        return BranchParams(
            [build(functools.partial(padded, arm), arm.input_types) for arm in arms]
        )

    def trimmed(self, inputs: Sequence[Tensor], params: BranchParams, used: Sequence[bool]) -> Any:
        if all(used):
            return NotImplemented
        kept = flagged(used)
        arms = [Closure(arm.pruned(pick(arm.outputs, kept)), [*inputs[1:]]) for arm in params.arms]
        return spread(run_branch(inputs[0], arms), kept, len(used))


branch = Branch()


def trace_arms(functions: Sequence[Arm]) -> tuple[list[Graph], list[Tensor]]:
    """Graphs that all take the same operands, and those operands."""
    closures = [Closure.of(function) for function in functions]
    operands = {id(x): x for closure in closures for x in closure.captures}
    graphs = []
    for closure in closures:
        graph = closure.graph
        own = dict(zip(map(id, closure.captures), graph.inputs, strict=True))
        inputs = [own[key] if key in own else Symbol(x.type, None) for key, x in operands.items()]
        graphs.append(Graph(inputs, graph.nodes, graph.outputs))
    return graphs, list(operands.values())


def bind_branch(index: Tensor, arms: Sequence[Graph], operands: Sequence[Tensor]) -> list[Tensor]:
    return list(branch.bind_all([index, *operands], BranchParams(arms)))[: len(arms[0].outputs)]


def run_branch(index: Tensor, functions: Sequence[Arm]) -> list[Tensor]:
    """Stages a branch of known shapes, whose functions may use tensors from outside."""
    return bind_branch(index, *trace_arms(functions))


def _derivative(call: Call, derive: Callable[[Graph], list[Any]], like: Sequence[Tensor]) -> list:
    """A branch over derive(arm), whose results are None only where every arm's are."""
    given: list[list[int]] = []

    def nonzero(arm: Graph) -> list[Tensor]:
        results = derive(arm)
        given.append(present(results))
        return pick(results, given[-1])

    closures = [Closure.of(functools.partial(nonzero, arm)) for arm in call.params.arms]
    union = sorted(set().union(*given))

    def filled(number: int) -> list[Tensor]:
        results = spread(closures[number](), given[number], len(like))
        return [or_zeros(results[i], like[i]) for i in union]

    arms = [functools.partial(filled, number) for number in range(len(closures))]
    return spread(run_branch(call.inputs[0], arms), union, len(like))
