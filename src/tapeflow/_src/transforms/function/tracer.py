"""Deciding when a function is traced, and remembering its traces."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from tapeflow._src._native import VariableBase, current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.cache_entries import SIGNATURE_LIMIT, forgetter, weak_where_possible
from tapeflow._src.dispatch.convert import is_wrapper, to_tensor
from tapeflow._src.dispatch.dispatcher import is_array_like
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir.composites import (
    CompositeSpec,
    general_types,
    holds_composite,
    relaxed_composites,
)
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.trace import Trace, active_trace, user_line, with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.transforms.autograph.attempts import with_second_attempt
from tapeflow._src.transforms.autograph.calls import as_outermost
from tapeflow._src.transforms.function import signatures
from tapeflow._src.transforms.function.concrete import Specialization, Stager
from tapeflow._src.transforms.function.edits import Snapshot
from tapeflow._src.transforms.function.signatures import Arguments, Conformer, Types
from tapeflow._src.util import nest
from tapeflow._src.util.cache import remember
from tapeflow._src.util.locks import Lock

# Tracing this many times within twice as many calls earns a warning.
_FREQUENT = 5


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the user asked of `tf.function`."""

    input_signature: signatures.InputSignature | None
    autograph: bool
    reduce_retracing: bool
    options: Options
    # Parameters whose sizes may differ between traces that still share a program.
    varying: tuple[str, ...] = ()


@dataclasses.dataclass
class _Family:
    """The traces whose arguments differ only in the types of tensors."""

    # Weak references, which drop the family when one of its arguments dies.
    watchers: dict[int, weakref.ref[object]]
    traces: dict[Types, Specialization] = dataclasses.field(default_factory=dict)


def _converts(value: object) -> TypeGuard[TensorLike]:
    return is_array_like(value) or is_wrapper(value)


