"""Giving the symbolic sizes of a graph other values."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from tapeflow._src.ir.graph import Graph, Node, Symbol
from tapeflow._src.ir.symbolic_sizes import Evaluation, SymbolicSize
from tapeflow._src.ir.types import ListType, TensorType

_Value = TypeVar("_Value")


class HoldsSizes:
    """An object, other than a tuple, that may have symbolic sizes inside."""

    __slots__ = ()

    def with_sizes(self, substitute: "Substitution") -> Self:
        raise NotImplementedError


class Substitution:
    """Copies sizes, types, parameters and graphs, with `values` in place of the variables."""

    def __init__(self, values: Sequence[int]) -> None:
        self._evaluate = Evaluation(values)
        self._values = values
        self._types: dict[TensorType, TensorType] = {}

    def __call__(self, value: _Value) -> _Value:
        return self._any(value)

    def _any(self, value: object) -> Any:
        match value:
            case SymbolicSize():
                return self._evaluate(value)
            case TensorType():
                return self._type(value)
            case tuple() | list():
                items, kind = list(map(self._any, value)), type(value)
                return kind(items) if kind in (tuple, list) else kind(*items)
            case Graph():
                return self._graph(value)
            case HoldsSizes():
                return value.with_sizes(self)
        return value

    def _type(self, old: TensorType) -> TensorType:
        if isinstance(old, ListType):
            return ListType(self._type(old.item), old.contents, self(old.room))
        if old.symbolic and old not in self._types:
            self._types[old] = TensorType(old.dtype, self(old.dims))
        return self._types.get(old, old)

    def _graph(self, graph: Graph) -> Graph:
        new = {x: Symbol(self._type(x.type), x.trace) for x in graph.inputs}
        nodes = []
        for old in graph.nodes:
            node = Node([new[x] for x in old.inputs], (), self(old.params))
            node.primitive, node.origin, node.effectful = old.primitive, old.origin, old.effectful
            node.outputs = tuple(Symbol(self._type(x.type), x.trace, node) for x in old.outputs)
            new.update(zip(old.outputs, node.outputs, strict=True))
            nodes.append(node)
        inputs, outputs = ([new[x] for x in side] for side in (graph.inputs, graph.outputs))
        options = dataclasses.replace(
            graph.options, symbolic=SymbolicSize in map(type, self._values)
        )
        return dataclasses.replace(
            graph, inputs=inputs, nodes=nodes, outputs=outputs, options=options
        )
