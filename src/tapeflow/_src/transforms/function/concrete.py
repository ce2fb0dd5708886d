"""One trace of a function, and the native calls of traces."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

from tapeflow._src._native import Dispatcher, VariableBase
from tapeflow._src.dispatch.cache_entries import store, weak_where_possible
from tapeflow._src.dispatch.dispatcher import Role, with_placeholders
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir.graph import Graph, Options, Symbol
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.trace import Trace, active_trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.function.signatures import Arguments, Conformer, role_for
from tapeflow._src.util import nest

# How many signatures of a function get kernels with their sizes built in. Later ones share kernels.
_SPECIALIZED = 4


def _replaced(traced: Traced, replace: Callable[[Source], Any]) -> Traced:
    captures, writes = list(map(replace, traced.captures)), list(map(replace, traced.writes))
    return dataclasses.replace(traced, captures=captures, writes=writes)


def _strong(value: object) -> Any:
    if not isinstance(value, weakref.ref):
        return value
    if (target := value()) is None:
        raise ReferenceError("an object that this function was traced for no longer exists")
    return target


class Specialization:
    """A function's graph for one signature. It does not keep its arguments alive."""

    def __init__(self, traced: Traced, arguments: Arguments, types: Sequence[TensorType]) -> None:
        weak = weak_where_possible(arguments.leaves)
        self._traced = _replaced(traced, lambda x: weak.get(id(x), x))
        specs = arguments.with_inputs([TensorSpec(t.dims, t.dtype) for t in types])
        leaves, self._structure = nest.split(specs, expand_composites=True)
        self._leaves = [
            weakref.WeakMethod(x) if inspect.ismethod(x) and id(x.__self__) in weak
            else weak.get(id(x), x)
            for x in leaves
        ]  # fmt: skip
        self.types = tuple(types)
        self.concrete: ConcreteFunction | None = None

    @property
    def traced(self) -> Traced:
        return _replaced(self._traced, _strong)

    @property
    def expected(self) -> dict[str, Any]:
        """The arguments by name, with a TensorSpec for each tensor."""
        return self._structure.unflatten(map(_strong, self._leaves))

    @property
    def stale(self) -> bool:
        """Whether it captured tensors of an enclosing trace that has since ended."""
        return any(type(x) is Symbol and not x.trace.open for x in self._traced.captures)


class Stager:
    """What a compiled function does inside a trace: it finds a graph, and inlines it."""

    name: str
    options: Options

    def find(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Specialization, Arguments]:
        """The specialization that serves a call, and the call's arguments."""
        raise NotImplementedError

    def __call__(self, *args: object, **kwargs: object) -> Any:
        specialization, arguments = self.find(args, kwargs)
        result = specialization.traced(*arguments.inputs)
        return active_trace().handle() if result is None else result


class Compiled(Dispatcher):
    """A callable whose eager calls run natively, as the graphs that its Stager finds."""

    staged: Stager

    def __new__(cls, stager: Stager, roles: Sequence[Role], named: dict[str, Role]) -> Self:
        return super().__new__(cls, stager, bytes([*roles, Role.NEST]), dict(named))

    def _exact(
        self, values: tuple[object, ...], names: tuple[str, ...]
    ) -> tuple[Traced, Arguments]:
        """The graph for an eager call, with its inputs in the order that native code finds them."""
        with Trace() as trace:
            specialization, arguments = self.staged.find(*with_placeholders(self, values, names))
            traced, given = specialization.traced, arguments.inputs
            graph, count = traced.graph, len(given)
            untouched = set(map(id, given)) == set(map(id, trace.inputs))
            if untouched and list(arguments.types) == graph.input_types[:count]:
                inside = dict(zip(given, graph.inputs, strict=False))
                inputs = [inside[x] for x in trace.inputs] + graph.inputs[count:]
                traced.graph = Graph(inputs, graph.nodes, graph.outputs)  # Spares a replay.
            else:
                traced = Traced.of(trace, traced(*given), expand_composites=True)
        specialize = len(self.cache) < _SPECIALIZED and all(
            t.concrete for t in specialization.types
        )
        traced.graph.options = dataclasses.replace(self.staged.options, specialize=specialize)
        return traced, arguments

    def _miss(self, signature: Hashable, values: tuple[object, ...], names: tuple[str, ...]) -> Any:
        traced, arguments = self._exact(values, names)
        return store(self, signature, traced, arguments.leaves)


