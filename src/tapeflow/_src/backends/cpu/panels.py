"""Packing a weight once for a loop, whose products would otherwise pack it at every step.

A matrix is cut into panels as wide as a tile, each contiguous. The native product recognizes such
strides and reads the panels where they lie.
"""

import functools
from collections.abc import Sequence

from tapeflow._src.backends.cpu.gemm import FEWEST_READS, panel_width
from tapeflow._src.backends.cpu.target import Target
from tapeflow._src.compiler.passes.matching import elements, may_fuse, scope_of
from tapeflow._src.control_flow.hoisting import rebuilt
from tapeflow._src.control_flow.loop import LoopParams, loop
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.interpreter import attributed_to, build, replay_node
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.contraction import ContractParams, contract
from tapeflow._src.primitives.layout import permute, reshape
from tapeflow._src.templates.buckets import typical

_MOST_BYTES = 64 << 20  # Of the copies for one loop.


def _width(product: Node[ContractParams], side: int, target: Target) -> int | None:
    """Of the panels for one operand, if it is a matrix whose rows run along the result's."""
    x, y, labels = product.inputs[side], product.output, product.params
    own, other = (labels.right, labels.left) if side else (labels.left, labels.right)
    if x.dtype not in (dtypes.float32, dtypes.float64) or len(own) != 2:
        return None
    if own[0] in labels.out or own[1] in other or own[1] != labels.out[-1]:
        return None
    depth, columns = x.dims
    return panel_width(elements(y) // typical(columns), columns, depth, x.dtype, target)


def _chosen(node: Node[LoopParams], target: Target) -> dict[Node, tuple[int, int]]:
    """The products in a loop that gain by panels, with the side of the weight and their width."""
    body, signature = node.params
    if signature.length is not None and typical(signature.length) < FEWEST_READS:
        return {}
    constants, found, room = set(body.inputs[signature.varying :]), {}, _MOST_BYTES
    for product in body.nodes:
        if product.primitive is not contract or not may_fuse(scope_of(product)):
            continue
        for side, x in enumerate(product.inputs):
            width = _width(product, side, target) if x in constants else None
            if width and typical(x.type.bytes) <= room:
                found[product] = side, width
                room -= typical(x.type.bytes)
    return found


def _product(
    chosen: dict[Node, tuple[int, int]],
    positions: dict[Symbol, int],
    node: Node[ContractParams],
    factors: list[Tensor],
    packed: Sequence[Tensor],
) -> Tensor:
    side, (left, right, out) = chosen[node][0], node.params
    labels: list[tuple[int | str, ...]] = [left, right]
    factors[side] = packed[positions[node.inputs[side]]]
    labels[side] = "panel", *labels[side]
    result = contract(factors[0], factors[1], labels[0], labels[1], (*out[:-1], "panel", out[-1]))
    return reshape(result, node.output.dims)


def _with_panels(
    node: Node[LoopParams], chosen: dict[Node, tuple[int, int]], inputs: list[Tensor]
) -> Sequence[Tensor]:
    body, signature = node.params
    widths = {product.inputs[side]: width for product, (side, width) in chosen.items()}
    given, packed = dict(zip(body.inputs, inputs, strict=True)), []
    for x, width in widths.items():
        depth, columns = x.dims
        pieces = reshape(given[x], (depth, columns // width, width))
        packed.append(permute(pieces, (1, 0, 2)))
    replace = functools.partial(_product, chosen, {x: i for i, x in enumerate(widths)})
    body = rebuilt(body, chosen, replace, body.outputs, packed)
    return loop.bind_all([*inputs, *packed], LoopParams(body, signature))


def pack_for_loops(graph: Graph, target: Target) -> Graph:
    loops = [n for n in graph.nodes if n.primitive is loop and may_fuse(scope_of(n))]
    plans = {node: chosen for node in loops if (chosen := _chosen(node, target))}
    if not plans or not graph.options.optimize:
        return graph

    def repeated(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if node not in plans:
                replay_node(node, values)
                continue
            with attributed_to(node):
                results = _with_panels(node, plans[node], [values[x] for x in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return [values[x] for x in graph.outputs]

    return build(repeated, graph.input_types, graph.options)
