"""Nodes that run as one native instruction of their own, outside any fused kernel."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Self

from tapeflow._src._native import Program
from tapeflow._src.ir.graph import Graph, Node, Rules
from tapeflow._src.ir.host_lists import from_host, to_host
from tapeflow._src.ir.interpreter import run_reference
from tapeflow._src.ir.substitution import HoldsSizes, Substitution
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.templates.patterns import Later

Instruction = tuple[Any, ...]  # A name that native code registered, then its arguments.


@dataclasses.dataclass
class Site:
    """Where a node's values are while the program runs. Each is row-major."""

    node: Node
    inputs: list[tuple[int, int]]  # A slot and an offset in bytes.
    last_use: list[bool]  # Whether the instruction may empty that slot, and so own its buffer.
    results: list[int]  # The slots that the instruction must fill.
    compile: Callable[[Graph], Program | Later]  # For the graphs that the node holds.
    compile_alone: Callable[[Graph], Program | Later]  # The same, for one that has a single thread.


class HostCall(HoldsSizes):
    """Runs a primitive's NumPy reference from inside a program."""

    def __init__(self, primitive: Rules, params: object, types: list[TensorType]) -> None:
        self.primitive, self.params, self.types = primitive, params, types

    @classmethod
    def of(cls, node: Node) -> Self:
        return cls(node.primitive, node.params, [x.type for x in node.outputs])

    def with_sizes(self, substitute: Substitution) -> Self:
        resized = copy.copy(self)
        resized.params, resized.types = substitute(self.params), substitute(self.types)
        return resized

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        arrays = list(map(to_host, inputs))
        results = run_reference(self.primitive, arrays, self.params, self.types)
        return list(map(from_host, results, self.types))

    def __repr__(self) -> str:
        return str(self.primitive.name)


def on_host(site: Site) -> Instruction:
    call, input_types = HostCall.of(site.node), [x.type for x in site.node.inputs]
    return "host", call, site.inputs, input_types, site.results, call.types
