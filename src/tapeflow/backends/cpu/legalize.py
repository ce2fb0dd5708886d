"""What the CPU's kernels can do, and the rewrites that bring a graph within it."""

from typing import Any

from tapeflow.backends.cpu import operations
from tapeflow.compiler.factors import aligned, operands_of, volume
from tapeflow.compiler.lowering import LOWERINGS, REDUCTIONS
from tapeflow.compiler.rewriting import rewrite
from tapeflow.compiler.storage import is_pointwise
from tapeflow.core import dtypes
from tapeflow.core.graph import Graph, Node, Symbol
from tapeflow.primitives import layout
from tapeflow.primitives.arithmetic import mul
from tapeflow.primitives.constants import constant
from tapeflow.primitives.contraction import contract
from tapeflow.primitives.elementwise import Elementwise, cast
from tapeflow.primitives.indexing import gather, scatter
from tapeflow.primitives.reductions import reduce_sum
from tapeflow.primitives.windows import overlap_add

_SMALLEST_TILED = (
    256  # Multiply-adds in one matrix product. Below this, setting up tiles dominates.
)


def kernel_cost(node: Node) -> int | None:
    """The cost of a node inside a kernel, or None if it has to run outside."""
    primitive = node.primitive
    if primitive in (layout.reshape, constant):  # These only name a buffer.
        return 0
    if not all(operations.supports(x.dtype) for x in (*node.inputs, *node.outputs)):
        return None
    if isinstance(primitive, Elementwise):
        return operations.cost(primitive, node.inputs[-1].dtype)
    if primitive in (gather, scatter) and node.inputs[1].type.size and not node.inputs[0].type.size:
        return None  # No element is touched, but the indices must still be checked.
    return 0 if is_pointwise(node) or primitive in LOWERINGS else None


def _suits_tiles(node: Node) -> bool:
    a, b = operands_of(node.inputs[0], node.inputs[1], node.params)
    sizes, out = a.sizes | b.sizes, set(node.params["out"])
    rows, columns = (volume(set(x.labels) - set(y.labels), sizes) for x, y in ((a, b), (b, a)))
    depth = volume(set(sizes) - out, sizes)
    large = min(rows, columns, depth) > 1 and max(rows, columns) >= 4
    return large and rows * columns * depth >= _SMALLEST_TILED and node.output.dtype.is_floating


def _as_loop(x: Any, y: Any, params: dict[str, Any]) -> Any:
    """A contraction as a product and a sum, which fuse with their neighbours."""
    a, b = operands_of(x, y, params)
    out = params["out"]
    labels = list(dict.fromkeys([*out, *params["left"]]))
    return reduce_sum(mul(aligned(a, labels), aligned(b, labels)), range(len(out), len(labels)))


def _accumulates_narrow(node: Node) -> bool:
    summing = node.primitive in (contract, overlap_add) or node.primitive in REDUCTIONS
    return summing and node.output.dtype in (dtypes.float16, dtypes.bfloat16)


def _needs_loop(node: Node) -> bool:
    return (
        node.primitive is contract
        and operations.supports(node.output.dtype)
        and not _suits_tiles(node)
    )


def _widen(node: Node, values: dict[Symbol, Any]) -> Any:
    if not _accumulates_narrow(node):
        return None
    wide = [cast(values[x], dtypes.float32) for x in node.inputs]
    return cast(node.primitive.bind(*wide, **node.params), node.output.dtype)


def _untile(node: Node, values: dict[Symbol, Any]) -> Any:
    if not _needs_loop(node):
        return None
    return _as_loop(values[node.inputs[0]], values[node.inputs[1]], node.params)


def legalize(graph: Graph) -> Graph:
    for applies, visit in ((_accumulates_narrow, _widen), (_needs_loop, _untile)):
        if any(map(applies, graph.nodes)):
            graph = rewrite(graph, visit)
    return graph
