"""Reducing a batch of products before they are reshaped or joined, so that the algebra sees them.

The gradients of a weight that the model splits or reshapes are such a batch. The reductions are
those of clipping: over all of each example, or over the examples.
"""

import functools
from collections.abc import Sequence

from tapeflow._src.compiler.passes.factors import labelled, underlying
from tapeflow._src.compiler.passes.matching import made_by, may_fuse, scope_of
from tapeflow._src.compiler.passes.networks import additions_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import div, mul
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.layout import concat, insert_axes, permute, reshape
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.statistics import norm

_MAX_DEPTH = 8  # Nodes between a reduction and the products.


def _whole_operand(node: Node) -> Symbol | None:
    """The operand of an elementwise node, if the others have one element for each example."""
    dims = node.output.dims
    one_each = (dims[0], *[1] * (len(dims) - 1))
    whole = {x for x in node.inputs if x.dims and x.dims != one_each}
    return whole.pop() if len(whole) == 1 and next(iter(whole)).dims == dims else None


def _sources(node: Node) -> Sequence[Symbol]:
    """What a node takes its elements from, if it keeps each example's apart, on the first axis."""
    if node.primitive is reshape:
        keeps = node.inputs[0].dims[:1] == node.output.dims[:1] and len(node.inputs[0].dims) > 1
    elif node.primitive is permute:
        keeps = node.params.order[0] == 0
    elif node.primitive is concat:
        keeps = node.params.axis != 0
    else:
        source = _whole_operand(node)
        return [] if source is None else [source]
    return node.inputs if keeps else []


def _step(x: Tensor, root: Node) -> Node | None:
    node = made_by(x, reshape, permute, concat, cast, mul, div, select)
    return node if node and scope_of(node) == scope_of(root) else None


def _is_products(x: Tensor) -> bool:
    """Whether the algebra can open `x`. A long sum of like products is merged before it looks."""
    node = made_by(underlying(labelled(x, range(len(x.dims)))).tensor, add)
    return any(additions_of(y) is not None for y in (x, *(node.inputs if node else ())))


def _hides_products(x: Tensor, root: Node, depth: int = 0, hidden: bool = False) -> bool:
    """Whether `x` is made from products by a join, or by a reshape that is no relabelling."""
    if hidden and _is_products(x):
        return True
    if not (node := _step(x, root)) or depth == _MAX_DEPTH:
        return False
    regroups = underlying(labelled(x, range(len(x.dims)))).tensor is x
    hidden = hidden or (node.primitive in (reshape, concat) and regroups)
    return any(_hides_products(y, root, depth + 1, hidden) for y in _sources(node))


def _is_candidate(node: Node) -> bool:
    if node.primitive not in (reduce_sum, norm) or not may_fuse(scope_of(node)):
        return False
    (x,), axes = node.inputs, node.params.axes
    rank = len(x.dims)
    clips = axes == tuple(range(1, rank)) or (axes == (0,) and node.primitive is reduce_sum)
    # The parts of a narrow sum would each be rounded.
    wide = node.output.dtype in (dtypes.float32, dtypes.float64)
    return rank > 1 and clips and wide and _hides_products(x, node)


def _applied(node: Node, x: Tensor, values: Values) -> Tensor:
    """An elementwise node, on a piece of its whole operand."""
    whole, one_each = _whole_operand(node), (x.dims[0], *[1] * (len(x.dims) - 1))

    def operand(y: Symbol) -> Tensor:
        if y is whole:
            return x
        return reshape(values[y], one_each) if y.dims else values[y]

    return node.primitive.bind(*map(operand, node.inputs), params=node.params)


def _reduced(root: Node, x: Symbol, later: list[Node], values: Values) -> Tensor:
    """The reduction of `x`, after the elementwise nodes in `later`."""
    across, node = root.params.axes == (0,), _step(x, root)
    if not node or not _hides_products(x, root):
        piece = functools.reduce(lambda y, step: _applied(step, y, values), later, values[x])
        reduction = norm if root.primitive is norm else reduce_sum
        return reduction(piece, [0] if across else range(1, len(x.dims)))
    if node.primitive not in (reshape, permute, concat):
        return _reduced(root, _sources(node)[0], [node, *later], values)
    parts = [_reduced(root, y, later, values) for y in node.inputs]
    if across:
        return _laid_out(node, parts)
    if root.primitive is norm and len(parts) > 1:
        return norm(concat([insert_axes(part, [0]) for part in parts], 0), [0])
    return functools.reduce(add, parts)


def _laid_out(node: Node, parts: list[Tensor]) -> Tensor:
    """What a layout node makes of operands that have lost their first axis."""
    if node.primitive is concat:
        return concat(parts, node.params.axis - 1)
    if node.primitive is permute:
        return permute(parts[0], [axis - 1 for axis in node.params.order[1:]])
    return reshape(parts[0], node.output.dims[1:])


def reduce_pieces(graph: Graph) -> Graph:
    """Moves each such reduction before the reshapes and joins that hide its products."""
    roots = set(filter(_is_candidate, graph.nodes))

    def visit(node: Node, values: Values) -> Tensor | None:
        return _reduced(node, node.inputs[0], [], values) if node in roots else None

    return rewrite(graph, visit) if roots else graph
