"""Factoring a large matrix once for all the solves and determinants of a program that read it.

The gradient of a solve is a solve with the adjoint, and that of a determinant needs the inverse.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeflow._src.compiler.passes.matching import made_by, may_fuse, scope_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node, NoParams, Rules, Symbol
from tapeflow._src.ir.primitive import NO_PARAMS, Arrays, Primitive, Types
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import conjugate
from tapeflow._src.primitives.elementwise import select
from tapeflow._src.primitives.solvers import cofactors, determinant, log_determinant, solve
from tapeflow._src.templates.buckets import reaches

_SMALLEST = 33  # Rows. Smaller matrices are factored a vector at a time, for about a copy's cost.


class Eliminate(Primitive[NoParams]):
    """The LU factors of matrices, in a form of native code's own. NaN stands for no factors."""

    name = "eliminate"

    def infer(self, types: Sequence[TensorType], params: NoParams) -> TensorType:
        *leading, n, _ = types[0].dims
        return TensorType(types[0].dtype, (*leading, n + 2, n))

    def reference(self, arrays: Sequence[np.ndarray], params: NoParams) -> Arrays:
        """Runs if a matrix is not regular, which leaves it to the references of the readers."""
        *leading, n, _ = arrays[0].shape
        return np.full((*leading, n + 2, n), np.nan)


class EliminatedParams(NamedTuple):
    routine: Rules[NoParams]
    adjoint: bool  # Whether it is for the adjoint of the first operand.


class Eliminated(Primitive[EliminatedParams]):
    """A solve or a determinant that has the factors of its first operand as one more, the last."""

    name = "eliminated"

    def infer(self, types: Sequence[TensorType], params: EliminatedParams) -> Types:
        return params.routine.infer(types[:-1], NO_PARAMS)

    def reference(self, arrays: Sequence[np.ndarray], params: EliminatedParams) -> Arrays:
        a, *others, _ = arrays
        return params.routine.reference([a.conj().mT if params.adjoint else a, *others], NO_PARAMS)


eliminate, eliminated = Eliminate(), Eliminated()


class _Source(NamedTuple):
    """The matrices whose factors serve a node."""

    matrix: Symbol
    adjoint: bool = False
    replaced: Symbol | None = None  # Which of them the node does not read, as singular ones.


def _adjoint_of(x: Symbol) -> Symbol | None:
    if x.dtype.is_complex:
        if not (flip := made_by(x, conjugate)):
            return None
        x = flip.inputs[0]
    rank, move = len(x.dims), made_by(x, layout.permute)
    swaps = move and tuple(move.params.order) == (*range(rank - 2), rank - 1, rank - 2)
    return move.inputs[0] if move and swaps else None


def _source(node: Node) -> _Source:
    a = node.inputs[0]
    if node.primitive is solve and (base := _adjoint_of(a)) is not None:
        return _Source(base, adjoint=True)
    if choice := made_by(a, select):
        condition, _, base = choice.inputs
        if base.dims == a.dims and all(n == 1 for n in condition.dims[-2:]):
            return _Source(base, replaced=condition)
    return _Source(a)


def _eliminates(node: Node) -> bool:
    if node.primitive is cofactors:
        return len(node.inputs) == 1
    return node.primitive in (solve, determinant, log_determinant)


def share_eliminations(graph: Graph) -> Graph:
    sources = {
        node: _source(node)
        for node in graph.nodes
        if _eliminates(node)
        and may_fuse(scope_of(node))
        and reaches(node.inputs[0].dims[-1], _SMALLEST)
    }
    readers = collections.Counter(source.matrix for source in sources.values())
    chosen = {node: source for node, source in sources.items() if readers[source.matrix] > 1}
    if not chosen or not graph.options.optimize:
        return graph

    def visit(node: Node, values: Values) -> Sequence[Tensor] | None:
        if not (source := chosen.get(node)):
            return None
        operands, matrix = [values[x] for x in node.inputs], values[source.matrix]
        factors = eliminate.bind(matrix)  # Equal calls are merged.
        if source.replaced is not None:
            factors = select(values[source.replaced], math.nan, factors)
        if source.adjoint:
            operands[0] = matrix
        return eliminated.bind_all(
            [*operands, factors], EliminatedParams(node.primitive, source.adjoint)
        )

    return rewrite(graph, visit)
