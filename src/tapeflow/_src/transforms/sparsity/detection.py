"""The pattern of a Jacobian, from the graph of its product with a vector.

That graph is linear in the vector, and the derivative rules have already made it, so patterns need
no rule for any curved primitive, and follow custom gradients as they are written.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from tapeflow._src.autodiff.jvp import push_forward
from tapeflow._src.autodiff.linearity import graph_is_linear
from tapeflow._src.autodiff.vjp import pull_back
from tapeflow._src.ir.graph import Graph, Node
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.primitive import Tangents, given
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import Frozen
from tapeflow._src.primitives.elementwise import accumulate
from tapeflow._src.transforms.rules import applied, custom, iterated, unchecked
from tapeflow._src.transforms.sparsity.analysis import Analysis
from tapeflow._src.transforms.sparsity.coloring import Entries
from tapeflow._src.transforms.sparsity.facts import (
    ENTRY_LIMIT,
    FREE,
    ZERO,
    Facts,
    Pool,
    TensorFacts,
    conformed,
    uniform,
)
from tapeflow._src.util.errors import ResourceExhaustedError, ShapeError

_TOO_DENSE = (
    f"finding the pattern of this derivative takes more than {ENTRY_LIMIT:,} entries. It may be "
    "dense, or seem so because indices or a matrix are variables, arguments or float tensors; "
    "close over them as NumPy arrays, or pass `pattern`"
)


def _nodes_in(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.graphs:
            yield from _nodes_in(inner)


def _rules(graph: Graph) -> list[Node]:
    markers = custom, applied, iterated, unchecked
    return [node for node in _nodes_in(graph) if node.primitive in markers]


def may_have_rules(graph: Graph) -> bool:
    """Whether a derivative may be written by hand, and so need not be that of any function."""
    return graph.dynamic or bool(_rules(graph))


def _is_linear_rule(node: Node) -> bool:
    graph = node.params.graph
    if node.primitive is not custom or not isinstance(graph, Graph):
        return False
    first = len(graph.inputs) - node.params.results
    return graph_is_linear(graph, [i >= first for i in range(len(graph.inputs))])


@dataclasses.dataclass(eq=False)
class Function:
    """A graph, as a function from some of its inputs to its first outputs."""

    graph: Graph
    sources: Sequence[TensorType]
    positions: Sequence[int | None]  # Of each source among the inputs, if it is used.
    count: int  # Of the results.
    fixed: Mapping[int, Frozen]  # The inputs that hold indices and masks which cannot change.

    @property
    def key(self) -> Hashable:
        layout = tuple(self.sources), tuple(self.positions), self.count
        return self.graph.structure, layout, tuple(self.fixed.items())

    @functools.cached_property
    def may_have_rules(self) -> bool:
        return may_have_rules(self.graph)

    @property
    def needs_reverse(self) -> bool:
        """Whether a custom gradient may not be linear, so that it has no transpose."""
        return self.graph.has_eager_rule or not all(map(_is_linear_rule, _rules(self.graph)))

    @functools.cached_property
    def results(self) -> list[TensorType]:
        """The types of the results, whose shapes constants may have to decide."""
        types = self.graph.output_types[: self.count]
        if all(t.concrete for t in types):
            return types
        pool = Pool(0)
        found = Analysis(pool).run(self.graph, self._input_facts(pool))
        for i, facts in enumerate(found[: self.count]):
            if not isinstance(facts, TensorFacts) or facts.dims is None:
                raise ShapeError(
                    "a sparse derivative needs results whose shapes follow from those of the "
                    f"arguments, but one is {types[i]}; tf.ensure_shape can state it"
                )
            types[i] = TensorType(types[i].dtype, facts.dims)
        return types

    @property
    def shape(self) -> tuple[int, int]:
        return sum(t.size for t in self.results), sum(t.size for t in self.sources)

    def jvp(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None, seeds: Sequence[Tensor]
    ) -> Tangents:
        """The tangent of each result, from one for each source."""
        tangents: dict[int | None, Tensor] = {}
        for position, seed in zip(self.positions, seeds, strict=True):
            repeats = position is not None and position in tangents
            tangents[position] = accumulate(tangents[position], seed) if repeats else seed
        moved = [tangents.get(i) for i in range(len(inputs))]
        return push_forward(self.graph, inputs, outputs, moved)[: self.count]

    def vjp(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | None, seeds: Sequence[Tensor]
    ) -> Tangents:
        """The cotangent of each source, from one for each result."""
        cotangents = [*seeds, *[None] * (len(self.graph.outputs) - self.count)]
        wanted = [i in self.positions for i in range(len(inputs))]
        found = pull_back(self.graph, inputs, outputs, cotangents, wanted)
        return [None if i is None else found[i] for i in self.positions]

    def _input_facts(self, pool: Pool) -> list[Facts]:
        return [
            TensorFacts.of(pool, self.fixed[i].array) if i in self.fixed else uniform(pool, FREE, t)
            for i, t in enumerate(self.graph.input_types)
        ]

    def entries(self) -> Entries:
        """The entries of the Jacobian that may be nonzero, whatever the inputs that can change."""
        try:
            if self.may_have_rules:  # These are written for reverse mode.
                return self._reached(backwards=True).transposed()
            return self._reached(backwards=False)
        except ResourceExhaustedError:
            raise ResourceExhaustedError(_TOO_DENSE) from None

    def _reached(self, backwards: bool) -> Entries:
        """For each element of a product, the elements of its seed that it depends on."""
        seeds, ends = (self.results, self.sources) if backwards else (self.sources, self.results)
        count, moved = len(self.graph.inputs), list[int]()

        def product(*values: Tensor) -> list[Tensor]:
            found = (self.vjp if backwards else self.jvp)(values[:count], None, values[count:])
            moved.extend(i for i, y in enumerate(found) if y is not None)
            return given(found)

        graph = build(product, [*self.graph.input_types, *seeds])
        *starts, width = itertools.accumulate((t.size for t in seeds), initial=0)
        pool = Pool(width)
        inputs = self._input_facts(pool) + [
            TensorFacts(pool, pool.singletons(start, t.dims), t.dims)
            for start, t in zip(starts, seeds, strict=True)
        ]
        found = dict(zip(moved, Analysis(pool).run(graph, inputs), strict=True))
        sets = [_flat_sets(found.get(i), t) for i, t in enumerate(ends)]
        sizes, members = pool.members(np.concatenate([np.zeros(0, np.int32), *sets]))
        rows = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return Entries(rows, members, (len(sizes), width))


def _flat_sets(facts: Facts | None, like: TensorType) -> np.ndarray:
    facts = facts and conformed(facts, like)
    if isinstance(facts, TensorFacts):
        return facts.sets.ravel()
    return np.full(math.prod(like.dims), ZERO, np.int32)
