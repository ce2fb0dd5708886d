"""Looking at the nodes around a value, as far as compile scopes allow."""

import collections
from typing import overload

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph, Node, Params, Symbol
from tapeflow._src.ir.primitive import Primitive
from tapeflow._src.ir.protocols import CompileScope
from tapeflow._src.ir.types import Tensor
from tapeflow._src.primitives.arithmetic import bitwise_or, less, less_equal
from tapeflow._src.primitives.constants import constant, size_constant
from tapeflow._src.primitives.elementwise import add, cast
from tapeflow._src.primitives.indexing import GatherParams, gather
from tapeflow._src.primitives.layout import broadcast, full
from tapeflow._src.templates.buckets import typical

# The distinct nodes that read each value, with None for being an output of the graph.
Users = dict[Symbol, list[Node | None]]


def scope_of(node: Node) -> CompileScope | None:
    return node.origin.scope if node.origin else None


def may_fuse(scope: CompileScope | None) -> bool:
    return scope is None or bool(scope.compile)


@overload
def made_by(x: Tensor, primitive: Primitive[Params], /) -> Node[Params] | None: ...
@overload
def made_by(x: Tensor, first: Primitive, second: Primitive, /, *more: Primitive) -> Node | None: ...
def made_by(x: Tensor, *primitives: Primitive) -> Node | None:
    """The node behind `x`, if it is one of `primitives` and a rule may look into it.

    While a graph is being rebuilt, that takes the node to be in the scope of the call at hand.
    """
    if not isinstance(x, Symbol) or (node := x.node) is None or node.primitive not in primitives:
        return None
    if not x.trace.open:
        return node
    origin = x.trace.origin
    return node if scope_of(node) == (origin.scope if origin else None) else None


def uniform_value(x: Symbol) -> np.generic | None:
    """The value that every element of `x` is known to have, or None."""
    node = x.node
    if node and node.primitive is broadcast and made_by(x, broadcast):
        x = node.inputs[0]
        node = x.node
    if node is None or node.primitive is not constant or x.type.size != 1:
        return None
    return node.params.value.array.ravel()[0]


def elements(x: Tensor) -> int:
    """The size of a value, as cost models take it."""
    return typical(x.type.size)


def users_of(graph: Graph) -> Users:
    users: Users = collections.defaultdict(list)
    for node in graph.nodes:
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    for x in dict.fromkeys(graph.outputs):
        users[x].append(None)
    return users


def checked_indices(indices: Tensor, size: int) -> Tensor:
    """The indices as int64, for a rule that drops the scatter which would have checked them."""
    wide, only = cast(indices, dtypes.int64), full((1,), 0, dtypes.int64)
    outside = bitwise_or(less(wide, 0), less_equal(size_constant(size, dtypes.int64), wide))
    # A table of `size` may be too large to make. In this one, any place but 0 fails.
    zeros = gather.bind(only, cast(outside, dtypes.int64), params=GatherParams(0, 0, merged=True))
    return add(wide, zeros)
