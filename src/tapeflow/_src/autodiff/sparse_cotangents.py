"""Finding the gradients that are zero but for the rows that a lookup read."""

from typing import Any

from tapeflow._src._native import Executable
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import accumulate, identity
from tapeflow._src.primitives.indexing import ScatterParams, scatter
from tapeflow._src.primitives.layout import broadcast

# Many ops are made of gathers, but users expect IndexedSlices of these alone.
_LOOKUPS = {"gather", "embedding_lookup", "sparse_read"}


def _producer(x: Any) -> Any:
    return x.node if type(x) is Symbol else None


def _is_zero(x: Tensor) -> bool:
    node = _producer(x)
    if node and node.primitive is broadcast:
        node = _producer(node.inputs[0])
    return bool(node) and node.primitive is constant and not node.params.value.array.any()


def _adds_rows(node: Any) -> bool:
    """Whether a node adds its third input to zeros, at the rows that its second names."""
    if node.primitive is scatter:
        return node.params == ScatterParams("add", axis=0, batch=0) and _is_zero(node.inputs[0])
    if not node.primitive.dynamic or len(node.inputs) != 3 or node.params.pending.static:
        return False
    # The gradient of a lookup that waits for the number of its indices: see what it will do.
    table, indices, values = node.inputs
    if not table.type.concrete or indices.dims is None or len(node.outputs) != 1:
        return False
    dims = tuple(2 if size is UNKNOWN else size for size in indices.dims)
    guess = [TensorType(indices.dtype, dims), TensorType(values.dtype, (*dims, *table.dims[1:]))]
    try:
        graph = build(node.params.pending.function, [table.type, *guess])
    except ValueError:  # It looks along another axis.
        return False
    rows = rows_of(graph.outputs[0]) or []
    return [x.serial for pair in rows for x in pair] == [x.serial for x in graph.inputs[:0:-1]]


def rows_of(gradient: Tensor) -> list[tuple[Tensor, Tensor]] | None:
    """The pairs of values and indices that a staged gradient adds to zeros, if that is all."""
    found, pending = [], [gradient]
    while pending:
        node = _producer(pending.pop())
        if node and node.primitive in (accumulate, identity):
            pending.extend(node.inputs)
        elif node and node.origin and node.origin.op in _LOOKUPS and _adds_rows(node):
            found.append((node.inputs[2], node.inputs[1]))
        else:
            return None
    return found


def is_identity(executable: Executable) -> bool:
    graph = executable.graph
    single = len(graph.inputs) == len(graph.outputs) == 1
    return single and all(node.primitive is identity for node in graph.nodes)
