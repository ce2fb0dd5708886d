"""The branch primitive. Its derivatives are branches too, and so is its batched form."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.vjp import with_residuals
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.control_flow.bodies import (
    Closure,
    Control,
    batch_as_whole,
    can_be_masked,
    flagged,
    pick,
    pull_back_onto,
)
from tapeflow._src.control_flow.masks import any_active, by_example, from_active
from tapeflow._src.control_flow.signature import cannot_fail
from tapeflow._src.deferred.pending import dependencies, present, spread
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call, Graph, Symbol
from tapeflow._src.ir.interpreter import build, interpret, replay
from tapeflow._src.ir.primitive import Arrays, Batched, Invariant, Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType, batch_type, relate_types
from tapeflow._src.primitives.arithmetic import equal
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.layout import as_batch, or_zeros, with_batch, zeros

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

    def relate_sizes(self, types: Sequence[TensorType], params: BranchParams) -> None:
        for arm in params.arms:
            relate_types(types[1:], arm.input_types)
            relate_types(params.arms[0].output_types, arm.output_types)

    def reference(self, arrays: Sequence[np.ndarray], params: BranchParams) -> Arrays:
        index, *operands = arrays
        return interpret(params.arms[int(index)], operands)

    def depends(self, call: Call[BranchParams]) -> Sequence[frozenset[int]]:
        return branch_dependencies(call.params.arms)

    def jvp(self, call: Call[BranchParams], tangents: Tangents) -> Tangents:
        def derive(arm: Graph) -> Tangents:
            return push_forward(arm, call.inputs[1:], call.outputs, tangents[1:])

        return _derivative(call, derive, call.outputs)

    def vjp_onto(
        self,
        call: Call[BranchParams],
        cotangents: Tangents,
        wanted: Sequence[bool],
        totals: Tangents,
    ) -> Tangents:
        def derive(arm: Graph) -> Tangents:
            inputs = call.inputs[1:]
            return pull_back_onto(arm, inputs, call.outputs, cotangents, wanted[1:], totals[1:])

        return [None, *_derivative(call, derive, call.inputs[1:])]

    def batch(self, call: Call[BranchParams], batched: Sequence[bool], size: int) -> Batched:
        return batch_as_whole(call, lambda: _batched_branch(call, batched, size))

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

    def trimmed(
        self, inputs: Sequence[Tensor], params: BranchParams, used: Sequence[bool]
    ) -> Tangents:
        if all(used):
            return NotImplemented
        kept = flagged(used)
        arms = [Closure(arm.pruned(pick(arm.outputs, kept)), [*inputs[1:]]) for arm in params.arms]
        return spread(run_branch(inputs[0], arms), kept, len(used))


branch = Branch()


def branch_dependencies(arms: Sequence[Graph]) -> list[frozenset[int]]:
    """For each output of a branch, the inputs that it has derivatives in. The index is input 0."""
    return [
        frozenset(1 + i for inputs in per_arm for i in inputs)
        for per_arm in zip(*map(dependencies, arms), strict=True)
    ]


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


def _derivative(
    call: Call, derive: Callable[[Graph], Tangents], like: Sequence[Tensor]
) -> Tangents:
    """A branch over derive(arm), whose results are None only where every arm's are."""
    positions: list[list[int]] = []

    def nonzero(arm: Graph) -> list[Tensor]:
        results = derive(arm)
        positions.append(present(results))
        return given(results)

    closures = [Closure.of(functools.partial(nonzero, arm)) for arm in call.params.arms]
    union = sorted(set().union(*positions))

    def filled(number: int) -> list[Tensor]:
        results = spread(closures[number](), positions[number], len(like))
        return [or_zeros(results[i], like[i]) for i in union]

    arms = [functools.partial(filled, number) for number in range(len(closures))]
    return spread(run_branch(call.inputs[0], arms), union, len(like))


def _batched_branch(call: Call[BranchParams], batched: Sequence[bool], size: int) -> Batched:
    if not batched[0]:
        return _branch_in_step(call, batched[1:], size)
    if not all(map(can_be_masked, call.params.arms)):
        return NotImplemented
    results: Sequence[Tensor] = ()
    for number, arm in enumerate(call.params.arms):
        active = equal(call.inputs[0], number)
        outputs = _for_active(arm, active, call.inputs[1:], batched[1:])
        results = [by_example(active, *pair) for pair in zip(outputs, results, strict=False)]
        results = results or outputs
    return results


def _branch_in_step(call: Call[BranchParams], batched: Sequence[bool], size: int) -> Batched:
    """The batched branch in which every example takes the same arm."""
    found: list[list[bool]] = []

    def vectorized(arm: Graph) -> list[Tensor]:
        outputs, flags = vectorize(arm, call.inputs[1:], batched, size)
        found.append(flags)
        return outputs

    closures = [Closure.of(functools.partial(vectorized, arm)) for arm in call.params.arms]
    varying = list(map(any, zip(*found, strict=True)))

    def widened(number: int) -> list[Tensor]:
        columns = zip(closures[number](), found[number], varying, strict=True)
        return [
            as_batch(y, has_axis or not needs_axis, size) for y, has_axis, needs_axis in columns
        ]

    arms = [functools.partial(widened, number) for number in range(len(closures))]
    results = run_branch(call.inputs[0], arms)
    return [y if flag else Invariant(y) for y, flag in zip(results, varying, strict=True)]


def _for_active(
    arm: Graph, active: Tensor, operands: Sequence[Tensor], batched: Sequence[bool]
) -> list[Tensor]:
    """An arm's results for a whole batch, of which only the `active` examples are right."""
    size = active.dims[0]

    def compute(inputs: Sequence[Tensor]) -> list[Tensor]:
        return with_batch(*vectorize(arm, inputs, batched, size), size)

    # Such an arm fuses with the selection, and a zero cotangent wins over any NaN in it.
    if all(node.primitive.cheap and cannot_fail(node) for node in arm.nodes):
        return compute(operands)
    return run_branch(
        cast(any_active(active), dtypes.int32),
        [
            lambda: [zeros(batch_type(t, size)) for t in arm.output_types],
            lambda: compute(from_active(active, operands, batched)),
        ],
    )
