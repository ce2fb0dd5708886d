"""The pairwise matrices that are still stored once the chains are in blocks."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tapeflow._src.compiler.blocking.chains import pair_of
from tapeflow._src.compiler.blocking.planning import HUGE_BYTES, VAST
from tapeflow._src.compiler.blocking.processor import Processor
from tapeflow._src.compiler.blocking.seeds import FEW, operand_size, seeds
from tapeflow._src.compiler.passes.matching import elements, may_fuse, scope_of
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor, is_list
from tapeflow._src.templates.buckets import typical

Finish = Callable[[Graph], Graph]  # Puts the chains of an inner graph in blocks.
_GROWTH = 4  # An ordinary value, such as a hidden layer, may be so many times a seed's operand.


def _vast_seeds(graph: Graph, fewest: int = 0) -> Iterator[Node]:
    for seed in seeds(graph.nodes, fewest):
        vast = elements(seed.output) >= VAST * operand_size(seed)
        if vast or typical(seed.output.type.bytes) >= HUGE_BYTES:
            yield seed


def sizes_of_matrices(graph: Graph) -> list[int]:
    """For each size of vast matrix, the fewest elements of a value that counts as such a one."""
    found = set()
    for seed in _vast_seeds(graph):
        if pair := pair_of(seed):
            square = math.prod(typical(seed.output.dims[axis]) for axis in pair)
            operand = operand_size(seed)
            between = min(operand * _GROWTH, math.isqrt(operand * elements(seed.output)))
            found.add(max(square // FEW, between))
    return sorted(found, reverse=True)


class Matrices:
    """The values of `least` elements or more that stem from vast seeds and are not returned."""

    def __init__(self, graph: Graph, least: int, processor: Processor) -> None:
        self.graph, self.least, self.processor = graph, least, processor
        returned = set(filter(self.is_large, graph.outputs))
        for node in reversed(graph.nodes):
            if not node.graphs and not returned.isdisjoint(node.outputs):
                returned.update(filter(self.is_large, node.inputs))
        self.seeds = [seed for seed in _vast_seeds(graph, least) if seed.output not in returned]
        self.values, self.readers = self.following(seed.output for seed in self.seeds)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Those that read the matrices, or make them or the large values that they meet."""
        operands = [x for node in self.readers for x in node.inputs if self.is_large(x)]
        return list(dict.fromkeys([*self.recipe(operands).nodes, *self.readers]))

    def among(self, graph: Graph) -> "Matrices":
        return self if graph is self.graph else Matrices(graph, self.least, self.processor)

    def is_large(self, x: Tensor) -> bool:
        return not is_list(x.type) and elements(x) >= self.least

    def can_repeat(self, node: Node) -> bool:
        plain = len(node.outputs) == 1 and not node.effectful and not node.graphs
        return plain and may_fuse(scope_of(node)) and self.processor.cost(node) is not None

    def following(self, sources: Iterable[Symbol]) -> tuple[set[Symbol], list[Node]]:
        """The sources with the large values made of them, and the nodes that read those."""
        values, readers = set(sources), []
        for node in self.graph.nodes:
            if not values.isdisjoint(node.inputs):
                readers.append(node)
                values.update(filter(self.is_large, node.outputs))
        return values, readers

    def recipe(self, results: Sequence[Symbol]) -> Graph:
        """What makes the results, from small values and those that cannot be made again."""
        wanted, nodes = set(results), []
        for node in reversed(self.graph.nodes):
            if not wanted.isdisjoint(node.outputs) and self.can_repeat(node):
                nodes.append(node)
                wanted.update(filter(self.is_large, node.inputs))
        nodes.reverse()
        made, read = {node.output for node in nodes}, [x for node in nodes for x in node.inputs]
        leaves = [x for x in dict.fromkeys([*read, *results]) if x not in made]
        return Graph(leaves, nodes, list(results))
