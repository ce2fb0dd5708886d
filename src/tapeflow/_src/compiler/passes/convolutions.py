"""The gradient of a convolution in its input, as another convolution.

Transposing gives overlap_add(contract(dy, filter)), which stores every window before adding it.
With strides of 1, the same values are the windows of a padded dy contracted with a flipped filter.
That pays unless the padding is a large part of the work, as it is for a small image.
"""

import functools
import math

from tapeflow._src.compiler.passes.factors import (
    Factor,
    aligned,
    contracted,
    labelled,
    operands_of,
    underlying,
)
from tapeflow._src.compiler.passes.factors import volume as volume_of
from tapeflow._src.compiler.passes.matching import made_by, may_fuse, scope_of, users_of
from tapeflow._src.compiler.passes.rewriting import Values, rewrite
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.sizes import Dims
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add
from tapeflow._src.primitives.windows import OverlapParams, overlap_add, windows
from tapeflow._src.templates.buckets import typical

# With fewer input channels than this, the new matmul is too narrow to fill a vector.
_MIN_CHANNELS = 8
_STORING_COST = 16  # Of storing an element of a window and adding it back, in multiply-adds.


def _terms(x: Symbol, depth: int = 3) -> list[Symbol]:
    """The summands of `x`. Higher derivatives add the windows of several products."""
    node = made_by(x, add)
    if not node or not depth or any(y.dims != x.dims for y in node.inputs):
        return [x]
    return [term for y in node.inputs for term in _terms(y, depth - 1)]


def _operands(node: Node[OverlapParams], term: Symbol) -> tuple[Factor, Factor] | None:
    """dy and the filter, labelled by the axes of the windows, if `term` is their product."""
    window = node.params.window
    rank, count = len(node.inputs[0].dims), len(window.sizes)
    factor = underlying(labelled(term, range(rank)))
    inner = made_by(factor.tensor, contract)
    if (
        not inner
        or set(window.strides) != {1}
        or factor.tensor.type.size != node.inputs[0].type.size
    ):
        return None
    names = dict(zip(inner.params.out, factor.axes, strict=True))
    sides = inner.params.left, inner.params.right
    left, right = ([names.get(a, rank + a) for a in side] for side in sides)
    a, b = operands_of(inner.inputs[0], inner.inputs[1], left, right)
    positions, taps = (
        set(range(window.axis, window.stop)),
        set(range(window.stop, window.stop + count)),
    )
    for dy, weights in ((a, b), (b, a)):
        own = set(weights.labels) - set(dy.labels) - taps
        # A depthwise filter has none of its own, and vectors lie along those that it shares.
        channels = own or {a for a in weights.labels if max(taps) < a < rank}
        separate = taps.isdisjoint(dy.labels) and positions.isdisjoint(weights.labels)
        if separate and volume_of(channels, weights.sizes) >= _MIN_CHANNELS:
            return dy, weights
    return None


def _convolved(
    node: Node[OverlapParams], dy: Factor, weights: Factor, dims: Dims, starts: Dims
) -> Tensor:
    """The part of the result of `node` that has shape `dims` and begins at `starts`."""
    window = node.params.window
    count, rank = len(window.sizes), len(node.inputs[0].dims)
    positions, taps = [*range(window.axis, window.stop)], [*range(window.stop, window.stop + count)]
    before = [a for a in dy.labels if a < window.axis]
    after = [a for a in dy.labels if a >= window.stop]
    x = aligned(dy, before + positions + after)
    padded, offsets = list(x.dims), [0] * len(x.dims)
    for i, span in enumerate(window.spans):
        padded[len(before) + i] = dims[window.axis + i] + span - 1
        offsets[len(before) + i] = span - 1 - starts[window.axis + i]
    seen = windows(layout.pad(x, padded, offsets), window._replace(axis=len(before)))
    flipped = layout.reverse(weights.tensor, [i for i, a in enumerate(weights.axes) if a in taps])
    out = [a for a in range(rank) if a not in taps]
    result = contracted(
        labelled(seen, before + positions + taps + after), Factor(flipped, weights.axes), out
    )
    return aligned(result, out)


def _trims_margins(node: Node[OverlapParams], user: Node) -> bool:
    """Whether `user` is a slice that only takes off what padding a convolution's input added."""
    if user.primitive is not layout.slice or set(user.params.steps) != {1}:
        return False
    window, full = node.params.window, node.output.dims
    reach = dict(enumerate(window.spans, window.axis))
    region = enumerate(zip(full, user.params.dims, user.params.starts, strict=True))
    return all(max(start, n - start - kept) < reach.get(i, 1) for i, (n, kept, start) in region)


def _pays(node: Node[OverlapParams], last: Node, operands: list[tuple[Factor, Factor]]) -> bool:
    """Whether multiplying by the zeros around dy costs less than storing the windows would."""
    window = node.params.window
    positions, needed = (
        math.prod(map(typical, x.dims[window.axis : window.stop]))
        for x in (node.inputs[0], last.output)
    )
    rank = len(node.inputs[0].dims)
    depth = sum(volume_of((a for a in dy.labels if a >= rank), dy.sizes) for dy, _ in operands)
    return needed * depth <= positions * (depth + _STORING_COST)


def convolve_backwards(graph: Graph) -> Graph:
    """Replaces each such overlap_add, together with the slice that trims it, if there is one."""
    sums = [n for n in graph.nodes if n.primitive is overlap_add and may_fuse(scope_of(n))]
    users = users_of(graph) if sums else {}
    plans: dict[Node, tuple[Node[OverlapParams], list[tuple[Factor, Factor]]]] = {}
    for node in sums:
        terms = _terms(node.inputs[0])
        operands = [pair for term in terms if (pair := _operands(node, term))]
        if node.inputs[0].type.size and len(operands) == len(terms):
            user, *others = users[node.output]
            last = user if user and not others and _trims_margins(node, user) else node
            if _pays(node, last, operands):
                plans[last] = node, operands

    def visit(last: Node, values: Values) -> Tensor | None:
        if last not in plans:
            return None
        node, operands = plans[last]
        dims = last.output.dims
        starts = last.params.starts if last.primitive is layout.slice else (0,) * len(dims)
        pairs = ([f.rebuilt(values) for f in pair] for pair in operands)
        return functools.reduce(add, [_convolved(node, dy, w, dims, starts) for dy, w in pairs])

    return rewrite(graph, visit) if plans else graph
