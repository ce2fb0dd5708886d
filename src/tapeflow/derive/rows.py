"""Finding the gradients that are zero but for the rows that a lookup read."""

from typing import Any

from tapeflow.core.graph import Symbol
from tapeflow.core.tensor import Tensor
from tapeflow.primitives.constants import constant
from tapeflow.primitives.elementwise import accumulate, identity
from tapeflow.primitives.indexing import scatter
from tapeflow.primitives.layout import broadcast

# Many ops are made of gathers, but users expect IndexedSlices of these alone.
_LOOKUPS = {"gather", "embedding_lookup", "sparse_read"}


def _producer(x: Any) -> Any:
    return x.node if type(x) is Symbol else None


def _is_zero(x: Tensor) -> bool:
    node = _producer(x)
    if node and node.primitive is broadcast:
        node = _producer(node.inputs[0])
    return bool(node) and node.primitive is constant and not node.params["value"].array.any()


def _is_lookup_gradient(node: Any) -> bool:
    adds_rows = node.primitive is scatter and tuple(node.params.values()) == ("add", 0, 0)
    return adds_rows and bool(node.origin) and node.origin.op in _LOOKUPS


def rows_of(gradient: Tensor) -> list[tuple[Tensor, Tensor]] | None:
    """The pairs of values and indices that a staged gradient adds to zeros, if that is all."""
    found, pending = [], [gradient]
    while pending:
        node = _producer(pending.pop())
        if node and node.primitive in (accumulate, identity):
            pending.extend(node.inputs)
        elif node and _is_lookup_gradient(node) and _is_zero(node.inputs[0]):
            found.append((node.inputs[2], node.inputs[1]))
        else:
            return None
    return found