class _Fixed(Stager):
    """Finds the same specialization for every call, and refuses arguments that do not fit it."""

    def __init__(
        self, specialization: Specialization, parameters: inspect.Signature, like: Stager
    ) -> None:
        self.specialization, self.parameters = specialization, parameters
        self.name, self.options = like.name, like.options

    def find(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Specialization, Arguments]:
        given = self.parameters.bind_partial(*args, **kwargs).arguments
        named = self.specialization.expected
        if extra := given.keys() - named.keys():
            raise TypeError(f"{self.name} was traced without the argument `{min(extra)}`")
        for name, expected in named.items():
            if name in given:
                named[name] = Conformer(self.name)(expected, given[name], name)
            elif any(isinstance(x, TensorSpec) for x in nest.flatten(expected, True)):
                raise TypeError(f"{self.name} is missing the argument `{name}`")
        return self.specialization, Arguments(named)


class ConcreteFunction(Compiled):
    """One trace of a `tf.function`, as `get_concrete_function` returns it.

    Call it with tensors that fit its signature; it never traces again. Arguments that were not
    tensors may be left out, and must otherwise be what they were.

    Examples:
        >>> @tf.function
        ... def scale(x, factor):
        ...     return x * factor
        >>> double = scale.get_concrete_function(tf.TensorSpec([None], tf.float32), 2.0)
        >>> double(tf.constant([1.0, 2.0, 3.0])).numpy().tolist()
        [2.0, 4.0, 6.0]
        >>> double.output_shapes.as_list()
        [None]
    """

    staged: _Fixed

    def __new__(
        cls, specialization: Specialization, parameters: inspect.Signature, like: Stager
    ) -> Self:
        roles = {name: role_for(specs) for name, specs in specialization.expected.items()}
        positional = [
            roles.get(name, Role.NEST)
            for name, parameter in parameters.parameters.items()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        return super().__new__(cls, _Fixed(specialization, parameters, like), positional, roles)

    @property
    def name(self) -> str:
        """The name of the Python function."""
        return self.staged.name

    @property
    def graph(self) -> Graph:
        """The graph as it was traced. Print it to read it. It is not a `tf.Graph`."""
        return self.staged.specialization.traced.graph

    @property
    def inputs(self) -> list[Tensor]:
        """The graph's inputs: the tensor arguments, and then one for each captured input."""
        return list(self.graph.inputs)

    @property
    def outputs(self) -> list[Tensor]:
        """The symbolic results, as a flat list."""
        return list(self.graph.outputs[: sum(self.staged.specialization.traced.present)])

    @property
    def captured_inputs(self) -> list[Source]:
        """The outside tensors and variables that the function uses."""
        return list(self.staged.specialization.traced.captures)

    @property
    def variables(self) -> tuple[VariableBase, ...]:
        """The variables that the function uses."""
        return tuple(x for x in self.captured_inputs if isinstance(x, VariableBase))

    @property
    def trainable_variables(self) -> tuple[VariableBase, ...]:
        """Those of `variables` that are trainable."""
        return tuple(x for x in self.variables if x._trainable)

    @property
    def structured_input_signature(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The (args, kwargs) that were traced, with a TensorSpec for each tensor."""
        named = {
            name: TensorSpec(x.shape, x.dtype, name) if isinstance(x, TensorSpec) else x
            for name, x in self.staged.specialization.expected.items()
        }
        bound = inspect.BoundArguments(self.staged.parameters, named)  # type: ignore[arg-type]
        return bound.args, bound.kwargs

    @property
    def structured_outputs(self) -> Any:
        """The symbolic results, nested as the function returns them."""
        return self.staged.specialization.traced.pack(self.outputs)

    @property
    def output_shapes(self) -> Any:
        """The static shape of each result, nested as the function returns them."""
        return self.staged.specialization.traced.pack([x.shape for x in self.outputs])

    @property
    def output_dtypes(self) -> Any:
        """The dtype of each result, nested as the function returns them."""
        return self.staged.specialization.traced.pack([x.dtype for x in self.outputs])

    def pretty_printed_signature(self, verbose: bool = True) -> str:
        """Describes the signature that was traced.

        Args:
            verbose: Whether to add the types of the results.

        Returns:
            One line, with the type of each tensor argument and the value of each other one.
        """
        specialization = self.staged.specialization
        shown = nest.map_structure(
            lambda x: x.type if type(x) is TensorSpec else x, specialization.expected
        )
        text = f"{self.name}({', '.join(f'{name}={x!r}' for name, x in shown.items())})"
        if not verbose:
            return text
        return f"{text} -> {specialization.traced.pack([x.type for x in self.outputs])}"

    def __repr__(self) -> str:
        return f"<ConcreteFunction {self.pretty_printed_signature()}>"
