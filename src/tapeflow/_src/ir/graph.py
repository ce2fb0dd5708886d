"""The graph IR: an ordered list of nodes over symbolic tensors, and the rules of a node."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.ir.protocols import CompileScope, RootTrace
from tapeflow._src.ir.symbolic import SymbolicTensor
from tapeflow._src.ir.types import Tensor, TensorType


@dataclasses.dataclass(frozen=True, slots=True)
class Origin:
    """Where a node came from. Nodes that are derived from it share its origin."""

    op: str  # The public op that the user called.
    file: str
    line: int
    name: str | None = None  # That op's `name` argument.
    scope: CompileScope | None = None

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
    # Plan sums as if no size were known, so that it matters little which of them a trace knew.
    relaxed: bool = False

    def __setstate__(self, values: Sequence[bool | str | None]) -> None:
        """An older pickle lacks the last fields, which get their defaults."""
        for i, field in enumerate(dataclasses.fields(self)):
            object.__setattr__(self, field.name, values[i] if i < len(values) else field.default)


class SymbolOwner:
    """What a symbol needs of its Trace, which derives from this class and describes the fields."""

    title = "a traced function"  # For messages.
    open = False
    # The tf.Graph around this trace. It is a trace too, which declares the new variables.
    base: RootTrace | None = None
    origin: Origin | None
    captures: "dict[int, tuple[Tensor | VariableBase, Symbol]]"
    sources: "dict[Node, Sequence[Tensor | VariableBase]]"
    known: dict[Tensor, np.ndarray | None]
    ranges: "dict[Symbol, Callable[[], tuple[int, int]] | None]"


_NO_TRACE = SymbolOwner()  # That of a symbol which was made by hand.


class Symbol(SymbolicTensor):
    """A tensor inside a trace: the output of a node, or an input of its trace."""

    __slots__ = ("trace", "node")
    __hash__ = object.__hash__
    trace: SymbolOwner

    def __init__(
        self, tensor_type: TensorType, trace: SymbolOwner | None, node: "Node | None" = None
    ) -> None:
        self.trace, self.node = trace or _NO_TRACE, node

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


class Invariant:
    """Marks a result of a batching rule that is the same for the whole batch."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


NO_PARAMS = NoParams()
Tangents = Sequence[Tensor | None]  # Or cotangents. None stands for zero.
# What the rules return, for one output or for several.
Types = TensorType | Sequence[TensorType]
Arrays = object  # Whatever NumPy makes an array of, or a list or tuple of those.
Batched = Tensor | Invariant | Sequence[Tensor | Invariant]


