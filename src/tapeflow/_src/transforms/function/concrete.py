"""One trace of a function, and the native calls of traces."""

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

from tapeflow._src._native import Dispatcher, VariableBase
from tapeflow._src.dispatch.cache_entries import (
    Entry,
    Family,
    store,
    store_for_family,
    weak_where_possible,
)
from tapeflow._src.dispatch.dispatcher import Role, split_arguments, with_placeholders
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir.graph import Graph, Options, Symbol
from tapeflow._src.ir.shapes import TensorSpec
from tapeflow._src.ir.trace import Trace, active_trace
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.transforms.aliases import Source
from tapeflow._src.transforms.function.edits import Edited
from tapeflow._src.transforms.function.signatures import (
    Arguments,
    Bound,
    Conformer,
    Types,
    require_fit,
    role_for,
)
from tapeflow._src.util import nest
from tapeflow._src.util.collector import fewer_collections

# How many signatures of a function get kernels with their sizes built in. Later ones share kernels.
_SPECIALIZED = 4
Call = tuple[tuple[object, ...], tuple[str, ...]]  # The values, and the names of the last ones.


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
        specs = (TensorSpec(t.dims, t.dtype) for t in types)
        self._structure = arguments.structure
        self._leaves = [
            next(specs) if key is None else Bound(x, key, weak)
            for x, key in zip(arguments.leaves, arguments.key[1:], strict=True)
        ]
        self.types = tuple(types)
        self.edits_arguments = traced.structure.type is Edited
        self.concrete: ConcreteFunction | None = None

    @property
    def traced(self) -> Traced:
        return _replaced(self._traced, _strong)

    @property
    def pattern(self) -> dict[str, Any]:
        """What a `Conformer` checks each argument against, by name."""
        return self._structure.unflatten(self._leaves)

    def expected(self, names: Sequence[str | None] = ()) -> dict[str, Any]:
        """The arguments by name, with a TensorSpec for each tensor, which `names` may name."""
        rest = iter(names)
        return self._structure.unflatten(
            x.value if isinstance(x, Bound) else TensorSpec.from_spec(x, next(rest, None))
            for x in self._leaves
        )

    def result_with(self, describe: Callable[[Tensor], object]) -> Any:
        """The function's result, with `describe(output)` in place of each tensor."""
        packed = self._traced.pack(map(describe, self._traced.graph.outputs))
        return packed.result if self.edits_arguments else packed

    @property
    def outputs(self) -> list[Tensor]:
        """The outputs of the graph that make up the function's result."""
        traced = self._traced
        others = len(traced.pack(traced.graph.outputs).tensors) if self.edits_arguments else 0
        return list(traced.graph.outputs[: sum(traced.present) - others])

    @property
    def stale(self) -> bool:
        """Whether it captured tensors of an enclosing trace that has since ended."""
        return any(type(x) is Symbol and not x.trace.open for x in self._traced.captures)


class Stager:
    """What a compiled function does inside a trace: it finds a graph, and inlines it."""

    name: str
    options: Options
    varying: tuple[str, ...] = ()  # See `Settings`.

    def find(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Specialization, Arguments]:
        """The specialization that serves a call, and the call's arguments."""
        raise NotImplementedError

    def arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        """The arguments that `find` gives, without looking for a specialization."""
        return self.find(args, kwargs)[1]

    def rivals(self, arguments: Arguments, chosen: Specialization) -> list[Types]:
        """The types of the specializations that `find` prefers to `chosen`, where they fit."""
        return []

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """The caller's own objects, by the name of their parameter."""
        raise NotImplementedError

    def __call__(self, *args: object, **kwargs: object) -> Any:
        specialization, arguments = self.find(args, kwargs)
        result = specialization.traced.call_for_user(*arguments.inputs)
        if specialization.edits_arguments:
            result = result.apply(self.by_name(args, kwargs))
        return active_trace().handle() if result is None else result


