"""The branch primitive. Its derivatives are branches too. Its batching rule is in batching.py."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.vjp import with_residuals
from tapeflow._src.control_flow.bodies import Closure, Control, flagged, pick, pull_back_onto
from tapeflow._src.deferred.pending import present, spread
from tapeflow._src.ir.graph import Call, Graph, Symbol
from tapeflow._src.ir.interpreter import build, interpret, replay
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.layout import or_zeros, zeros

Arm = Callable[[], Sequence[Tensor]]


class Branch(Control):
    """Runs one of its graphs on its other operands, by an int32 index that is in range.

    The graphs are the parameters, in order. They all take and return the same types.
    """

    name = "branch"

    def infer(self, index: TensorType, *types: TensorType, **arms: Graph) -> list[TensorType]:
        return arms["arm0"].output_types

    def reference(self, index: Any, *arrays: Any, **arms: Graph) -> list[Any]:
        return interpret(arms[f"arm{index}"], arrays)

    def jvp(self, call: Call, tangents: Sequence[Any]) -> list[Any]:
        def derive(arm: Graph) -> list[Any]:
            return push_forward(arm, call.inputs[1:], call.outputs, tangents[1:])

        return _derivative(call, derive, call.outputs)

    def vjp_onto(self, call: Call, cotangents: Any, wanted: Any, totals: Any) -> list[Any]:
        def derive(arm: Graph) -> list[Any]:
            inputs = call.inputs[1:]
            return pull_back_onto(arm, inputs, call.outputs, cotangents, wanted[1:], totals[1:])

        return [None, *_derivative(call, derive, call.inputs[1:])]

    def with_residuals(self, params: dict[str, Any]) -> dict[str, Any]:
        """Every arm returns its own residuals, and zeros for those of the others."""
        count, arms = len(params["arm0"].outputs), list(map(with_residuals, params.values()))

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
        return _named([build(functools.partial(padded, arm), arm.input_types) for arm in arms])

    def trimmed(self, inputs: Sequence[Any], params: dict[str, Any], used: Sequence[bool]) -> Any:
        if all(used):
            return NotImplemented
        kept = flagged(used)
        arms = [
            Closure(arm.pruned(pick(arm.outputs, kept)), [*inputs[1:]]) for arm in params.values()
        ]
        return spread(run_branch(inputs[0], arms), kept, len(used))


branch = Branch()


def _named(arms: Sequence[Graph]) -> dict[str, Any]:
    return {f"arm{number}": arm for number, arm in enumerate(arms)}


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
    return list(branch.bind_all([index, *operands], _named(arms)))[: len(arms[0].outputs)]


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

    closures = [Closure.of(functools.partial(nonzero, arm)) for arm in call.params.values()]
    union = sorted(set().union(*given))

    def filled(number: int) -> list[Tensor]:
        results = spread(closures[number](), given[number], len(like))
        return [or_zeros(results[i], like[i]) for i in union]

    arms = [functools.partial(filled, number) for number in range(len(closures))]
    return spread(run_branch(call.inputs[0], arms), union, len(like))
