"""The Python values that traced statements hand on, and which of them a graph can stand for."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.convert import default_dtype
from tapeflow._src.ir import arrays
from tapeflow._src.ir.graph import Symbol
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.ops.control_flow.forms import Composite
from tapeflow._src.transforms.autograph.appended import Appended
from tapeflow._src.transforms.autograph.jumps import RESULT
from tapeflow._src.transforms.autograph.places import MISSING, same
from tapeflow._src.util import nest

Values = dict[str, Any]
_PLAIN = int | float | complex | str | bytes | np.ndarray | np.generic


def can_vary(leaf: object) -> bool:
    """Whether a graph can compute a value of this kind."""
    return isinstance(
        leaf, Tensor | VariableBase | Composite | IndexedSlices | numbers.Number | _PLAIN
    )


def is_absent(value: object) -> bool:
    return value is MISSING or value is None


def is_python_scalar(value: object) -> bool:
    return type(value) in (bool, int, float, str)


def is_stale(value: object) -> bool:
    """Whether a nest holds a tensor of a trace that has ended."""
    tensors = (x for leaf in nest.flatten(value) for x in _tensors_in(leaf))
    return any(isinstance(x, Symbol) and not x.trace.open for x in tensors)


def _tensors_in(leaf: object) -> Sequence[object]:
    if isinstance(leaf, IndexedSlices):
        return leaf.values, leaf.indices
    if isinstance(leaf, Appended):
        return leaf.arrays[0]._tensors()
    return leaf._tensors() if isinstance(leaf, Composite) else [leaf]


def plain_type(leaf: object) -> TensorType | None:
    """The type of a tensor, or of the one that a number, a string or an array converts to."""
    if isinstance(leaf, Tensor | VariableBase):
        return leaf.type
    try:
        return (
            TensorType(default_dtype(leaf), np.asarray(leaf).shape)
            if isinstance(leaf, _PLAIN)
            else None
        )
    except (OverflowError, TypeError, ValueError):
        return None


def _leaves_agree(a: object, b: object) -> bool:
    if isinstance(a, Composite | IndexedSlices):
        return type(a) is type(b)
    first, second = plain_type(a), plain_type(b)
    if first is None or second is None or first.dims != second.dims:
        return False
    if isinstance(a, Tensor | VariableBase) == isinstance(b, Tensor | VariableBase):
        return first is second
    plain, typed = (first, second) if isinstance(a, _PLAIN) else (second, first)
    return arrays.converts(plain.dtype, typed.dtype)


def agree(a: object, b: object) -> bool:
    """Whether tensors of fixed types can stand for both nests. Staleness is not looked at."""
    (left, first), (right, second) = nest.split(a), nest.split(b)
    pairs = zip(left, right, strict=False)
    return first == second and all(same(x, y) or _leaves_agree(x, y) for x, y in pairs)


def out_of_scope(reason: str) -> Tensor:
    """A value that raises an error when it is used, for a place that the graph does not carry."""
    with Trace() as trace:
        trace.title = f"a loop or branch {reason}"
        return trace.placeholder(TensorType(default_dtype(0.0), None))


def title(name: str) -> str:
    return "the return value" if name == RESULT else name


def labelled(name: str, value: object) -> tuple[Values, nest.Structure]:
    """The leaves of a value under names that messages can use, and its structure."""
    leaves, structure = nest.split(value)
    labels = (title(name) + "".join(f"[{key!r}]" for key in path) for path in structure.paths())
    return dict(zip(labels, leaves, strict=True)), structure


def described(value: object) -> str:
    if value is MISSING:
        return "undefined"
    return repr(nest.map_structure(lambda x: x.type if isinstance(x, Tensor) else x, value))
