"""Writing StableHLO as text."""

import dataclasses
import functools
import itertools
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tapeflow._src.backends.xla import text
from tapeflow._src.compiler.pipeline import simplify
from tapeflow._src.ir import dtypes, sizes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Graph, Node, Params, Rules
from tapeflow._src.ir.interpreter import attributed_to, build
from tapeflow._src.ir.primitive import Primitive, as_list
from tapeflow._src.ir.types import Tensor, TensorType

FLAG = TensorType(dtypes.bool, ())
_NAME = re.compile(r"%\d+")


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    name: str
    type: TensorType
    # The node that it is the result of, with that node's operands, for rules that fuse with it.
    node: Node | None = None
    operands: Sequence["Value"] = ()

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def dims(self) -> tuple[int, ...]:
        return self.type.dims

    def made_by(self, primitive: Primitive[Params]) -> Params | None:
        """The parameters of the node behind this value, if that is a call of `primitive`."""
        return self.node.params if self.node and self.node.primitive is primitive else None


Results = Value | Sequence[Value]
Operand = Value | float  # A number stands for a constant of the other operands' dtype.
Attribute = str | int | Sequence[int]  # Text is written as it is.
Combine = str | Callable[[Value, Value], Value]  # Of two scalars: an op's name, or a function.
# Takes the builder, then a node's parameters and operands.
Write = Callable[Concatenate["Builder", Params, ...], Results]


class Rule(NamedTuple):
    write: Write
    applies: Callable[[Node], bool]  # A node that fails this runs on the host.


