"""Assembling the entries of a Jacobian from its local slopes, as finite element codes do.

Many products have three stages: constant linear maps of the seed, elementwise work that depends on
the point, and constant linear maps again. Each entry is then a constant plus a few multiples of the
slopes of the middle stage. Those multiples are found once, and a call only adds up nonzero terms,
whatever the number of colours.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.graph import Graph, Node, Rules, Symbol
from tapeflow._src.ir.interpreter import interpret, replay
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul, mul_no_nan, neg, sub
from tapeflow._src.primitives.elementwise import Elementwise, accumulate, add, cast, identity
from tapeflow._src.primitives.indexing import GatherParams, gather, scatter
from tapeflow._src.primitives.ties import tie
from tapeflow._src.transforms.sparsity.facts import indices
from tapeflow._src.transforms.sparsity.flow import numbered
from tapeflow._src.transforms.sparsity.folding import Folding, narrowed
from tapeflow._src.util.errors import InvalidArgumentError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SIGNS: dict[Rules, tuple[int, ...]] = {
    add: (1, 1),
    accumulate: (1, 1),
    sub: (1, -1),
    neg: (-1,),
    identity: (1,),
    tie: (1,),
}
_TERM_COST = 2  # A term is read and added at two indices, where a product's element is only stored.
_PER_LINE = 8  # Entries in a line of the cache. Adding to one of each costs a pass over them all.
_SCATTER_COST = 3  # Of adding a term at an index, which is serial, over gathering one in vectors.
_MOST_PAIRS = 64  # Of a result of the middle stage and an operand that it depends on.


class _Part(NamedTuple):
    """A multiple of the slope of one result of the middle stage, in one of its operands."""

    result: int
    operand: int
    factor: float


class _Terms(NamedTuple):
    """Entry `targets[i]` gets `weights[i]` times element `sources[i]` of the joined slopes."""

    sources: Tensor
    weights: Tensor | None  # None if all are 1.
    targets: Tensor | None  # None if there is one term for each entry, in order.


@dataclasses.dataclass
class Assembly:
    """The entries, as a function of the inputs of the product's graph."""

    middle: Graph  # From those inputs, and then the operands of the middle stage.
    slopes: list[list[_Part]]  # Each is a sum.
    constant: Tensor
    terms: list[_Terms]
    output: Symbol

    def _joined_slopes(self, inputs: Sequence[Tensor]) -> Tensor:
        """All the slopes in one vector, and a zero for the entries that lack a term."""
        dtype, operands = self.output.dtype, self.middle.inputs[len(inputs) :]

        @functools.cache
        def along(operand: int) -> Sequence[Tensor]:
            units = [layout.full(x.dims, i == operand, x.dtype) for i, x in enumerate(operands)]
            return replay(self.middle, [*inputs, *units])

        def value(part: _Part) -> Tensor:
            found = cast(along(part.operand)[part.result], dtype)
            return mul_no_nan(layout.reshape(found, [found.type.size]), part.factor)

        sums = [functools.reduce(add, map(value, parts)) for parts in self.slopes]
        return layout.concat([*sums, layout.full((1,), 0, dtype)], 0)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        dtype = self.output.dtype
        total, slopes = cast(self.constant, dtype), self._joined_slopes(inputs)
        for sources, weights, targets in self.terms:
            parts = gather(slopes, sources)
            parts = parts if weights is None else mul_no_nan(parts, cast(weights, dtype))
            total = add(total, parts) if targets is None else scatter(total, targets, parts, "add")
        return total


def _middle(folding: Folding) -> dict[Symbol, set[int]]:
    """The values that follow the seeded operands element by element, with those that each reads."""
    found = {x: {i} for i, x in enumerate(folding.stored)}
    moving = set(found)
    for node in folding.rest.nodes:
        if operands := [x for x in node.inputs if x in moving]:
            moving.update(node.outputs)
            local = isinstance(node.primitive, Elementwise) or node.primitive in (
                layout.reshape,
                tie,
            )
            if local and all(x in found and x.type.size == node.output.type.size for x in operands):
                found[node.output] = set().union(*(found[x] for x in operands))
    return found


