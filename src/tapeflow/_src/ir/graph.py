"""The graph IR: an ordered list of nodes over symbolic tensors."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from tapeflow._src.ir.symbolic import SymbolicTensor
from tapeflow._src.ir.types import Tensor, TensorType


@dataclasses.dataclass(frozen=True, slots=True)
class Origin:
    """Where a node came from. Nodes that are derived from it share its origin."""

    op: str  # The public op that the user called.
    file: str
    line: int
    name: str | None = None  # That op's `name` argument.
    scope: Any = None  # The compile scope.

    def __str__(self) -> str:
        return f"{self.op} at {self.file}:{self.line}"


@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    """How a graph is compiled. Graphs that are derived from it keep these."""

    optimize: bool = True  # False runs it op by op.
    # Tune the kernels for the extents that are known, and build those in. That is faster to run.
    specialize: bool = False
    backend: str | None = None  # None leaves the choice to the device.
    # Set for a piece of an eager derivative, which cannot tell alone whether a result is in doubt.
    piecewise: bool = False
    symbolic: bool = False  # Its sizes may be symbolic, so what is compiled is a template.
    shares_kernels: bool = False  # Pass the extents as arguments after all. No bit changes by this.

    def __setstate__(self, values: Sequence[bool | str | None]) -> None:
        """An older pickle lacks the last fields, which get their defaults."""
        for i, field in enumerate(dataclasses.fields(self)):
            object.__setattr__(self, field.name, values[i] if i < len(values) else field.default)


class SymbolOwner(Protocol):
    """What a symbol needs of its Trace, which is defined above the graph IR."""

    open: bool
    title: str


class Symbol(SymbolicTensor):
    """A tensor inside a trace: the output of a node, or an input of its trace."""

    __slots__ = ("trace", "node")
    __hash__ = object.__hash__

    def __init__(
        self, tensor_type: TensorType, trace: SymbolOwner | None, node: "Node | None" = None
    ) -> None:
        self.trace, self.node = trace, node

    def __repr__(self) -> str:
        origin = self.node and self.node.origin
        return f"<symbolic tensor {self.type}{f' from {origin}' if origin else ''}>"


class NoParams(NamedTuple):
    """The parameters of a primitive that has none."""


# What a call holds beside its operands: a NamedTuple, of a class that each primitive declares.
if TYPE_CHECKING:  # Defaults need Python 3.13, but not in a type checker.
    import typing_extensions

    Params = typing_extensions.TypeVar("Params", default=Any)
else:
    Params = TypeVar("Params")


class Call(Generic[Params]):
    """One use of a primitive, as its rules see it."""

    __slots__ = ("inputs", "outputs", "params")

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], params: Params) -> None:
        self.inputs, self.outputs, self.params = inputs, outputs, params

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


class Node(Call[Params]):
    """A call in a graph. An effectful node is never dropped, and keeps its order among others."""

    __slots__ = ("effectful", "origin", "primitive")
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    primitive: Any  # A Primitive, which is defined above the IR.
    origin: Origin | None
    effectful: bool

    @property
    def output(self) -> Symbol:
        return self.outputs[0]

    @property
    def graphs(self) -> "Sequence[Graph]":
        """The graphs that the node holds, such as the body of a loop."""
        return self.primitive.graphs(self.params)

    @property
    def dynamic(self) -> bool:
        """Whether the node has to wait for sizes before it can be compiled."""
        tensors = (*self.inputs, *self.outputs)
        return self.primitive.dynamic or not all(x.type.concrete for x in tensors)


@dataclasses.dataclass(eq=False)
class Graph:
    """A function from `inputs` to `outputs`. Nodes stand in an order in which they can run."""

    inputs: list[Symbol]
    nodes: list[Node]
    outputs: list[Symbol]
    options: Options = Options()

    @property
    def input_types(self) -> list[TensorType]:
        return [x.type for x in self.inputs]

    @property
    def output_types(self) -> list[TensorType]:
        return [x.type for x in self.outputs]

    @functools.cached_property
    def dynamic(self) -> bool:
        return any(node.dynamic for node in self.nodes)

    @functools.cached_property
    def effectful(self) -> bool:
        return any(node.effectful for node in self.nodes)

    @functools.cached_property
    def has_barrier(self) -> bool:
        return self.effectful and any(n.primitive.is_barrier(n.params) for n in self.nodes)

    @functools.cached_property
    def has_eager_rule(self) -> bool:
        return any(node.primitive.has_eager_rule(node.params) for node in self.nodes)

    def with_saved_results(self) -> "Graph":
        """The graph with more outputs: those of its barriers, which `recompute` must be given."""
        saved = [x for n in self.nodes if n.primitive.is_barrier(n.params) for x in n.outputs]
        return dataclasses.replace(self, outputs=self.outputs + saved) if saved else self

    def pruned(self, outputs: Iterable[Symbol] | None = None) -> "Graph":
        """The graph of `outputs`, without the nodes that neither they nor an effect need."""
        outputs = self.outputs if outputs is None else list(outputs)
        live, kept = set(outputs), []
        for node in reversed(self.nodes):
            if node.effectful or not live.isdisjoint(node.outputs):
                live.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, kept[::-1], outputs, self.options)

    def used(self) -> set[Symbol]:
        """The values that a node reads or the graph returns."""
        return {x for node in self.nodes for x in node.inputs} | set(self.outputs)

    def without_unused_inputs(self) -> tuple["Graph", tuple[int, ...]]:
        """The smaller graph, and the positions of the inputs that it kept."""
        used = self.used()
        kept = tuple(i for i, x in enumerate(self.inputs) if x in used)
        return dataclasses.replace(self, inputs=[self.inputs[i] for i in kept]), kept

    def _numbering(self) -> dict[Symbol, int]:
        values = [*self.inputs, *(x for node in self.nodes for x in node.outputs)]
        return {x: i for i, x in enumerate(values)}

    @functools.cached_property
    def structure(self) -> Hashable:
        """A key that is equal for graphs which compute the same thing in the same way."""
        number = self._numbering().__getitem__
        nodes = tuple(
            (node.primitive, tuple(map(number, node.inputs)), node.primitive.key(node.params))
            for node in self.nodes
        )
        return tuple(self.input_types), nodes, tuple(map(number, self.outputs)), self.options

    def __str__(self) -> str:
        number = self._numbering()

        def names(values: Sequence[Symbol], typed: bool = False) -> str:
            labels = [f"%{number.get(x, '?')}" for x in values]
            if typed:
                labels = [f"{label}: {x.type}" for label, x in zip(labels, values, strict=True)]
            return ", ".join(labels)

        lines = [f"graph({names(self.inputs, True)})"]
        for node in self.nodes:
            params = [f"{key}={value!r}" for key, value in node.params._asdict().items()]
            operands = [names(node.inputs)] if node.inputs else []
            call = f"{node.primitive.name}({', '.join(operands + params)})"
            lines.append(f"  {names(node.outputs, True)} = {call}")
        return "\n".join([*lines, f"  return {names(self.outputs)}"])
