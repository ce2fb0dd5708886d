"""Which values a backward pass had better be given than compute again.

A pairwise matrix, such as attention's scores, is not among them: made again, it can be computed in
blocks and never stored.
"""

import math

from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.cumulative import Cumulative
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.reductions import Reduction
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.templates.buckets import typical

# A matrix has so many elements, and so many times those of what it is made from, and each is a sum
# of so few terms.
_LARGE, _EXPANSION, _SHALLOW = 1 << 21, 8, 256


def _size(x: Symbol) -> int:
    return typical(x.type.size)


def _is_vast_product(node: Node) -> bool:
    terms = zip(node.params.left, node.inputs[0].dims, strict=True)
    depth = math.prod(typical(n) for label, n in terms if label not in node.params.out)
    largest = max(map(_size, node.inputs))
    return _size(node.output) >= max(_LARGE, _EXPANSION * largest) and depth <= _SHALLOW


def _joins(node: Node) -> bool:
    """Whether it broadcasts two operands into a matrix, as for pairwise differences."""
    if not isinstance(node.primitive, Elementwise) or len(node.inputs) != 2:
        return False
    if any(not x.dims or x.type is node.output.type for x in node.inputs):
        return False
    return _size(node.output) >= max(_LARGE, _EXPANSION * max(map(_size, node.inputs)))


def _stays_a_matrix(node: Node, source: int) -> bool:
    """For a node that reads one, which is made from `source` elements."""
    kind = node.primitive
    by_rows = kind in (argsort, gather, scatter) or isinstance(kind, Reduction | Cumulative)
    if not (kind.cheap or by_rows) or len(node.outputs) != 1 or not kind.cacheable:
        return False
    return _size(node.output) >= max(_LARGE, _EXPANSION * source)


def costly_values(graph: Graph) -> list[Symbol]:
    """Other than its outputs. What is reduced or cut from a matrix is costly too."""
    results, sources, found = set(graph.outputs), dict[Symbol, int](), list[Symbol]()
    for node in graph.nodes:
        if results.issuperset(node.outputs):
            continue
        kind, read = node.primitive, [sources[x] for x in node.inputs if x in sources]
        if _is_vast_product(node) if kind is contract else _joins(node):
            sources[node.output] = max(map(_size, node.inputs))
        elif read and _stays_a_matrix(node, max(read)):
            sources[node.output] = max(read)
        elif read or not kind.cheap:
            found += [x for x in node.outputs if x not in results]
    return found
