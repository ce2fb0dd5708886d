"""From a traced function to the graph of an ONNX model."""

import functools
import operator
import warnings
from collections.abc import Sequence

import numpy as np
import onnx

from tapeflow._src.backends.onnx.builder import Builder, Shape, Value, is_fixed, names_read
from tapeflow._src.backends.onnx.cases import ORDINARY, Case, Search, Sizes, Variant
from tapeflow._src.backends.onnx.lowering import refuse_callbacks
from tapeflow._src.backends.onnx.refusals import first_in_function, refusal
from tapeflow._src.backends.onnx.rule_table import obstacle, rule_for
from tapeflow._src.control_flow.staging import fitting_bodies
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.graph import Graph
from tapeflow._src.ir.interpreter import build, replay_node
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.symbolic_sizes import LARGEST, spell
from tapeflow._src.ir.trace import active_trace
from tapeflow._src.ir.types import Tensor, TensorType, is_list
from tapeflow._src.primitives.constants import constant
from tapeflow._src.templates.guards import Relation

_WRONG_SIZES = "the sizes of the inputs are not among those that this model takes"
_TOO_MANY = "the function tells too many cases of sizes apart to export them all"
_NEEDS_PYTHON = "at certain sizes a loop changes its shapes, or a shape depends on data"
_SHAPE_ELEMENTS = 16  # A captured vector of integers up to this length may be a shape.


class Model:
    """A graph whose inputs are the `inputs` of the model and then its `weights`."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[str],
        outputs: Sequence[str],
        weights: Sequence[np.ndarray],
    ) -> None:
        self._graph, self._inputs, self._outputs, self._weights = graph, inputs, outputs, weights
        self._types = graph.input_types[: len(inputs)]
        # The input and the axis of each unknown size.
        self._unknowns = [
            (i, axis)
            for i, t in enumerate(self._types)
            for axis, n in enumerate(t.dims)
            if n is UNKNOWN
        ]
        self._size_names = [f"{inputs[i]}_{axis}" for i, axis in self._unknowns]

    def _trace(self, sizes: Sequence[int]) -> Graph:
        def call(*values: Tensor) -> list[Tensor]:
            count = len(self._types)
            return _expand(
                self._graph, [*values[:count], *map(_known, self._weights, values[count:])]
            )

        weights = [TensorType(dtypes.as_dtype(x.dtype), x.shape) for x in self._weights]
        return build(call, [*self._types_at(sizes), *weights])

    def _types_at(self, sizes: Sequence[int]) -> list[TensorType]:
        rest = iter(sizes)
        return [
            TensorType(t.dtype, tuple(next(rest) if n is UNKNOWN else n for n in t.dims))
            for t in self._types
        ]

    def _variants(self) -> list[Variant]:
        # The same axes of different inputs are likely to be equal.
        start = tuple(ORDINARY * (axis + 2) for _, axis in self._unknowns)
        with fitting_bodies():
            search = Search(self._trace, start, self._graph.node_count)
        for sizes, cause in (search.missed, _TOO_MANY), (search.unexportable, _NEEDS_PYTHON):
            if sizes is not None:
                warnings.warn(self._left_out(sizes, cause), stacklevel=4)
        return search.variants

    def _left_out(self, sizes: Sizes, cause: str) -> str:
        shapes = ", ".join(str(list(t.dims)) for t in self._types_at(sizes))
        return (
            f"{cause}: the file fails for some, such as inputs of shapes {shapes}; "
            "use fewer sizes of None to avoid that"
        )

    def _output_shape(self, position: int, variants: Sequence[Variant]) -> Shape:
        """Declares the sizes that all variants agree on."""
        shapes = [variant.graph.outputs[position].dims for variant in variants]
        if len(set(map(len, shapes))) > 1:
            reason = f"the rank of `{self._outputs[position]}` depends on a size that is None"
            raise refusal(self._graph.outputs[position].node, reason)
        spelled = (
            {n if is_fixed(n) else spell(n, self._size_names.__getitem__) for n in sizes}
            for sizes in zip(*shapes, strict=True)
        )
        return [sizes.pop() if len(sizes) == 1 else None for sizes in spelled]

    def write(self) -> tuple[onnx.GraphProto, dict[str, np.ndarray]]:
        """The ONNX graph, and the arrays that are to be its initializers."""
        refuse_callbacks(self._graph)
        variants = self._variants()
        b = Builder(rule_for, {*self._inputs, *self._outputs})
        inputs = [
            Value(b, name, t.dtype) for name, t in zip(self._inputs, self._types, strict=True)
        ]
        shapes = [self._output_shape(i, variants) for i in range(len(self._outputs))]
        names, operands = iter(self._size_names), list(inputs)
        declared = [[next(names) if n is UNKNOWN else n for n in t.dims] for t in self._types]

        def run(graph: Graph) -> list[Value]:
            results = b.call(graph, [*operands, *map(b.constant, self._weights)])
            for x in (*graph.inputs[: len(inputs)], *graph.outputs):
                if reason := "it is a list" if is_list(x.type) else obstacle(x.type):
                    raise refusal(None, f"it takes or returns {x.type}, and {reason}")
            return results

        def main() -> Sequence[Value]:
            b.variables = [b.length(inputs[i], axis) for i, axis in self._unknowns]
            tests = _Tests(b)
            arms = [(tests.any_of(v.cases), functools.partial(run, v.graph)) for v in variants]
            if self._unknowns:
                accepted = functools.reduce(operator.or_, [condition for condition, _ in arms])
                b.keep(zero := b.failure(~accepted, _WRONG_SIZES))
                # The work waits too: at other sizes it may fail obscurely, or loop for ever.
                for i in dict.fromkeys(i for i, _ in self._unknowns):
                    operands[i] = b.after(inputs[i], zero)
                    b.note_shape(operands[i], declared[i])
            types = [(y.dtype, shape) for y, shape in zip(self._graph.outputs, shapes, strict=True)]
            return b.choose(arms, [(dtype, [None] * len(shape)) for dtype, shape in types])

        graph = b.graph(list(zip(inputs, declared, strict=True)), main, shapes, self._outputs)
        read = names_read(graph.node)
        return graph, {name: array for name, array in b.arrays.items() if name in read}


def _expand(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Replays a graph, and gives what each deferred node stages a line of the function."""
    values, staged = dict(zip(graph.inputs, inputs, strict=True)), active_trace().nodes
    for node in graph.nodes:
        start = len(staged)
        replay_node(node, values)
        for new in staged[start:]:
            new.origin = first_in_function([new.origin, node.origin]) or new.origin
    return [values[y] for y in graph.outputs]


