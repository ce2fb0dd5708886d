"""Doing once the part of a product that depends on its seed alone.

The seeds of a colouring never change. So whatever a function does to its argument by constant
linear maps, such as differences on a grid or gathers along edges, always has the same tangent.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tapeflow._src._native import Executable
from tapeflow._src.batching.vectorize import vectorize
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import Elementwise
from tapeflow._src.primitives.markers import Marker

_MOST_BYTES = 1 << 28  # Of all stored tangents, at their full width.
_VIEWS = layout.reshape, layout.broadcast, layout.slice, layout.permute


def _is_plain(node: Node) -> bool:
    pure = node.primitive.cacheable and not node.effectful and not node.dynamic
    return pure and len(node.outputs) == 1 and not isinstance(node.primitive, Marker)


class Folding:
    """Splits a graph whose first input is the seed, and whose `fixed` inputs have known values.

    `part` gives the values at the cut, which are `stored`, and `rest` takes them as last inputs.
    Those that are quick to compute stay in `rest`, unless it is to `keep_all`.
    """

    def __init__(
        self, graph: Graph, fixed: Mapping[Symbol, np.ndarray], count: int, keep_all: bool
    ) -> None:
        self.fixed, self.count = fixed, count
        seeded, costly = {graph.inputs[0]}, set[Symbol]()
        known, read = {*seeded, *fixed}, dict.fromkeys(graph.outputs)
        for node in graph.nodes:
            if not (_is_plain(node) and known.issuperset(node.inputs)):
                read.update(dict.fromkeys(node.inputs))
                continue
            known.add(node.output)
            if not seeded.isdisjoint(node.inputs):
                seeded.add(node.output)
                # Elementwise work on a seed fuses with what reads it, and is quicker than a load.
                fuses = isinstance(node.primitive, Elementwise) or node.primitive in _VIEWS
                if not fuses or not costly.isdisjoint(node.inputs):
                    costly.add(node.output)
        self.stored = [x for x in read if x in (seeded if keep_all else costly)]
        if count * sum(x.type.bytes for x in self.stored) > _MOST_BYTES:
            self.stored = []
        cut = set(self.stored)
        nodes = [node for node in graph.nodes if cut.isdisjoint(node.outputs)]
        seed = Symbol(graph.inputs[0].type, None) if graph.inputs[0] in cut else graph.inputs[0]
        self.rest = Graph([seed, *graph.inputs[1:], *self.stored], nodes, graph.outputs).pruned()
        self.known = known - seeded
        self._plain = list(filter(_is_plain, graph.nodes))
        self.part = Graph([graph.inputs[0], *fixed], self._plain, self.stored).pruned()

    def constants(self, values: Sequence[Symbol]) -> Graph:
        """The graph from the fixed inputs to some values that are `known`."""
        return Graph(list(self.fixed), self._plain, list(values)).pruned()

    def tables(self, colors: np.ndarray) -> list[Tensor]:
        """Each stored value for all colours, in the narrowest dtype that holds it exactly."""
        if not self.stored:
            return []

        def for_all(*values: Tensor) -> Sequence[Tensor]:
            return vectorize(self.part, values, [True, *[False] * len(self.fixed)], self.count)[0]

        with eagerly():
            seeds = colors == np.arange(self.count)[:, None]
            values = [from_numpy(x) for x in (seeds, *self.fixed.values())]
            found = Executable(build(for_all, [x.type for x in values]))(*values)
            return [from_numpy(narrowed(to_numpy(x))) for x in found]


def narrowed(array: np.ndarray) -> np.ndarray:
    """The same numbers in a smaller dtype, if one holds them exactly."""
    if array.dtype.kind == "f":
        for dtype in (np.int8, np.float32):
            with np.errstate(all="ignore"):
                narrow = array.astype(dtype)
            if narrow.itemsize < array.itemsize and np.array_equal(narrow, array):
                return narrow
    return array
