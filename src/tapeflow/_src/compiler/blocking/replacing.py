"""Putting the loops of a chain in the place of its nodes."""

import functools
from collections.abc import Mapping, Sequence

from tapeflow._src.compiler.blocking.bounds import all_hold
from tapeflow._src.compiler.blocking.chains import Chain, chain_from
from tapeflow._src.compiler.blocking.marks import Label
from tapeflow._src.compiler.blocking.ordering import reordered
from tapeflow._src.compiler.blocking.planning import (
    Plan,
    has_blocks,
    pays,
    plan_stage,
)
from tapeflow._src.compiler.blocking.processor import Processor
from tapeflow._src.compiler.blocking.seeds import seeds
from tapeflow._src.compiler.blocking.stages import Cutting
from tapeflow._src.compiler.blocking.sweeps import by_example, run_stage
from tapeflow._src.compiler.blocking.untangling.branches import split_at_branch
from tapeflow._src.compiler.blocking.untangling.loops import move_into_loops
from tapeflow._src.compiler.blocking.untangling.matrices import Matrices, sizes_of_matrices
from tapeflow._src.compiler.blocking.untangling.realigning import realign
from tapeflow._src.compiler.passes.matching import elements, users_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.control_flow.branch import branch, run_branch
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor


def _totals(cutting: Cutting) -> int:
    """The elements that have to be added up across blocks."""
    exits = [part for stage in cutting.stages for part in stage.exits]
    return sum(elements(part.value) for part in exits if cutting.row not in part.labels)


def _plans(chain: Chain, graph: Graph, processor: Processor) -> list[Plan]:
    """One for each stage, or none if the chain is better left whole."""
    cuttings = [Cutting(chain, row, graph.nodes) for row in chain.cuttable]
    if not cuttings and chain.loose is None and not chain.goes_on:  # As for sorts along both axes.
        parts = {row: chain.cuttable_part(row, graph.nodes) for row in chain.pair}
        cuttings = [Cutting(part, row, graph.nodes) for row, part in parts.items() if part.exits]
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


def _replaced(graph: Graph, plans: Sequence[Plan]) -> Graph:
    plan_of = {part.value.node: plan for plan in plans for part in plan.stage.exits}
    results: dict[Symbol, Tensor] = {}

    def visit(node: Node, values: Values) -> Tensor | None:
        if node not in plan_of:
            return None
        if node.output not in results:
            results.update(_run(plan_of[node], values))
        return results[node.output]

    needs = {node: [x.value for x in plan.stage.inputs] for node, plan in plan_of.items() if node}
    return rewrite(reordered(graph, needs), visit)


def _block_one(graph: Graph, processor: Processor) -> Graph | None:
    found = list(seeds(graph.nodes))
    users, seen = users_of(graph) if found else {}, set[Symbol]()

    def grown(seed: Node, loose: Label | None = None) -> Chain | None:
        chain, members = chain_from(
            seed, graph.nodes, users, lambda node: processor.cost(node) is not None, loose
        )
        seen.update(members if loose is None else ())
        return chain

    for chain in filter(None, (grown(seed) for seed in found if seed.output not in seen)):
        longer = [grown(chain.seed, label) for label in chain.uncut] if chain.goes_on else []
        for one in filter(None, [*longer, chain]):
            if plans := _plans(one, graph, processor):
                return _replaced(graph, plans)
    return None


def _block_chains(graph: Graph, processor: Processor) -> Graph:
    while blocked := _block_one(graph, processor):
        graph = blocked
    return graph


def _untangled(matrices: Matrices) -> Graph | None:
    """The graph in blocks, after rewrites that make chains of what reads the matrices."""
    processor = matrices.processor
    finish = functools.partial(in_blocks, processor=processor)
    if any(node.primitive is branch for node in matrices.readers):
        return split_at_branch(matrices, finish)
    graph = move_into_loops(matrices, finish)
    graph = graph and realign(matrices.among(graph))
    if not graph or graph is matrices.graph:
        return None
    graph = _block_chains(graph, processor)
    return None if matrices.among(graph).seeds else graph


def in_blocks(graph: Graph, processor: Processor) -> Graph:
    """An equivalent graph, with loops in the place of each pairwise matrix that gains by it."""
    if not graph.options.optimize or len(graph.nodes) < 2:
        return graph
    graph = _block_chains(graph, processor)
    for least in sizes_of_matrices(graph):
        graph = _untangled(Matrices(graph, least, processor)) or graph
    return graph
