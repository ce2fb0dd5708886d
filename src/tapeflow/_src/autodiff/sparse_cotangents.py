"""Finding the gradients that are zero but for the rows that a lookup read."""

from tapeflow._src._native import Executable
from tapeflow._src.ir.graph import Node, Symbol
from tapeflow._src.ir.interpreter import build
from tapeflow._src.ir.paths import Path
from tapeflow._src.ir.sizes import compatible
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives.constants import constant
from tapeflow._src.primitives.elementwise import accumulate, identity
from tapeflow._src.primitives.indexing import ScatterParams, scatter
from tapeflow._src.primitives.layout import broadcast
from tapeflow._src.primitives.ties import tie

_LOOKUP_GRADIENT = ScatterParams("add", axis=0, batch=0, lookup=True)


def _producer(x: Tensor) -> Node | None:
    return x.node if type(x) is Symbol else None


def _is_zero(x: Tensor) -> bool:
    node = _producer(x)
    if node and node.primitive is broadcast:
        node = _producer(node.inputs[0])
    return node is not None and node.primitive is constant and not node.params.value.array.any()


def _may_add_rows_later(node: Node) -> bool:
    """Whether a node is deferred, and has the types of a lookup's gradient."""
    if not node.primitive.dynamic or len(node.inputs) != 3 or len(node.outputs) != 1:
        return False
    (table, indices, values), pending = node.inputs, node.params.pending
    if pending.static or pending.eager or node.output.type is not table.type:
        return False
    if not table.type.concrete or is_list(table.type):
        return False
    if not indices.dtype.is_integer or indices.dims is None:
        return False
    rows = (*indices.dims, *table.dims[1:])
    if values.dims is None:
        return True
    return len(values.dims) == len(rows) and all(map(compatible, values.dims, rows))


def _adds_rows(node: Node) -> bool:
    """Whether a node is a lookup's gradient, whose second input names the rows in its third."""
    if node.primitive is scatter:
        return node.params == _LOOKUP_GRADIENT and _is_zero(node.inputs[0])
    if not _may_add_rows_later(node):
        return False
    # The gradient of a lookup waits for the number of its indices: see what this node will do.
    path: Path | None = Path()
    while path and _adds_rows_on(path, node):
        path = path.following()
    return path is None


def _adds_rows_on(path: Path, node: Node) -> bool:
    """Whether a deferred node is a lookup's gradient, for the sizes that take this path."""
    table, indices, _ = node.inputs
    whole, leading = (
        tuple(n if type(n) is int else path.variable() for n in x.dims) for x in (table, indices)
    )
    shapes = whole, leading, (*leading, *whole[1:])
    types = [TensorType(x.dtype, dims) for x, dims in zip(node.inputs, shapes, strict=True)]
    try:
        graph = build(node.params.pending.function, types)
    except (TypeError, ValueError):  # It is another op, which does not take these shapes.
        return False
    rows = [x.serial for pair in rows_of(graph.outputs[0]) or [] for x in pair]
    return path.complete and rows == [x.serial for x in graph.inputs[:0:-1]]


def rows_of(gradient: Tensor) -> list[tuple[Tensor, Tensor]] | None:
    """The pairs of values and indices that a staged gradient adds to zeros, if that is all."""
    found: list[tuple[Tensor, Tensor]] = []
    pending = [gradient]
    while pending:
        node = _producer(pending.pop())
        if node and node.primitive in (accumulate, identity):
            pending.extend(node.inputs)
        elif node and _adds_rows(node):
            found.append((node.inputs[2], node.inputs[1]))
        else:
            return None
    return found


def is_identity(executable: Executable) -> bool:
    """Whether an executable only returns its first input, so that rows can pass through it."""
    graph = (executable.generic or executable).graph
    if len(graph.outputs) != 1:
        return False
    x = graph.outputs[0]
    while x.node and x.node.primitive in (identity, tie):
        x = x.node.inputs[0]
    return x is graph.inputs[0]
