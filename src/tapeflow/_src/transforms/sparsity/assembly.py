"""Assembling the entries of a Jacobian from its local slopes, as finite element codes do.

Many products have three stages: constant linear maps of the seed, elementwise work that depends on
the point, and constant linear maps again. Each entry is then a constant plus a few multiples of the
slopes of the middle stage. Those multiples are found once, and a call only adds up nonzero terms,
whatever the number of colours.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.graph import Graph, Node, Rules, Symbol
from tapeflow._src.ir.interpreter import interpret, replay
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul_no_nan, neg, sub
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
_MOST_PAIRS = 64  # Of a result of the middle stage and an operand that it depends on.


class _Terms(NamedTuple):
    """Entry `targets[i]` gets `weights[i]` times element `sources[i]` of a slope."""

    slope: Graph  # From the product's inputs, and then the operands of the middle stage.
    operand: int  # The one that the slope is taken in.
    sources: Tensor
    weights: Tensor
    targets: Tensor | None  # None if there is one term for each entry, in order.


@dataclasses.dataclass
class Assembly:
    """The entries, as a function of the inputs of the product's graph."""

    constant: Tensor
    terms: list[_Terms]
    output: Symbol

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        dtype = self.output.dtype
        total = cast(self.constant, dtype)
        for slope, operand, sources, weights, targets in self.terms:
            operands = enumerate(slope.inputs[len(inputs) :])
            units = [layout.full(x.dims, i == operand, x.dtype) for i, x in operands]
            (found,) = replay(slope, [*inputs, *units])
            picked = gather(layout.reshape(cast(found, dtype), [found.type.size]), sources)
            parts = mul_no_nan(picked, cast(weights, dtype))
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


def _moves(
    node: Node, position: int, folding: Folding
) -> tuple[np.ndarray, np.ndarray, int] | None:
    """For a constant linear node: which elements of its result get which of one operand, and the
    sign. Its other operands are tangents too, or zeros."""
    primitive, x, y = node.primitive, node.inputs[position], node.outputs[0]
    if position < len(_SIGNS.get(primitive, ())):
        sources = np.broadcast_to(numbered(x.dims), y.dims)
        return numbered(y.dims), sources, _SIGNS[primitive][position]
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
    (index,) = interpret(folding.constants([node.inputs[1]]), list(folding.fixed.values()))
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
        if y in middle and not (splits and len(middle[y]) > 1):
            continue
        for position, x in enumerate(node.inputs):
            if x not in moving:
                continue
            if (moves := _moves(node, position, folding)) is None:
                return None
            targets, sources = np.ravel(moves[0]), np.ravel(moves[1])
            entries = np.full(len(targets), float(moves[2])), (targets, sources)
            part = matrices[y] @ scipy.sparse.csr_array(entries, (y.type.size, x.type.size))
            matrices[x] = matrices[x] + part if x in matrices else part
            work += 0 if splits else x.type.size
        del matrices[y]
    return (matrices, work) if middle.keys() >= matrices.keys() else None


def _laid_out(
    sources: np.ndarray, weights: np.ndarray, targets: np.ndarray, entries: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tensors of some terms. Given the number of `entries`, it may fill in terms that are zero,
    so that the pass which writes the constants adds these too."""
    weights = narrowed(weights)
    if entries is None or len(targets) * _PER_LINE < entries or not np.diff(targets).all():
        return from_numpy(indices(sources)), from_numpy(weights), from_numpy(indices(targets))
    all_sources, all_weights = np.zeros(entries, np.int32), np.zeros(entries, weights.dtype)
    all_sources[targets], all_weights[targets] = sources, weights
    return from_numpy(all_sources), from_numpy(all_weights), None


def plan_assembly(folding: Folding, colors: np.ndarray, places: np.ndarray) -> Assembly | None:
    """Finds the terms of the entries at `places`, if the product has that form and it pays.

    The product must be linear in its seed, and `folding` must store all that it reads of that.
    """
    graph, middle = folding.rest, _middle(folding)
    if graph.dynamic or graph.effectful or not folding.stored:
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
    constant, terms = np.zeros(len(places)), list[_Terms]()
    budget = (len(places) + folding.count * work) // _TERM_COST
    for y, matrix in matrices.items():
        if np.diff(matrix.indptr)[row].sum() > 16 * budget:
            return None
        reads = matrix[row].tocoo()
        for operand in sorted(middle[y]):
            weights = reads.data * tables[operand][color[reads.row], reads.col]
            if y is folding.stored[operand]:
                constant += np.bincount(reads.row, weights, len(places))
                continue
            kept = np.flatnonzero(weights)
            if (budget := budget - len(kept)) < 0:
                return None
            arrays = reads.col[kept], weights[kept], reads.row[kept]
            if len(kept):
                tensors = _laid_out(*arrays, None if terms else len(places))
                terms.append(_Terms(graph.pruned([y]), operand, *tensors))
    return Assembly(from_numpy(narrowed(constant)), terms, output)
