"""The loop primitive. Its derivatives are loops too, and so is its batched form."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.vjp import with_residuals
from tapeflow._src.control_flow.backward import BackwardStep
from tapeflow._src.control_flow.bodies import (
    Closure,
    Control,
    batch_as_whole,
    pick,
    propagate_until_stable,
    require,
    without_effects,
)
from tapeflow._src.control_flow.hoisting import hoist_transposes, movable_terms, stacking_factors
from tapeflow._src.control_flow.loop_batching import BatchedLoop
from tapeflow._src.control_flow.signature import (
    LoopSignature,
    Step,
    hoist,
    live_outputs,
    loop_dependencies,
)
from tapeflow._src.control_flow.stacks import (
    COUNT,
    item_type,
    join_items,
    read_item,
    stack_type,
)
from tapeflow._src.deferred.pending import present, spread
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Call, Graph
from tapeflow._src.ir.interpreter import interpret, recompute
from tapeflow._src.ir.primitive import Arrays, Batched, Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType, is_list, relate_types
from tapeflow._src.primitives.elementwise import accumulate, add, cast
from tapeflow._src.primitives.layout import or_zeros


class LoopParams(NamedTuple):
    body: Graph
    signature: LoopSignature


class Loop(Control[LoopParams]):
    """Runs `body` again and again, on operands that are laid out as `signature` says."""

    name = "loop"

    def graphs(self, params: LoopParams) -> Sequence[Graph]:
        return [params.body]

    def with_graphs(self, params: LoopParams, graphs: Sequence[Graph]) -> LoopParams:
        return LoopParams(graphs[0], params.signature)

    def key(self, params: LoopParams) -> Hashable:
        return params.body.structure, params.signature

    def infer(self, types: Sequence[TensorType], params: LoopParams) -> list[TensorType]:
        signature = params.signature
        items = params.body.output_types[signature.carries :]
        return [
            COUNT,
            *types[1 : signature.carries],
            *(stack_type(t, signature.length) for t in items),
        ]

    def relate_sizes(self, types: Sequence[TensorType], params: LoopParams) -> None:
        body, signature = params
        carries, stacks, constants = signature.split(types)
        relate_types([*carries, *map(item_type, stacks), *constants], body.input_types)
        relate_types(carries[1:], body.output_types[1:])

    def reference(self, arrays: Sequence[np.ndarray], params: LoopParams) -> Arrays:
        body, signature = params.body, params.signature
        carries, stacks, constants = signature.split(arrays)
        types = signature.split(body.input_types)[1]
        count = None if body.inputs[0].dtype is dtypes.bool else int(carries[0])
        rows: list[list[np.ndarray]] = []
        while carries[0] if count is None else len(rows) < count:
            position = count - 1 - len(rows) if count and signature.reverse else len(rows)
            slices = [read_item(x, t, position) for x, t in zip(stacks, types, strict=True)]
            outputs = interpret(body, [*carries, *slices, *constants])
            carries = outputs[: signature.carries]
            rows.append(outputs)
        rows = rows[::-1] if signature.reverse else rows
        joined = [
            join_items([row[i] for row in rows], stack_type(t, signature.length))
            for i, t in enumerate(body.output_types[signature.carries :], signature.carries)
        ]
        return [len(rows), *carries[1:], *joined]

    def depends(self, call: Call[LoopParams]) -> Sequence[frozenset[int]]:
        return loop_dependencies(call.params.body, call.params.signature)

    def jvp(self, call: Call[LoopParams], tangents: Tangents) -> Tangents:
        """The same loop again, with tangents beside the values."""
        body, signature = call.params.body, call.params.signature
        carries, stacks, constants = signature.split(call.inputs)
        moving = set(present(tangents[: signature.carries]))
        sliced = [i for i in present(tangents) if signature.carries <= i < signature.varying]
        stacked: list[int] = []

        def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
            inputs = [*state[: signature.carries], *slices[: signature.sliced], *constants]
            moved = [*state[signature.carries :], *slices[signature.sliced :]]
            varying = spread(moved, sorted(moving) + sliced, signature.varying)
            outputs, found = _with_tangents(
                body, inputs, [*varying, *tangents[signature.varying :]]
            )
            require(moving, present(found[: signature.carries]))
            stacked[:] = [i for i in present(found) if i >= signature.carries]
            carried = [or_zeros(found[i], outputs[i]) for i in sorted(moving)]
            return [*outputs[: signature.carries], *carried, *given(pick(found, stacked))]

        def attempt() -> list[Tensor]:
            start = carries + [or_zeros(tangents[i], carries[i]) for i in sorted(moving)]
            return run_loop(
                step,
                start,
                stacks + given(pick(tangents, sliced)),
                signature.length,
                signature.reverse,
            )

        results = propagate_until_stable(attempt)[signature.carries :]
        return spread(results, sorted(moving) + stacked, len(call.outputs))

    def batch(self, call: Call[LoopParams], batched: Sequence[bool], size: int) -> Batched:
        body, signature = call.params.body, call.params.signature
        return batch_as_whole(
            call, BatchedLoop(run_loop, body, signature, call.inputs, batched, size).results
        )

    def with_residuals(self, params: LoopParams) -> LoopParams:
        body, signature = params.body, params.signature
        seeds, wanted = range(len(body.outputs)), [True] * len(body.inputs)
        try:
            step = BackwardStep(with_residuals(body), signature, seeds, wanted)
        except Exception:  # A missing or faulty derivative only matters if a gradient reaches it.
            return params
        return LoopParams(step.saving_body(), signature)

    def vjp_onto(
        self, call: Call[LoopParams], cotangents: Tangents, wanted: Sequence[bool], totals: Tangents
    ) -> Tangents:
        """A loop in the other direction. The forward one is repeated if it saved too little."""
        body, signature = call.params.body, call.params.signature
        step = BackwardStep(body, signature, present(cotangents), wanted)
        if step.unsaved:
            step = BackwardStep(with_residuals(body), signature, present(cotangents), wanted)
            body = step.saving_body()
            params = LoopParams(without_effects(body), signature)
            call = Call(
                call.inputs, self.bind_all(call.inputs, params), LoopParams(body, signature)
            )
        return _run_backward(step, call, cotangents, totals)

    def trimmed(
        self, inputs: Sequence[Tensor], params: LoopParams, used: Sequence[bool]
    ) -> Tangents:
        body, signature = params.body, params.signature
        live = live_outputs(body, signature, used)
        body, inputs = hoist_transposes(body, signature, inputs)
        terms = [term for term in movable_terms(body, signature) if term.carry in live]
        if not terms:
            same = body is params.body and len(live) == len(used)
            return NotImplemented if same else bind_loop(body, signature, inputs, live)
        factors = range(len(used), len(used) + 2 * len(terms))
        results = bind_loop(stacking_factors(body, terms), signature, inputs, [*live, *factors])
        for term, i in zip(terms, factors[::2], strict=True):
            total, left, right = map(_widened, (results[term.carry], *results[i : i + 2]))
            results[term.carry] = add(total, term.summed(left, right))
        for carry in {term.carry for term in terms}:
            results[carry] = cast(results[carry], body.outputs[carry].dtype)
        return results[: len(used)]


loop = Loop()


def _widened(x: Tensor) -> Tensor:
    """Terms that cancel at each step are summed over all steps apart, which takes room."""
    return cast(x, dtypes.float32) if x.dtype in (dtypes.float16, dtypes.bfloat16) else x


def bind_loop(
    body: Graph,
    signature: LoopSignature,
    inputs: Sequence[Tensor],
    live: Sequence[int] | None = None,
) -> list[Any]:
    """Stages the least loop that gives the `live` outputs, and returns None for the others."""
    live = range(len(body.outputs)) if live is None else live
    value = dict(zip(body.inputs, inputs, strict=True))
    still = [i for i in live if 0 < i < signature.carries and body.outputs[i] is body.inputs[i]]
    dense = {x for x in signature.split(body.inputs)[1] if not is_list(value[x].type)}
    copied = [i for i in live if i >= signature.carries and body.outputs[i] in dense]
    results = [i for i in live if i not in still + copied]
    fixed = {x: value[x] for x in pick(body.inputs, still) + body.inputs[signature.varying :]}
    nodes, fixed = hoist(body.pruned(pick(body.outputs, results)), fixed)
    inner = Graph([], nodes, pick(body.outputs, results)).pruned()
    used, value = inner.used(), value | fixed
    carries = [body.inputs[i] for i in results if i < signature.carries]
    sliced = [x for x in signature.split(body.inputs)[1] if x in used]
    inner.inputs = [*carries, *sliced, *(x for x in fixed if x in used)]
    signature = dataclasses.replace(signature, carries=len(carries), sliced=len(sliced))
    outputs = loop.bind_all([value[x] for x in inner.inputs], LoopParams(inner, signature))
    found = [*outputs[: len(results)], *(value[body.outputs[i]] for i in still + copied)]
    return spread(found, results + still + copied, len(body.outputs))


def run_loop(
    step: Step,
    carries: Sequence[Tensor],
    stacks: Sequence[Tensor] = (),
    length: int | None = None,
    reverse: bool = False,
) -> list[Tensor]:
    """Stages a loop of known shapes, whose `step` may use tensors from outside."""
    signature = LoopSignature(len(carries), len(stacks), length, reverse)
    types = [x.type for x in carries] + [item_type(x.type) for x in stacks]
    body = Closure.of(lambda *values: step(*signature.split(values)[:2]), types)
    return bind_loop(body.graph, signature, [*carries, *stacks, *body.captures])


def _with_tangents(
    body: Graph, inputs: Sequence[Tensor], tangents: Tangents
) -> tuple[list[Tensor], Tangents]:
    values = recompute(body, inputs, None)
    everything = dataclasses.replace(body, outputs=list(values))
    found = push_forward(everything, inputs, list(values.values()), tangents)
    tangent = dict(zip(values, found, strict=True))
    return [values[x] for x in body.outputs], [tangent[x] for x in body.outputs]


def _run_backward(
    backward: BackwardStep, call: Call, cotangents: Tangents, totals: Tangents
) -> Tangents:
    body, signature = call.params.body, backward.signature
    first, last = signature.carries, signature.varying
    stacks = dict(zip(body.outputs[first:], call.outputs[first:], strict=True))
    stacks |= zip(body.inputs[first:last], call.inputs[first:last], strict=True)
    constants = dict(zip(body.inputs[last:], call.inputs[last:], strict=True))
    saved = [x for x in backward.reads if x not in constants]
    carried = [i for i in backward.seeded if i < first]
    stacked = [i for i in backward.targets if first <= i < last]
    summed = backward.summed

    def step(state: list[Tensor], slices: list[Tensor]) -> list[Tensor]:
        seeds, sums = state[1 : 1 + len(carried)], state[1 + len(carried) :]
        values = constants | dict(zip(saved, slices, strict=False))
        input_cotangents = backward(values, sums, seeds + slices[len(saved) :])
        seeds = [or_zeros(input_cotangents.get(i), body.inputs[i]) for i in carried]
        return [state[0], *seeds, *pick(input_cotangents, summed + stacked)]

    count = call.outputs[0] if call.inputs[0].dtype is dtypes.bool else call.inputs[0]
    start = [or_zeros(cotangents[i], call.inputs[i]) for i in carried]
    start += [or_zeros(totals[i], call.inputs[i]) for i in summed]
    sliced = [stacks[x] for x in saved] + given(pick(cotangents, backward.seeded[len(carried) :]))
    results = run_loop(step, [count, *start], sliced, signature.length, not signature.reverse)
    input_cotangents = spread(results[1:], carried + summed + stacked, len(call.inputs))
    for i, (total, new) in enumerate(zip(totals, input_cotangents, strict=True)):
        if total is not None and i not in summed:
            input_cotangents[i] = total if new is None else accumulate(total, new)
    return input_cotangents
