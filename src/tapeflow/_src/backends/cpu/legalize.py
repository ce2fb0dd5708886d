"""What the CPU's kernels can do, and the rewrites that bring a graph within it."""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tapeflow._src.backends.cpu import complex_sums, operations
from tapeflow._src.backends.cpu import target as targets
from tapeflow._src.backends.cpu.cumulative import NATIVE_DTYPES
from tapeflow._src.backends.cpu.eliminations import share_eliminations
from tapeflow._src.backends.cpu.fourier import is_empty_transform, no_transform
from tapeflow._src.backends.cpu.lists import is_itemwise, loop_over_items
from tapeflow._src.backends.cpu.small_products import is_small_product
from tapeflow._src.backends.cpu.sorting import shorten_sorts
from tapeflow._src.compiler.passes.factors import aligned, operands_of, volume
from tapeflow._src.compiler.passes.matching import elements, uniform_value
from tapeflow._src.compiler.passes.rewriting import Values, Visitor, rewrite
from tapeflow._src.compiler.schedule.lowering import LOWERINGS, REDUCTIONS
from tapeflow._src.compiler.schedule.storage import is_pointwise
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node, Options, Symbol
from tapeflow._src.ir.sizes import replace
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.arithmetic import mul
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.contraction import (
    Contract,
    ContractParams,
    contract,
    widening_contract,
)
from tapeflow._src.primitives.cumulative import Cumulative
from tapeflow._src.primitives.elementwise import Elementwise, cast
from tapeflow._src.primitives.gamma import POLYGAMMAS, polygamma
from tapeflow._src.primitives.indexing import Scatter, gather, scatter
from tapeflow._src.primitives.reductions import reduce_sum
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.primitives.windows import overlap_add
from tapeflow._src.templates.buckets import reaches, splits, typical

_SMALLEST_TILED = 256  # Multiply-adds in one matrix product. Below this, setting up dominates.
_SHORTEST_BY_LANE = 64  # Terms in a sum.
# Tiles need copies of the parts of complex operands, which pay only if each is used so many times.
_LEAST_COMPLEX_REUSE = 5
_RUNNING_COST = 16  # Of one step of a running sum, which is not vectorized.
_SORTING_COST = 64  # For each element.
_SUM_PARTS = (4, 2)
_WIDER_FLOATS = {2: dtypes.float32, 4: dtypes.float64}  # By the size of the narrow one.
_PRODUCT_FLOATS = dtypes.float32, dtypes.float64  # Those in which a product's parts may be added.
_LONGEST_CHAIN = 1024  # Of additions in float32, which then lose up to 5e-5.
_SPARSEST = 256  # Elements of a 16-bit table for each one that is added to it, if it is widened.
_SMALLEST_SPLIT = (1 << 18) + 1  # Elements of both operands.


@functools.lru_cache(1024)
def _fits_kernels(value_type: TensorType) -> bool:
    return operations.supports(value_type.dtype) and not is_list(value_type)


@functools.lru_cache(1024)
def _elementwise_cost(primitive: Elementwise, *types: TensorType) -> int | None:
    """Takes the type of the result, and then those of the operands."""
    return operations.cost(primitive, types[-1].dtype) if all(map(_fits_kernels, types)) else None


def kernel_cost(node: Node) -> int | None:
    """The cost of a node inside a kernel, or None if it has to run outside."""
    primitive = node.primitive
    if isinstance(primitive, Elementwise):
        return _elementwise_cost(primitive, node.outputs[0].type, *[x.type for x in node.inputs])
    if primitive in (layout.reshape, constant):  # These only name a buffer.
        return 0
    for x in (*node.inputs, *node.outputs):
        if not _fits_kernels(x.type):
            return None
    if primitive in (gather, scatter) and node.inputs[1].type.size and not node.inputs[0].type.size:
        return None  # No element is touched, but the indices must still be checked.
    return 0 if is_pointwise(node) or primitive in LOWERINGS else None


def cost_in_block(node: Node) -> int | None:
    """Like `kernel_cost`. A block is a program, so it may hold a running sum or a sort."""
    if node.primitive is argsort:
        return _SORTING_COST if _fits_kernels(node.inputs[0].type) else None
    if isinstance(node.primitive, Cumulative):
        native = node.output.dtype.name in NATIVE_DTYPES or _accumulates_narrow(node)
        return _RUNNING_COST if native else None
    return kernel_cost(node)