class Builder:
    """Collects the ops of one function."""

    def __init__(self, rules: Mapping[Rules, Rule], tensor_float_32: bool = False) -> None:
        self._rules = rules
        self.tensor_float_32 = tensor_float_32  # Whether products may round their factors to it.
        self._numbers = itertools.count()
        self._lines: list[tuple[Sequence[Value], str]] = []
        self._nodes: list[Node] = []  # The one being written, after those that hold it.
        # StableHLO cannot raise, so a flag says whether a check has failed. None if none can have.
        self.failed: Value | None = None
        self.has_checks = False

    @property
    def node(self) -> Node:
        """The node that is being written."""
        return self._nodes[-1]

    def call(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Writes the nodes of a graph."""
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            operands = [values[x] for x in node.inputs]
            self._nodes.append(node)
            results = as_list(self._rules[node.primitive].write(self, node.params, *operands))
            self._nodes.pop()
            for x, result in zip(node.outputs, results, strict=True):
                assert result.type is x.type, f"{node.primitive} gave {result.type} for {x.type}"
                values[x] = Value(result.name, x.type, node, operands)
        return [values[x] for x in graph.outputs]

    def inline(self, function: Callable[..., Sequence[Tensor]], *inputs: Value) -> list[Value]:
        """Writes a function that is composed of primitives, whose products keep full precision."""

        def attributed(*tensors: Tensor) -> Sequence[Tensor]:
            with attributed_to(self.node):
                return function(*tensors)

        graph = simplify(build(attributed, [x.type for x in inputs]))
        allowed, self.tensor_float_32 = self.tensor_float_32, False
        results = self.call(graph, inputs)
        self.tensor_float_32 = allowed
        return results

    def block(
        self, types: Sequence[TensorType], body: Callable[..., Results], terminator: str
    ) -> tuple[list[str], str, list[Value]]:
        """The parameters, the ops and the results of body(*parameters)."""
        outer, self._lines = self._lines, []
        parameters = self._values(types)
        results = as_list(body(*parameters))
        self.ops(terminator, results, [])
        # A rule that fuses with the ops before it leaves them unused.
        kept: list[str] = []
        live: set[str] = set()
        for defined, line in reversed(self._lines):
            if not kept or any(x.name in live for x in defined):
                live.update(_NAME.findall(line))
                kept.append(line)
        self._lines = outer
        declared = [f"{x.name}: {text.tensor(x.type)}" for x in parameters]
        return declared, textwrap.indent("\n".join(reversed(kept)), "  "), results

    def region(self, types: Sequence[TensorType], body: Callable[..., Results]) -> str:
        declared, ops, _ = self.block(types, body, "return")
        return f"{{\n^entry({', '.join(declared)}):\n{ops}\n}}"

    def _values(self, types: Sequence[TensorType]) -> list[Value]:
        return [Value(f"%{next(self._numbers)}", t) for t in types]

    def ops(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[TensorType],
        *regions: str,
        **attributes: Attribute,
    ) -> list[Value]:
        """Writes an op with any number of results."""
        results = self._values(types)
        line = f"{', '.join(x.name for x in results)} = " if results else ""
        line += f'"{name if "." in name else f"stablehlo.{name}"}"'
        line += f"({', '.join(x.name for x in operands)})"
        if regions:
            line += f" ({', '.join(regions)})"
        if attributes:
            line += f" {{{', '.join(f'{k} = {_attribute(v)}' for k, v in attributes.items())}}}"
        line += f" : ({text.tensors(x.type for x in operands)}) -> ({text.tensors(types)})"
        self._lines.append(
            (results, line + text.location(self._nodes[-1].origin if self._nodes else None))
        )
        return results

    def op(
        self,
        name: str,
        operands: Sequence[Value],
        dims: Sequence[int],
        *regions: str,
        dtype: DType | None = None,
        **attributes: Attribute,
    ) -> Value:
        """Writes an op with one result, whose dtype is by default that of its first operand."""
        result = TensorType(dtype or operands[0].dtype, tuple(dims))
        return self.ops(name, operands, [result], *regions, **attributes)[0]

    def constant(self, value: ArrayLike, dtype: DType) -> Value:
        array = np.asarray(value).astype(dtype.numpy)
        typed = f"{text.dense(array)} : {text.tensor(TensorType(dtype, array.shape))}"
        return self.op("constant", [], array.shape, dtype=dtype, value=typed)

    def full(self, dims: Sequence[int], value: ArrayLike, dtype: DType) -> Value:
        return self.broadcast(self.constant(value, dtype), dims)

    def iota(self, dims: Sequence[int], axis: int, dtype: DType = dtypes.int64) -> Value:
        return self.op("iota", [], dims, dtype=dtype, iota_dimension=axis)

    def broadcast(self, x: Value, dims: Sequence[int]) -> Value:
        if x.dims == tuple(dims):
            return x
        axes = range(len(dims) - len(x.dims), len(dims))
        return self.op("broadcast_in_dim", [x], dims, broadcast_dimensions=axes)

    def reshape(self, x: Value, dims: Sequence[int]) -> Value:
        return x if x.dims == tuple(dims) else self.op("reshape", [x], dims)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self.op("transpose", [x], [x.dims[axis] for axis in order], permutation=order)

    def reverse(self, x: Value, axes: Sequence[int]) -> Value:
        return self.op("reverse", [x], x.dims, dimensions=axes) if axes else x

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.op("convert", [x], x.dims, dtype=dtype)

    def widened(self, x: Value) -> Value:
        """Sums of 16-bit floats are accumulated in float32."""
        return self.convert(x, dtypes.float32) if x.dtype.is_floating and x.dtype.size == 2 else x

    def _aligned(self, operands: Sequence[Operand]) -> list[Value]:
        """Operands of one shape. Python numbers take the dtype of the last value among them."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        dims = functools.reduce(sizes.broadcast_dims, [x.dims for x in values])
        return [self.broadcast(x, dims) for x in values]

    def map(
        self, name: str, *operands: Operand, dtype: DType | None = None, **more: Attribute
    ) -> Value:
        """An elementwise op, whose operands broadcast."""
        values = self._aligned(operands)
        return self.op(name, values, values[0].dims, dtype=dtype or values[-1].dtype, **more)

    def compare(self, direction: str, x: Operand, y: Operand) -> Value:
        how = f"#stablehlo<comparison_direction {direction}>"
        return self.map("compare", x, y, dtype=dtypes.bool, comparison_direction=how)

    def combiner(self, dtype: DType, how: Combine) -> str:
        """The region that combines two scalars, by a function or by the op of that name."""
        combine = functools.partial(self.map, how) if isinstance(how, str) else how
        return self.region([TensorType(dtype, ())] * 2, combine)

    def reduce(self, x: Value, axes: Sequence[int], name: str, neutral: ArrayLike) -> Value:
        if not axes:
            return x
        dims = [size for axis, size in enumerate(x.dims) if axis not in axes]
        operands = [x, self.constant(neutral, x.dtype)]
        return self.op("reduce", operands, dims, self.combiner(x.dtype, name), dimensions=axes)

    def fail_where(self, bad: Value) -> None:
        self.has_checks = True
        found = self.reduce(bad, range(len(bad.dims)), "or", False)
        self.failed = self.map("or", self.failed, found) if self.failed else found


def _attribute(value: Attribute) -> str:
    if isinstance(value, str):
        return value
    return f"{value} : i64" if isinstance(value, int) else text.integers(value)