class Tracer(Stager):
    """The traces of one function, or of one method for one `instance`."""

    run_eagerly = False

    def __init__(
        self, function: Callable[..., object], settings: Settings, instance: object = None
    ) -> None:
        self._function, self.settings, self.options = function, settings, settings.options
        self.varying = settings.varying
        self.name = getattr(function, "__name__", type(function).__name__)
        self._instance = None if instance is None else weakref.ref(instance)
        has_specs = settings.input_signature is not None
        self.parameters = signatures.parameters_of(self.function, see_through=has_specs)
        self.families: dict[Hashable, _Family] = {}
        self.count = 0
        self.calls: Callable[[], int] = lambda: 0  # How often the function has been called.
        self._lock = Lock()
        self._in_progress: set[Hashable] = set()
        self._recent: collections.deque[tuple[int, signatures.Summary]] = collections.deque(
            maxlen=_FREQUENT
        )
        self._warned = False
        self._composite_specs: dict[int, CompositeSpec] = {}

    @property
    def function(self) -> Callable[..., Any]:
        if self._instance is None:
            return self._function
        if (instance := self._instance()) is None:
            raise ReferenceError(f"the object whose method is {self.name} no longer exists")
        return types.MethodType(self._function, instance)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if self.run_eagerly:
            return self._function(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def find(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Specialization, Arguments]:
        return self._find(self.by_name(args, kwargs), exact=False)

    def arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        return self._conformed(self.by_name(args, kwargs), specs=False)[0]

    def rivals(self, arguments: Arguments, chosen: Specialization) -> list[Types]:
        family = self.families.get((arguments.key, active_trace().scope))
        ranked = sorted(family.traces if family else (), key=signatures.vagueness)
        return list(itertools.takewhile(lambda types: types != chosen.types, ranked))

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        # Native code passes the instance, which `function` binds again.
        return self._bind(args if self._instance is None else args[1:], kwargs)

    def find_exact(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Specialization, Arguments]:
        """The specialization for just these types. TensorSpecs may stand for tensors."""
        if not args and not kwargs:
            args = self.settings.input_signature or ()
        return self._find(self._bind(args, kwargs), exact=True)

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        try:
            bound = self.parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"cannot call {self.name}{self.parameters}: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def _find(self, named: dict[str, object], exact: bool) -> tuple[Specialization, Arguments]:
        """An array-like comes as itself, unless the function only works with a tensor of it."""
        arguments, wanted = self._conformed(named, specs=exact)
        try:
            return self._trace_for(arguments, wanted, exact), arguments
        except (TypeError, AttributeError) as error:
            if not any(map(_converts, arguments.leaves)):
                raise
            try:
                named = nest.map_structure(lambda x: to_tensor(x) if _converts(x) else x, named)
                arguments, wanted = self._conformed(named, specs=exact)
                return self._trace_for(arguments, wanted, exact), arguments
            except (TypeError, AttributeError, ValueError) as second:
                error.add_note(f"With tensors in place of its array-like arguments: {second}")
            raise

    def _conformed(self, named: dict[str, object], specs: bool) -> tuple[Arguments, Types]:
        """The arguments, and the types to trace them with."""
        if self.settings.input_signature is None:
            if self.settings.reduce_retracing and not specs and holds_composite(named):
                named = relaxed_composites(named, self._composite_specs)
            arguments = Arguments(named, specs)
            return arguments, tuple(general_types(named, arguments.inputs))
        expected, conform = self._specs(), Conformer(self.name)
        given = {name: conform(one, named[name], name) for name, one in expected.items()}
        return Arguments(named | given, specs), Arguments(named | expected, specs=True).types

    def _specs(self) -> dict[str, signatures.Specs]:
        """The input signature by parameter name."""
        try:
            return self.parameters.bind(*self.settings.input_signature or ()).arguments
        except TypeError as error:
            message = f"input_signature does not fit {self.name}{self.parameters}: {error}"
            raise TypeError(message) from None

    def _trace_for(self, arguments: Arguments, wanted: Types, exact: bool) -> Specialization:
        """Finds or makes a specialization. Unless `exact`, one for vaguer types will do."""
        trace = current_trace()
        key = arguments.key, trace.scope if trace else None
        with self._lock:
            family = self.families.get(key)
            traces = {t: x for t, x in family.traces.items() if not x.stale} if family else {}
            if wanted in traces:
                return traces[wanted]
            if not exact and (general := [t for t in traces if signatures.covers(t, wanted)]):
                return traces[min(general, key=signatures.vagueness)]
            if not exact and self.settings.reduce_retracing:
                wanted = signatures.relaxed(wanted, list(traces))
            with self._not_again((key, wanted)):
                specialization = Specialization(
                    self._trace_checked(arguments, wanted), arguments, wanted
                )
            if not exact and not self._in_progress:
                self._warn_if_frequent(arguments)
            return remember(
                self._family(key, arguments).traces, wanted, specialization, SIGNATURE_LIMIT
            )

    def _family(self, key: Hashable, arguments: Arguments) -> _Family:
        if key in self.families:
            return self.families[key]
        watchers = weak_where_possible(arguments.leaves, forgetter(self.families, key))
        return remember(self.families, key, _Family(watchers), SIGNATURE_LIMIT)

    @contextlib.contextmanager
    def _not_again(self, signature: Hashable) -> Iterator[None]:
        if signature in self._in_progress:
            raise RecursionError(
                f"{self.name} calls itself with the same types and Python values, so tracing would "
                "never end; recurse on a Python value, or write a loop"
            )
        self._in_progress.add(signature)
        try:
            yield
        finally:
            self._in_progress.remove(signature)

    def _trace_checked(self, arguments: Arguments, wanted: Types) -> Traced:
        """A function that makes variables is traced again, to see that it does so only once."""
        first, trace = not self.count, functools.partial(self._trace, arguments, wanted)
        traced, created = with_second_attempt(trace)
        if created and first:
            traced, created = with_second_attempt(trace)
        if created:
            raise ValueError(
                "tf.function only supports singleton tf.Variables created on the first call, but "
                f"{self.name} made {created[0].name} later; create it outside, or only once"
            )
        return traced

    def _trace(self, arguments: Arguments, wanted: Types) -> tuple[Traced, list[VariableBase]]:
        """Runs the Python function once. Also returns the variables that it created."""
        outer = current_trace()
        with Trace(inherit=False) as trace:
            trace.scope, created = (outer.scope if outer else None), trace.created
            trace.title = f"the tf.function {self.name}"
            trace.autograph = self.settings.autograph
            function = as_outermost(with_autograph(self.function))
            symbols = list(map(trace.placeholder, wanted))
            pairs = zip(symbols, arguments.inputs, strict=True)
            trace.arguments = {symbol: x for symbol, x in pairs if isinstance(x, Tensor)}
            named = arguments.with_inputs(symbols)
            bound, before = inspect.BoundArguments(self.parameters, named), Snapshot(named)  # type: ignore[arg-type]
            result = before.with_edits(function(*bound.args, **bound.kwargs))
            traced = Traced.of(trace, result, expand_composites=True)
        self.count += 1
        return traced, created

    def _warn_if_frequent(self, arguments: Arguments) -> None:
        if self._warned:
            return
        recent = self._recent
        recent.append((self.calls(), arguments.summary()))
        if len(recent) < _FREQUENT or recent[-1][0] - recent[0][0] >= 2 * _FREQUENT:
            return
        if causes := "; ".join(signatures.differences(recent[-2][1], recent[-1][1])):
            message = (
                f"{self.name} keeps retracing, which is slow: {causes}. Pass tensors in place of "
                "changing Python values, and use reduce_retracing=True for changing shapes."
            )
            self._warned = True
            recent.clear()
            warnings.warn_explicit(message, RuntimeWarning, *user_line())