def _sums_by_lane(node: Node) -> bool:
    """Whether a contraction has one batch label, which is last everywhere and fills vectors."""
    left, right, out = node.params
    target, batch = targets.current(), set(left) & set(right) & set(out)
    if len(batch) != 1 or batch != {left[-1], right[-1], out[-1]} or not target.masks_loads:
        return False
    return typical(node.output.dims[-1]) >= target.lanes(node.output.dtype)


def _suits_tiles(node: Node) -> bool:
    a, b = operands_of(node.inputs[0], node.inputs[1], node.params.left, node.params.right)
    sizes, out = a.sizes | b.sizes, set(node.params.out)
    rows, columns = (volume(set(x.labels) - set(y.labels), sizes) for x, y in ((a, b), (b, a)))
    depth = volume(set(sizes) - out, sizes)
    if node.output.dtype.is_complex and min(rows, columns, depth) < _LEAST_COMPLEX_REUSE:
        return False
    large = min(rows, columns, depth) > 1 and max(rows, columns) >= 4
    # Loops would read both operands again for each row, as for a depthwise filter's gradient.
    large |= _sums_by_lane(node) and max(rows, columns) >= 4 and depth >= _SHORTEST_BY_LANE
    return large and rows * columns * depth >= _SMALLEST_TILED


def _as_loop(x: Any, y: Any, params: ContractParams) -> Any:
    """A contraction as a product and a sum, which fuse with their neighbours."""
    a, b = operands_of(x, y, params.left, params.right)
    out = params.out
    labels = list(dict.fromkeys([*out, *params.left]))
    return reduce_sum(mul(aligned(a, labels), aligned(b, labels)), range(len(out), len(labels)))


def _accumulates_narrow(node: Node) -> bool:
    summing = node.primitive in (contract, overlap_add, *REDUCTIONS)
    summing = summing or isinstance(node.primitive, Cumulative)
    return summing and node.output.dtype in (dtypes.float16, dtypes.bfloat16)


def _needs_loop(node: Node, specialize: bool) -> bool:
    return (
        node.primitive is contract
        and operations.supports(node.output.dtype)
        and not _suits_tiles(node)
        and not (specialize and is_small_product(node))
    )


def _in_wider_dtype(node: Node, values: Values) -> Tensor:
    """Computes a node in the next dtype that kernels sum in. Integers wrap to the same bits."""
    narrow = node.output.dtype
    wide = dtypes.int32 if narrow.is_integer else _WIDER_FLOATS[narrow.size]
    operands = [cast(values[x], wide) if x.dtype is narrow else values[x] for x in node.inputs]
    return cast(node.primitive.bind(*operands, params=node.params), narrow)


def _multiplies_pairs(node: Node) -> bool:
    """Whether the processor's instructions for pairs of bfloat16 suit a product."""
    if node.primitive is not contract or node.output.dtype is not dtypes.bfloat16:
        return False
    tiled = _suits_tiles(node) and not _sums_by_lane(node) and not is_small_product(node)
    return tiled and targets.current().multiplies_bfloat16


def _by_pairs(node: Node, values: Values) -> Tensor:
    product = widening_contract.bind(*(values[x] for x in node.inputs), params=node.params)
    return cast(product, node.output.dtype)


def _is_crowded_scatter(node: Node) -> bool:
    """Whether so many terms meet in each element that adding them in turn would lose digits."""
    if node.primitive is not scatter or node.params.how != "add":
        return False
    table, indices, updates = node.inputs
    if table.dtype in (dtypes.float16, dtypes.bfloat16):
        # These lose digits after a few terms, but a few rows must not cost a copy of the table.
        return elements(indices) > 2 and elements(table) <= _SPARSEST * elements(updates)
    return table.dtype is dtypes.float32 and elements(updates) > _LONGEST_CHAIN * elements(table)


def _is_short_integer_product(node: Node) -> bool:
    """Tiles take 32 bits or more."""
    return (
        node.primitive is contract and node.output.dtype.is_integer and node.output.dtype.size < 4
    )


