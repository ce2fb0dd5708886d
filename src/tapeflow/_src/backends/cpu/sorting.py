"""Sorting as a native instruction, which can also stop after the first few of each row."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.backends.cpu import target as targets
from tapeflow._src.backends.cpu.instructions import Instruction, Site, on_host
from tapeflow._src.compiler.passes.matching import users_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.primitive import Arrays, Primitive
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.sorting import SortParams, argsort

_LONGEST_ROW = 2**32 - 1  # Native code keeps positions in 32 bits.


class FirstSortedParams(NamedTuple):
    descending: bool
    kept: int


class FirstSorted(Primitive[FirstSortedParams]):
    """The first `kept` positions of each row of `argsort`. Only this back end makes it."""

    name = "first_sorted"
    differentiable = False
    size_fields = ("kept",)

    def infer(self, types: Sequence[TensorType], params: FirstSortedParams) -> TensorType:
        return TensorType(dtypes.int64, (*types[0].dims[:-1], params.kept))

    def reference(self, arrays: Sequence[np.ndarray], params: FirstSortedParams) -> Arrays:
        order = argsort.reference(arrays, SortParams(params.descending))
        return np.asarray(order)[..., : params.kept]


first_sorted = FirstSorted()


def _takes_first_of_rows(node: Node | None) -> bool:
    if node is None or node.primitive is not layout.slice:
        return False
    return node.params.starts[-1] == 0 and node.params.steps[-1] == 1


def shorten_sorts(graph: Graph) -> Graph:
    """Selects in place of sorting where only the start of the order is read, as by `top_k`."""
    sorts = [node for node in graph.nodes if node.primitive is argsort]
    if not sorts:
        return graph
    users = users_of(graph)
    readers = [users[node.output] for node in sorts]
    chosen = {nodes[0] for nodes in readers if len(nodes) == 1 and _takes_first_of_rows(nodes[0])}

    def visit(node: Node, values: Values) -> Tensor | None:
        if node not in chosen or not (sort := node.inputs[0].node):
            return None
        params = FirstSortedParams(sort.params.descending, node.params.dims[-1])
        return layout.slice(first_sorted.bind(values[sort.inputs[0]], params=params), *node.params)

    return rewrite(graph, visit) if chosen else graph


def sort_instruction(site: Site) -> Instruction:
    x, dtype = site.node.inputs[0], site.node.inputs[0].dtype
    if dtype is dtypes.string or x.dims[-1] > _LONGEST_ROW:
        return on_host(site)
    infinity = np.array(np.inf, dtype.numpy).tobytes() if dtype.is_floating else b""
    sizes = math.prod(x.dims[:-1]), x.dims[-1], site.node.output.dims[-1]
    order = dtype.kind, int.from_bytes(infinity, sys.byteorder), site.node.params.descending
    name, width = f"argsort{8 * dtype.size}", targets.current().vector_bytes
    return name, site.inputs[0], site.results[0], *sizes, *order, width