def _known_value(x: Symbol, folding: Folding) -> np.ndarray:
    (value,) = interpret(folding.constants([x]), list(folding.fixed.values()))
    return np.asarray(value)


def _known_factor(node: Node, folding: Folding) -> np.ndarray | None:
    """What a node multiplies its other operand by, if that is real, finite and always the same."""
    known = [x for x in node.inputs if x in folding.known]
    if node.primitive not in (mul, mul_no_nan) or len(known) != 1 or known[0].dtype.is_complex:
        return None
    factor = _known_value(known[0], folding).astype(np.float64)
    return np.broadcast_to(factor, node.output.dims) if np.isfinite(factor).all() else None


def _moves(
    node: Node, position: int, folding: Folding
) -> tuple[np.ndarray, np.ndarray, np.ndarray | int] | None:
    """For a constant linear node: which elements of its result get which of one operand, and with
    what weight. Its other operands are tangents too, or zeros, or a known factor."""
    primitive, x, y = node.primitive, node.inputs[position], node.outputs[0]
    signs = _SIGNS.get(primitive, ())
    weight = signs[position] if position < len(signs) else _known_factor(node, folding)
    if weight is not None:
        return numbered(y.dims), np.broadcast_to(numbered(x.dims), y.dims), weight
    if isinstance(primitive, layout.Layout):
        marks = [
            numbered(x.dims) + 1 if i == position else np.zeros(z.dims, np.int32)
            for i, z in enumerate(node.inputs)
        ]
        copied = np.ravel(np.asarray(primitive.reference(marks, node.params)))
        return np.flatnonzero(copied), copied[copied > 0] - 1, 1
    if primitive is not scatter or node.params.how != "add" or node.inputs[1] not in folding.known:
        return None
    if position == 0:
        return numbered(y.dims), numbered(y.dims), 1
    index = _known_value(node.inputs[1], folding)
    params = GatherParams(node.params.axis, node.params.batch)
    return np.asarray(gather.reference([numbered(y.dims), index], params)), numbered(x.dims), 1


def _last_stage(
    folding: Folding, middle: Mapping[Symbol, set[int]]
) -> tuple[dict[Symbol, csr_array], int] | None:
    """The matrix from each result of the middle stage to the product, if there are such constant
    matrices, and the elements that the stage would store for each colour."""
    import scipy.sparse  # It is slow to import.

    graph, moving = folding.rest, set(folding.stored)
    for node in graph.nodes:
        moving.update(() if moving.isdisjoint(node.inputs) else node.outputs)
    (output,) = graph.outputs
    matrices, work = (
        {output: scipy.sparse.eye_array(output.type.size, format="csr")},
        output.type.size,
    )
    for node in reversed(graph.nodes):
        y = node.outputs[0]
        if matrices.keys().isdisjoint(node.outputs):
            continue
        # A sum is taken apart where that frees a constant from the slopes beside it.
        splits = node.primitive in _SIGNS or node.primitive is layout.reshape
        splits = splits or _known_factor(node, folding) is not None
        if y in middle and not (splits and len(middle[y]) > 1):
            continue
        for position, x in enumerate(node.inputs):
            if x not in moving:
                continue
            if (moves := _moves(node, position, folding)) is None:
                return None
            targets, sources, weights = map(np.ravel, np.broadcast_arrays(*moves))
            entries = weights.astype(np.float64), (targets, sources)
            part = matrices[y] @ scipy.sparse.csr_array(entries, (y.type.size, x.type.size))
            matrices[x] = matrices[x] + part if x in matrices else part
            work += 0 if splits else x.type.size
        del matrices[y]
    return (matrices, work) if middle.keys() >= matrices.keys() else None