def _untile(node: Node, values: dict[Symbol, Any]) -> Any:
    return _as_loop(values[node.inputs[0]], values[node.inputs[1]], node.params)


def _long_sum(node: Node) -> tuple[int, int] | None:
    """A summed label and how many parts to cut it in, if the result is too small to share out."""
    if not isinstance(node.primitive, Contract) or node.output.dtype not in _PRODUCT_FLOATS:
        return None
    (x, y), left, right, out = node.inputs, node.params.left, node.params.right, node.params.out
    label = next((a for a in left if a not in out), None)
    if label is None or (set(left) & set(right) & set(out) and not _sums_by_lane(node)):
        return None
    if not reaches(x.type.size + y.type.size, _SMALLEST_SPLIT):
        return None
    room = min(elements(x), elements(y)) // (4 * max(1, elements(node.output)))
    if room < min(_SUM_PARTS):
        return None
    parts = next((n for n in _SUM_PARTS if splits(n, x.dims[left.index(label)])), None)
    return (label, parts) if parts and parts <= room else None


def _split_sum(node: Node, values: dict[Symbol, Any]) -> Any:
    """Sums in parts, so that each thread reads its own share of both operands."""
    if not (found := _long_sum(node)):
        return None
    (label, parts), sides, out = found, (node.params.left, node.params.right), node.params.out
    operands, labels = [], []
    for x, side in zip(node.inputs, sides, strict=True):
        axis = side.index(label)
        dims = replace(x.dims, axis, parts, x.dims[axis] // parts)
        operands.append(layout.reshape(values[x], dims))
        labels.append(replace(side, axis, "part", label))
    assert isinstance(product := node.primitive, Contract)
    return reduce_sum(product(operands[0], operands[1], labels[0], labels[1], ("part", *out)), [0])


def _fix_polygamma_orders(graph: Graph) -> Graph:
    """Kernels have the low orders of polygamma, which are the derivatives of digamma."""

    def visit(node: Node, values: Values) -> Tensor | None:
        order = uniform_value(node.inputs[0]) if node.primitive is polygamma else None
        if order is None or order not in POLYGAMMAS:
            return None
        fixed = POLYGAMMAS[int(order.item())]
        return layout.broadcast(fixed(values[node.inputs[1]]), node.output.dims)

    found = any(node.primitive is polygamma for node in graph.nodes)
    return rewrite(graph, visit) if found else graph


def _rewrites(options: Options) -> list[tuple[Callable[[Node], Any], Visitor]]:
    return [
        (is_itemwise, loop_over_items),
        (_multiplies_pairs, _by_pairs),
        (_accumulates_narrow, _in_wider_dtype),
        (_is_crowded_scatter, _in_wider_dtype),
        (functools.partial(_needs_loop, specialize=options.specialize), _untile),
        (_is_short_integer_product, _in_wider_dtype),
        (complex_sums.is_complex_product, complex_sums.product_by_parts),
        (complex_sums.is_complex_sum, complex_sums.sum_by_parts),
        (is_empty_transform, no_transform),
        (_long_sum, _split_sum),
    ]


def _by_kind(graph: Graph) -> Collection[list[Node]]:
    """The nodes that a rewrite may apply to, in groups that it treats alike."""
    kinds = collections.defaultdict(list)
    for node in graph.nodes:
        if not isinstance(node.primitive, Elementwise):
            params = node.params if isinstance(node.primitive, Contract | Scatter) else None
            types = [x.type for x in (*node.inputs, *node.outputs)]
            kinds[node.primitive, params, *types].append(node)
    return kinds.values()


def _visit_chosen(
    chosen: set[Node], visit: Visitor, node: Node, values: Values
) -> Tensor | Sequence[Tensor] | None:
    return visit(node, values) if node in chosen else None


def legalize(graph: Graph) -> Graph:
    graph = _fix_polygamma_orders(shorten_sorts(share_eliminations(graph)))
    kinds = _by_kind(graph)
    for applies, visit in _rewrites(graph.options):
        if chosen := {node for nodes in kinds if applies(nodes[0]) for node in nodes}:
            graph = rewrite(graph, functools.partial(_visit_chosen, chosen, visit))
            kinds = _by_kind(graph)
    return graph
