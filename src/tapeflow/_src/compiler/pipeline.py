"""The order of the passes."""

import math

from tapeflow._src.compiler.passes.algebra import expand_statistics, reassociate
from tapeflow._src.compiler.passes.convolutions import convolve_backwards
from tapeflow._src.compiler.passes.results import permute_in_products
from tapeflow._src.compiler.passes.rewriting import rewrite
from tapeflow._src.compiler.passes.rows import add_rows_in_place
from tapeflow._src.compiler.passes.slices import slice_operands
from tapeflow._src.compiler.passes.sums import merge_sums
from tapeflow._src.compiler.passes.verify import verify
from tapeflow._src.ir.graph import Graph
from tapeflow._src.util.switches import VERIFY


def _has_unused_results(graph: Graph) -> bool:
    several = [node for node in graph.nodes if len(node.outputs) > 1]
    return bool(several) and not graph.used().issuperset(x for n in several for x in n.outputs)


def simplify(graph: Graph) -> Graph:
    """Applies the local rules. Trimming one node's results may leave those of another unused."""
    graph, before = rewrite(graph), math.inf
    while (
        _has_unused_results(graph) and (size := sum(len(n.outputs) for n in graph.nodes)) < before
    ):
        graph, before = rewrite(graph), size
    return graph


def optimize(graph: Graph) -> Graph:
    """An equivalent graph for back ends, in which no primitive has an expansion."""
    later = (
        (
            convolve_backwards,
            slice_operands,
            reassociate,
            merge_sums,
            permute_in_products,
            add_rows_in_place,
        )
        if graph.options.optimize
        else ()
    )
    for step in (simplify, *later, expand_statistics):
        graph = verify(step(graph), graph) if VERIFY else step(graph)
    return graph
