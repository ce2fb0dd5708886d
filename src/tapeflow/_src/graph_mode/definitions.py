"""Plain descriptions of operations and functions, under the field names of a GraphDef."""

import collections
import dataclasses
from collections.abc import Mapping

from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.shapes import TensorShape

Attribute = bool | bytes | DType | TensorShape

# The ops whose type is not their own name in camel case.
_TYPES = {
    "add": "AddV2",
    "concat": "ConcatV2",
    "constant": "Const",
    "conv2d": "Conv2D",
    "divide": "RealDiv",
    "gather": "GatherV2",
    "getitem": "StridedSlice",
    "matmul": "MatMul",
    "multiply": "Mul",
    "negative": "Neg",
    "normal": "RandomStandardNormal",
    "reduce_max": "Max",
    "reduce_mean": "Mean",
    "reduce_min": "Min",
    "reduce_prod": "Prod",
    "reduce_sum": "Sum",
    "stack": "Pack",
    "subtract": "Sub",
    "uniform": "RandomUniform",
    "unstack": "Unpack",
}


def op_type(function: str) -> str:
    """The type of the operations that a function of this name makes."""
    words = function.strip("_<>").split("_")
    return _TYPES.get("_".join(words)) or "".join(word[:1].upper() + word[1:] for word in words)


@dataclasses.dataclass(frozen=True)
class AttrValue:
    """A flag in `b`, text in `s`, or a dtype or shape."""

    b: bool = False
    s: bytes = b""
    type: DType | None = None
    shape: TensorShape | None = None


def _wrapped(value: Attribute) -> AttrValue:
    if isinstance(value, bytes):
        return AttrValue(s=value)
    if isinstance(value, DType):
        return AttrValue(type=value)
    if isinstance(value, TensorShape):
        return AttrValue(shape=value)
    return AttrValue(b=value)


def attr_values(attrs: Mapping[str, Attribute]) -> dict[str, AttrValue]:
    """Wraps attributes. As in a protocol buffer, a missing one reads as empty."""
    return collections.defaultdict(AttrValue, {key: _wrapped(x) for key, x in attrs.items()})


@dataclasses.dataclass(frozen=True)
class NodeDef:
    """An operation: its name, its type in `op`, and the names of its inputs."""

    name: str
    op: str
    input: list[str] = dataclasses.field(default_factory=list)
    attr: dict[str, AttrValue] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Signature:
    """The name of a `Defun` function, and the dtypes of its arguments."""

    name: str
    input_types: tuple[DType, ...]


@dataclasses.dataclass(frozen=True)
class FunctionDef:
    """A `Defun` function, with the attributes of its compile scope."""

    signature: Signature
    attr: dict[str, AttrValue]


@dataclasses.dataclass(frozen=True)
class Library:
    """The `Defun` functions that a graph calls."""

    function: list[FunctionDef]


@dataclasses.dataclass(frozen=True)
class GraphDef:
    """A description of a graph. It cannot be serialized or run."""

    node: list[NodeDef]
    library: Library
