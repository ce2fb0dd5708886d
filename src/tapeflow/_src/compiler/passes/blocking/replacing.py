"""Putting the loops of a chain in the place of its nodes."""

from collections.abc import Mapping, Sequence

from tapeflow._src.compiler.passes.blocking.bounds import all_hold
from tapeflow._src.compiler.passes.blocking.chains import Chain, chain_from, seeds
from tapeflow._src.compiler.passes.blocking.marks import Label
from tapeflow._src.compiler.passes.blocking.picks import with_picks_as_masks
from tapeflow._src.compiler.passes.blocking.planning import (
    Plan,
    Processor,
    has_blocks,
    pays,
    plan_stage,
)
from tapeflow._src.compiler.passes.blocking.stages import Cutting
from tapeflow._src.compiler.passes.blocking.sweeps import by_example, run_stage
from tapeflow._src.compiler.passes.matching import elements, users_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.control_flow.branch import run_branch
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor

FEWEST_ELEMENTS = 1 << 21  # A smaller matrix stays in the cache, and is left to the tiler.


def _totals(cutting: Cutting) -> int:
    """The elements that have to be added up across blocks."""
    exits = [part for stage in cutting.stages for part in stage.exits]
    return sum(elements(part.value) for part in exits if cutting.row not in part.labels)


def _plans(chain: Chain, graph: Graph, processor: Processor) -> list[Plan]:
    """One for each stage, or none if the chain is better left whole."""
    cuttings = [Cutting(chain, row, graph.nodes) for row in chain.pair if row not in chain.whole]
    cuttings = [cutting for cutting in cuttings if has_blocks(cutting, processor)]
    if not cuttings:
        return []
    best = min(cuttings, key=lambda cutting: (len(cutting.stages), _totals(cutting)))
    plans = [plan_stage(stage, processor) for stage in best.stages]
    return plans if pays(plans, processor) else []


def _run(plan: Plan, values: Mapping[Symbol, Tensor]) -> dict[Symbol, Tensor]:
    stage, exits = plan.stage, [part.value for part in plan.stage.exits]
    whole = {part.value: values[part.value] for part in stage.inputs}
    # Both arms take these, so that an input is not kept beside its rearranged copy.
    tables = {part: by_example(stage, part, whole[part.value]) for part in stage.inputs}
    quick = run_stage(stage, plan.sweeps, tables)
    known = whole | dict(zip(exits, quick, strict=True))
    if flags := [flag for bounds in plan.bounds for flag in bounds.checks(known)]:
        arms = [lambda: run_stage(stage, plan.without_skipping(), tables), lambda: quick]
        return dict(zip(exits, run_branch(all_hold(flags), arms), strict=True))
    return dict(zip(exits, quick, strict=True))


def _reordered(nodes: Sequence[Node], plans: Sequence[Plan]) -> list[Node]:
    """The nodes, with each exit put off until its whole stage can run, and so what follows it."""
    needs = {
        part.value.node: [x.value for x in plan.stage.inputs]
        for plan in plans
        for part in plan.stage.exits
    }
    last_input = {x for inputs in needs.values() for x in inputs}
    missing = {x for node in nodes for x in node.outputs}
    ordered: list[Node] = []
    waiting: list[Node] = []

    def place(candidates: Sequence[Node], effects_wait: bool) -> list[Node]:
        left = []
        for node in candidates:
            if missing.isdisjoint(needs.get(node, node.inputs)) and not (
                node.effectful and effects_wait
            ):
                ordered.append(node)
                missing.difference_update(node.outputs)
            else:
                left.append(node)
                effects_wait |= node.effectful
        return left

    for node in nodes:
        if place([node], any(other.effectful for other in waiting)):
            waiting.append(node)
        elif not last_input.isdisjoint(node.outputs):
            while len(left := place(waiting, False)) < len(waiting):
                waiting = left
    assert not waiting, "a stage only waits for earlier ones"
    return ordered


def _replaced(graph: Graph, plans: Sequence[Plan]) -> Graph:
    plan_of = {part.value.node: plan for plan in plans for part in plan.stage.exits}
    results: dict[Symbol, Tensor] = {}

    def visit(node: Node, values: Values) -> Tensor | None:
        if node not in plan_of:
            return None
        if node.output not in results:
            results.update(_run(plan_of[node], values))
        return results[node.output]

    ordered = Graph(graph.inputs, _reordered(graph.nodes, plans), graph.outputs, graph.options)
    return rewrite(ordered, visit)


def _block_one(graph: Graph, processor: Processor, may_mask: bool = True) -> Graph | None:
    found = list(seeds(graph.nodes, FEWEST_ELEMENTS))
    users, seen = users_of(graph) if found else {}, set[Symbol]()

    def grown(seed: Node, loose: Label | None = None) -> Chain | None:
        chain, members = chain_from(
            seed, graph.nodes, users, lambda node: processor.cost(node) is not None, loose
        )
        seen.update(members if loose is None else ())
        return chain

    def blocked(chain: Chain) -> Graph | None:
        if len(chain.uncut) == 2:
            return _block_with_masks(graph, chain, processor) if may_mask else None
        plans = _plans(chain, graph, processor)
        return _replaced(graph, plans) if plans else None

    for chain in filter(None, (grown(seed) for seed in found if seed.output not in seen)):
        longer = [grown(chain.seed, label) for label in chain.uncut] if chain.goes_on else []
        for one in filter(None, [*longer, chain]):
            if result := blocked(one):
                return result
    return None


def _block_with_masks(graph: Graph, chain: Chain, processor: Processor) -> Graph | None:
    masked = filter(None, (with_picks_as_masks(graph, chain, label) for label in chain.pair))
    return next(filter(None, (_block_one(one, processor, may_mask=False) for one in masked)), None)


def in_blocks(graph: Graph, processor: Processor) -> Graph:
    """An equivalent graph, with loops in the place of each pairwise matrix that gains by it."""
    if not graph.options.optimize or len(graph.nodes) < 2:
        return graph
    while blocked := _block_one(graph, processor):
        graph = blocked
    return graph
