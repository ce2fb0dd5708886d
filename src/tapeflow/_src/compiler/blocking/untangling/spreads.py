"""A product or a sum of a matrix that was spread out among zeros.

That is the cotangent of a slice or a gather, such as of logits without their last token. The gaps
add nothing, so the other operands are narrowed instead, and only the small result is spread.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tapeflow._src.compiler.blocking.excerpts import Excerpt
from tapeflow._src.compiler.blocking.marks import Mark, Part, follow
from tapeflow._src.compiler.blocking.untangling.matrices import Matrices
from tapeflow._src.compiler.blocking.untangling.moves import progression, remade
from tapeflow._src.compiler.passes.matching import checked_indices, uniform_value
from tapeflow._src.compiler.passes.rewriting import Values
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.primitive import given
from tapeflow._src.ir.sizes import replace
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import (
    div,
    mul,
    mul_no_nan,
    neg,
)
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import scatter
from tapeflow._src.primitives.reductions import reduce_sum

_Path = list[tuple[Node, int]]  # Nodes in order, each with the place at which it reads the last.
_LONGEST_PATH = 8


class _Term(NamedTuple):
    spread: Node  # A pad or a scatter.
    axis: int
    path: _Path  # From there to the small result.


def _spread_axis(node: Node) -> int | None:
    """The one axis along which a node spreads out its last operand."""
    if node.primitive is scatter:
        plain = node.params.how == "add" and len(node.inputs[1].dims) == 1 and not node.params.batch
        axes = [node.params.axis] if plain else []
    elif node.primitive is layout.pad and node.params.fill == 0:
        sizes = zip(node.inputs[0].dims, node.output.dims, node.params.steps, strict=True)
        axes = [axis for axis, (old, new, step) in enumerate(sizes) if old != new or step != 1]
    else:
        return None
    if len(axes) != 1 or 1 in (node.inputs[-1].dims[axes[0]], node.output.dims[axes[0]]):
        return None
    return axes[0]


def _factors(node: Node) -> Sequence[int]:
    """The places of the operands in each of which it is linear."""
    if not node.output.dtype.is_floating:
        return ()
    if node.primitive in (mul, mul_no_nan, contract):
        return 0, 1
    return (
        [0]
        if node.primitive in (layout.reshape, layout.permute, neg, div, cast, reduce_sum)
        else []
    )


def _terms(matrices: Matrices, x: Symbol, path: _Path) -> list[_Term]:
    """The spreads whose sum is `x`, or none if it is no such sum. `path` leads on from it."""
    node = x.node
    if not node or not matrices.is_large(x) or not matrices.can_repeat(node):
        return []
    if (axis := _spread_axis(node)) is not None:
        own = [_Term(node, axis, path)]
        if node.primitive is not scatter or uniform_value(node.inputs[0]) == 0:
            return own
        return (earlier := _terms(matrices, node.inputs[0], path)) and earlier + own
    if node.primitive is add and all(y.type is x.type for y in node.inputs):
        first, second = node.inputs
        left = _terms(matrices, first, path)
        return left and (right := _terms(matrices, second, path)) and left + right
    return _terms_of_factor(matrices, node, path)


def _terms_of_factor(matrices: Matrices, node: Node, path: _Path) -> list[_Term]:
    places = _factors(node) if len(path) < _LONGEST_PATH else ()
    found = (_terms(matrices, node.inputs[i], [(node, i), *path]) for i in places)
    return next(filter(None, found), [])


def _spread_out(x: Tensor, part: Part, excerpt: Excerpt) -> Tensor:
    """The whole of a part that is zero outside the excerpt `x`."""
    if not part.marks:
        return x
    labels, dims = zip(*part.factors(excerpt.counts), strict=True)
    axis, positions = labels.index(0), excerpt.positions[0]
    x = layout.reshape(x, replace(dims, axis, *positions.dims))
    whole = scatter(layout.full(dims, 0, x.dtype), positions, x, "add", axis)
    return layout.reshape(whole, part.value.dims)


def _narrowed(matrices: Matrices, term: _Term, values: Values) -> Tensor | None:
    spread, axis, path = term
    x, part = values[spread.inputs[-1]], Part(spread.output, (Mark(0, axis, 1),))
    count = spread.output.dims[axis]
    if spread.primitive is scatter:
        positions = checked_indices(values[spread.inputs[1]], count)
    else:
        positions = progression(x.dims[axis], spread.params.starts[axis], spread.params.steps[axis])
    excerpt = Excerpt({0: count}, {0: positions})
    for node, place in path:
        followed = follow(node, place, part, excerpt.counts) if part.marks else None
        if not followed or followed.whole:
            return None
        *parts, part = followed.parts
        operands = [
            x if i == place else remade(matrices, values[other.value], other.marks, excerpt)
            for i, other in enumerate(parts)
        ]
        if any(operand is None for operand in operands):
            return None
        x = excerpt.again(node, part, given(operands))
    return _spread_out(x, part, excerpt)


def without_gaps(matrices: Matrices, node: Node, values: Values) -> Tensor | None:
    """The result of a node that reduces a matrix, if that was spread."""
    terms = _terms_of_factor(matrices, node, [])
    found = given([_narrowed(matrices, term, values) for term in terms])
    return functools.reduce(add, found) if terms and len(found) == len(terms) else None