def _known(array: np.ndarray, x: Tensor) -> Tensor:
    """A captured tensor, as a constant if a shape might depend on it."""
    return constant(array) if x.dtype.is_integer and array.size <= _SHAPE_ELEMENTS else x


class _Tests:
    """Writes the guards of cases. Most are shared by many, and are written once."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._written: dict[tuple[str, Relation], Value] = {}

    def any_of(self, cases: Sequence[Case]) -> Value:
        return functools.reduce(operator.or_, map(self._all_of, cases))

    def _all_of(self, case: Case) -> Value:
        guards: list[tuple[int, Relation]] = list(case.guards)
        for variable, (low, high) in zip(case.variables, case.ranges, strict=True):
            guards.append((variable - low, Relation.ZERO if low == high else Relation.NOT_NEGATIVE))
            if low < high < LARGEST:
                guards.append((high - variable, Relation.NOT_NEGATIVE))
        tests = [self._test(*guard) for guard in guards]
        return functools.reduce(Value.__and__, tests) if tests else self._b.scalar(1, dtypes.bool)

    def _test(self, size: int, relation: Relation) -> Value:
        key = spell(size), relation
        if key not in self._written:
            value = self._b.size(size)
            test = value.equals(0) if relation in (Relation.ZERO, Relation.NONZERO) else value < 0
            self._written[key] = test if relation in (Relation.ZERO, Relation.NEGATIVE) else ~test
        return self._written[key]