class Compiled(Dispatcher):
    """A callable whose eager calls run natively, as the graphs that its Stager finds."""

    staged: Stager
    # Holds the entries of calls that change their arguments. Native code cannot finish those alone.
    _editing: Dispatcher

    def __new__(cls, stager: Stager, roles: Sequence[Role], named: dict[str, Role]) -> Self:
        self = super().__new__(cls, stager, bytes([*roles, Role.NEST]), dict(named))
        self._editing = Dispatcher(stager, bytes([Role.NEST]), {})
        return self

    def _exact(self, specialization: Specialization, arguments: Arguments) -> Traced:
        """The graph for an eager call, with its inputs in the order that native code finds them."""
        trace, traced, given = active_trace(), specialization.traced, arguments.inputs
        graph, count = traced.graph, len(given)
        untouched = set(map(id, given)) == set(map(id, trace.inputs))
        as_it_is = graph.has_barrier or list(arguments.types) == graph.input_types[:count]
        replayed = None
        if not (untouched and as_it_is):
            replayed = Traced.of(trace, traced(*given), expand_composites=True)
        # One with callbacks, or sizes that depend on data, runs in parts. Each part gets its sizes
        # when it is reached.
        if replayed and not (untouched and replayed.graph.dynamic):
            traced = replayed
        else:
            inside = dict(zip(given, graph.inputs, strict=False))
            inputs = [inside[x] for x in trace.inputs] + graph.inputs[count:]
            traced.graph = Graph(inputs, graph.nodes, graph.outputs)
        traced.graph.options = dataclasses.replace(self.staged.options, specialize=True)
        if names := self.staged.varying:
            named = arguments.with_inputs(given)
            chosen = set(map(id, nest.flatten([named[name] for name in names])))
            traced.varying = tuple(i for i, x in enumerate(trace.inputs) if id(x) in chosen)
        return traced

    def _for_all_sizes(
        self, specialization: Specialization, key: Hashable, args: Call, sizes: Sequence[int]
    ) -> tuple[Traced, list[object]] | None:
        """Like `_exact`, with symbolic sizes where the specialization has none."""
        with Trace():
            arguments = self.staged.arguments(*with_placeholders(self, *args, sizes))
            if arguments.key != key:
                return None
            require_fit(
                arguments.types, specialization.types, self.staged.rivals(arguments, specialization)
            )
            return self._exact(specialization, arguments), arguments.leaves

    def _new_entry(self, signature: Hashable, args: Call) -> tuple[Entry, bool]:
        """The entry for a call, and whether the call changes its arguments."""
        with fewer_collections(), Trace():
            specialization, arguments = self.staged.find(*with_placeholders(self, *args))
            edits = specialization.edits_arguments
            home, known = (
                self._editing if edits else self,
                all(t.concrete for t in specialization.types),
            )
            if not known:
                trace = functools.partial(self._for_all_sizes, specialization, arguments.key, args)
                if entry := store_for_family(home, signature, Family.of(self, *args), trace):
                    return entry, edits
            traced = self._exact(specialization, arguments)
        shares = not known or len(self.cache) + len(self._editing.cache) >= _SPECIALIZED
        traced.graph.options = dataclasses.replace(traced.graph.options, shares_kernels=shares)
        return store(home, signature, traced, arguments.leaves), edits

    def _miss(self, signature: Hashable, values: tuple[object, ...], names: tuple[str, ...]) -> Any:
        entry = self._editing.cache.get(signature)
        if entry is None:
            entry, edits = self._new_entry(signature, (values, names))
            if not edits:
                return entry
        executable, captures, writes, pack, *rest = entry
        named = self.staged.by_name(*split_arguments(values, names))
        return executable, captures, writes, lambda outputs: pack(outputs).apply(named), *rest


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor | VariableBase)


def _specs_in(expected: object) -> list[TensorSpec]:
    return [x for x in nest.leaves_by_key(expected, True) if isinstance(x, TensorSpec)]


