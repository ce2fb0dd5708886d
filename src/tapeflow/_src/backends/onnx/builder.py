"""Collects the nodes of an ONNX graph, and of the graphs inside it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from tapeflow._src.backends.onnx.kernels import working_dtype
from tapeflow._src.backends.onnx.refusals import refusal
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.symbolic_sizes import Operation, Scope, SymbolicSize, same
from tapeflow._src.ir.types import TensorType, is_list, is_unwritten

Attribute = int | float | str | Sequence[int] | onnx.GraphProto
Shape = Sequence[int | str | None]  # As ONNX declares it: numbers, names, and None for unknown.
_PREDICATES = {"Equal", "Less", "LessOrEqual", "IsNaN"}
_SHARED_BYTES = 1 << 10  # Constants up to this size are found again by their contents.


def _operator(name: str, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.builder.op(name, *((other, self) if swap else (self, other)))

    return method


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the ONNX graph. Its operators add nodes; `&`, `|` and `~` are for bools."""

    builder: Builder
    name: str
    dtype: DType

    __add__, __radd__ = _operator("Add"), _operator("Add", swap=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swap=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swap=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swap=True)
    __lt__, __gt__ = _operator("Less"), _operator("Less", swap=True)
    __le__, __ge__ = _operator("LessOrEqual"), _operator("LessOrEqual", swap=True)
    __and__, __or__, equals = _operator("And"), _operator("Or"), _operator("Equal")

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)


Operand = Value | float  # A number takes the dtype of the values beside it.
# Takes the builder, a node and the values of its inputs, and returns those of its outputs.
Rule = Callable[..., Value | Sequence[Value]]


def element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy))


def declared_shape(value_type: TensorType) -> Shape:
    """A list is kept as a tensor with one more axis, and an unwritten one as an empty vector."""
    if is_list(value_type):
        return [None] if is_unwritten(value_type) else [None, *declared_shape(value_type.item)]
    return [None if isinstance(size, SymbolicSize) else size for size in value_type.dims]


def declare(value: Value, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), shape)


def is_fixed(*sizes: int) -> bool:
    return not any(isinstance(size, SymbolicSize) for size in sizes)