class _Slopes:
    """Collects terms. Slopes whose terms differ only by a factor are added up, and read once."""

    def __init__(self) -> None:
        self.sums: dict[tuple[int, bytes, bytes, bytes], list[_Part]] = {}
        self.size = self.count = 0  # Of the joined slopes, and of the terms.
        self._arrays: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(
        self, part: _Part, size: int, sources: np.ndarray, weights: np.ndarray, targets: np.ndarray
    ) -> None:
        weights = weights / part.factor
        key = size, sources.tobytes(), weights.tobytes(), targets.tobytes()
        if key not in self.sums:
            self._arrays.append((self.size + sources.astype(np.int64), weights, targets))
            self.size, self.count = self.size + size, self.count + len(sources)
        self.sums.setdefault(key, []).append(part)

    def laid_out(self, entries: int) -> list[_Terms]:
        """The first term of every entry, then the second, and so on while most entries have one.

        Those are read in the pass that writes the constants. The rest are scattered after it.
        """
        if not self._arrays:
            return []
        sources, weights, targets = map(np.concatenate, zip(*self._arrays, strict=True))
        terms, share = list[_Terms](), _PER_LINE
        while len(targets):
            reached, first = np.unique(targets, return_index=True)
            if len(reached) * share < entries:
                return [*terms, _terms(sources, weights, targets)]
            all_sources, all_weights = np.full(entries, self.size), np.ones(entries)
            all_sources[reached], all_weights[reached] = sources[first], weights[first]
            terms.append(_terms(all_sources, all_weights, None))
            sources, weights, targets = (np.delete(x, first) for x in (sources, weights, targets))
            share = _SCATTER_COST
        return terms


def _terms(sources: np.ndarray, weights: np.ndarray, targets: np.ndarray | None) -> _Terms:
    return _Terms(
        from_numpy(indices(sources)),
        None if (weights == 1).all() else from_numpy(narrowed(weights)),
        None if targets is None else from_numpy(indices(targets)),
    )


def plan_assembly(folding: Folding, colors: np.ndarray, places: np.ndarray) -> Assembly | None:
    """Finds the terms of the entries at `places`, if the product has that form and it pays.

    The product must be linear in its seed, and `folding` must store all that it reads of that.
    """
    graph, middle = folding.rest, _middle(folding)
    if graph.dynamic or graph.effectful or not folding.stored:
        return None
    if any(x.dtype.is_complex for x in folding.stored):  # One slope cannot serve both its parts.
        return None
    try:
        stage = _last_stage(folding, middle)
    except InvalidArgumentError:  # An index is out of range, as the product will say if it runs.
        return None
    if stage is None or sum(len(middle[y]) for y in stage[0]) > _MOST_PAIRS:
        return None
    (matrices, work), (output,) = stage, graph.outputs
    tables = [to_numpy(x).reshape(folding.count, -1) for x in folding.tables(colors)]
    color, row = np.divmod(places, output.type.size)
    constant, slopes = np.zeros(len(places)), _Slopes()
    budget = (len(places) + folding.count * work) // _TERM_COST
    for result, (y, matrix) in enumerate(matrices.items()):
        if np.diff(matrix.indptr)[row].sum() > 16 * budget:
            return None
        reads = matrix[row].tocoo()
        for operand in sorted(middle[y]):
            weights = reads.data * tables[operand][color[reads.row], reads.col]
            if y is folding.stored[operand]:
                constant += np.bincount(reads.row, weights, len(places))
                continue
            if len(kept := np.flatnonzero(weights)):
                part = _Part(result, operand, float(weights[kept[np.abs(weights[kept]).argmax()]]))
                slopes.add(part, y.type.size, reads.col[kept], weights[kept], reads.row[kept])
            if slopes.count > budget:
                return None
    return Assembly(
        graph.pruned(list(matrices)),
        list(slopes.sums.values()),
        from_numpy(narrowed(constant)),
        slopes.laid_out(len(places)),
        output,
    )