class _Fixed(Stager):
    """Finds the same specialization for every call, and refuses arguments that do not fit it."""

    def __init__(
        self,
        specialization: Specialization,
        parameters: inspect.Signature,
        like: Stager,
        names: Sequence[str | None],
    ) -> None:
        self.specialization, self.parameters, self.names = specialization, parameters, names
        self.name, self.options = like.name, like.options

    @property
    def expected(self) -> dict[str, Any]:
        """The arguments in the order of the parameters, with a TensorSpec for each tensor."""
        named = self.specialization.expected(self.names)
        return {name: named[name] for name in self.parameters.parameters if name in named}

    def find(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Specialization, Arguments]:
        pattern, conform = self.specialization.pattern, Conformer(self.name)
        given = {name: conform(pattern[name], x, name) for name, x in self._given(args, kwargs)}
        return self.specialization, Arguments(self.expected | given)

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        return self.expected | dict(self._given(args, kwargs))

    def _given(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Iterable[tuple[str, object]]:
        """The arguments of a call, which follows either the parameters or the list of tensors."""
        flat = self._from_tensors(args, kwargs)
        try:
            given = self._from_parameters(args, kwargs)
        except TypeError:
            if flat is None:
                raise
            return flat.items()
        expected = self.expected
        misplaced = any(
            _is_tensor(x) and not isinstance(expected[name], TensorSpec)
            for name, x in given.items()
        )
        return flat.items() if flat is not None and misplaced else given.items()

    def _from_parameters(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[str, object]:
        given, named = self.parameters.bind_partial(*args, **kwargs).arguments, self.expected
        if extra := given.keys() - named.keys():
            raise TypeError(f"{self.name} was traced without the argument `{min(extra)}`")
        for name, expected in named.items():
            if name not in given and _specs_in(expected):
                raise TypeError(f"{self.name} is missing the argument `{name}`")
        return given

    def _from_tensors(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[str, object] | None:
        """The arguments, if the call gives one tensor for each spec and nothing else."""
        named = {name: x for name, x in self.expected.items() if _specs_in(x)}
        keywords = _keywords(named)
        rest = keywords[len(args) :]
        if len(args) > len(keywords) or set(rest) != kwargs.keys():
            return None
        values = [*args, *(kwargs[keyword] for keyword in rest)]
        if not all(map(_is_tensor, values)):
            return None
        tensors = iter(values)
        return {
            name: nest.map_structure(
                lambda x: next(tensors) if isinstance(x, TensorSpec) else x,
                expected,
                expand_composites=True,
            )
            for name, expected in named.items()
        }


def _keywords(named: Mapping[str, object]) -> list[str]:
    """A keyword for each spec: its own name or its parameter's, numbered if that is taken."""
    found: dict[str, None] = {}
    for name, expected in named.items():
        for spec in _specs_in(expected):
            base = spec.name or name
            numbered = (f"{base}_{i}" if i else base for i in itertools.count())
            found[next(keyword for keyword in numbered if keyword not in found)] = None
    return list(found)


class ConcreteFunction(Compiled):
    """One trace of a `tf.function`, as `get_concrete_function` returns it.

    Call it with tensors that fit its signature; it never traces again. Arguments that were not
    tensors may be left out, and must otherwise be what they were. It also takes just its tensors,
    in the order of `tf.nest.flatten` or by the names of their specs. An argument that does not fit
    raises an error that is both a TypeError and an InvalidArgumentError.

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
        cls,
        specialization: Specialization,
        parameters: inspect.Signature,
        like: Stager,
        names: Sequence[str | None] = (),
    ) -> Self:
        roles = {name: role_for(specs) for name, specs in specialization.expected().items()}
        positional = [
            roles.get(name, Role.NEST)
            for name, parameter in parameters.parameters.items()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        return super().__new__(
            cls, _Fixed(specialization, parameters, like, names), positional, roles
        )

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
        return self.staged.specialization.outputs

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
            name: TensorSpec(x.shape, x.dtype, x.name or name) if isinstance(x, TensorSpec) else x
            for name, x in self.staged.expected.items()
        }
        bound = inspect.BoundArguments(self.staged.parameters, named)  # type: ignore[arg-type]
        return bound.args, bound.kwargs

    @property
    def structured_outputs(self) -> Any:
        """The symbolic results, nested as the function returns them."""
        return self.staged.specialization.result_with(lambda x: x)

    @property
    def output_shapes(self) -> Any:
        """The static shape of each result, nested as the function returns them."""
        return self.staged.specialization.result_with(lambda x: x.shape)

    @property
    def output_dtypes(self) -> Any:
        """The dtype of each result, nested as the function returns them."""
        return self.staged.specialization.result_with(lambda x: x.dtype)

    def pretty_printed_signature(self, verbose: bool = True) -> str:
        """Describes the signature that was traced.

        Args:
            verbose: Whether to add the types of the results.

        Returns:
            One line, with the type of each tensor argument and the value of each other one.
        """
        specialization = self.staged.specialization
        shown = nest.map_structure(
            lambda x: x.type if type(x) is TensorSpec else x, specialization.expected()
        )
        text = f"{self.name}({', '.join(f'{name}={x!r}' for name, x in shown.items())})"
        if not verbose:
            return text
        return f"{text} -> {specialization.result_with(lambda x: x.type)}"

    def __repr__(self) -> str:
        return f"<ConcreteFunction {self.pretty_printed_signature()}>"