class Rules(Generic[Params]):
    """What a node asks of its primitive. `Primitive` adds what happens when one is called.

    Rules return one value, or a list if the primitive has several outputs. None stands for a zero
    tangent or cotangent. Only `infer` ever meets unknown sizes, unless the class says otherwise.
    """

    name = ""
    linear = False  # In all its differentiable inputs together, which gives it a jvp.
    cheap = False  # Better recomputed than kept for the backward pass.
    differentiable = True
    dynamic = False  # Never compiled: it stands for nodes that are not known yet.
    cacheable = True  # False if its parameters hold on to graphs or users' objects.
    size_fields: tuple[str, ...] = ()  # The parameters that are sizes or shapes.
    yields_sizes = False  # Its reference may give symbolic sizes.
    may_warn = False  # At a singular point. The warning names the line of its node.
    adds_in_place = False  # Whether it has `vjp_onto`.

    def infer(self, types: Sequence[TensorType], params: Params) -> Types:
        """The type of the result. Raises ShapeError or DTypeError for bad operands."""
        raise NotImplementedError

    def relate_sizes(self, types: Sequence[TensorType], params: Params) -> None:
        """Compares the symbolic sizes that are likely to be equal, where `infer` does not."""

    def reference(self, arrays: Sequence[np.ndarray], params: Params) -> Arrays:
        """The result by NumPy: the test oracle, and what runs when a back end has no kernel."""
        raise NotImplementedError(f"{self.name} has no reference")

    def depends(self, call: Call[Params]) -> Sequence[Collection[int]]:
        """For each output, the inputs that it may have derivatives in."""
        return [range(len(call.inputs) if self.differentiable else 0)] * len(call.outputs)

    def anchors(self, call: Call[Params]) -> Collection[int]:
        """The inputs in which a derivative is zeros, rather than None: see primitives/ties.py."""
        return ()

    def jvp(self, call: Call[Params], tangents: Tangents) -> Tensor | None | Tangents:
        """The tangent of the result, made with ops that are linear in `tangents`.

        It may lack axes that broadcasting would add.
        """
        if not self.linear:
            raise LookupError(f"no derivative is defined for {self.name}")
        return self.bind(*(t for t in tangents if t is not None), params=call.params)

    def transpose(self, call: Call[Params], cotangent: Tensor, index: int) -> Tensor:
        """The adjoint for the linear input `index`, whose type is known but not its value.

        It may have extra axes that broadcasting added, which the caller sums.
        """
        raise LookupError(f"{self.name} is not linear")

    def vjp(self, call: Call[Params], cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        """The cotangent of each input. Only for primitives whose jvp cannot be transposed."""
        if self.adds_in_place:
            return self.vjp_onto(call, cotangents, wanted, [None] * len(wanted))
        return NotImplemented

    def vjp_onto(
        self, call: Call[Params], cotangents: Tangents, wanted: Sequence[bool], totals: Tangents
    ) -> Tangents:
        """Like `vjp`, added to `totals`. Done inside, adding to a slice costs only that slice."""
        raise NotImplementedError

    def batch(self, call: Call[Params], batched: Sequence[bool], size: int) -> Batched:
        """The result with a leading batch axis, given inputs that have one where `batched`.

        `call.outputs` are those of one example, and serve for their types.
        """
        return NotImplemented

    def expand(self, inputs: Sequence[Tensor], params: Params) -> Tensor | Sequence[Tensor]:
        """The same result from simpler primitives, if back ends are not to see this one."""
        return NotImplemented

    def trimmed(
        self, inputs: Sequence[Tensor], params: Params, used: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """The results of a cheaper call that gives only the `used` outputs, and None for others."""
        return NotImplemented

    def has_effects(self, params: Params) -> bool:
        return False

    def is_barrier(self, params: Params) -> bool:
        """Whether a call may use any variable, as a callback does. It can never be recomputed."""
        return False

    def runs_per_example(self, params: Params) -> bool:
        """Whether each example of a batch makes the call, even if they all have the same inputs."""
        return False

    def has_eager_rule(self, params: Params) -> bool:
        """Whether its derivative calls Python, so that no compiled loop or branch may hold it."""
        return False

    def with_residuals(self, params: Params) -> Params:
        """Parameters for a call that appends to its outputs whatever else `vjp` will need."""
        return params

    def graphs(self, params: Params) -> "Sequence[Graph]":
        """The graphs that a call runs."""
        return ()

    def with_graphs(self, params: Params, graphs: "Sequence[Graph]") -> Params:
        """The parameters, with other graphs in the places of those that `graphs` lists."""
        return params

    def key(self, params: Params) -> Hashable:
        """What is equal for parameters that mean the same. A graph counts by its structure."""
        return params

    def describe(self, params: Params) -> str:
        """What to call a node in a message, if it has no origin."""
        return self.name

    def rebind(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        """Repeats a node on new inputs, whose types may be more exact than the old ones."""
        return self.bind_all(inputs, params)

    def bind(self, *inputs: Tensor, params: Params = NO_PARAMS) -> Tensor:  # type: ignore[assignment]
        """Runs or stages a primitive that has one output."""
        return self.bind_all(inputs, params)[0]

    def bind_all(self, inputs: Sequence[Tensor], params: Params) -> Sequence[Tensor]:
        raise NotImplementedError


class Node(Call[Params]):
    """A call in a graph. An effectful node is never dropped, and keeps its order among others."""

    __slots__ = ("effectful", "origin", "primitive")
    inputs: Sequence[Symbol]
    outputs: Sequence[Symbol]
    primitive: Rules[Params]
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

    @property
    def node_count(self) -> int:
        """The number of nodes, with those of loops and branches."""
        holders = (node for node in self.nodes if not node.primitive.cacheable)
        return len(self.nodes) + sum(inner.node_count for n in holders for inner in n.graphs)

    @functools.cached_property
    def dynamic(self) -> bool:
        types = {x.type for node in self.nodes for x in (*node.inputs, *node.outputs)}
        primitives = {node.primitive for node in self.nodes}
        return any(p.dynamic for p in primitives) or not all(t.concrete for t in types)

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
            (
                node.primitive,
                tuple(map(number, node.inputs)),
                node.primitive.key(node.params),
                _line_of_warning(node),
            )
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


def _line_of_warning(node: Node) -> tuple[str, int] | None:
    """Each line warns once, so one must not stand in for another."""
    return (node.origin.file, node.origin.line) if node.primitive.may_warn and node.origin else None


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph, and of the graphs that they hold."""
    for node in graph.nodes:
        yield node
        for inner in node.graphs:
            yield from all_nodes(inner)