def names_read(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The values that some nodes read, from inside their own graphs too."""
    inner = (names_read(a.g.node) for node in nodes for a in node.attribute if a.HasField("g"))
    return {name for node in nodes for name in node.input}.union(*inner)


@dataclasses.dataclass
class _Block:
    """One graph under construction."""

    sizes: collections.ChainMap[Hashable, Value]  # Those computed so far, here or further out.
    nodes: list[onnx.NodeProto] = dataclasses.field(default_factory=list)
    shapes: dict[str, onnx.ValueInfoProto] = dataclasses.field(default_factory=dict)
    checks: list[Value] = dataclasses.field(default_factory=list)


class Builder:
    """Writes nodes for the rules.

    A rule may add and multiply sizes, and compare them with `same`, but may ask nothing else of a
    symbolic one: what it writes must hold at every value, 0 and 1 included.
    """

    def __init__(self, rules: Callable[[Node], Rule], taken: Collection[str]) -> None:
        self._rule_for = rules
        self._names = (name for i in itertools.count() if (name := f"t{i}") not in taken)
        self._block = _Block(collections.ChainMap())
        self._constants: dict[Hashable, Value] = {}
        self.arrays: dict[str, np.ndarray] = {}  # All are initializers of the outermost graph.
        self.known: set[str] = set()  # The values that a runtime can compute as it loads the file.
        self.variables: list[Value] = []  # The int64 scalar for each unknown size of the inputs.
        self.values: dict[Symbol, Value] = {}

    def fresh(self, dtype: DType) -> Value:
        return Value(self, next(self._names), dtype)

    def emit(
        self,
        operator: str,
        inputs: Sequence[Value | None],
        results: Sequence[DType],
        label: str = "",
        /,
        **attributes: Attribute,
    ) -> list[Value]:
        """Adds a node as it is given. None stands for an optional input that is left out."""
        outputs = list(map(self.fresh, results))
        node = helper.make_node(
            operator,
            [x.name if x else "" for x in inputs],
            [y.name for y in outputs],
            f"{outputs[0].name} {label}".strip(),
        )
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self._block.nodes.append(node)
        if all(x and x.name in self.known for x in inputs):
            self.known.update(node.output)
        return outputs

    def op(self, operator: str, *operands: Operand, **attributes: Attribute) -> Value:
        """Adds a node whose operands have one dtype."""
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        working = working_dtype(operator, dtype)
        inputs = [self._operand(x, working) for x in operands]
        if operator in _PREDICATES:
            return self.emit(operator, inputs, [dtypes.bool])[0]
        return self.cast(self.emit(operator, inputs, [working], **attributes)[0], dtype)

    def apply(self, operator: str, x: Value, *settings: Value, **attributes: Attribute) -> Value:
        """Adds a node that takes one tensor, and then such things as axes, sizes or indices."""
        wide = self.cast(x, working_dtype(operator, x.dtype))
        (result,) = self.emit(operator, [wide, *settings], [wide.dtype], **attributes)
        return self.cast(result, x.dtype)

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        dtype = next(v.dtype for v in (x, y) if isinstance(v, Value))
        working = working_dtype("Where", dtype)
        inputs = [condition, self._operand(x, working), self._operand(y, working)]
        return self.cast(self.emit("Where", inputs, [working])[0], dtype)

    def _operand(self, x: Operand, dtype: DType) -> Value:
        return self.cast(x, dtype) if isinstance(x, Value) else self.scalar(x, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.emit("Cast", [x], [dtype], to=element_type(dtype))[0]

    def constant(self, array: np.ndarray) -> Value:
        small = array.nbytes <= _SHARED_BYTES
        key = (array.dtype, array.shape, array.tobytes()) if small else id(array)
        if key not in self._constants:
            value = self._constants[key] = self.fresh(dtypes.as_dtype(array.dtype))
            self.arrays[value.name] = array
            self.known.add(value.name)
        return self._constants[key]

    def scalar(self, number: complex | bytes, dtype: DType) -> Value:
        return self.constant(np.asarray(number).astype(dtype.numpy))

    def size(self, size: int) -> Value:
        """A size as an int64 scalar."""
        if not isinstance(size, SymbolicSize):
            return self.scalar(size, dtypes.int64)
        if size not in self._block.sizes:
            terms = []
            for monomial, coefficient in size.terms:
                factors = [self._unknown(size.scope, number) for number in monomial]
                if coefficient != 1 or not factors:
                    factors.append(self.size(coefficient))
                terms.append(functools.reduce(Value.__mul__, factors))
            self._block.sizes[size] = functools.reduce(Value.__add__, terms)
        return self._block.sizes[size]

    def _unknown(self, scope: Scope, number: int) -> Value:
        if number not in scope.atoms:
            return self.variables[number]
        operation, *operands = scope.atoms[number]
        left, right = map(self.size, operands)
        if operation in (Operation.MIN, Operation.MAX):
            return self.op(operation.value.title(), left, right)
        if not is_fixed(operands[1]):  # Guards are also computed for sizes that fail earlier ones.
            right = self.op("Max", right, 1)
        rest = self.op("Mod", left, right)
        return rest if operation is Operation.MOD else (left - rest) / right

    def sizes(self, sizes: Sequence[int]) -> Value:
        """Sizes or axes as an int64 vector."""
        if is_fixed(*sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = [self.apply("Unsqueeze", self.size(size), self.sizes([0])) for size in sizes]
        return self.op("Concat", *parts, axis=0)

    def reshape(self, x: Value, dims: Sequence[int], before: Sequence[int] | None = None) -> Value:
        """Adds nothing if `x` has that shape `before`."""
        if before is not None and same(tuple(before), tuple(dims)):
            return x
        fixed = [size for size in dims if is_fixed(size)]
        if len(fixed) == len(dims) - 1 and all(fixed):
            return self.apply("Reshape", x, self.sizes([n if is_fixed(n) else -1 for n in dims]))
        return self.apply("Reshape", x, self.sizes(dims), allowzero=1)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=order)

    def expand(self, x: Value, dims: Sequence[int]) -> Value:
        if any(same(size, 0) for size in dims):
            x = self.scalar(0, x.dtype)  # ONNX Runtime drops an Expand that only turns a 1 into 0.
        return self.apply("Expand", x, self.sizes(dims))

    def full(self, dims: Sequence[int], number: complex | bytes, dtype: DType) -> Value:
        return self.expand(self.scalar(number, dtype), dims)

    def iota(self, length: int) -> Value:
        return self.op("Range", 0, self.size(length), 1)

    def length(self, x: Value, axis: int = 0) -> Value:
        (shape,) = self.emit("Shape", [x], [dtypes.int64])
        return self.apply("Gather", shape, self.size(axis))

    def failure(self, bad: Value, message: str) -> Value:
        """An int64 zero, which a runtime cannot compute if any element of `bad` is true.

        ONNX has no assertion, so this reads past the end of a vector. The error names the node.
        """
        count = self.op("ReduceSum", self.cast(bad, dtypes.int64), keepdims=0)
        return self.emit("Gather", [self.sizes([0]), count], [dtypes.int64], message)[0]

    def keep(self, zero: Value) -> None:
        """Makes the results of this graph wait for a `failure`, so that no runtime drops it."""
        self._block.checks.append(zero)

    def after(self, x: Value, zero: Value) -> Value:
        (shape,) = self.emit("Shape", [x], [dtypes.int64])
        return self.apply("Reshape", x, shape + zero, allowzero=1)

    def note_shape(self, x: Value, shape: Shape) -> None:
        self._block.shapes[x.name] = declare(x, shape)

    def call(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Writes the nodes of a graph in place."""
        self.values.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            results = self._rule_for(node)(self, node, *(self.values[x] for x in node.inputs))
            results = [results] if isinstance(results, Value) else results
            for symbol, value in zip(node.outputs, results, strict=True):
                if value.dtype is not symbol.dtype:
                    raise refusal(node, f"ONNX cannot compute it in {symbol.dtype.name}")
                self.values[symbol] = value
                self.note_shape(value, declared_shape(symbol.type))
        return [self.values[x] for x in graph.outputs]

    def graph(
        self,
        inputs: Sequence[tuple[Value, Shape]],
        write: Callable[[], Sequence[Value]],
        shapes: Sequence[Shape],
        names: Sequence[str] = (),
    ) -> onnx.GraphProto:
        """A graph of the nodes that `write` adds, without those that a later rule did not need."""
        outer, self._block = self._block, _Block(self._block.sizes.new_child())
        results = write()
        if self._block.checks:
            zero = functools.reduce(Value.__add__, self._block.checks)
            results = [self.after(x, zero) for x in results]
        outputs = []
        for x, name in zip(
            results, names or itertools.islice(self._names, len(results)), strict=True
        ):
            self._block.nodes.append(helper.make_node("Identity", [x.name], [name]))
            outputs.append(Value(self, name, x.dtype))
        block, self._block = self._block, outer
        nodes = _needed(block.nodes, {y.name for y in outputs})
        return helper.make_graph(
            nodes,
            next(self._names),
            list(itertools.starmap(declare, inputs)),
            list(map(declare, outputs, shapes)),
            value_info=_of_results(nodes, block.shapes),
        )

    def choose(
        self,
        arms: Sequence[tuple[Value | None, Callable[[], Sequence[Value]]]],
        types: Sequence[tuple[DType, Shape]],
    ) -> Sequence[Value]:
        """The results of the first arm whose condition holds. That of the last is not read."""
        (condition, write), *rest = arms
        if not rest:
            return write()
        shapes = [shape for _, shape in types]
        return self.emit(
            "If",
            [condition],
            [dtype for dtype, _ in types],
            then_branch=self.graph([], write, shapes),
            else_branch=self.graph([], lambda: self.choose(rest, types), shapes),
        )


def _needed(nodes: Sequence[onnx.NodeProto], live: set[str]) -> list[onnx.NodeProto]:
    kept = []
    for node in reversed(nodes):
        if not live.isdisjoint(node.output):
            live |= names_read([node])
            kept.append(node)
    return kept[::-1]


def _of_results(
    nodes: Sequence[onnx.NodeProto], shapes: Mapping[str, onnx.ValueInfoProto]
) -> list[onnx.ValueInfoProto]:
    return [shapes[name] for node in nodes for name in node.output if name in shapes]
